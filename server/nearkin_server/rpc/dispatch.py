"""Deciding where each call runs, and merging the calls that are waiting together.

A call is first tried on the event loop, since a thread hop costs more than a small search. If
it announces more work than `_QUICK_SECONDS`, it is abandoned and goes to a pool.
"""

import asyncio
import itertools
import math
import os
import sys
import time
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import faiss

from nearkin import _limits as limits
from nearkin.errors import DeadlineExceeded, InvalidArgument, NearkinError, ResourceExhausted
from nearkin_server import workers
from nearkin_server.engine.engine import Engine
from nearkin_server.rpc.methods import Method, explained, parse
from nearkin_server.rpc.monitoring import Monitor

_QUICK_SECONDS = 0.003
# Quick calls that are still left after this long go to a pool too.
_TURN_SECONDS = 0.02
_SMALL_BYTES = 64 << 10
_MERGED_QUERIES = 256
_GATHERED_CALLS = 24
_QUIET_TURNS = 24


class Call:
    __slots__ = (
        "arrived",
        "data",
        "deadline",
        "later",
        "method",
        "payload",
        "request",
        "result",
        "rows",
    )

    def __init__(self, method: Method, payload: bytes, timeout: float | None) -> None:
        self.method = method
        self.payload = payload
        self.arrived = time.monotonic()
        self.deadline = math.inf if timeout is None else self.arrived + timeout
        self.request: Any = None
        #: The queries of a call that can be merged, taken out of its request.
        self.data = b""
        self.rows = 0
        #: The serialised response, or the error.
        self.result: bytes | NearkinError = b""
        #: Set if the call went to a pool; done when the result is there.
        self.later: asyncio.Future[None] | None = None

    def parse(self) -> None:
        self.request = parse(self.method.request, self.payload)

    def merge_key(self) -> Hashable:
        """Equal for calls that differ only in their queries."""
        request = self.request
        if not self.method.merges:
            return self
        queries = request.queries
        data, rows = queries.packed, queries.rows
        is_whole = data and len(data) == rows * queries.dim * (8 if queries.dtype == 2 else 4)
        if not is_whole or (self.method.name == "Search" and request.exclude.counts):
            return self
        self.data, self.rows = data, rows
        queries.packed, queries.rows = b"", 0
        return self.method.name, request.SerializeToString()


def _give_way() -> None:
    """Busy readers must leave the event loop the time to answer quick calls and refuse others."""
    if sys.platform == "linux":  # elsewhere this would lower the whole process
        os.nice(10)


class Dispatcher:
    def __init__(self, engine: Engine, monitor: Monitor) -> None:
        self.engine = engine
        self._monitor = monitor
        faiss.omp_set_num_threads(1)  # for the loop's thread, once and not for each call
        #: Unary calls whose headers have come, and whose message is on its way.
        self.arriving = 0
        #: How many unary calls are likely to be waiting together.
        self._crowd = 1
        self._probes = itertools.cycle([False] * 127 + [True])
        self._waiting: list[Call] = []
        self._gathering: asyncio.Event | None = None
        # More threads than cores, so that a long call does not hold up shorter ones. A node's
        # readers wait for other nodes, so those must never wait for its readers.
        readers = max(8, 2 * workers.cores())
        sizes = {"read": readers, "write": 8, "wait": 32, "shard": readers, "tend": 32}
        self._pools = {
            name: ThreadPoolExecutor(size, f"nearkin-{name}", _give_way if name == "read" else None)
            for name, size in sizes.items()
        }
        #: The calls that wait or run in each pool, and the bytes of them all.
        self._load = Counter[str]()
        self._bytes = 0
        monitor.queued.set_function(lambda: sum(self._load[name] for name in sizes))
        #: By merge key: how many groups are in a pool, and the calls that wait for one to end.
        self._running: dict[Hashable, int] = {}
        self._queued: dict[Hashable, list[Call]] = {}

    async def submit(self, calls: Sequence[Call], unary: bool = False) -> None:
        """On return, each call has its `result` or its `later`."""
        self._waiting += calls
        if self._gathering:
            await self._gathering.wait()
            return
        self._gathering = gathering = asyncio.Event()
        try:
            await asyncio.sleep(0)  # calls that the loop has ready now can join
            # Calls can be waiting inside grpcio unseen, so now and then one looks for them.
            more = self.arriving > 0 or (unary and (self._crowd > 1 or next(self._probes)))
            if more and self._load["read"] < workers.cores():  # else they gather in the queue
                await self._gather_arrivals()
        finally:
            waiting, self._waiting, self._gathering = self._waiting, [], None
            gathering.set()
            self.dispatch(waiting)

    async def _gather_arrivals(self) -> None:
        """grpcio hands over one unary call in each few turns of the loop, however many wait.

        So once calls overlap, the loop is turned for as long as they keep coming.
        """
        turns, wanted = 0, max(self._crowd, 2)
        while turns < _QUIET_TURNS and (gathered := len(self._waiting)) < wanted:
            await asyncio.sleep(0)
            turns = 0 if len(self._waiting) > gathered else turns + 1
        if turns < _QUIET_TURNS:
            self._crowd = min(wanted + 1, _GATHERED_CALLS)
        else:  # any call that is still arriving is a long upload, or was cancelled
            self._crowd, self.arriving = len(self._waiting), 0

    def dispatch(self, waiting: Sequence[Call]) -> None:
        """As `submit`, for calls that no others could join."""
        groups: dict[Hashable, list[Call]] = {}
        for call in waiting:
            if not call.method.may_be_quick or len(call.payload) > _SMALL_BYTES:
                self._defer(call, [call])
                continue
            try:
                call.parse()
            except InvalidArgument as error:
                call.result = error
            else:
                key = call.merge_key() if len(waiting) > 1 or self._running else call
                groups.setdefault(key, []).append(call)
        turn_ends = time.monotonic() + _TURN_SECONDS
        for key, group in groups.items():
            try:
                if time.monotonic() > turn_ends:
                    raise workers.NotQuick
                with workers.Allowance(budget=_QUICK_SECONDS, alone=True):
                    self._run(group)
            except workers.NotQuick:
                self._defer(key, group)
        self._report(call for call in waiting if not call.later)

    def _report(self, calls: Iterable[Call]) -> None:
        now, answered = time.monotonic(), self._monitor.answered
        for call in calls:
            answered(call.method, call.request, call.result, now - call.arrived)

    async def drained(self) -> None:
        while self._running:
            await asyncio.sleep(0.01)

    def close(self) -> None:
        for pool in self._pools.values():
            pool.shutdown(cancel_futures=True)

    def _defer(self, key: Hashable, group: list[Call]) -> None:
        loop = asyncio.get_running_loop()
        for call in group:
            pool, size = call.method.pool, self._bytes + len(call.payload)
            if self._load[pool] >= limits.QUEUED_CALLS or size > limits.QUEUED_BYTES:
                call.result = ResourceExhausted(
                    f"the server is overloaded: its queue is at the limit of "
                    f"{limits.QUEUED_CALLS} calls or {limits.QUEUED_BYTES >> 20:,} MiB; try later"
                )
                continue
            self._load[pool] += 1
            self._bytes, call.later = size, loop.create_future()
            self._queued.setdefault(key, []).append(call)
        self._start(key)

    def _start(self, key: Hashable) -> None:
        """Give a key's queued calls to a pool. While every core has some, more gather."""
        while key in self._queued and self._running.get(key, 0) < workers.cores():
            queued = self._queued.pop(key)
            count = max(_MERGED_QUERIES // max(max(call.rows for call in queued), 1), 1)
            group = queued[:count]
            if queued[count:]:
                self._queued[key] = queued[count:]
            pool = self._pools[group[0].method.pool]
            self._running[key] = self._running.get(key, 0) + 1
            work = asyncio.get_running_loop().run_in_executor(pool, self._run_in_time, group)
            work.add_done_callback(lambda _, group=group: self._finish(key, group))  # type: ignore[misc]

    def _finish(self, key: Hashable, group: list[Call]) -> None:
        self._report(group)
        for call in group:
            self._load[call.method.pool] -= 1
            self._bytes -= len(call.payload)
            if call.later and not call.later.done():
                call.later.set_result(None)
        self._running[key] -= 1
        if not self._running[key]:
            del self._running[key]
        self._start(key)

    def _run_in_time(self, group: list[Call]) -> None:
        now, wanted = time.monotonic(), []
        for call in group:
            if now > call.deadline or (call.later and call.later.cancelled()):
                call.result = DeadlineExceeded("the deadline passed before the work began")
            else:
                wanted.append(call)
        if wanted:
            # A write is never abandoned half-way.
            deadline = math.inf if wanted[0].method.writes else max(c.deadline for c in wanted)
            with workers.Allowance(deadline):
                self._run(wanted)

    def _run(self, group: list[Call]) -> None:
        first = group[0]
        try:
            if first.request is None:
                first.parse()
            request, sizes = first.request, None
            if first.data:
                sizes = [call.rows for call in group]
                request.queries.packed = b"".join([call.data for call in group])
                request.queries.rows = sum(sizes)
            responses = first.method.run(self.engine, request, sizes if len(group) > 1 else None)
            for call, response in zip(group, responses, strict=True):
                call.result = response.SerializeToString()
        except workers.NotQuick:
            raise
        except Exception as error:
            if len(group) > 1 and isinstance(error, InvalidArgument | ResourceExhausted):
                for call in group:  # the fault may be that of one, or of their joint size
                    self._run([call])
            else:
                for call in group:
                    call.result = explained(first.method.name, error)
        else:
            if first.method.merges:
                self._monitor.merged(len(group))
