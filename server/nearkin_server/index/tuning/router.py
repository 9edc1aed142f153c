"""The evidence and the effort of one kind of query on one segment."""

import math
import time
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin_server import workers
from nearkin_server.arrays import Doubles, Ints, Mask
from nearkin_server.index.allowed import Allowed
from nearkin_server.index.calibrated import Family
from nearkin_server.index.top_k import Found
from nearkin_server.index.tuning.difficulty import CELLS
from nearkin_server.index.tuning.plans import Demand, EffortPlan
from nearkin_server.index.tuning.policy import LEAST_OWN, LIVE_WINDOW, Evidence, ages
from nearkin_server.space.vectors import Queries

#: What made a search's queries. "source" is `similar` with another collection's vectors, "best" is
#: that strategy of `recommend`, and "evaluate" is any job that searches with the stored rows.
QuerySource = Literal[
    "search", "within", "classify", "regress", "similar", "source", "recommend", "best", "evaluate"
]

#: Their queries are in the index, which flatters it, so no later index is calibrated on them.
STORED_ROWS: set[QuerySource] = {"similar", "best", "evaluate"}
_UNLIKE_ROWS: set[QuerySource] = {"source", "recommend"}
# A new router expects traffic as if it had seen this many held-out rows.
_FIRST_TRAFFIC = 16
# Once it has counted this many queries, it halves the counts, so that old traffic fades.
_RECENT_TRAFFIC = 4096
_REVIEW_EVERY = 64
# A cell is crowded when it has this many times its usual share of the traffic, and a few queries
# more than chance would bring. It is then checked on this many before the rest are answered.
_CROWDING = 2.5
_CROWDED_SAMPLE = 32
_CHECK_SAMPLE = 64
# Each group that waits for a check keeps its mask in memory.
_WAITING_GROUPS = 16
_LEAST_LIVE_SAMPLE = 32


class Kind(NamedTuple):
    """Queries that share their evidence. Their cells tell them apart further."""

    call: QuerySource
    demand: Demand
    is_filtered: bool

    def __str__(self) -> str:
        rows = f"{self.demand.fetch_k} rows before a filter" if self.is_filtered else None
        return f"{self.call}, {rows or f'k={self.demand.fetch_k}'}"


class Measured(NamedTuple):
    """The recall of one kind of query, and the number of queries that it was measured on."""

    recall: float
    sample: int
    is_live: bool
    kind: str


class Searched(NamedTuple):
    """Queries after their first search."""

    queries: Queries
    found: Found
    cells: Ints

    def take(self, rows: Ints) -> "Searched":
        return Searched(self.queries.take(rows), self.found.take(rows), self.cells[rows])

    @classmethod
    def join(cls, parts: list["Searched"]) -> "Searched":
        queries, found, cells = zip(*parts, strict=True)
        return cls(Queries.join(queries), Found.stack(found), np.concatenate(cells))


class _Live(NamedTuple):
    """The latest live queries of each cell that were checked."""

    evidence: Evidence
    #: The recall of each of those queries at the level that its cell had when it came.
    served: NDArray[np.float16]


class Router:
    """Gives each query of one kind a level of effort, and learns from checks of their recall.

    Any thread may use it. It takes no lock: the evidence and the policy are replaced whole, and a
    race can only lose a few counts or one check.
    """

    def __init__(self, kind: Kind, plan: EffortPlan) -> None:
        self.kind = kind
        self.plan = plan
        #: The `time.monotonic` of the latest review, which tells which routers are in use.
        self.last_used = time.monotonic()
        self.last_checked = -math.inf
        #: Answered queries that wait for a check, by their mask and their k.
        self.waiting: dict[tuple[Allowed, int], list[Searched]] = {}
        self._traffic = _FIRST_TRAFFIC * plan.shares(Family.HELD_OUT)
        # The queries of `recommend` are made just as those of the calibration were.
        expected = (
            set(Family) - {Family.REMEMBERED} if kind.call == "recommend" else {Family.HELD_OUT}
        )
        self._usual_shares = np.max([plan.shares(family) for family in expected], axis=0)
        self._unreviewed = 0
        #: The traffic that `report` has told of, and how many queries have been checked since.
        self._reported_traffic, self._unreported = self._traffic.copy(), 0
        self._live = _Live(plan.calibration.take(slice(0)), np.empty(0, np.float16))
        self._live_counts = np.zeros(CELLS, np.int64)
        #: How many more queries of each cell are wanted for the next check.
        self._quota = self._full_quota()
        self._choose_policy()

    @property
    def checked(self) -> int:
        """The number of live queries that the evidence holds."""
        return len(self._live.served)

    @property
    def is_used(self) -> bool:
        """Whether any query of this kind has come."""
        return bool(self._traffic.sum() > _FIRST_TRAFFIC + 0.5)

    def count_lone(self, cell: int) -> int | None:
        """Count a lone query and give its level, or None if it may have to be checked."""
        if self._quota[cell] or self._traffic[cell] + 1 > self._patience[cell]:
            return None
        self._traffic[cell] += 1
        self._unreviewed += 1
        if self._unreviewed >= _REVIEW_EVERY:
            self.review()
        return int(self.policy.levels[cell])

    def count(self, cells: Ints) -> Ints:
        """Count queries, and return the positions of those to check before any is answered."""
        counts = np.bincount(cells, minlength=CELLS)
        self._traffic += counts
        self._unreviewed += len(cells)
        self._patience = self._current_patience()
        lacking = (counts > 0) & (self._traffic > self._patience)
        if not lacking.any():
            return cells[:0]
        wanted = np.maximum(_CROWDED_SAMPLE - self._live_counts, 1)
        return _some_of_each(cells, np.where(lacking, wanted, 0))

    def review(self) -> None:
        """Choose the policy again if the traffic has moved to cells that it serves too poorly."""
        if self._unreviewed < _REVIEW_EVERY:
            return
        is_newly_crowded = (self._traffic > self._crowding_limits()) & ~self._is_crowded
        if is_newly_crowded.any() or not self.policy.serves(self._traffic, self.plan.demand.recall):
            self._choose_policy()
        self._unreviewed, self.last_used = 0, time.monotonic()
        self._fade_traffic()
        self._patience = self._current_patience()

    def offer(self, searched: Searched, allowed: Allowed) -> None:
        """Keep a few answered queries from each cell, for a later check."""
        cells = searched.cells
        if not self._quota.take(cells).any():
            return
        key = allowed, searched.found.rows.shape[1]
        if key not in self.waiting and len(self.waiting) >= _WAITING_GROUPS:
            self._quota = np.zeros(CELLS, np.int64)
            return
        chosen = _some_of_each(cells, self._quota)
        self._quota = np.maximum(self._quota - np.bincount(cells, minlength=CELLS), 0)
        self.waiting.setdefault(key, []).append(searched.take(chosen))

    def take_waiting(self) -> list[tuple[Allowed, Searched]]:
        """The queries to check now. New ones are gathered from here on."""
        waiting, self.waiting = self.waiting, {}
        self.last_checked = time.monotonic()
        self._quota = self._full_quota()
        groups = list(waiting.items())
        return [(allowed, Searched.join(list(parts))) for (allowed, _), parts in groups if parts]

    def learn(self, cells: Ints, recall: Doubles, answered_exactly: bool) -> None:
        """Add the recall of some queries at each level to the evidence."""
        levels = -1 if answered_exactly else self.policy.levels[cells]
        served = recall[np.arange(len(cells)), levels]
        self._add_live(cells, recall, served)
        self._unreported += len(cells)

    def measured(self) -> Measured:
        """Recall as checks found it, with each cell counted by its share of the traffic."""
        (cells, _), served = self._live
        shares, name = self._traffic / self._traffic.sum(), str(self.kind)
        if len(cells) < _LEAST_LIVE_SAMPLE:
            sample = int((self.plan.families == Family.HELD_OUT).sum())
            return Measured(float(shares @ self.policy.recall), sample, False, name)
        counts = np.bincount(cells, minlength=CELLS)
        means = np.bincount(cells, served, CELLS) / np.maximum(counts, 1)
        recall = shares @ np.where(counts > 0, means, self.policy.recall)
        return Measured(min(float(recall), 1.0), len(cells), True, name)

    def state(self) -> dict[str, NDArray[Any]]:
        """What `restore` needs."""
        (cells, recall), served = self._live
        return {
            "cells": cells,
            "recall": recall,
            "served": served,
            "traffic": self._traffic,
            "efforts": self._efforts(),
        }

    def restore(self, state: dict[str, NDArray[Any]]) -> None:
        """Take over saved evidence, if it is more than this router has, and of the same plan."""
        if len(state["cells"]) > self.checked and np.array_equal(state["efforts"], self._efforts()):
            self._traffic = state["traffic"].copy()
            self._reported_traffic, self._unreported = self._traffic.copy(), 0
            self._set_live(state["cells"], state["recall"], state["served"])

    def report(self) -> dict[str, NDArray[Any]] | None:
        """As `state`, with only what has come since the last report; None if no check has."""
        count, self._unreported = self._unreported, 0
        if not count:
            return None
        state, traffic = self.state(), self._traffic.copy()
        state |= {name: state[name][-count:] for name in ("cells", "recall", "served")}
        state["traffic"] = np.maximum(traffic - self._reported_traffic, 0)
        self._reported_traffic = traffic
        return state

    def absorb(self, report: dict[str, NDArray[Any]]) -> None:
        """Add the report of another process's router, if that has the same plan."""
        if np.array_equal(report["efforts"], self._efforts()):
            self._traffic += report["traffic"]
            self._fade_traffic()
            self.last_used = time.monotonic()
            self._add_live(report["cells"], report["recall"], report["served"])

    def _fade_traffic(self) -> None:
        if (total := self._traffic.sum()) > _RECENT_TRAFFIC:
            self._traffic *= _RECENT_TRAFFIC / 2 / total
            self._reported_traffic *= _RECENT_TRAFFIC / 2 / total

    def _add_live(self, cells: Ints, recall: NDArray[Any], served: NDArray[Any]) -> None:
        evidence, before = self._live
        self._set_live(
            np.concatenate([evidence.cells, cells]),
            np.concatenate([evidence.recall, recall], dtype=np.float16),
            np.concatenate([before, served], dtype=np.float16),
        )

    def _efforts(self) -> Ints:
        return np.array([(e.index_number, e.depth, e.width) for e in self.plan.efforts])

    def _set_live(self, cells: Ints, recall: NDArray[Any], served: NDArray[Any]) -> None:
        recent = ages(cells) < LIVE_WINDOW
        self._live = _Live(Evidence(cells, recall).take(recent), served[recent])
        self._live_counts = np.bincount(cells[recent], minlength=CELLS)
        self._choose_policy()

    def _choose_policy(self) -> None:
        workers.leave_event_loop()
        traffic, is_like_rows = self._traffic.copy(), self.kind.call not in _UNLIKE_ROWS
        self._is_crowded: Mask = traffic > self._crowding_limits()
        self.policy = self.plan.policy(self._live.evidence, traffic, self._is_crowded, is_like_rows)
        self._patience = self._current_patience()

    def _crowding_limits(self) -> Doubles:
        return np.asarray(LEAST_OWN + _CROWDING * self._traffic.sum() * self._usual_shares)

    def _current_patience(self) -> Doubles:
        """For each cell, the recent traffic above which its queries are checked at once."""
        limits = np.where(self._live_counts < _CROWDED_SAMPLE, self._crowding_limits(), np.inf)
        return np.minimum(limits, self.policy.patience)

    def _full_quota(self) -> Ints:
        # Every cell that has queries is checked, however small a share of the traffic it has.
        shares = self._traffic / self._traffic.sum()
        return np.asarray(2 + _CHECK_SAMPLE * shares, np.int64)


def _some_of_each(cells: Ints, most: Ints) -> Ints:
    """The positions of up to `most[cell]` entries of each cell, chosen at random."""
    candidates = np.flatnonzero(most.take(cells) > 0)
    if len(candidates) < 2:
        return candidates
    candidates = np.random.default_rng(len(cells)).permutation(candidates)
    own = cells[candidates]
    return np.sort(candidates[ages(own) < most[own]])
