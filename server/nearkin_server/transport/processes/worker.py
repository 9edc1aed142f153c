"""A process that serves beside the writer. The writer runs this module, and ends it by SIGTERM."""

import asyncio
import ctypes
import os
import pickle
import signal
import socket
import sys
import time
from collections.abc import Sequence
from contextlib import AsyncExitStack, ExitStack, closing
from typing import Any

import uvloop

from nearkin.core.threads import DaemonPool
from nearkin_server import logs, without_pandas
from nearkin_server.collection.engine import Engine
from nearkin_server.memory import MemoryBudget
from nearkin_server.service.methods import Method
from nearkin_server.service.monitoring import Monitor
from nearkin_server.shard import evidence
from nearkin_server.transport.processes.board import Board
from nearkin_server.transport.processes.forwarding import WorkerDispatcher
from nearkin_server.transport.processes.link import Count, Follow, Gather, Link, Listen
from nearkin_server.transport.processes.setup import Setup
from nearkin_server.transport.server import listening, tune_process

_PR_SET_PDEATHSIG = 1


class _Worker:
    """Answers the writer's questions, and takes calls once it is asked to."""

    def __init__(
        self, engine: Engine, node_methods: Sequence[Method], monitor: Monitor, board: Board
    ) -> None:
        self._engine, self._node_methods = engine, node_methods
        self._monitor, self._board = monitor, board
        self._ports = AsyncExitStack()
        # Loading may take long, and must not take the threads that show that this process lives.
        self._following = DaemonPool(1, "nearkin-load")
        self._last_gathered = time.monotonic()

    async def serve(self, end: socket.socket) -> None:
        link, stop = await Link.over(end), asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
        self._dispatcher = WorkerDispatcher(self._engine, self._monitor, self._board, link)
        linked = asyncio.create_task(link.run(self._answer))
        linked.add_done_callback(lambda _: stop.set())
        with closing(self._dispatcher):
            async with self._ports:
                await stop.wait()

    async def _answer(self, question: Listen | Follow | Gather | Count) -> Any:
        match question:
            case Listen(listener):
                ports = listening(self._dispatcher, listener, self._monitor, self._node_methods)
                await self._ports.enter_async_context(ports)
                return None
            case Follow():
                return await asyncio.wrap_future(self._following.submit(self._engine.follow))
            case Gather():
                return await asyncio.to_thread(self._gather)
            case Count():
                return await asyncio.to_thread(self._monitor.counts)

    def _gather(self) -> list[evidence.Report]:
        self._engine.memory.tell_peers()
        since, self._last_gathered = self._last_gathered, time.monotonic()
        return evidence.gather(self._engine.shards(), since)


def main() -> None:
    # The kernel ends it with the writer, even if it is stuck or stopped. If the writer has gone
    # before this line, the link is closed, and the worker ends without having taken a port.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    without_pandas.hide()
    number, link, shared = map(int, sys.argv[1:])
    for descriptor in (link, shared):
        os.set_inheritable(descriptor, False)
    setup: Setup = pickle.load(sys.stdin.buffer)
    logs.configure(setup.logs_json)
    memory, monitor = MemoryBudget(setup.memory_limit), Monitor(setup.slow_seconds)
    memory.peers = board = Board(shared, number)
    monitor.is_watched = setup.is_watched
    with ExitStack() as stack:
        engine, node_methods = setup.open_follower(stack, memory)
        tune_process()
        worker = _Worker(engine, node_methods, monitor, board)
        uvloop.run(worker.serve(socket.socket(fileno=link)))


if __name__ == "__main__":
    main()
