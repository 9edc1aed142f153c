"""Joining the live rows of several segments into one."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from nearkin.core.vectors import Floats
from nearkin_server.arrays import Ints, Mask
from nearkin_server.lazy import cached_property
from nearkin_server.segment.columns import Layer, StoredColumn
from nearkin_server.segment.data import SegmentData
from nearkin_server.segment.live import LiveRows
from nearkin_server.segment.segment import Segment
from nearkin_server.space.vectors import Vectors
from nearkin_server.storage.column_types import COLUMN_TYPES
from nearkin_server.storage.scratch import Scratch, text_blocks

_BLOCK_BYTES = 4 << 20
# Columns that are larger than this in all wait for their checkpoint in scratch files.
_IN_MEMORY_BYTES = 16 << 20
# A column in which more of the rows have changed is quicker to join again than to patch.
_PATCHED_SHARE = 1 / 4

Table = Mapping[str, StoredColumn]
#: One column of each source, or None where it has no value in any row.
Parts = Sequence[StoredColumn | None]


class Merge:
    """The rows that some segments have live now, in the order of their sequence numbers.

    A merge job makes it and uses it, on one thread.
    """

    def __init__(self, segments: Sequence[Segment]) -> None:
        self.sources = segments
        self._rows = [segment.live.rows for segment in segments]
        seqs = self._stacked([segment.data.seqs for segment in segments])
        self.size = len(seqs)
        # Usually the segments follow one another.
        self._order = None if (seqs[:-1] < seqs[1:]).all() else seqs.argsort()
        #: What `join_columns` has made of each column, and from which versions of it.
        self._joined_ahead: dict[str, tuple[Parts, StoredColumn]] = {}

    def blocks(self, matrices: Sequence[Floats]) -> Iterator[Floats]:
        """The merged rows of one matrix for each segment, a little at a time."""
        step = max(_BLOCK_BYTES // matrices[0][:1].nbytes, 1)
        if self._order is None:
            for matrix, rows in zip(matrices, self._rows, strict=True):
                for start in range(0, len(rows), step):
                    some = slice(start, start + step)
                    yield matrix[some] if len(rows) == len(matrix) else matrix[rows[some]]
            return
        owners, rows = self._origins
        for start in range(0, self.size, step):
            some = slice(start, start + step)
            block = np.empty((len(rows[some]), matrices[0].shape[1]), matrices[0].dtype)
            for owner in np.unique(owners[some]):
                own = owners[some] == owner
                block[own] = matrices[owner][rows[some][own]]
            yield block

    def data(self, vectors: Floats, points: Floats) -> SegmentData:
        """The merged data, given its matrices."""
        parts_data = [segment.data for segment in self.sources]
        lengths = self._ordered([data.points.lengths for data in parts_data])
        tables = [data.keys for data in parts_data]
        keys = self._columns(tables, lambda _, parts: StoredColumn.of(self._joined(parts)))
        first = parts_data[0].points
        return SegmentData(vectors, Vectors(points, lengths, first.metric.name, first.scale), keys)

    def join_columns(self, current: Sequence[Segment], scratch: Scratch) -> None:
        """Do most of the work of `segment` beforehand, since writes wait while that runs."""
        tables = self._tables(current)
        size = sum(column.nbytes for table in tables for column in table.values())

        def join(name: str, parts: Parts) -> StoredColumn:
            arrow_type = _arrow_type(parts)
            if size <= _IN_MEMORY_BYTES:
                array = self._joined(parts)
            elif any(part and COLUMN_TYPES[part.type].is_plain_text for part in parts):
                array = scratch.joined_texts(self._text_blocks(parts), arrow_type)
            else:
                array = scratch.copy(self._joined(parts))
            self._joined_ahead[name] = parts, (column := StoredColumn.of(array))
            return column

        self._columns(tables, join)

    def segment(self, data: SegmentData, current: Sequence[Segment]) -> Segment:
        """The merged segment, with every change that its sources have in `current`."""
        latest = {segment.data: segment for segment in current}
        live = []
        for source in self.sources:
            version = latest.get(source.data)
            mask = version.live.mask if version else None
            live.append(np.full(source.data.size, bool(version)) if mask is None else mask)
        columns = self._columns(self._tables(current), self._up_to_date)
        return Segment.of(data, columns, LiveRows(self.size, self._ordered(live)))

    @cached_property
    def _origins(self) -> tuple[Ints, Ints]:
        """For each merged row, the number of its source and its row there."""
        owners = np.repeat(np.arange(len(self._rows)), [len(rows) for rows in self._rows])
        return self._in_order(owners), self._in_order(np.concatenate(self._rows))

    def _stacked(self, arrays: Sequence[Any]) -> Any:
        return np.concatenate([array[rows] for array, rows in zip(arrays, self._rows, strict=True)])

    def _ordered(self, arrays: Sequence[Any]) -> Any:
        return self._in_order(self._stacked(arrays))

    def _in_order(self, stacked: Any) -> Any:
        return stacked if self._order is None else stacked[self._order]

    def _tables(self, current: Sequence[Segment]) -> list[Table]:
        """The columns of the sources in `current`. One that has no live rows has been dropped."""
        latest = {segment.data: segment.columns for segment in current}
        return [latest.get(source.data, {}) for source in self.sources]

    def _columns(
        self, tables: Sequence[Table], join: Callable[[str, Parts], StoredColumn]
    ) -> dict[str, StoredColumn]:
        if len(tables) == 1 and self.size == self.sources[0].data.size:
            return dict(tables[0])  # no row moves, so the columns keep their files
        names = {name: None for table in tables for name in table}
        return {name: join(name, [table.get(name) for table in tables]) for name in names}

    def _joined(self, parts: Parts) -> Any:
        arrays = []
        for part, rows in zip(parts, self._rows, strict=True):
            array = part.array if part else pa.nulls(len(rows), _arrow_type(parts))
            arrays.append(array if len(array) == len(rows) else array.take(rows))
        array = pa.concat_arrays(arrays)
        return array if self._order is None else array.take(self._order)

    def _text_blocks(self, parts: Parts) -> Iterator[Any]:
        """What `_joined` would give, a little at a time."""
        sizes = [
            part.text_bytes(rows) if part else np.zeros(len(rows), np.int64)
            for part, rows in zip(parts, self._rows, strict=True)
        ]
        for places in text_blocks(self._in_order(np.concatenate(sizes))):
            yield self._cells(parts, places)

    def _cells(self, parts: Parts, places: Ints) -> Any:
        """The values at some places of a merged column."""
        owners, rows = (own[places] for own in self._origins)
        arrays = []
        for owner in np.unique(owners):
            part, own = parts[owner], rows[owners == owner]
            arrays.append(part.take_array(own) if part else pa.nulls(len(own), _arrow_type(parts)))
        if len(arrays) == 1:
            return arrays[0]
        return pa.concat_arrays(arrays).take(owners.argsort(kind="stable").argsort())

    def _up_to_date(self, name: str, parts: Parts) -> StoredColumn:
        """A column that `join_columns` has made, with a patch for what has changed since."""
        earlier, column = self._joined_ahead.get(name, ((), None))
        if column and COLUMN_TYPES[column.type].arrow == _arrow_type(parts):
            if earlier == parts:
                return column
            changed = map(_changed_rows, earlier, parts, self.sources)
            places = np.flatnonzero(self._ordered(list(changed)))
            if not len(places):
                return column
            if len(places) <= _PATCHED_SHARE * self.size:
                return column.patched(Layer(self._cells(parts, places), places))
        return StoredColumn.of(self._joined(parts))


def _arrow_type(parts: Parts) -> Any:
    return next(COLUMN_TYPES[part.type].arrow for part in parts if part)


def _changed_rows(before: StoredColumn | None, after: StoredColumn | None, source: Segment) -> Mask:
    """The rows in which two versions of a source's column may differ."""
    if not (before and after and before.layers[0] is after.layers[0]):
        return np.full(source.data.size, before is not after)
    changed = np.zeros(source.data.size, bool)
    for patch in after.layers[1:]:
        if patch not in before.layers:
            changed[patch.rows] = True
    return changed
