"""Letting calls that reach grpcio together reach the dispatcher together, to be batched."""

import asyncio
import itertools
from collections.abc import Sequence

from nearkin_server.service.batching import Call
from nearkin_server.service.dispatch import Dispatcher

_MOST_CALLS = 24
# After this many turns of the event loop with no new call, none is taken to be coming.
_QUIET_TURNS = 24


class Gatherer:
    """Holds calls back for a few turns of the event loop, and never for a set time.

    grpcio hands over one unary call in each few turns, however many wait inside it, so without
    this each would be searched alone. `benchmarks/unary.py` measures the gain.
    """

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        #: Unary calls whose headers have come, and whose message is on its way.
        self.arriving = 0
        #: How many unary calls are likely to be waiting together.
        self._crowd = 1
        self._probes = itertools.cycle([False] * 127 + [True])
        self._waiting: list[Call] = []
        self._dispatched: asyncio.Event | None = None

    async def submit(self, calls: Sequence[Call], unary: bool = False) -> None:
        """On return, each call has its `result` or its `later`."""
        self._waiting += calls
        if self._dispatched:
            await self._dispatched.wait()
            return
        self._dispatched = dispatched = asyncio.Event()
        try:
            await asyncio.sleep(0)  # Calls that the loop has ready now can join.
            # Calls can be waiting inside grpcio unseen, so now and then one looks for them.
            more = self.arriving > 0 or (unary and (self._crowd > 1 or next(self._probes)))
            if more and not self._dispatcher.is_busy:  # Otherwise they gather in its queue.
                await self._gather_arrivals()
        finally:
            waiting, self._waiting, self._dispatched = self._waiting, [], None
            dispatched.set()
            self._dispatcher.dispatch(waiting)

    async def _gather_arrivals(self) -> None:
        """Turn the loop for as long as calls keep coming, up to one more than came last time."""
        turns, wanted = 0, max(self._crowd, 2)
        while turns < _QUIET_TURNS and (gathered := len(self._waiting)) < wanted:
            await asyncio.sleep(0)
            turns = 0 if len(self._waiting) > gathered else turns + 1
        if turns < _QUIET_TURNS:
            self._crowd = min(wanted + 1, _MOST_CALLS)
        else:  # Any call that is still arriving is a long upload, or was cancelled.
            self._crowd, self.arriving = len(self._waiting), 0
