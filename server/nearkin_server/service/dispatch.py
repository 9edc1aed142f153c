"""Running each call on the event loop or in a pool, and refusing those for which there is no room.

`placement` says which reads are quick enough for the loop. When it does not know, one call of that
shape is tried in a pool of its own, and the others wait briefly for the verdict. So a burst of
quick calls is not refused for being new, and does not queue behind slow ones.

In a flood, refusing comes first. Calls wait unseen inside grpcio until the loop takes them, so a
loop that falls behind delays every call, however quick. Readers then leave it a core.
"""

import asyncio
import math
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Hashable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial

from nearkin.errors import DeadlineExceeded, Unavailable
from nearkin_server import workers
from nearkin_server.collection.engine import Engine
from nearkin_server.faiss_loader import faiss
from nearkin_server.service.backlog import Backlog
from nearkin_server.service.batching import Batcher, Call, batch_key, batch_size
from nearkin_server.service.methods import Pool, explained
from nearkin_server.service.monitoring import Monitor
from nearkin_server.service.placement import LONGEST_SECONDS, Timing, Unmeasured

# Quick calls give the loop back after this long, and go on in its next turn.
_TURN_SECONDS = 0.001
# Those that are still left after this long go to a pool.
_BURST_SECONDS = 0.05
# Calls wait no longer than this for the probe of their shape.
_PROBE_SECONDS = 0.25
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
        os.nice(workers.READER_NICENESS)


@dataclass
class _Probe:
    """A call that is being timed in a pool, and the batches of its shape that wait for that."""

    ends: float
    waiting: list[list[Call]] = field(default_factory=list)


class Dispatcher:
    """Runs calls on the event loop or in a pool. Only the loop's thread may use it."""

    def __init__(self, engine: Engine, monitor: Monitor, backlog: Backlog | None = None) -> None:
        self.engine = engine
        self._monitor = monitor
        self._batcher = Batcher(engine, monitor)
        faiss.omp_set_num_threads(1)  # for the loop's thread, once and not for each call
        # More threads than cores, so that a long call does not hold up shorter ones. A node's
        # readers wait for other nodes, so those must never wait for its readers.
        readers = max(8, 2 * workers.cores())
        sizes: dict[Pool, int] = {
            "read": readers,
            "probe": readers,
            "write": 8,
            "status": 8,
            "wait": 32,
            "shard": readers,
            "maintain": 32,
        }
        self._pools = {
            name: ThreadPoolExecutor(
                size, f"nearkin-{name}", _give_way if name in ("read", "probe") else None
            )
            for name, size in sizes.items()
        }
        self._backlog = backlog = backlog or Backlog()
        monitor.queued.set_function(lambda: sum(map(backlog.server_calls, sizes)))
        #: By batch key: how many batches are in a pool, and the calls that wait for one to end.
        self._running: dict[Hashable, int] = {}
        self._queued: dict[Hashable, list[Call]] = {}
        self._probes: dict[Timing, _Probe] = {}
        self._flooded_until = -math.inf
        self._cores_in_flood = threading.Semaphore(max(workers.cores() - 1, 1))

    @property
    def is_busy(self) -> bool:
        """Whether there is a read for every core, so that further ones will have to queue."""
        return self._backlog.calls["read"] + self._backlog.calls["probe"] >= workers.cores()

    def dispatch(self, calls: Sequence[Call]) -> None:
        """On return, each call has its `result` or its `later`."""
        now = time.monotonic()
        small = _SMALL_BYTES_IN_FLOOD if now < self._flooded_until else _SMALL_BYTES
        batches: dict[Hashable, list[Call]] = {}
        for call in calls:
            if not (call.method.shape or call.method.shares_commits) or len(call.payload) > small:
                self._defer(call, [call], call.method.pool)
                continue
            try:
                call.parse()
            except Exception as error:  # The calls that came with it must still be answered.
                call.result = explained(call.method.name, error)
                self._settle([call])
                continue
            if call.method.shares_commits:
                self._defer((call.method.name, call.request.collection), [call], call.method.pool)
            else:
                batches.setdefault(batch_key(call), []).append(call)
        self._place(deque(batches.values()), now + _BURST_SECONDS)

    def close(self) -> None:
        """Drop the work that has not begun, and wait for the rest."""
        self._queued.clear()
        for probe in self._probes.values():
            probe.waiting.clear()
        for pool in self._pools.values():
            pool.shutdown(cancel_futures=True)

    def _place(self, batches: deque[list[Call]], burst_ends: float) -> None:
        """Answer the batches that are quick, and send the others on."""
        started = time.monotonic()
        while batches:
            now = time.monotonic()
            if now > started + _TURN_SECONDS:
                for batch in batches:
                    postpone(batch)
                asyncio.get_running_loop().call_soon(self._place, batches, burst_ends)
                return
            batch = batches.popleft()
            pool = batch[0].method.pool
            if now > burst_ends:
                self._defer(batch_key(batch[0]), batch, pool)
                continue
            try:
                self._run_on_loop(batch)
            except Unmeasured:
                if pool == "read":
                    self._await_probe(batch)
                else:  # Another node's call must not wait for probes, which may wait for that node.
                    self._defer(batch_key(batch[0]), batch, pool)
            except workers.NotQuick:
                capacity = batch[0].shape.timing.capacity
                size = batch_size(batch, capacity)
                if capacity >= 1 and self._backlog.room(pool) < len(batch) > size:
                    # Calls that are quick one by one are not refused for having come together.
                    batches.extendleft([batch[size:], batch[:size]])
                else:
                    self._defer(batch_key(batch[0]), batch, pool)
            else:
                self._settle(batch)

    def _run_on_loop(self, batch: list[Call]) -> None:
        workers.leave_loop_at(end := time.thread_time() + LONGEST_SECONDS)
        try:
            self._batcher.run(batch, True)
        finally:
            workers.leave_loop_at(math.inf)
        if time.thread_time() > end:
            batch[0].shape.timing.forget()

    def _await_probe(self, batch: list[Call]) -> None:
        """Let a batch wait for the probe of its shape. If none runs, its first call is that."""
        first, now = batch[0], time.monotonic()
        probe = self._probes.get(first.shape.timing)
        if now > (probe.ends if probe else first.arrived + _PROBE_SECONDS) or not (
            probe or self._backlog.room("probe")
        ):
            self._defer(batch_key(first), batch, "read")
            return
        if probe is None:
            probe = self._probes[first.shape.timing] = _Probe(now + _PROBE_SECONDS)
            self._defer(first, [first], "probe")
            batch = batch[1:]
        if batch:
            if not probe.waiting:
                asyncio.get_running_loop().call_later(probe.ends - now, self._give_up_on, probe)
            postpone(batch)
            probe.waiting.append(batch)

    def _give_up_on(self, probe: _Probe) -> None:
        waiting, probe.waiting, probe.ends = probe.waiting, [], -math.inf
        self._place(deque(waiting), burst_ends=-math.inf)

    def _end_probe(self, timing: Timing) -> None:
        probe = self._probes.pop(timing)
        batches: dict[Hashable, list[Call]] = {}
        for batch in probe.waiting:
            batches.setdefault(batch_key(batch[0]), []).extend(batch)
        probe.waiting = []
        self._place(deque(batches.values()), time.monotonic() + _BURST_SECONDS)

    def _settle(self, calls: Iterable[Call]) -> None:
        """Count calls that have their results, and wake whoever waits for them."""
        now, answered = time.monotonic(), self._monitor.answered
        for call in calls:
            answered(call.method, call.request, call.result, now - call.arrived)
            if call.later and not call.later.done():
                call.later.set_result(None)

    def _defer(self, key: Hashable, batch: list[Call], pool: Pool) -> None:
        for call in batch:
            if refusal := self._backlog.admit(pool, len(call.payload)):
                call.result = refusal
                self._settle([call])
                if pool == "read":
                    self._flooded_until = time.monotonic() + _FLOOD_SECONDS
                continue
            postpone([call])
            self._queued.setdefault(key, []).append(call)
        self._start(key, pool)

    def _start(self, key: Hashable, pool: Pool) -> None:
        """Give a key's queued calls to a pool. While every core has some, more gather."""
        loop = asyncio.get_running_loop()
        while key in self._queued and self._running.get(key, 0) < workers.cores():
            queued = self._queued.pop(key)
            size = batch_size(queued)
            batch, rest = queued[:size], queued[size:]
            if rest:
                self._queued[key] = rest
            self._running[key] = self._running.get(key, 0) + 1
            work = loop.run_in_executor(self._pools[pool], self._run_pooled, batch, pool)
            work.add_done_callback(partial(self._finish, key, batch, pool))

    def _finish(
        self, key: Hashable, batch: list[Call], pool: Pool, work: asyncio.Future[None]
    ) -> None:
        error = Unavailable("the server is stopping") if work.cancelled() else work.exception()
        failure = explained(batch[0].method.name, error) if error else None
        if failure:
            for call in batch:
                call.result = failure
        self._backlog.add(pool, -len(batch), -sum([len(call.payload) for call in batch]))
        self._running[key] -= 1
        if not self._running[key]:
            del self._running[key]
        self._start(key, pool)
        self._settle(batch)
        if pool == "probe":
            self._end_probe(batch[0].shape.timing)

    def _run_pooled(self, batch: list[Call], pool: Pool) -> None:
        # A few probes go ahead in a flood, unless the flood is of new shapes.
        probes = self._backlog.calls["probe"]
        is_reader = pool == "read" or (pool == "probe" and probes > workers.cores())
        must_share = is_reader and time.monotonic() < self._flooded_until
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
                call.result = DeadlineExceeded("the timeout ran out before the work began")
            else:
                wanted.append(call)
        if wanted:
            # A write is never abandoned half-way.
            deadline = math.inf if wanted[0].method.writes else max(c.deadline for c in wanted)
            with workers.Allowance(deadline, alone=alone):
                self._batcher.run(wanted)


def postpone(calls: list[Call]) -> None:
    """Give calls the future that their transport waits for."""
    loop = asyncio.get_running_loop()
    for call in calls:
        call.later = call.later or loop.create_future()
