"""Choosing varied results among ranked candidates, of shape (queries, candidates)."""

from collections.abc import Callable

import numpy as np

from nearkin_server.arrays import Doubles, Ints, Mask


def cap_groups(groups: Ints, counted: Mask, cap: int) -> Mask:
    """Which candidates are not counted, or among the first `cap` counted ones of their group."""
    queries, width = groups.shape
    places = np.flatnonzero(counted)
    keys = places // width * (groups.max(initial=0) + 1) + groups.take(places)
    order = keys.argsort(kind="stable")
    keys = keys[order]
    # In sorted order, one is over the cap if the candidate `cap` places back is of its group.
    over = order[cap:][keys[cap:] == keys[: max(len(keys) - cap, 0)]]
    within = np.ones(queries * width, bool)
    within[places[over]] = False
    return within.reshape(queries, width)


def scaled_to_one(distances: Doubles) -> Doubles:
    """Each query's distances over the greatest of their magnitudes. Padding stays at infinity."""
    most = np.abs(distances).max(axis=1, initial=0, where=np.isfinite(distances), keepdims=True)
    return distances / np.where(most > 0, most, 1)


def diversify(
    distances: Doubles, k: int, diversity: float, distances_from: Callable[[Ints], Doubles]
) -> Ints:
    """Pick k candidates by maximal marginal relevance, and return their places in turn.

    The nearest comes first. Each next one has the greatest
    `diversity * (distance to the closest pick) - (1 - diversity) * (distance to the query)`.
    Padding is at infinity, and comes last. `distances_from` takes one place for each query, and
    gives the distance from it to each of that query's candidates.
    """
    queries = np.arange(len(distances))
    is_open = np.isfinite(distances)
    relevance = (diversity - 1) * np.where(is_open, distances, 0)
    apart = np.full(distances.shape, np.inf)
    picks = np.zeros((len(distances), k), np.int64)
    for turn in range(1, k):
        is_open[queries, picks[:, turn - 1]] = False
        np.minimum(apart, distances_from(picks[:, turn - 1]), out=apart)
        picks[:, turn] = np.where(is_open, diversity * apart + relevance, -np.inf).argmax(axis=1)
    return picks
