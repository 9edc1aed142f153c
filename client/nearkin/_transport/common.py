"""What the blocking and the asyncio transport share. Nothing here does I/O."""

import itertools
import random
import time
from collections.abc import Iterator
from typing import Any, Generic, TypeVar

import grpc
from google.protobuf.message_factory import GetMessageClass

from nearkin.errors import DeadlineExceeded, NearkinError, Unavailable, from_status
from nearkin.v1 import service_pb2 as pb

SERVICE = pb.DESCRIPTOR.services_by_name["NearkinService"]
RESPONSES: dict[str, Any] = {m.name: GetMessageClass(m.output_type) for m in SERVICE.methods}

#: A larger request would hold up the others on the stream.
STREAMED_BYTES = 256 << 10
#: Streams are renewed so that load balancers can spread them.
STREAM_SECONDS = 60.0
RETRY_PAUSES = (0.02, 0.1, 0.2, 0.4, 0.8, 1.6)


def path(method: str) -> str:
    return f"/{SERVICE.full_name}/{method}"


def status_error(error: Any) -> NearkinError:
    code = error.code()
    if code == grpc.StatusCode.DEADLINE_EXCEEDED:
        return timed_out()
    return from_status(code.value[0], error.details() or code.name)


def timed_out() -> DeadlineExceeded:
    return DeadlineExceeded("no answer came within the timeout")


def retry_pause(attempt: int, deadline: float, address: str, error: Unavailable) -> float:
    """How long to wait before trying again, if at all. Request ids make that safe for writes."""
    if attempt < len(RETRY_PAUSES):
        pause = RETRY_PAUSES[attempt] * random.uniform(0.8, 1.2)
        if time.monotonic() + pause < deadline:
            return pause
    raise Unavailable(f"the nearkin server at {address} is unavailable: {error}") from None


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

    def __init__(self) -> None:
        self.waiting: dict[int, tuple[Waiter, float]] = {}
        self.renew_at = time.monotonic() + STREAM_SECONDS
        #: Set when the stream is to take no more calls.
        self.closing = False
        self._unsent: dict[int, tuple[str, bytes]] = {}
        self._ids = itertools.count()
        self._in_flight = 0

    @property
    def ready(self) -> bool:
        unsent = len(self._unsent)
        has_room = self._in_flight < self._WINDOW and len(self.waiting) - unsent < self._UNANSWERED
        return has_room and unsent > 0

    @property
    def finished(self) -> bool:
        return self.closing and not self._unsent

    def post(self, method: str, request: bytes, deadline: float, waiter: Waiter) -> int:
        id = next(self._ids)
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
