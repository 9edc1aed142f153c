"""Polling many shards, of which most are idle, at a cost that does not grow with those."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Generic, TypeVar

T = TypeVar("T")

#: In each period, this many members are asked whether they have stopped being idle.
POLL_SECONDS = 0.1
_ASKED_AT_ONCE = 100


class ActiveSet(Generic[T]):
    """Some members, and those of them that may have work to do. Any thread may use it.

    The idle ones are asked in turn, a few at a time. So the paths that give a member work need not
    report it, and with the most collections that a server allows, it is noticed within a second.
    """

    def __init__(self, is_idle: Callable[[T], bool]) -> None:
        """`is_idle` is called under a lock, so it must be quick and take none itself."""
        self._is_idle = is_idle
        self._members = deque[T]()
        self._active: list[T] = []
        self._asked_at = -math.inf
        self._lock = threading.Lock()

    def add(self, member: T) -> None:
        with self._lock:
            self._members.append(member)
        self.activate(member)

    def remove(self, member: T) -> None:
        with self._lock:
            if member in self._members:
                self._members.remove(member)
            self._active = [other for other in self._active if other is not member]

    def activate(self, member: T) -> None:
        """Spare a member the wait for its turn."""
        with self._lock:
            if member not in self._active and member in self._members:
                self._active = [*self._active, member]

    def active(self) -> Sequence[T]:
        with self._lock:
            if (now := time.monotonic()) >= self._asked_at + POLL_SECONDS:
                self._asked_at = now
                asked = dict.fromkeys([*self._active, *islice(self._members, _ASKED_AT_ONCE)])
                self._members.rotate(-_ASKED_AT_ONCE)
                self._active = [member for member in asked if not self._is_idle(member)]
            return self._active
