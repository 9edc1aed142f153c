"""Immutable runs of rows, in the order in which they were written."""

import time
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from nearkin.core.columns import ID, Column, ColumnType, nulls
from nearkin_server.arrays import Ints
from nearkin_server.index.allowed import Allowed
from nearkin_server.index.searcher import Searcher
from nearkin_server.lazy import cached_property
from nearkin_server.segment.columns import StoredColumn
from nearkin_server.segment.data import SegmentData, WantedIds
from nearkin_server.segment.distinct import Distinct, distinct_by_layer
from nearkin_server.segment.filters import Condition
from nearkin_server.segment.live import LiveRows
from nearkin_server.segment.matching import KeptRows, Matcher
from nearkin_server.segment.system_columns import (
    SAMPLE_KEY,
    TEXT_BYTES,
    sized_names,
)
from nearkin_server.storage.records import Indexing
from nearkin_server.widening import WIDENING

# After a search, writes expect more of them for so long.
_SEARCHED_SECONDS = 1
_SMALL_ROWS = 4096
_SMALL_BYTES = 4 << 20


@dataclass(frozen=True, eq=False)
class Segment:
    """A `SegmentData`, with one version of its labels, metadata, deletions and index.

    Each change makes a new one, so any thread may read it without a lock.
    """

    data: SegmentData
    #: A column that is not here has no value in any row.
    columns: Mapping[str, StoredColumn]
    live: LiveRows
    searcher: Searcher
    indexing: Indexing | None = None
    _distinct: dict[str, list[Distinct]] = field(default_factory=dict, init=False)

    @classmethod
    def of(
        cls, data: SegmentData, columns: Mapping[str, StoredColumn], live: LiveRows | None = None
    ) -> "Segment":
        return cls(data, columns, live or LiveRows(data.size), Searcher.plain(data.points))

    @cached_property
    def is_small(self) -> bool:
        """Whether a pass over all of it is quick enough for the event loop, as the tail's is."""
        data = self.data
        if data.size > _SMALL_ROWS:
            return False
        columns = (data.keys[ID], *self.columns.values())
        return data.vectors.nbytes + sum(column.nbytes for column in columns) < _SMALL_BYTES

    @cached_property
    def layout(self) -> Hashable:
        """Equal for versions of a segment that share their index and the bulk of their columns,
        and with those whatever has been computed from them. It keeps none of that in memory."""
        bases = [column.layers[0] for column in self.columns.values()]
        return tuple(map(weakref.ref, (self.searcher, *bases)))

    def column(self, name: str) -> StoredColumn:
        return self.columns.get(name) or self.data.column(name)

    def column_reader(self, name: str, types: Mapping[str, ColumnType]) -> Callable[[Ints], Column]:
        """The function that reads some rows of a column."""
        if name.startswith(TEXT_BYTES):
            return lambda rows: Column("int", self.text_bytes(sized_names(name), rows))
        if name == SAMPLE_KEY:
            return self.data.sample_keys.take
        if stored := self.data.keys.get(name) or self.columns.get(name):
            return stored.take
        return lambda rows: nulls(len(rows), types.get(name, "null"))

    def text_bytes(self, names: Sequence[str], rows: Ints) -> Ints:
        """The size of the text that each of these rows has in the named columns."""
        sizes = np.zeros(len(rows), np.int64)
        for name in names:
            sizes += self.column(name).text_bytes(rows)
        return sizes

    def find(self, ids: WantedIds) -> Ints:
        """The live row of each id, or -1."""
        return self.live.only_live(self.data.find(ids))

    def allowed(
        self, condition: Condition | None, having: str | None, may_estimate: bool = False
    ) -> Allowed:
        """The live rows that meet a condition and have a value in a column.

        A caller that `may_estimate` their number asks `Allowed.counted` where it must know it.
        """
        if having is not None and self.column(having).is_full:
            having = None
        if condition is None and having is None:
            return self.live
        # Without an index, a search reads every allowed row.
        return self._kept_rows.find(condition, having, may_estimate and self.indexing is not None)

    @cached_property
    def _kept_rows(self) -> KeptRows:
        return KeptRows(Matcher(self.data, self.columns, self.live, self.is_small))

    def in_order(
        self, order: str, allowed: Allowed, after: int, until: int, limit: int
    ) -> tuple[Ints, Ints]:
        """The least values of a key that allowed rows have in a range, in order, and those rows."""
        if allowed.count <= _SMALL_ROWS:
            if order not in allowed.derived:
                keys = self.column(order).take(allowed.rows).values
                allowed.derived[order] = keys[places := keys.argsort()], allowed.rows[places]
            keys, rows = allowed.derived[order]
            start, end = keys.searchsorted([after, until], "right")
            return keys[start:end][:limit], rows[start:end][:limit]
        # Any delete gives other allowed rows, and a scan must not sort those for each page.
        keys, rows = self.data.sorted_by(order)
        start, end = keys.searchsorted([after, until], "right").tolist()
        width = limit
        while True:
            places = np.arange(start, min(start + width, end))
            own = places if rows is None else rows[places]
            kept = np.flatnonzero(allowed.allows(own))[:limit]
            if len(kept) == limit or start + width >= end:
                return keys[places[kept]], own[kept]
            width *= WIDENING

    def distinct(self, name: str) -> list[Distinct]:
        """Sets whose union is the values of a column among live rows."""
        if name not in self._distinct:
            self._distinct[name] = distinct_by_layer(self.column(name), self.live)
        return self._distinct[name]

    def without(self, rows: Ints) -> "Segment":
        """A version in which these distinct live rows are deleted."""
        # While searches come, the write copies the mask, or the next search would have to.
        is_searched = time.monotonic() < self.data.last_search + _SEARCHED_SECONDS
        live = self.live.without(rows, may_defer=not is_searched)
        return Segment(self.data, self.columns, live, self.searcher, self.indexing)

    def changed(self, rows: Ints, columns: Mapping[str, Column]) -> "Segment":
        cells = {
            name: self.column(name).changed(rows, column)
            for name, column in columns.items()
            if column.type != "null"
        }
        return replace(self, columns={**self.columns, **cells})
