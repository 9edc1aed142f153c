"""HTTP from an event loop. Small reads that are waiting together share one `Exchange` request."""

import asyncio
import math
import time
from collections import deque
from typing import Any, NamedTuple, cast

from nearkin._transport.common import RESPONSES
from nearkin._transport.outcomes import UNARY_CALLS, Alarm, Outcome, expire, settle
from nearkin.core import connect, http_messages
from nearkin.core.http_messages import Messages, Response, Target
from nearkin.core.rpc import Rpc, timed_out
from nearkin.errors import NearkinError, Unavailable, from_status
from nearkin.v1 import service_pb2 as pb

# A message is kept short so that both ends have work, and under nginx's limit of 1 MiB.
_CALLS_PER_MESSAGE = 16
_SHARED_BYTES = 32 << 10
# More would only fill the server's queue, and be refused.
_MESSAGES_AT_ONCE = 16
_READ_BYTES = 256 << 10


class _Call(NamedTuple):
    """A serialised call, and the future that its caller waits on."""

    method: str
    request: bytes
    deadline: float
    outcome: Outcome


class _Trip:
    """One request and its response, for a lone call or for several in an `Exchange`."""

    __slots__ = ("_messages", "calls", "connection", "response")

    def __init__(self, calls: list[_Call]) -> None:
        self.calls = calls
        self.response = Response()
        self.connection: _Connection | None = None
        self._messages = Messages() if len(calls) > 1 else None

    @property
    def is_wanted(self) -> bool:
        return not all(call.outcome.done() for call in self.calls)

    def request(self, target: Target) -> tuple[bytes, bytes]:
        """Its head and its body."""
        if not self._messages:
            method, request, deadline, _ = self.calls[0]
            return target.head(method, len(request), deadline), request
        message, now = pb.ExchangeRequest(), time.monotonic()
        add = message.calls.add
        for id, (method, request, deadline, _) in enumerate(self.calls):
            add(id=id, method=method, request=request, timeout=deadline - now)
        body = connect.enveloped(message.SerializeToString())
        return target.head("Exchange", len(body)), body

    def receive(self, data: bytes) -> None:
        self.response.feed(data)
        if self._messages:
            for message in self._messages.feed(self.response):
                for answer in http_messages.parse(pb.ExchangeResponse, message).answers:
                    result = from_status(code, answer.message) if (code := answer.code) else None
                    settle(self.calls[answer.id].outcome, result or answer.response)
        elif self.response.is_complete:
            settle(self.calls[0].outcome, self.response.take())

    def fail(self, cause: NearkinError) -> None:
        for call in self.calls:
            settle(call.outcome, type(cause)(*cause.args))


class _Connection(asyncio.BufferedProtocol):
    """A socket of a link, which carries one trip at a time."""

    def __init__(self, link: "AsyncHttpLink") -> None:
        self.last_used = 0.0
        self.transport: asyncio.Transport
        self._link = link
        self._trip: _Trip | None = None

    def send(self, trip: _Trip, head: bytes, body: bytes) -> None:
        self._trip, trip.connection = trip, self
        if len(body) <= http_messages.JOINED_BYTES:
            self.transport.write(head + body)
        else:
            self.transport.write(head)
            self.transport.write(memoryview(body))

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        http_messages.tune(transport.get_extra_info("socket"))

    def get_buffer(self, _: int) -> memoryview:
        return self._link.buffer

    def buffer_updated(self, size: int) -> None:
        self._receive(self._link.buffer[:size].tobytes())

    def connection_lost(self, error: Exception | None) -> None:
        if self._trip and error:
            self._trip.fail(http_messages.broken(error))
        self._receive(b"")

    def _receive(self, data: bytes) -> None:
        trip = self._trip
        if trip is None:  # The server has closed an idle connection, or says that it will.
            self.transport.abort()
            return
        try:
            trip.receive(data)
            if not trip.response.is_complete:
                return
        except NearkinError as error:
            trip.fail(error)
        self._trip = trip.connection = None
        # With a request partly unsent, the response was a refusal that did not wait for it.
        if not trip.response.is_reusable or self.transport.get_write_buffer_size():
            self.transport.abort()
        self._link.trip_ended(trip, self)


class AsyncHttpLink:
    """A pool of connections to one address, for one event loop.

    A lone call is sent at once. While one is under way, the small reads that are made in a turn
    of the loop gather until its end, with no timer.
    """

    def __init__(self, target: Target) -> None:
        #: What connections receive into. Each copies it out before another can.
        self.buffer = memoryview(bytearray(_READ_BYTES))
        self._target = target
        self._loop = asyncio.get_running_loop()
        self._idle: list[_Connection] = []
        self._trips: set[_Trip] = set()
        self._connecting: set[asyncio.Task[None]] = set()
        self._turns = asyncio.Semaphore(UNARY_CALLS)
        self._unsent: deque[_Call] = deque()
        self._small_trips: set[_Trip] = set()
        #: Whether the last small reads had company, so that the next are likely to have some too.
        self._is_crowded = False
        self._will_flush = False
        self._alarm = Alarm(self._expire)

    async def call(self, rpc: Rpc, deadline: float) -> Any:
        call = _Call(rpc.method, rpc.serialised(), deadline, self._loop.create_future())
        try:
            if rpc.small and len(call.request) <= _SHARED_BYTES:
                self._post(call)
                response = await call.outcome
            else:
                response = await self._call_alone(call)
        except asyncio.CancelledError:
            self._drop_unwanted()
            raise
        return http_messages.parse(RESPONSES[rpc.method], response)

    async def close(self) -> None:
        unsent, self._unsent = _Trip(list(self._unsent)), deque()
        for trip in (unsent, *self._trips):
            trip.fail(Unavailable("the client is closed"))
        self._drop_unwanted()
        self._drop_idle()
        self._alarm.cancel()
        for task in self._connecting:
            task.cancel()
        await asyncio.sleep(0)  # The loop closes the sockets in its next turn.

    def trip_ended(self, trip: _Trip, connection: _Connection | None) -> None:
        if trip not in self._trips:  # It was a greeting, and the connection is spoken for.
            return
        self._trips.remove(trip)
        self._small_trips.discard(trip)
        if connection and not connection.transport.is_closing():
            connection.last_used = time.monotonic()
            self._idle.append(connection)
        if self._unsent:
            self._flush_soon()

    async def _call_alone(self, call: _Call) -> bytes:
        try:
            async with asyncio.timeout(call.deadline - time.monotonic()):
                await self._turns.acquire()
        except TimeoutError:
            raise timed_out() from None
        try:
            self._alarm.ring_by(call.deadline)
            self._start(_Trip([call]))
            return await call.outcome
        finally:
            self._turns.release()

    def _post(self, call: _Call) -> None:
        self._alarm.ring_by(call.deadline)
        if self._is_crowded or self._small_trips or self._unsent:
            self._unsent.append(call)
            self._flush_soon()
        else:
            self._small_trips.add(trip := _Trip([call]))
            self._start(trip)

    def _flush_soon(self) -> None:
        if not self._will_flush:
            self._will_flush = True
            self._loop.call_soon(self._flush)

    def _flush(self) -> None:
        unsent = self._unsent
        self._will_flush, self._is_crowded = False, len(unsent) > 1
        while unsent and len(self._small_trips) < _MESSAGES_AT_ONCE:
            taken = [unsent.popleft() for _ in range(min(len(unsent), _CALLS_PER_MESSAGE))]
            if calls := [call for call in taken if not call.outcome.done()]:
                self._small_trips.add(trip := _Trip(calls))
                self._start(trip)

    def _start(self, trip: _Trip) -> None:
        self._trips.add(trip)
        while self._idle:
            connection = self._idle.pop()
            is_fresh = time.monotonic() - connection.last_used < http_messages.IDLE_SECONDS
            if is_fresh and not connection.transport.is_closing():
                connection.send(trip, *trip.request(self._target))
                return
            connection.transport.abort()
        task = self._loop.create_task(self._connect_for(trip))
        self._connecting.add(task)
        task.add_done_callback(self._connecting.discard)

    async def _connect_for(self, trip: _Trip) -> None:
        connection = None
        try:
            async with asyncio.timeout(http_messages.CONNECT_SECONDS):
                connection = await self._open()
                if self._target.is_greeted and not await self._greet(connection):
                    connection = await self._open()
        except (OSError, ValueError) as error:
            trip.fail(http_messages.broken(error))
        if connection and trip.is_wanted:
            connection.send(trip, *trip.request(self._target))
        else:
            self.trip_ended(trip, connection)

    async def _open(self) -> _Connection:
        target = self._target
        _, connection = await self._loop.create_connection(
            lambda: _Connection(self),
            target.url.host,
            target.url.port,
            ssl=target.ssl,
            server_hostname=target.tls_name,
        )
        return connection

    async def _greet(self, connection: _Connection) -> bool:
        """Wait for any answer to the greeting, and tell whether the connection is still open."""
        trip = _Trip([_Call("", b"", math.inf, self._loop.create_future())])
        connection.send(trip, self._target.greeting, b"")
        try:
            await trip.calls[0].outcome
        except NearkinError:
            pass  # The call itself will meet the same error.
        finally:
            if not trip.response.is_reusable:
                connection.transport.abort()
        return not connection.transport.is_closing()

    def _expire(self, now: float) -> float:
        calls = [*self._unsent, *(call for trip in self._trips for call in trip.calls)]
        earliest = expire([(call.outcome, call.deadline) for call in calls], now)
        self._drop_unwanted()
        return earliest

    def _drop_unwanted(self) -> None:
        """Close each connection whose callers have all given up, so that its work is dropped."""
        for trip in self._trips:
            if trip.connection and not trip.is_wanted:
                trip.connection.transport.abort()

    def _drop_idle(self) -> None:
        while self._idle:
            self._idle.pop().transport.abort()
