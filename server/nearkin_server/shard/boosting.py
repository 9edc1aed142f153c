"""Searching a snapshot for the rows with the least scores, which are distances minus a boost.

It follows the threshold algorithm of Fagin, Lotem and Naor. A search for the nearest rows gives a
k-th score, and a distance that every other row is beyond. Another row can then only win with a
boost that makes up the difference. If few rows have one, they are scored directly, and the result
is as good as the search was. Otherwise the search is widened.
"""

import math
import time
from collections.abc import Callable, Sequence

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
        self._scorers = {
            number: _Scorer(
                segments[number], allowed, SegmentBoost(boost, segments[number]), weight
            )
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


class _Scorer:
    """Finds the best allowed rows of one segment. In its results, distances are scores."""

    def __init__(
        self, segment: Segment, allowed: Allowed, boost: SegmentBoost, weight: float
    ) -> None:
        self._segment = segment
        self._allowed = allowed
        self._boost = boost
        self._weight = weight

    def best(self, queries: Queries, k: int, goal: Goal, bounds: Doubles, plans: set[str]) -> Found:
        """Up to k rows for each query. It need not find those that score above its bound."""
        segment, allowed, boost, count = self._segment, self._allowed, self._boost, queries.size
        segment.data.last_search = time.monotonic()
        k = min(k, allowed.count)
        first_width = 2 * k + 28
        if allowed.count <= _SCORED_PER_SEARCHED * first_width or (count == 1 and segment.is_small):
            plans.add("exact")
            return self._score(queries, allowed.rows, k)
        result = Found(np.empty((count, k), np.int64), np.empty((count, k)))

        def attempt(some: Ints, width: int) -> Ints:
            own, own_plans = queries if len(some) == count else queries.take(some), set[str]()
            best, beyond = self._search(own, k, width, goal, own_plans)
            plans.update(own_plans)
            if width > first_width:
                best = _union(best, result.take(some))
            # So many rows cost no more to score than a wider search would.
            affordable = _SCORED_PER_SEARCHED * width
            is_exact = own_plans == {"exact"}
            if is_exact:
                affordable = max(affordable, int(allowed.count * _EXACT_SHARE))
            is_last = WIDENING * width > max(_WIDEST, first_width) or affordable >= allowed.count
            is_open = beyond - np.minimum(best.distances[:, -1], bounds[some]) <= boost.ceiling
            if is_open.any():
                must_rank = is_last or is_exact or WIDENING * width > _WIDEST_UNRANKED
                ranking = boost.ranking() if must_rank else boost.ranking_if_usual(len(some))
                if ranking:
                    contest = _Contest(self, ranking, own, best, beyond, bounds[some])
                    is_open = contest.settle(int(affordable / allowed.share), is_last)
            result.replace(some, best)
            return some[is_open]

        widen(attempt, np.arange(count), first_width)
        return result

    def _search(
        self, queries: Queries, k: int, width: int, goal: Goal, plans: set[str]
    ) -> tuple[Found, Doubles]:
        """The best k of each query's nearest rows, and a distance that no other row is within."""
        rows, distances = self._segment.searcher.nearest(queries, width, self._allowed, goal, plans)
        distances = weighted(distances, self._weight)
        scores = distances - self._boost.values(rows)
        places = smallest_at(rows, scores, k)
        beyond = distances[:, -1]
        if plans != {"exact"}:
            # An index's recall is a mean over its results, and is lowest at their far end. Where
            # the winners come from there, only the near half counts as having been searched.
            is_deep = (places % width).sum(axis=1) > k * width // 2
            beyond = np.where(is_deep, distances[:, width // 2], beyond)
        return Found(rows.take(places), scores.take(places)), beyond

    def improve(
        self, queries: Queries, best: Found, rows: Ints | None, ceilings: Doubles | float
    ) -> Found:
        """Add any of these rows, or of all, that beat `best`. No boost is above its ceiling."""
        allowed, k = self._allowed, best.rows.shape[1]
        if rows is None:
            rows = allowed.rows
        elif allowed.mask is not None:
            is_allowed = allowed.mask.take(rows)
            rows, ceilings = rows[is_allowed], np.asarray(ceilings)[is_allowed]
        if not len(rows):
            return best

        def improve(chunk: slice) -> Found:
            own = Found(best.rows[chunk], best.distances[chunk])
            distances = self._distances(queries.take(chunk), rows)
            may_win = np.flatnonzero((distances - ceilings <= own.distances[:, -1:]).any(axis=0))
            if not len(may_win):
                return own
            return _union(own, self._least(distances[:, may_win], rows.take(may_win), k))

        return self._in_chunks(improve, queries.size, len(rows))

    def _score(self, queries: Queries, rows: Ints, k: int) -> Found:
        def score(chunk: slice) -> Found:
            return self._least(self._distances(queries.take(chunk), rows), rows, k)

        return self._in_chunks(score, queries.size, len(rows))

    def _distances(self, queries: Queries, rows: Ints) -> Doubles:
        table = rows[None] if queries.size == 1 else np.tile(rows, (queries.size, 1))
        return weighted(self._segment.data.points.distances(queries, table), self._weight)

    def _least(self, distances: Doubles, rows: Ints, k: int) -> Found:
        table = rows[None] if len(distances) == 1 else np.broadcast_to(rows, distances.shape)
        return smallest(table, distances - self._boost.values(rows), min(k, len(rows)))

    def _in_chunks(self, work: Callable[[slice], Found], queries: int, rows: int) -> Found:
        seconds = queries * rows * self._segment.data.points.pair_seconds
        return Found.stack(
            workers.in_chunks(work, queries, seconds, max(_PAIRS_AT_ONCE // rows, 1))
        )


class _Contest:
    """Lets the most boosted rows of a segment compete with the best that a search has found."""

    def __init__(
        self,
        scorer: _Scorer,
        ranking: Ranking,
        queries: Queries,
        best: Found,
        beyond: Doubles,
        bounds: Doubles,
    ) -> None:
        """It improves `best` in place."""
        self._scorer, self._ranking = scorer, ranking
        self._queries, self._best, self._beyond, self._bounds = queries, best, beyond, bounds

    def settle(self, affordable: int, is_last: bool) -> Mask:
        """Score the rivals of each query that has few, or of all if this `is_last`. The result
        tells which queries are still open."""
        rivals = self._ranking.rivals(self._needed)
        if len(crowded := np.flatnonzero(rivals > affordable)):
            # The most boosted rows may score so well that few rivals are left.
            self._improve(crowded, -math.inf, affordable)
            left = self._ranking.rivals(self._needed)[crowded]
            rivals[crowded] = np.where(left <= affordable, 0, left)
        is_open = (rivals > affordable) & (not is_last)
        rivals[is_open] = 0
        if rivals.any():
            # Queries with about as many rivals are scored together.
            sizes = np.where(rivals > 0, np.log2(rivals + 64).round(), 0)
            for size in np.unique(sizes[sizes > 0]).tolist():
                some = np.flatnonzero(sizes == size)
                self._improve(some, self._needed[some].min(), rivals[some].max())
        return is_open

    @property
    def _needed(self) -> Doubles:
        """The boost with which a row that the search has not met could still win."""
        return self._beyond - np.minimum(self._best.distances[:, -1], self._bounds)

    def _improve(self, some: Ints, least: float, most: float) -> None:
        queries, best = self._queries.take(some), self._best.take(some)
        if most == math.inf:
            better = self._scorer.improve(queries, best, None, self._ranking.ceiling)
        else:
            better = self._scorer.improve(queries, best, *self._ranking.rows(least, int(most)))
        self._best.replace(some, better)


def _union(best: Found, other: Found) -> Found:
    """As `Found.union`, where `other` may have fewer rows."""
    missing = best.rows.shape[1] - other.rows.shape[1]
    if missing:
        rows = np.concatenate([other.rows, best.rows[:, :missing]], axis=1)
        other = Found(rows, np.concatenate([other.distances, best.distances[:, :missing]], axis=1))
    return best.union(other)
