"""Options that may differ for each query of a batch, and so are cut along with the queries."""

from collections.abc import Callable, Iterable, Mapping
from itertools import chain, filterfalse
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from nearkin._operations.prepared import field, serialised_filter, where_field
from nearkin.core import wire
from nearkin.core.columns import Column, as_ids, concatenate
from nearkin.core.columns.arrays import as_array
from nearkin.core.columns.cells import is_null
from nearkin.core.columns.reading import is_lone
from nearkin.core.expressions import Filter
from nearkin.errors import InvalidArgument
from nearkin.v1 import search_pb2

#: One filter for all the queries, or a filter or None for each.
Where = Filter | Iterable[Filter | None] | None

_PLAIN_LISTS = {list, tuple, set, frozenset, range}


class PerQuery(Protocol):
    """A checked option of a call, which each of its requests gets a part of."""

    def field(self, method: str, queries: slice) -> bytes:
        """The option, serialised for a request that has these queries."""

    def query_bytes(self) -> NDArray[np.int64] | int:
        """About what each query adds to a request."""


class Lists(NamedTuple):
    """A list of values for each query."""

    #: Those of all the queries in turn.
    values: Column
    #: Where each query's values start, and where the last one's end.
    bounds: NDArray[np.int64]

    @classmethod
    def of(cls, lists: Any, what: str, read: Callable[[Any, str], Column] = as_ids) -> "Lists":
        """From a run of lists, the rows of a matrix, or the columns in which a sparse one has
        values. None stands for an empty list."""
        if is_sparse(lists):
            matrix = lists.tocsr()
            is_set = matrix.data != 0
            bounds = np.concatenate([[0], is_set.cumsum()])[matrix.indptr]
            return cls(read(matrix.indices[is_set], what), bounds)
        if _is_table(lists):
            table, mask = as_array(lists, what)
            if mask is not None:
                counts = np.count_nonzero(~mask, axis=1)
                return cls(read(table[~mask], what), bounds_of(counts))
            return cls(read(table.ravel(), what), np.arange(len(table) + 1) * table.shape[1])
        rows: list[Any] = [() if is_null(row) else row for row in _items(lists)]
        kinds = set(map(type, rows))
        if kinds <= _PLAIN_LISTS:
            values = read(list(chain.from_iterable(rows)), what)
            return cls(values, bounds_of(list(map(len, rows))))
        if kinds == {np.ndarray} and {(row.ndim, row.dtype) for row in rows} == {
            (1, rows[0].dtype)
        }:
            return cls(read(np.concatenate(rows), what), bounds_of(list(map(len, rows))))
        for place in (place for place, row in enumerate(rows) if is_lone(row)):
            raise InvalidArgument(
                f"{what} must have a list for each query, but item {place} is not"
            )
        columns = [read(_nonzero(row, what) if is_sparse(row) else row, what) for row in rows]
        if len(types := {column.type for column in columns if column.size}) > 1:
            raise InvalidArgument(f"{what} mixes {' and '.join(sorted(types))} values")
        return cls(concatenate(columns), bounds_of([column.size for column in columns]))

    @property
    def size(self) -> int:
        return len(self.bounds) - 1

    def take(self, queries: slice) -> tuple[Column, list[int]]:
        """The values of these queries, and how many each has."""
        bounds = self.bounds[queries.start : queries.stop + 1]
        return self.values.take(slice(bounds[0], bounds[-1])), np.diff(bounds).tolist()

    def query_bytes(self) -> NDArray[np.int64]:
        return np.diff(bounds_of(self.values.cell_bytes())[self.bounds])


class Exclusion(NamedTuple):
    """The ids that a call leaves out: the same for all its queries, or a list for each."""

    ids: Column | Lists

    @classmethod
    def of(cls, exclude: Any, queries: int) -> "Exclusion":
        if is_sparse(exclude) and exclude.ndim == 1:
            return cls(as_ids(_nonzero(exclude, "exclude"), "exclude"))
        if _is_table(exclude):
            # A single column of another length can only be one list.
            is_for_each = is_sparse(exclude) or exclude.shape[1] != 1 or len(exclude) == queries
        else:
            exclude = exclude if is_lone(exclude) or _has_numbers(exclude) else _items(exclude)
            is_for_each = isinstance(exclude, list) and has_lists(exclude)
        if not is_for_each:
            return cls(as_ids(exclude, "exclude"))
        lists = Lists.of(exclude, "exclude")
        if lists.size != queries:
            raise InvalidArgument(f"exclude has {lists.size} lists for {queries} queries")
        return cls(lists)

    def field(self, method: str, queries: slice) -> bytes:
        ids, counts = self.ids.take(queries) if isinstance(self.ids, Lists) else (self.ids, [])
        message = search_pb2.Exclusion(counts=counts)
        wire.write_column(message.ids, ids)
        return field(method, "exclude", message.SerializeToString())

    def query_bytes(self) -> NDArray[np.int64] | int:
        return self.ids.query_bytes() if isinstance(self.ids, Lists) else 0


class QueryFilters(NamedTuple):
    """A filter for each query. Equal ones are sent once."""

    #: Each query's, serialised. An empty one matches every row.
    filters: list[bytes]

    @classmethod
    def of(cls, where: Iterable[Filter | None], queries: int) -> "QueryFilters":
        filters = [b"" if own is None else serialised_filter(own) for own in where]
        if len(filters) != queries:
            raise InvalidArgument(
                f"where has {len(filters)} filters for {queries} queries; give one for each, "
                "or join them into one with & or |"
            )
        return cls(filters)

    def field(self, method: str, queries: slice) -> bytes:
        places: dict[bytes, int] = {}
        picks = [places.setdefault(own, len(places)) for own in self.filters[queries]]
        if len(places) == 1:
            [only] = places
            return field(method, "where", only) if only else b""
        message = search_pb2.QueryFilters(picks=picks)
        for own in places:
            message.filters.add().MergeFromString(own)
        return field(method, "where_each", message.SerializeToString())

    def query_bytes(self) -> NDArray[np.int64]:
        return np.fromiter(map(len, self.filters), np.int64) + 8


def restricted(
    method: str, where: Where, exclude: Any, queries: int
) -> tuple[bytes, list[PerQuery]]:
    """The filter that all of a call's requests have, and the options that are cut between them."""
    extras: list[PerQuery] = [] if exclude is None else [Exclusion.of(exclude, queries)]
    if where is None or isinstance(where, Filter):
        return where_field(method, where), extras
    if isinstance(where, str | bytes | Mapping) or getattr(type(where), "__iter__", None) is None:
        return where_field(method, where), extras  # type: ignore[arg-type]  # It says what is wrong.
    return b"", [*extras, QueryFilters.of(where, queries)]


def is_sparse(value: object) -> bool:
    """Whether it is one of SciPy's sparse arrays, which the SDK does not import."""
    return hasattr(type(value), "tocsr")


def has_lists(cells: Iterable[Any]) -> bool:
    """Whether the first cell that has a value is itself a run of values."""
    first = next(filterfalse(is_null, cells), None)
    return first is not None and not is_lone(first)


def bounds_of(counts: Any) -> NDArray[np.int64]:
    return np.concatenate([[0], np.cumsum(counts, dtype=np.int64)])


def _is_table(value: object) -> bool:
    return len(getattr(value, "shape", ())) == 2


def _has_numbers(value: object) -> bool:
    """Whether it is surely a flat run of numbers, which need not be looked at one by one."""
    kind = getattr(getattr(value, "dtype", None), "kind", "O")
    return isinstance(value, range) or kind in "iuf" or hasattr(value, "detach")


def _items(run: Any) -> list[Any]:
    """Python's own values, where a series would give scalars of its library."""
    for method in ("to_pylist", "to_list"):
        if hasattr(type(run), method):
            run = getattr(run, method)()
    return run if type(run) is list else list(run)


def _nonzero(row: Any, what: str) -> NDArray[Any]:
    if row.ndim == 2 and row.shape[0] != 1:
        raise InvalidArgument(f"{what} has a sparse matrix where one row belongs")
    return np.asarray(row.nonzero()[-1])
