"""The transactional store that the catalogue and the log are written against, and SQLite's."""

import os
import sqlite3
import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, Protocol

import xxhash

from nearkin.errors import DataLoss, NearkinError, ResourceExhausted, Unavailable


class Execute(Protocol):
    def __call__(self, statement: str, /, *parameters: Any) -> Sequence[tuple[Any, ...]]:
        """Run a statement with `?` placeholders, and return its rows."""


class Database(Protocol):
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


class Sqlite:
    def __init__(self, path: Path, create: bool = False) -> None:
        self.name = str(path)
        self._lock = threading.Lock()
        if create:  # SQLite gives its other files the permissions of this one
            os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o600))
        elif not path.exists():
            raise DataLoss(f"{path} is missing")
        with self._translated():
            self._connection = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
            try:
                self._connection.executescript(
                    (
                        "PRAGMA page_size = 16384; PRAGMA auto_vacuum = INCREMENTAL;"
                        if create
                        else ""
                    )
                    + """
                    PRAGMA journal_mode = WAL;
                    PRAGMA synchronous = FULL;
                    PRAGMA fullfsync = ON;
                    PRAGMA secure_delete = OFF;
                    PRAGMA journal_size_limit = 33554432;
                    """
                )
            except BaseException:
                self._connection.close()
                raise

    @contextmanager
    def transaction(self, lock: str | None = None) -> Iterator[Execute]:
        with self._lock, self._translated():
            self._execute("BEGIN IMMEDIATE" if lock else "BEGIN")
            try:
                yield self._execute
                self._execute("COMMIT")
            finally:
                if self._connection.in_transaction:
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
            self._connection.executescript(
                "PRAGMA incremental_vacuum; PRAGMA wal_checkpoint(TRUNCATE);"
            )

    def close(self) -> None:
        with self._lock:
            self._connection.close()

    def _execute(self, statement: str, /, *parameters: Any) -> Sequence[tuple[Any, ...]]:
        return self._connection.execute(statement, parameters).fetchall()

    @contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.ProgrammingError as error:
            raise Unavailable(f"{self.name} is closed") from error
        except sqlite3.Error as error:
            raise self._explained(error) from error
        except UnicodeDecodeError as error:  # SQLite's message quotes the damage
            raise DataLoss(f"{self.name} is damaged") from error

    def _explained(self, error: sqlite3.Error) -> NearkinError:
        code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & 0xFF
        if code in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CANTOPEN):
            return ResourceExhausted(f"{self.name} cannot be written; is the disk full? ({error})")
        if code in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED, sqlite3.SQLITE_READONLY):
            return Unavailable(f"{self.name} cannot be used: {error}")
        return DataLoss(f"{self.name} is damaged: {error}")
