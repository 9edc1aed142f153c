"""A collection, or one shard of it, at one position of its log. Readers hold no lock."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from nearkin.core.columns import ID, Column
from nearkin.core.schema import Batch
from nearkin.core.vectors import Floats, Matrix
from nearkin_server.arrays import Mask
from nearkin_server.index.allowed import Allowed
from nearkin_server.index.searcher import Goal
from nearkin_server.lazy import Slot, cached_property, slots
from nearkin_server.segment.data import WantedIds
from nearkin_server.segment.distinct import Distinct, union
from nearkin_server.segment.filters import compile_filter
from nearkin_server.segment.filters.boosts import compile_boost
from nearkin_server.segment.segment import Segment
from nearkin_server.segment.system_columns import DISTANCE, LAST
from nearkin_server.shard.boosting import BoostedSearch
from nearkin_server.shard.protocol import Classes, Nearest, Neighbors, SearchParams
from nearkin_server.shard.reading import ColumnReader, Places, SegmentSearch
from nearkin_server.space.vectors import Queries
from nearkin_server.storage.entries import CollectionState

# Each plan keeps the masks of its filter in memory.
_PLANS_KEPT = 64


class Snapshot:
    """The `Reader` over the segments that one process holds.

    Each write and each change of segments makes a new one. It never changes, apart from caches
    that racing threads would fill alike, so any thread may use it.
    """

    def __init__(self, state: CollectionState, segments: Sequence[Segment]) -> None:
        self.state = state
        self.segments = segments
        self._classes: dict[str, Classes] = {}

    @cached_property
    def layout(self) -> Hashable:
        """Identifies the large segments, which are what a measured time holds for.

        Deletes, small updates and writes to the tail leave it as it is.
        """
        return tuple(segment.layout for segment in self.segments if not segment.is_small)

    @cached_property
    def is_empty(self) -> bool:
        return not any(segment.live.count for segment in self.segments)

    def prepared(self, key: Hashable, has_values: bool = False) -> Slot:
        return self._plans_with_values(key) if has_values else self._plans(key)

    @cached_property
    def _plans(self) -> Callable[[Hashable], Slot]:
        # A plan must not refer to its snapshot, or replaced segments would outlive their readers.
        return slots(_PLANS_KEPT)

    @cached_property
    def _plans_with_values(self) -> Callable[[Hashable], Slot]:
        return slots(_PLANS_KEPT)

    def prepare_search(self, params: SearchParams, names: Sequence[str]) -> Nearest:
        schema = self.state.schema
        # An index may outlast the change to "flat" by a while.
        recall = 1 if schema.settings.index == "flat" else params.recall or schema.settings.recall
        goal = Goal(recall, params.call)
        columns = self._plans(("columns", *names))
        if columns.value is None:
            stored = [name for name in names if name != DISTANCE]
            columns.value = ColumnReader(schema, self.segments, stored)
        parts = self.segments, self._allowed(params, params.boost is None), goal, columns.value
        if params.boost is None:
            return SegmentSearch(*parts).nearest
        boost = None if self.is_empty else compile_boost(params.boost, schema)
        return BoostedSearch(*parts, boost, params.weight).nearest

    def neighbours(
        self, queries: Queries, k: int, params: SearchParams, names: Sequence[str]
    ) -> Neighbors:
        return self.prepare_search(params, names)(queries, k, params.dropped)

    def get(self, ids: Column, names: Sequence[str], vectors: bool = False) -> tuple[Mask, Batch]:
        found, places = self.locate(ids)
        return found, self._batch(places, names, vectors)

    def scan(
        self,
        order: str,
        after: int,
        limit: int,
        params: SearchParams,
        names: Sequence[str],
        vectors: bool = False,
        until: int = LAST,
    ) -> Batch:
        parts = [np.empty((3, 0), np.int64)]
        for number, allowed in enumerate(self._allowed(params)):
            keys, rows = self.segments[number].in_order(order, allowed, after, until, limit)
            parts.append(np.stack([keys, np.full(len(keys), number), rows]))
        keys, segments, rows = np.concatenate(parts, axis=1)
        first = keys.argsort(kind="stable")[:limit]
        return self._batch(Places(segments[first], rows[first]), [*names, order], vectors)

    def count(self, params: SearchParams) -> int:
        return sum(allowed.count for allowed in self._allowed(params))

    def classes(self, name: str) -> Classes:
        if name not in self._classes:
            parts = [part for segment in self.segments for part in segment.distinct(name)]
            self._classes[name] = _as_classes(parts)
        return self._classes[name]

    def locate(self, ids: Column) -> tuple[Mask, Places]:
        """Which of the ids are live, and where those are."""
        if ids.size == 1:
            return self._locate_one(ids.values.item())
        wanted = WantedIds(ids)
        if len(self.segments) == 1 and ids.size:
            rows = self.segments[0].find(wanted)
            found = rows >= 0
            return found, Places(0, rows[found])
        segments, rows = np.zeros(ids.size, np.int64), np.full(ids.size, -1)
        for number, segment in enumerate(self.segments if ids.size else ()):
            own = segment.find(wanted)
            segments[own >= 0] = number
            np.maximum(rows, own, out=rows)
        found = rows >= 0
        return found, Places(segments[found], rows[found])

    def _locate_one(self, id: int | str) -> tuple[Mask, Places]:
        for number, segment in enumerate(self.segments):
            row = segment.data.row_of(id)
            if row >= 0 and segment.live.has(row):
                return np.array([True]), Places(number, np.array([row]))
        return np.array([False]), Places(0, np.empty(0, np.int64))

    def columns(self, places: Places, names: Sequence[str]) -> dict[str, Column]:
        """Read columns, however large. Applying a write relies on that."""
        return ColumnReader(self.state.schema, self.segments, names).read(places)

    def _batch(self, places: Places, names: Sequence[str], vectors: bool) -> Batch:
        matrix = Matrix(self._vectors(places)) if vectors else None
        if not names:
            return Batch({}, matrix)
        reader = ColumnReader(self.state.schema, self.segments, names)
        # A delete reads the ids of its rows, and must go on when memory is short.
        if all(name == ID or name[0] == "\0" for name in names):
            return Batch(reader.read(places), matrix)
        return Batch(reader.read_if_room(places, is_reply=False), matrix)

    def _vectors(self, places: Places) -> Floats:
        groups = places.by_segment()[0]
        if len(groups) == 1 and len(places.rows):
            [(number, rows)] = groups
            return self.segments[number].data.vectors.take(rows, axis=0)
        values = self.state.schema.settings.row_format.empty(len(places.rows))
        for number, rows in groups if len(values) else ():
            values[places.segments == number] = self.segments[number].data.vectors[rows]
        return values

    def _allowed(self, params: SearchParams, may_estimate: bool = False) -> list[Allowed]:
        where, having = params.where, params.having
        # Without rows nothing matches, though the filter's fields may be unknown as yet. If
        # another shard has rows, that one refuses a wrong filter.
        if where is None or self.is_empty:
            return [segment.allowed(None, having) for segment in self.segments]
        condition = compile_filter(where, self.state.schema)
        return [segment.allowed(condition, having, may_estimate) for segment in self.segments]


def classes_of(parts: Sequence[Any]) -> Classes:
    """The union of Arrow arrays that are each sorted and distinct."""
    return _as_classes([Distinct(part) for part in parts])


def _as_classes(parts: Sequence[Distinct]) -> Classes:
    values = union(parts)
    return Classes(values.column, values.digest)
