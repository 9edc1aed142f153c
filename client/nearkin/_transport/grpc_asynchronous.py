"""gRPC from an event loop."""

import asyncio
import os
import time
from typing import Any

import grpc

from nearkin._transport import common
from nearkin._transport.common import Mailbox
from nearkin._transport.outcomes import UNARY_CALLS, Alarm, Outcome, expire, settle
from nearkin.core.endpoint import Endpoint
from nearkin.core.rpc import Rpc, path, timed_out
from nearkin.errors import FailedPrecondition, NearkinError, Unavailable

#: The id of the process that first used grpcio's asyncio client, if one has.
_first_user: list[int] = []


class _Stream:
    """One `Exchange` RPC, with the two tasks that write and read it."""

    def __init__(self, channel: Any, endpoint: Endpoint) -> None:
        self.mailbox = Mailbox[Outcome]()
        self._loop = asyncio.get_running_loop()
        self._call: Any = channel.stream_stream(path("Exchange"))(metadata=endpoint.metadata)
        self._wake = asyncio.Event()
        self._alarm = Alarm(self._expire)
        self._tasks = [self._loop.create_task(work) for work in (self._write(), self._read())]

    async def call(self, method: str, request: bytes, deadline: float) -> bytes:
        outcome: Outcome = self._loop.create_future()
        id = self.mailbox.post(method, request, deadline, outcome)
        self._wake.set()
        self._alarm.ring_by(deadline)
        try:
            return await outcome
        except BaseException:
            self.mailbox.withdraw(id)
            self._wake.set()
            raise

    def finish(self) -> None:
        """End the stream once the calls on it are answered."""
        self.mailbox.closing = True
        self._wake.set()

    async def ended(self) -> None:
        """Let it end in order; else grpcio reports its end to a loop that may be gone."""
        self.finish()
        await asyncio.wait(self._tasks, timeout=1)
        await asyncio.sleep(0.005)

    def _expire(self, now: float) -> float:
        return expire(self.mailbox.waiting.values(), now)

    async def _write(self) -> None:
        try:
            while not self.mailbox.finished:
                if self.mailbox.ready:
                    await self._call.write(self.mailbox.next_message())
                else:
                    self._wake.clear()
                    await self._wake.wait()
            await self._call.done_writing()
        except (grpc.RpcError, asyncio.InvalidStateError):
            pass  # The reader reports why the stream ended.

    async def _read(self) -> None:
        cause: NearkinError = Unavailable("the server ended the stream")
        try:
            while (data := await self._call.read()) is not grpc.aio.EOF:
                for outcome, result in self.mailbox.answers(data):
                    settle(outcome, result)
                if self.mailbox.ready:
                    self._wake.set()
        except grpc.RpcError as error:
            cause = common.stream_error(error)
        finally:
            for outcome, failure in self.mailbox.abandon(cause):
                settle(outcome, failure)
            self._alarm.cancel()
            self._tasks[0].cancel()
            self._call.cancel()


class AsyncGrpcLink:
    """A connection to one address, from one event loop."""

    def __init__(self, endpoint: Endpoint, address: str) -> None:
        _check_not_forked()
        self.channel = endpoint.channel(grpc.aio, address)
        self._endpoint = endpoint
        self._turns = asyncio.Semaphore(UNARY_CALLS)
        self._stream: _Stream | None = None

    async def call(self, rpc: Rpc, deadline: float) -> Any:
        request = rpc.serialised()
        if common.is_streamed(rpc, request):
            response = await self._stream_for(request).call(rpc.method, request, deadline)
        else:
            response = await self._unary(rpc.method, request, deadline)
        return common.RESPONSES[rpc.method].FromString(response)

    def _stream_for(self, request: bytes) -> _Stream:
        if self._stream and self._stream.mailbox.takes(request):
            return self._stream
        if self._stream:
            self._stream.finish()
        self._stream = _Stream(self.channel, self._endpoint)
        return self._stream

    async def close(self) -> None:
        if self._stream:
            await self._stream.ended()
        await self.channel.close(None)

    async def _unary(self, method: str, request: bytes, deadline: float) -> bytes:
        unary: Any = self.channel.unary_unary(path(method))
        try:
            async with asyncio.timeout(deadline - time.monotonic()), self._turns:
                timeout, metadata = deadline - time.monotonic(), self._endpoint.metadata
                response: bytes = await unary(request, timeout=timeout, metadata=metadata)
                return response
        except TimeoutError:
            raise timed_out() from None
        except grpc.RpcError as error:
            raise common.status_error(error) from None


def _check_not_forked() -> None:
    if not _first_user:
        _first_user.append(os.getpid())
    if _first_user != [os.getpid()]:
        raise FailedPrecondition(
            "grpcio's asyncio client cannot work in a child that was forked after it ran; "
            "make the first AsyncClient call after the fork, use Client before it, or start "
            'workers with "spawn"'
        )
