"""Spreading work over the cores, and keeping long work off the event loop.

`service/placement.py` decides where a call runs, from how long calls of its shape have taken. What
it cannot foresee is caught here: `in_chunks` and `leave_event_loop` raise `NotQuick` on the loop,
and the call starts again in a pool.
"""

import math
import os
import sys
import threading
import time
from collections.abc import Callable
from functools import cache
from typing import TypeVar

from nearkin.core.threads import DaemonPool
from nearkin.errors import DeadlineExceeded
from nearkin_server import cgroups
from nearkin_server.faiss_loader import faiss

T = TypeVar("T")

#: How far the server's readers, and the index builder, lower their priority. The event loop comes
#: before readers, and readers before a build. A much lower priority starves a build on a busy host.
READER_NICENESS = 3
BUILDER_NICENESS = 6
# Below this, waking another thread costs more than it saves.
_WORTH_SHARING = 0.002
# Chunks stay about this short, so that a deadline is noticed.
_CHUNK_SECONDS = 0.5


class NotQuick(Exception):
    """The work is too long for the event loop. It is a read, so it can start again elsewhere."""


class _Limits(threading.local):
    """What bounds the work of one thread."""

    #: The `time.thread_time` by which the work must have ended, if this thread runs an event loop.
    leave_loop_at = math.inf
    #: A `time.monotonic` value.
    deadline = math.inf
    alone = False


_limits = _Limits()


class Allowance:
    """Bounds the work done inside it, and keeps Faiss to the calling thread.

    Args:
        deadline: A `time.monotonic` value, after which work is dropped.
        alone: Leave the other cores to others.
    """

    __slots__ = ("_inner", "_outer", "_threads")

    def __init__(self, deadline: float = math.inf, alone: bool = False) -> None:
        self._inner = deadline, alone

    def __enter__(self) -> None:
        self._outer = _limits.deadline, _limits.alone
        _limits.deadline, _limits.alone = self._inner
        # The thread may be a user's, with Faiss work of its own.
        self._threads = faiss.omp_get_max_threads()
        if self._threads > 1:
            faiss.omp_set_num_threads(1)

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        _limits.deadline, _limits.alone = self._outer
        if self._threads > 1:
            faiss.omp_set_num_threads(self._threads)


def leave_loop_at(moment: float) -> None:
    """Make this thread's work raise `NotQuick` rather than go on past a `time.thread_time` value.

    That clock stops while the thread waits for a core. On a busy host, work that was only kept
    waiting would otherwise be thrown away and done again.

    The event loop's thread sets it before each read, and lifts it afterwards with infinity.
    """
    _limits.leave_loop_at = moment


def is_on_event_loop() -> bool:
    return _limits.leave_loop_at < math.inf


def leave_event_loop() -> None:
    """Come before work that is rare and may be long, such as tuning or filling a large cache."""
    if _limits.leave_loop_at < math.inf:
        raise NotQuick


def deadline() -> float:
    return _limits.deadline


@cache
def cores() -> int:
    """The cores that this process may use, given its affinity and its cgroup."""
    visible = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return math.ceil(min(visible, cgroups.cpu_quota()))


@cache
def _helpers() -> DaemonPool:
    return DaemonPool(max(cores() - 1, 1), "nearkin-helper")


os.register_at_fork(after_in_child=_helpers.cache_clear)  # threads do not survive a fork


def in_chunks(
    work: Callable[[slice], T], count: int, seconds: float, most: int, least: int = 1
) -> list[T]:
    """Run `work` over `count` items, which takes about `seconds`, on every core.

    A chunk has at most `most` items, and `least` where that leaves no core idle. The caller
    works too, so it never waits for helpers that are busy with another call.
    """
    leave_at = _limits.leave_loop_at
    if leave_at < math.inf and time.thread_time() + seconds > leave_at:
        raise NotQuick
    if seconds < _WORTH_SHARING and (count <= most or count <= 1):
        return [work(slice(0, count))]
    deadline = _limits.deadline
    _check_deadline(deadline)
    if count <= 1:
        return [work(slice(0, count))]
    # The event loop waits for no other thread, so its chunks stay under its own limit.
    is_alone = _limits.alone or leave_at < math.inf
    threads = 1 if is_alone or seconds < _WORTH_SHARING else cores()
    # A few chunks for each thread even out their differences.
    wanted = max(seconds / _CHUNK_SECONDS, min(seconds / _WORTH_SHARING, 4 * threads))
    pieces = max(min(wanted, count / least), count / most)
    size = math.ceil(count / (threads * math.ceil(pieces / threads)))
    starts = range(0, count, size)
    unclaimed = iter(starts)
    results: dict[int, T] = {}

    def drain() -> None:
        with Allowance(deadline, alone=True):
            for start in unclaimed:
                if time.thread_time() > leave_at:
                    raise NotQuick
                _check_deadline(deadline)
                results[start] = work(slice(start, min(start + size, count)))

    helpers = [_helpers().submit(drain) for _ in range(min(threads, len(starts)) - 1)]
    try:
        drain()
    finally:
        list(unclaimed)  # after a failure, this stops the helpers
        for helper in helpers:
            if not helper.cancel():
                helper.result()
    return [results[start] for start in starts]


def _check_deadline(deadline: float) -> None:
    if time.monotonic() > deadline:
        raise DeadlineExceeded("the deadline passed before the work was done")
