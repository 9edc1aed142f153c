"""Answering the calls that differ only in their queries with one run of their handler."""

import asyncio
import math
import time
from collections.abc import Hashable, Sequence
from typing import Any

from google.protobuf.message import Message

from nearkin.errors import InvalidArgument, NearkinError, ResourceExhausted
from nearkin.v1.data_pb2 import DTYPE_FLOAT64
from nearkin_server import workers
from nearkin_server.collection.engine import Engine
from nearkin_server.service.methods import Method, explained, parse
from nearkin_server.service.monitoring import Monitor

_BATCH_QUERIES = 256
# Empty bytes would not do in its place: they are a valid response, which says that a write is done.
_UNANSWERED = NearkinError("the call failed inside the server before it had an answer")


class Call:
    """One request and its outcome, whichever transport brought it."""

    __slots__ = ("arrived", "deadline", "later", "method", "payload", "request", "result")

    def __init__(self, method: Method, payload: bytes, timeout: float | None) -> None:
        self.method = method
        self.payload = payload
        self.arrived = time.monotonic()
        self.deadline = math.inf if timeout is None else self.arrived + timeout
        #: None until it is parsed, which for a large one is done off the event loop.
        self.request: Any = None
        #: The serialised response, or the error.
        self.result: bytes | NearkinError = _UNANSWERED
        #: Set if the call went to a pool; done when the result is there.
        self.later: asyncio.Future[None] | None = None

    def parse(self) -> None:
        self.request = parse(self.method.request, self.payload)


def batch_key(call: Call) -> Hashable:
    """Equal for parsed calls that differ only in their queries. Any other call is its own key."""
    method, request = call.method, call.request
    if not (method.may_batch and method.may_batch(request) and _is_whole(request.queries)):
        return call
    queries = request.queries
    key: list[Hashable] = [method.name, queries.dim, queries.dtype, _frozen(queries.feature_names)]
    for field, value in request.ListFields():
        if field.name != "queries":
            key += field.number, _frozen(value)
    return tuple(key)


def batch_size(calls: Sequence[Call]) -> int:
    """How many of these calls, which have one key, make a batch."""
    if len(calls) == 1:
        return 1
    longest: int = max(call.request.queries.rows for call in calls)
    return max(_BATCH_QUERIES // longest, 1)


class Batcher:
    """Runs batches, on any thread, and gives each call its own response or error."""

    def __init__(self, engine: Engine, monitor: Monitor) -> None:
        self._engine = engine
        self._monitor = monitor

    def run(self, batch: Sequence[Call]) -> None:
        method = batch[0].method
        try:
            for call, response in zip(batch, self._responses(batch), strict=True):
                call.result = response.SerializeToString()
        except workers.NotQuick:
            raise
        except Exception as error:
            if len(batch) > 1 and isinstance(error, InvalidArgument | ResourceExhausted):
                for call in batch:  # The fault may be that of one call, or of their joint size.
                    self.run([call])
            else:
                failure = explained(method.name, error)
                for call in batch:
                    call.result = failure
        else:
            if method.may_batch:
                self._monitor.batched(len(batch))

    def _responses(self, batch: Sequence[Call]) -> list[Any]:
        first = batch[0]
        if first.request is None:
            first.parse()
        if len(batch) == 1:
            return first.method.run(self._engine, first.request)
        queries = [call.request.queries for call in batch]
        sizes = [part.rows for part in queries]
        joined = first.method.request()
        joined.CopyFrom(first.request)
        joined.queries.packed = b"".join([part.packed for part in queries])
        joined.queries.rows = sum(sizes)
        return first.method.run(self._engine, joined, sizes)


def _is_whole(queries: Any) -> bool:
    """Whether packed queries are as long as they say. If not, they would shift those after them."""
    width = 8 if queries.dtype == DTYPE_FLOAT64 else 4
    is_only_packed = not (queries.values or queries.doubles)
    return is_only_packed and 0 < len(queries.packed) == queries.rows * queries.dim * width


def _frozen(value: Any) -> Hashable:
    """The value of a field, in a form that can be hashed."""
    if isinstance(value, (str, int, float, bytes)):
        return value
    if isinstance(value, Message):
        return value.SerializeToString()
    return tuple(map(_frozen, value[:]))
