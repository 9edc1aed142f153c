"""Operations that return the neighbours of vectors or of stored rows."""

from collections.abc import Iterable
from typing import Any

from google.protobuf.message import Message

from nearkin._operations.base import Handle, Operation
from nearkin._operations.collections import catalogue
from nearkin._operations.per_query import Where, restricted
from nearkin._operations.prepared import boost_field, field, ids_field, prepared, with_queries
from nearkin._operations.queries import (
    ask,
    field_names,
    fields_of,
    reply_width,
    runs_of,
    set_accuracy,
)
from nearkin._operations.rows import ArrayLike, Missing
from nearkin.core import limits, wire
from nearkin.core.arguments import flag, integer, number, text
from nearkin.core.columns import as_ids
from nearkin.core.expressions import Expression
from nearkin.core.rpc import Rpc, is_small
from nearkin.core.vector_input import as_matrix
from nearkin.errors import InvalidArgument
from nearkin.results import Hits
from nearkin.v1 import search_pb2 as pb


def search(
    self: Handle,
    queries: ArrayLike,
    k: int = 10,
    *,
    where: Where = None,
    boost: Expression | None = None,
    after: str | None = None,
    recall: float | None = None,
    exact: bool = False,
    exclude: ArrayLike | None = None,
    fields: Iterable[str] | bool = (),
    vectors: bool = False,
    diversity: float = 0,
    group_by: str | None = None,
    per_group: int | None = None,
    timeout: float | None = None,
) -> Operation[Hits]:
    """Find the k nearest rows to each query, or all that match if they are fewer.

    Args:
        queries: One vector, or a batch of any size.
        where: Consider only the rows that match: one filter, or a filter or None for each query.
        boost: Rank the rows by their distance minus this, which is ``hits.scores``.
        after: For one query, the ``hits.cursor`` of the page before. None gives the first page.
        recall: A target in place of the collection's.
        exact: Find the true neighbours.
        exclude: Ids to leave out: one list, a list for each query, or a SciPy sparse matrix with
            a row for each query and a column for each id.
        fields: Metadata to return with each row; True for all of it.
        vectors: Return each row's vector too.
        diversity: From 0, nearest first, to 1, most spread out.
        group_by: Return at most ``per_group`` rows (1 by default) with each value of this field.
        timeout: Seconds, in place of the client's.
    """
    options = _search_options(
        self.name, k, recall, exact, field_names(fields), vectors, diversity, group_by, per_group
    )
    matrix = as_matrix(queries, "queries")
    count, width = len(matrix.values), reply_width(k, vectors)
    extras: list[Any] = []
    if where is not None or exclude is not None:
        shared, extras = restricted("Search", where, exclude, count)
        options += shared
    if boost is not None or after is not None:
        options += ranking_fields("Search", boost, after, count)
    if count != 1:
        responses = yield from ask(self, "Search", options, matrix, width, timeout, extras)
        return Hits([response.neighbors for response in responses])
    if extras:
        options += fields_of(extras, "Search", slice(0, 1))
    rpc = Rpc("Search", with_queries("Search", options, matrix), timeout, is_small(1, width))
    return Hits([(yield rpc).neighbors], rpc)


def within(
    self: Handle,
    queries: ArrayLike,
    radius: float,
    *,
    limit: int = 1000,
    where: Where = None,
    recall: float | None = None,
    exact: bool = False,
    exclude: ArrayLike | None = None,
    fields: Iterable[str] | bool = (),
    vectors: bool = False,
    timeout: float | None = None,
) -> Operation[Hits]:
    """Find the rows no farther than ``radius`` from each query; see ``search`` for the options.

    A query gets its ``limit`` nearest at most, and ``hits.truncated`` tells if it has more.
    """
    options = _within_options(self.name, radius, limit, recall, exact, field_names(fields), vectors)
    matrix, width = as_matrix(queries, "queries"), reply_width(limit, vectors)
    shared, extras = restricted("Within", where, exclude, len(matrix.values))
    responses = yield from ask(self, "Within", options + shared, matrix, width, timeout, extras)
    return Hits([response.neighbors for response in responses])


def similar(
    self: Handle,
    ids: ArrayLike,
    k: int = 10,
    *,
    source: str | None = None,
    missing: Missing = "error",
    where: Where = None,
    boost: Expression | None = None,
    after: str | None = None,
    recall: float | None = None,
    exact: bool = False,
    exclude: ArrayLike | None = None,
    fields: Iterable[str] | bool = (),
    vectors: bool = False,
    diversity: float = 0,
    group_by: str | None = None,
    per_group: int | None = None,
    timeout: float | None = None,
) -> Operation[Hits]:
    """Search with stored rows as the queries, each without itself; see ``search``.

    Args:
        source: Another collection to look the ids up in, such as users for items. The ids are
            then not left out.
        missing: ``"skip"`` drops an unknown id from the batch, instead of raising ``NotFound``.
            ``hits.found`` then tells which ids have a result.
    """
    shown = field_names(fields), vectors
    options = _similar_options(
        self.name, source, missing, k, recall, exact, *shown, diversity, group_by, per_group
    )
    wanted, width = as_ids(ids), reply_width(k, vectors)
    shared, extras = restricted("Similar", where, exclude, wanted.size)
    options += shared + ranking_fields("Similar", boost, after, wanted.size)
    small = is_small(wanted.size, width)
    runs = [slice(0, wanted.size)] if small else runs_of(wanted.cell_bytes(), width, extras)
    if len(runs) > 1:
        options += yield from pinned_names("Similar", self.name, source)
    parts = []
    for run in runs:
        request = options + fields_of(extras, "Similar", run) if extras else options
        request += ids_field("Similar", wanted if small else wanted.take(run))
        parts.append((yield (rpc := Rpc("Similar", request, timeout, small))).neighbors)
    return Hits(parts, rpc if wanted.size == 1 else None)


def ranking_fields(method: str, boost: Expression | None, after: object, queries: int) -> bytes:
    fields = b"" if boost is None else boost_field(method, boost)
    if after is None:
        return fields
    if not (isinstance(after, str) and after.isascii()):
        raise InvalidArgument(f"after must be a page's hits.cursor, not {limits.quoted(after)}")
    if queries != 1:
        raise InvalidArgument(f"after pages through one query, but there are {queries}")
    return fields + field(method, "after", after.encode())


def pinned_names(method: str, collection: str, source: str | None) -> Operation[bytes]:
    """Fields that make every part of a call read the same collections, even if an alias moves."""
    listed, fields = (yield from catalogue()), b""
    for role, name in (("collection", collection), ("source", source or "")):
        uid = listed.uids.get(listed.aliases.get(name, name), name)
        fields += field(method, role, uid.encode())
    return fields


@prepared
def _search_options(collection: str, *shared: Any) -> Message:
    return with_options(pb.SearchRequest(collection=collection), *shared)


@prepared
def _within_options(
    collection: str, radius: float, limit: int, recall: float | None, exact: bool, *shown: Any
) -> Message:
    request = pb.WithinRequest(
        collection=collection,
        radius=number("radius", radius),
        limit=integer("limit", limit, limits.K),
    )
    set_accuracy(request, recall, exact)
    _set_columns(request, *shown)
    return request


@prepared
def _similar_options(collection: str, source: str | None, missing: str, *shared: Any) -> Message:
    request = pb.SimilarRequest(collection=collection)
    return with_options(with_lookups(request, source, missing), *shared)


def with_lookups(request: Any, source: str | None, missing: str) -> Any:
    """Say where a request's ids are looked up, and what an unknown one does."""
    request.source = "" if source is None else text("source", source)
    request.missing, request.packed = wire.MISSING.number(missing), True
    return request


def with_options(
    request: pb.SearchRequest | pb.SimilarRequest | pb.RecommendRequest,
    k: int,
    recall: float | None,
    exact: bool,
    fields: tuple[str, ...] | bool,
    vectors: bool,
    diversity: float,
    group_by: str | None,
    per_group: int | None,
) -> Message:
    request.k = integer("k", k, limits.K)
    set_accuracy(request, recall, exact)
    _set_columns(request, fields, vectors)
    if diversity:
        request.variety.diversity = number("diversity", diversity)
    if group_by is not None:
        request.variety.group_by = text("group_by", group_by)
    if per_group is not None:
        request.variety.per_group = integer("per_group", per_group, limits.K)
    return request


def _set_columns(request: Any, fields: tuple[str, ...] | bool, vectors: bool) -> None:
    request.with_vectors = flag("vectors", vectors)
    if isinstance(fields, bool):
        request.all_fields = fields
    else:
        request.fields.extend(fields)
