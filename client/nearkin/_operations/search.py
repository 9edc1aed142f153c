"""Operations that return neighbours."""

from collections.abc import Iterable
from typing import Any, Literal

import numpy as np

from nearkin._operations.base import Handle, Operation
from nearkin._operations.collections import catalogue
from nearkin._operations.queries import Exclusion, ask, copy_of, field_names, runs_of, set_scope
from nearkin._operations.rows import ArrayLike, Missing
from nearkin.core import limits, wire
from nearkin.core.arguments import integer, number, text
from nearkin.core.columns import as_column, as_ids
from nearkin.core.expressions import Filter
from nearkin.core.rpc import Rpc, is_small
from nearkin.core.vectors import as_matrix, untensored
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
    request = pb.SearchRequest(collection=self.name, k=integer("k", k, limits.K))
    matrix = as_matrix(queries, "queries")
    _set_options(request, where, recall, exact, fields, diversity, group_by, per_group)
    exclusion = None if exclude is None else Exclusion.of(exclude, len(matrix.values))
    responses = yield from ask("Search", request, matrix, k, timeout, exclusion)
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
    request = pb.WithinRequest(
        collection=self.name,
        radius=number("radius", radius),
        limit=integer("limit", limit, limits.K),
    )
    matrix = as_matrix(queries, "queries")
    _set_options(request, where, recall, exact, fields)
    exclusion = None if exclude is None else Exclusion.of(exclude, len(matrix.values))
    responses = yield from ask("Within", request, matrix, limit, timeout, exclusion)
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
    request = pb.SimilarRequest(
        collection=self.name,
        k=integer("k", k, limits.K),
        source=_source(source),
        missing=wire.MISSING.number(missing),
        packed=True,
    )
    wanted = as_ids(ids)
    _set_options(request, where, recall, exact, fields, diversity, group_by, per_group)
    exclusion = None if exclude is None else Exclusion.of(exclude, wanted.size)
    small = is_small(wanted.size, k)
    runs = [slice(0, wanted.size)] if small else runs_of(wanted.cell_bytes(), k, exclusion)
    if len(runs) > 1:
        listed = yield from catalogue()
        request.collection, request.source = (
            listed.uids.get(listed.aliases.get(name, name), name)
            for name in (request.collection, request.source)
        )
    parts = []
    for run in runs:
        part = copy_of(request)
        wire.write_column(part.ids, wanted.take(run))
        if exclusion:
            exclusion.write(part.exclude, run)
        parts.append((yield Rpc("Similar", part, timeout, small)).neighbors)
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
    request = pb.RecommendRequest(
        collection=self.name,
        k=integer("k", k, limits.K),
        strategy=wire.STRATEGY.number(strategy),
        missing=wire.MISSING.number(missing),
        source=_source(source),
        packed=True,
    )
    _set_examples(request.positive, positive, positive_weights, "positive")
    _set_examples(request.negative, negative, negative_weights, "negative")
    _set_options(request, where, recall, exact, fields, diversity, group_by, per_group)
    if exclude is not None:
        Exclusion.of(exclude, 1).write(request.exclude, slice(0, 1))
    return Hits([(yield Rpc("Recommend", request, timeout, is_small(1, k))).neighbors])


def _source(name: str | None) -> str:
    return "" if name is None else text("source", name)


def _set_options(
    request: Any,
    where: Filter | None,
    recall: float | None,
    exact: bool,
    fields: Iterable[str],
    diversity: float = 0,
    group_by: str | None = None,
    per_group: int | None = None,
) -> None:
    set_scope(request, where, recall, exact)
    if not isinstance(fields, tuple) or fields:
        request.fields.extend(field_names(fields))
    if diversity:
        request.variety.diversity = number("diversity", diversity)
    if group_by is not None:
        request.variety.group_by = text("group_by", group_by)
    if per_group is not None:
        request.variety.per_group = integer("per_group", per_group, limits.K)


def _set_examples(message: pb.Examples, examples: Any, weights: Any, what: str) -> None:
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
