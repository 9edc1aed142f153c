"""The dispatchers of a server with several processes: that of a worker, and that of the writer."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence
from typing import Any

from nearkin.errors import NearkinError
from nearkin_server.collection.engine import Engine
from nearkin_server.collection.read_only import NeedsWriter
from nearkin_server.service.backlog import Backlog
from nearkin_server.service.batching import Call
from nearkin_server.service.dispatch import Dispatcher, postpone
from nearkin_server.service.methods import METHODS, Method
from nearkin_server.service.monitoring import Monitor
from nearkin_server.transport.processes.board import Board
from nearkin_server.transport.processes.link import Forward, Link


def needs_writer(method: Method) -> bool:
    """All but plain reads do. A status, for one, includes what only the writer knows."""
    return method.writes or method.pool not in ("read", "shard")


class WorkerDispatcher(Dispatcher):
    """Answers reads, and passes other calls to the writer, which counts and times those."""

    def __init__(self, engine: Engine, monitor: Monitor, board: Board, link: Link) -> None:
        super().__init__(engine, monitor, board)
        self._link = link
        #: The calls that the writer has yet to answer. Its own backlog has those that it has read.
        self._forwarded = Backlog()

    def dispatch(self, calls: Sequence[Call]) -> None:
        reads = []
        for call in calls:
            if needs_writer(call.method):
                self._forward(call)
            else:
                reads.append(call)
        super().dispatch(reads)

    def _settle(self, calls: Iterable[Call]) -> None:
        for call in calls:
            if isinstance(call.result, NeedsWriter):
                self._forward(call)
            else:
                super()._settle([call])

    def _forward(self, call: Call) -> None:
        if refusal := self._forwarded.admit(call.method.pool, len(call.payload)):
            call.result = refusal
            super()._settle([call])
        else:
            postpone([call])
            _start(self._ask_writer(call))

    async def _ask_writer(self, call: Call) -> None:
        timeout = None if call.deadline == math.inf else call.deadline - time.monotonic()
        try:
            call.result = await self._link.ask(Forward(call.method.name, call.payload, timeout))
        except NearkinError as error:
            call.result = error.with_traceback(None)
        finally:
            self._forwarded.add(call.method.pool, -1, -len(call.payload))
            if call.later and not call.later.done():
                call.later.set_result(None)


class WriterDispatcher(Dispatcher):
    """Runs the calls that come to the writer's own ports, and those that workers pass on."""

    def __init__(
        self,
        engine: Engine,
        monitor: Monitor,
        board: Board,
        node_methods: Sequence[Method],
        follow: Callable[[], Awaitable[None]],
    ) -> None:
        """`follow` has every worker load the latest segments and indexes."""
        super().__init__(engine, monitor, board)
        self._methods = METHODS | {method.name: method for method in node_methods}
        self._follow = follow

    async def answer(self, forwarded: Forward) -> bytes:
        call = Call(self._methods[forwarded.method], forwarded.payload, forwarded.timeout)
        self.dispatch([call])
        if call.later:
            await call.later
        if isinstance(call.result, NearkinError):
            raise call.result
        return call.result

    def _settle(self, calls: Iterable[Call]) -> None:
        for call in calls:
            if call.method.waits and call.later:
                _start(self._settle_once_followed(call))
            else:
                super()._settle([call])

    async def _settle_once_followed(self, call: Call) -> None:
        """Whoever has waited for an index expects it to serve the next search, on any worker."""
        await self._follow()
        super()._settle([call])


# The event loop keeps only weak references to its tasks.
_running: set[asyncio.Task[None]] = set()


def _start(work: Coroutine[Any, Any, None]) -> None:
    _running.add(task := asyncio.create_task(work))
    task.add_done_callback(_running.discard)
