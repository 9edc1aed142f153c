"""Joining the live rows of several segments into one."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from nearkin.core.vectors import Floats
from nearkin_server.segment.columns import StoredColumn
from nearkin_server.segment.live import LiveRows
from nearkin_server.segment.segment import Segment, SegmentData
from nearkin_server.space.vectors import Vectors
from nearkin_server.storage.column_types import COLUMN_TYPES

_BLOCK_BYTES = 4 << 20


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

    def blocks(self, matrices: Sequence[Floats]) -> Iterator[Floats]:
        """The merged rows of one matrix for each segment, a little at a time."""
        step = max(_BLOCK_BYTES // matrices[0][:1].nbytes, 1)
        if self._order is None:
            for matrix, rows in zip(matrices, self._rows, strict=True):
                for start in range(0, len(rows), step):
                    some = slice(start, start + step)
                    yield matrix[some] if len(rows) == len(matrix) else matrix[rows[some]]
            return
        owners = np.repeat(np.arange(len(matrices)), [len(rows) for rows in self._rows])[
            self._order
        ]
        rows = np.concatenate(self._rows)[self._order]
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
        keys = self._columns([data.keys for data in parts_data])
        first = parts_data[0].points
        return SegmentData(vectors, Vectors(points, lengths, first.metric.name, first.scale), keys)

    def segment(self, data: SegmentData, current: Sequence[Segment]) -> Segment:
        """The merged segment, with every change that its sources have in `current`."""
        latest = {segment.data: segment for segment in current}
        tables, live = [], []
        for source in self.sources:
            version = latest.get(source.data)  # one without live rows has been dropped
            tables.append(version.columns if version else {})
            mask = version.live.mask if version else None
            live.append(np.full(source.data.size, bool(version)) if mask is None else mask)
        return Segment.of(data, self._columns(tables), LiveRows(self.size, self._ordered(live)))

    def _stacked(self, arrays: Sequence[Any]) -> Any:
        return np.concatenate([array[rows] for array, rows in zip(arrays, self._rows, strict=True)])

    def _ordered(self, arrays: Sequence[Any]) -> Any:
        stacked = self._stacked(arrays)
        return stacked if self._order is None else stacked[self._order]

    def _columns(self, tables: Sequence[Mapping[str, StoredColumn]]) -> dict[str, StoredColumn]:
        if len(tables) == 1 and self.size == self.sources[0].data.size:
            return dict(tables[0])  # no row moves, so the columns keep their files
        types = {name: column.type for table in tables for name, column in table.items()}
        merged = {}
        for name, type in types.items():
            parts, arrow_type = [], COLUMN_TYPES[type].arrow
            for table, rows in zip(tables, self._rows, strict=True):
                array = table[name].array if name in table else pa.nulls(len(rows), arrow_type)
                parts.append(array if len(array) == len(rows) else array.take(rows))
            array = pa.concat_arrays(parts)
            merged[name] = StoredColumn.of(
                array if self._order is None else array.take(self._order)
            )
        return merged
