"""Finding the rows that are like some examples and unlike others."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from nearkin.core.columns import ID, Column, concatenate
from nearkin.core.expressions import Expression, Filter
from nearkin.errors import InvalidArgument, NotFound
from nearkin_server import workers
from nearkin_server.arrays import Doubles, Ints
from nearkin_server.query.examples import Examples, Weighted, averages, read_examples
from nearkin_server.query.pipeline import (
    UNRESTRICTED,
    Pipeline,
    Restrictions,
    SearchOptions,
    result_names,
)
from nearkin_server.query.post_filter import Candidates, Exclusion, Fetch
from nearkin_server.query.queries import check_volume, no_queries, vectors_of
from nearkin_server.segment.system_columns import DISTANCE, SEQ
from nearkin_server.shard.protocol import Neighbors, Reader, SearchParams, weighted
from nearkin_server.widening import WIDENING, widen

Strategy = Literal["average", "best"]

_NUMBERS_AT_ONCE = 1 << 23
# A shallower search of one example costs hardly less.
_LEAST_DEPTH = 64
_LISTED_AT_ONCE = 1 << 17
# Measuring a row is about this much cheaper than listing it as a neighbour.
_MEASURED_PER_LISTED = 16
# The column that keeps each candidate's boost while its distance is measured again.
_BOOST = "\0boost"


class RecommendPlan(NamedTuple):
    """What `prepare` works out for `recommend`."""

    pipeline: Pipeline
    strategy: Strategy
    #: The columns of the result, which may be more than the pipeline gives.
    names: list[str]

    def under(
        self, reader: Reader, where: Filter | None, boost: Expression | None
    ) -> "RecommendPlan":
        return self._replace(pipeline=self.pipeline.under(reader, where, boost))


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
    restrictions: Restrictions,
) -> Neighbors:
    """The rows for each user. Examples that are ids are read from `origin`, or from here and
    then left out."""
    pipeline, strategy, names = plan
    users = 1 if positive.counts is None else len(positive.counts)
    check_volume(users, pipeline.options.k, reader, pipeline.options.params)
    likes = read_examples(reader, origin, positive, users, skip, "positive")
    dislikes = read_examples(reader, origin, negative, users, skip, "negative")
    if restrictions is not UNRESTRICTED:
        restrictions.checked(pipeline.schema, users)
    if not origin:
        restrictions = _without_examples(restrictions, positive, negative)
    #: Whether each user has a positive example that is known.
    is_served = np.zeros(users, bool) if likes is None else likes.bounds[1:] > likes.bounds[:-1]
    is_whole = bool(is_served.all())
    if not is_whole:
        _check_skipping(positive, int(is_served.argmin()), skip)
        restrictions = restrictions.for_some(is_served)
    if likes is None:
        found = pipeline.run(reader, no_queries(pipeline.schema), UNRESTRICTED)
    elif strategy == "average":
        found = pipeline.run(reader, averages(pipeline.schema, likes, dislikes), restrictions)
    else:
        parts = []
        for place, user in enumerate(np.flatnonzero(is_served).tolist()):
            own = likes.of_user(user), dislikes.of_user(user) if dislikes else None
            parts.append(_best(pipeline, reader, *own, restrictions, place))
        found = Neighbors.join(parts)
    found = _with_columns(reader, found, names)
    if is_whole:
        return found
    counts = np.zeros(users, np.int64)
    counts[is_served] = found.counts
    return found._replace(counts=counts)


def _check_skipping(positive: Examples, user: int, skip: bool) -> None:
    """Only in a batch that skips what is missing may a user lack a positive example."""
    if positive.counts is None:
        if positive.size:
            raise NotFound("none of the positive examples is known")
        raise InvalidArgument("recommend needs at least one positive example")
    if not skip:
        raise InvalidArgument(
            f"user {user} has no positive example; with missing='skip' such a user gets no rows"
        )


def _without_examples(restrictions: Restrictions, *sides: Examples) -> Restrictions:
    given = [(side.ids, side.counts) for side in sides if side.ids and side.ids.size]
    if len(given) > 1 and all(counts is None for _, counts in given):
        given = [(concatenate([ids for ids, _ in given]), None)]
    return restrictions.excluding(*[Exclusion(*own) for own in given]) if given else restrictions


def _best(
    pipeline: Pipeline,
    reader: Reader,
    likes: Weighted | None,
    dislikes: Weighted | None,
    restrictions: Restrictions,
    place: int,
) -> Neighbors:
    """The rows for the user who has this place among the restrictions."""
    assert likes
    exclusions, filters, shown = restrictions
    if filters:
        where = filters.filters[filters.picks[place]]
        pipeline = pipeline.under(reader, where, pipeline.options.params.boost)
    own = Restrictions([exclusion.for_one(place) for exclusion in exclusions], None, shown)
    return pipeline.select(reader, _nearest_to_any(pipeline, reader, likes, dislikes), 1, own)


def _nearest_to_any(
    pipeline: Pipeline, reader: Reader, likes: Weighted, dislikes: Weighted | None
) -> Fetch:
    """Rows by their weighted distance to the nearest positive, unless a negative is nearer."""
    names, params = pipeline.working_names, pipeline.options.params

    def fetch(_: Ints, width: int) -> Candidates:
        found, exhausted = _candidates_near_any(reader, likes, width, params)
        ids = found.columns[ID]
        # An index can miss a row near one positive and find it near another, so measure again.
        scores = distances = _distances_to_nearest(reader, likes, ids)
        if params.boost is not None:
            scores = distances - found.columns.pop(_BOOST).values
            found.columns[DISTANCE] = Column("float", distances)
        order = np.lexsort((found.columns[SEQ].values, scores))
        if dislikes:
            order = order[(distances <= _distances_to_nearest(reader, dislikes, ids))[order]]
        ranked = found._replace(distances=scores).take(np.array([len(order)]), order)
        return Candidates(_with_columns(reader, ranked, names), exhausted)

    return fetch


def _candidates_near_any(
    reader: Reader, likes: Weighted, width: int, params: SearchParams
) -> tuple[Neighbors, bool]:
    """Distinct rows that include the `width` nearest to any positive, and whether they are all.

    Positives are searched a few at a time, and only the best rows so far are kept, so memory
    does not grow with their number. One is searched more deeply only while its list ends among
    those best rows, since its next row might then belong there too.
    """
    count = likes.queries.size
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
        some = some[likes.weights[some].argsort(kind="stable")]
        found = _scored(reader, likes, some, depth, params)
        best[:] = [_best_rows([*best, found], width)]
        is_last = depth == width or found.table.shape[1] < depth
        ends[some] = np.inf if is_last else found.table.max(axis=1)
        return some[:0] if is_last else undecided(some)

    widen(attempt, np.arange(count), depth, _LISTED_AT_ONCE)
    if is_cheaper_to_measure_all:
        # One positive's whole list names every row, and the caller measures them all.
        exactly = params._replace(recall=1)
        return _scored(reader, likes, np.array([0]), max(int(rows), 1), exactly), True
    return best[0], len(best[0].distances) < width


def _scored(
    reader: Reader, likes: Weighted, some: Ints, depth: int, params: SearchParams
) -> Neighbors:
    """The best rows of some positives, which are in the order of their weights, with scores."""
    weights = likes.weights[some]
    if params.boost is None:
        found = reader.neighbours(likes.queries.take(some), depth, params, [ID, SEQ])
        return found._replace(distances=weighted(found.table, weights[:, None]).ravel())
    # A weight changes the balance of distance and boost, and so the order of the rows.
    parts = []
    for weight in np.unique(weights).tolist():
        queries, own = likes.queries.take(some[weights == weight]), params._replace(weight=weight)
        parts.append(found := reader.neighbours(queries, depth, own, [ID, SEQ, DISTANCE]))
        boosts = weighted(found.columns.pop(DISTANCE).values, weight) - found.distances
        found.columns[_BOOST] = Column("float", boosts)
    return Neighbors.join(parts)


def _best_rows(parts: list[Neighbors], count: int) -> Neighbors:
    """The nearest distinct rows of all these lists, each at its least distance, as one list."""
    found = Neighbors.join(parts)
    seqs = found.columns[SEQ].values
    order = np.lexsort((seqs, found.distances))
    firsts = np.sort(np.unique(seqs[order], return_index=True)[1])[:count]
    return found.take(np.array([len(firsts)]), order[firsts])


def _distances_to_nearest(reader: Reader, side: Weighted, ids: Column) -> Doubles:
    """For each of these rows, its least weighted distance to an example."""
    settings = reader.state.schema.settings
    dim = settings.widest_dim

    def measure(chunk: slice) -> Doubles:
        pool = vectors_of(reader, ids.take(chunk))
        rows = np.tile(np.arange(pool.size), (side.queries.size, 1))
        distances = weighted(pool.distances(side.queries, rows), side.weights[:, None])
        return np.asarray(distances.min(axis=0))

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
