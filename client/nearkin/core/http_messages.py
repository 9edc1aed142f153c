"""HTTP/1.1 requests and responses, as the Connect protocol uses them. Nothing here does I/O.

The standard library's client takes longer over one response's headers than the server takes to
search, and the SDK is to need no other library. So the little that it needs of HTTP is here.
"""

import functools
import json
import math
import socket
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from google.protobuf.descriptor import ServiceDescriptor
from google.protobuf.message import DecodeError

from nearkin.core import connect, limits
from nearkin.core.endpoint import Endpoint, Url
from nearkin.core.rpc import SERVICE, path, too_large_for_proxy
from nearkin.errors import (
    FailedPrecondition,
    NearkinError,
    PermissionDenied,
    Unauthenticated,
    Unavailable,
)

#: How long a connection may take to open, so that a silent address gives way to the next.
CONNECT_SECONDS = 2.0
#: An older idle connection is not used again. The server or a proxy may be about to close it.
IDLE_SECONDS = 50.0
#: Up to this size, a request is joined to its head, so that one packet can carry both.
JOINED_BYTES = 64 << 10

_HEAD_BYTES = 64 << 10
# What a status means if it comes without one of Connect's errors, and so from a proxy.
_PROXY_ERRORS: dict[int, type[NearkinError]] = {
    401: Unauthenticated,
    403: PermissionDenied,
    **dict.fromkeys([408, 429, 502, 503, 504], Unavailable),
}
# A host that has vanished is noticed after about 20 s, as over gRPC. Systems differ in these.
_KEEPALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPALIVE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 2}


class Target:
    """One HTTP address of a client: how to connect to it, and how its requests begin."""

    def __init__(
        self, endpoint: Endpoint, address: str, service: ServiceDescriptor = SERVICE
    ) -> None:
        self.url = url = Url.of(address)
        self.ssl = endpoint.ssl_context() if url.is_secure else None
        self.tls_name = (endpoint.tls_name or url.host) if url.is_secure else None
        #: A frozen server still accepts connections. So where there is another address to turn
        #: to, a new connection must answer `greeting` in time before it is given a call.
        self.is_greeted = len(endpoint.addresses) > 1
        headers = "".join(f"{name}: {value}\r\n" for name, value in endpoint.metadata)
        self._starts = {
            method.name: (
                f"POST {url.prefix}{path(method.name, service)} HTTP/1.1\r\n"
                f"host: {url.authority}\r\n"
                f"content-type: application/{'connect+' if method.server_streaming else ''}proto"
                f"\r\n{headers}"
            ).encode()
            for method in service.methods
        }

    @property
    def greeting(self) -> bytes:
        return self.head("ListCollections", 0)

    def head(self, method: str, size: int, deadline: float = math.inf) -> bytes:
        if deadline == math.inf:
            return b"%bcontent-length: %d\r\n\r\n" % (self._starts[method], size)
        # Rounded up, a call's whole timeout gives the same head each time, which the server knows.
        milliseconds = max(math.ceil((deadline - time.monotonic()) * 1000), 1)
        template = b"%bconnect-timeout-ms: %d\r\ncontent-length: %d\r\n\r\n"
        return template % (self._starts[method], milliseconds, size)


def tune(connected: Any) -> None:
    """Set the options of a new socket."""
    connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    connected.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, True)
    for name, value in _KEEPALIVE.items():
        if hasattr(socket, name):
            connected.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def broken(error: Exception) -> Unavailable:
    """The error for a connection that could not be made, or has failed."""
    return Unavailable(str(error) or "no connection could be made in time")


class _Head(NamedTuple):
    """What the status line and the headers of a response say about it."""

    status: int
    #: Whether it has the status and a content type of a call that has succeeded.
    is_success: bool
    #: The length of the body; None if it comes in chunks, or lasts until the connection ends.
    size: int | None
    is_chunked: bool
    keeps_alive: bool


@functools.lru_cache(256)
def _read_head(head: bytes) -> _Head:
    first, *lines = head.decode("latin-1").lower().split("\r\n")
    headers = {name: value.strip() for name, _, value in (line.partition(":") for line in lines)}
    status, is_chunked = _number(first[9:12]), "chunked" in headers.get("transfer-encoding", "")
    size = None if is_chunked or "content-length" not in headers else headers["content-length"]
    is_proto = headers.get("content-type") in ("application/proto", "application/connect+proto")
    stays = first.startswith("http/1.1") and "close" not in headers.get("connection", "")
    return _Head(
        status,
        status == 200 and is_proto,
        None if size is None else _number(size),
        is_chunked,
        stays and (is_chunked or size is not None),
    )


def _number(text: str | bytes, base: int = 10) -> int:
    with suppress(ValueError):
        if (number := int(text, base)) >= 0:
            return number
    raise _not_http()


def _not_http() -> FailedPrecondition:
    return FailedPrecondition(
        "the answer is not HTTP/1.1; an http:// address needs the server's --http-port, and its "
        "gRPC port is written HOST:PORT"
    )


class Response:
    """Reads one response from the bytes that a connection receives."""

    __slots__ = ("_body", "_head", "_left", "_unread", "is_complete", "is_reusable")

    def __init__(self) -> None:
        self.is_complete = False
        #: Whether the connection can carry another request.
        self.is_reusable = False
        self._head: _Head | None = None
        #: The start of the head, or of a line between chunks.
        self._unread = b""
        #: The bytes still to come, of the body or of a chunk. It is -1 after the last chunk.
        self._left = 0
        self._body: list[bytes] = []

    def feed(self, data: bytes) -> None:
        """Take what was received. Empty bytes say that the connection has ended."""
        head = self._head
        if not data:
            if head is None or head.is_chunked or head.size is not None:
                raise Unavailable("the connection was closed before the answer had come")
            self.is_complete = True
            return
        if head is None:
            data = self._unread + data
            if not data.startswith(b"HTTP/1."[: len(data)]):
                raise _not_http()
            lines, ended, data = data.partition(b"\r\n\r\n")
            if not ended:
                self._keep(lines)
                return
            head, self._unread = _read_head(lines), b""
            if head.status < 200:  # An interim response comes before the real one.
                if data:
                    self.feed(data)
                return
            self._head, self._left = head, head.size or 0
        if head.is_chunked:
            self._feed_chunks(self._unread + data, head)
            return
        self._body.append(data)
        self._left -= len(data)
        if head.size is not None and self._left <= 0:
            self.is_complete, self.is_reusable = True, head.keeps_alive and self._left == 0

    def take(self) -> bytes:
        """The bytes of the body that have come since the last time.

        If the call has failed there are none, and once the response is complete this raises.
        """
        head = self._head
        if head and head.is_success:
            pieces, self._body = self._body, []
            return b"".join(pieces)
        if head and self.is_complete:
            raise _error(head.status, b"".join(self._body))
        return b""

    def _keep(self, unread: bytes) -> None:
        if len(unread) > _HEAD_BYTES:
            raise _not_http()
        self._unread = unread

    def _feed_chunks(self, data: bytes, head: _Head) -> None:
        at = 0
        while True:
            if self._left > 0:
                self._body.append(piece := data[at : at + self._left])
                at, self._left = at + len(piece), self._left - len(piece)
            if (end := data.find(b"\r\n", at)) < 0:
                self._keep(data[at:])
                return
            line, at = data[at:end], end + 2
            if self._left < 0 and not line:
                self.is_complete, self.is_reusable = True, head.keeps_alive and at == len(data)
                return
            if self._left == 0 and line:  # An empty line is the end of the chunk before.
                self._left = _number(line.partition(b";")[0], 16) or -1


def _error(status: int, body: bytes) -> NearkinError:
    with suppress(ValueError):
        if error := connect.read_error(json.loads(body)):
            return error
    if status == 413:
        return too_large_for_proxy()
    text = limits.quoted(" ".join(body[:1000].decode(errors="replace").split()))
    kind = _PROXY_ERRORS.get(status, FailedPrecondition)
    return kind(f"the answer is not from a nearkin server: HTTP {status}, {text}")


def parse(response_type: Any, body: bytes) -> Any:
    try:
        return response_type.FromString(body)
    except DecodeError as error:
        raise NearkinError(f"the response cannot be read: {error}") from None


class Messages:
    """Cuts the body of a stream into its messages."""

    def __init__(self) -> None:
        self._unread = bytearray()
        self._has_ended = False

    def feed(self, response: Response) -> Iterator[bytes]:
        """The messages that have become whole. This raises if the stream has failed."""
        unread, start = self._unread, connect.ENVELOPE.size
        unread += response.take()
        while len(unread) >= start:
            flags, size = connect.ENVELOPE.unpack_from(unread)
            if len(unread) < start + size:
                break
            message = bytes(unread[start : start + size])
            del unread[: start + size]
            if flags & connect.END_OF_STREAM:
                self._has_ended = True
                if message != b"{}" and (error := json.loads(message).get("error")):
                    raise connect.read_error(error) or NearkinError(str(error))
            else:
                yield message
        if response.is_complete and not self._has_ended:
            raise Unavailable("the stream was cut short")
