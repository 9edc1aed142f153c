"""The small protocol that every feature reads through. It speaks ids and columns, never row
numbers, so one snapshot and a set of shards can both stand behind it."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from nearkin.core import limits
from nearkin.core.columns import Column, join_columns
from nearkin.core.expressions import Expression, Filter
from nearkin.core.schema import Batch
from nearkin.errors import NotFound, Unavailable
from nearkin_server.arrays import Doubles, Ints, Mask
from nearkin_server.index.tuning.router import QuerySource
from nearkin_server.lazy import Slot
from nearkin_server.segment.sizes import bytes_in, check_reply
from nearkin_server.segment.system_columns import LAST
from nearkin_server.space.vectors import Queries
from nearkin_server.storage.entries import CollectionState


class SearchParams(NamedTuple):
    """Which rows a read considers, and how surely a search finds the nearest of them."""

    where: Filter | None = None
    #: A column in which the rows must have a value.
    having: str | None = None
    #: 1 asks for exact search; None, for the collection's target.
    recall: float | None = None
    #: What made the queries. Each call earns its trust in an index by itself.
    call: QuerySource = "search"
    #: How many of the rows found the caller expects to drop.
    dropped: int = 0
    #: A search then ranks by distance minus this, and gives those scores as its distances.
    boost: Expression | None = None
    #: With a boost: the weight of the example that made the queries; see `weighted`.
    weight: float = 1


def weighted(distances: Doubles, weights: Doubles | float) -> Doubles:
    """A heavier example draws rows nearer, whether distances are positive or negative."""
    if isinstance(weights, float | int) and weights == 1:
        return distances
    return np.where(distances > 0, distances / weights, distances * weights)


class Neighbors(NamedTuple):
    """Each query's rows in turn, as flat columns."""

    counts: Ints
    distances: Doubles
    columns: dict[str, Column]
    plans: set[str]

    @property
    def table(self) -> Doubles:
        """The distances by query, where the counts are equal."""
        return self.distances.reshape(
            len(self.counts), len(self.distances) // max(len(self.counts), 1)
        )

    def take(self, counts: Ints, places: slice | NDArray[Any]) -> "Neighbors":
        columns = {name: column.take(places) for name, column in self.columns.items()}
        return Neighbors(counts, self.distances[places], columns, self.plans)

    @classmethod
    def join(cls, parts: Sequence["Neighbors"]) -> "Neighbors":
        """The parts of one reply, which together must keep to its limit."""
        if len(parts) > 1:
            check_reply(sum(bytes_in(part.columns) for part in parts))
        return cls.stack(parts)

    @classmethod
    def stack(cls, parts: Sequence["Neighbors"]) -> "Neighbors":
        return cls(
            np.concatenate([part.counts for part in parts]),
            np.concatenate([part.distances for part in parts]),
            join_columns([part.columns for part in parts]),
            set().union(*(part.plans for part in parts)),
        )


#: From queries, k, and how many of those k the caller expects to drop, to their neighbours.
Nearest = Callable[[Queries, int, int], Neighbors]


class Classes(NamedTuple):
    """The distinct values of a column, and a digest by which a client can tell that it has them."""

    #: Sorted.
    labels: Column
    digest: str


class Reader(Protocol):
    """A collection at one position of its log. It never changes, and any thread may use it."""

    state: CollectionState

    @property
    def layout(self) -> Hashable:
        """Equal for readers on which a read costs about the same, and finds the same caches."""
        return None

    def prepared(self, key: Hashable, has_values: bool = False) -> Slot:
        """A place for what has been prepared from this reader. Only this reader can give it back,
        so it is never out of date. A reader that lasts for one call keeps nothing.

        A key that `has_values` of a filter or a boost may never come again, so it can push out
        only others like it.
        """
        return Slot()

    def prepare_search(self, params: SearchParams, names: Sequence[str]) -> Nearest:
        """`neighbours`, with all the work done that does not depend on the queries or on k."""
        return lambda queries, k, dropped: self.neighbours(
            queries, k, params._replace(dropped=dropped), names
        )

    def neighbours(
        self, queries: Queries, k: int, params: SearchParams, names: Sequence[str]
    ) -> Neighbors:
        """For each query, the nearest min(k, matching) rows, with the named columns."""

    def get(self, ids: Column, names: Sequence[str], vectors: bool = False) -> tuple[Mask, Batch]:
        """Which of the ids exist, and the rows of those in the same order."""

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
        """The first rows above `after` and up to `until` in the column `order`, with that column.

        It is `CREATED_SEQ` or `SAMPLE_KEY`. By the second, the rows are a random sample that
        does not depend on how they are stored.
        """

    def count(self, params: SearchParams) -> int: ...

    def classes(self, name: str) -> Classes:
        """The distinct values of a column among live rows."""


def fetch(
    reader: Reader, ids: Column, names: Sequence[str], skip: bool, vectors: bool = False
) -> tuple[Mask, Batch]:
    """As `Reader.get`, but checks the ids, and refuses unknown ones unless told to skip them."""
    found, rows = reader.get(reader.state.schema.ids(ids), names, vectors)
    if not skip and np.count_nonzero(found) < len(found):
        unknown = ids.values[~found]
        others = f", nor {len(unknown) - 1} more of those given" if len(unknown) > 1 else ""
        raise NotFound(f"no row has id {limits.quoted(unknown[:1].tolist()[0])}{others}")
    return found, rows


class Outdated(Unavailable):
    """A shard no longer has the position that was asked for. The call can start again."""
