"""Calls that return neighbours: by vector, by radius, by stored id and by examples."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from nearkin.core import limits
from nearkin.core.columns import ID, LABEL, Column, concatenate
from nearkin.core.schema import Schema
from nearkin.core.vectors import Floats, Matrix, lengths
from nearkin.errors import InvalidArgument, NotFound
from nearkin_server import workers
from nearkin_server.arrays import Doubles, Ints, Mask
from nearkin_server.index.tuning.router import Call
from nearkin_server.predict.variety import diversify, scaled_to_one
from nearkin_server.query.post_filter import WIDENING, Exclusion, Fetch, PostFilter, overfetch
from nearkin_server.segment.system_columns import SEQ
from nearkin_server.shard.protocol import Neighbors, Reader, SearchParams, fetch
from nearkin_server.space.metrics import METRICS
from nearkin_server.space.vectors import Queries, Vectors

Strategy = Literal["average", "best"]

_LEAST_POOL = 50
_NUMBERS_AT_ONCE = 1 << 23
# A shallower search of one example costs hardly less.
_LEAST_DEPTH = 64
_LISTED_AT_ONCE = 1 << 17
# Measuring a row is about this much cheaper than listing it as a neighbour.
_MEASURED_PER_LISTED = 16


class Options(NamedTuple):
    k: int
    params: SearchParams
    fields: Sequence[str] = ()
    exclusion: Exclusion | None = None
    diversity: float = 0
    group_by: str | None = None
    per_group: int = 1


class Examples(NamedTuple):
    ids: Column | None
    matrix: Matrix | None
    weights: Doubles


def queries_of(schema: Schema, matrix: Matrix, what: str = "queries") -> Queries:
    workers.expect(matrix.values.size * 2e-9)
    _, values, sizes = schema.points(matrix, what)
    return Queries.of(values, sizes, schema.settings.metric)


def check_volume(queries: int, k: int, reader: Reader, params: SearchParams) -> None:
    if queries * k > limits.NEIGHBORS:
        size = queries * max(min(k, reader.count(params)), 1)
        limits.check("queries times k", size, limits.NEIGHBORS)


def search(reader: Reader, matrix: Matrix, options: Options) -> Neighbors:
    queries = queries_of(reader.state.schema, matrix)
    if not (options.exclusion or options.diversity or options.group_by):
        check_volume(queries.size, options.k, reader, options.params)
        return reader.neighbours(queries, options.k, options.params, _names(reader, options.fields))
    return _select(reader, _nearest(reader, queries, options, "search"), queries.size, options, [])


def within(
    reader: Reader, matrix: Matrix, radius: float, options: Options
) -> tuple[Neighbors, Mask]:
    """The nearest rows in range, up to k, and whether each query has more."""
    metric = METRICS[reader.state.schema.settings.metric]
    if not np.isfinite(radius) or (radius < 0 and metric.is_distance):
        raise InvalidArgument(f"radius must be a finite distance, but is {radius}")
    queries, k = queries_of(reader.state.schema, matrix), options.k
    fetch = _nearest(reader, queries, options, "within")
    found = _select(reader, fetch, queries.size, options._replace(k=k + 1), [], radius)
    truncated = found.counts > k
    keep = np.ones(len(found.distances), bool)
    keep[found.counts.cumsum()[truncated] - 1] = False
    return found.take(found.counts - truncated, keep), truncated


def similar(
    reader: Reader, origin: Reader | None, ids: Column, skip: bool, options: Options
) -> tuple[Neighbors, Mask]:
    """Search with the vectors that these ids have in `origin`, or here and without themselves.

    It also tells which of the ids were found.
    """
    settings = (origin or reader).state.schema.settings
    size = ids.size * settings.dim * settings.precision.itemsize
    limits.check("the bytes of the ids' vectors", size, limits.REPLY_BYTES)
    check_volume(ids.size, options.k, reader, options.params)
    found, matrix = _stored_vectors(origin or reader, ids, skip)
    queries = queries_of(reader.state.schema, matrix, "the source's vectors")
    if options.exclusion:
        exclusion = options.exclusion.checked(reader.state.schema, ids.size).for_some(found)
        options = options._replace(exclusion=exclusion)
    own = [] if origin else [Exclusion(ids.take(found), np.ones(queries.size, np.int64))]
    fetch = _nearest(reader, queries, options, "source" if origin else "similar")
    return _select(reader, fetch, queries.size, options, own), found


def recommend(
    reader: Reader,
    origin: Reader | None,
    positive: Examples,
    negative: Examples,
    strategy: Strategy,
    skip: bool,
    options: Options,
) -> Neighbors:
    likes = _read_examples(reader, origin, positive, skip, "positive")
    dislikes = _read_examples(reader, origin, negative, skip, "negative")
    if likes is None and positive.ids and positive.ids.size:
        raise NotFound("none of the positive examples is known")
    if likes is None:
        raise InvalidArgument("recommend needs at least one positive example")
    ids = (
        [] if origin else [side.ids for side in (positive, negative) if side.ids and side.ids.size]
    )
    examples = [Exclusion(concatenate(ids))] if ids else []
    if strategy == "average":
        target = _average(reader.state.schema, likes, dislikes)
        return _select(reader, _nearest(reader, target, options, "recommend"), 1, options, examples)
    # Fields can be long, so they are read only for the rows that are returned.
    names, bare = _names(reader, options.fields), options._replace(fields=())
    found = _select(reader, _nearest_to_any(reader, likes, dislikes, bare), 1, bare, examples)
    return _with_columns(reader, found, names)


def _names(reader: Reader, fields: Sequence[str]) -> list[str]:
    schema = reader.state.schema
    names = [ID, LABEL] if LABEL in schema.types else [ID]
    if fields:
        limits.check("the number of fields", len(fields), limits.FIELDS)
        for name in fields:
            schema.type_of(name)
        names += [name for name in dict.fromkeys(fields) if name not in (ID, LABEL)]
    return names


def _working_names(reader: Reader, options: Options) -> list[str]:
    names = _names(reader, options.fields)
    if options.group_by and reader.state.schema.type_of(options.group_by) == "list":
        raise InvalidArgument(f"group_by cannot use {options.group_by!r}, which holds lists")
    return names + [name for name in [options.group_by] if name and name not in names]


def _nearest(reader: Reader, queries: Queries, options: Options, call: Call) -> Fetch:
    names, k = _working_names(reader, options), options.k

    def fetch(some: Ints, width: int) -> tuple[Neighbors, bool]:
        chosen = queries if len(some) == queries.size else queries.take(some)
        # A far wider search is made so that the rows kept lie where its recall is highest.
        dropped = width - k if k < width <= 2 * k else 0
        params = options.params._replace(call=call, dropped=dropped)
        found = reader.neighbours(chosen, width, params, names)
        return found, len(found.distances) < len(some) * width

    return fetch


def _select(
    reader: Reader,
    fetch: Fetch,
    queries: int,
    options: Options,
    exclusions: list[Exclusion],
    radius: float = np.inf,
) -> Neighbors:
    """Leave out what is excluded, then cap the groups, then diversify what is left."""
    schema, k = reader.state.schema, options.k
    if not 0 <= options.diversity <= 1:
        raise InvalidArgument(f"diversity must be from 0 to 1, but is {options.diversity}")
    if options.exclusion:
        exclusions = [*exclusions, options.exclusion.checked(schema, queries)]
    pool = k
    if options.diversity:
        pool = max(4 * limits.check("k, with diversity,", k, limits.DIVERSE_K), _LEAST_POOL)
    check_volume(queries, pool, reader, options.params)
    exclusions = [exclusion for exclusion in exclusions if exclusion.ids.size]
    post_filter = PostFilter(exclusions, options.group_by, options.per_group, radius)
    found = overfetch(fetch, queries, pool, post_filter, options.params.recall == 1)
    if options.diversity and len(found.distances):
        found = _diversified(reader, found, k, options.diversity)
    names = _names(reader, options.fields)
    return found._replace(columns={name: found.columns[name] for name in names})


def _diversified(reader: Reader, found: Neighbors, k: int, diversity: float) -> Neighbors:
    counts, width = found.counts, int(found.counts.max())
    is_real = np.arange(width) < counts[:, None]
    places = np.where(is_real, (counts.cumsum() - counts)[:, None] + np.arange(width), 0)
    distances = np.where(is_real, found.distances[places], np.inf)
    k, settings = min(k, width), reader.state.schema.settings
    dim = settings.dim
    # A model's scores stay the same when its items grow and its users shrink, but the products
    # of items do not. So under dot, both sides of the trade-off are made free of scale.
    if not METRICS[settings.metric].is_distance:
        distances = scaled_to_one(distances)

    def pick(chunk: slice) -> Ints:
        own = places[chunk]
        pool = _vectors_of(reader, found.columns[ID].take(own.ravel()))
        rows = np.arange(own.size).reshape(own.shape)
        sizes = np.where(pool.lengths > 0, pool.lengths, 1).reshape(own.shape)

        def distances_from(last: Ints) -> Doubles:
            picked = rows[:, 0] + last
            apart = pool.distances(pool.as_queries(picked), rows)
            if not pool.metric.is_distance:
                apart = apart / sizes / sizes.take(picked)[:, None]
            return apart

        turns = diversify(distances[chunk], k, diversity, distances_from)
        return np.take_along_axis(own, turns, axis=1)

    seconds = k * (5e-5 + places.size * (2e-8 + dim * 2e-10))
    most = max(_NUMBERS_AT_ONCE // (width * dim), 1)
    picks = np.concatenate(workers.in_chunks(pick, len(counts), seconds, most))
    return found.take(np.minimum(counts, k), picks[is_real[:, :k]])


def _stored_vectors(reader: Reader, ids: Column, skip: bool = False) -> tuple[Mask, Matrix]:
    found, rows = fetch(reader, ids, [], skip, vectors=True)
    assert rows.matrix
    return found, Matrix(rows.matrix.values, reader.state.schema.feature_names)


def _vectors_of(reader: Reader, ids: Column) -> Vectors:
    schema = reader.state.schema
    _, values, sizes = schema.points(_stored_vectors(reader, ids)[1], "vectors")
    return Vectors(values, sizes, schema.settings.metric)


class _Weighted(NamedTuple):
    queries: Queries
    weights: Doubles


def _read_examples(
    reader: Reader, origin: Reader | None, examples: Examples, skip: bool, what: str
) -> _Weighted | None:
    ids, matrix, weights = examples
    if ids and matrix:
        raise InvalidArgument(f"the {what} examples must be ids or vectors, not both")
    count = ids.size if ids else len(matrix.values) if matrix else 0
    limits.check(f"the number of {what} examples", count, limits.EXAMPLES)
    if len(weights) not in (0, count):
        raise InvalidArgument(f"there are {len(weights)} weights for {count} {what} examples")
    if len(weights) and not ((weights >= 1e-100) & (weights <= 1e100)).all():
        raise InvalidArgument(f"the {what} weights must be positive and finite")
    if ids and count:
        found, matrix = _stored_vectors(origin or reader, ids, skip)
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
    values = target.astype(settings.precision)[None]
    size = lengths(values)
    if metric.ignores_length and size[0] < 1e-7:
        raise InvalidArgument("the examples cancel out, and leave no direction to search in")
    return Queries.of(values, size, settings.metric)


def _nearest_to_any(
    reader: Reader, likes: _Weighted, dislikes: _Weighted | None, options: Options
) -> Fetch:
    """Rows by their weighted distance to the nearest positive, unless a negative is nearer."""
    names, params = _working_names(reader, options), options.params._replace(call="best")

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
    names, pending = [ID, SEQ], np.arange(likes.queries.size)
    depth = min(width, max(WIDENING * width // len(pending), _LEAST_DEPTH))
    best: list[Neighbors] = []
    while True:
        step = max(_LISTED_AT_ONCE // depth, 1)
        if len(pending) > step and (rows := reader.count(params)) <= _MEASURED_PER_LISTED * depth:
            # One positive's whole list names every row, and the caller measures them all.
            first = likes.queries.take(slice(1))
            return reader.neighbours(first, max(rows, 1), params._replace(recall=1), names), True
        ends = []
        for start in range(0, len(pending), step):
            some = pending[start : start + step]
            found = reader.neighbours(likes.queries.take(some), depth, params, names)
            scores = _weighted(found.table, likes.weights[some])
            ends.append(scores.max(axis=1, initial=-np.inf))
            best = [_best_rows([*best, found._replace(distances=scores.ravel())], width)]
        is_full = len(best[0].distances) == width
        if is_full:
            pending = pending[np.concatenate(ends) <= best[0].distances[-1]]
        if not len(pending) or depth == width or found.table.shape[1] < depth:
            return best[0], not is_full
        depth = min(depth * WIDENING, width)


def _best_rows(parts: list[Neighbors], count: int) -> Neighbors:
    """The nearest distinct rows of all these lists, each at its least distance, as one list."""
    found = Neighbors.join(parts)
    workers.expect(len(found.distances) * 3e-7)
    stamps = found.columns[SEQ].values
    order = np.lexsort((stamps, found.distances))
    firsts = np.sort(np.unique(stamps[order], return_index=True)[1])[:count]
    return found.take(np.array([len(firsts)]), order[firsts])


def _weighted(distances: Doubles, weights: Doubles) -> Doubles:
    """A heavier example draws rows nearer, whether distances are positive or negative."""
    weights = weights[:, None]
    return np.where(distances > 0, distances / weights, distances * weights)


def _distances_to_nearest(reader: Reader, side: _Weighted, ids: Column) -> Doubles:
    """For each of these rows, its least weighted distance to an example."""
    dim = reader.state.schema.settings.dim

    def measure(chunk: slice) -> Doubles:
        pool = _vectors_of(reader, ids.take(chunk))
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
