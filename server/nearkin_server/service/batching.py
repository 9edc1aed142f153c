"""Answering the calls that differ only in their inputs with one search, or with one commit."""

import asyncio
import math
import time
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from nearkin.errors import InvalidArgument, NearkinError, NotFound, ResourceExhausted
from nearkin_server import workers
from nearkin_server.collection.commits import MOST_WRITES
from nearkin_server.collection.engine import Engine
from nearkin_server.collection.routing import Submission, submit_all
from nearkin_server.service.methods import Method, explained, parse
from nearkin_server.service.monitoring import Monitor
from nearkin_server.shard.protocol import Outdated

_BATCH_QUERIES = 256
# Empty bytes would not do in its place: they are a valid response, which says that a write is done.
_UNANSWERED = NearkinError("the call failed inside the server before it had an answer")


class Call:
    """One request and its outcome. A transport makes it, and gives it to the dispatcher."""

    __slots__ = (
        "arrived", "deadline", "inputs", "later", "method", "payload", "request", "result", "shape",
    )  # fmt: skip

    def __init__(self, method: Method, payload: bytes, timeout: float | None) -> None:
        self.method = method
        self.payload = payload
        self.arrived = time.monotonic()
        self.deadline = math.inf if timeout is None else self.arrived + timeout
        #: None until it is parsed, which for a large one is done off the event loop.
        self.request: Any = None
        #: The serialised response, or the error.
        self.result: bytes | NearkinError = _UNANSWERED
        #: Set if the call was not answered at once; done when the result is there.
        self.later: asyncio.Future[None] | None = None

    def parse(self) -> None:
        """Set `request`, and for a prepared read `shape` and `inputs` too."""
        method = self.method
        request = parse(method.request, self.payload)
        if method.shape:
            self.shape, self.inputs = method.shape.split(request)
            request = self.shape.request
        self.request = request


def batch_key(call: Call) -> Hashable:
    """Equal for parsed reads that can be searched together. Any other is its own key."""
    key = call.inputs.batch_key
    return call if key is None else (call.shape, key)


def batch_size(calls: Sequence[Call], queries: float = _BATCH_QUERIES) -> int:
    """How many of these calls, which have one key, make a batch of at most so many queries."""
    if len(calls) == 1:
        return 1
    if calls[0].method.shares_commits:
        return MOST_WRITES
    longest: int = max(call.inputs.size for call in calls)
    return max(int(queries // longest), 1)


@contextmanager
def _failing_alone(call: Call) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        call.result = explained(call.method.name, error)


class Batcher:
    """Runs batches, and gives each call its own response or error.

    The dispatcher makes it. The event loop and the pools all use it, and it times the latter.
    """

    def __init__(self, engine: Engine, monitor: Monitor) -> None:
        self._engine = engine
        self._monitor = monitor

    def run(self, batch: Sequence[Call], on_loop: bool = False) -> None:
        """`on_loop`, it raises `NotQuick` if the batch belongs in a pool."""
        first = batch[0]
        method = first.method
        try:
            if first.request is None:
                first.parse()
            if method.shape:
                method.guarded(self._read, batch, on_loop)
            elif len(batch) > 1:
                self._write(batch)
            else:
                first.result = method.run(self._engine, first.request).SerializeToString()
        except workers.NotQuick:
            raise
        except Exception as error:
            if len(batch) > 1 and isinstance(error, InvalidArgument | NotFound | ResourceExhausted):
                for call in batch:  # The fault may be that of one call, or of their joint size.
                    self.run([call], on_loop)
            else:
                failure = explained(method.name, error)
                for call in batch:
                    call.result = failure

    def _write(self, batch: Sequence[Call]) -> None:
        """This raises nothing, since a write that has been made must not be run again."""
        method, submissions = batch[0].method, dict[Call, Submission]()
        for call in batch:
            with _failing_alone(call):
                submissions[call] = method.handler.read(call.request)
        submit_all(self._engine, batch[0].request.collection, list(submissions.values()))
        for call, submission in submissions.items():
            if isinstance(submission.outcome, Outdated):  # Its check failed, and may be repeated.
                self.run([call])
                continue
            with _failing_alone(call):
                call.result = method.handler.respond(call.request, submission).SerializeToString()

    def _read(self, batch: Sequence[Call], on_loop: bool) -> None:
        shape, inputs = batch[0].shape, [call.inputs for call in batch]
        collection, reader, origin, plan = target = shape.resolve(self._engine)
        layout = collection.uid, reader.layout, origin.layout if origin else None
        size = (inputs[0].size if len(batch) == 1 else sum([own.size for own in inputs])) or 1
        timing, is_prepared = shape.timing, plan.value is not None
        if on_loop:
            timing.admit(layout, is_prepared, size)
        # A thread of a pool spends much of its time waiting for others, which must not count.
        started = 0 if on_loop else time.thread_time()
        for call, response in zip(batch, shape.answer(target, inputs), strict=True):
            call.result = response.SerializeToString()
        if not on_loop:
            timing.record(layout, is_prepared, size, time.thread_time() - started)
        if inputs[0].batch_key is not None:
            self._monitor.batched(len(batch))
