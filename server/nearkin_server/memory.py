"""The memory that a server allows itself."""

import ctypes
import math
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

import psutil
import pyarrow

from nearkin.core.columns import Column
from nearkin.errors import ResourceExhausted
from nearkin_server import cgroups

# The rest is for reads, for index builds and for the pages of mapped files.
_SHARE_OF_LIMIT = 0.8
# A write is held as a message, as columns, as a log entry and as a segment.
_COPIES_OF_A_WRITE = 4
# A reply is held as columns and as a message, and twice more while it is encoded.
_COPIES_OF_A_READ = 4
# A read up to this size goes on above the budget. That covers a page of rows.
_SMALL_READ_BYTES = 8 << 20
# Freed memory is given back before a refusal, but no more often than this.
_RELEASE_SECONDS = 0.5
_READING_SECONDS = 0.02


def system_limit(root: Path = Path("/")) -> int:
    """The machine's memory, or the least limit on this process's cgroup and those above it."""
    limits = [psutil.virtual_memory().total]
    for directory in cgroups.directories("memory", root):
        for file in (directory / "memory.max", directory / "memory.limit_in_bytes"):
            if file.exists() and (text := file.read_text().strip()).isdecimal():
                limits.append(int(text))
    return int(min(limits))


def release_freed() -> None:
    """Allocators keep what a load has freed, and it would count against the budget."""
    pyarrow.default_memory_pool().release_unused()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # only glibc has it
        trim(0)


class _Usage(ctypes.Structure):
    """macOS's `rusage_info_v0`."""

    _fields_ = (
        ("uuid", ctypes.c_uint8 * 16),
        ("earlier_figures", ctypes.c_uint64 * 7),
        ("phys_footprint", ctypes.c_uint64),
        ("later_figures", ctypes.c_uint64 * 2),
    )


def _footprint_on_macos() -> int:
    """psutil tells only the resident size there, which includes the pages of mapped files."""
    usage, version = _Usage(), 0
    if ctypes.CDLL(None, use_errno=True).proc_pid_rusage(os.getpid(), version, ctypes.byref(usage)):
        raise OSError(ctypes.get_errno(), "the memory in use cannot be read")
    return int(usage.phys_footprint)


class Peers(Protocol):
    """The other processes of a server, which share its budget."""

    #: All of the server's processes, with this one.
    count: int

    def memory_of_others(self) -> int:
        """What they use, and have reserved for reads."""

    def tell_memory(self, size: int) -> None:
        """Tell them the same of this process."""


class MemoryBudget:
    """Counts the memory that the kernel cannot take back: all but the pages of mapped files.

    An engine has one, which any thread may use.
    """

    def __init__(self, limit: int | None = None, elsewhere: Callable[[], int] = int) -> None:
        """`elsewhere` tells the most that another node uses, since a write may go to any."""
        self._elsewhere = elsewhere
        self.limit = limit or int(_SHARE_OF_LIMIT * system_limit())
        #: Set if the server has several workers.
        self.peers: Peers | None = None
        self._process = psutil.Process()
        self._next_release = 0.0
        #: The memory in use when a write last read it, and what writes have been granted since.
        self._estimate, self._read_at = 0, -math.inf
        #: The bytes that each running read will take.
        self._reads = weakref.WeakKeyDictionary[Reservation, int]()
        self._reserving = threading.Lock()
        _budgets[id(self)] = self

    @property
    def processes(self) -> int:
        """How many hold a copy of whatever cannot be mapped."""
        return self.peers.count if self.peers else 1

    def used(self) -> int:
        return self._own() + (self.peers.memory_of_others() if self.peers else 0)

    def tell_peers(self) -> None:
        if self.peers:
            with self._reserving:
                self.peers.tell_memory(self._own() + sum(self._reads.values()))

    def _own(self) -> int:
        if sys.platform == "darwin":
            return _footprint_on_macos()
        memory = self._process.memory_info()
        return int(memory.rss - memory.shared)

    def is_exceeded(self) -> bool:
        return self._used_before(0) > self.limit

    def spare(self) -> float:
        return max(self.limit - self.used(), 0)

    def admit(self, write_bytes: int) -> None:
        """Refuse a write that there is no room for."""
        # Each further worker holds its rows too, until they are in a file.
        needed, now = (_COPIES_OF_A_WRITE + self.processes - 1) * write_bytes, time.monotonic()
        # Asking the kernel takes a good part of a small write's time, so one reading serves many.
        if now > self._read_at + _READING_SECONDS or self._estimate + needed > self.limit:
            self._estimate, self._read_at = self._used_before(needed), now
        used = max(self._estimate, self._elsewhere())
        if used + needed > self.limit:
            raise ResourceExhausted(
                f"the write would exceed the memory budget: {used >> 20:,} of "
                f"{self.limit >> 20:,} MiB are in use; delete rows or raise --memory"
            )
        self._estimate += needed

    def reserve(self, reservation: "Reservation", read_bytes: int) -> None:
        needed = _COPIES_OF_A_READ * read_bytes
        with self._reserving:
            reserved = sum(self._reads.values())
            used = self._used_before(reserved + needed) + reserved
            if used + needed > self.limit:
                raise ResourceExhausted(
                    f"the read needs {needed >> 20:,} MiB, and would exceed the memory budget: "
                    f"{used >> 20:,} of {self.limit >> 20:,} MiB are in use; ask for fewer rows "
                    "or fields, or raise --memory"
                )
            self._reads[reservation] = needed
        self.tell_peers()

    def _used_before(self, needed: int) -> int:
        """The memory in use, without what has been freed if that would make a difference."""
        used = self.used()
        if used + needed <= self.limit or time.monotonic() < self._next_release:
            return used
        release_freed()
        self._next_release = time.monotonic() + _RELEASE_SECONDS
        return self.used()


class Reservation:
    """Room for a large read, which other reads cannot have for as long as this object lives."""


class _ReservedColumns(dict[str, Column]):
    """Columns that keep their reservation alive for as long as they are."""

    reservation: Reservation


def within_budget(size: int, read: Callable[[], dict[str, Column]]) -> dict[str, Column]:
    """Read columns of this size, if there is room. They keep it until their reader is done.

    A budget bounds its whole process, so a large read must fit in that of every engine there.
    """
    if size <= _SMALL_READ_BYTES:
        return read()
    reservation = Reservation()
    for budget in _live_budgets():
        budget.reserve(reservation, size)
    columns = _ReservedColumns(read())
    columns.reservation = reservation
    return columns


def may_keep() -> bool:
    """Whether a large result that has just been computed may stay in a cache.

    It counts as in use already. If that exceeds a budget, it is to serve only the present call.
    """
    return not any(budget.is_exceeded() for budget in _live_budgets())


def _live_budgets() -> list[MemoryBudget]:
    return [budget for reference in _budgets.valuerefs() if (budget := reference())]


_budgets = weakref.WeakValueDictionary[int, MemoryBudget]()
os.register_at_fork(after_in_child=_budgets.clear)  # They would measure the parent.
