"""The HTTP face of the dispatcher: Connect's unary calls, and its two streams."""

import asyncio
from collections.abc import Coroutine
from typing import Any

from nearkin.core import connect
from nearkin.errors import DeadlineExceeded, NearkinError
from nearkin_server.service.batching import Call
from nearkin_server.service.dispatch import Dispatcher
from nearkin_server.service.methods import explained
from nearkin_server.service.monitoring import Monitor
from nearkin_server.transport import http_bodies
from nearkin_server.transport.http_connection import PIECE_BYTES, Connection, Request
from nearkin_server.transport.http_routes import Route
from nearkin_server.transport.json_messages import TooSlow
from nearkin_server.transport.streams import Exchange, backup_messages


class HttpService:
    """Answers the requests of all connections, on the event loop.

    A task costs as much as a small search, so only a request that has to wait is given one.
    """

    def __init__(self, dispatcher: Dispatcher, monitor: Monitor) -> None:
        self._dispatcher = dispatcher
        self._monitor = monitor
        self._codec = http_bodies.Codec()
        #: The calls that this turn of the loop has read, to be dispatched together at its end.
        self._ready: list[tuple[Connection, Route, Call]] = []
        self._last_caller: Connection | None = None

    def start(self, connection: Connection, request: Request) -> None:
        route, payload, _ = request
        if route.method is None:
            connection.run(self._stream(connection, route, payload))
            return
        try:
            if route.is_json or route.is_gzipped:
                payload = http_bodies.decode_quickly(route, payload)
        except TooSlow:
            connection.run(self._answer_later(connection, route, payload))
            return
        except Exception as fault:
            error = explained(route.name, fault)
            self._monitor.failed(route.name, error.code)
            _refuse(connection, route, error)
            return
        call = Call(route.method, payload, route.timeout)
        # If nobody else has called since this connection last did, nobody is likely to join it.
        if connection is self._last_caller and not self._ready:
            self._dispatcher.dispatch([call])
            self._answer(connection, route, call)
            return
        if not self._ready:
            asyncio.get_running_loop().call_soon(self._dispatch_ready)
        self._ready.append((connection, route, call))

    def close(self) -> None:
        self._codec.close()

    def _dispatch_ready(self) -> None:
        ready, self._ready = self._ready, []
        self._last_caller = ready[0][0] if len(ready) == 1 else None
        self._dispatcher.dispatch([call for _, _, call in ready])
        for connection, route, call in ready:
            self._answer(connection, route, call)

    def _answer(self, connection: Connection, route: Route, call: Call) -> None:
        """Answer a call that has been dispatched."""
        result = call.result
        if call.later:
            connection.run(self._answer_later(connection, route, call))
        elif isinstance(result, NearkinError):
            _refuse(connection, route, result)
        elif route.is_json:
            try:
                connection.respond(route.head, http_bodies.encode_quickly(route, result))
            except TooSlow:
                connection.run(self._answer_later(connection, route, call))
        elif len(result) > PIECE_BYTES:
            connection.run(connection.respond_large(route.head, result))
        else:
            connection.respond(route.head, result)

    async def _answer_later(self, connection: Connection, route: Route, work: Call | bytes) -> None:
        """Answer a call that has been dispatched, or a body that is still to be decoded."""
        try:
            response = await _in_time(route, self._response(connection, route, work))
        except NearkinError as error:
            _refuse(connection, route, error)
        else:
            await connection.respond_large(route.head, response)

    async def _response(self, connection: Connection, route: Route, work: Call | bytes) -> bytes:
        call = work if isinstance(work, Call) else await self._dispatch_large(route, work)
        if call.later:
            await call.later
        if isinstance(call.result, NearkinError):
            raise call.result
        if route.is_json and len(call.result) > PIECE_BYTES and not call.method.writes:
            connection.reserve(len(call.result))  # Reads can outrun their conversion.
        return await self._codec.encode(route, call.result)

    async def _dispatch_large(self, route: Route, body: bytes) -> Call:
        assert route.method
        try:
            payload = await self._codec.decode(route, body, route.is_gzipped)
        except NearkinError as error:
            self._monitor.failed(route.name, error.code)
            raise
        call = Call(route.method, payload, route.timeout)
        self._dispatcher.dispatch([call])
        return call

    async def _stream(self, connection: Connection, route: Route, body: bytes) -> None:
        response = _StreamResponse(connection, route, self._codec)
        try:
            await _in_time(route, self._send_messages(route, body, response))
        except NearkinError as error:
            self._monitor.failed(route.name, error.code)
            await response.end(connect.write_error(error.code, str(error)))
        else:
            await response.end()

    async def _send_messages(self, route: Route, body: bytes, response: "_StreamResponse") -> None:
        request = await self._codec.decode_stream(route, body)
        if route.name == "Backup":
            async for message in backup_messages(self._dispatcher.engine, request):
                await response.send(message)
            return
        exchange = Exchange(response.send, self._submit)
        try:
            await exchange.answer(request)
            await exchange.finish()
        finally:
            exchange.abandon()

    async def _submit(self, calls: list[Call]) -> None:
        self._dispatcher.dispatch(calls)


class _StreamResponse:
    """The response of one stream: its messages, each in an envelope, and then its end."""

    def __init__(self, connection: Connection, route: Route, codec: http_bodies.Codec) -> None:
        self._connection = connection
        self._route = route
        self._codec = codec
        self._has_begun = False

    async def send(self, message: bytes) -> None:
        body = await self._codec.encode(self._route, message)
        if not self._has_begun:
            self._has_begun = True
            self._connection.begin_stream(self._route.head)
        await self._connection.write_stream(connect.ENVELOPE.pack(0, len(body)), body)

    async def end(self, error: bytes | None = None) -> None:
        if self._has_begun:
            self._connection.end_stream(connect.end_of_stream(error))
        else:
            self._connection.respond(self._route.head, connect.end_of_stream(error))


async def _in_time(route: Route, work: Coroutine[Any, Any, Any]) -> Any:
    """The result of some work. Whatever goes wrong becomes a `NearkinError`."""
    try:
        async with asyncio.timeout(route.timeout):
            return await work
    except TimeoutError:
        raise DeadlineExceeded("no answer came within the timeout") from None
    except Exception as error:
        raise explained(route.name, error) from None


def _refuse(connection: Connection, route: Route, error: NearkinError) -> None:
    refusal = route.refusal(error)
    connection.respond(refusal.head, refusal.body)
