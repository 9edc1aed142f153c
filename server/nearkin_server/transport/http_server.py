"""The HTTP port: accepting connections, bounding what they hold, and draining them."""

import asyncio
import resource
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from nearkin.core import limits
from nearkin.errors import NearkinError
from nearkin_server.service.access import Keys, Listener
from nearkin_server.service.dispatch import Dispatcher
from nearkin_server.service.methods import Method
from nearkin_server.service.monitoring import Monitor
from nearkin_server.transport.http_connection import Connection, Request
from nearkin_server.transport.http_routes import Router
from nearkin_server.transport.http_service import HttpService

_TICK_SECONDS = 1.0
_HANDSHAKE_SECONDS = 10
# A turn of the loop that took every waiting connection could be a long one.
_ACCEPTED_AT_ONCE = 16
_TICKED_AT_ONCE = 512


class HttpServer:
    """Owns the listening socket and every connection. Only the event loop uses it.

    It accepts sockets itself, since asyncio's server would set no limit on TLS handshakes.
    """

    def __init__(
        self,
        listener: Listener,
        dispatcher: Dispatcher,
        keys: Keys,
        monitor: Monitor,
        node_methods: Sequence[Method],
    ) -> None:
        self.router = Router(listener, keys, monitor, node_methods)
        self.is_stopping = False
        self._listener = listener
        self._monitor = monitor
        self._service = HttpService(dispatcher, monitor)
        self._ssl = listener.ssl_context()
        self._socket: socket.socket | None = None
        self._ticker: asyncio.Task[None] | None = None
        self._opening: set[asyncio.Task[None]] = set()
        self._connections: set[Connection] = set()
        #: The bytes of large requests and responses, for the connections that have any.
        self._held: dict[Connection, int] = {}
        self._held_bytes = 0

    def start(self, port: int) -> str:
        """Listen, and return the URL."""
        self._socket = self._listener.listen(port, is_shared=self._listener.workers > 1)
        self._socket.setblocking(False)
        self._listen()
        self._ticker = asyncio.create_task(self._tick())
        address = self._listener.address(self._socket.getsockname()[1])
        return f"{'https' if self._ssl else 'http'}://{address}"

    async def stop(self, drain_seconds: float, flush_seconds: float) -> None:
        """Let the requests that have begun end, and then close every connection."""
        self.is_stopping = True
        if self._socket and self._ticker:
            self._ticker.cancel()
            asyncio.get_running_loop().remove_reader(self._socket)
            self._socket.close()
        for opening in self._opening:
            opening.cancel()
        await _until(lambda: all(c.is_idle for c in self._connections), drain_seconds)
        for connection in list(self._connections):
            connection.close()
        await _until(lambda: not self._connections, flush_seconds)
        for connection in list(self._connections):
            connection.abort()
        self._service.close()

    # What connections call.

    def answer(self, connection: Connection, request: Request) -> None:
        self._service.start(connection, request)

    def admit(self, connection: Connection) -> None:
        self._connections.add(connection)

    def hold(self, connection: Connection, size: int) -> bool:
        self._held_bytes += size - self._held.pop(connection, 0)
        if size:
            self._held[connection] = size
        if self._held_bytes > limits.QUEUED_BYTES:
            self._drop_slow_readers()
        return self._held_bytes <= limits.QUEUED_BYTES

    def count_refusal(self, name: str, error: NearkinError) -> None:
        self._monitor.failed(name, error.code)

    def forget(self, connection: Connection) -> None:
        self._connections.discard(connection)
        self._held_bytes -= self._held.pop(connection, 0)

    def _drop_slow_readers(self) -> None:
        """Make room by dropping the callers that are furthest behind in reading a response."""
        blocked = [connection for connection in self._held if connection.is_blocked]
        for connection in sorted(blocked, key=lambda connection: -connection.waited):
            if self._held_bytes > limits.QUEUED_BYTES:
                connection.abort()

    def _listen(self) -> None:
        if self._socket and not self.is_stopping:
            asyncio.get_running_loop().add_reader(self._socket, self._accept, self._socket)

    def _accept(self, listening: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        for _ in range(_ACCEPTED_AT_ONCE):
            try:
                accepted, _ = listening.accept()
            except (BlockingIOError, ConnectionError):
                return
            except OSError:  # It is out of descriptors or memory, and would be woken again at once.
                loop.remove_reader(listening)
                loop.call_later(_TICK_SECONDS, self._listen)
                return
            if not self._make_room():
                accepted.close()
                return
            opening = loop.create_task(self._open(accepted))
            self._opening.add(opening)
            opening.add_done_callback(self._opening.discard)

    def _make_room(self) -> bool:
        """Whether there is room for a new connection. At the limit, it takes the place of the
        one that has kept the server waiting longest, so idle ones cannot shut callers out."""
        # The other half of the descriptors is for gRPC and the collections.
        most = min(limits.CONNECTIONS, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2)
        if len(self._connections) + len(self._opening) < most:
            return True
        laggard = max(self._connections, key=lambda connection: connection.waited, default=None)
        if laggard is None or laggard.is_working or laggard.waited <= _TICK_SECONDS:
            return False
        laggard.abort()
        return True

    async def _open(self, accepted: socket.socket) -> None:
        tls: dict[str, Any] = {}
        if self._ssl:
            tls = {"ssl": self._ssl, "ssl_handshake_timeout": _HANDSHAKE_SECONDS}
        with suppress(OSError):  # The caller has gone, or has failed its handshake.
            accepted.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            loop = asyncio.get_running_loop()
            await loop.connect_accepted_socket(lambda: Connection(self), accepted, **tls)

    async def _tick(self) -> None:
        """One timer for all connections costs less than setting one for each request."""
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            for number, connection in enumerate(list(self._connections), 1):
                connection.tick(_TICK_SECONDS)
                if number % _TICKED_AT_ONCE == 0:
                    await asyncio.sleep(0)


async def _until(condition: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        await asyncio.sleep(0.01)
