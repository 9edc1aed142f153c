"""The two RPCs that answer with a stream, whichever protocol carries them."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable

import grpc

from nearkin.core import limits, wire
from nearkin.errors import InvalidArgument, NearkinError
from nearkin.v1 import service_pb2 as pb
from nearkin.v1.backup_pb2 import BackupRequest
from nearkin_server.collection.engine import Engine
from nearkin_server.service.batching import Call
from nearkin_server.service.methods import METHODS, backup_parts, parse


async def backup_messages(engine: Engine, request: bytes) -> AsyncIterator[bytes]:
    """The serialised parts of a backup, each made off the event loop when it is asked for."""
    parts = backup_parts(engine, parse(BackupRequest, request))
    serialised = (part.SerializeToString() for part in parts)
    while message := await asyncio.to_thread(next, serialised, b""):
        yield message


class Exchange:
    """One `Exchange` RPC, on the event loop. Quick calls are answered at once, and slow ones as
    they end."""

    def __init__(
        self,
        write: Callable[[bytes], Awaitable[None]],
        submit: Callable[[list[Call]], Awaitable[None]],
    ) -> None:
        self._write = write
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
        """Wait until the slow calls are answered too."""
        while not self.is_idle:
            owed = [self._sender] if self._sender else [c.later for c in self._slow if c.later]
            await asyncio.wait(owed, return_when=asyncio.FIRST_COMPLETED)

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
            pass  # The caller has gone.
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
            await self._write(response.SerializeToString())
