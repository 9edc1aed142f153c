"""A database in the process that writes to it."""

import logging
import math
import os
import resource
import sqlite3
import threading
import time
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from nearkin.errors import DataLoss, Unavailable
from nearkin_server.storage import files
from nearkin_server.storage.changes import Counter
from nearkin_server.storage.database import Execute
from nearkin_server.storage.sqlite import read_only
from nearkin_server.storage.sqlite.common import (
    DESCRIPTORS_EACH,
    SUCCESSOR,
    WAL,
    WAL_INDEX,
    beside,
    translated,
)

logger = logging.getLogger(__name__)

# Of the process's limit. The rest is for sockets, and for the program that embeds the engine.
_SHARE_OF_DESCRIPTORS = 0.25
# A write-ahead log above this size is started afresh, whoever is reading it.
_MOST_WAL_BYTES = 64 << 20
_WAL_CHECK_SECONDS = 0.1
# How long readers in other processes get to finish: before that, and before mere tidying.
_STALLED_SECONDS = 1
_TIDY_WAIT_SECONDS = 0.05
_BUSY_SECONDS = 5
_FORK_WAIT_SECONDS = 0.05
# The last statement opens the write-ahead log and its index.
_SETTINGS = """
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = FULL;
    PRAGMA fullfsync = ON;
    PRAGMA secure_delete = OFF;
    PRAGMA journal_size_limit = 33554432;
    PRAGMA schema_version;
"""


class Sqlite:
    """A database in one file. It connects when it is used, and gives its connection up when
    others need the descriptors, so that a process can have any number of these."""

    def __init__(self, path: Path, create: bool = False, counter: Counter | None = None) -> None:
        """`counter` is changed after each commit, for the readers in other processes."""
        self.name = str(path)
        self._path = path.absolute()
        self._counter = counter
        self._wal_checked = -math.inf
        self._lock = threading.Lock()
        self._connection: sqlite3.Connection | None = None
        self._is_closed = False
        self._last_use = time.monotonic()
        if create:  # SQLite gives its other files the permissions of this one
            os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o600))
        with self._lock, translated(self.name):
            self._connect(create)

    @contextmanager
    def transaction(self, lock: str | None = None) -> Iterator[Execute]:
        with self._lock, translated(self.name):
            if lock and time.monotonic() > self._wal_checked + _WAL_CHECK_SECONDS:
                self._bound_wal()
            try:
                self._execute("BEGIN IMMEDIATE" if lock else "BEGIN")
                yield self._execute
                self._execute("COMMIT")
            finally:
                if lock:  # A commit that reports a failure may have taken effect.
                    self._announce()
                if self._connection and self._connection.in_transaction:
                    self._execute("ROLLBACK")

    def query(self, statement: str, /, *parameters: Any) -> Sequence[tuple[Any, ...]]:
        with self._lock, translated(self.name):
            return self._execute(statement, *parameters)

    def create_tables(self, statements: Sequence[str]) -> None:
        with self.transaction("tables") as execute:
            for statement in statements:
                execute(statement)

    def reclaim(self) -> None:
        with self._lock, translated(self.name):
            try:
                self._connect().executescript("PRAGMA incremental_vacuum")
                self._empty_wal("TRUNCATE", _TIDY_WAIT_SECONDS)
                # Each idle collection would otherwise keep up to 2 MB of cached pages.
                self._execute("PRAGMA shrink_memory")
            finally:
                self._announce()

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._disconnect()

    def _announce(self) -> None:
        if self._counter:
            self._counter.change()

    def _bound_wal(self) -> None:
        """SQLite cannot start its write-ahead log afresh while another process reads from it, so
        one that has stalled in a transaction would let it fill the disk. That process is left
        behind with the old files, and this one goes on with a copy."""
        self._connect()
        self._wal_checked = time.monotonic()
        is_large = beside(self._path, WAL).stat().st_size > _MOST_WAL_BYTES
        if not is_large or self._empty_wal("RESTART", _STALLED_SECONDS):
            return
        logger.warning("a reader of %s has stalled, and is left with the old files", self.name)
        draft = beside(self._path, "-draft")
        try:
            draft.unlink(missing_ok=True)
            draft.touch(0o600)
            self._execute("VACUUM INTO ?", str(draft))
            files.sync(draft)
            self._disconnect()
            draft.replace(beside(self._path, SUCCESSOR))
        finally:
            draft.unlink(missing_ok=True)

    def _empty_wal(self, mode: str, seconds: float) -> bool:
        """Whether its readers finished within the time, so that it could be done."""
        self._execute(f"PRAGMA busy_timeout = {seconds * 1000:.0f}")
        try:
            [(is_busy, _, _)] = self._execute(f"PRAGMA wal_checkpoint({mode})")
        finally:
            self._execute(f"PRAGMA busy_timeout = {_BUSY_SECONDS * 1000}")
        return not is_busy

    def _connect(self, create: bool = False) -> sqlite3.Connection:
        """The connection, which is made if there is none. The caller holds the lock."""
        self._last_use = time.monotonic()
        if self._connection:
            return self._connection
        if self._is_closed:
            raise Unavailable(f"{self.name} is closed")
        self._take_successor()
        if not self._path.exists():
            raise DataLoss(f"{self.name} is missing")
        self._disconnect_idle()
        with read_only.all_closed():
            connection = sqlite3.connect(
                self._path, timeout=_BUSY_SECONDS, isolation_level=None, check_same_thread=False
            )
            try:
                if create:
                    # Smaller pages would save a small commit little, and cost a load much.
                    connection.executescript(
                        "PRAGMA page_size = 16384; PRAGMA auto_vacuum = INCREMENTAL"
                    )
                connection.executescript(_SETTINGS)
            except BaseException:
                connection.close()
                raise
            self._connection = connection
            _connected[id(self)] = self
        return connection

    def _take_successor(self) -> None:
        """Put a copy in the database's place. A crash after any step leaves the copy whole.

        The database goes first, by which a reader can tell that its files did not belong together.
        """
        successor = beside(self._path, SUCCESSOR)
        if successor.exists():
            files.sync(self._path.parent)
            for suffix in ("", WAL, WAL_INDEX):
                beside(self._path, suffix).unlink(missing_ok=True)
            files.sync(self._path.parent)
            successor.replace(self._path)
            files.sync(self._path.parent)

    def _disconnect(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            connection.close()
        _connected.pop(id(self), None)

    @staticmethod
    def _disconnect_idle() -> None:
        """Make room for one more connection, at the cost of those that were used longest ago."""
        limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        most = limit * _SHARE_OF_DESCRIPTORS / DESCRIPTORS_EACH
        if limit == resource.RLIM_INFINITY or len(_connected) < most:
            return
        databases = [database for ref in _connected.valuerefs() if (database := ref())]
        for database in sorted(databases, key=lambda database: database._last_use):
            # One that is in use is passed over, since its user may be waiting for this thread.
            if len(_connected) >= most and database._lock.acquire(blocking=False):
                try:
                    database._disconnect()
                finally:
                    database._lock.release()

    def _execute(self, statement: str, /, *parameters: Any) -> Sequence[tuple[Any, ...]]:
        return self._connect().execute(statement, parameters).fetchall()


_connected = weakref.WeakValueDictionary[int, Sqlite]()


def _disconnect_before_fork() -> None:
    """No connection may cross a fork. SQLite keeps its locks for each process, so a child would
    believe that it held its parent's, even in connections that it made itself."""
    while True:
        read_only.lock.acquire()  # From here on, no connection is made.
        for database in [database for ref in _connected.valuerefs() if (database := ref())]:
            if not database._lock.acquire(timeout=_FORK_WAIT_SECONDS):
                break  # Its user may be waiting to make another connection.
            try:
                database._disconnect()
            finally:
                database._lock.release()
        else:
            read_only.close_all()
            return
        read_only.lock.release()
        time.sleep(_FORK_WAIT_SECONDS / 10)


os.register_at_fork(
    before=_disconnect_before_fork,
    after_in_parent=read_only.lock.release,
    after_in_child=read_only.lock.release,
)
