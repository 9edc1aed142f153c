"""The gRPC face of the dispatcher: a handler for each unary method, and the exchange stream."""

import asyncio
import math
import time
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import Any

import grpc

from nearkin.core.rpc import path
from nearkin.errors import NearkinError, Unavailable
from nearkin_server.service.access import Keys
from nearkin_server.service.batching import Call
from nearkin_server.service.dispatch import Dispatcher
from nearkin_server.service.methods import METHODS, Method
from nearkin_server.service.monitoring import Monitor
from nearkin_server.transport.gathering import Gatherer
from nearkin_server.transport.streams import Exchange, backup_messages

_STATUS = {status.value[0]: status for status in grpc.StatusCode}
# A longer status is lost to gRPC's limit on metadata.
_MESSAGE_BYTES = 2000
#: How long a stopping server gives what it has sent to reach the client.
FLUSH_SECONDS = 0.5


async def fail(context: Any, error: NearkinError) -> None:
    message = str(error).encode(errors="replace")[:_MESSAGE_BYTES].decode(errors="ignore")
    await context.abort(_STATUS[error.code], message)


def check_key(keys: Keys, context: Any, writes: bool = False) -> None:
    if keys.are_needed:
        keys.check(dict(context.invocation_metadata()).get("authorization", ""), writes)


class Service(grpc.GenericRpcHandler):
    """The handlers of one server, which also know what is still running when it stops."""

    def __init__(
        self, dispatcher: Dispatcher, keys: Keys, monitor: Monitor, node_methods: Sequence[Method]
    ) -> None:
        self._dispatcher = dispatcher
        self._keys = keys
        self._monitor = monitor
        self._gatherer = Gatherer(dispatcher)
        #: Each RPC has a task, which lasts from its headers until its response has been sent.
        self._tasks = weakref.WeakSet[asyncio.Task[Any]]()
        self._streams: dict[asyncio.Task[Any], Exchange] = {}
        self._stopping = False
        #: When a part of a backup was last sent, by `time.monotonic`.
        self.backup_sent_at = -math.inf
        unary = grpc.unary_unary_rpc_method_handler
        #: They take and give bytes, so that large messages are parsed off the event loop.
        self.handlers: dict[str, Any] = {
            name: unary(self._unary(method)) for name, method in METHODS.items()
        }
        self.handlers["Exchange"] = grpc.stream_stream_rpc_method_handler(self._exchange)
        # On the wire the two kinds are alike. pygrpc-native leaves this kind to grpcio, and would
        # take the other's parts far ahead of the client, and drop them at a stop.
        self.handlers["Backup"] = grpc.stream_stream_rpc_method_handler(self._backup)
        self._by_path = {path(name): handler for name, handler in self.handlers.items()}
        for method in node_methods:
            self._by_path[f"/{method.service.full_name}/{method.name}"] = unary(self._unary(method))

    def service(self, handler_call_details: Any) -> Any:
        """grpcio asks this as each call's headers come."""
        handler = self._by_path.get(handler_call_details.method)
        if handler and handler.unary_unary:
            self._track()  # Its message may take long to arrive.
            self._gatherer.arriving += 1
        return handler

    async def drain(self) -> None:
        """Wait until every RPC has ended. Clients keep streams open, so idle ones are ended."""
        self._stopping = True
        while not all(task.done() for task in self._tasks):
            for task, stream in self._streams.items():
                if stream.is_idle:
                    task.cancel()
            await asyncio.sleep(0.01)

    def _track(self) -> asyncio.Task[Any]:
        task = asyncio.current_task()
        assert task
        self._tasks.add(task)
        return task

    def _unary(self, method: Method) -> Callable[[bytes, Any], Awaitable[Any]]:
        async def handle(payload: bytes, context: Any) -> Any:
            call = Call(method, payload, context.time_remaining())
            self._track()
            self._gatherer.arriving = max(self._gatherer.arriving - 1, 0)
            try:
                check_key(self._keys, context, method.writes)
            except NearkinError as error:
                await self._refuse(method.name, context, error)
            await self._gatherer.submit([call], unary=True)
            if call.later:
                await call.later
            if isinstance(call.result, NearkinError):
                await fail(context, call.result)
            return call.result

        return handle

    async def _refuse(self, method: str, context: Any, error: NearkinError) -> None:
        self._monitor.failed(method, error.code)
        await fail(context, error)

    async def _backup(self, requests: AsyncIterator[bytes], context: Any) -> AsyncIterator[bytes]:
        self._track()
        try:
            check_key(self._keys, context)
            request = await anext(requests, b"")
            async for message in backup_messages(self._dispatcher.engine, request):
                self.backup_sent_at = time.monotonic()
                yield message
            if self._stopping:  # The last parts are still in buffers, which a stop would drop.
                await asyncio.sleep(FLUSH_SECONDS)
        except NearkinError as error:
            await self._refuse("Backup", context, error)

    async def _exchange(self, _: object, context: Any) -> None:
        task = self._track()
        self._streams[task] = stream = Exchange(context.write, self._submit_streamed)
        try:
            check_key(self._keys, context)
            while (data := await context.read()) is not grpc.aio.EOF:
                await stream.answer(data)
            await stream.finish()
        except NearkinError as error:
            del self._streams[task]  # A stop must not cancel the refusal.
            await self._refuse("Exchange", context, error)
        except asyncio.CancelledError:
            if not self._stopping:
                raise
        finally:
            self._streams.pop(task, None)
            stream.abandon()

    async def _submit_streamed(self, calls: list[Call]) -> None:
        if self._stopping:  # The stream stays open only for the answers that it still owes.
            for call in calls:
                call.result = Unavailable("the server is stopping")
        elif len(self._streams) == 1:  # There is no other stream whose calls could join.
            self._dispatcher.dispatch(calls)
        else:
            await self._gatherer.submit(calls)
