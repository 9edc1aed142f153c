"""Deciding where each call runs, and refusing those for which there is no room.

A call is first tried on the event loop, since a thread hop costs more than a small search. If
it announces more work than `_QUICK_SECONDS`, it is abandoned and goes to a pool.

In a flood, refusing comes first. Calls wait unseen inside grpcio until the loop takes them, so a
loop that falls behind delays every call, however quick. Readers then leave it a core.
"""

import asyncio
import math
import os
import sys
import threading
import time
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from nearkin.core import limits
from nearkin.errors import DeadlineExceeded, InvalidArgument, ResourceExhausted, Unavailable
from nearkin_server import workers
from nearkin_server.collection.engine import Engine
from nearkin_server.faiss_loader import faiss
from nearkin_server.service.batching import Batcher, Call, batch_key, batch_size
from nearkin_server.service.methods import Pool, explained
from nearkin_server.service.monitoring import Monitor

_QUICK_SECONDS = 0.003
# Quick calls that are still left after this long go to a pool too.
_TURN_SECONDS = 0.02
_SMALL_BYTES = 64 << 10
# A flood lasts until this long after a read was last refused.
_FLOOD_SECONDS = 0.25
# In a flood a failed try costs more than the refusal, so only a query or two is worth one.
_SMALL_BYTES_IN_FLOOD = 8 << 10
# A read waits no longer than this for a core, since the reads ahead of it may be very long.
_CORE_WAIT_SECONDS = 1


def _give_way() -> None:
    """Busy readers must leave the event loop the time to answer quick calls and refuse others."""
    if sys.platform == "linux":  # elsewhere this would lower the whole process
        os.nice(10)


class Dispatcher:
    """Runs calls on the event loop or in a pool. Only the loop's thread may use it."""

    def __init__(self, engine: Engine, monitor: Monitor) -> None:
        self.engine = engine
        self._monitor = monitor
        self._batcher = Batcher(engine, monitor)
        faiss.omp_set_num_threads(1)  # for the loop's thread, once and not for each call
        # More threads than cores, so that a long call does not hold up shorter ones. A node's
        # readers wait for other nodes, so those must never wait for its readers.
        readers = max(8, 2 * workers.cores())
        sizes: dict[Pool, int] = {
            "read": readers,
            "write": 8,
            "status": 8,
            "wait": 32,
            "shard": readers,
            "maintain": 32,
        }
        self._pools = {
            name: ThreadPoolExecutor(size, f"nearkin-{name}", _give_way if name == "read" else None)
            for name, size in sizes.items()
        }
        #: The calls that wait or run in each pool, and the bytes of them all.
        self._load = Counter[Pool]()
        self._bytes = 0
        monitor.queued.set_function(lambda: sum(self._load[name] for name in sizes))
        #: By batch key: how many batches are in a pool, and the calls that wait for one to end.
        self._running: dict[Hashable, int] = {}
        self._queued: dict[Hashable, list[Call]] = {}
        self._flooded_until = -math.inf
        self._cores_in_flood = threading.Semaphore(max(workers.cores() - 1, 1))

    @property
    def is_busy(self) -> bool:
        """Whether there is a read for every core, so that further ones will have to queue."""
        return self._load["read"] >= workers.cores()

    @property
    def _is_flooded(self) -> bool:
        return time.monotonic() < self._flooded_until

    def dispatch(self, calls: Sequence[Call]) -> None:
        """On return, each call has its `result` or its `later`."""
        has_company = len(calls) > 1 or bool(self._running)
        small = _SMALL_BYTES_IN_FLOOD if self._is_flooded else _SMALL_BYTES
        batches: dict[Hashable, list[Call]] = {}
        for call in calls:
            if not call.method.may_be_quick or len(call.payload) > small:
                self._defer(call, [call])
                continue
            try:
                call.parse()
            except InvalidArgument as error:
                call.result = error
            else:
                batches.setdefault(batch_key(call) if has_company else call, []).append(call)
        turn_ends = time.monotonic() + _TURN_SECONDS
        for key, batch in batches.items():
            if time.monotonic() > turn_ends or not self._run_quickly(batch):
                self._defer(key, batch)
        self._report(call for call in calls if not call.later)

    def close(self) -> None:
        """Drop the work that has not begun, and wait for the rest."""
        self._queued.clear()
        for pool in self._pools.values():
            pool.shutdown(cancel_futures=True)

    def _run_quickly(self, batch: list[Call]) -> bool:
        try:
            workers.run_on_loop(self._batcher.run, batch, time.monotonic() + _QUICK_SECONDS)
        except workers.NotQuick:
            return False
        return True

    def _report(self, calls: Iterable[Call]) -> None:
        now, answered = time.monotonic(), self._monitor.answered
        for call in calls:
            answered(call.method, call.request, call.result, now - call.arrived)

    def _defer(self, key: Hashable, batch: list[Call]) -> None:
        loop = asyncio.get_running_loop()
        for call in batch:
            pool, size = call.method.pool, self._bytes + len(call.payload)
            if self._load[pool] >= limits.QUEUED_CALLS or size > limits.QUEUED_BYTES:
                call.result = ResourceExhausted(
                    f"the server is overloaded: its queue is at the limit of "
                    f"{limits.QUEUED_CALLS} calls or {limits.QUEUED_BYTES >> 20:,} MiB; try later"
                )
                if pool == "read":
                    self._flooded_until = time.monotonic() + _FLOOD_SECONDS
                continue
            self._load[pool] += 1
            self._bytes, call.later = size, loop.create_future()
            self._queued.setdefault(key, []).append(call)
        self._start(key)

    def _start(self, key: Hashable) -> None:
        """Give a key's queued calls to a pool. While every core has some, more gather."""
        loop = asyncio.get_running_loop()
        while key in self._queued and self._running.get(key, 0) < workers.cores():
            queued = self._queued.pop(key)
            size = batch_size(queued)
            batch, rest = queued[:size], queued[size:]
            if rest:
                self._queued[key] = rest
            self._running[key] = self._running.get(key, 0) + 1
            work = loop.run_in_executor(self._pools[batch[0].method.pool], self._run_pooled, batch)
            work.add_done_callback(partial(self._finish, key, batch))

    def _finish(self, key: Hashable, batch: list[Call], work: asyncio.Future[None]) -> None:
        error = Unavailable("the server is stopping") if work.cancelled() else work.exception()
        failure = explained(batch[0].method.name, error) if error else None
        for call in batch:
            if failure:
                call.result = failure
            self._load[call.method.pool] -= 1
            self._bytes -= len(call.payload)
            if call.later and not call.later.done():
                call.later.set_result(None)
        self._running[key] -= 1
        if not self._running[key]:
            del self._running[key]
        self._start(key)
        self._report(batch)

    def _run_pooled(self, batch: list[Call]) -> None:
        must_share = self._is_flooded and batch[0].method.pool == "read"
        has_core = must_share and self._cores_in_flood.acquire(timeout=_CORE_WAIT_SECONDS)
        try:
            self._run_in_time(batch, alone=must_share)
        finally:
            if has_core:
                self._cores_in_flood.release()

    def _run_in_time(self, batch: list[Call], alone: bool) -> None:
        now, wanted = time.monotonic(), []
        for call in batch:
            if now > call.deadline or (call.later and call.later.cancelled()):
                call.result = DeadlineExceeded("the deadline passed before the work began")
            else:
                wanted.append(call)
        if wanted:
            # A write is never abandoned half-way.
            deadline = math.inf if wanted[0].method.writes else max(c.deadline for c in wanted)
            with workers.Allowance(deadline, alone=alone):
                self._batcher.run(wanted)
