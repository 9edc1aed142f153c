"""A collection, or one shard of it, at one position of its log. Readers hold no lock."""

import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from nearkin.core.columns import ID, Column, concatenate, nulls
from nearkin.core.schema import Batch
from nearkin.core.vectors import Matrix
from nearkin_server import workers
from nearkin_server.arrays import Doubles, Ints, Mask
from nearkin_server.index.allowed import Allowed
from nearkin_server.index.searcher import Goal
from nearkin_server.index.top_k import smallest_at
from nearkin_server.memory import within_budget
from nearkin_server.segment.columns import digest, sorted_distinct
from nearkin_server.segment.filters import compile_filter
from nearkin_server.segment.segment import Segment
from nearkin_server.segment.sizes import CELL_BYTES, check_reply, text_names
from nearkin_server.segment.system_columns import LAST
from nearkin_server.shard.protocol import Classes, Neighbors, SearchParams
from nearkin_server.space.vectors import Queries
from nearkin_server.storage.arrow import from_arrow
from nearkin_server.storage.entries import CollectionState

# A read that cannot be larger than this is not worth sizing.
_UNSIZED_BYTES = 64 << 10


class Places(NamedTuple):
    """Where some rows are: in which segment, and at which of its rows."""

    #: One number stands for them all.
    segments: Ints | int
    rows: Ints


class Snapshot:
    def __init__(self, state: CollectionState, segments: Sequence[Segment]) -> None:
        self.state = state
        self.segments = segments
        self._classes: dict[str, Classes] = {}
        self._longest_texts: dict[str, int] = {}

    def neighbours(
        self, queries: Queries, k: int, params: SearchParams, names: Sequence[str]
    ) -> Neighbors:
        plans: set[str] = set()
        places, distances = self._nearest(queries, k, params, plans)
        count, width = distances.shape
        counts = np.array([width]) if count == 1 else np.full(count, width)
        columns = self._read(places, names, is_reply=True)
        return Neighbors(counts, distances.ravel(), columns, plans)

    def _nearest(
        self, queries: Queries, k: int, params: SearchParams, plans: set[str]
    ) -> tuple[Places, Doubles]:
        goal = Goal(params.recall or self.state.schema.settings.recall, params.call, params.dropped)
        owners, parts = [], []
        for number, allowed in enumerate(self._allowed(params)):
            if allowed.count and queries.size:
                segment = self.segments[number]
                segment.data.last_search = time.monotonic()
                own_k = min(k, allowed.count)
                parts.append(segment.searcher.nearest(queries, own_k, allowed, goal, plans))
                owners.append(number)
        if not parts:
            plans.add("exact")
            return Places(0, np.empty(0, np.int64)), np.empty((queries.size, 0))
        if len(parts) == 1:
            return Places(owners[0], parts[0].rows.ravel()), parts[0].distances
        pairs = zip(owners, parts, strict=True)
        stamps = np.concatenate([self.segments[n].data.stamps.take(p.rows) for n, p in pairs], 1)
        rows, distances = (np.concatenate(arrays, 1) for arrays in zip(*parts, strict=True))
        best = smallest_at(stamps, distances, min(k, rows.shape[1]))
        segments = np.repeat(owners, [part.rows.shape[1] for part in parts])
        flat = best.ravel()
        return Places(segments.take(flat % len(segments)), rows.take(flat)), distances.take(best)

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
            keys, rows = self.segments[number].in_order(order, allowed)
            start = keys.searchsorted(after, "right")
            end = min(start + limit, keys.searchsorted(until, "right"))
            keys, rows = keys[start:end], rows[start:end]
            parts.append(np.stack([keys, np.full(len(keys), number), rows]))
        keys, segments, rows = np.concatenate(parts, axis=1)
        first = keys.argsort(kind="stable")[:limit]
        return self._batch(Places(segments[first], rows[first]), [*names, order], vectors)

    def count(self, params: SearchParams) -> int:
        return sum(allowed.count for allowed in self._allowed(params))

    def classes(self, name: str) -> Classes:
        if name not in self._classes:
            self._classes[name] = classes_of([segment.distinct(name) for segment in self.segments])
        return self._classes[name]

    def locate(self, ids: Column) -> tuple[Mask, Places]:
        """Which of the ids are live, and where those are."""
        workers.expect(ids.size * len(self.segments) * 3e-7)
        segments, rows = np.zeros(ids.size, np.int64), np.full(ids.size, -1)
        for number, segment in enumerate(self.segments if ids.size else ()):
            own = segment.find(ids)
            segments[own >= 0] = number
            np.maximum(rows, own, out=rows)
        found = rows >= 0
        return found, Places(0 if len(self.segments) == 1 else segments[found], rows[found])

    def columns(self, places: Places, names: Sequence[str]) -> dict[str, Column]:
        """Read columns, however large. Applying a write relies on that."""
        types = self.state.schema.types
        if not len(places.rows):
            return {
                name: nulls(0, "int" if name[0] == "\0" else types.get(name, "null"))
                for name in names
            }

        if isinstance(places.segments, int):
            segment, rows = self.segments[places.segments], places.rows
            return {name: segment.take(name, types, rows) for name in names}
        groups, back = self._grouped(places)
        return {
            name: concatenate([own.take(name, types, rows) for own, rows in groups]).take(back)
            for name in names
        }

    def _batch(self, places: Places, names: Sequence[str], vectors: bool) -> Batch:
        matrix = None
        if vectors:
            settings = self.state.schema.settings
            workers.expect(len(places.rows) * settings.dim * 5e-9)
            values = np.empty((len(places.rows), settings.dim), settings.precision)
            for number in np.unique(places.segments) if len(values) else ():
                own = slice(None) if isinstance(places.segments, int) else places.segments == number
                values[own] = self.segments[number].data.vectors[places.rows[own]]
            matrix = Matrix(values)
        # A delete reads the ids of its rows, and must go on when memory is short.
        only_keys = all(name == ID or name[0] == "\0" for name in names)
        columns = self.columns(places, names) if only_keys else self._read(places, names)
        return Batch(columns, matrix)

    def _read(
        self, places: Places, names: Sequence[str], is_reply: bool = False
    ) -> dict[str, Column]:
        """Read columns if there is room. A few long cells that are asked for many times over can
        come to far more than the collection holds, so they are sized first."""
        schema, count = self.state.schema, len(places.rows)
        texts, size = text_names(names, schema.types), CELL_BYTES * count * len(names)
        at_most = size + count * sum(map(self._longest_text, texts))
        if at_most > _UNSIZED_BYTES:
            workers.expect(count * len(texts) * 2e-8)
            size += sum(
                int(own.text_bytes(texts, rows).sum()) for own, rows in self._grouped(places)[0]
            )
            workers.expect(size * 2e-9)
        if is_reply:
            check_reply(size, schema.settings.shards)
        return within_budget(size, lambda: self.columns(places, names))

    def _longest_text(self, name: str) -> int:
        if name not in self._longest_texts:
            layers = (layer for own in self.segments for layer in own.cells(name).layers)
            self._longest_texts[name] = max((layer.longest_text for layer in layers), default=0)
        return self._longest_texts[name]

    def _grouped(self, places: Places) -> tuple[list[tuple[Segment, Ints]], Ints | slice]:
        """The rows by segment, and the order that puts them back."""
        if isinstance(places.segments, int):
            return [(self.segments[places.segments], places.rows)], slice(None)
        segments = places.segments
        sizes = np.bincount(segments)
        numbers = sizes.nonzero()[0].tolist()
        if len(numbers) == 1:
            return [(self.segments[numbers[0]], places.rows)], slice(None)
        positions = [(segments == number).nonzero()[0] for number in numbers]
        back = np.empty(len(segments), np.int64)
        back[np.concatenate(positions)] = np.arange(len(segments))
        pairs = zip(numbers, positions, strict=True)
        return [(self.segments[number], places.rows.take(own)) for number, own in pairs], back

    def _allowed(self, params: SearchParams) -> list[Allowed]:
        where, having = params.where, params.having
        condition = None if where is None else compile_filter(where, self.state.schema)
        return [segment.allowed(condition, having) for segment in self.segments]


def classes_of(parts: Sequence[Any]) -> Classes:
    """The union of Arrow arrays that are each sorted and distinct."""
    parts = [part for part in parts if len(part)]
    workers.expect(sum(map(len, parts)) * 2e-7)
    if not parts:
        return Classes(nulls(0), "none")
    labels = from_arrow(parts[0] if len(parts) == 1 else sorted_distinct(pa.concat_arrays(parts)))
    return Classes(labels, digest(labels))
