"""An approximate index, with what turns its proposals into neighbours at a known recall."""

import math
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nearkin_server import workers
from nearkin_server.index.calibration import Effort, Rungs, least_effort
from nearkin_server.index.copies import Copies
from nearkin_server.index.frame import Frame
from nearkin_server.index.kinds import Index
from nearkin_server.index.vectors import Allowed, Doubles, Found, Ints, Queries

#: The values of k at which an index is timed.
TIMED_K = (1, 10, 100)
_CANDIDATES_AT_ONCE = 1 << 18
_PLANS_KEPT = 512


class Plan(NamedTuple):
    """One way to find the nearest `reach` rows."""

    #: For one query.
    seconds: float
    tuned: "Tuned"
    reach: int
    effort: Effort


class Tuned:
    def __init__(
        self,
        index: Index,
        frame: Frame,
        rows: Ints,
        originals: Ints | None,
        samples: list[Rungs],
        pace: Doubles | None = None,
    ) -> None:
        self.index = index
        self.frame = frame
        #: The row at each position of the index, then -1 for padding to read.
        self.rows = rows
        self.originals = originals
        self.samples = samples
        #: Measured over modelled time, at each of `TIMED_K`.
        self.pace = np.ones(len(TIMED_K)) if pace is None else pace
        self._efforts: dict[tuple[int, float], Effort | None] = {}

    def save(self, index_path: Path, tuning_path: Path) -> None:
        self.index.save(index_path)
        arrays: dict[str, Any] = {} if self.originals is None else {"originals": self.originals}
        with tuning_path.open("wb") as file:
            np.savez(file, *self.samples, rows=self.rows, pace=self.pace, **arrays)

    @classmethod
    def load(cls, index: Index, frame: Frame, tuning_path: Path) -> "Tuned":
        with np.load(tuning_path, allow_pickle=False) as saved:
            samples = [saved[name] for name in sorted(saved) if name.startswith("arr_")]
            return cls(index, frame, saved["rows"], saved.get("originals"), samples, saved["pace"])

    def plan(self, reach: int, recall: float, stretch: float = 1) -> Plan | None:
        """The cheapest way to meet a target, widened by `stretch`; None if it cannot be met."""
        if (reach, recall) not in self._efforts:
            workers.expect(2e-3)
            if len(self._efforts) > _PLANS_KEPT:
                self._efforts = {}
            # Few neighbours make a noisy sample. What finds more of them finds the nearest too.
            efforts = (
                least_effort(self.samples, k, recall, self._model) for k in {reach, max(reach, 8)}
            )
            self._efforts[reach, recall] = min(
                filter(None, efforts), key=lambda e: self._model(*e[:2]), default=None
            )
        effort = self._efforts.get((reach, recall))
        if effort is None:
            return None
        depth = min(math.ceil(effort.depth * stretch), len(self.rows) - 1)
        effort = effort._replace(depth=depth, width=math.ceil(effort.width * stretch))
        pace = np.interp(math.log(reach), np.log(TIMED_K), self.pace)
        return Plan(float(self._model(depth, effort.width) * pace), self, reach, effort)

    def nearest(
        self, queries: Queries, k: int, allowed: Allowed, plan: Plan, trusted: int
    ) -> Found:
        """A query with fewer than k allowed rows among its first `trusted` ends in padding.

        The index is not told of the mask: beyond the reach that it was tuned for, what it
        returns has no known recall, however well it matches.
        """
        copies = self._copies(allowed)
        mask = copies.mask if copies else allowed.mask
        depth, width = plan.effort[:2]

        def search(chunk: slice) -> Found:
            some = queries if chunk.stop - chunk.start == queries.size else queries.take(chunk)
            rows = self.rows.take(self.index.search(self.frame.queries(some), depth, width))
            if mask is not None:
                passes = mask.take(rows) & (rows >= 0)
                enough = np.count_nonzero(passes[:, :trusted], axis=1) >= k
                rows = np.where(passes & enough[:, None], rows, -1)
            found = self.frame.vectors.nearest_of(some, rows, k)
            return copies.expand(found) if copies else found

        most = _CANDIDATES_AT_ONCE // depth + 1
        return Found.stack(
            workers.in_chunks(search, queries.size, queries.size * plan.seconds, most)
        )

    def _model(self, depth: Any, width: Any) -> Any:
        return self.index.seconds(depth, width) + depth * self.frame.vectors.pair_seconds

    @cached_property
    def _by_original(self) -> Ints:
        assert self.originals is not None
        workers.expect(len(self.originals) * 1e-7)
        return np.argsort(self.originals, kind="stable")

    def _copies(self, allowed: Allowed) -> Copies | None:
        if self.originals is None:
            return None
        if Copies not in allowed.derived:
            allowed.derived[Copies] = Copies(self.originals, self._by_original, allowed)
        copies: Copies = allowed.derived[Copies]
        return copies
