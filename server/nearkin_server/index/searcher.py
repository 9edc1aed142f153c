"""Searching one set of vectors: the choice between its indexes and exact search."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nearkin_server import workers
from nearkin_server.arrays import Doubles, Ints
from nearkin_server.index.allowed import Allowed
from nearkin_server.index.bits import BitFlat
from nearkin_server.index.calibrated import CalibratedIndex, Effort
from nearkin_server.index.exact import Exact, Flat, KdTree
from nearkin_server.index.kinds import EFFORT_GRID
from nearkin_server.index.longest_first import LEAST_BANDED_ROWS, LongestFirst
from nearkin_server.index.top_k import Found
from nearkin_server.index.tuning.experience import Experience
from nearkin_server.index.tuning.plans import Demand, EffortPlan, make_plan
from nearkin_server.index.tuning.router import (
    STORED_ROWS,
    Kind,
    Measured,
    QuerySource,
    Router,
    Searched,
)
from nearkin_server.space.vector_types import BITS
from nearkin_server.space.vectors import Queries, Vectors
from nearkin_server.widening import WIDENING, widen

#: The k that indexes are judged at.
USUAL_K = 10
# Recall at a smaller k is too noisy to judge by. What finds more rows finds the nearest too.
_LEAST_K = 5
_SHARE_STEP = 2**0.5
_PLANS_KEPT = 64
_SHORTCUTS_KEPT = 256
_LEAST_PIECE_SECONDS = 0.001


class Goal(NamedTuple):
    """How surely a search must find the nearest rows, and what made its queries."""

    #: 1 asks for exact search.
    recall: float
    call: QuerySource = "search"
    #: How many of the k rows the caller expects to drop, as `similar` drops the row itself.
    dropped: int = 0


def flat_of(vectors: Vectors, keep_copy: bool = True) -> Flat:
    """The exact search that suits these rows."""
    if vectors.type is BITS:
        return BitFlat(vectors)
    if vectors.metric.kernel == "ip" and vectors.size >= LEAST_BANDED_ROWS:
        return LongestFirst(vectors, keep_copy)
    return Flat(vectors, keep_copy)


class Searcher:
    """Searches one segment, by the cheapest means that its evidence shows to be enough.

    Every query gets a first search of an index. How that went puts it in a cell, and the cell's
    level says whether the answer stands, or needs a second search, or must be exact.
    Any thread may use it.
    """

    def __init__(
        self, flat: Flat, tree: KdTree | None = None, indexes: Sequence[CalibratedIndex] = ()
    ) -> None:
        self.vectors = vectors = flat.vectors
        self.indexes = indexes
        self.experience = Experience(vectors.dim)
        self._flat = flat
        self._tree = tree
        if indexes:
            exact_seconds = flat.seconds(1, USUAL_K, Allowed(vectors.size))
            plan = functools.partial(_timed_plan, indexes, exact_seconds)
            #: From a demand to its plan and that plan's mean cost, if an index can meet it.
            self.plan = functools.lru_cache(_PLANS_KEPT)(plan)

    @classmethod
    def plain(cls, vectors: Vectors) -> "Searcher":
        return cls(flat_of(vectors))

    @property
    def private_bytes(self) -> int:
        """About how much memory its loaded indexes take that other processes cannot share."""
        return sum(own.private_bytes for own in (self._flat, self._tree, *self.indexes) if own)

    def nearest(
        self, queries: Queries, k: int, allowed: Allowed, goal: Goal, plans: set[str]
    ) -> Found:
        """The k nearest allowed rows, of which there must be at least k.

        The names of the methods that it uses are added to `plans`.

        Under a mask an index looks for as many rows as should hold k allowed ones. Queries
        that come up short are searched more widely, or exactly where that costs less.
        """
        # An index would have to fetch k / share rows, and each costs it several times a scan's row.
        is_few = allowed.count * allowed.share <= 4 * k + _LEAST_K
        if goal.recall >= 1 or not self.indexes or is_few:
            return self._all_exactly(queries, k, allowed, plans)
        if k < _LEAST_K:
            rows, distances = self.nearest(queries, _LEAST_K, allowed, goal, plans)
            return Found(rows[:, :k].copy(), distances[:, :k].copy())
        router = self._first_router(queries.size, k, allowed, goal)
        if router is None:
            return self._all_exactly(queries, k, allowed, plans)
        kind = router.kind
        how = " filtered" if kind.is_filtered else ""
        found = self._search(router, queries, k, allowed, kind.demand.fetch_k, plans, how)
        if not found.has_padding:
            return found
        self._fill_short(found, queries, allowed, kind, plans)
        return found

    def _fill_short(
        self, found: Found, queries: Queries, allowed: Allowed, kind: Kind, plans: set[str]
    ) -> None:
        """Search again for the queries whose results end in padding."""
        k = found.rows.shape[1]

        def attempt(short: Ints, fetch_k: int) -> Ints:
            demand = kind.demand._replace(fetch_k=fetch_k, rank=fetch_k // 3)
            router = self._router(kind._replace(demand=demand), len(short), k, allowed, 3)
            some = queries.take(short)
            if router is None:
                found.replace(short, self._exactly(some, k, allowed, plans))
                return short[:0]
            # Recall is a mean over the rows fetched, and is lowest at their far end.
            wider = self._search(router, some, k, allowed, fetch_k // 2, plans, " widened")
            found.replace(short, wider)
            return short[np.isinf(wider.distances[:, -1])]

        short = np.isinf(found.distances[:, -1]).nonzero()[0]
        widen(attempt, short, kind.demand.fetch_k * WIDENING)

    def check(self, router: Router) -> None:
        """Compare the queries that a router has kept with exact search, and learn from them."""
        groups = router.take_waiting()
        recalls = [self._measure(router, searched, allowed)[1] for allowed, searched in groups]
        if groups:
            cells = np.concatenate([searched.cells for _, searched in groups])
            router.learn(cells, np.concatenate(recalls), answered_exactly=False)

    def measured(self, recall: float) -> Measured | None:
        """The worst kind of query among those with this target; None if search is exact."""
        if recall >= 1 or not self.indexes:
            return None
        usual = _kind(Goal(recall), USUAL_K, None)
        routers = [
            self.experience.router(kind, planned[0])
            for kind in {usual, *self.experience.kinds()}
            if kind.demand.recall == recall and (planned := self.plan(kind.demand))
        ]
        used = [router for router in routers if router.is_used]
        return min((router.measured() for router in used or routers), default=None)

    def _first_router(self, count: int, k: int, allowed: Allowed, goal: Goal) -> Router | None:
        """The router for a search, or None if exact search is cheaper."""
        # A service repeats one shape of lone call all day, so the answer for it is kept.
        shape = goal, k, allowed.count, count, self._flat.cost_version
        shortcuts = self.experience.shortcuts
        if router := shortcuts.get(shape):
            return router
        is_filtered = allowed.share < 1
        kind = _kind(goal, k, _rounded_share(allowed.share) if is_filtered else None)
        # A masked search may have to be repeated, so it must promise a clear gain.
        router = self._router(kind, count, k, allowed, 1.5 if is_filtered else 1)
        if router:
            shortcuts = self.experience.shortcuts
            if len(shortcuts) >= _SHORTCUTS_KEPT:
                shortcuts.clear()
            shortcuts[shape] = router
        return router

    def _router(
        self, kind: Kind, count: int, k: int, allowed: Allowed, gain: float
    ) -> Router | None:
        """The kind's router, if an index can serve it that many times faster than exact search."""
        planned = self.plan(kind.demand)
        if planned is None or not self._pays(gain * planned[1], count, k, allowed):
            return None
        return self.experience.router(kind, planned[0])

    def _search(
        self,
        router: Router,
        queries: Queries,
        k: int,
        allowed: Allowed,
        trusted: int,
        plans: set[str],
        how: str,
    ) -> Found:
        """Search, and search again where the router asks. Short results are left as they are."""
        first = router.plan.efforts[0]
        index, grid = self.indexes[first.index_number], router.plan.grid
        plans.add(index.index.kind + how)
        found = index.nearest(queries, k, allowed, first, trusted)
        comparable = self.vectors.metric.comparable
        if queries.size == 1 and not found.has_padding:
            # Sorting queries by their levels would cost a lone one more than its searches do.
            distance = comparable(found.distances.item(-1), queries.lengths.item())
            level = router.count_lone(grid.cell(distance, index.transform.offset(queries)))
            if level == 0:
                return found
            if level is not None:
                effort = self._second_search(router, level, 1, k, allowed)
                if effort is None:
                    return self._exactly(queries, k, allowed, plans)
                index = self.indexes[effort.index_number]
                plans.add(index.index.kind + how)
                return found.union(index.nearest(queries, k, allowed, effort))
        last = comparable(found.distances[:, -1], queries.lengths)
        searched = Searched(queries, found, grid.cells(last, index.transform.offsets(queries)))
        if not found.has_padding:
            self._flat.observe(queries, found, allowed)
            return self._improve(router, searched, allowed, plans, how)
        if len(whole := np.flatnonzero(last < math.inf)):
            found.replace(whole, self._improve(router, searched.take(whole), allowed, plans, how))
        return found

    def _improve(
        self, router: Router, searched: Searched, allowed: Allowed, plans: set[str], how: str
    ) -> Found:
        queries, found, cells = searched
        k = found.rows.shape[1]
        unfamiliar = router.count(cells)
        if len(unfamiliar):
            plans.add("exact")
            true, recall = self._measure(router, searched.take(unfamiliar), allowed)
            router.learn(cells[unfamiliar], recall, answered_exactly=True)
        else:
            router.offer(searched, allowed)
        router.review()
        levels = router.policy.levels.take(cells)
        if len(unfamiliar):
            found.replace(unfamiliar, true)
            levels[unfamiliar] = 0

        exact, groups = [], list[tuple[Effort, Ints]]()
        counts = np.bincount(levels)
        for level in counts[1:].nonzero()[0][::-1] + 1:
            own = np.flatnonzero(levels == level)
            effort = self._second_search(router, level, len(own), k, allowed)
            if effort is None:
                exact.append(own)
                continue
            plans.add(self.indexes[effort.index_number].index.kind + how)
            groups.append((effort, own))
        if groups:
            self._search_again(groups, queries, found, allowed)
        if exact:
            own = np.concatenate(exact)
            found.replace(own, self._exactly(queries.take(own), k, allowed, plans))
        return found

    def _second_search(
        self, router: Router, level: int, count: int, k: int, allowed: Allowed
    ) -> Effort | None:
        """The effort of a level; None if it stands for exact search, or would cost more."""
        efforts = router.plan.efforts
        pays = level < len(efforts) and self._pays(efforts[level].seconds, count, k, allowed)
        return efforts[level] if pays else None

    def _search_again(
        self, groups: list[tuple[Effort, Ints]], queries: Queries, found: Found, allowed: Allowed
    ) -> None:
        """Search for each group of the queries with its effort, and add the rows to `found`."""
        k, seconds = found.rows.shape[1], sum(effort.seconds * len(own) for effort, own in groups)
        # IVF is much faster on many queries at once, so groups are cut only to fill the cores.
        longest = max(seconds / workers.cores() / 2, _LEAST_PIECE_SECONDS)
        pieces = [
            (effort, piece)
            for effort, own in groups
            for piece in np.array_split(own, math.ceil(effort.seconds * len(own) / longest))
            if len(piece)
        ]
        pieces.sort(key=lambda pair: -pair[0].seconds * len(pair[1]))

        def search(chunk: slice) -> None:
            for effort, own in pieces[chunk]:
                second = self.indexes[effort.index_number].nearest(
                    queries.take(own), k, allowed, effort
                )
                found.replace(own, found.take(own).union(second))

        workers.in_chunks(search, len(pieces), seconds, most=1)

    def _measure(
        self, router: Router, searched: Searched, allowed: Allowed
    ) -> tuple[Found, Doubles]:
        """The true neighbours of some queries, and the recall that each level has on them."""
        queries, first, _ = searched
        efforts, k = router.plan.efforts, first.rows.shape[1]
        workers.leave_event_loop()
        true = self._exactly(queries, k, allowed, set())
        kth = true.distances[:, -1:]
        kth = kth + 1e-7 * np.abs(kth)
        missed = np.zeros((queries.size, len(efforts) + 1))
        missed[:, 0] = (first.distances > kth).mean(axis=1)
        for number, index in enumerate(self.indexes):
            # An index that has found every neighbour of a query will do so with more effort too.
            pending = np.flatnonzero(missed[:, 0])
            for level, effort in enumerate(efforts[1:], 1):
                if effort.index_number == number and len(pending):
                    second = index.nearest(queries.take(pending), k, allowed, effort)
                    both = first.take(pending).union(second)
                    missed[pending, level] = (both.distances > kth[pending]).mean(axis=1)
                    pending = pending[missed[pending, level] > 0]
        self.experience.unsaved += queries.size
        if router.kind.call not in STORED_ROWS:
            self.experience.remember(queries.values)
        return true, np.maximum(1 - missed / router.plan.demand.kept, 0)

    def _pays(self, seconds: float, count: int, k: int, allowed: Allowed) -> bool:
        """Whether spending this long on each of some queries beats exact search."""
        if seconds < self._flat.least_seconds(allowed):
            return True
        return count * seconds < self._exact(count, k, allowed).seconds(count, k, allowed)

    def _exact(self, count: int, k: int, allowed: Allowed) -> Exact:
        tree, flat = self._tree, self._flat
        if tree is None or allowed.share == 1:
            return tree or flat
        return tree if tree.seconds(count, k, allowed) < flat.seconds(count, k, allowed) else flat

    def _all_exactly(self, queries: Queries, k: int, allowed: Allowed, plans: set[str]) -> Found:
        """As `_exactly`, for all the queries of a call, which show what is usual."""
        found = self._exactly(queries, k, allowed, plans)
        self._flat.observe(queries, found, allowed)
        return found

    def _exactly(self, queries: Queries, k: int, allowed: Allowed, plans: set[str]) -> Found:
        plans.add("exact")
        return self._exact(queries.size, k, allowed).nearest(queries, k, allowed)


def _timed_plan(
    indexes: Sequence[CalibratedIndex], exact_seconds: float, demand: Demand
) -> tuple[EffortPlan, float] | None:
    workers.leave_event_loop()
    return make_plan(indexes, exact_seconds, demand)


def _kind(goal: Goal, k: int, share: float | None) -> Kind:
    """`share` is that of the rows which a mask allows."""
    kept = math.floor(20 * max(1 - goal.dropped / k, 0.5)) / 20
    if share is None:
        return Kind(goal.call, Demand(_on_grid(k), _on_grid(k), goal.recall, kept), False)
    # This many rows hold k allowed ones nineteen times in twenty, if those are spread evenly.
    fetch_k = _on_grid((k + 2 * math.sqrt(k * (1 - share))) / share)
    return Kind(goal.call, Demand(fetch_k, _on_grid(k / share - 0.5), goal.recall, kept), True)


def _rounded_share(share: float) -> float:
    """Rounded down, so that filters which differ from call to call share a few kinds.

    Each kind gathers its own evidence by exact searches, which costs far more than the rows that
    are fetched in vain.
    """
    for usual in (0.98, 0.88):  # Deletes leave such shares.
        if share >= usual:
            return usual
    return float(_SHARE_STEP ** math.floor(math.log(share, _SHARE_STEP)))


def _on_grid(count: float) -> int:
    if count > EFFORT_GRID[-1]:
        return math.ceil(count)
    return int(EFFORT_GRID[EFFORT_GRID.searchsorted(count)])
