"""Handlers that return neighbours."""

from abc import abstractmethod
from collections.abc import Hashable, Sequence
from itertools import accumulate, pairwise
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np

from nearkin.core import limits, wire
from nearkin.core.columns import ID, Column, concatenate
from nearkin.core.cursors import Page
from nearkin.core.expressions import Expression, Filter
from nearkin.core.vectors import Matrix
from nearkin.core.wire.expressions import read_formula
from nearkin.core.wire.fields import as_array
from nearkin.errors import InvalidArgument
from nearkin.v1 import search_pb2 as pb
from nearkin.v1.data_pb2 import MISSING_SKIP
from nearkin_server.arrays import Ints
from nearkin_server.collection.engine import check_recall
from nearkin_server.index.tuning.router import QuerySource
from nearkin_server.lazy import cached_property
from nearkin_server.query import recommend as recommending
from nearkin_server.query import search as searching
from nearkin_server.query.examples import Examples
from nearkin_server.query.pipeline import UNRESTRICTED, Pipeline, Restrictions, SearchOptions
from nearkin_server.query.post_filter import Exclusion
from nearkin_server.query.queries import check_vector_bytes, stored_vectors
from nearkin_server.query.query_filters import QueryFilters
from nearkin_server.query.recommend import RecommendPlan, Strategy
from nearkin_server.segment.system_columns import DISTANCE
from nearkin_server.service.handlers.rows import skips, where_of
from nearkin_server.service.shapes import I, Shape, Target
from nearkin_server.shard.protocol import Neighbors, SearchParams

_DEFAULT_K = 10
_DEFAULT_LIMIT = 1000

Plan = TypeVar("Plan", Pipeline, RecommendPlan)


class Extras(NamedTuple):
    """The inputs that any search may have beside its queries. Such a call is answered alone."""

    restrictions: Restrictions
    page: Page | None


class QueryInputs(NamedTuple):
    """The inputs of a call that brings vectors."""

    size: int
    batch_key: Hashable
    matrix: Matrix
    #: Whether the response is to have packed columns.
    packed: bool
    extras: Extras | None


class IdInputs(NamedTuple):
    """The inputs of a call that brings ids."""

    size: int
    batch_key: Hashable
    ids: Column
    extras: Extras | None = None


class ExampleInputs(NamedTuple):
    """The inputs of `Recommend`."""

    size: int
    positive: Examples
    negative: Examples
    extras: Extras | None
    batch_key: None = None


class _Finding(Shape[I, Plan]):
    """What the four handlers share: how their plans get a filter and a boost, and their answer."""

    response_type: ClassVar[Any]

    def __init__(self, request: Any, is_kept: bool) -> None:
        super().__init__(request, is_kept)
        self._with_vectors: bool = request.with_vectors

    @abstractmethod
    def _prepare_plain(self, target: Target) -> Plan:
        """The plan without the request's filter and boost."""

    @cached_property
    def _expressions(self) -> tuple[Filter | None, Expression | None]:
        return where_of(self.request), boost_of(self.request)

    def prepare(self, target: Target) -> Plan:
        where, boost = self._expressions
        plan = self.plain_plan(target, self._prepare_plain)
        return plan if where is None and boost is None else plan.under(target.reader, where, boost)

    def _response(
        self, target: Target, found: Neighbors, packed: bool, extras: Extras | None
    ) -> Any:
        response = self.response_type()
        message, uid = response.neighbors, target.collection.uid
        write_neighbors(message, found, packed)
        message.uid = uid
        if self._with_vectors:
            check_vector_bytes(target.reader, len(found.distances))
            values = stored_vectors(target.reader, found.columns[ID])[1].values
            wire.write_matrix(message.vectors, Matrix(values), packed)
        if extras and extras.page:
            message.cursor = extras.page.cursor(uid, found.columns[ID])
        return response


class Search(_Finding[QueryInputs, Pipeline]):
    """The k nearest rows to each query."""

    response_type = pb.SearchResponse

    @staticmethod
    def take_inputs(request: pb.SearchRequest) -> QueryInputs:
        return take_queries(request, _take_extras(request))

    @cached_property
    def _options(self) -> SearchOptions:
        return _search_options(self.request, "search")

    def _prepare_plain(self, target: Target) -> Pipeline:
        return Pipeline(target.reader, self._options)

    def respond(self, plan: Pipeline, target: Target, calls: Sequence[QueryInputs]) -> list[Any]:
        extras = calls[0].extras
        restrictions = _restrictions(extras, target) if extras else UNRESTRICTED
        found = searching.search(plan, target.reader, joined_queries(calls), restrictions)
        if len(calls) == 1:
            return [self._response(target, found, calls[0].packed, extras)]
        parts = zip(calls, by_call(calls, found), strict=True)
        return [self._response(target, part, call.packed, None) for call, part in parts]


class Within(_Finding[QueryInputs, Pipeline]):
    """The rows within a radius of each query."""

    response_type = pb.WithinResponse

    @staticmethod
    def take_inputs(request: pb.WithinRequest) -> QueryInputs:
        extras = _take_extras(request, has_pages=False)
        return take_queries(request, extras)._replace(batch_key=None)

    @cached_property
    def _options(self) -> SearchOptions:
        request = self.request
        if not request.HasField("radius"):
            raise InvalidArgument("within needs a radius")
        limit = limits.check("limit", wire.optional(request, "limit", _DEFAULT_LIMIT), limits.K, 1)
        params = SearchParams(recall=_recall_of(request), call="within")
        return SearchOptions(limit, params, _fields_of(request), radius=request.radius)

    def _prepare_plain(self, target: Target) -> Pipeline:
        return searching.prepare_within(target.reader, self._options)

    def respond(self, plan: Pipeline, target: Target, calls: Sequence[QueryInputs]) -> list[Any]:
        [call] = calls
        restrictions = _restrictions(call.extras, target)
        found, truncated = searching.within(plan, target.reader, call.matrix, restrictions)
        response = self._response(target, found, call.packed, None)
        wire.write_array(response.neighbors.truncated, truncated, call.packed)
        return [response]


class Similar(_Finding[IdInputs, Pipeline]):
    """The nearest rows to stored ones."""

    response_type = pb.SimilarResponse

    @staticmethod
    def take_inputs(request: pb.SimilarRequest) -> IdInputs:
        extras, ids = _take_extras(request), wire.read_column(request.ids)
        request.ClearField("ids")
        size = ids.size
        # Unknown ids that are skipped would shift the results of the calls after them.
        is_alone = extras or request.missing == MISSING_SKIP or not size
        return IdInputs(size, None if is_alone else ids.type, ids, extras)

    @cached_property
    def _options(self) -> SearchOptions:
        return _search_options(self.request, "similar")

    @cached_property
    def _skips(self) -> bool:
        return skips(self.request)

    def _prepare_plain(self, target: Target) -> Pipeline:
        options = self._options
        if target.origin:
            options = options._replace(params=options.params._replace(call="source"))
        return Pipeline(target.reader, options)

    def respond(self, plan: Pipeline, target: Target, calls: Sequence[IdInputs]) -> list[Any]:
        ids, skip, extras = concatenate([call.ids for call in calls]), self._skips, calls[0].extras
        found, known = searching.similar(
            plan, target.reader, target.origin, ids, skip, _restrictions(extras, target)
        )
        responses, packed = [], self.request.packed
        for part in by_call(calls, found):
            responses.append(response := self._response(target, part, packed, extras))
            if skip:
                wire.write_array(response.neighbors.found, known, packed)
        return responses


class Recommend(_Finding[ExampleInputs, RecommendPlan]):
    """The rows that are like some examples and unlike others, for one user or for many."""

    response_type = pb.RecommendResponse

    @staticmethod
    def take_inputs(request: pb.RecommendRequest) -> ExampleInputs:
        extras = _take_extras(request)
        positive = _take_examples(request, "positive")
        negative = _take_examples(request, "negative")
        size = positive.size + negative.size
        return ExampleInputs(size, positive, negative, extras)

    @cached_property
    def _options(self) -> SearchOptions:
        return _search_options(self.request, "recommend")

    def _prepare_plain(self, target: Target) -> RecommendPlan:
        strategy: Strategy = wire.STRATEGY.name(self.request.strategy) or "average"
        return recommending.prepare(target.reader, self._options, strategy)

    def respond(
        self, plan: RecommendPlan, target: Target, calls: Sequence[ExampleInputs]
    ) -> list[Any]:
        [(_, positive, negative, extras, _)] = calls
        skip, restrictions = skips(self.request), _restrictions(extras, target)
        found = recommending.recommend(
            plan, target.reader, target.origin, positive, negative, skip, restrictions
        )
        return [self._response(target, found, self.request.packed, extras)]


def boost_of(request: Any) -> Expression | None:
    has_boost = hasattr(request, "boost") and request.HasField("boost")
    return read_formula(request.boost) if has_boost else None


def search_params_of(request: Any) -> SearchParams:
    return SearchParams(where_of(request), recall=_recall_of(request))


def take_queries(request: Any, extras: Extras | None = None) -> QueryInputs:
    # Some clients drop a misspelt field silently, and an empty result would hide that.
    if not request.HasField("queries"):
        raise InvalidArgument("the request has no queries")
    queries = request.queries
    matrix, packed = wire.read_matrix(queries), wire.is_packed(queries)
    request.ClearField("queries")
    values, names, cells = matrix
    count, dim = values.shape
    batch_key = (dim, values.dtype, names) if count and not (extras or cells) else None
    return QueryInputs(count, batch_key, matrix, packed, extras)


def joined_queries(calls: Sequence[QueryInputs]) -> Matrix:
    first = calls[0].matrix
    if len(calls) == 1:
        return first
    return Matrix(np.concatenate([call.matrix.values for call in calls]), first.names)


def spans(calls: Sequence[Any], counts: Ints) -> list[tuple[slice, slice]]:
    """For each call: its queries, and its part of columns that have `counts` cells a query."""
    if len(calls) == 1:
        return [(slice(0, len(counts)), slice(None))]
    ends = [0, *accumulate(counts.tolist())]
    bounds = pairwise([0, *accumulate([call.size for call in calls])])
    return [(slice(start, end), slice(ends[start], ends[end])) for start, end in bounds]


def by_call(calls: Sequence[Any], found: Neighbors) -> list[Neighbors]:
    if len(calls) == 1:
        return [found]
    return [found.take(found.counts[own], rows) for own, rows in spans(calls, found.counts)]


def write_neighbors(message: pb.Neighbors, found: Neighbors, packed: bool) -> None:
    counts, distances, columns, plans = found
    wire.write_array(message.counts, counts, packed)
    if DISTANCE in columns:
        wire.write_array(message.scores, distances, packed)
        columns = dict(columns)
        distances = columns.pop(DISTANCE).values
    wire.write_array(message.distances, distances, packed)
    wire.write_columns(message, columns, packed)
    message.plan = "+".join(sorted(plans))


def _search_options(request: Any, call: QuerySource) -> SearchOptions:
    variety = request.variety
    if variety.HasField("per_group") and not variety.group_by:
        raise InvalidArgument("per_group needs group_by")
    return SearchOptions(
        k=limits.check("k", wire.optional(request, "k", _DEFAULT_K), limits.K, 1),
        params=SearchParams(recall=_recall_of(request), call=call),
        fields=_fields_of(request),
        diversity=variety.diversity,
        group_by=variety.group_by or None,
        per_group=limits.check("per_group", wire.optional(variety, "per_group", 1), limits.K, 1),
    )


def _recall_of(request: Any) -> float | None:
    recall = check_recall(request.recall) if request.HasField("recall") else None
    return 1 if request.exact else recall


def _fields_of(request: Any) -> list[str] | None:
    return None if request.all_fields else request.fields[:]


def _take_extras(request: Any, has_pages: bool = True) -> Extras | None:
    """It must come first, since a page is told by the request's other inputs."""
    is_page = has_pages and request.HasField("after")
    has_exclusion, has_filters = request.HasField("exclude"), request.HasField("where_each")
    if not (is_page or has_exclusion or has_filters):
        return None
    page, exclusions, filters = None, [], None
    if is_page:
        page = Page.of(request)
        request.ClearField("after")
    if has_exclusion:
        ids, counts = wire.read_column(request.exclude.ids), _counts(request.exclude.counts)
        exclusions.append(Exclusion(ids, counts))
        request.ClearField("exclude")
    if has_filters:
        if request.HasField("where"):
            raise InvalidArgument("a request can have where or where_each, but not both")
        filters = _read_filters(request.where_each)
        request.ClearField("where_each")
    return Extras(Restrictions(exclusions, filters), page)


def _read_filters(message: pb.QueryFilters) -> QueryFilters:
    filters = [wire.read_filter(own) if own.WhichOneof("node") else None for own in message.filters]
    picks = _counts(message.picks)
    return QueryFilters(filters, np.arange(len(filters)) if picks is None else picks)


def _restrictions(extras: Extras | None, target: Target) -> Restrictions:
    if extras is None:
        return UNRESTRICTED
    restrictions, page = extras
    return restrictions._replace(shown=page.shown(target.collection.uid)) if page else restrictions


def _take_examples(request: Any, field: str) -> Examples:
    message = getattr(request, field)
    examples = Examples(
        wire.read_column(message.ids) if message.HasField("ids") else None,
        wire.read_matrix(message.vectors) if message.HasField("vectors") else None,
        np.array(message.weights[:], np.float64),
        _counts(message.counts),
    )
    request.ClearField(field)
    return examples


def _counts(repeated: Any) -> Ints | None:
    return as_array(repeated, np.dtype(np.int64)) if repeated else None
