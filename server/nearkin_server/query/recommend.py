"""Finding the rows that are like some examples and unlike others."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from nearkin.core import limits
from nearkin.core.columns import ID, Column, concatenate
from nearkin.core.schema import Schema
from nearkin.core.vectors import Floats, Matrix, lengths
from nearkin.errors import InvalidArgument, NotFound
from nearkin_server import workers
from nearkin_server.arrays import Doubles, Ints
from nearkin_server.query.pipeline import Pipeline, SearchOptions, result_names
from nearkin_server.query.post_filter import Exclusion, Fetch
from nearkin_server.query.queries import queries_of, stored_vectors, vectors_of
from nearkin_server.segment.system_columns import SEQ
from nearkin_server.shard.protocol import Neighbors, Reader, SearchParams
from nearkin_server.space.metrics import METRICS
from nearkin_server.space.vectors import Queries
from nearkin_server.widening import WIDENING, widen

Strategy = Literal["average", "best"]

_NUMBERS_AT_ONCE = 1 << 23
# A shallower search of one example costs hardly less.
_LEAST_DEPTH = 64
_LISTED_AT_ONCE = 1 << 17
# Measuring a row is about this much cheaper than listing it as a neighbour.
_MEASURED_PER_LISTED = 16


class Examples(NamedTuple):
    """The positive or the negative examples of a call, as it gave them."""

    ids: Column | None
    matrix: Matrix | None
    weights: Doubles

    @property
    def size(self) -> int:
        return self.ids.size if self.ids else len(self.matrix.values) if self.matrix else 0


class RecommendPlan(NamedTuple):
    """What `prepare` works out for `recommend`."""

    pipeline: Pipeline
    strategy: Strategy
    #: The columns of the result, which may be more than the pipeline gives.
    names: list[str]


def prepare(reader: Reader, options: SearchOptions, strategy: Strategy) -> RecommendPlan:
    names = result_names(reader.state.schema, options.fields, reader)
    if strategy == "best":
        # Fields can be long, so they are read only for the rows that are returned.
        options = options._replace(fields=(), params=options.params._replace(call="best"))
    return RecommendPlan(Pipeline(reader, options), strategy, names)


def recommend(
    plan: RecommendPlan,
    reader: Reader,
    origin: Reader | None,
    positive: Examples,
    negative: Examples,
    skip: bool,
    exclusion: Exclusion | None,
) -> Neighbors:
    """Examples that are ids are read from `origin`, or from here and then left out."""
    pipeline, strategy, names = plan
    likes = _read_examples(reader, origin, positive, skip, "positive")
    dislikes = _read_examples(reader, origin, negative, skip, "negative")
    if likes is None and positive.ids and positive.ids.size:
        raise NotFound("none of the positive examples is known")
    if likes is None:
        raise InvalidArgument("recommend needs at least one positive example")
    exclusions = [exclusion.checked(pipeline.schema, 1)] if exclusion else []
    ids = [side.ids for side in (positive, negative) if side.ids and side.ids.size]
    if ids and not origin:
        exclusions.append(Exclusion(concatenate(ids)))
    if strategy == "average":
        return pipeline.run(reader, _average(pipeline.schema, likes, dislikes), exclusions)
    fetch = _nearest_to_any(pipeline, reader, likes, dislikes)
    return _with_columns(reader, pipeline.select(reader, fetch, 1, exclusions), names)


class _Weighted(NamedTuple):
    queries: Queries
    weights: Doubles


def _read_examples(
    reader: Reader, origin: Reader | None, examples: Examples, skip: bool, what: str
) -> _Weighted | None:
    ids, matrix, weights = examples
    if ids and matrix:
        raise InvalidArgument(f"the {what} examples must be ids or vectors, not both")
    count = examples.size
    limits.check(f"the number of {what} examples", count, limits.EXAMPLES)
    if len(weights) not in (0, count):
        raise InvalidArgument(f"there are {len(weights)} weights for {count} {what} examples")
    if len(weights) and not ((weights >= 1e-100) & (weights <= 1e100)).all():
        raise InvalidArgument(f"the {what} weights must be positive and finite")
    if ids and count:
        found, matrix = stored_vectors(origin or reader, ids, skip)
        count, weights = len(matrix.values), weights[found] if len(weights) else weights
    if not matrix or not count:
        return None
    queries = queries_of(reader.state.schema, matrix, what)
    return _Weighted(queries, weights if len(weights) else np.ones(count))


def _average(schema: Schema, likes: _Weighted, dislikes: _Weighted | None) -> Queries:
    settings = schema.settings
    metric = METRICS[settings.metric]

    def mean(side: _Weighted) -> Floats:
        shares = side.weights / side.weights.sum()
        points = metric.points(side.queries.values, side.queries.lengths)
        return np.asarray(np.einsum("i,ij->j", shares, points))

    target = 2 * mean(likes) - mean(dislikes) if dislikes else mean(likes)
    values = metric.queries_near(target[None], settings.query_format.dtype)
    size = lengths(values)
    if metric.ignores_length and size[0] < 1e-7:
        raise InvalidArgument("the examples cancel out, and leave no direction to search in")
    return Queries.of(values, size, settings.metric)


def _nearest_to_any(
    pipeline: Pipeline, reader: Reader, likes: _Weighted, dislikes: _Weighted | None
) -> Fetch:
    """Rows by their weighted distance to the nearest positive, unless a negative is nearer."""
    names, params = pipeline.working_names, pipeline.options.params

    def fetch(_: Ints, width: int) -> tuple[Neighbors, bool]:
        found, exhausted = _candidates_near_any(reader, likes, width, params)
        ids = found.columns[ID]
        # An index can miss a row near one positive and find it near another, so measure again.
        distances = _distances_to_nearest(reader, likes, ids)
        order = np.lexsort((found.columns[SEQ].values, distances))
        if dislikes:
            order = order[(distances <= _distances_to_nearest(reader, dislikes, ids))[order]]
        ranked = found._replace(distances=distances).take(np.array([len(order)]), order)
        return _with_columns(reader, ranked, names), exhausted

    return fetch


def _candidates_near_any(
    reader: Reader, likes: _Weighted, width: int, params: SearchParams
) -> tuple[Neighbors, bool]:
    """Distinct rows that include the `width` nearest to any positive, and whether they are all.

    Positives are searched a few at a time, and only the best rows so far are kept, so memory
    does not grow with their number. One is searched more deeply only while its list ends among
    those best rows, since its next row might then belong there too.
    """
    names, count = [ID, SEQ], likes.queries.size
    depth = min(width, max(WIDENING * width // count, _LEAST_DEPTH))
    best: list[Neighbors] = []
    #: The score at which each positive's list ends so far.
    ends = np.full(count, -np.inf)
    rows = reader.count(params) if count * width > _LISTED_AT_ONCE else math.inf
    is_cheaper_to_measure_all = False

    def undecided(some: Ints) -> Ints:
        is_full = best and len(best[0].distances) == width
        return some[ends[some] <= best[0].distances[-1]] if is_full else some

    def attempt(some: Ints, depth: int) -> Ints:
        nonlocal is_cheaper_to_measure_all
        some, depth = undecided(some), min(depth, width)
        is_many = len(undecided(np.arange(count))) * depth > _LISTED_AT_ONCE
        is_cheaper_to_measure_all |= is_many and rows <= _MEASURED_PER_LISTED * depth
        if is_cheaper_to_measure_all or not len(some):
            return some[:0]
        found = reader.neighbours(likes.queries.take(some), depth, params, names)
        scores = _weighted(found.table, likes.weights[some])
        best[:] = [_best_rows([*best, found._replace(distances=scores.ravel())], width)]
        is_last = depth == width or found.table.shape[1] < depth
        ends[some] = np.inf if is_last else scores.max(axis=1)
        return some[:0] if is_last else undecided(some)

    widen(attempt, np.arange(count), depth, _LISTED_AT_ONCE)
    if is_cheaper_to_measure_all:
        # One positive's whole list names every row, and the caller measures them all.
        first = likes.queries.take(slice(1))
        return reader.neighbours(first, max(int(rows), 1), params._replace(recall=1), names), True
    return best[0], len(best[0].distances) < width


def _best_rows(parts: list[Neighbors], count: int) -> Neighbors:
    """The nearest distinct rows of all these lists, each at its least distance, as one list."""
    found = Neighbors.join(parts)
    seqs = found.columns[SEQ].values
    order = np.lexsort((seqs, found.distances))
    firsts = np.sort(np.unique(seqs[order], return_index=True)[1])[:count]
    return found.take(np.array([len(firsts)]), order[firsts])


def _weighted(distances: Doubles, weights: Doubles) -> Doubles:
    """A heavier example draws rows nearer, whether distances are positive or negative."""
    weights = weights[:, None]
    return np.where(distances > 0, distances / weights, distances * weights)


def _distances_to_nearest(reader: Reader, side: _Weighted, ids: Column) -> Doubles:
    """For each of these rows, its least weighted distance to an example."""
    dim = reader.state.schema.settings.dim

    def measure(chunk: slice) -> Doubles:
        pool = vectors_of(reader, ids.take(chunk))
        rows = np.tile(np.arange(pool.size), (side.queries.size, 1))
        return np.asarray(_weighted(pool.distances(side.queries, rows), side.weights).min(axis=0))

    if not ids.size:
        return np.empty(0)
    seconds = ids.size * side.queries.size * (2e-8 + dim * 2e-10)
    most = max(_NUMBERS_AT_ONCE // 8 // max(dim, side.queries.size), 1)
    return np.concatenate(workers.in_chunks(measure, ids.size, seconds, most))


def _with_columns(reader: Reader, found: Neighbors, names: Sequence[str]) -> Neighbors:
    """The same rows, with those of the named columns that they lack read by id."""
    lacking = [name for name in names if name not in found.columns]
    if not lacking:
        return found
    rows = reader.get(found.columns[ID], lacking)[1]
    return found._replace(columns=found.columns | {name: rows.columns[name] for name in lacking})
