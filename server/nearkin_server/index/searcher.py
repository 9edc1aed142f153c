"""Searching one set of vectors: the choice between its indexes and exact search."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nearkin._vectors import extremes
from nearkin_server.index.exact import Exact, Flat, KdTree
from nearkin_server.index.kinds import LADDER
from nearkin_server.index.tuned import Plan, Tuned
from nearkin_server.index.vectors import Allowed, Found, Queries, Vectors

_PLANS_KEPT = 512
_WIDENING = 4


class Target(NamedTuple):
    #: 1 asks for exact search.
    recall: float
    #: How much more effort the live queries need than the rows that the indexes were tuned on.
    stretch: float = 1


EXACT = Target(1)


class Searcher:
    def __init__(self, flat: Flat, tree: KdTree | None = None, tuned: Sequence[Tuned] = ()) -> None:
        self.vectors = flat.vectors
        self.tuned = tuned
        self._flat = flat
        self._tree = tree
        self._plans: dict[tuple[int, Target], Plan | None] = {}

    @classmethod
    def plain(cls, vectors: Vectors) -> "Searcher":
        return cls(Flat(vectors))

    def nearest(
        self, queries: Queries, k: int, allowed: Allowed, target: Target, plans: set[str]
    ) -> Found:
        """The k nearest allowed rows, of which there must be at least k; `plans` learns how.

        Under a mask an index looks for as many rows as should hold k allowed ones. Queries
        that come up short are searched more widely, or exactly where that costs less.
        """
        masked = allowed.mask is not None
        reach = _reach(k, allowed.share) if masked else k
        plan = self.plan(reach, target)
        # A masked search may have to be repeated, so it must promise a clear gain.
        if plan is None or not self._pays(plan, queries.size, k, allowed, 1.5 if masked else 1):
            return self._exactly(queries, k, allowed, plans)
        plans.add(plan.tuned.index.kind + (" filtered" if masked else ""))
        found = plan.tuned.nearest(queries, k, allowed, plan, reach)
        if extremes(found.distances)[1] < math.inf:
            return found
        short = np.isinf(found.distances[:, -1]).nonzero()[0]
        while len(short):
            reach *= _WIDENING
            plan = self.plan(reach, target)
            if plan is None or not self._pays(plan, len(short), k, allowed, 3):
                found.replace(short, self._exactly(queries.take(short), k, allowed, plans))
                break
            plans.add(plan.tuned.index.kind + " widened")
            # Recall is a mean over the reach, and is lowest at its far end, where these rows lie.
            wider = plan.tuned.nearest(queries.take(short), k, allowed, plan, reach // 2)
            found.replace(short, wider)
            short = short[np.isinf(wider.distances[:, -1])]
        return found

    def plan(self, reach: int, target: Target) -> Plan | None:
        """The cheapest index search that meets the target, if there is one."""
        if target.recall >= 1 or not self.tuned:
            return None
        try:
            return self._plans[reach, target]
        except KeyError:
            if len(self._plans) > _PLANS_KEPT:
                self._plans = {}
            options = filter(None, (tuned.plan(reach, *target) for tuned in self.tuned))
            best = self._plans[reach, target] = min(options, key=lambda p: p.seconds, default=None)
            return best

    def _pays(self, plan: Plan, count: int, k: int, allowed: Allowed, gain: float) -> bool:
        if gain * plan.seconds < allowed.count * self._flat.least_pair_seconds:
            return True
        exact = self._exact(count, k, allowed)
        return gain * count * plan.seconds < exact.seconds(count, k, allowed)

    def _exact(self, count: int, k: int, allowed: Allowed) -> Exact:
        tree, flat = self._tree, self._flat
        if tree is None or allowed.mask is None:
            return tree or flat
        return tree if tree.seconds(count, k, allowed) < flat.seconds(count, k, allowed) else flat

    def _exactly(self, queries: Queries, k: int, allowed: Allowed, plans: set[str]) -> Found:
        plans.add("exact")
        return self._exact(queries.size, k, allowed).nearest(queries, k, allowed)


def _reach(k: int, share: float) -> int:
    """How many rows hold k allowed ones, nineteen times in twenty if they are spread evenly."""
    reach = (k + 2 * math.sqrt(k * (1 - share))) / share
    # Rounded up to the ladder, so that a changing mask asks for few distinct plans.
    return int(LADDER[LADDER.searchsorted(reach)]) if reach < LADDER[-1] else math.ceil(reach)
