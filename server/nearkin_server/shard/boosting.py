"""Searching a snapshot for the rows with the least scores, which are distances minus a boost.

It follows the threshold algorithm of Fagin, Lotem and Naor. A search for the nearest rows gives a
k-th score, and a distance that every other row is beyond. Another row can then only win with a
boost that makes up the difference. If few rows have one, they are scored directly, and the result
is as good as the search was. Otherwise the search is widened.

Proving that no row is left takes several times the width that finds nearly all the winners. So a
search that has used an index, and is approximate anyway, also stops once the winners that it can
expect to be missing are fewer than the recall target allows.
"""

import math
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from nearkin.core.columns import Column
from nearkin_server import workers
from nearkin_server.arrays import Doubles, Ints, Mask
from nearkin_server.index.allowed import Allowed
from nearkin_server.index.searcher import Goal
from nearkin_server.index.top_k import Found, smallest, smallest_at
from nearkin_server.segment.filters.boosts import Ranking, SegmentBoost
from nearkin_server.segment.filters.formulas import Formula
from nearkin_server.segment.segment import Segment
from nearkin_server.segment.system_columns import DISTANCE
from nearkin_server.shard.protocol import Neighbors, weighted
from nearkin_server.shard.reading import ColumnReader, Places, SegmentSearch
from nearkin_server.space.vectors import Queries
from nearkin_server.widening import WIDENING, widen

T = TypeVar("T")

# The first search is for twice k and this many more, which does for a boost that is about as large
# as the differences between the nearest distances. At the usual k, each round then stays just
# within one of the samples that an index is calibrated on.
_LEAST_MARGIN = 40
# No query may expect more than this part of the misses that the target allows, from stopping early.
# Most expect far fewer, and the estimate errs on the high side, which leaves the rest to the index.
_MISSES_SHARE = 0.8
# Scoring this many rows directly costs about as much as asking an index for one more.
_SCORED_PER_SEARCHED = 24
# An exact search of a segment costs at least as much as scoring this share of its rows.
_EXACT_SHARE = 1 / 8
# Beyond this width, scoring every row that could win is the cheaper way.
_WIDEST = 2048
# A new boost has its rows ranked, rather than be searched for more widely than this.
_WIDEST_UNRANKED = 1024
_PAIRS_AT_ONCE = 1 << 18


class BoostedSearch(SegmentSearch):
    """A `SegmentSearch` that gives scores in place of distances, and those as a column."""

    def __init__(
        self,
        segments: Sequence[Segment],
        masks: Sequence[Allowed],
        goal: Goal,
        columns: ColumnReader,
        boost: Formula | None,
        weight: float,
    ) -> None:
        """There is no `boost` only if there are no rows."""
        super().__init__(segments, masks, goal, columns)
        total = sum([allowed.count for allowed in masks])
        self._scorers = {
            number: _Scorer(segments[number], allowed, boost, weight, allowed.count / total)
            for number, allowed in self._sources
            if boost
        }

    def nearest(self, queries: Queries, k: int, dropped: int) -> Neighbors:
        count, plans = queries.size, set[str]()
        numbers, parts, distances = list[int](), list[Found](), list[Doubles]()
        #: The score that a row of a further segment must reach.
        bounds = np.full(count, np.inf)
        for number, scorer in self._scorers.items() if count else ():
            found = scorer.best(queries, k, self._goal, bounds, plans)
            if found.rows.shape[1] == k:
                bounds = np.minimum(bounds, found.distances[:, -1])
            numbers.append(number)
            parts.append(found)
            distances.append(self._segments[number].data.points.distances(queries, found.rows))
        if len(parts) == 1:
            places, scores = Places(numbers[0], parts[0].rows.ravel()), parts[0].distances
        elif parts:
            places, best = self._merge(numbers, parts, k)
            scores = np.concatenate([part.distances for part in parts], axis=None).take(best)
            distances = [np.concatenate(distances, axis=None).take(best)]
        else:
            plans.add("exact")
            places, scores = Places(0, np.empty(0, np.int64)), np.empty((count, 0))
            distances = [scores]
        columns = self._columns.read_if_room(places, True)
        columns[DISTANCE] = Column("float", distances[0].ravel())
        return Neighbors(np.full(count, scores.shape[1]), scores.ravel(), columns, plans)


class _Searched(NamedTuple):
    """What a search of some width has shown about each of some queries."""

    queries: Queries
    #: The best rows so far, with their scores. Scoring further rows improves it in place.
    best: Found
    #: A distance that no row which it has not met is within.
    beyond: Doubles
    #: The score above which a row is of no use, whatever this segment has.
    bounds: Doubles
    #: The distances and the boosts of the rows that it met, nearest first.
    distances: Doubles
    boosts: Doubles
    is_exact: bool

    @property
    def needed(self) -> Doubles:
        """The boost with which a row that it has not met could still win."""
        return self.beyond - np.minimum(self.best.distances[:, -1], self.bounds)


class _Scorer:
    """Finds the best allowed rows of one segment. In its results, distances are scores."""

    def __init__(
        self, segment: Segment, allowed: Allowed, boost: Formula, weight: float, share: float
    ) -> None:
        """`share` is the segment's, of all the allowed rows."""
        self._segment = segment
        self._allowed = allowed
        self._boost = SegmentBoost(boost, segment)
        self._weight = weight
        self._share = share

    def best(self, queries: Queries, k: int, goal: Goal, bounds: Doubles, plans: set[str]) -> Found:
        """Up to k rows for each query. It need not find those that score above its bound."""
        segment, allowed, count = self._segment, self._allowed, queries.size
        segment.data.last_search = time.monotonic()
        k = min(k, allowed.count)
        first_width = 2 * k + _LEAST_MARGIN
        if allowed.count <= _SCORED_PER_SEARCHED * first_width or (count == 1 and segment.is_small):
            plans.add("exact")
            return self._score(queries, allowed.rows, k)
        misses = _MISSES_SHARE * self._share * k * (1 - goal.recall)
        result: Found | None = None

        def attempt(some: Ints, width: int) -> Ints:
            nonlocal result
            is_all = len(some) == count
            own = (queries, bounds) if is_all else (queries.take(some), bounds[some])
            searched = self._search(*own, k, width, goal, plans)
            if result and width > first_width:
                searched = searched._replace(best=searched.best.union(result.take(some)))
            is_open = self._settle(searched, misses)
            if is_all:
                result = searched.best
            else:
                result = result or Found(np.empty((count, k), np.int64), np.empty((count, k)))
                result.replace(some, searched.best)
            return some[is_open]

        widen(attempt, np.arange(count), first_width)
        assert result
        return result

    def _search(
        self, queries: Queries, bounds: Doubles, k: int, width: int, goal: Goal, plans: set[str]
    ) -> _Searched:
        used = set[str]()
        rows, distances = self._segment.searcher.nearest(queries, width, self._allowed, goal, used)
        plans.update(used)
        distances, boosts = weighted(distances, self._weight), self._boost.values(rows)
        scores = distances - boosts
        places = smallest_at(rows, scores, k)
        beyond, is_exact = distances[:, -1], used == {"exact"}
        if not is_exact:
            # An index's recall is a mean over its results, and is lowest at their far end. Where
            # the winners come from there, only the near half counts as having been searched.
            is_deep = (places % width).sum(axis=1) > k * width // 2
            beyond = np.where(is_deep, distances[:, width // 2], beyond)
        best = Found(rows.take(places), scores.take(places))
        return _Searched(queries, best, beyond, bounds, distances, boosts, is_exact)

    def _settle(self, searched: _Searched, misses: float) -> Mask:
        """Let the most boosted rows compete, and tell which queries need a wider search."""
        allowed, boost, width = self._allowed, self._boost, searched.distances.shape[1]
        needed = searched.needed
        is_open = needed <= boost.ceiling
        if not is_open.any():
            return is_open
        # So many rows cost no more to score than a wider search would.
        affordable = _SCORED_PER_SEARCHED * width
        if searched.is_exact:
            affordable = max(affordable, int(allowed.count * _EXACT_SHARE))
        is_last = WIDENING * width > _WIDEST or affordable >= allowed.count
        must_rank = is_last or searched.is_exact or WIDENING * width > _WIDEST_UNRANKED
        ranking = boost.ranking() if must_rank else boost.ranking_if_usual(len(needed))
        if ranking is None:
            return is_open
        affordable = int(affordable / allowed.share)
        rivals = ranking.rivals(needed)
        is_open = rivals > affordable
        if is_open.any():
            is_open &= ~self._is_good_enough(searched, ranking, 0, misses)
            rivals[(rivals > affordable) & ~is_open] = 0
        if is_open.any():
            # The most boosted rows may score so well that few rivals are left.
            crowded = np.flatnonzero(is_open)
            self._improve(searched, crowded, *ranking.rows(-math.inf, affordable))
            left = ranking.rivals(searched.needed)
            is_open &= left > affordable
            is_open &= ~self._is_good_enough(searched, ranking, affordable, misses)
            rivals[crowded] = np.where(is_open & is_last, left, 0)[crowded]
        if rivals.any():
            self._score_rivals(searched, ranking, rivals)
        return is_open & (not is_last)

    def _is_good_enough(
        self, searched: _Searched, ranking: Ranking, scored: int, misses: float
    ) -> Mask:
        """Whether no more than `misses` winners are to be expected among the rows not yet met,
        once the `scored` most boosted rows have been.

        The number of rows within a distance is taken to go on growing as it did over the far half
        of the search. Their boosts may be like those of all rows, or like those that the search
        met, and the worse of the two counts.
        """
        distances, width = searched.distances, searched.distances.shape[1]
        if searched.is_exact:
            return np.zeros(len(distances), bool)
        needed, doubling = searched.needed[:, None], _doubling(distances)

        def rows_in_reach(boosts: Doubles) -> Doubles:
            """For a row with each boost: those near enough to win with it, over those met."""
            return np.exp2(np.minimum(np.maximum(boosts - needed, 0) / doubling, 64)) - 1

        levels, shares = ranking.histogram(scored)
        # At worst, a filter keeps all of the most boosted rows.
        like_all = rows_in_reach(levels) @ shares * (width / self._allowed.share)
        like_met = rows_in_reach(np.minimum(searched.boosts, levels.max())).sum(axis=1)
        return np.asarray(np.maximum(like_all, like_met) <= misses)

    def _score_rivals(self, searched: _Searched, ranking: Ranking, rivals: Doubles) -> None:
        """Queries that have about as many are scored together."""
        needed, contested = searched.needed, np.flatnonzero(rivals)
        sizes = np.log2(rivals[contested] + 64).round()
        for size in set(sizes.tolist()):
            some = contested[sizes == size]
            if size == math.inf:
                self._improve(searched, some, None, ranking.ceiling)
            else:
                rows = ranking.rows(needed[some].min(), int(rivals[some].max()))
                self._improve(searched, some, *rows)

    def _improve(
        self, searched: _Searched, some: Ints, rows: Ints | None, ceilings: Doubles | float
    ) -> None:
        """Let these rows, or all, compete for some queries. No boost is above its ceiling."""
        allowed, best = self._allowed, searched.best
        if rows is None:
            rows = allowed.rows
        elif allowed.mask is not None:
            is_allowed = allowed.mask.take(rows)
            rows, ceilings = rows[is_allowed], np.asarray(ceilings)[is_allowed]

        def improve(chunk: slice) -> None:
            own = some[chunk]
            distances = self._distances(searched.queries.take(own), rows)
            may_win = np.flatnonzero((distances - ceilings <= best.distances[own, -1:]).any(axis=0))
            if len(may_win):
                rivals = self._least(distances[:, may_win], rows[may_win], best.rows.shape[1])
                best.replace(own, _union(best.take(own), rivals))

        if len(rows):
            self._in_chunks(improve, len(some), len(rows))

    def _score(self, queries: Queries, rows: Ints, k: int) -> Found:
        def score(chunk: slice) -> Found:
            return self._least(self._distances(queries.take(chunk), rows), rows, k)

        return Found.stack(self._in_chunks(score, queries.size, len(rows)))

    def _distances(self, queries: Queries, rows: Ints) -> Doubles:
        return weighted(self._segment.data.points.table(queries, rows), self._weight)

    def _least(self, distances: Doubles, rows: Ints, k: int) -> Found:
        table = rows[None] if len(distances) == 1 else np.broadcast_to(rows, distances.shape)
        return smallest(table, distances - self._boost.values(rows), min(k, len(rows)))

    def _in_chunks(self, work: Callable[[slice], T], queries: int, rows: int) -> list[T]:
        seconds = queries * rows * self._segment.data.points.pair_seconds
        return workers.in_chunks(work, queries, seconds, max(_PAIRS_AT_ONCE // rows, 1))


def _doubling(distances: Doubles) -> Doubles:
    """How much farther each query must look to meet twice as many rows, as a column.

    The far half of its rows spans that much. But the half may include the empty space around a
    small cluster, beyond which rows come far faster. Under steady growth the same distance is
    the median of each step times its rank, which no single leap can sway, so the less counts.
    """
    width = distances.shape[1]
    far = distances[:, width // 2 - 1 :]
    steps = (far[:, 1:] - far[:, :-1]) * np.arange(width // 2, width)
    steps.partition(middle := steps.shape[1] // 2)
    return np.maximum(np.minimum(far[:, -1] - far[:, 0], steps[:, middle]), 1e-100)[:, None]


def _union(best: Found, other: Found) -> Found:
    """As `Found.union`, where `other` may have fewer rows."""
    missing = best.rows.shape[1] - other.rows.shape[1]
    if missing:
        rows = np.concatenate([other.rows, best.rows[:, :missing]], axis=1)
        other = Found(rows, np.concatenate([other.distances, best.distances[:, :missing]], axis=1))
    return best.union(other)
