"""Choosing the rows of a result that are near to the query and far from each other."""

import numpy as np

from nearkin.core.columns import ID
from nearkin_server import workers
from nearkin_server.arrays import Doubles, Ints
from nearkin_server.predict.variety import diversify, scaled_to_one
from nearkin_server.query.queries import vectors_of
from nearkin_server.shard.protocol import Neighbors, Reader
from nearkin_server.space.metrics import METRICS

_NUMBERS_AT_ONCE = 1 << 23


def diversified(reader: Reader, found: Neighbors, k: int, diversity: float) -> Neighbors:
    """The k of each query's rows that maximal marginal relevance picks, in that order."""
    counts, width = found.counts, int(found.counts.max())
    is_real = np.arange(width) < counts[:, None]
    places = np.where(is_real, (counts.cumsum() - counts)[:, None] + np.arange(width), 0)
    distances = np.where(is_real, found.distances[places], np.inf)
    k, settings = min(k, width), reader.state.schema.settings
    dim = settings.widest_dim
    # A model's scores stay the same when its items grow and its users shrink, but the products
    # of items do not. So under dot, both sides of the trade-off are made free of scale.
    if not METRICS[settings.metric].is_distance:
        distances = scaled_to_one(distances)

    def pick(chunk: slice) -> Ints:
        own = places[chunk]
        pool = vectors_of(reader, found.columns[ID].take(own.ravel()))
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
