"""The files of a database, and SQLite's errors as ours."""

import errno
import os
import resource
import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from nearkin.errors import DataLoss, NearkinError, ResourceExhausted, Unavailable

#: What the names of a database's write-ahead log, and of that log's index, end in.
WAL, WAL_INDEX = "-wal", "-shm"
#: That of a whole copy, which is about to take the place of all three.
SUCCESSOR = "-next"
#: A connection holds the database, its write-ahead log and that log's index.
DESCRIPTORS_EACH = 3


def beside(database: Path, suffix: str) -> Path:
    return database.with_name(database.name + suffix)


@contextmanager
def translated(name: str) -> Iterator[None]:
    try:
        yield
    except sqlite3.Error as error:
        raise _explained(name, error) from error
    except UnicodeDecodeError as error:  # SQLite's message quotes the damage
        raise DataLoss(f"{name} is damaged") from error


def _explained(name: str, error: sqlite3.Error) -> NearkinError:
    code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & 0xFF
    if code == sqlite3.SQLITE_CANTOPEN and _lacks_descriptors():
        limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        return ResourceExhausted(
            f"{name} cannot be opened: too many open files; the limit is {limit:,} (ulimit -n)"
        )
    if code in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CANTOPEN):
        return ResourceExhausted(f"{name} cannot be written; is the disk full? ({error})")
    if code in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED, sqlite3.SQLITE_READONLY):
        return Unavailable(f"{name} cannot be used: {error}")
    return DataLoss(f"{name} is damaged: {error}")


def _lacks_descriptors() -> bool:
    """SQLite does not tell why it could not open a file."""
    with ExitStack() as opened:
        try:
            for _ in range(DESCRIPTORS_EACH):
                opened.callback(os.close, os.open(os.devnull, os.O_RDONLY))
        except OSError as error:
            return error.errno in (errno.EMFILE, errno.ENFILE)
    return False
