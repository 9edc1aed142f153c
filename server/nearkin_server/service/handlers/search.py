"""Handlers that return neighbours."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from nearkin.core import limits, wire
from nearkin.errors import InvalidArgument
from nearkin.v1 import search_pb2 as pb
from nearkin_server import workers
from nearkin_server.arrays import Ints
from nearkin_server.collection.engine import Engine, check_recall
from nearkin_server.query import search as searching
from nearkin_server.query.post_filter import Exclusion
from nearkin_server.query.search import Examples, Options
from nearkin_server.service.handlers.rows import skips, where_of
from nearkin_server.shard.protocol import Neighbors, Reader, SearchParams

_DEFAULT_K = 10
_DEFAULT_LIMIT = 1000
_EVERYTHING = SearchParams()

#: How many queries each of several merged calls brought; None for a call on its own.
Sizes = Sequence[int] | None


def search_params_of(request: Any) -> SearchParams:
    recall = check_recall(request.recall) if request.HasField("recall") else None
    where = where_of(request)
    if request.exact:
        return SearchParams(where, recall=1)
    return _EVERYTHING if where is None and recall is None else SearchParams(where, recall=recall)


def spans(sizes: Sizes, counts: Ints) -> Iterator[tuple[slice, slice]]:
    """For each call: its queries, and its part of columns that have `counts` cells a query."""
    if sizes is None:
        yield slice(None), slice(None)
        return
    ends = [0, *accumulate(counts.tolist())]
    for start, end in pairwise([0, *accumulate(sizes)]):
        yield slice(start, end), slice(ends[start], ends[end])


def write_neighbors(message: pb.Neighbors, found: Neighbors, packed: bool) -> None:
    counts, distances, columns, plans = found
    if len(distances) > 256:
        workers.expect(len(distances) * (len(columns) + 1) * (1e-8 if packed else 2e-7))
    wire.write_array(message.counts, counts, packed)
    wire.write_array(message.distances, distances, packed)
    wire.write_columns(message, columns, packed)
    message.plan = "+".join(sorted(plans))


def search(engine: Engine, request: pb.SearchRequest, sizes: Sizes) -> list[Any]:
    [collection] = engine.resolve(request.collection)
    queries, options = request.queries, _options(request, "k", _DEFAULT_K)
    found = searching.search(collection.reader(), wire.read_matrix(queries), options)
    packed, responses = wire.is_packed(queries), []
    for own, rows in spans(sizes, found.counts):
        responses.append(response := pb.SearchResponse())
        part = found.take(found.counts[own], rows) if sizes else found
        write_neighbors(response.neighbors, part, packed)
    return responses


def within(engine: Engine, request: pb.WithinRequest) -> Any:
    if not request.HasField("radius"):
        raise InvalidArgument("within needs a radius")
    [collection] = engine.resolve(request.collection)
    matrix, options = wire.read_matrix(request.queries), _options(request, "limit", _DEFAULT_LIMIT)
    found, truncated = searching.within(collection.reader(), matrix, request.radius, options)
    response, packed = pb.WithinResponse(), wire.is_packed(request.queries)
    write_neighbors(response.neighbors, found, packed)
    wire.write_array(response.neighbors.truncated, truncated, packed)
    return response


def similar(engine: Engine, request: pb.SimilarRequest) -> Any:
    ids, options = wire.read_column(request.ids), _options(request, "k", _DEFAULT_K)
    found, known = searching.similar(*_readers(engine, request), ids, skips(request), options)
    response = pb.SimilarResponse()
    if skips(request):
        wire.write_array(response.neighbors.found, known, request.packed)
    write_neighbors(response.neighbors, found, request.packed)
    return response


def recommend(engine: Engine, request: pb.RecommendRequest) -> Any:
    found = searching.recommend(
        *_readers(engine, request),
        _examples(request.positive),
        _examples(request.negative),
        wire.STRATEGY.name(request.strategy) or "average",
        skips(request),
        _options(request, "k", _DEFAULT_K),
    )
    response = pb.RecommendResponse()
    write_neighbors(response.neighbors, found, request.packed)
    return response


def _readers(engine: Engine, request: Any) -> tuple[Reader, Reader | None]:
    """The collection and its source, resolved together so that they come from one model."""
    own, origin = engine.resolve(request.collection, request.source or request.collection)
    return own.reader(), None if origin is own else origin.reader()


def _options(request: Any, size_field: str, default: int) -> Options:
    k = limits.check(size_field, wire.optional(request, size_field, default), limits.K, 1)
    options = Options(k, search_params_of(request), request.fields)
    if request.HasField("exclude"):
        counts = request.exclude.counts[:]
        exclusion = Exclusion(
            wire.read_column(request.exclude.ids), np.array(counts) if counts else None
        )
        options = options._replace(exclusion=exclusion)
    if size_field == "k" and request.HasField("variety"):
        variety = request.variety
        if variety.HasField("per_group") and not variety.group_by:
            raise InvalidArgument("per_group needs group_by")
        options = options._replace(
            diversity=variety.diversity,
            group_by=variety.group_by or None,
            per_group=limits.check(
                "per_group", wire.optional(variety, "per_group", 1), limits.K, 1
            ),
        )
    return options


def _examples(message: pb.Examples) -> Examples:
    return Examples(
        wire.read_column(message.ids) if message.HasField("ids") else None,
        wire.read_matrix(message.vectors) if message.HasField("vectors") else None,
        np.array(message.weights[:], np.float64),
    )
