"""Choosing the indexes of a segment by measuring the candidates.

They first race on a sample of the rows, and only those near the lead are built at full size. A
graph and an IVF grow at different rates, so each races only against its own sort.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from nearkin.core.schema import Settings
from nearkin.core.vectors import Floats
from nearkin_server.index.allowed import Allowed
from nearkin_server.index.calibrated import CalibratedIndex, Family
from nearkin_server.index.exact import KdTree
from nearkin_server.index.graphs import Pipnn, Symphony
from nearkin_server.index.kinds import Index
from nearkin_server.index.searcher import USUAL_K, Goal
from nearkin_server.index.tuning.calibration import LEAST_ROWS, Calibrator, timed, usual_effort
from nearkin_server.index.tuning.choice import Choice, kinds_for, reaches, suits_tree
from nearkin_server.index.tuning.plans import Demand
from nearkin_server.space.vectors import Vectors

_TREE_DIM = 24
_RACE_ROWS = 8192
# A sample predicts the full size only roughly, so a candidate this much slower stays in.
_CLOSE = 1.4
# A candidate that is dearer to build and to hold must be this much faster.
_CLEAR_WIN = 1.05
# From this many on, remembered queries say more about the traffic than held-out rows do.
_TELLING_QUERIES = 256


class _Candidate(NamedTuple):
    """One kind of index, built in one way."""

    kind: type[Index]
    variant: str = ""

    def __str__(self) -> str:
        return f"{self.kind.kind} {self.variant}".strip()


def autotune(
    vectors: Vectors,
    settings: Settings,
    threads: int,
    memory: float,
    remembered: Floats | None = None,
    processes: int = 1,
) -> Choice:
    """The fastest choice at the recall target, among those whose index fits in `memory`.

    An index that cannot be mapped must fit once for each of the `processes` that will load it.
    """
    return _Autotuner(vectors, settings, threads, memory, remembered, processes).choose()


class _Autotuner:
    """One run of autotuning, and what it has found out about each candidate.

    Candidates are judged on the remembered queries if there are enough, and else on held-out
    rows. A graph keeps the best IVF beside it, which finds what it misses for hard queries.
    """

    def __init__(
        self,
        vectors: Vectors,
        settings: Settings,
        threads: int,
        memory: float,
        remembered: Floats | None,
        processes: int,
    ) -> None:
        self._vectors, self._settings = vectors, settings
        self._threads, self._memory, self._processes = threads, memory, processes
        self._kinds = kinds_for(settings.metric)
        self._calibrator = Calibrator(vectors, 2000, threads, remembered)
        self._is_live = remembered is not None and len(remembered) >= _TELLING_QUERIES
        self._best, self._least_seconds = Choice("flat", ""), math.inf
        self._results: list[str] = []

    def choose(self) -> Choice:
        vectors, settings, calibrator = self._vectors, self._settings, self._calibrator
        flat, tree = Choice("flat", ""), Choice("kdtree", "")
        self._judge_exact(flat, flat.searcher(vectors).private_bytes)
        if suits_tree(settings, _TREE_DIM):
            self._judge_exact(tree, vectors.size * KdTree.row_bytes(vectors.dim))
        if settings.recall < 1 and calibrator.distinct >= LEAST_ROWS:
            lists = [
                (self._judge(str(candidate), Choice("ivf", "", [index])), [index])
                for candidate, index in self._finalists(self._ivf_candidates())
            ]
            best_ivf = min(lists, key=lambda pair: pair[0], default=(0, []))[1]
            for candidate, index in self._finalists(self._graph_candidates()):
                self._judge(str(candidate), Choice(index.index.kind, "", [index, *best_ivf]))
        sample = "live queries" if self._is_live else "held-out rows"
        results = ", ".join(self._results)
        reason = f"the fastest at recall {settings.recall:g}, per query on {sample}: {results}"
        indexes = [calibrator.complete(index) for index in self._best.indexes]
        return Choice(self._best.kind, reason, indexes)

    def _judge_exact(self, choice: Choice, private_bytes: int) -> None:
        if private_bytes * self._processes <= self._memory:
            self._judge(choice.kind, choice)
        else:
            self._results.append(f"{choice.kind} is over the memory budget")

    def _judge(self, name: str, choice: Choice) -> float:
        """Keep a choice if it is the best so far, and return what it costs a query."""
        vectors, searcher = self._vectors, choice.searcher(self._vectors)
        if choice.indexes:
            planned = searcher.plan(Demand(USUAL_K, USUAL_K, self._settings.recall))
            family = Family.REMEMBERED if self._is_live else Family.HELD_OUT
            seconds = planned[0].mean_seconds(family) if planned else math.inf
        else:
            some, everything = self._calibrator.queries.take(slice(128)), Allowed(vectors.size)
            k = min(USUAL_K, vectors.size)
            seconds = timed(lambda: searcher.nearest(some, k, everything, Goal(1), set()))
            seconds /= some.size
        self._results.append(f"{name} {seconds * 1e6:,.0f} µs")
        if seconds * _CLEAR_WIN < self._least_seconds:
            self._best, self._least_seconds = choice, seconds
        return seconds

    def _ivf_candidates(self) -> list[_Candidate]:
        kind = self._kinds.get("ivf")
        return [_Candidate(kind, variant) for variant in kind.variants] if kind else []

    def _graph_candidates(self) -> list[_Candidate]:
        """Each Faiss graph is tried only where it can win, since a graph is slow to build."""
        if self._vectors.dim < Symphony.least_dim or Pipnn.kind not in self._kinds:
            return [_Candidate(self._kinds["hnsw"])]
        # SymphonyQG is larger than float32 rows, and would undo what narrow ones save.
        if not Symphony.is_available() or self._vectors.is_narrow:
            return [_Candidate(Pipnn)]
        # PiPNN takes less memory, and is the faster only on inner products.
        if self._vectors.metric.kernel == "ip" or not self._fits(Symphony):
            return [_Candidate(Pipnn), _Candidate(Symphony)]
        return [_Candidate(Symphony)]

    def _fits(self, kind: type[Index]) -> bool:
        vectors = self._vectors
        size = self._calibrator.distinct * kind.row_bytes(vectors.dim, vectors.type.codec_bytes)
        return size * (1 if kind.is_mapped else self._processes) <= self._memory

    def _finalists(self, rivals: list[_Candidate]) -> Iterator[tuple[_Candidate, CalibratedIndex]]:
        """Build the leaders of a race. If one fails at full size, the next takes its place."""
        entered = []
        for candidate in rivals:
            if not self._fits(candidate.kind):
                self._results.append(f"{candidate} is over the memory budget")
            else:
                entered.append(candidate)
        times, to_beat = self._race(entered), math.inf
        for candidate in sorted(entered, key=times.__getitem__):
            if times[candidate] > _CLOSE * to_beat:
                self._results.append(f"{candidate} lost on a sample")
            elif index := self._build(candidate):
                to_beat = min(to_beat, times[candidate])
                yield candidate, index

    def _race(self, rivals: list[_Candidate]) -> dict[_Candidate, float]:
        """What each candidate costs a query on a sample of the rows."""
        vectors, recall = self._vectors, self._settings.recall
        times = dict.fromkeys(rivals, math.inf)
        if len(rivals) < 2:
            return times
        rows = np.sort(np.random.default_rng(0).permutation(vectors.size)[:_RACE_ROWS])
        sample = vectors.take(rows)
        calibrator = Calibrator(sample, 500, self._threads, only_k=USUAL_K)
        for candidate in rivals if calibrator.distinct >= LEAST_ROWS // 2 else ():
            try:
                index = calibrator.calibrate(*candidate, recall)
            except (ValueError, RuntimeError):
                continue
            effort, reached = usual_effort(index, USUAL_K, recall)
            times[candidate] = effort.seconds if reached >= recall else math.inf
        return times

    def _build(self, candidate: _Candidate) -> CalibratedIndex | None:
        try:
            index = self._calibrator.calibrate(*candidate, self._settings.recall)
        except (ValueError, RuntimeError) as error:
            self._results.append(f"{candidate} could not be built ({error})")
            return None
        if not reaches(index, self._settings.recall):
            self._results.append(f"{candidate} missed the target")
            return None
        return index
