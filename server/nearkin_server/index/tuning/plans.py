"""From an index's calibration to a first search, and a ladder of second searches above it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin_server.arrays import Doubles, Mask
from nearkin_server.index.calibrated import KEPT_RANKS, CalibratedIndex, Effort, Family, Sample
from nearkin_server.index.kinds import EFFORT_GRID
from nearkin_server.index.tuning.difficulty import CELLS, DifficultyGrid
from nearkin_server.index.tuning.policy import Evidence, Policy, choose_policy, standard_error

# The first searches that are tried miss about this many times what the target allows.
_FIRST_MISSES = (1.6, 1.25, 1, 0.85, 0.7)
# The cost of one step of a ladder over that of the step before, and of its top over its foot.
_FINE_STEP = 1.06
_STEP = 1.35
_HEIGHT = 64
# A second search has few queries to share its work with, and its rows must be merged.
_SECOND_SEARCH = 1.3
_MERGE_SECONDS = 5e-6
# Recall at a large k is judged on this many evenly spaced neighbours.
_JUDGED_NEIGHBOURS = 48


class Demand(NamedTuple):
    """What a search asks of an index."""

    #: The number of rows that the index must find, before any mask.
    fetch_k: int
    #: The rank among those at which the last row that is wanted usually lies.
    rank: int
    recall: float
    #: The share of the rows found that the caller keeps. Every miss counts against those.
    kept: float = 1


class EffortPlan(NamedTuple):
    """The searches that a demand can be met with, and what calibration says of them."""

    demand: Demand
    #: The first search, then the second searches. Exact search is the level after them.
    efforts: list[Effort]
    #: What each level adds to the first search.
    seconds: Doubles
    grid: DifficultyGrid
    calibration: Evidence
    families: NDArray[np.uint8]

    def shares(self, *families: Family) -> Doubles:
        """The share of these families' queries that falls in each cell."""
        cells = self.calibration.cells[np.isin(self.families, families)]
        return np.bincount(cells, minlength=CELLS) / max(len(cells), 1)

    def policy(
        self, live: Evidence, traffic: Doubles, is_crowded: Mask, is_like_rows: bool
    ) -> Policy:
        known = self.calibration, self.families, live
        target = self.demand.recall
        return choose_policy(*known, traffic, is_crowded, self.seconds, target, is_like_rows)

    def mean_seconds(self, family: Family = Family.HELD_OUT) -> float:
        """What a query of a family will cost, once its rarest cells have evidence too."""
        shares = self.shares(family)
        policy = self.policy(self.calibration.take(slice(0)), shares, np.zeros(CELLS, bool), True)
        known = shares * (policy.patience > 0)
        return self.efforts[0].seconds + float(known @ self.seconds[policy.levels])


def make_plan(
    indexes: Sequence[CalibratedIndex], exact_seconds: float, demand: Demand
) -> tuple[EffortPlan, float] | None:
    """The plan that is cheapest for held-out rows, and that cost; None if no index can serve."""
    k, target = demand.fetch_k, demand.recall
    samples = [sample for index in indexes if (sample := index.sample_for(k))]
    if not samples:
        return None
    held_out = samples[0].families == Family.HELD_OUT
    if target + standard_error(target, held_out.sum() * max(math.log10(k), 1)) >= 1:
        return None  # The sample is too small to show so high a recall.
    ladders = [efficient_efforts(index, number, k) for number, index in enumerate(indexes)]
    firsts = min(
        map(_first_searches, ladders, samples, [demand] * len(samples)),
        key=lambda efforts: efforts[-1].seconds if efforts else math.inf,
    )
    plans = [_plan_from(first, indexes, ladders, exact_seconds, demand) for first in firsts]
    return min(((plan, plan.mean_seconds()) for plan in plans), key=lambda p: p[1], default=None)


def efficient_efforts(index: CalibratedIndex, number: int, k: int) -> list[Effort]:
    """For each budget, the depth and width that miss the least, in order of cost."""
    sample, size = index.sample_for(k), len(EFFORT_GRID)
    assert sample
    ranks = _judged_ranks(k)
    needs = sample.widths[:, ranks].astype(np.int64) * (size + 1) + sample.depths[:, ranks]
    # Halving a family's misses counts the same at any recall. So cheap searches suit held-out
    # rows, whose misses fall first, and dear ones suit the harder families.
    loss = np.zeros((size, size))
    for family in np.unique(sample.families):
        own = needs[sample.families == family]
        counts = np.bincount(own.ravel(), minlength=(size + 1) ** 2).reshape(size + 1, -1)
        missed = 1 - counts[:size, :size].cumsum(0).cumsum(1) / own.size
        loss += len(own) * np.log(missed + 0.002)
    depths = np.clip(EFFORT_GRID, k, index.index.size)
    seconds = index.seconds(k, depths, EFFORT_GRID[:, None]).ravel()
    # Of equal costs the widest comes first, since a graph searches at least as wide as deep.
    order = seconds.size - 1 - seconds[::-1].argsort(kind="stable")
    losses = loss.ravel()[order]
    is_record = losses < np.minimum.accumulate(np.append(np.inf, losses[:-1]))
    widths, costs = EFFORT_GRID.tolist(), seconds.tolist()
    efforts = [
        Effort(number, int(depths[place % size]), widths[place // size], costs[place])
        for place in order[is_record].tolist()
    ]
    return _spaced(efforts, _FINE_STEP)


def misses(sample: Sample, efforts: Sequence[Effort], k: int) -> Doubles:
    """The share of the k nearest rows of held-out queries that each effort misses."""
    held_out, ranks = sample.families == Family.HELD_OUT, _judged_ranks(k)
    return np.array([1 - _found(sample, effort, ranks)[held_out].mean() for effort in efforts])


def _first_searches(ladder: list[Effort], sample: Sample, demand: Demand) -> list[Effort]:
    relative = misses(sample, ladder, demand.fetch_k) / ((1 - demand.recall) * demand.kept)
    enough = (np.flatnonzero(relative <= most)[:1] for most in _FIRST_MISSES)
    return [ladder[place] for place in np.unique(np.concatenate(list(enough)))]


def _plan_from(
    first: Effort,
    indexes: Sequence[CalibratedIndex],
    ladders: list[list[Effort]],
    exact_seconds: float,
    demand: Demand,
) -> EffortPlan:
    k, top = demand.fetch_k, min(_HEIGHT * first.seconds, exact_seconds)
    efforts = [first]
    for index, ladder in zip(indexes, ladders, strict=True):
        # Another index misses other rows, so even a cheap search of it adds to the first.
        is_same = ladder[0].index_number == first.index_number
        foot = first.seconds * (_STEP if is_same else 1 / _STEP)
        steps = _spaced(_extended(ladder, index, k, top), _STEP)
        efforts += [effort for effort in steps if foot <= effort.seconds <= top]

    samples = [sample for index in indexes if (sample := index.sample_for(k))]
    ranks = _judged_ranks(k)
    found = np.stack([_found(samples[e.index_number], e, ranks) for e in efforts], axis=2)
    missed = 1 - (found | found[:, :, :1]).mean(axis=1)
    recall = np.c_[np.maximum(1 - missed / demand.kept, 0), np.ones(len(missed))]

    sample = samples[first.index_number]
    distances, held_out = (
        _last_distances(sample, first, demand.rank),
        sample.families == Family.HELD_OUT,
    )
    grid = DifficultyGrid(distances[held_out], sample.offsets[held_out])
    calibration = Evidence(grid.cells(distances, sample.offsets), recall.astype(np.float16))
    seconds = np.array([0, *(_SECOND_SEARCH * (e.seconds + _MERGE_SECONDS) for e in efforts[1:])])
    # Exact search is a last resort here. `Searcher` still uses it wherever it is cheaper.
    seconds = np.append(seconds, max(exact_seconds / 4, _STEP * seconds.max(), first.seconds))
    return EffortPlan(demand, efforts, seconds, grid, calibration, sample.families)


def _last_distances(sample: Sample, first: Effort, rank: int) -> Doubles:
    """The distance of the row that a first search would return at a rank."""
    # Farther rows move up into the places of those that are missed, whatever depth they needed.
    farther = _found(sample, first._replace(depth=EFFORT_GRID[-1]), slice(rank, 3 * rank + 32))
    found = np.concatenate([_found(sample, first, slice(rank)), farther], axis=1)
    true_ranks = 1 + (found.cumsum(axis=1) < rank).sum(axis=1)
    columns = np.minimum(KEPT_RANKS.searchsorted(true_ranks), sample.distances.shape[1] - 1)
    return np.asarray(sample.distances[np.arange(len(columns)), columns])


def _found(sample: Sample, effort: Effort, ranks: slice) -> Mask:
    """Which true neighbours a search with this effort finds."""
    width, depth = EFFORT_GRID.searchsorted([effort.width, effort.depth], "right").tolist()
    return np.asarray((sample.widths[:, ranks] < width) & (sample.depths[:, ranks] < depth))


def _judged_ranks(k: int) -> slice:
    step = math.ceil(k / _JUDGED_NEIGHBOURS)
    return slice((k - 1) % step, k, step)


def _extended(ladder: list[Effort], index: CalibratedIndex, k: int, top: float) -> list[Effort]:
    """Go on past the effort that calibration needed, for live queries that are harder still."""
    efforts, size = list(ladder), index.index.size
    while (last := efforts[-1]).seconds < top and last.depth < size:
        depth, width = min(math.ceil(last.depth * _STEP), size), math.ceil(last.width * _STEP)
        efforts.append(Effort(last.index_number, depth, width, index.seconds(k, depth, width)))
    return efforts


def _spaced(efforts: list[Effort], step: float) -> list[Effort]:
    """The last of the efforts, and each cheaper one that is a whole step below the one above."""
    kept = efforts[-1:]
    for effort in reversed(efforts):
        if effort.seconds * step <= kept[-1].seconds:
            kept.append(effort)
    return kept[::-1]
