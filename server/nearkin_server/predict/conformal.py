"""Label sets and intervals with a stated coverage, by conformal prediction.

Left-out rows show how badly the truth can fit a vote. A new query that is like them fits no worse
than their quantile about as often as that quantile says.
"""

import math
from typing import NamedTuple

import numpy as np

from nearkin_server.arrays import Doubles, Ints
from nearkin_server.predict.votes import Tally, tally

#: The neighbours that decide between labels with equal votes, and that a set is drawn from.
POOL = 64
_TIE_BREAK = 1e-6


def least_rows(coverage: float) -> int:
    return math.ceil(coverage / (1 - coverage) - 1e-9)


def bound(nonconformity: Doubles, coverage: float) -> float:
    """What a new score stays within that often, given `least_rows` of them or more, sorted."""
    return float(nonconformity[max(math.ceil((len(nonconformity) + 1) * coverage - 1e-9), 1) - 1])


def support(classes: Ints, weights: Doubles, pool_weights: Doubles) -> Tally:
    """Each class's share of the vote, with a trace of its share in a wider pool.

    A few voters give only a few distinct shares, and none to most classes. Without the trace,
    coverage could only move in large steps.
    """
    mixed = _TIE_BREAK * pool_weights / pool_weights.sum(axis=1, keepdims=True)
    mixed[:, : weights.shape[1]] += weights / weights.sum(axis=1, keepdims=True)
    return tally(classes, mixed, "nearest")


def class_nonconformity(support: Tally, truth: Ints) -> Doubles:
    rows = np.repeat(np.arange(len(truth)), support.counts)
    is_true = support.classes == truth[rows]
    return np.sort(-np.bincount(rows[is_true], support.shares[is_true], len(truth)))


def label_sets(support: Tally, worst: float) -> tuple[Ints, Ints]:
    """Each set's size, or -1 for all classes, and their classes in turn, likeliest first."""
    queries = len(support.counts)
    if worst >= 0:  # the truth is too often a class that no neighbour has
        return np.full(queries, -1), support.classes[:0]
    kept = -support.shares <= worst * (1 - 1e-12)  # sums in another order round otherwise
    rows = np.repeat(np.arange(queries), support.counts)[kept]
    order = np.lexsort((-support.shares[kept], rows))
    return np.bincount(rows, minlength=queries), support.classes[kept][order]


class Errors(NamedTuple):
    """Errors relative to the voters' spread, so that intervals widen where voters disagree."""

    nonconformity: Doubles
    #: Added to each spread: voters that agree by luck must not give an interval of no width.
    floor: float

    @classmethod
    def of(cls, errors: Doubles, spread: Doubles) -> "Errors":
        floor = float((spread / len(spread)).sum()) or 1.0
        return cls(np.sort(np.abs(errors) / (spread + floor)), floor)

    def margins(self, spread: Doubles, coverage: float) -> Doubles:
        return bound(self.nonconformity, coverage) * (spread + self.floor)
