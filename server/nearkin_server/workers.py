"""Spreading work over the cores, and the allowance of time that a thread works under."""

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

# Below this, waking another thread costs more than it saves.
_WORTH_SHARING = 0.002
# Chunks stay about this short, so that a deadline is noticed.
_CHUNK_SECONDS = 0.5


class NotQuick(Exception):
    """The work would overrun its budget. It has changed nothing, and can be run elsewhere."""


class _Thread(threading.local):
    budget = math.inf
    deadline = math.inf
    alone = False


_thread = _Thread()


class Allowance:
    """Bounds the work done inside it, and keeps Faiss to the calling thread.

    Args:
        deadline: A `time.monotonic` value, after which work is dropped.
        budget: Estimated seconds, past which `NotQuick` is raised before the work starts.
        alone: Leave the other cores to others.
    """

    __slots__ = ("_limits", "_outer", "_threads")

    def __init__(
        self, deadline: float = math.inf, budget: float = math.inf, alone: bool = False
    ) -> None:
        self._limits = (deadline, budget, alone)

    def __enter__(self) -> None:
        self._outer = (_thread.deadline, _thread.budget, _thread.alone)
        _thread.deadline, _thread.budget, _thread.alone = self._limits
        # The thread may be a user's, with Faiss work of its own.
        self._threads = faiss.omp_get_max_threads()
        if self._threads > 1:
            faiss.omp_set_num_threads(1)

    def __exit__(self, *_: object) -> None:
        _thread.deadline, _thread.budget, _thread.alone = self._outer
        if self._threads > 1:
            faiss.omp_set_num_threads(self._threads)


def deadline() -> float:
    return _thread.deadline


def expect(seconds: float) -> None:
    """Announce work of about this length, before doing it."""
    _thread.budget -= seconds
    if _thread.budget < 0:
        raise NotQuick
    if seconds > _WORTH_SHARING and time.monotonic() > _thread.deadline:
        raise DeadlineExceeded("the deadline passed before the work was done")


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
    expect(seconds)
    if count <= 1 or (seconds < _WORTH_SHARING and count <= most):
        return [work(slice(0, count))]
    threads = 1 if _thread.alone or seconds < _WORTH_SHARING else cores()
    # A few chunks for each thread even out their differences.
    wanted = max(seconds / _CHUNK_SECONDS, min(seconds / _WORTH_SHARING, 4 * threads))
    pieces = max(min(wanted, count / least), count / most)
    size = math.ceil(count / (threads * math.ceil(pieces / threads)))
    starts = range(0, count, size)
    unclaimed = iter(starts)
    results: dict[int, T] = {}
    deadline = _thread.deadline

    def drain() -> None:
        with Allowance(deadline, alone=True):
            for start in unclaimed:
                expect(seconds)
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
