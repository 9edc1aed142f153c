"""RPCs from threads."""

import functools
import os
import random
import threading
import time
import weakref
from collections.abc import Iterator
from queue import Empty, SimpleQueue
from typing import Any, Protocol

import grpc

from nearkin._operations.base import Rpc
from nearkin._transport import common
from nearkin._transport.common import Mailbox
from nearkin._transport.endpoint import Endpoint
from nearkin.errors import FailedPrecondition, NearkinError, Unavailable
from nearkin.v1.collections_pb2 import ListCollectionsRequest

Outcome = SimpleQueue[bytes | NearkinError]


class Transport(Protocol):
    def call(self, rpc: Rpc) -> Any: ...

    def stream(self, rpc: Rpc) -> Iterator[Any]:
        """The responses of an RPC that has many. It is not retried."""

    def close(self) -> None: ...


class _Stream:
    def __init__(self, channel: grpc.Channel, endpoint: Endpoint) -> None:
        self.mailbox = Mailbox[Outcome]()
        self._lock = threading.Lock()
        self._wake = SimpleQueue[None]()
        # Delivering from the deserialiser, on grpcio's own thread, spares each call a thread hop.
        exchange: Any = channel.stream_stream(common.path("Exchange"), None, self._deliver)
        responses = exchange(self._messages(), metadata=endpoint.metadata)
        reader = threading.Thread(target=self._read, args=[responses], daemon=True)
        reader.start()
        _helpers.add(reader)

    def call(self, method: str, request: bytes, deadline: float) -> bytes:
        outcome = Outcome()
        with self._lock:
            if self.mailbox.closing:
                raise Unavailable("the stream has ended")
            id = self.mailbox.post(method, request, deadline, outcome)
            if self.mailbox.ready:
                self._wake.put(None)
        try:
            result = outcome.get(timeout=max(deadline - time.monotonic(), 0))
        except BaseException as error:
            with self._lock:
                self.mailbox.withdraw(id)
            self._wake.put(None)
            if isinstance(error, Empty):
                raise common.timed_out() from None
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
            cause = common.status_error(error)
        except ValueError:  # the channel was closed
            pass
        with self._lock:
            for outcome, failure in self.mailbox.abandon(cause):
                outcome.put(failure)
        self._wake.put(None)


class Link:
    """A lazy connection to one address."""

    def __init__(self, endpoint: Endpoint, address: str) -> None:
        self.address = address
        self._endpoint = endpoint
        self._channel: grpc.Channel | None = None
        self._stream: _Stream | None = None

    def call(self, rpc: Rpc, deadline: float) -> Any:
        response = self._send(rpc, rpc.request.SerializeToString(), deadline)
        return common.RESPONSES[rpc.method].FromString(response)

    def _send(self, rpc: Rpc, request: bytes, deadline: float) -> bytes:
        try:
            if rpc.small and len(request) <= common.STREAMED_BYTES:
                return self._open_stream().call(rpc.method, request, deadline)
            with _connecting:
                unary: Any = self._open_channel().unary_unary(common.path(rpc.method))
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
            method: Any = self._open_channel().unary_stream(common.path(rpc.method))
        try:
            yield from method(rpc.request.SerializeToString(), metadata=self._endpoint.metadata)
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
            self._channel = self._endpoint.channel(grpc, self.address)
            _links.add(self)
        return self._channel

    def _open_stream(self) -> _Stream:
        with _connecting:
            stream = self._stream
            if stream and not stream.mailbox.closing and time.monotonic() < stream.mailbox.renew_at:
                return stream
            if stream:
                stream.finish()
            self._stream = _Stream(self._open_channel(), self._endpoint)
            return self._stream


class Network:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._links = [Link(endpoint, address) for address in endpoint.addresses]
        self._turn = random.randrange(len(self._links))  # clients spread over the addresses
        self._closer = weakref.finalize(self, _close, self._links)

    def __reduce__(self) -> tuple[Any, ...]:
        return Network, (self._endpoint,)

    def call(self, rpc: Rpc) -> Any:
        deadline, attempt = self._endpoint.deadline(rpc), 0
        while True:
            if not self._closer.alive:
                raise FailedPrecondition("the client is closed")
            turn = self._turn
            link = self._links[turn]
            try:
                return link.call(rpc, deadline)
            except Unavailable as error:
                self._turn = (turn + 1) % len(self._links)
                time.sleep(common.retry_pause(attempt, deadline, link.address, error))
                attempt += 1

    def stream(self, rpc: Rpc) -> Iterator[Any]:
        self.call(Rpc("ListCollections", ListCollectionsRequest()))  # finds an address that works
        return map(common.RESPONSES[rpc.method].FromString, self._links[self._turn].stream(rpc))

    def close(self) -> None:
        self._closer()


def _close(links: list[Link]) -> None:
    for link in links:
        link.close()


@functools.cache
def _anchor() -> grpc.Channel:
    """A channel that never connects. After its last one closes, grpcio shuts down on a thread of
    its own, holding a lock that a child would wait for."""
    return grpc.insecure_channel("localhost:0")


def _before_fork() -> None:
    # A connection that is open across a fork never answers in the child. So all are closed, and
    # both sides reconnect on their next call; calls that this cuts off are retried.
    _connecting.acquire()
    if _links:
        _anchor()
    _close(list(_links))
    # grpcio can deadlock in a fork while a thread is still inside it.
    deadline = time.monotonic() + 2
    while (
        _calling or _helpers.intersection(threading.enumerate())
    ) and time.monotonic() < deadline:
        time.sleep(0.001)


_links = weakref.WeakSet[Link]()
#: The threads that are in a unary call, and those that serve streams.
_calling: set[int] = set()
_helpers = weakref.WeakSet[threading.Thread]()
_connecting = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_connecting.release, after_in_child=_connecting.release
    )
