"""The writer's side of a server with several processes: starting, watching and draining them."""

import asyncio
import logging
import os
import pickle
import socket
import subprocess
import sys
from collections import Counter
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import (
    AsyncExitStack,
    ExitStack,
    asynccontextmanager,
    closing,
    contextmanager,
    suppress,
)
from dataclasses import replace
from typing import Any

from nearkin.errors import NearkinError, Unavailable
from nearkin_server import logs
from nearkin_server.collection.engine import Engine
from nearkin_server.service.access import Listener
from nearkin_server.service.methods import Method
from nearkin_server.service.monitoring import Counts, Monitor, WorkerMetrics
from nearkin_server.shard import evidence
from nearkin_server.transport.processes import worker
from nearkin_server.transport.processes.board import Board
from nearkin_server.transport.processes.forwarding import WriterDispatcher
from nearkin_server.transport.processes.link import Count, Follow, Gather, Link, Listen
from nearkin_server.transport.processes.setup import OpenFollower, Setup
from nearkin_server.transport.server import DRAIN_SECONDS, Addresses, listening, serving

logger = logging.getLogger(__name__)

_GATHER_SECONDS = 0.5
# A worker that leaves a question unanswered for so long is replaced.
_SILENT_SECONDS = 30
# A scrape, and the end of a wait for indexes, go on without a worker that takes longer than this.
_COUNT_SECONDS = 1
_FOLLOW_SECONDS = 10
# Between two tries to start a worker.
_RETRY_SECONDS = 1
# Beyond the time that a worker gives its own calls.
_EXIT_SECONDS = 5


@asynccontextmanager
async def serving_with_workers(
    engine: Engine,
    listener: Listener,
    monitor: Monitor,
    open_follower: OpenFollower,
    node_methods: Sequence[Method] = (),
) -> AsyncIterator[Addresses]:
    """As `serving`, from as many processes as the listener says. This one is the writer."""
    if listener.workers == 1:
        async with serving(engine, listener, monitor, node_methods) as addresses:
            yield addresses
        return
    listener.check()
    async with AsyncExitStack() as stack:
        pool = _Pool(engine, listener.workers, monitor, open_follower, node_methods)
        # Its dispatcher must outlast the workers, whose last calls it runs.
        stack.push_async_callback(pool.close)
        # No process listens until all can. Connections stay where they land, and the clients of a
        # restarted server would otherwise all land on the first.
        await pool.load()
        with _reserved(listener) as listener:
            ports = listening(pool.dispatcher, listener, monitor, node_methods)
            addresses = await stack.enter_async_context(ports)
        stack.callback(pool.drain)
        await pool.listen(listener)
        yield addresses


@contextmanager
def _reserved(listener: Listener) -> Iterator[Listener]:
    """The listener with its ports, which only this server's processes can take in the block.

    Sockets share a port if all of them ask to, and a second server's would too. So each port is
    first taken without asking, which fails while any other socket listens there.
    """
    with ExitStack() as stack:

        def reserve(port: int) -> int:
            alone = stack.enter_context(listener.listen(port, is_shared=False))
            alone.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, True)
            return int(alone.getsockname()[1])

        http_port = None if listener.http_port is None else reserve(listener.http_port)
        yield replace(listener, port=reserve(listener.port), http_port=http_port)


class _Process:
    """One worker, from its start to its end."""

    def __init__(self, number: int, setup: Setup, board: Board) -> None:
        self.number = number
        #: Its metrics, as they were last asked for.
        self.counts: Counts = Counter()
        self.is_listening = False
        self._end, theirs = socket.socketpair()
        with theirs:
            descriptors = theirs.fileno(), board.descriptor
            self.child = subprocess.Popen(
                [sys.executable, "-P", "-m", worker.__name__, *map(str, (number, *descriptors))],
                stdin=subprocess.PIPE,
                pass_fds=descriptors,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
                start_new_session=True,  # A Ctrl-C is for the writer, which drains them all.
            )
        assert self.child.stdin
        with suppress(BrokenPipeError), self.child.stdin as pipe:
            pickle.dump(setup, pipe)

    async def connect(self, dispatcher: WriterDispatcher) -> None:
        self.link = await Link.over(self._end)
        #: It ends when the process does.
        self.linked = asyncio.create_task(self.link.run(dispatcher.answer))

    async def listen(self, listener: Listener) -> None:
        await self.link.ask(Listen(listener))
        self.is_listening = True

    async def ask_in_time(self, question: Any, seconds: float) -> Any:
        """The answer, or None if the worker is too slow or has ended."""
        with suppress(TimeoutError, NearkinError):
            return await asyncio.wait_for(self.link.ask(question), seconds)
        return None

    async def end(self) -> int:
        self.is_listening = False
        self.child.kill()
        return await asyncio.to_thread(self.child.wait)


class _Pool:
    """The workers beside the writer. Only the event loop's thread may use it, but for `metrics`.

    The kernel ends a worker with the thread that started it, which is that one.
    """

    def __init__(
        self,
        engine: Engine,
        size: int,
        monitor: Monitor,
        open_follower: OpenFollower,
        node_methods: Sequence[Method],
    ) -> None:
        self._engine, self._monitor = engine, monitor
        engine.memory.peers = self._board = board = Board.create(size)
        self.dispatcher = WriterDispatcher(engine, monitor, board, node_methods, self._follow)
        self._setup = Setup(
            open_follower,
            engine.memory.limit,
            monitor.slow_seconds,
            monitor.is_watched,
            logs.is_json(),
        )
        self._loop = asyncio.get_running_loop()
        self._processes: dict[int, _Process] = {}
        self._keepers: list[asyncio.Task[None]] = []
        #: The metrics of the workers that have ended, so that no counter falls.
        self._past_counts: Counts = Counter()
        self._restarts = 0
        self._metrics = WorkerMetrics(Counter(), size, 0)

    async def load(self) -> None:
        """Start the workers, and wait until each has opened its engine."""
        processes = [await self._start(number) for number in range(1, self._board.count)]
        try:
            for process in processes:
                await process.link.ask(Gather())
        except Unavailable:
            raise Unavailable("a worker ended as it started; the log above says why") from None

    async def listen(self, listener: Listener) -> None:
        processes = self._processes.values()
        await asyncio.gather(*(process.listen(listener) for process in processes))
        self._keepers = [asyncio.create_task(self._keep(own, listener)) for own in processes]
        self._monitor.workers = self.metrics

    def drain(self) -> None:
        """Have the workers finish their calls and end, and start no more."""
        for keeper in self._keepers:
            keeper.cancel()
        for process in self._processes.values():
            process.child.terminate()

    async def close(self) -> None:
        self._monitor.workers = None
        with closing(self.dispatcher):
            processes = list(self._processes.values())
            if draining := [process.linked for process in processes if process.is_listening]:
                await asyncio.wait(draining, timeout=DRAIN_SECONDS + _EXIT_SECONDS)
            for process in processes:
                await process.end()
        self._engine.memory.peers = None
        os.close(self._board.descriptor)

    def metrics(self) -> WorkerMetrics:
        """For the thread of a scrape."""
        counting = asyncio.run_coroutine_threadsafe(self._count(), self._loop)
        with suppress(TimeoutError):
            counting.result(2 * _COUNT_SECONDS)
        return self._metrics

    async def _count(self) -> None:
        async def count(process: _Process) -> None:
            process.counts |= await process.ask_in_time(Count(), _COUNT_SECONDS) or Counter()

        await asyncio.gather(*map(count, self._listening()))
        counts = sum((process.counts for process in self._processes.values()), self._past_counts)
        self._metrics = WorkerMetrics(counts, 1 + len(self._listening()), self._restarts)

    async def _follow(self) -> None:
        asking = (own.ask_in_time(Follow(), _FOLLOW_SECONDS) for own in self._listening())
        await asyncio.gather(*asking)

    def _listening(self) -> list[_Process]:
        return [process for process in self._processes.values() if process.is_listening]

    async def _start(self, number: int) -> _Process:
        self._processes[number] = process = _Process(number, self._setup, self._board)
        await process.connect(self.dispatcher)
        return process

    async def _keep(self, process: _Process, listener: Listener) -> None:
        """Watch a worker, and each that takes its place."""
        number = process.number
        while True:
            why = await self._watch(process) if process.is_listening else "could not start"
            status = await process.end()
            fields = {"worker": number, "pid": process.child.pid, "status": status}
            logger.error("a worker %s, and is replaced", why, extra={"fields": fields})
            self._board.clear(number)
            self._past_counts, process.counts = self._past_counts + process.counts, Counter()
            self._restarts += 1
            try:
                process = await self._start(number)
                await process.listen(listener)
            except (NearkinError, OSError):
                await asyncio.sleep(_RETRY_SECONDS)
            else:
                fields = {"worker": number, "pid": process.child.pid}
                logger.info("a worker takes calls again", extra={"fields": fields})

    async def _watch(self, process: _Process) -> str:
        """Take in a worker's reports for as long as it gives any. Returns what became of it."""
        while not process.linked.done():
            reports = await process.ask_in_time(Gather(), _SILENT_SECONDS)
            if reports is None and not process.linked.done():
                return "has stopped answering"
            await asyncio.to_thread(self._absorb, reports or ())
            await asyncio.wait([process.linked], timeout=_GATHER_SECONDS)
        return "has ended"

    def _absorb(self, reports: Sequence[evidence.Report]) -> None:
        try:
            self._engine.memory.tell_peers()
            if reports:
                evidence.absorb(self._engine.shards(), reports)
        except Exception:  # The worker must stay watched.
            logger.exception("a worker's reports could not be taken in")
