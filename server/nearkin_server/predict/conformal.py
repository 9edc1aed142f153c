"""Label sets and intervals with a stated coverage, by conformal prediction.

Left-out rows show how badly the truth can fit a vote. A new query that is like them fits no worse
than their quantile about as often as that quantile says.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from nearkin_server.arrays import Doubles, Ints, Mask
from nearkin_server.predict.votes import Tally, tally

#: The neighbours that decide between labels with equal votes, and that a set is drawn from.
POOL = 64
_TIE_BREAK = 1e-6
# Every class that some neighbour has reaches this support.
_ANY_SUPPORT = 1e-300


def least_rows(coverage: float) -> int:
    return math.ceil(coverage / (1 - coverage) - 1e-9)


def bound(nonconformity: Doubles, coverage: float) -> float:
    """What a new score stays within that often, given sorted ones; infinite if they are too few."""
    rank = max(math.ceil((len(nonconformity) + 1) * coverage - 1e-9), 1)
    return float(nonconformity[rank - 1]) if rank <= len(nonconformity) else math.inf


def support(classes: Ints, weights: Doubles, pool_weights: Doubles, always: Ints) -> Tally:
    """Each class's share of the vote, with a trace of its share in a wider pool.

    A few voters give only a few distinct shares, and none to most classes. Without the trace,
    coverage could only move in large steps. The classes in `always` are listed even with no share.
    """
    mixed = _TIE_BREAK * pool_weights / pool_weights.sum(axis=1, keepdims=True)
    mixed[:, : weights.shape[1]] += weights / weights.sum(axis=1, keepdims=True)
    if len(always):
        classes = np.hstack([classes, np.tile(always, (len(classes), 1))])
        mixed = np.pad(mixed, [(0, 0), (0, len(always))])
    return tally(classes, mixed, "nearest")


class Thresholds(NamedTuple):
    """The least support with which a class joins a set."""

    #: For each class of the calibration, and last for any other.
    least: Doubles
    #: The classes that are in every set, even if no neighbour has them.
    always: Ints


class ClassSupport:
    """The support that left-out rows got for their true classes. Any thread may use it.

    One threshold for all would meet the coverage on the large classes alone, so each class that
    has enough rows gets its own. The rare classes share one.
    """

    def __init__(self, support: Tally, truth: Ints, is_random: Mask, classes: int) -> None:
        rows = support.queries
        is_true = support.classes == truth[rows]
        nonconformity = np.zeros(len(truth))
        nonconformity[rows[is_true]] = -support.shares[is_true]
        order = np.lexsort((nonconformity, truth))
        self.nonconformity, self._is_random = nonconformity[order], is_random[order]
        self._sizes = np.bincount(truth, minlength=classes)
        self.thresholds = lru_cache(16)(self._thresholds)

    def _thresholds(self, coverage: float) -> Thresholds | None:
        """None if only sets of every class would have the coverage."""
        sizes, level = self._sizes, coverage
        has_own = sizes >= 2 * least_rows(coverage)
        is_rare = np.repeat(~has_own, sizes)
        shared = -bound(np.sort(self.nonconformity[is_rare]), coverage)
        least = np.full(len(sizes) + 1, max(shared, _ANY_SUPPORT))
        if shared == 0 and np.count_nonzero(sizes[~has_own]) <= POOL:
            least[:-1][sizes > 0] = 0
        elif shared <= 0:
            # The rare rows are too few to calibrate on, or their classes too many to be in every
            # set. The other classes make up for those that no neighbour finds.
            found = (self._is_random & is_rare & (self.nonconformity < 0)).sum()
            wanted = coverage * self._is_random.sum() - found
            if wanted > (common := (self._is_random & ~is_rare).sum()):
                return None
            level = max(coverage, wanted / max(common, 1))
        ends = sizes.cumsum()
        for own in np.flatnonzero(has_own):
            rows = slice(ends[own] - sizes[own], ends[own])
            least[own] = max(-bound(self.nonconformity[rows], level), 0)
        always = np.flatnonzero(least == 0)
        return Thresholds(least, always) if len(always) <= 2 * POOL else None


def label_sets(support: Tally, least: Doubles) -> tuple[Ints, Ints]:
    """Each set's size, and their classes in turn, likeliest first. `least` is by class."""
    kept = support.shares >= least[support.classes] * (1 - 1e-12)  # Sums round by their order.
    rows = support.queries[kept]
    order = np.lexsort((-support.shares[kept], rows))
    return np.bincount(rows, minlength=len(support.counts)), support.classes[kept][order]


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
