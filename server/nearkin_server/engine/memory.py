"""The memory that a server allows itself."""

import ctypes
from collections.abc import Callable
from pathlib import Path

import psutil
import pyarrow

from nearkin.errors import ResourceExhausted

# The rest is for reads, for index builds and for the pages of mapped files.
_SHARE_OF_LIMIT = 0.8
# A write is held as a message, as columns, as a log entry and as a segment.
_COPIES_OF_A_WRITE = 4


def system_limit(root: Path = Path("/")) -> int:
    """The machine's memory, or the least limit on this process's cgroup and those above it."""
    limits = [psutil.virtual_memory().total]
    memberships = root / "proc/self/cgroup"
    for line in memberships.read_text().splitlines() if memberships.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        base = root / "sys/fs/cgroup" / ("memory" if controllers else "")
        for level in (Path(group), *Path(group).parents):
            file = (
                base
                / level.relative_to("/")
                / ("memory.limit_in_bytes" if controllers else "memory.max")
            )
            if file.exists() and (text := file.read_text().strip()).isdecimal():
                limits.append(int(text))
    return int(min(limits))


def release_freed() -> None:
    """Allocators keep what a load has freed, and it would count against the budget."""
    pyarrow.default_memory_pool().release_unused()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # only glibc has it
        trim(0)


class MemoryBudget:
    """Counts the memory that the kernel cannot take back: all but the pages of mapped files."""

    def __init__(self, limit: int | None = None, elsewhere: Callable[[], int] = int) -> None:
        """`elsewhere` tells the most that another node uses, since a write may go to any."""
        self._elsewhere = elsewhere
        self.limit = limit or int(_SHARE_OF_LIMIT * system_limit())
        self._process = psutil.Process()

    def used(self) -> int:
        memory = self._process.memory_info()
        return int(memory.rss - getattr(memory, "shared", 0))

    def spare(self) -> float:
        return max(self.limit - self.used(), 0)

    def admit(self, write_bytes: int) -> None:
        if (
            used := max(self.used(), self._elsewhere())
        ) + _COPIES_OF_A_WRITE * write_bytes > self.limit:
            raise ResourceExhausted(
                f"the write would exceed the memory budget: {used >> 20:,} of "
                f"{self.limit >> 20:,} MiB are in use; delete rows or raise --memory"
            )
