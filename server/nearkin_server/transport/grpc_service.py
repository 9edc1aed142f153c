"""The gRPC face of the dispatcher: a handler for each unary method, and the exchange stream."""

import asyncio
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import Any

import grpc

from nearkin.core import limits, wire
from nearkin.core.rpc import path
from nearkin.errors import InvalidArgument, NearkinError, Unavailable
from nearkin.v1 import service_pb2 as pb
from nearkin.v1.backup_pb2 import BackupRequest
from nearkin_server.service.access import Keys
from nearkin_server.service.batching import Call
from nearkin_server.service.dispatch import Dispatcher
from nearkin_server.service.methods import METHODS, Method, backup_parts, parse
from nearkin_server.service.monitoring import Monitor
from nearkin_server.transport.gathering import Gatherer

_STATUS = {status.value[0]: status for status in grpc.StatusCode}
# A longer status is lost to gRPC's limit on metadata.
_MESSAGE_BYTES = 2000
#: How long a stopping server gives what it has sent to reach the client.
FLUSH_SECONDS = 0.5


async def fail(context: Any, error: NearkinError) -> None:
    message = str(error).encode(errors="replace")[:_MESSAGE_BYTES].decode(errors="ignore")
    await context.abort(_STATUS[error.code], message)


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
        self._streams: dict[asyncio.Task[Any], _Stream] = {}
        self._stopping = False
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
                self._keys.check(context, method.writes)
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
            self._keys.check(context)
            request = parse(BackupRequest, await anext(requests, b""))
            parts = backup_parts(self._dispatcher.engine, request)
            serialised = (part.SerializeToString() for part in parts)
            while data := await asyncio.to_thread(next, serialised, b""):
                yield data
            if self._stopping:  # The last parts are still in buffers, which a stop would drop.
                await asyncio.sleep(FLUSH_SECONDS)
        except NearkinError as error:
            await self._refuse("Backup", context, error)

    async def _exchange(self, _: object, context: Any) -> None:
        task = self._track()
        self._streams[task] = stream = _Stream(context, self._submit_streamed)
        try:
            self._keys.check(context)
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


class _Stream:
    """One `Exchange` RPC. Quick calls are answered at once, and slow ones as they end."""

    def __init__(self, context: Any, submit: Callable[[list[Call]], Awaitable[None]]) -> None:
        self._context = context
        self._submit = submit
        self._writing = asyncio.Lock()
        self._is_answering = False
        self._slow: dict[Call, int] = {}
        self._ready: list[tuple[int, Call]] = []
        self._sender: asyncio.Task[None] | None = None

    @property
    def is_idle(self) -> bool:
        """Whether every call that it has read is answered."""
        return not (self._is_answering or self._slow or self._sender)

    async def answer(self, data: bytes) -> None:
        self._is_answering = True
        entries = parse(pb.ExchangeRequest, data).calls
        limits.check("the number of calls in a message", len(entries), limits.STREAM_CALLS)
        calls, quick, response = [], [], pb.ExchangeResponse(prompt=True)
        for entry in entries:
            method = METHODS.get(entry.method)
            if method is None or method.writes:
                message = f"{limits.quoted(entry.method)} is not a method without side effects"
                response.answers.add(id=entry.id, code=InvalidArgument.code, message=message)
            else:
                calls.append(
                    (entry.id, Call(method, entry.request, wire.optional(entry, "timeout")))
                )
        await self._submit([call for _, call in calls])
        for id, call in calls:
            if call.later:
                self._slow[call] = id
                call.later.add_done_callback(lambda _, call=call: self._done(call))  # type: ignore[misc]
            else:
                quick.append((id, call))
        await self._send(response, quick)
        self._is_answering = False

    async def finish(self) -> None:
        while not self.is_idle:
            await asyncio.sleep(0.005)

    def abandon(self) -> None:
        slow, self._slow = self._slow, {}
        for work in (self._sender, *(call.later for call in slow)):
            if work:
                work.cancel()

    def _done(self, call: Call) -> None:
        if call in self._slow:
            self._ready.append((self._slow.pop(call), call))
            self._sender = self._sender or asyncio.create_task(self._send_ready())

    async def _send_ready(self) -> None:
        try:
            while self._ready:
                ready, self._ready = self._ready, []
                await self._send(pb.ExchangeResponse(), ready)
        except (grpc.RpcError, grpc.aio.BaseError):
            pass  # the caller has gone
        finally:
            self._sender = None

    async def _send(self, response: pb.ExchangeResponse, calls: list[tuple[int, Call]]) -> None:
        add = response.answers.add
        for id, call in calls:
            result = call.result
            if isinstance(result, NearkinError):
                add(id=id, code=result.code, message=str(result))
            else:
                add(id=id, response=result)
        async with self._writing:
            await self._context.write(response.SerializeToString())
