"""The transactional store that the catalogue and the log are written against, and SQLite's."""

import errno
import os
import resource
import sqlite3
import threading
import time
import weakref
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any, Protocol

import xxhash

from nearkin.errors import DataLoss, NearkinError, ResourceExhausted, Unavailable


class Execute(Protocol):
    """Runs the statements of one transaction."""

    def __call__(self, statement: str, /, *parameters: Any) -> Sequence[tuple[Any, ...]]:
        """Run a statement with `?` placeholders, and return its rows."""


class Database(Protocol):
    """SQLite on one node, and PostgreSQL on a cluster. Any thread may use it."""

    #: Names it in errors.
    name: str

    def transaction(self, lock: str | None = None) -> AbstractContextManager[Execute]:
        """A consistent read; or, given a lock, a write that is durable when the block ends.

        Writers with the same lock take turns.
        """

    def query(self, statement: str, /, *parameters: Any) -> Sequence[tuple[Any, ...]]:
        """Run one statement on its own."""

    def create_tables(self, statements: Sequence[str]) -> None: ...

    def reclaim(self) -> None:
        """Give the space of deleted rows back."""

    def close(self) -> None: ...


def checksum(data: Any) -> str:
    return xxhash.xxh3_64_hexdigest(data)


# A connection holds the database, its write-ahead log and that log's index.
_DESCRIPTORS_EACH = 3
# Of the process's limit. The rest is for sockets, and for the program that embeds the engine.
_SHARE_OF_DESCRIPTORS = 0.25


class Sqlite:
    """A database in one file. It connects when it is used, and gives its connection up when
    others need the descriptors, so that a process can have any number of these."""

    def __init__(self, path: Path, create: bool = False) -> None:
        self.name = str(path)
        self._path = path.absolute()
        self._lock = threading.Lock()
        self._connection: sqlite3.Connection | None = None
        self._is_closed = False
        self._last_use = time.monotonic()
        if create:  # SQLite gives its other files the permissions of this one
            os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o600))
        with self._lock, self._translated():
            self._connect(create)

    @contextmanager
    def transaction(self, lock: str | None = None) -> Iterator[Execute]:
        with self._lock, self._translated():
            try:
                self._execute("BEGIN IMMEDIATE" if lock else "BEGIN")
                yield self._execute
                self._execute("COMMIT")
            finally:
                if self._connection and self._connection.in_transaction:
                    self._execute("ROLLBACK")

    def query(self, statement: str, /, *parameters: Any) -> Sequence[tuple[Any, ...]]:
        with self._lock, self._translated():
            return self._execute(statement, *parameters)

    def create_tables(self, statements: Sequence[str]) -> None:
        with self.transaction("tables") as execute:
            for statement in statements:
                execute(statement)

    def reclaim(self) -> None:
        with self._lock, self._translated():
            self._connect().executescript(
                "PRAGMA incremental_vacuum; PRAGMA wal_checkpoint(TRUNCATE);"
            )

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._disconnect()

    def _connect(self, create: bool = False) -> sqlite3.Connection:
        """The connection, which is made if there is none. The caller holds the lock."""
        self._last_use = time.monotonic()
        if self._connection:
            return self._connection
        if self._is_closed:
            raise Unavailable(f"{self.name} is closed")
        if not self._path.exists():
            raise DataLoss(f"{self.name} is missing")
        self._disconnect_idle()
        connection = sqlite3.connect(self._path, isolation_level=None, check_same_thread=False)
        try:
            if create:
                # Smaller pages would save a small commit little, and cost a load much.
                connection.executescript(
                    "PRAGMA page_size = 16384; PRAGMA auto_vacuum = INCREMENTAL"
                )
            connection.executescript(
                """
                PRAGMA journal_mode = WAL;
                PRAGMA synchronous = FULL;
                PRAGMA fullfsync = ON;
                PRAGMA secure_delete = OFF;
                PRAGMA journal_size_limit = 33554432;
                """
            )
        except BaseException:
            connection.close()
            raise
        self._connection = connection
        _connected[id(self)] = self
        return connection

    def _disconnect(self) -> None:
        _connected.pop(id(self), None)
        connection, self._connection = self._connection, None
        if connection:
            connection.close()

    @staticmethod
    def _disconnect_idle() -> None:
        """Make room for one more connection, at the cost of those that were used longest ago."""
        limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        most = limit * _SHARE_OF_DESCRIPTORS / _DESCRIPTORS_EACH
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

    @contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            raise self._explained(error) from error
        except UnicodeDecodeError as error:  # SQLite's message quotes the damage
            raise DataLoss(f"{self.name} is damaged") from error

    def _explained(self, error: sqlite3.Error) -> NearkinError:
        code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & 0xFF
        if code == sqlite3.SQLITE_CANTOPEN and _lacks_descriptors():
            limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
            return ResourceExhausted(
                f"{self.name} cannot be opened: too many open files; the limit is {limit:,} "
                "(ulimit -n)"
            )
        if code in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CANTOPEN):
            return ResourceExhausted(f"{self.name} cannot be written; is the disk full? ({error})")
        if code in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED, sqlite3.SQLITE_READONLY):
            return Unavailable(f"{self.name} cannot be used: {error}")
        return DataLoss(f"{self.name} is damaged: {error}")


def _lacks_descriptors() -> bool:
    """SQLite does not tell why it could not open a file."""
    with ExitStack() as opened:
        try:
            for _ in range(_DESCRIPTORS_EACH):
                opened.callback(os.close, os.open(os.devnull, os.O_RDONLY))
        except OSError as error:
            return error.errno in (errno.EMFILE, errno.ENFILE)
    return False


_connected = weakref.WeakValueDictionary[int, Sqlite]()
# A child that closed its parent's connection could remove a write-ahead log that is in use.
os.register_at_fork(after_in_child=_connected.clear)
