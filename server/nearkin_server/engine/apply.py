"""Applying a log entry to a snapshot, live or in replay. It is checked, so this cannot fail."""

from collections.abc import Container

import numpy as np

from nearkin._columns import ID, Column, concatenate, gaps
from nearkin._schema import Batch, Schema
from nearkin_server.engine.cells import Cells
from nearkin_server.engine.merging import Merge
from nearkin_server.engine.segment import Body, Segment
from nearkin_server.engine.snapshot import Places, Snapshot
from nearkin_server.engine.source import BORN, PLACE_BITS, STAMP
from nearkin_server.index.vectors import Mask, Vectors
from nearkin_server.storage.arrow import to_arrow
from nearkin_server.storage.entries import Entry

TAIL_ROWS = 1024
_TAIL_BYTES = 2 << 20


def is_tail_sized(segment: Segment) -> bool:
    """Whether it is small enough to be copied by every write that joins it."""
    body = segment.body
    if segment.indexing or body.size >= TAIL_ROWS:
        return False
    columns = (body.keys[ID], *segment.columns.values())
    return body.vectors.nbytes + sum(cells.nbytes for cells in columns) < _TAIL_BYTES


def stamped(entry: Entry) -> Batch:
    """The entry's rows, with their stamps if it writes rows."""
    batch = entry.batch
    if entry.action != "put" or STAMP in batch.columns:
        return batch
    stamps = Column("int", np.arange(batch.size) + (entry.head.position << PLACE_BITS))
    return batch._replace(columns={**batch.columns, STAMP: stamps})


def apply(snapshot: Snapshot, entry: Entry, claimed: Container[Body]) -> Snapshot:
    """The snapshot after an entry. Small writes join the tail, unless a merge has claimed it."""
    batch = stamped(entry)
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
        new = _segment(entry.head.schema, batch, _inherited(snapshot, batch, found, places))
        tail = segments[-1] if segments and is_tail_sized(segments[-1]) else None
        if not is_tail_sized(new):
            segments.insert(len(segments) - bool(tail), new)
        elif tail and tail.body not in claimed:
            segments[-1] = Merge([tail, new]).in_memory()
        else:
            segments.append(new)
    return Snapshot(entry.head, segments)


def _inherited(snapshot: Snapshot, batch: Batch, found: Mask, places: Places) -> dict[str, Column]:
    """The columns that a write does not name: what its rows had before, if they existed."""
    fresh = {BORN: batch.columns.get(BORN) or batch.columns[STAMP]}
    if not found.any():
        return fresh
    names = [name for name in (*snapshot.head.schema.types, BORN) if name not in batch.columns]
    picks = np.arange(batch.size)
    picks[found] = batch.size + np.arange(len(places.rows))
    return {
        name: concatenate([fresh.get(name) or gaps(batch.size, old.type), old]).take(picks)
        for name, old in snapshot.columns(places, names).items()
    }


def _segment(schema: Schema, batch: Batch, inherited: dict[str, Column]) -> Segment:
    assert batch.matrix
    vectors, values, lengths = schema.points(batch.matrix, "vectors")
    cells = {
        name: Cells.of(to_arrow(column))
        for name, column in (inherited | dict(batch.columns)).items()
        if column.type != "null"
    }
    keys = {name: cells.pop(name) for name in (ID, STAMP, BORN)}
    return Segment.of(Body(vectors, Vectors(values, lengths, schema.settings.metric), keys), cells)
