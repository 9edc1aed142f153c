"""HTTP from threads. Each call has a socket to itself, and waits on it in its own thread.

The SDK calls a server with this, and one node of a cluster another.
"""

import math
import os
import socket
import time
import weakref
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from google.protobuf.descriptor import ServiceDescriptor

from nearkin.core import connect, http_messages
from nearkin.core.endpoint import Endpoint
from nearkin.core.http_messages import Messages, Response, Target
from nearkin.core.rpc import SERVICE, Rpc, responses_of, timed_out
from nearkin.errors import NearkinError

_IDLE_SOCKETS = 64
# Python allocates all that it is asked to receive, which is cheap only below about 128 KiB.
_FIRST_READ_BYTES = 64 << 10
_READ_BYTES = 1 << 20


class HttpLink:
    """A pool of sockets to one address, which any number of threads share.

    It needs no lock: a socket is out of the pool while it is in use, and goes back only after a
    whole response. So a call that Ctrl-C has stopped leaves nothing for another to misread.
    """

    def __init__(
        self, endpoint: Endpoint, address: str, service: ServiceDescriptor = SERVICE
    ) -> None:
        self._target = Target(endpoint, address, service)
        self._responses = responses_of(service)
        #: Each with the time at which it was last used, the latest last.
        self._idle: list[tuple[socket.socket, float]] = []
        self._is_closed = False
        _links.add(self)

    def call(self, rpc: Rpc, deadline: float) -> Any:
        return self.receive(self.send(rpc, deadline), rpc, deadline)

    def send(self, rpc: Rpc, deadline: float) -> socket.socket:
        """The first half of a call. It returns the socket to `receive` from."""
        request = rpc.serialised()
        head = self._target.head(rpc.method, len(request), deadline)
        connection = self._take(deadline)
        try:
            _send(connection, head, request, deadline)
        except BaseException as error:
            connection.close()
            if isinstance(error, OSError):
                raise self._failure(error, deadline) from None
            raise
        return connection

    def receive(self, connection: socket.socket, rpc: Rpc, deadline: float) -> Any:
        response = Response()
        try:
            _receive(connection, response, deadline)
        except OSError as error:
            raise self._failure(error, deadline) from None
        except NearkinError:
            self.drop_idle()
            raise
        finally:
            self._give_back(connection, response)
        return http_messages.parse(self._responses[rpc.method], response.take())

    def stream(self, rpc: Rpc) -> Iterator[bytes]:
        request, response, messages = connect.enveloped(rpc.serialised()), Response(), Messages()
        connection = self._take(math.inf)
        try:
            connection.settimeout(None)
            connection.sendall(self._target.head(rpc.method, len(request)) + request)
            while not response.is_complete:
                response.feed(connection.recv(_READ_BYTES))
                yield from messages.feed(response)
        except OSError as error:
            raise self._failure(error, math.inf) from None
        finally:
            connection.close()

    def close(self) -> None:
        self._is_closed = True
        self.drop_idle()

    def drop_idle(self) -> None:
        with suppress(IndexError):
            while True:
                self._idle.pop()[0].close()

    def _take(self, deadline: float) -> socket.socket:
        try:
            connection, last_used = self._idle.pop()
        except IndexError:
            return self._connect(deadline)
        if time.monotonic() - last_used < http_messages.IDLE_SECONDS:
            return connection
        connection.close()
        self.drop_idle()
        return self._connect(deadline)

    def _give_back(self, connection: socket.socket, response: Response) -> None:
        if response.is_reusable and len(self._idle) < _IDLE_SOCKETS and not self._is_closed:
            self._idle.append((connection, time.monotonic()))
        else:
            connection.close()

    def _connect(self, deadline: float) -> socket.socket:
        try:
            give_up = min(deadline, time.monotonic() + http_messages.CONNECT_SECONDS)
            connection = self._open(give_up)
            if self._target.is_greeted and not self._greet(connection, give_up):
                connection = self._open(give_up)
        except OSError as error:
            raise self._failure(error, deadline) from None
        return connection

    def _open(self, deadline: float) -> socket.socket:
        target = self._target
        connection = socket.create_connection((target.url.host, target.url.port), _left(deadline))
        http_messages.tune(connection)
        if target.ssl:
            return target.ssl.wrap_socket(connection, server_hostname=target.tls_name)
        return connection

    def _greet(self, connection: socket.socket, deadline: float) -> bool:
        """Wait for any answer to the greeting, and tell whether the connection is still open."""
        response = Response()
        try:
            _send(connection, self._target.greeting, b"", deadline)
            _receive(connection, response, deadline)
        finally:
            if not response.is_reusable:
                connection.close()
        return response.is_reusable

    def _failure(self, error: OSError, deadline: float) -> NearkinError:
        if isinstance(error, TimeoutError) and time.monotonic() >= deadline:
            return timed_out()
        self.drop_idle()  # The others are as likely to be dead, and each would use up a retry.
        return http_messages.broken(error)


def _send(connection: socket.socket, head: bytes, request: bytes, deadline: float) -> None:
    connection.settimeout(_left(deadline))
    if len(request) <= http_messages.JOINED_BYTES:
        connection.sendall(head + request)
    else:
        # A proxy may refuse a request and close before it is all sent. Its answer says why.
        with suppress(ConnectionError):
            connection.sendall(head)
            connection.sendall(request)


def _receive(connection: socket.socket, response: Response, deadline: float) -> None:
    """Read the whole of a response."""
    connection.settimeout(_left(deadline))
    response.feed(connection.recv(_FIRST_READ_BYTES))
    while not response.is_complete:
        connection.settimeout(_left(deadline))
        response.feed(connection.recv(_READ_BYTES))


def _left(deadline: float) -> float:
    if (seconds := deadline - time.monotonic()) <= 0:
        raise TimeoutError
    return seconds


def _after_fork_in_child() -> None:
    """The sockets are the parent's. Closing the child's copies sends nothing on them."""
    for link in _links:
        link.drop_idle()


_links = weakref.WeakSet[HttpLink]()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork_in_child)
