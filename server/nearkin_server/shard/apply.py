"""Applying a log entry to a snapshot, live or in replay. It is checked, so this cannot fail."""

from collections.abc import Container
from dataclasses import replace

import numpy as np

from nearkin.core.columns import ID, Column, concatenate, nulls
from nearkin.core.schema import Batch, Points, Settings
from nearkin_server.arrays import Mask
from nearkin_server.segment.columns import StoredColumn
from nearkin_server.segment.data import SegmentData
from nearkin_server.segment.retyping import retyped
from nearkin_server.segment.segment import Segment
from nearkin_server.segment.sizes import bytes_in
from nearkin_server.segment.system_columns import CREATED_SEQ, PLACE_BITS, SEQ
from nearkin_server.segment.tail import appended
from nearkin_server.shard.reading import Places
from nearkin_server.shard.snapshot import Snapshot
from nearkin_server.space.vectors import Vectors
from nearkin_server.storage.arrow import to_arrow
from nearkin_server.storage.entries import Entry

TAIL_ROWS = 1024
_TAIL_BYTES = 2 << 20


def is_tail_sized(segment: Segment) -> bool:
    """Whether it is small enough for more rows to join it, if it is the last."""
    data = segment.data
    if segment.indexing or data.size >= TAIL_ROWS:
        return False
    size = data.vectors.nbytes + data.keys[ID].nbytes
    return size + sum([column.nbytes for column in segment.columns.values()]) < _TAIL_BYTES


def numbered(entry: Entry) -> Batch:
    """The entry's rows, with their sequence numbers if it writes rows."""
    batch = entry.batch
    if entry.action != "put" or SEQ in batch.columns:
        return batch
    first = entry.state.position << PLACE_BITS
    seqs = Column("int", np.arange(first, first + batch.size))
    return Batch({**batch.columns, SEQ: seqs}, batch.matrix)


def apply(snapshot: Snapshot, entry: Entry, claimed: Container[SegmentData]) -> Snapshot:
    """The snapshot after an entry. Small writes join the tail, unless a merge has claimed it."""
    if entry.moves or entry.state.schema.types != snapshot.state.schema.types:
        snapshot = _with_new_types(snapshot, entry)
    batch = numbered(entry)
    found, places = snapshot.locate(batch.columns[ID])
    segments = list(snapshot.segments)
    if len(places.rows):
        for number, rows in places.by_segment()[0]:
            if entry.action == "update":
                own = found.nonzero()[0]
                if len(rows) < len(own):
                    own = own[places.segments == number]
                changes = {name: c.take(own) for name, c in batch.columns.items() if name != ID}
                segments[number] = segments[number].changed(rows, changes)
            else:
                segments[number] = segments[number].without(rows)
        segments = [segment for segment in segments if segment.live.count]
    if entry.action == "put" and batch.size:
        assert batch.matrix
        schema = entry.state.schema
        columns = {**_inherited(snapshot, batch, found, places), **batch.columns}
        columns = {name: column for name, column in columns.items() if column.type != "null"}
        points = entry.points or schema.points(batch.matrix, "vectors")
        _add(segments, points, columns, schema.settings, claimed)
    return Snapshot(entry.state, segments)


def _with_new_types(snapshot: Snapshot, entry: Entry) -> Snapshot:
    """The same rows, with their columns named and typed as the entry's schema has them."""
    types, moves = entry.state.schema.types, entry.moves or {}
    segments = []
    for segment in snapshot.segments:
        columns = {
            new_name: retyped(column, types[new_name], segment.live.mask)
            for name, column in segment.columns.items()
            if (new_name := moves.get(name, name))
        }
        is_same = columns == segment.columns
        segments.append(segment if is_same else replace(segment, columns=columns))
    return Snapshot(entry.state, segments)


def _add(
    segments: list[Segment],
    points: Points,
    columns: dict[str, Column],
    settings: Settings,
    claimed: Container[SegmentData],
) -> None:
    """Put new rows into the tail, or into a segment of their own. A tail stays the last."""
    tail = segments[-1] if segments and is_tail_sized(segments[-1]) else None
    vectors = points.vectors
    if len(vectors) >= TAIL_ROWS or vectors.nbytes + bytes_in(columns) >= _TAIL_BYTES:
        segments.insert(len(segments) - bool(tail), _segment(points, columns, settings))
    # Only restored rows can be older than the tail's, and a segment must keep its rows in order.
    elif tail and tail.data not in claimed and tail.data.seqs[-1] < columns[SEQ].values[0]:
        segments[-1] = appended(tail, points, columns, settings)
    else:
        segments.append(appended(None, points, columns, settings))


def _inherited(snapshot: Snapshot, batch: Batch, found: Mask, places: Places) -> dict[str, Column]:
    """The columns that a write does not name: what its rows had before, if they existed."""
    fresh = {CREATED_SEQ: batch.columns.get(CREATED_SEQ) or batch.columns[SEQ]}
    if not len(places.rows):
        return fresh
    names = [
        name for name in (*snapshot.state.schema.types, CREATED_SEQ) if name not in batch.columns
    ]
    earlier = snapshot.columns(places, names)
    if len(places.rows) == batch.size:
        return earlier
    picks = np.arange(batch.size)
    picks[found] = batch.size + np.arange(len(places.rows))
    return {
        name: concatenate([fresh.get(name) or nulls(batch.size, old.type), old]).take(picks)
        for name, old in earlier.items()
    }


def _segment(points: Points, columns: dict[str, Column], settings: Settings) -> Segment:
    stored = {name: StoredColumn.of(to_arrow(column)) for name, column in columns.items()}
    keys = {name: stored.pop(name) for name in (ID, SEQ, CREATED_SEQ)}
    data = SegmentData(points.vectors, Vectors.of(points.values, points.lengths, settings), keys)
    return Segment.of(data, stored)
