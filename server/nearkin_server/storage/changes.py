"""The file by which the writer tells other processes that a database has changed.

It holds one number for the catalogue and one for each log, and every process maps it. The writer
changes a database's number after each commit, before it acknowledges anything. A reader notes the
number, then reads the database, and need not do so again while the number stays as it is.

A writer that is killed between its commit and the change has acknowledged nothing. The next one
changes every number as it starts, before it can answer a retry. Numbers are only compared for
equality, and each writer counts from a random one, so the file need not survive a power cut.
"""

import itertools
import mmap
import os
import secrets
from contextlib import suppress
from pathlib import Path

import xxhash

# Logs that share a number only cause each other's readers a query now and then.
_COUNTERS = 1024
_BYTES = 8 * _COUNTERS
#: What every counter reads while there is no file, since no writer of this format has come yet.
_ABSENT = -1


class Changes:
    """The counters of one directory. A `Directory` makes it, and any thread may use it."""

    def __init__(self, path: Path, writable: bool) -> None:
        self._path = path
        self._numbers: memoryview | None = None
        self._inode: int | None = None
        if not writable:
            self.map_again()
            return
        self._next = itertools.count(secrets.randbits(62))
        # It is never replaced or cut short, since readers have it mapped.
        with os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+b") as file:
            file.write(next(self._next).to_bytes(8, "little") * _COUNTERS)
            file.flush()
            self._numbers = memoryview(mmap.mmap(file.fileno(), _BYTES)).cast("q")

    def counter(self, uid: str | None) -> "Counter":
        """That of a collection's log, or for None that of the catalogue."""
        if uid is None:
            return Counter(self, 0)
        return Counter(self, 1 + xxhash.xxh3_64_intdigest(uid.encode()) % (_COUNTERS - 1))

    def read(self, place: int) -> int:
        if self._numbers is None:
            self.map_again()
        numbers = self._numbers
        return _ABSENT if numbers is None else numbers[place]

    def change(self, place: int) -> None:
        if numbers := self._numbers:  # A write that comes after the close commits nothing.
            numbers[place] = next(self._next)

    def map_again(self) -> bool:
        """For a reader: map the file if it is new. Returns whether it has taken another's place,
        as it does when the whole directory is replaced."""
        before = self._inode
        with suppress(FileNotFoundError):
            status = self._path.stat()
            if status.st_ino != self._inode and status.st_size >= _BYTES:
                with self._path.open("rb") as file:
                    mapped = mmap.mmap(file.fileno(), _BYTES, access=mmap.ACCESS_READ)
                self._numbers, self._inode = memoryview(mapped).cast("q"), status.st_ino
        return before not in (None, self._inode)

    def close(self) -> None:
        self._numbers = self._inode = None


class Counter:
    """The number of one database."""

    def __init__(self, changes: Changes, place: int) -> None:
        self._changes, self._place = changes, place

    def read(self) -> int:
        return self._changes.read(self._place)

    def change(self) -> None:
        self._changes.change(self._place)
