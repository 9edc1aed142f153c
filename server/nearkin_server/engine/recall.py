"""Checking live queries against exact search, and widening searches to match.

Indexes are tuned on stored rows, and real queries can be harder. Searches are widened by a step
of `STRETCHES` when a sample clearly misses its target, and narrowed again, as far as the tuned
effort, when it clearly would not.
"""

import math
import random
import time
from collections import deque
from typing import NamedTuple

import numpy as np

from nearkin._vectors import Floats
from nearkin_server.engine.snapshot import Observer, Snapshot
from nearkin_server.engine.source import Scope
from nearkin_server.index.tuning import STRETCHES, recall_of
from nearkin_server.index.vectors import Doubles, Queries

_SAMPLE = 64
_WINDOW = 1024
#: The share of one core that checks take in the long run, and the seconds they may save up.
_CPU_SHARE = 0.03
_SAVED_SECONDS = 0.2
_LONGEST_CHECK = 1.0
# Checking many at once costs little more than checking one.
_GATHER_SECONDS = 1.0
# At this stretch the index no longer suits the queries.
_FAILED = 4.0


class Seen(NamedTuple):
    queries: Queries
    k: int
    scope: Scope


class RecallWatch(Observer):
    def __init__(self) -> None:
        self._step = 0
        self._offered = 0
        self._first_offer = 0.0
        self._reservoir: list[Seen] = []
        self._next_check = -math.inf
        #: For each checked query: its target, then its recall at each stretch.
        self._window: Doubles = np.empty((0, 1 + len(STRETCHES)))
        self._recent: deque[Floats] = deque(maxlen=512)

    def saw(self, queries: Queries, k: int, scope: Scope) -> None:
        # Reservoir sampling, so that each query is as likely to be checked as any other.
        if not self._offered:
            self._first_offer = time.monotonic()
        count, reservoir = queries.size, self._reservoir
        self._offered += count
        wanted = min(count, int(_SAMPLE * count / self._offered + random.random()))
        for row in random.sample(range(count), wanted) if wanted else ():
            seen = Seen(queries.take(np.array([row])), k, scope)
            if len(reservoir) < _SAMPLE:
                reservoir.append(seen)
            else:
                reservoir[random.randrange(_SAMPLE)] = seen

    @property
    def is_due(self) -> bool:
        now = time.monotonic()
        gathered = len(self._reservoir) >= _SAMPLE or now > self._first_offer + _GATHER_SECONDS
        return bool(self._reservoir) and gathered and now >= self._next_check

    @property
    def measured(self) -> tuple[float, int]:
        """The recall of recent live queries at the present effort, and their number."""
        recalls = self._window[:, 1 + self._step]
        return float(recalls.mean()) if len(recalls) else 1.0, len(recalls)

    @property
    def has_failed(self) -> bool:
        return self.stretch >= _FAILED and len(self._recent) >= 256

    def recent_queries(self) -> Floats:
        return np.concatenate(list(self._recent))

    def forget(self) -> None:
        """The index has changed, so what was measured no longer holds."""
        self._window = self._window[:0]

    def check(self, snapshot: Snapshot) -> None:
        start = time.thread_time()
        sample, self._reservoir, self._offered = self._reservoir, [], 0
        alike: dict[object, list[Seen]] = {}
        for seen in sample:
            alike.setdefault((seen.k, seen.scope), []).append(seen)
            self._recent.append(seen.queries.values)
        results = []
        for group in alike.values():
            if time.thread_time() - start < _LONGEST_CHECK:
                queries = Queries(
                    *map(np.concatenate, zip(*(s.queries for s in group), strict=True))
                )
                results.append(self._measure(snapshot, queries, group[0].k, group[0].scope))
        self._adjust(np.concatenate(results))
        earliest = time.monotonic() - _SAVED_SECONDS / _CPU_SHARE
        spent = time.thread_time() - start
        self._next_check = max(self._next_check, earliest) + spent / _CPU_SHARE

    def _measure(self, snapshot: Snapshot, queries: Queries, k: int, scope: Scope) -> Doubles:
        true = snapshot.nearest(queries, k, scope._replace(recall=1), 1, set())[1]
        result = np.ones((queries.size, 1 + len(STRETCHES)))
        result[:, 0] = target = scope.recall or snapshot.head.schema.settings.recall
        for step, stretch in enumerate(STRETCHES if true.size else ()):
            recalls = recall_of(snapshot.nearest(queries, k, scope, stretch, set())[1], true)
            result[:, 1 + step :] = recalls[:, None]
            if recalls.mean() >= (1 + target) / 2 and step >= self._step:
                break
        return result

    def _adjust(self, latest: Doubles) -> None:
        window = np.concatenate([self._window, latest])[-_WINDOW:]
        if len(latest) >= 16 and _surplus(latest, 3)[self._step] < 0:
            window = latest  # the queries have changed, so the older ones would mislead
        # A small sample must fall short by a wide margin; a full window, by any.
        doubt = 2.5 * (1 - len(window) / _WINDOW)
        step, ample = self._step, np.flatnonzero(_surplus(window, -1) >= 0)
        if len(window) >= 16 and _surplus(window, doubt)[step] < 0:
            step = int(next(iter(ample[ample > step]), len(STRETCHES) - 1))
        elif len(window) >= _WINDOW // 4 and len(ample):
            step = min(step, int(ample[0]))
        self._window, self._step, self.stretch = window, step, STRETCHES[step]


def _surplus(results: Doubles, errors: float) -> Doubles:
    """At each stretch: the mean recall less its target, plus some standard errors."""
    surplus = results[:, 1:] - results[:, :1]
    result: Doubles = surplus.mean(axis=0) + errors * surplus.std(axis=0) / math.sqrt(len(results))
    return result
