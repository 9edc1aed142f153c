"""What the blocking and the asyncio transport share. Nothing here does I/O."""

import itertools
import time
from collections.abc import Iterator
from typing import Any, Generic, TypeVar

from nearkin.core.rpc import SERVICE, Rpc, responses_of, timed_out, too_large_for_proxy
from nearkin.errors import NearkinError, Unavailable, from_status
from nearkin.v1 import service_pb2 as pb

RESPONSES = responses_of(SERVICE)

#: A larger request would hold up the others on the stream.
STREAMED_BYTES = 256 << 10
#: Streams are renewed so that load balancers can spread them.
STREAM_SECONDS = 60.0
#: nginx counts all that a stream carries against its limit on one request, by default 1 MiB.
STREAM_TOTAL_BYTES = 1_000_000
#: The seconds between attempts at a call; see `retries`.
RETRY_PAUSES = (0.02, 0.1, 0.2, 0.4, 0.8, 1.6)


def is_streamed(rpc: Rpc, request: bytes) -> bool:
    """Whether a call shares the `Exchange` stream, and so needs no RPC of its own."""
    return rpc.small and len(request) <= STREAMED_BYTES


def status_error(error: Any) -> NearkinError:
    """The error for a failed RPC. grpcio tells what a proxy did to it only in the details."""
    code = error.code()
    details = error.details() or code.name
    if code.name == "DEADLINE_EXCEEDED":
        return timed_out()
    if code.name == "INTERNAL" and "RST_STREAM" in details:
        return Unavailable(details)
    if code.name == "UNKNOWN" and "status: 413" in details:
        return too_large_for_proxy()
    return from_status(code.value[0], details)


def stream_error(error: Any) -> NearkinError:
    """The error for the calls on a failed `Exchange`.

    A fault in a call comes as that call's answer. So INTERNAL here means a broken stream: grpcio
    reports it, in place of the real status, if it was writing at the time.
    """
    if error.code().name == "INTERNAL":
        return Unavailable(error.details())
    return status_error(error)


Waiter = TypeVar("Waiter")


class Mailbox(Generic[Waiter]):
    """The calls on one stream.

    At most two messages await their prompt response, so calls that arrive meanwhile gather and
    travel together, with no timer. Messages are kept short so that both ends have work.
    """

    _WINDOW = 2
    _CALLS_PER_MESSAGE = 16
    # More would only fill the server's queue, and be refused.
    _UNANSWERED = 256
    # A call's id, method and timeout, and the framing of a message, take less than this.
    _ENVELOPE_BYTES = 64

    def __init__(self) -> None:
        self.waiting: dict[int, tuple[Waiter, float]] = {}
        #: Set when the stream is to take no more calls.
        self.closing = False
        self._unsent: dict[int, tuple[str, bytes]] = {}
        self._ids = itertools.count()
        self._in_flight = 0
        self._renew_at = time.monotonic() + STREAM_SECONDS
        self._bytes_left = STREAM_TOTAL_BYTES

    @property
    def ready(self) -> bool:
        unsent = len(self._unsent)
        has_room = self._in_flight < self._WINDOW and len(self.waiting) - unsent < self._UNANSWERED
        return has_room and unsent > 0

    @property
    def finished(self) -> bool:
        return self.closing and not self._unsent

    def takes(self, request: bytes) -> bool:
        """Whether this call may be posted. If not, it is time for a new stream."""
        fits = len(request) + self._ENVELOPE_BYTES <= self._bytes_left
        return fits and not self.closing and time.monotonic() < self._renew_at

    def post(self, method: str, request: bytes, deadline: float, waiter: Waiter) -> int:
        id = next(self._ids)
        self._bytes_left -= len(request) + self._ENVELOPE_BYTES
        self.waiting[id] = (waiter, deadline)
        self._unsent[id] = (method, request)
        return id

    def withdraw(self, id: int) -> None:
        self.waiting.pop(id, None)
        self._unsent.pop(id, None)

    def next_message(self) -> bytes:
        message, now = pb.ExchangeRequest(), time.monotonic()
        add = message.calls.add
        for id in list(itertools.islice(self._unsent, self._CALLS_PER_MESSAGE)):
            method, request = self._unsent.pop(id)
            add(id=id, method=method, request=request, timeout=self.waiting[id][1] - now)
        self._in_flight += 1
        return message.SerializeToString()

    def answers(self, data: bytes) -> Iterator[tuple[Waiter, bytes | NearkinError]]:
        message = pb.ExchangeResponse.FromString(data)
        self._in_flight -= message.prompt
        for answer in message.answers:
            if entry := self.waiting.pop(answer.id, None):
                code = answer.code
                yield entry[0], from_status(code, answer.message) if code else answer.response

    def abandon(self, cause: NearkinError) -> list[tuple[Waiter, NearkinError]]:
        """The stream has ended: an error of its own for each call that still waits."""
        self.closing = True
        failed = [(waiter, type(cause)(*cause.args)) for waiter, _ in self.waiting.values()]
        self.waiting.clear()
        self._unsent.clear()
        return failed
