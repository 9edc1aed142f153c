"""Applying a log entry to a snapshot, live or in replay. It is checked, so this cannot fail."""

from collections.abc import Container

import numpy as np

from nearkin.core.columns import ID, Column, concatenate, nulls
from nearkin.core.schema import Batch, Schema
from nearkin_server.arrays import Mask
from nearkin_server.segment.columns import StoredColumn
from nearkin_server.segment.merging import Merge
from nearkin_server.segment.segment import Segment, SegmentData
from nearkin_server.segment.system_columns import CREATED_SEQ, PLACE_BITS, SEQ
from nearkin_server.shard.reading import Places
from nearkin_server.shard.snapshot import Snapshot
from nearkin_server.space.vectors import Vectors
from nearkin_server.storage.arrow import to_arrow
from nearkin_server.storage.entries import Entry

TAIL_ROWS = 1024
_TAIL_BYTES = 2 << 20


def is_tail_sized(segment: Segment) -> bool:
    """Whether it is small enough to be copied by every write that joins it."""
    data = segment.data
    if segment.indexing or data.size >= TAIL_ROWS:
        return False
    columns = (data.keys[ID], *segment.columns.values())
    return data.vectors.nbytes + sum(cells.nbytes for cells in columns) < _TAIL_BYTES


def numbered(entry: Entry) -> Batch:
    """The entry's rows, with their sequence numbers if it writes rows."""
    batch = entry.batch
    if entry.action != "put" or SEQ in batch.columns:
        return batch
    stamps = Column("int", np.arange(batch.size) + (entry.state.position << PLACE_BITS))
    return batch._replace(columns={**batch.columns, SEQ: stamps})


def apply(snapshot: Snapshot, entry: Entry, claimed: Container[SegmentData]) -> Snapshot:
    """The snapshot after an entry. Small writes join the tail, unless a merge has claimed it."""
    batch = numbered(entry)
    found, places = snapshot.locate(batch.columns[ID])
    segments = list(snapshot.segments)
    owners = np.broadcast_to(places.segments, len(places.rows))
    for number in np.unique(owners):
        own = owners == number
        if entry.action == "update":
            cells = batch.take(np.flatnonzero(found)[own]).columns
            changes = {name: column for name, column in cells.items() if name != ID}
            segments[number] = segments[number].changed(places.rows[own], changes)
        else:
            segments[number] = segments[number].without(places.rows[own])
    segments = [segment for segment in segments if segment.live.count]

    if entry.action == "put" and batch.size:
        new = _segment(entry.state.schema, batch, _inherited(snapshot, batch, found, places))
        tail = segments[-1] if segments and is_tail_sized(segments[-1]) else None
        if not is_tail_sized(new):
            segments.insert(len(segments) - bool(tail), new)
        elif tail and tail.data not in claimed:
            segments[-1] = Merge([tail, new]).in_memory()
        else:
            segments.append(new)
    return Snapshot(entry.state, segments)


def _inherited(snapshot: Snapshot, batch: Batch, found: Mask, places: Places) -> dict[str, Column]:
    """The columns that a write does not name: what its rows had before, if they existed."""
    fresh = {CREATED_SEQ: batch.columns.get(CREATED_SEQ) or batch.columns[SEQ]}
    if not found.any():
        return fresh
    names = [
        name for name in (*snapshot.state.schema.types, CREATED_SEQ) if name not in batch.columns
    ]
    picks = np.arange(batch.size)
    picks[found] = batch.size + np.arange(len(places.rows))
    return {
        name: concatenate([fresh.get(name) or nulls(batch.size, old.type), old]).take(picks)
        for name, old in snapshot.columns(places, names).items()
    }


def _segment(schema: Schema, batch: Batch, inherited: dict[str, Column]) -> Segment:
    assert batch.matrix
    vectors, values, lengths = schema.points(batch.matrix, "vectors")
    cells = {
        name: StoredColumn.of(to_arrow(column))
        for name, column in (inherited | dict(batch.columns)).items()
        if column.type != "null"
    }
    keys = {name: cells.pop(name) for name in (ID, SEQ, CREATED_SEQ)}
    return Segment.of(
        SegmentData(vectors, Vectors(values, lengths, schema.settings.metric), keys), cells
    )
