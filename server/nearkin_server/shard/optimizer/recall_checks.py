"""Checking a sample of live queries against exact search, within a small share of one core."""

import math
import time
from collections.abc import Sequence

from nearkin_server.segment.segment import Segment

# The share of one core that checks take in the long run, and the seconds that they may save up.
_CPU_SHARE = 0.03
_SAVED_SECONDS = 0.2
_LONGEST_CHECK = 1.0
# Checking many queries at once costs little more than checking one.
_GATHER_SECONDS = 0.5


class RecallChecker:
    """Decides when the queries that a shard's routers have kept are checked, and checks them.

    One background thread uses it.
    """

    def __init__(self) -> None:
        self._paid_until = -math.inf
        self._last_check = -math.inf

    def is_due(self, segments: Sequence[Segment]) -> bool:
        if time.monotonic() < max(self._paid_until, self._last_check + _GATHER_SECONDS):
            return False
        return any(segment.searcher.experience.waiting() for segment in segments)

    def check(self, segments: Sequence[Segment]) -> None:
        """The kinds that have waited longest come first, so that a rare one gets its turn."""
        start = time.thread_time()
        waiting = [
            (router, segment.searcher)
            for segment in segments
            for router in segment.searcher.experience.waiting()
        ]
        for router, searcher in sorted(waiting, key=lambda pair: pair[0].last_checked):
            if time.thread_time() - start < _LONGEST_CHECK:
                searcher.check(router)
        self._last_check = now = time.monotonic()
        earliest = now - _SAVED_SECONDS / _CPU_SHARE
        spent = time.thread_time() - start
        self._paid_until = max(self._paid_until, earliest) + spent / _CPU_SHARE
