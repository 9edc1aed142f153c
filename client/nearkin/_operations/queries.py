"""What reads share: their options, and splitting a batch."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from nearkin._operations.base import Handle, Operation
from nearkin._operations.collections import pin
from nearkin._operations.per_query import PerQuery
from nearkin._operations.prepared import field, with_queries
from nearkin.core import limits
from nearkin.core.arguments import number, text
from nearkin.core.rpc import REQUEST_BYTES, Rpc, is_small, split
from nearkin.core.vectors import Matrix
from nearkin.errors import InvalidArgument

# Caps on one request, so that it is answered well inside a timeout and in bounded memory.
_QUERIES = 16_384
_NEIGHBORS = 500_000
# A neighbour that comes with its vector counts as this many.
_VECTOR_NEIGHBORS = 64
# A smaller part gains nothing, and the copy of a larger one holds up the server's event loop.
_PART_BYTES = 4 << 20


def set_accuracy(request: Any, recall: float | None, exact: bool) -> None:
    if recall is not None:
        request.recall = number("recall", recall)
    request.exact = bool(exact)


def runs_of(
    sizes: NDArray[np.int64], k: int, extras: Sequence[PerQuery], most: int = _QUERIES
) -> list[slice]:
    """Cut queries of these sizes so that each request and each response is of modest size."""
    sizes = sizes + sum(extra.query_bytes() for extra in extras)
    return split(sizes, min(_QUERIES, max(_NEIGHBORS // k, 1), most))


def reply_width(k: int, vectors: bool) -> int:
    """The size of one query's result, counted in neighbours that come without a vector."""
    return k * _VECTOR_NEIGHBORS if vectors else k


def fields_of(extras: Sequence[PerQuery], method: str, run: slice) -> bytes:
    return b"".join([extra.field(method, run) for extra in extras])


def ask(
    handle: Handle,
    method: str,
    options: bytes,
    queries: Matrix,
    k: int,
    timeout: float | None,
    extras: Sequence[PerQuery] = (),
) -> Operation[list[Any]]:
    """Send a request with these options and queries, in as many parts as it takes."""
    values = queries.values
    count = len(values)
    small = is_small(count, k)
    if small and values.nbytes < REQUEST_BYTES and not (extras or queries.cells):
        return [(yield Rpc(method, with_queries(method, options, queries), timeout, True))]
    most = _PART_BYTES // max(values[:1].nbytes, 1) + 1
    runs = runs_of(queries.row_bytes(), k, extras, most)

    def part(run: slice) -> Rpc:
        own = options + fields_of(extras, method, run)
        return Rpc(method, with_queries(method, own, queries.take(run)), timeout, small)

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


def field_names(fields: Iterable[str] | bool) -> tuple[str, ...] | Literal[True]:
    """The checked names, or True for all of the metadata."""
    # Most searches ask for no field, and the checks below would be a good part of a small one.
    if type(fields) is tuple and not fields:
        return fields
    if isinstance(fields, bool):
        return fields or ()
    if not isinstance(fields, Iterable):
        raise InvalidArgument(f"fields must be names, True or False, not {limits.quoted(fields)}")
    names = (fields,) if isinstance(fields, str) else fields
    return tuple([text("a field's name", name) for name in names])
