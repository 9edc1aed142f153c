"""What the asyncio links share: the futures that calls wait on, and a timer for their deadlines."""

import asyncio
import math
import time
from collections.abc import Callable, Iterable

from nearkin.core.rpc import timed_out
from nearkin.errors import NearkinError

#: A serialised response, or an error.
Outcome = asyncio.Future[bytes]

#: More calls at once than this would only fill the server's queue, and be refused.
UNARY_CALLS = 32


def settle(outcome: Outcome, result: bytes | NearkinError) -> None:
    if outcome.done():
        return
    if isinstance(result, NearkinError):
        outcome.set_exception(result)
    else:
        outcome.set_result(result)


def expire(waiting: Iterable[tuple[Outcome, float]], now: float) -> float:
    """Fail the calls whose deadlines have passed, and return the earliest of the others."""
    earliest = math.inf
    for outcome, deadline in waiting:
        if deadline <= now:
            settle(outcome, timed_out())
        else:
            earliest = min(earliest, deadline)
    return earliest


class Alarm:
    """One timer for the earliest of many deadlines, which costs less than one for each call."""

    def __init__(self, on_ring: Callable[[float], float]) -> None:
        """`on_ring` is given the time, and returns the next deadline."""
        self._on_ring = on_ring
        self._timer: asyncio.TimerHandle | None = None
        self._rings_at = math.inf

    def ring_by(self, deadline: float) -> None:
        if deadline < self._rings_at:
            self.cancel()
            self._rings_at, delay = deadline, deadline - time.monotonic()
            self._timer = asyncio.get_running_loop().call_later(delay, self._ring)

    def cancel(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer, self._rings_at = None, math.inf

    def _ring(self) -> None:
        self.cancel()
        self.ring_by(self._on_ring(time.monotonic()))
