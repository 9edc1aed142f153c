"""Handlers that return neighbours."""

from collections.abc import Hashable, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from nearkin.core import limits, wire
from nearkin.core.columns import Column, concatenate
from nearkin.core.vectors import Matrix
from nearkin.errors import InvalidArgument
from nearkin.v1 import search_pb2 as pb
from nearkin.v1.data_pb2 import MISSING_SKIP
from nearkin_server.arrays import Ints
from nearkin_server.collection.engine import check_recall
from nearkin_server.index.tuning.router import QuerySource
from nearkin_server.lazy import cached_property
from nearkin_server.query import recommend as recommending
from nearkin_server.query import search as searching
from nearkin_server.query.pipeline import Pipeline, SearchOptions
from nearkin_server.query.post_filter import Exclusion
from nearkin_server.query.recommend import Examples, RecommendPlan, Strategy
from nearkin_server.service.handlers.rows import skips, where_of
from nearkin_server.service.shapes import Shape, Target
from nearkin_server.shard.protocol import Neighbors, SearchParams

_DEFAULT_K = 10
_DEFAULT_LIMIT = 1000


class QueryInputs(NamedTuple):
    """The inputs of a call that brings vectors."""

    size: int
    batch_key: Hashable
    matrix: Matrix
    #: Whether the response is to have packed columns.
    packed: bool
    exclusion: Exclusion | None


class IdInputs(NamedTuple):
    """The inputs of a call that brings ids."""

    size: int
    batch_key: Hashable
    ids: Column
    exclusion: Exclusion | None = None


class ExampleInputs(NamedTuple):
    """The inputs of `Recommend`."""

    size: int
    positive: Examples
    negative: Examples
    exclusion: Exclusion | None
    batch_key: None = None


class Search(Shape[QueryInputs, Pipeline]):
    """The k nearest rows to each query."""

    @staticmethod
    def take_inputs(request: pb.SearchRequest) -> QueryInputs:
        return take_queries(request, _take_exclusion(request))

    @cached_property
    def _options(self) -> SearchOptions:
        return _search_options(self.request, "search")

    def prepare(self, target: Target) -> Pipeline:
        return Pipeline(target.reader, self._options)

    def respond(self, plan: Pipeline, target: Target, calls: Sequence[QueryInputs]) -> list[Any]:
        found = searching.search(plan, target.reader, joined_queries(calls), calls[0].exclusion)
        responses = []
        for call, part in zip(calls, by_call(calls, found), strict=True):
            responses.append(response := pb.SearchResponse())
            write_neighbors(response.neighbors, part, call.packed)
        return responses


class Within(Shape[QueryInputs, Pipeline]):
    """The rows within a radius of each query."""

    @staticmethod
    def take_inputs(request: pb.WithinRequest) -> QueryInputs:
        return take_queries(request, _take_exclusion(request))._replace(batch_key=None)

    @cached_property
    def _options(self) -> SearchOptions:
        request = self.request
        if not request.HasField("radius"):
            raise InvalidArgument("within needs a radius")
        limit = limits.check("limit", wire.optional(request, "limit", _DEFAULT_LIMIT), limits.K, 1)
        params = search_params_of(request, "within")
        return SearchOptions(limit, params, request.fields[:], radius=request.radius)

    def prepare(self, target: Target) -> Pipeline:
        return searching.prepare_within(target.reader, self._options)

    def respond(self, plan: Pipeline, target: Target, calls: Sequence[QueryInputs]) -> list[Any]:
        [call] = calls
        found, truncated = searching.within(plan, target.reader, call.matrix, call.exclusion)
        response = pb.WithinResponse()
        write_neighbors(response.neighbors, found, call.packed)
        wire.write_array(response.neighbors.truncated, truncated, call.packed)
        return [response]


class Similar(Shape[IdInputs, Pipeline]):
    """The nearest rows to stored ones."""

    @staticmethod
    def take_inputs(request: pb.SimilarRequest) -> IdInputs:
        ids, exclusion = wire.read_column(request.ids), _take_exclusion(request)
        request.ClearField("ids")
        size = ids.size
        # Unknown ids that are skipped would shift the results of the calls after them.
        is_alone = exclusion or request.missing == MISSING_SKIP or not size
        return IdInputs(size, None if is_alone else ids.type, ids, exclusion)

    @cached_property
    def _options(self) -> SearchOptions:
        return _search_options(self.request, "similar")

    @cached_property
    def _skips(self) -> bool:
        return skips(self.request)

    def prepare(self, target: Target) -> Pipeline:
        options = self._options
        if target.origin:
            options = options._replace(params=options.params._replace(call="source"))
        return Pipeline(target.reader, options)

    def respond(self, plan: Pipeline, target: Target, calls: Sequence[IdInputs]) -> list[Any]:
        ids, skip = concatenate([call.ids for call in calls]), self._skips
        found, known = searching.similar(
            plan, target.reader, target.origin, ids, skip, calls[0].exclusion
        )
        responses, packed = [], self.request.packed
        for part in by_call(calls, found):
            responses.append(response := pb.SimilarResponse())
            write_neighbors(response.neighbors, part, packed)
            if skip:
                wire.write_array(response.neighbors.found, known, packed)
        return responses


class Recommend(Shape[ExampleInputs, RecommendPlan]):
    """The rows that are like some examples and unlike others."""

    @staticmethod
    def take_inputs(request: pb.RecommendRequest) -> ExampleInputs:
        positive, negative = (
            _take_examples(request, "positive"),
            _take_examples(request, "negative"),
        )
        size = positive.size + negative.size
        return ExampleInputs(size, positive, negative, _take_exclusion(request))

    @cached_property
    def _options(self) -> SearchOptions:
        return _search_options(self.request, "recommend")

    def prepare(self, target: Target) -> RecommendPlan:
        strategy: Strategy = wire.STRATEGY.name(self.request.strategy) or "average"
        return recommending.prepare(target.reader, self._options, strategy)

    def respond(
        self, plan: RecommendPlan, target: Target, calls: Sequence[ExampleInputs]
    ) -> list[Any]:
        [(_, positive, negative, exclusion, _)] = calls
        found = recommending.recommend(
            plan, target.reader, target.origin, positive, negative, skips(self.request), exclusion
        )
        response = pb.RecommendResponse()
        write_neighbors(response.neighbors, found, self.request.packed)
        return [response]


def search_params_of(request: Any, call: QuerySource = "search") -> SearchParams:
    recall = check_recall(request.recall) if request.HasField("recall") else None
    return SearchParams(where_of(request), recall=1 if request.exact else recall, call=call)


def take_queries(request: Any, exclusion: Exclusion | None = None) -> QueryInputs:
    queries = request.queries
    matrix, packed = wire.read_matrix(queries), wire.is_packed(queries)
    request.ClearField("queries")
    values, names = matrix
    count, dim = values.shape
    batch_key = (dim, values.dtype, names) if count and not exclusion else None
    return QueryInputs(count, batch_key, matrix, packed, exclusion)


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
    wire.write_array(message.distances, distances, packed)
    wire.write_columns(message, columns, packed)
    message.plan = "+".join(sorted(plans))


def _search_options(request: Any, call: QuerySource) -> SearchOptions:
    variety = request.variety
    if variety.HasField("per_group") and not variety.group_by:
        raise InvalidArgument("per_group needs group_by")
    return SearchOptions(
        k=limits.check("k", wire.optional(request, "k", _DEFAULT_K), limits.K, 1),
        params=search_params_of(request, call),
        fields=request.fields[:],
        diversity=variety.diversity,
        group_by=variety.group_by or None,
        per_group=limits.check("per_group", wire.optional(variety, "per_group", 1), limits.K, 1),
    )


def _take_exclusion(request: Any) -> Exclusion | None:
    if not request.HasField("exclude"):
        return None
    ids, counts = wire.read_column(request.exclude.ids), request.exclude.counts[:]
    request.ClearField("exclude")
    return Exclusion(ids, np.array(counts) if counts else None)


def _take_examples(request: Any, field: str) -> Examples:
    message = getattr(request, field)
    examples = Examples(
        wire.read_column(message.ids) if message.HasField("ids") else None,
        wire.read_matrix(message.vectors) if message.HasField("vectors") else None,
        np.array(message.weights[:], np.float64),
    )
    request.ClearField(field)
    return examples
