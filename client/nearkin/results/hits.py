"""The result of a search."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray

from nearkin.core import wire
from nearkin.core.columns import ID, LABEL, Column, join_columns, nulls
from nearkin.core.cursors import cursor_of
from nearkin.core.rpc import Rpc
from nearkin.core.vectors import Matrix
from nearkin.errors import FailedPrecondition
from nearkin.results.base import Selection, Table, Tabular, joined, positions, with_fields
from nearkin.v1.search_pb2 import Neighbors


@dataclass(frozen=True)
class Neighbor:
    """One row of a search result."""

    id: int | str
    distance: float
    label: int | float | str | bool | None
    metadata: dict[str, Any]
    #: Its distance minus the boost, if there is one.
    score: float = field(default=math.nan, compare=False, repr=False)
    #: With ``vectors=True``.
    vector: NDArray[Any] | None = field(default=None, compare=False, repr=False)


class Hits(Tabular):
    """The neighbours of a batch of queries, nearest first.

    The arrays have shape (queries, neighbours). If the queries have different numbers of
    neighbours, the arrays raise an error, and ``hits[i]`` gives each query's rows.
    A slice, a list of positions or a mask gives the `Hits` of those queries.
    """

    def __init__(self, parts: Sequence[Neighbors], asked: Rpc | None = None) -> None:
        # Columns are decoded on demand: few callers read them all.
        self._parts = parts
        #: The call, if it was for one query and so can have pages.
        self._asked = asked

    @cached_property
    def ids(self) -> NDArray[Any]:
        """The neighbours' ids: integers, or strings in an array of objects."""
        return self._shaped(joined(self._parts, "ids"))

    @cached_property
    def distances(self) -> NDArray[np.float64]:
        """Under the collection's metric. Smaller is nearer, so ``"dot"`` negates the product."""
        return self._shaped(joined(self._parts, "distances"))

    @cached_property
    def scores(self) -> NDArray[np.float64]:
        """What the rows are ranked by: their distance minus the boost, if there is one."""
        return self._shaped(self._scores)

    @cached_property
    def vectors(self) -> NDArray[Any]:
        """With ``vectors=True``: the rows' vectors, with shape (queries, neighbours, columns)."""
        if self._vectors is None:
            raise FailedPrecondition("to have the neighbours' vectors, search with vectors=True")
        return self._vectors.take(self._shaped(np.arange(len(self._vectors))), axis=0)

    @cached_property
    def cursor(self) -> str:
        """Pass it as ``after=`` to the same call, for the next page."""
        return cursor_of(self._asked, self._parts[0])

    @cached_property
    def counts(self) -> NDArray[np.int64]:
        """The number of neighbours of each query."""
        return joined(self._parts, "counts")

    @property
    def plan(self) -> str:
        """How they were found, such as ``"exact"`` or ``"ivf widened"``."""
        return "+".join(sorted({plan for part in self._parts for plan in part.plan.split("+")}))

    @cached_property
    def labels(self) -> NDArray[Any]:
        """The neighbours' labels, with None for a row that has none."""
        return self._shaped(self._labels.to_array())

    @cached_property
    def metadata(self) -> dict[str, NDArray[Any]]:
        """The fields that were asked for with ``fields=``."""
        return {name: self._shaped(self._columns[name].to_array()) for name in self._fields}

    @property
    def truncated(self) -> NDArray[np.bool_]:
        """For ``within``: whether each query has more rows in range than its limit."""
        if not self._parts[0].HasField("truncated"):
            return np.zeros(len(self), bool)
        return joined(self._parts, "truncated")

    @property
    def found(self) -> NDArray[np.bool_]:
        """For ``similar``: whether each id asked for is known, and so has a place here."""
        if not self._parts[0].HasField("found"):
            return np.ones(len(self), bool)
        return joined(self._parts, "found")

    def __len__(self) -> int:
        return len(self.counts)

    @overload
    def __getitem__(self, query: int | np.integer[Any]) -> list[Neighbor]: ...

    @overload
    def __getitem__(self, query: Selection) -> "Hits": ...

    def __getitem__(self, query: int | np.integer[Any] | Selection) -> "list[Neighbor] | Hits":
        if not isinstance(query, int | np.integer):
            return self._of_queries(positions(query, len(self)))
        if not -len(self) <= query < len(self):
            skipped = "; unknown ids were skipped, see hits.found" if not self.found.all() else ""
            raise IndexError(
                f"hits[{query}] would be the neighbours of query {query}, but the number of "
                f"queries is {len(self)}{skipped}"
            )
        end = self._ends[query]
        rows = slice(end - self.counts[query], end)
        columns = [self._columns[ID], self._labels, *map(self._columns.__getitem__, self._fields)]
        cells = zip(*(column.take(rows).to_list() for column in columns), strict=True)
        distances, scores = self._distances[rows].tolist(), self._scores[rows].tolist()
        vectors = [None] * len(distances) if self._vectors is None else self._vectors[rows]
        return [
            Neighbor(id, distance, label, dict(zip(self._fields, values, strict=True)), score, own)
            for distance, score, own, (id, label, *values) in zip(
                distances, scores, vectors, cells, strict=True
            )
        ]

    def __iter__(self) -> Iterator[list[Neighbor]]:
        return (self[query] for query in range(len(self)))

    def __repr__(self) -> str:
        return f"Hits({len(self)} queries, {len(self._distances)} neighbours, plan={self.plan!r})"

    def _table(self) -> Table:
        first: Table = {
            "query": np.repeat(np.arange(len(self)), self.counts),
            "rank": _ranks(self.counts),
            ID: self._columns[ID],
            "distance": self._distances,
        }
        if self._parts[0].HasField("scores"):
            first["score"] = self._scores
        vectors: Table = {} if self._vectors is None else {"vector": self._vectors}
        return with_fields(first, self._columns, vectors)

    def _of_queries(self, queries: NDArray[np.int64]) -> "Hits":
        counts = self.counts[queries]
        rows = np.repeat(self._ends[queries] - counts, counts) + _ranks(counts)
        part = Neighbors(plan=self.plan)
        wire.write_array(part.counts, counts)
        wire.write_array(part.distances, self._distances[rows])
        wire.write_array(part.truncated, self.truncated[queries])
        wire.write_columns(part, {name: own.take(rows) for name, own in self._columns.items()})
        if self._parts[0].HasField("scores"):
            wire.write_array(part.scores, self._scores[rows])
        if self._vectors is not None:
            wire.write_matrix(part.vectors, Matrix(self._vectors[rows]))
        return Hits([part])

    @cached_property
    def _scores(self) -> NDArray[np.float64]:
        is_boosted = self._parts[0].HasField("scores")
        return joined(self._parts, "scores") if is_boosted else self._distances

    @cached_property
    def _vectors(self) -> NDArray[Any] | None:
        if not self._parts[0].HasField("vectors"):
            return None
        return np.concatenate([wire.read_matrix(part.vectors).values for part in self._parts])

    @cached_property
    def _distances(self) -> NDArray[np.float64]:
        return joined(self._parts, "distances")

    @cached_property
    def _columns(self) -> dict[str, Column]:
        return join_columns([wire.read_columns(part) for part in self._parts])

    @cached_property
    def _ends(self) -> NDArray[np.int64]:
        return np.cumsum(self.counts)

    @cached_property
    def _labels(self) -> Column:
        return self._columns.get(LABEL) or nulls(len(self._distances))

    @cached_property
    def _fields(self) -> list[str]:
        return [name for name in self._columns if name not in (ID, LABEL)]

    def _shaped(self, flat: NDArray[Any]) -> NDArray[Any]:
        if len(self._parts) == 1 and len(self._parts[0].counts.packed) == 8:  # one query
            return flat[None]
        counts = self.counts
        if len(counts) > 1 and counts.min() != counts.max():
            raise FailedPrecondition(
                f"the queries have from {counts.min()} to {counts.max()} neighbours, which no "
                "array can hold; use hits[i] for each query's rows, and hits.counts"
            )
        return flat.reshape(len(counts), len(flat) // max(len(counts), 1))


def _ranks(counts: NDArray[np.int64]) -> NDArray[np.int64]:
    """Each neighbour's place among those of its query."""
    starts: NDArray[np.int64] = np.repeat(counts.cumsum() - counts, counts)
    return np.arange(len(starts)) - starts
