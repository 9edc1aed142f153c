"""Shared memory in which each process of a server shows the others what it has taken."""

import mmap
import os
import tempfile
from typing import get_args

import numpy as np

from nearkin_server.service.backlog import Backlog
from nearkin_server.service.methods import Pool

_MEMORY, _BYTES = 0, 1
_COLUMNS = {pool: column for column, pool in enumerate(get_args(Pool), 2)}
_WIDTH = 2 + len(_COLUMNS)


class Board(Backlog):
    """One process's view of the board: the server's backlog, and its memory budget's `Peers`.

    Each process writes only its own row, so there is no lock for a dead one to keep. Processes
    that race can pass a limit by one call each.
    """

    def __init__(self, descriptor: int, number: int) -> None:
        super().__init__()
        self.descriptor = descriptor
        self._rows = np.frombuffer(mmap.mmap(descriptor, 0), np.int64).reshape(-1, _WIDTH)
        self._own = self._rows[number]
        self.count = len(self._rows)

    @classmethod
    def create(cls, count: int) -> "Board":
        """The board of the first of so many processes, which must close its descriptor."""
        # A Python that was built for an old glibc, as conda's is, has no `os.memfd_create`.
        with tempfile.TemporaryFile(dir="/dev/shm") as file:
            file.truncate(count * _WIDTH * 8)
            return cls(os.dup(file.fileno()), 0)

    def clear(self, number: int) -> None:
        """Give back what a process that has ended had taken."""
        self._rows[number] = 0

    def add(self, pool: Pool, calls: int, size: int) -> None:
        super().add(pool, calls, size)
        self._own[_COLUMNS[pool]], self._own[_BYTES] = self.calls[pool], self.bytes

    def server_calls(self, pool: Pool) -> int:
        return self._total(_COLUMNS[pool])

    def server_bytes(self) -> int:
        return self._total(_BYTES)

    def memory_of_others(self) -> int:
        return self._total(_MEMORY) - int(self._own[_MEMORY])

    def tell_memory(self, size: int) -> None:
        self._own[_MEMORY] = size

    def _total(self, column: int) -> int:
        return int(sum(self._rows[:, column].tolist()))
