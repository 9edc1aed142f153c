"""Reading the shards as one collection."""

from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar

import numpy as np

from nearkin.core import limits
from nearkin.core.columns import ID, Column, concatenate
from nearkin.core.schema import Batch, Schema
from nearkin_server.arrays import Mask
from nearkin_server.index.top_k import merge_sources
from nearkin_server.memory import within_budget
from nearkin_server.segment.columns import factorise
from nearkin_server.segment.sizes import CELL_BYTES, bytes_in, check_reply, text_names
from nearkin_server.segment.system_columns import LAST, SEQ, text_bytes_of
from nearkin_server.shard.partition import shard_of
from nearkin_server.shard.protocol import Classes, Neighbors, Reader, SearchParams
from nearkin_server.shard.snapshot import classes_of
from nearkin_server.space.vectors import Queries
from nearkin_server.storage.arrow import to_arrow
from nearkin_server.storage.entries import CollectionState

T = TypeVar("T")

# What one message to a shard carries at most.
_QUERY_BYTES = 16 << 20


class Scatter(Protocol):
    """How `Shards` reaches the shards, wherever they are."""

    def __call__(self, shards: Sequence[int], read: Callable[[int, Reader], T], /) -> list[T]:
        """Run a read on one replica of each of these shards. If one has none, it fails."""


class Shards(Reader):
    """A `Reader` over all the shards of a collection, at one position of its log."""

    def __init__(
        self, state: CollectionState, scatter: Scatter, classes: dict[str, tuple[int, Classes]]
    ) -> None:
        """`classes` keeps, between readers, those of each column with their position."""
        self.state = state
        self._scatter = scatter
        self._all = range(state.schema.settings.shards)
        self._classes = classes

    def neighbours(
        self, queries: Queries, k: int, params: SearchParams, names: Sequence[str]
    ) -> Neighbors:
        step = min(
            _QUERY_BYTES // max(queries.values[:1].nbytes, 1),
            limits.NEIGHBORS // max(k * len(self._all), 1),
        )
        if queries.size > (step := max(step, 1)):
            parts, size = [], 0
            for start in range(0, queries.size, step):
                some = queries.take(slice(start, start + step))
                parts.append(self.neighbours(some, k, params, names))
                check_reply(size := size + bytes_in(parts[-1].columns))
            return Neighbors.stack(parts)
        if queries.size * k <= most_neighbors(self.state.schema, names):
            return self._nearest(queries, k, params, names)
        return self._with_fields_last(queries, k, params, names)

    def _with_fields_last(
        self, queries: Queries, k: int, params: SearchParams, names: Sequence[str]
    ) -> Neighbors:
        """Every shard sends k rows, and most of those lose. So where fields may be large, the
        shards first tell only their size, and then send them once for each row that has won."""
        fields = [name for name in self.state.schema.fields if name in names]
        sizes = text_bytes_of(text_names(fields, self.state.schema.types))
        others = dict.fromkeys([ID, *(name for name in names if name not in fields)])
        found = self._nearest(queries, k, params, [*others, sizes])
        columns = dict(found.columns)
        size = int(columns.pop(sizes).values.sum()) + bytes_in(columns)
        size += CELL_BYTES * len(found.distances) * len(fields)
        check_reply(size)
        ids, places = factorise(columns[ID])

        def read() -> dict[str, Column]:
            rows = self.get(ids, [ID, *fields])[1].take(places)
            return {name: rows.columns[name] if name in fields else columns[name] for name in names}

        return found._replace(columns=within_budget(size, read))

    def _nearest(
        self, queries: Queries, k: int, params: SearchParams, names: Sequence[str]
    ) -> Neighbors:
        asked = shard_names(names, len(self._all))
        parts = self._scatter(self._all, lambda _, own: own.neighbours(queries, k, params, asked))
        return merged(parts, k, names)

    def get(self, ids: Column, names: Sequence[str], vectors: bool = False) -> tuple[Mask, Batch]:
        owners = shard_of(ids, len(self._all))
        shards = np.unique(owners).tolist() or [0]
        parts = self._scatter(
            shards, lambda n, shard: shard.get(ids.take(owners == n), names, vectors)
        )
        places = np.argsort(owners, kind="stable")[np.concatenate([found for found, _ in parts])]
        found = np.bincount(places, minlength=ids.size) > 0
        return found, Batch.join([rows for _, rows in parts]).take(places.argsort())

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
        rows = Batch.join(
            self._scatter(
                self._all, lambda _, s: s.scan(order, after, limit, params, names, vectors, until)
            )
        )
        return rows.take(rows.columns[order].values.argsort()[:limit])

    def count(self, params: SearchParams) -> int:
        return sum(self._scatter(self._all, lambda _, shard: shard.count(params)))

    def classes(self, name: str) -> Classes:
        position, classes = self._classes.get(name, (-1, None))
        if classes is None or position != self.state.position:
            parts = self._scatter(self._all, lambda _, shard: shard.classes(name))
            classes = classes_of([to_arrow(part.labels) for part in parts])
            self._classes[name] = self.state.position, classes
        return classes


def most_neighbors(schema: Schema, names: Sequence[str]) -> int:
    """How many rows with these columns are sure to fit in one shard's response."""
    fields = [name for name in schema.fields if name in names]
    texts = text_names(fields, schema.types)
    longest_row = CELL_BYTES * len(fields) + 4 * limits.TEXT_LENGTH * len(texts)
    return limits.MESSAGE_BYTES // max(longest_row, 1)


def shard_names(names: Sequence[str], shards: int) -> Sequence[str]:
    """The columns to ask each shard for. A merge needs the one that breaks ties too."""
    return names if shards == 1 else [*names, SEQ]


def merged(parts: Sequence[Neighbors], k: int, names: Sequence[str]) -> Neighbors:
    """The k nearest of the rows that the shards have found, which may come in any order."""
    counts, distances, columns, plans = parts[0]
    if len(parts) == 1:
        return Neighbors(counts, distances, {name: columns[name] for name in names}, plans)
    tables = [part.table for part in parts]
    seqs = [
        part.columns[SEQ].values.reshape(table.shape)
        for part, table in zip(parts, tables, strict=True)
    ]
    best = merge_sources(seqs, tables, k)
    places = best.ravel()
    return Neighbors(
        np.full(len(counts), best.shape[1]),
        np.concatenate(tables, axis=None).take(places),
        {name: concatenate([part.columns[name] for part in parts]).take(places) for name in names},
        plans.union(*[part.plans for part in parts]),
    )
