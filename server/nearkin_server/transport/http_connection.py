"""One HTTP/1 connection: reading its requests, and writing their responses in order."""

import asyncio
from collections import deque
from collections.abc import Coroutine
from io import BytesIO
from typing import Any, NamedTuple, Protocol, cast

import httptools

from nearkin.core import limits
from nearkin.errors import InvalidArgument, NearkinError, ResourceExhausted
from nearkin_server.transport.http_routes import (
    Refusal,
    Route,
    Router,
    body_too_large,
    head_too_large,
)

#: A larger response is written in pieces, since TLS would encrypt all of it in one turn.
PIECE_BYTES = 256 << 10
#: How long a connection may be unused. Proxies close theirs sooner, and so lose no request to this.
IDLE_SECONDS = 120
#: How far a request or a response may fall behind `_SLOWEST_BYTES_A_SECOND`.
STALL_SECONDS = 60
_SLOWEST_BYTES_A_SECOND = 8 << 10
_PIPELINED_REQUESTS = 128
_SHORT_READ_BYTES = 128 << 10


class Request(NamedTuple):
    """A request that has arrived whole."""

    route: Route
    body: bytes
    keeps_alive: bool


class Owner(Protocol):
    """What a connection needs of its server."""

    router: Router
    is_stopping: bool

    def admit(self, connection: "Connection") -> None: ...

    def answer(self, connection: "Connection", request: Request) -> None:
        """Begin to answer. The connection starts no other request until this one is finished."""

    def hold(self, connection: "Connection", size: int) -> bool:
        """Note how many bytes a connection keeps in memory, and tell whether they fit."""

    def count_refusal(self, name: str, error: NearkinError) -> None: ...

    def forget(self, connection: "Connection") -> None: ...


class Connection(asyncio.Protocol):
    """The server makes one for each socket that it accepts. Only the event loop uses it.

    It answers one request at a time, so pipelined requests see each other's writes, and a caller
    that does not read leaves at most one response in memory. httptools calls the `on_` methods.
    """

    def __init__(self, owner: Owner) -> None:
        self._owner = owner
        self._parser = httptools.HttpRequestParser(self)
        self._transport: asyncio.Transport
        #: The seconds that it has kept the server waiting, less what its traffic has earned.
        self.waited = 0.0

        self._is_receiving = False
        self._target = b""
        self._headers: list[tuple[bytes, bytes]] = []
        self._route: Route | None = None
        self._body = BytesIO()
        #: What has come since the last byte of a body. httptools would keep a header of any size.
        self._head_bytes = 0
        #: Set once no more requests are to be read. What still comes is thrown away.
        self._is_deaf = False
        self._is_refused = False

        self._pipeline: deque[Request | Refusal] = deque()
        self._current: Request | None = None
        self._task: asyncio.Task[None] | None = None
        #: Set while the caller is behind in reading, and done when it has caught up.
        self._writable: asyncio.Future[None] | None = None
        self._unsent_bytes = 0
        self._is_holding = False
        self._is_chunked = False

    @property
    def is_working(self) -> bool:
        """Whether the caller is waiting for the server, and not the other way round."""
        return self._current is not None and self._writable is None

    @property
    def is_blocked(self) -> bool:
        """Whether a response waits for the caller to read."""
        return self._writable is not None

    @property
    def is_idle(self) -> bool:
        busy = self._is_receiving or self._current or self._pipeline
        return not (busy or self._transport.get_write_buffer_size())

    def tick(self, seconds: float) -> None:
        """Count time that has passed, and drop a caller that has kept the server waiting."""
        self.waited = 0 if self.is_working else self.waited + seconds
        if self.waited > (IDLE_SECONDS if self.is_idle and not self._is_deaf else STALL_SECONDS):
            self.abort()

    def close(self) -> None:
        self._transport.close()

    def abort(self) -> None:
        self._owner.forget(self)
        self._transport.abort()

    # What the event loop calls.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._owner.admit(self)

    def data_received(self, data: bytes) -> None:
        if self._is_deaf:
            return
        try:
            self._parse(data)
        except Refusal as refusal:
            self._stop_reading()
            self._is_refused = True
            self._pipeline.append(refusal.with_traceback(None))
        if self._pipeline:
            self._start_next()
            if self._pipeline and not self._transport.is_closing():
                self._transport.pause_reading()
        elif len(data) > _SHORT_READ_BYTES:  # uvloop would read up to 8 MB before any other work.
            self._transport.pause_reading()
            asyncio.get_running_loop().call_soon(self._resume)

    def pause_writing(self) -> None:
        self._writable = asyncio.get_running_loop().create_future()

    def resume_writing(self) -> None:
        writable, self._writable = self._writable, None
        if writable and not writable.done():
            writable.set_result(None)
        asyncio.get_running_loop().call_soon(self._resume)

    def connection_lost(self, _: Exception | None) -> None:
        self._stop_reading()
        self._pipeline.clear()
        if self._task:
            self._task.cancel()
        self._current, self._is_holding = None, False
        # The parser refers to this connection, so that only the collector could free the two.
        self._parser = httptools.HttpRequestParser(None)
        self._owner.forget(self)

    # Reading.

    def on_message_begin(self) -> None:
        self._is_receiving, self.waited = True, 0
        self._target, self._headers, self._route = b"", [], None

    def on_url(self, piece: bytes) -> None:
        self._target += piece

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers.append((name, value))

    def on_headers_complete(self) -> None:
        parser = self._parser
        if parser.should_upgrade() and parser.get_method() == b"POST":
            return
        route = self._owner.router.route(parser.get_method(), self._target, tuple(self._headers))
        self._route = route
        if route.expects_continue and not (self._current or self._pipeline or self._is_http_10):
            self._transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def on_body(self, piece: bytes) -> None:
        self._head_bytes = 0
        self._body.write(piece)

    def on_message_complete(self) -> None:
        if self._route is None:  # It asks for an upgrade, and will be read again.
            return
        body, self._body = self._body.getvalue(), BytesIO()
        if len(body) > limits.MESSAGE_BYTES:
            raise self._refusal(body_too_large())
        self._is_receiving, self._head_bytes = False, 0
        # HTTP has a caller send again the requests that a closed connection left unanswered.
        keeps_alive = self._parser.should_keep_alive() and len(self._pipeline) < _PIPELINED_REQUESTS
        self._pipeline.append(Request(self._route, body, keeps_alive))
        if not keeps_alive:
            raise _LastRequest

    @property
    def _is_http_10(self) -> bool:
        return self._parser.get_http_version() == "1.0"

    def _parse(self, data: bytes) -> None:
        arrived = len(data)
        while data:
            data = self._feed(data)
        if self._is_receiving:
            self._check_unfinished(arrived)

    def _feed(self, data: bytes) -> bytes:
        """Returns what must be parsed again. Inside the handler of an upgrade, that would hide
        the errors of the callbacks, which httptools passes on as the context of its own."""
        self._head_bytes += len(data)
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            # curl and Java offer HTTP/2 in this way, and go on in HTTP/1.1 if it is ignored.
            # httptools has skipped the body, so it is given the request again without the offer.
            headers = [b"%b: %b" % field for field in self._headers if not _is_upgrade(*field)]
            head = [b"POST %b HTTP/1.1" % self._target, *headers, b"", b""]
            self._parser = httptools.HttpRequestParser(self)
            parsed: int = upgrade.args[0]
            return b"\r\n".join(head) + data[parsed:]
        except httptools.HttpParserCallbackError as error:
            if not isinstance(error.__context__, _LastRequest):
                raise error.__context__ or error from None
            self._stop_reading()
        except httptools.HttpParserError as error:
            message = f"the request is not HTTP/1.1: {error}"
            raise Refusal.of(InvalidArgument.code, message) from None
        return b""

    def _check_unfinished(self, arrived: int) -> None:
        if self._head_bytes > limits.HEAD_BYTES:
            raise head_too_large()
        if not self._body.tell():
            return
        self._earn(arrived)
        if self._body.tell() > limits.MESSAGE_BYTES:
            raise self._refusal(body_too_large())
        if not self._report_memory():
            raise self._refusal(_overloaded())

    def _refusal(self, error: NearkinError) -> Refusal:
        assert self._route
        self._owner.count_refusal(self._route.name, error)
        return self._route.refusal(error)

    def _stop_reading(self) -> None:
        self._is_deaf, self._is_receiving = True, False
        self._target, self._headers, self._body = b"", [], BytesIO()

    def _earn(self, moved_bytes: int) -> None:
        self.waited = max(self.waited - moved_bytes / _SLOWEST_BYTES_A_SECOND, 0)

    def _report_memory(self) -> bool:
        requests = [self._current, *self._pipeline]
        size = sum(len(request.body) for request in requests if isinstance(request, Request))
        size += self._body.tell() + self._unsent_bytes
        self._is_holding = size > 0
        return self._owner.hold(self, size)

    # Answering.

    def run(self, answer: Coroutine[Any, Any, None]) -> None:
        """Answer in a task, which is cancelled if the caller goes away."""
        if self._current:
            self._task = asyncio.create_task(answer)
            self._report_memory()
        else:
            answer.close()

    def reserve(self, size: int) -> None:
        """Count a response that must wait before it can be written, or refuse it."""
        self._unsent_bytes = size
        if not self._report_memory():
            raise _overloaded()

    def respond(self, head: bytes, body: bytes) -> None:
        """Finish the current request with a response of at most `PIECE_BYTES`."""
        keeps_alive = self._keeps_alive
        self._send(_framed(head, len(body), keeps_alive) + body)
        self._finish(keeps_alive)

    async def respond_large(self, head: bytes, body: bytes) -> None:
        """Finish the current request with a response of any size."""
        keeps_alive = self._keeps_alive
        await self._write(_framed(head, len(body), keeps_alive), body)
        self._finish(keeps_alive)

    def begin_stream(self, head: bytes) -> None:
        """Begin a response of unknown length. HTTP/1.0 marks the end of one by closing."""
        self._is_chunked = not self._is_http_10
        framing = b"transfer-encoding: chunked" if self._is_chunked else b"connection: close"
        self._send(b"%b%b\r\n\r\n" % (head, framing))

    async def write_stream(self, prefix: bytes, body: bytes) -> None:
        if self._is_chunked:
            await self._write(b"%x\r\n%b" % (len(prefix) + len(body), prefix), body, b"\r\n")
        else:
            await self._write(prefix, body)

    def end_stream(self, last: bytes) -> None:
        self._send(b"%x\r\n%b\r\n0\r\n\r\n" % (len(last), last) if self._is_chunked else last)
        self._finish(self._is_chunked and self._keeps_alive)

    @property
    def _keeps_alive(self) -> bool:
        return bool(self._current and self._current.keeps_alive and not self._owner.is_stopping)

    def _send(self, data: bytes | memoryview) -> None:
        if not self._transport.is_closing():
            self._transport.write(data)

    async def _write(self, before: bytes, body: bytes, after: bytes = b"") -> None:
        """Write no faster than the caller reads."""
        if len(body) <= PIECE_BYTES:
            self._send(before + body + after)
        else:
            self._unsent_bytes = len(body)
            self._report_memory()
            self._send(before)
            try:
                for start in range(0, len(body), PIECE_BYTES):
                    self._send(memoryview(body)[start : start + PIECE_BYTES])
                    await (self._writable or asyncio.sleep(0))
                    self._earn(PIECE_BYTES)
            except asyncio.CancelledError:  # Nothing can follow half a message.
                self.abort()
                raise
            self._send(after)
            self._unsent_bytes = 0
        if self._writable:
            await asyncio.shield(self._writable)
        self._earn(len(body))

    def _finish(self, keeps_alive: bool) -> None:
        self._current = self._task = None
        if not keeps_alive:
            self._stop_reading()
            self._pipeline.clear()
            self._hang_up()
        elif self._pipeline:  # Other connections have their turn first.
            asyncio.get_running_loop().call_soon(self._resume)
        if self._is_holding:
            self._unsent_bytes = 0
            self._report_memory()

    def _resume(self) -> None:
        if self._pipeline:
            self._start_next()
        if not (self._pipeline or self._transport.is_closing()):
            self._transport.resume_reading()

    def _start_next(self) -> None:
        if self._current or self._writable or self._transport.is_closing():
            return
        request = self._pipeline.popleft()
        if isinstance(request, Refusal):
            self.respond(request.head, request.body)
        else:
            self._current = request
            self._owner.answer(self, request)

    def _hang_up(self) -> None:
        """End the connection once the caller has stopped sending. Closing a socket that has
        unread data resets it, and the caller might then never see its response."""
        if self._transport.is_closing():
            return
        self._transport.resume_reading()
        if self._transport.can_write_eof():
            self._transport.write_eof()
        elif not self._is_refused:  # TLS cannot end one direction alone.
            self._transport.close()


class _LastRequest(Exception):
    """Stops the parser after the request that is to end its connection."""


def _overloaded() -> ResourceExhausted:
    return ResourceExhausted(
        "the server is overloaded: its requests and responses are at the limit of "
        f"{limits.QUEUED_BYTES >> 20:,} MiB; try later"
    )


def _is_upgrade(name: bytes, _: bytes) -> bool:
    return name.lower() == b"upgrade"


def _framed(head: bytes, size: int, keeps_alive: bool) -> bytes:
    # An HTTP/1.0 caller keeps a connection only if it is told to.
    fate = b"keep-alive" if keeps_alive else b"close"
    return b"%bconnection: %b\r\ncontent-length: %d\r\n\r\n" % (head, fate, size)
