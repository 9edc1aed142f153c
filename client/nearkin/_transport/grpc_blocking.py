"""gRPC from threads, and what a fork must do about it."""

import functools
import os
import threading
import time
import weakref
from collections.abc import Iterator
from queue import Empty, SimpleQueue
from typing import Any

import grpc

from nearkin._transport import common
from nearkin._transport.common import Mailbox
from nearkin._transport.retries import under_way
from nearkin.core.endpoint import Endpoint
from nearkin.core.rpc import Rpc, path, timed_out
from nearkin.errors import NearkinError, Unavailable

Outcome = SimpleQueue[bytes | NearkinError]


class _Stream:
    """One `Exchange` RPC, which any number of threads share."""

    def __init__(self, channel: grpc.Channel, endpoint: Endpoint) -> None:
        self.mailbox = Mailbox[Outcome]()
        self._lock = threading.Lock()
        self._wake = SimpleQueue[None]()
        # Delivering from the deserialiser, on grpcio's own thread, spares each call a thread hop.
        exchange: Any = channel.stream_stream(path("Exchange"), None, self._deliver)
        responses = exchange(self._messages(), metadata=endpoint.metadata)
        reader = threading.Thread(target=self._read, args=[responses], daemon=True)
        reader.start()
        _helpers.add(reader)

    def post(self, method: str, request: bytes, deadline: float, outcome: Outcome) -> int:
        with self._lock:
            if self.mailbox.closing:
                raise Unavailable("the stream has ended")
            id = self.mailbox.post(method, request, deadline, outcome)
            if self.mailbox.ready:
                self._wake.put(None)
        return id

    def wait(self, id: int, deadline: float, outcome: Outcome) -> bytes:
        try:
            result = outcome.get(timeout=max(deadline - time.monotonic(), 0))
        except BaseException as error:
            with self._lock:
                self.mailbox.withdraw(id)
            self._wake.put(None)
            if isinstance(error, Empty):
                raise timed_out() from None
            raise
        if isinstance(result, NearkinError):
            raise result
        return result

    def finish(self) -> None:
        """End the stream once the calls on it are answered."""
        with self._lock:
            self.mailbox.closing = True
        self._wake.put(None)

    def _messages(self) -> Iterator[bytes]:
        _helpers.add(threading.current_thread())
        while True:
            with self._lock:
                if self.mailbox.finished:
                    return
                message = self.mailbox.next_message() if self.mailbox.ready else None
            if message:
                yield message
            else:
                self._wake.get()

    def _deliver(self, data: bytes) -> bool:
        _helpers.add(threading.current_thread())
        with self._lock:
            for outcome, result in self.mailbox.answers(data):
                outcome.put(result)
            if self.mailbox.ready:
                self._wake.put(None)
        return True  # grpcio takes None for a failure

    def _read(self, responses: Iterator[bool]) -> None:
        cause: NearkinError = Unavailable("the server ended the stream")
        try:
            for _ in responses:
                pass
        except grpc.RpcError as error:
            cause = common.stream_error(error)
        except ValueError:  # the channel was closed
            pass
        with self._lock:
            for outcome, failure in self.mailbox.abandon(cause):
                outcome.put(failure)
        self._wake.put(None)


class GrpcLink:
    """A lazy connection to one address, which any number of threads share."""

    def __init__(self, endpoint: Endpoint, address: str) -> None:
        self._address = address
        self._endpoint = endpoint
        self._channel: grpc.Channel | None = None
        self._stream: _Stream | None = None

    def call(self, rpc: Rpc, deadline: float) -> Any:
        response = self._send(rpc, rpc.serialised(), deadline)
        return common.RESPONSES[rpc.method].FromString(response)

    def _send(self, rpc: Rpc, request: bytes, deadline: float) -> bytes:
        try:
            if common.is_streamed(rpc, request):
                outcome = Outcome()
                with _connecting:  # No other thread may fill or end the stream in between.
                    stream = self._stream_for(request)
                    id = stream.post(rpc.method, request, deadline, outcome)
                return stream.wait(id, deadline, outcome)
            with _connecting:
                unary: Any = self._open_channel().unary_unary(path(rpc.method))
                _calling.add(threading.get_ident())
            response: bytes = unary(request, deadline - time.monotonic(), self._endpoint.metadata)
            return response
        except grpc.RpcError as error:
            raise common.status_error(error) from None
        except ValueError as error:
            if isinstance(error, NearkinError):
                raise
            raise Unavailable(str(error)) from None  # another thread closed the channel
        finally:
            _calling.discard(threading.get_ident())

    def stream(self, rpc: Rpc) -> Iterator[bytes]:
        with _connecting:
            method: Any = self._open_channel().unary_stream(path(rpc.method))
        try:
            yield from method(rpc.serialised(), metadata=self._endpoint.metadata)
        except grpc.RpcError as error:
            raise common.status_error(error) from None

    def close(self) -> None:
        with _connecting:
            channel, stream = self._channel, self._stream
            self._channel = self._stream = None
            if stream:
                stream.finish()
            if channel:
                channel.close()

    def _open_channel(self) -> grpc.Channel:
        if self._channel is None:
            self._channel = self._endpoint.channel(grpc, self._address)
            _links.add(self)
        return self._channel

    def _stream_for(self, request: bytes) -> _Stream:
        if self._stream and self._stream.mailbox.takes(request):
            return self._stream
        if self._stream:
            self._stream.finish()
        self._stream = _Stream(self._open_channel(), self._endpoint)
        return self._stream


@functools.cache
def _anchor() -> grpc.Channel:
    """A channel that never connects. After its last one closes, grpcio shuts down on a thread of
    its own, holding a lock that a child would wait for."""
    return grpc.insecure_channel("localhost:0")


def _before_fork() -> None:
    """Close every connection, since one that is open across a fork never answers in the child.

    The calls that are under way end first. Those that begin meanwhile are not held up, but may be
    cut off and sent again. That happens at most once to a call, as the next fork waits for it.
    """
    try:
        for thread, attempts in under_way.copy().items():
            if thread != threading.get_ident():  # A signal handler can fork inside a call.
                while under_way.get(thread) is attempts and time.monotonic() < attempts.deadline:
                    time.sleep(0.001)
    finally:  # Python goes on with a fork even after Ctrl-C.
        _disconnect()


def _disconnect() -> None:
    """Both sides connect again on their next call, once the fork has released the lock."""
    _connecting.acquire()
    if _links:
        _anchor()
    for link in list(_links):
        link.close()
    # grpcio can deadlock in a fork while a thread is still inside it.
    deadline = time.monotonic() + 2
    while (
        _calling or _helpers.intersection(threading.enumerate())
    ) and time.monotonic() < deadline:
        time.sleep(0.001)


def _after_fork_in_child() -> None:
    under_way.clear()  # Their threads exist only in the parent.
    _connecting.release()


_links = weakref.WeakSet[GrpcLink]()
#: The threads that are in a unary call, and those that serve streams.
_calling: set[int] = set()
_helpers = weakref.WeakSet[threading.Thread]()
_connecting = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=_connecting.release,
        after_in_child=_after_fork_in_child,
    )
