"""Operations that return neighbours."""

from collections.abc import Iterable
from typing import Any, Literal

import numpy as np
from google.protobuf.message import Message

from nearkin._operations.base import Handle, Operation
from nearkin._operations.collections import catalogue
from nearkin._operations.prepared import field, ids_field, prepared, where_field
from nearkin._operations.queries import Exclusion, ask, field_names, runs_of, set_accuracy
from nearkin._operations.rows import ArrayLike, Missing
from nearkin.core import limits, wire
from nearkin.core.arguments import integer, number, text
from nearkin.core.columns import as_column, as_ids
from nearkin.core.expressions import Filter
from nearkin.core.rpc import Rpc, is_small
from nearkin.core.vector_input import as_matrix, untensored
from nearkin.errors import InvalidArgument
from nearkin.results import Hits
from nearkin.v1 import search_pb2 as pb


def search(
    self: Handle,
    queries: ArrayLike,
    k: int = 10,
    *,
    where: Filter | None = None,
    recall: float | None = None,
    exact: bool = False,
    exclude: ArrayLike | None = None,
    fields: Iterable[str] = (),
    diversity: float = 0,
    group_by: str | None = None,
    per_group: int | None = None,
    timeout: float | None = None,
) -> Operation[Hits]:
    """Find the k nearest rows to each query, or all that match if they are fewer.

    Args:
        queries: One vector, or a batch of any size.
        where: Consider only the rows that match.
        recall: A target in place of the collection's.
        exact: Find the true neighbours.
        exclude: Ids to leave out: one list, or a list for each query.
        fields: Metadata to return with each row.
        diversity: From 0, nearest first, to 1, most spread out.
        group_by: Return at most ``per_group`` rows (1 by default) with each value of this field.
        timeout: Seconds, in place of the client's.
    """
    options = _search_options(
        self.name, k, recall, exact, field_names(fields), diversity, group_by, per_group
    ) + where_field("Search", where)
    matrix = as_matrix(queries, "queries")
    exclusion = None if exclude is None else Exclusion.of(exclude, len(matrix.values))
    responses = yield from ask(self, "Search", options, matrix, k, timeout, exclusion)
    return Hits([response.neighbors for response in responses])


def within(
    self: Handle,
    queries: ArrayLike,
    radius: float,
    *,
    limit: int = 1000,
    where: Filter | None = None,
    recall: float | None = None,
    exact: bool = False,
    exclude: ArrayLike | None = None,
    fields: Iterable[str] = (),
    timeout: float | None = None,
) -> Operation[Hits]:
    """Find the rows no farther than ``radius`` from each query; see ``search`` for the options.

    A query gets its ``limit`` nearest at most, and ``hits.truncated`` tells if it has more.
    """
    options = _within_options(self.name, radius, limit, recall, exact, field_names(fields))
    options += where_field("Within", where)
    matrix = as_matrix(queries, "queries")
    exclusion = None if exclude is None else Exclusion.of(exclude, len(matrix.values))
    responses = yield from ask(self, "Within", options, matrix, limit, timeout, exclusion)
    return Hits([response.neighbors for response in responses])


def similar(
    self: Handle,
    ids: ArrayLike,
    k: int = 10,
    *,
    source: str | None = None,
    missing: Missing = "error",
    where: Filter | None = None,
    recall: float | None = None,
    exact: bool = False,
    exclude: ArrayLike | None = None,
    fields: Iterable[str] = (),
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
    names = field_names(fields)
    options = _similar_options(
        self.name, source, missing, k, recall, exact, names, diversity, group_by, per_group
    ) + where_field("Similar", where)
    wanted = as_ids(ids)
    exclusion = None if exclude is None else Exclusion.of(exclude, wanted.size)
    small = is_small(wanted.size, k)
    runs = [slice(0, wanted.size)] if small else runs_of(wanted.cell_bytes(), k, exclusion)
    if len(runs) > 1:  # Every part must read the same collections, even if an alias moves.
        listed = yield from catalogue()
        for role, name in (("collection", self.name), ("source", source or "")):
            uid = listed.uids.get(listed.aliases.get(name, name), name)
            options += field("Similar", role, uid.encode())
    parts = []
    for run in runs:
        request = options + exclusion.field("Similar", run) if exclusion else options
        request += ids_field("Similar", wanted if small else wanted.take(run))
        parts.append((yield Rpc("Similar", request, timeout, small)).neighbors)
    return Hits(parts)


def recommend(
    self: Handle,
    positive: ArrayLike,
    negative: ArrayLike | None = None,
    k: int = 10,
    *,
    positive_weights: ArrayLike | None = None,
    negative_weights: ArrayLike | None = None,
    strategy: Literal["average", "best"] = "average",
    source: str | None = None,
    missing: Missing = "error",
    where: Filter | None = None,
    recall: float | None = None,
    exact: bool = False,
    exclude: ArrayLike | None = None,
    fields: Iterable[str] = (),
    diversity: float = 0,
    group_by: str | None = None,
    per_group: int | None = None,
    timeout: float | None = None,
) -> Operation[Hits]:
    """Find rows like some examples and unlike others, as one query; see ``search``.

    Args:
        positive: Ids, which are left out of the result, or vectors. A flat list of integers is
            read as ids.
        negative: Likewise.
        strategy: ``"average"`` searches near 2 * mean(positive) - mean(negative). ``"best"``
            ranks by the nearest positive, and drops rows that are nearer to a negative.
        source: Another collection to look the ids up in. They are then not left out.
        missing: ``"skip"`` goes on without an unknown id, instead of raising ``NotFound``.
    """
    shared = k, recall, exact, field_names(fields), diversity, group_by, per_group
    request = _recommend_options(self.name, source, missing, strategy, *shared)
    request += where_field("Recommend", where)
    if exclude is not None:
        request += Exclusion.of(exclude, 1).field("Recommend", slice(0, 1))
    request += _examples_field("positive", positive, positive_weights)
    request += _examples_field("negative", negative, negative_weights)
    return Hits([(yield Rpc("Recommend", request, timeout, is_small(1, k))).neighbors])


@prepared
def _search_options(collection: str, *shared: Any) -> Message:
    return _with_options(pb.SearchRequest(collection=collection), *shared)


@prepared
def _within_options(
    collection: str,
    radius: float,
    limit: int,
    recall: float | None,
    exact: bool,
    fields: tuple[str, ...],
) -> Message:
    request = pb.WithinRequest(
        collection=collection,
        radius=number("radius", radius),
        limit=integer("limit", limit, limits.K),
        fields=fields,
    )
    set_accuracy(request, recall, exact)
    return request


@prepared
def _similar_options(collection: str, source: str | None, missing: str, *shared: Any) -> Message:
    request = pb.SimilarRequest(
        collection=collection,
        source=_source(source),
        missing=wire.MISSING.number(missing),
        packed=True,
    )
    return _with_options(request, *shared)


@prepared
def _recommend_options(
    collection: str, source: str | None, missing: str, strategy: str, *shared: Any
) -> Message:
    request = pb.RecommendRequest(
        collection=collection,
        strategy=wire.STRATEGY.number(strategy),
        missing=wire.MISSING.number(missing),
        source=_source(source),
        packed=True,
    )
    return _with_options(request, *shared)


def _source(name: str | None) -> str:
    return "" if name is None else text("source", name)


def _with_options(
    request: pb.SearchRequest | pb.SimilarRequest | pb.RecommendRequest,
    k: int,
    recall: float | None,
    exact: bool,
    fields: tuple[str, ...],
    diversity: float,
    group_by: str | None,
    per_group: int | None,
) -> Message:
    request.k = integer("k", k, limits.K)
    set_accuracy(request, recall, exact)
    request.fields.extend(fields)
    if diversity:
        request.variety.diversity = number("diversity", diversity)
    if group_by is not None:
        request.variety.group_by = text("group_by", group_by)
    if per_group is not None:
        request.variety.per_group = integer("per_group", per_group, limits.K)
    return request


def _examples_field(what: str, examples: Any, weights: Any) -> bytes:
    if examples is None and weights is None:
        return b""
    message = pb.Examples()
    if examples is not None:
        try:
            array = np.asarray(
                list(examples) if isinstance(examples, set) else untensored(examples)
            )
        except ValueError:
            raise InvalidArgument(f"{what} must be all ids, or vectors of one length") from None
        if array.ndim == 2 and array.dtype.kind in "US":
            raise InvalidArgument(
                f"{what} must be one list of ids: recommend makes one page a call"
            )
        if array.size and (array.ndim == 2 or array.dtype.kind == "f"):
            wire.write_matrix(message.vectors, as_matrix(examples, what))
        elif array.size:
            wire.write_column(message.ids, as_ids(examples, what))
    if weights is not None:
        column = as_column(weights, f"{what}_weights")
        if column.size and (column.type not in ("int", "float") or column.present is not None):
            raise InvalidArgument(f"{what}_weights must be numbers")
        message.weights.extend(column.values.tolist())
    return field("Recommend", what, message.SerializeToString())
