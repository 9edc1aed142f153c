"""The tail: the small segment that new rows join.

Its arrays have room to spare. A write fills the next rows in, and makes a segment that views one
more stretch of the same arrays. Earlier versions view less of them, and so never see a change.
"""

from collections.abc import Mapping
from itertools import repeat
from typing import Any

import numpy as np

from nearkin.core.columns import DTYPES, ID, Column, ColumnType
from nearkin.core.schema import Points, Settings
from nearkin_server.arrays import Ints
from nearkin_server.lazy import cached_property
from nearkin_server.segment.columns import Layer, StoredColumn
from nearkin_server.segment.data import SegmentData, WantedIds
from nearkin_server.segment.live import LiveRows
from nearkin_server.segment.segment import Segment
from nearkin_server.segment.sizes import bytes_in
from nearkin_server.segment.system_columns import CREATED_SEQ, SEQ
from nearkin_server.space.vectors import Vectors
from nearkin_server.storage.arrow import to_arrow
from nearkin_server.storage.column_types import COLUMN_TYPES

_LEAST_ROOM = 16


def appended(
    tail: Segment | None, points: Points, columns: Mapping[str, Column], settings: Settings
) -> Segment:
    """The tail with more rows, or a new one. Only one thread at a time may call this for a shard.

    `columns` includes the ids and the sequence numbers, which must be above those of the tail.
    """
    start = tail.data.size if tail else 0
    end = start + len(points.vectors)
    arrays = tail.data.arrays if tail and isinstance(tail.data, _TailData) else None
    # Rows may be added in place only after the newest version, or they would overwrite another's.
    if arrays is None or arrays.size != start or arrays.room < end:
        arrays = _Arrays(max(2 * end, _LEAST_ROOM), points, tail)
    arrays.add_rows(points, columns[ID])
    earlier = {**tail.data.keys, **tail.columns} if tail else {}
    stored = {
        name: arrays.column(name, earlier.get(name), columns.get(name), start)
        for name in {**earlier, **columns}
    }
    keys = {name: stored.pop(name) for name in (ID, SEQ, CREATED_SEQ)}
    live = tail.live.extended(end) if tail else LiveRows(end)
    data = _TailData(arrays, keys, settings)
    if tail:
        data.last_search = tail.data.last_search
    return Segment.of(data, stored, live)


class _Arrays:
    """What the versions of one tail share."""

    def __init__(self, room: int, like: Points, tail: Segment | None) -> None:
        """It starts with the vectors and ids of `tail`."""
        self.room, self.size = room, 0
        self.vectors = self.points = np.empty((room, like.vectors.shape[1]), like.vectors.dtype)
        if like.values is not like.vectors:
            self.points = np.empty((room, like.values.shape[1]), like.values.dtype)
        self.lengths = np.empty(room)
        #: The last row of each id.
        self.rows: dict[Any, int] = {}
        self._columns: dict[str, _GrowingColumn] = {}
        if tail:
            data = tail.data
            ids = data.keys[ID].take(np.arange(data.size))
            self.add_rows(Points(data.vectors, data.points.values, data.points.lengths), ids)

    def add_rows(self, points: Points, ids: Column) -> None:
        start, end = self.size, self.size + ids.size
        self.size = end
        self.vectors[start:end] = points.vectors
        if self.points is not self.vectors:
            self.points[start:end] = points.values
        self.lengths[start:end] = points.lengths
        self.rows.update(zip(ids.values.tolist(), range(start, end), strict=True))

    def column(
        self, name: str, earlier: StoredColumn | None, cells: Column | None, start: int
    ) -> StoredColumn:
        """A column of all the rows: as it was `earlier`, and with `cells` from row `start`."""
        growing = self._columns.get(name)
        if growing is None or growing.newest is not earlier:  # An update has replaced it.
            source = cells or earlier
            assert source
            growing = self._columns[name] = _GrowingColumn(source.type, self.room)
            if earlier:
                growing.put(earlier.take(np.arange(start)), 0)
        if cells:
            growing.put(cells, start)
        return growing.view(self.size)


class _GrowingColumn:
    """One column of a tail. A cell is null until it is put."""

    def __init__(self, type: ColumnType, room: int) -> None:
        self.newest: StoredColumn | None = None
        self._type, self._is_text = type, COLUMN_TYPES[type].is_text
        self._values, self._present = np.zeros(room, DTYPES[type]), np.zeros(room, bool)
        self._filled = self._text_bytes = self._longest_text = 0

    def put(self, cells: Column, start: int) -> None:
        count, present = len(cells.values), cells.present
        self._values[start : start + count] = cells.values
        self._present[start : start + count] = True if present is None else present
        self._filled += count if present is None else int(np.count_nonzero(present))
        if self._is_text:
            self._text_bytes += (size := bytes_in({"": cells}))
            longest = size if count == 1 else Layer(to_arrow(cells)).longest_text
            self._longest_text = max(self._longest_text, longest)

    def view(self, size: int) -> StoredColumn:
        present = None if self._filled == size else self._present[:size]
        column = Column(self._type, self._values[:size], present)
        nbytes = self._text_bytes + size * self._values.itemsize
        self.newest = StoredColumn([_TailLayer(column, nbytes, self._longest_text)])
        return self.newest


class _TailLayer(Layer):
    """A layer in NumPy, which is turned into Arrow only if a filter or a file needs it."""

    def __init__(self, column: Column, nbytes: int, longest_text: int) -> None:
        self._cells = self.numbers = column
        self.rows = None
        self.type, self.size = column.type, len(column.values)
        self.is_full = column.present is None
        self.is_text = COLUMN_TYPES[column.type].is_text
        self.nbytes, self.longest_text = nbytes, longest_text

    @cached_property
    def array(self) -> Any:
        return to_arrow(self._cells)

    def take(self, places: Ints) -> Column:
        return self._cells.take(places)


class _TailData(SegmentData):
    """One version of a tail's rows. It finds ids in a dictionary, so as not to sort them anew."""

    def __init__(
        self, arrays: _Arrays, keys: Mapping[str, StoredColumn], settings: Settings
    ) -> None:
        self.arrays, size = arrays, arrays.size
        vectors = arrays.vectors[:size]
        points = vectors if arrays.points is arrays.vectors else arrays.points[:size]
        super().__init__(vectors, Vectors.of(points, arrays.lengths[:size], settings), keys)

    def find(self, ids: WantedIds) -> Ints:
        found = map(self.arrays.rows.get, ids.column.values.tolist(), repeat(-1))
        rows = np.fromiter(found, np.int64, ids.column.size)
        # The dictionary has lost the row of an id that a later version has written again.
        return rows if rows.max(initial=-1) < self.size else super().find(ids)

    def row_of(self, id: Any) -> int:
        row = self.arrays.rows.get(id, -1)
        return row if row < self.size else super().row_of(id)
