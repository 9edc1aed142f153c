"""The examples that `recommend` is given, for one user or many, and the queries that they make."""

from typing import NamedTuple

import numpy as np

from nearkin.core import limits
from nearkin.core.columns import Column
from nearkin.core.schema import Schema
from nearkin.core.vectors import Matrix, lengths
from nearkin.errors import InvalidArgument
from nearkin_server import workers
from nearkin_server.arrays import Doubles, Ints
from nearkin_server.query.queries import check_vector_bytes, queries_of, source_vectors
from nearkin_server.shard.protocol import Reader
from nearkin_server.space.metrics import METRICS, Metric
from nearkin_server.space.vectors import Queries

_NUMBERS_AT_ONCE = 1 << 18


class Examples(NamedTuple):
    """The positive or the negative examples of a call, as it gave them."""

    ids: Column | None
    matrix: Matrix | None
    weights: Doubles
    #: In a batch, how many of them each user has.
    counts: Ints | None = None

    @property
    def size(self) -> int:
        return self.ids.size if self.ids else len(self.matrix.values) if self.matrix else 0


class Weighted(NamedTuple):
    """Examples that have been checked and looked up."""

    queries: Queries
    weights: Doubles
    #: Where each user's examples start, and where the last one's end.
    bounds: Ints

    def of_user(self, user: int) -> "Weighted | None":
        start, end = self.bounds[user : user + 2].tolist()
        own = self.queries.take(slice(start, end)), self.weights[start:end]
        return Weighted(*own, np.array([0, end - start])) if end > start else None


def read_examples(
    reader: Reader, origin: Reader | None, examples: Examples, users: int, skip: bool, what: str
) -> Weighted | None:
    """None if there are none. Ids are looked up in `origin`, or else in `reader`."""
    ids, matrix, weights, counts = examples
    if ids and matrix:
        raise InvalidArgument(f"the {what} examples must be ids or vectors, not both")
    count = examples.size
    if len(weights) not in (0, count):
        raise InvalidArgument(f"there are {len(weights)} weights for {count} {what} examples")
    if not count and counts is None:
        return None
    bounds = np.array([0, count]) if counts is None else np.concatenate([[0], counts.cumsum()])
    if len(bounds) != users + 1 or bounds[-1] != count:
        raise InvalidArgument(
            f"{what} has {len(bounds) - 1} counts that add up to {bounds[-1]}, "
            f"for {users} users and {count} examples"
        )
    most = count if counts is None else int(counts.max())
    limits.check(f"the number of {what} examples", most, limits.EXAMPLES)
    if len(weights) and not ((weights >= 1e-100) & (weights <= 1e100)).all():
        raise InvalidArgument(f"the {what} weights must be positive and finite")
    if ids and count:
        check_vector_bytes(origin or reader, count)
        found, matrix = source_vectors(reader, origin, ids, skip)
        if len(matrix.values) < count:
            count, weights = len(matrix.values), weights[found] if len(weights) else weights
            bounds = np.concatenate([[0], found.cumsum()])[bounds]
    if not matrix or not count:
        return None
    queries = queries_of(reader.state.schema, matrix, what)
    return Weighted(queries, weights if len(weights) else np.ones(count), bounds)


def averages(schema: Schema, likes: Weighted, dislikes: Weighted | None) -> Queries:
    """The query of each user who has a positive example."""
    settings = schema.settings
    metric = METRICS[settings.metric]
    targets = _means(metric, likes)
    if dislikes:
        has_dislikes = dislikes.bounds[1:] > dislikes.bounds[:-1]
        targets = np.where(has_dislikes[:, None], 2 * targets - _means(metric, dislikes), targets)
    users = np.flatnonzero(np.diff(likes.bounds)) if len(targets) > 1 else None
    targets = targets if users is None else targets[users]
    values = metric.queries_near(targets, settings.query_format.dtype)
    sizes = lengths(values)
    if metric.ignores_length and sizes.min() < 1e-7:
        whose = "" if users is None else f" of user {users[sizes.argmin()]}"
        raise InvalidArgument(
            f"the examples{whose} cancel out, and leave no direction to search in"
        )
    return Queries.of(values, sizes, settings.metric)


def _means(metric: Metric, side: Weighted) -> Doubles:
    """The weighted mean of each user's examples; 0 for one who has none."""
    queries, weights, bounds = side
    users = len(bounds) - 1
    if users == 1:
        points = metric.points(queries.values, queries.lengths)
        return np.asarray(np.einsum("i,ij->j", weights / weights.sum(), points)[None])
    from scipy.sparse import csr_array  # slow to import

    owners = np.repeat(np.arange(users), np.diff(bounds))
    shares = weights / np.bincount(owners, weights)[owners]

    def means(chunk: slice) -> Doubles:
        starts = bounds[chunk.start : chunk.stop + 1]
        own, size = slice(starts[0], starts[-1]), starts[-1] - starts[0]
        mixing = csr_array(
            (shares[own], np.arange(size), starts - starts[0]), (len(starts) - 1, size)
        )
        return np.asarray(mixing @ metric.points(queries.values[own], queries.lengths[own]))

    numbers = queries.values.size
    most = max(users * _NUMBERS_AT_ONCE // numbers, 1)
    return np.concatenate(workers.in_chunks(means, users, numbers * 2e-9, most))
