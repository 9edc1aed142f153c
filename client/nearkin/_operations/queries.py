"""What searches and votes share: their options, and splitting a batch."""

from collections.abc import Iterable
from functools import partial
from itertools import filterfalse
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin._operations.base import Handle, Operation
from nearkin._operations.collections import pin
from nearkin._operations.prepared import field, with_queries
from nearkin.core import limits, wire
from nearkin.core.arguments import number
from nearkin.core.columns import Column, as_ids, concatenate
from nearkin.core.rpc import REQUEST_BYTES, Rpc, is_small, split
from nearkin.core.vectors import Matrix
from nearkin.errors import InvalidArgument
from nearkin.v1 import search_pb2

# Caps on one request, so that it is answered well inside a timeout and in bounded memory.
_QUERIES = 16_384
_NEIGHBORS = 500_000
# A smaller part gains nothing, and the copy of a larger one holds up the server's event loop.
_PART_BYTES = 4 << 20


class Exclusion(NamedTuple):
    """The ids that a call leaves out, checked, and ready to be cut along with its queries."""

    ids: Column
    #: Where each query's ids start, and where the last one's end; None if all share them.
    bounds: NDArray[np.int64] | None

    @classmethod
    def of(cls, exclude: Any, queries: int) -> "Exclusion":
        if getattr(exclude, "ndim", None) == 2 and len(exclude) == queries:
            exclude = np.asarray(exclude)
            bounds = np.arange(queries + 1) * exclude.shape[1]
            return cls(as_ids(exclude.ravel(), "exclude"), bounds)
        if _is_many(exclude) and not hasattr(exclude, "__len__"):
            exclude = list(exclude)
        if not (_is_many(exclude) and _is_many(next(filterfalse(_is_null, exclude), None))):
            return cls(as_ids(exclude, "exclude"), None)
        lists = [as_ids([] if _is_null(ids) else ids, "exclude") for ids in exclude]
        if len(lists) != queries:
            raise InvalidArgument(f"exclude has {len(lists)} lists for {queries} queries")
        if {"int", "string"} <= {ids.type for ids in lists}:
            raise InvalidArgument("exclude mixes int and string values")
        return cls(concatenate(lists), np.cumsum([0, *(ids.size for ids in lists)]))

    def field(self, method: str, queries: slice) -> bytes:
        """The `exclude` of a request that has these queries."""
        message, ids = search_pb2.Exclusion(), self.ids
        if self.bounds is not None:
            bounds = self.bounds[queries.start : queries.stop + 1]
            message.counts.extend(np.diff(bounds).tolist())
            ids = ids.take(slice(bounds[0], bounds[-1]))
        wire.write_column(message.ids, ids)
        return field(method, "exclude", message.SerializeToString())

    def query_bytes(self) -> NDArray[np.int64] | int:
        if self.bounds is None:
            return 0
        return np.diff(np.concatenate([[0], np.cumsum(self.ids.cell_bytes())])[self.bounds])


def _is_null(value: object) -> bool:
    return value is None or (isinstance(value, float) and value != value)


def _is_many(value: object) -> bool:
    return (
        isinstance(value, Iterable)
        and not isinstance(value, str | bytes)
        and getattr(value, "ndim", 1) > 0
    )


def set_accuracy(request: Any, recall: float | None, exact: bool) -> None:
    if recall is not None:
        request.recall = number("recall", recall)
    request.exact = bool(exact)


def runs_of(
    sizes: NDArray[np.int64], k: int, exclusion: Exclusion | None, most: int = _QUERIES
) -> list[slice]:
    """Cut queries of these sizes so that each request and each response is of modest size."""
    sizes = sizes + (exclusion.query_bytes() if exclusion else 0)
    return split(sizes, min(_QUERIES, _NEIGHBORS // k, most))


def ask(
    handle: Handle,
    method: str,
    options: bytes,
    queries: Matrix,
    k: int,
    timeout: float | None,
    exclusion: Exclusion | None = None,
) -> Operation[list[Any]]:
    """Send a request with these options and queries, in as many parts as it takes."""
    values, names = queries
    count = len(values)
    small = is_small(count, k)
    if small and values.nbytes < REQUEST_BYTES and not exclusion:
        return [(yield Rpc(method, with_queries(method, options, queries), timeout, True))]
    most = _PART_BYTES // max(values[:1].nbytes, 1) + 1
    runs = runs_of(np.full(count, values[:1].nbytes), k, exclusion, most)

    def part(run: slice) -> Rpc:
        own = options + exclusion.field(method, run) if exclusion else options
        return Rpc(method, with_queries(method, own, Matrix(values[run], names)), timeout, small)

    if len(runs) == 1:
        return [(yield part(runs[0]))]
    uid, schema = yield from pin(handle.name)
    options += field(method, "collection", uid.encode())  # The last value of a field counts.
    try:
        responses: list[Any] = yield [partial(part, run) for run in runs]
    except InvalidArgument:
        schema.queries(queries, "queries")  # This names the row by its place in the whole batch.
        raise
    return responses


def field_names(fields: Iterable[str]) -> tuple[str, ...]:
    names = (fields,) if isinstance(fields, str) else tuple(fields)
    for name in names:
        if not isinstance(name, str):
            raise InvalidArgument(f"fields must be names, not {limits.quoted(list(names))}")
    return names
