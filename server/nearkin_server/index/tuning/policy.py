"""From evidence to a level of effort for each cell. This only reads arrays and returns a policy.

Level 0 is the first search alone, the last is exact search, and each of the others adds one second
search. The policy is the cheapest that a greedy search finds under three rules:

- A cell with far more than its usual share of the traffic holds queries of some other sort, and
  meets the target by itself. Any other is at most `_SLACK` below it. Holding those to the target
  too would give ordinary traffic more than it asked for, since its easy cells cannot get less.
- The recent traffic as a whole meets the target, with a margin for sampling error.
- So does each family that the index was calibrated on, even if no such query has come yet. That
  protects a minority of hard queries that share their cells with easy ones.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin_server.arrays import Doubles, Ints, Mask
from nearkin_server.index.calibrated import Family
from nearkin_server.index.tuning.difficulty import CELLS, with_neighbours

#: The live queries that are kept for each cell. That many replace its calibration entirely.
LIVE_WINDOW = 128
#: A cell needs this much evidence of its own before it may lean on that of the cells around it.
LEAST_OWN = 4
# With this much, it stands alone.
_ENOUGH = 16
_LATEST = 32
_GUESSED_SHARE = 0.002
_SLACK = 0.04
#: In standard errors.
_MARGIN = 1.5
_REFUTED = 2.5
# The variance of one query's recall is about this share of the mean miss rate.
_VARIANCE = 0.3


class Evidence(NamedTuple):
    """Queries that were compared with exact search, oldest first."""

    cells: Ints
    #: Of shape (queries, levels).
    recall: NDArray[np.float16]

    def take(self, rows: Any) -> "Evidence":
        return Evidence(self.cells[rows], self.recall[rows])


class Totals(NamedTuple):
    """Evidence by cell: the number of queries, and the sum of their recalls at each level."""

    counts: Doubles
    sums: Doubles

    @classmethod
    def of(cls, evidence: Evidence) -> "Totals":
        order = evidence.cells.argsort()
        counts = np.bincount(evidence.cells, minlength=CELLS)
        sums, filled = np.zeros((CELLS, evidence.recall.shape[1])), counts > 0
        if len(order):
            starts = (counts.cumsum() - counts)[filled]
            sums[filled] = np.add.reduceat(evidence.recall[order].astype(float), starts)
        return cls(counts.astype(float), sums)

    @property
    def means(self) -> Doubles:
        """A cell without evidence has 1, so that it objects to no level."""
        counts = self.counts[:, None]
        return np.divide(self.sums, counts, out=np.ones_like(self.sums), where=counts > 0)

    def plus(self, other: "Totals", weight: Any = 1) -> "Totals":
        """With more evidence, each cell of which counts by its weight."""
        weight = np.broadcast_to(weight, CELLS)
        return Totals(self.counts + weight * other.counts, self.sums + weight[:, None] * other.sums)


class Policy(NamedTuple):
    """For each cell: its level, and the recall that the evidence promises there."""

    levels: Ints
    recall: Doubles
    #: The number of queries behind that promise.
    support: Doubles
    #: How many recent queries a cell may get before it must have `LEAST_OWN` of evidence.
    patience: Doubles

    def serves(self, traffic: Doubles, target: float) -> bool:
        """Whether traffic with these counts in each cell meets the target, with some margin."""
        shares = traffic / traffic.sum()
        return float(shares @ self.recall) >= (target + _goal(shares, self.support, target)) / 2


def choose_policy(
    calibration: Evidence,
    families: NDArray[np.uint8],
    live: Evidence,
    traffic: Doubles,
    is_crowded: Mask,
    seconds: Doubles,
    target: float,
    is_like_rows: bool,
) -> Policy:
    """The level for each cell, given the cost of each level and the recent queries in each cell.

    `is_like_rows` says that the traffic is expected to resemble held-out rows, so that those speak
    for a cell before the means and differences in it do.
    """
    by_family = {f: Totals.of(calibration.take(families == f)) for f in np.unique(families)}
    pooled, checked = Totals.of(calibration), Totals.of(live)
    real = Totals.of(calibration.take(families <= Family.REMEMBERED))
    prefers_real = is_like_rows & (real.counts + checked.counts >= _ENOUGH)
    fading = np.maximum(1 - checked.counts / LIVE_WINDOW, 0)
    own = checked.plus(real, fading * prefers_real).plus(pooled, fading * ~prefers_real)

    # A small sample may hold no hard query by luck, so the cells around can speak against it.
    around = Totals(with_neighbours(own.counts), with_neighbours(own.sums))
    is_thin, is_alone = own.counts < _ENOUGH, around.counts < 2 * LEAST_OWN
    doubtful = np.minimum(own.means, around.means)
    recall = (own.sums + LEAST_OWN * doubtful) / (own.counts + LEAST_OWN)[:, None]
    floor = target - min(_SLACK, 1 - target)
    allowed = recall >= floor
    allowed[is_thin] &= around.means[is_thin] >= target
    for witness in (checked, Totals.of(live.take(ages(live.cells) < _LATEST))):
        doubt = _REFUTED * standard_error(floor, np.maximum(witness.counts, 1))
        allowed &= witness.means >= (floor - doubt)[:, None]
    surely = _above(target, standard_error(target, np.maximum(checked.counts, _ENOUGH)))
    allowed[is_crowded] &= (checked.means >= surely[:, None])[is_crowded]
    allowed[is_alone] = False
    recall[:, -1], allowed[:, -1] = 1, True
    # A guess from the cells around is allowed only for a tiny share of the traffic.
    guesses = min(LEAST_OWN, _GUESSED_SHARE * traffic.sum())
    patience = np.where(is_alone, 0, np.where(own.counts < LEAST_OWN, guesses, np.inf))

    shares, support = traffic / traffic.sum(), np.maximum(own.counts, 1)
    terms, goals = [shares[:, None] * recall], [_goal(shares, support, target)]
    for family, totals in by_family.items():
        if family != Family.REMEMBERED:  # Those were not drawn evenly from the traffic.
            size = totals.counts.sum()
            terms.append(totals.sums / size)
            goals.append(_above(target, _MARGIN * standard_error(target, size)))
    # Queries that have not come yet may come, so no cell's effort is free.
    weights = shares + 0.05 * pooled.counts / pooled.counts.sum()
    levels = np.where(allowed, seconds, np.inf).argmin(axis=1)
    used = weights > 0
    costs = weights[used, None] * seconds
    levels[used] = _raised(levels[used], allowed[used], costs, np.stack(terms)[:, used], goals)
    return Policy(levels, recall[np.arange(CELLS), levels], support, patience)


def ages(cells: Ints) -> Ints:
    """For each entry, how many later ones are in the same cell."""
    order = cells.argsort(kind="stable")
    result = np.empty(len(cells), np.int64)
    result[order] = cells[order].searchsorted(cells[order], "right") - 1 - np.arange(len(cells))
    return result


def standard_error(recall: float, queries: Any) -> Any:
    """Of the mean recall of so many queries."""
    return np.sqrt(_VARIANCE * (1 - recall) / queries)


def _goal(shares: Doubles, support: Doubles, target: float) -> float:
    """The recall to ask of a mix of cells, each known from `support` queries."""
    effective_size = 1 / (np.square(shares) / support).sum()
    return float(_above(target, _MARGIN * standard_error(target, effective_size)))


def _above(target: float, margin: Any) -> Any:
    return np.minimum(target + margin, 1 - (1 - target) / 10)


def _raised(levels: Ints, allowed: Mask, costs: Doubles, terms: Doubles, goals: Any) -> Ints:
    """Raise one cell at a time, where that buys the most recall for its cost, to meet all goals.

    `terms` has shape (goals, cells, levels): what each cell adds to each goal's recall.
    """
    cells = np.arange(len(levels))
    while (is_short := terms[:, cells, levels].sum(axis=1) < goals).any():
        value = terms[is_short].sum(axis=0)
        gain = value - value[cells, levels, None]
        extra = costs - costs[cells, levels, None]
        worth = np.divide(gain, extra, out=np.zeros_like(gain), where=allowed & (extra > 0))
        cell, level = divmod(int(worth.argmax()), worth.shape[1])
        if worth[cell, level] <= 0:
            break
        levels[cell] = level
    return levels
