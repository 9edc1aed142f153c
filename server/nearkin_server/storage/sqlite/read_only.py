"""A database in a process that only reads it, and creates or changes no file.

SQLite reads a database in WAL mode without writing only if its write-ahead log and that log's
index both exist. So there are three ways to read one:

- *Locked*, as SQLite does it, while the writer is connected or after it has been killed.
- *Immutable*, without locks, when the writer has left it whole in its one file.
- *Copied* to a temporary place, when it has a log but no index, as backup tools may leave it.

A writer may come at any moment, so a read without locks counts only if none has when it is over.
"""

import shutil
import sqlite3
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple, NoReturn

from nearkin.errors import DataLoss, FailedPrecondition, Unavailable
from nearkin_server.storage.changes import Counter
from nearkin_server.storage.database import Execute
from nearkin_server.storage.sqlite.common import SUCCESSOR, WAL, WAL_INDEX, beside, translated

_CONNECTIONS_KEPT = 8
# A writer that connects, recovers or disconnects is waited for so long.
_PATIENCE_SECONDS = 2
_PAUSE_SECONDS = 0.001
# What SQLite answers meanwhile.
_PASSING = (
    sqlite3.SQLITE_BUSY,
    sqlite3.SQLITE_CANTOPEN,
    sqlite3.SQLITE_READONLY,
    sqlite3.SQLITE_PROTOCOL,
)

#: Held while any read-only connection is in use, and while a writable one is made.
lock = threading.Lock()

_Way = Literal["locked", "immutable", "copied"]


class _Files(NamedTuple):
    """How a database is found on the disk. A read is good if this is the same after it."""

    path: Path
    inode: int
    way: _Way
    #: The database's counter, unless SQLite's own locks guard the read.
    counter: int | None


class ReadOnlySqlite:
    """Follows a `Sqlite` of another process, or of none. Any thread may use it.

    Each statement stands alone, in a transaction too, so that the writer's log is held for
    no longer than that. None sees an earlier state than the last, which is all that `Log` needs.
    """

    def __init__(self, path: Path, counter: Counter) -> None:
        self.name = str(path)
        self._counter = counter
        self._path = path = path.absolute()
        self._wal, self._wal_index = beside(path, WAL), beside(path, WAL_INDEX)
        self._successor = beside(path, SUCCESSOR)

    @contextmanager
    def transaction(self, lock: str | None = None) -> Iterator[Execute]:
        if lock:
            self._refuse()
        yield self.query

    def query(self, statement: str, /, *parameters: Any) -> Sequence[tuple[Any, ...]]:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while True:
            is_last = time.monotonic() > deadline
            with lock, translated(self.name):
                rows = self._try(statement, parameters, is_last)
            if rows is not None:
                return rows
            if is_last:
                raise Unavailable(f"{self.name} cannot be read while it keeps being replaced")
            time.sleep(_PAUSE_SECONDS)

    def create_tables(self, statements: Sequence[str]) -> None:
        self._refuse()

    def reclaim(self) -> None:
        self._refuse()

    def close(self) -> None:
        with lock:
            _close(self)

    def _refuse(self) -> NoReturn:
        raise FailedPrecondition(f"{self.name} is open only for reading")

    def _try(
        self, statement: str, parameters: Sequence[Any], is_last: bool
    ) -> Sequence[tuple[Any, ...]] | None:
        """The rows; or None if a writer has come or gone meanwhile."""
        files = _kept[self][0] if self in _kept else self._find()
        try:
            rows = self._connection(files).execute(statement, parameters).fetchall()
        except (sqlite3.Error, UnicodeDecodeError, FileNotFoundError) as error:
            _close(self)
            is_passing = getattr(error, "sqlite_errorcode", 0) & 0xFF in _PASSING
            if files != self._find() or (is_passing and not is_last):
                return None
            if is_passing:
                raise Unavailable(f"{self.name} cannot be read: {error}") from None
            raise
        is_locked = files.way == "locked"
        if (is_locked and _inode(self._path) == files.inode) or self._find() == files:
            return rows
        _close(self)
        return None

    def _find(self) -> _Files:
        # The successor is renamed in one step, so one of these three looks must find a file.
        for path in (self._path, self._successor, self._path):
            if (inode := _inode(path)) is not None:
                break
        else:
            raise DataLoss(f"{self.name} is missing")
        way: _Way = "immutable"
        if path is self._path:
            with suppress(FileNotFoundError):
                is_empty = not self._wal.stat().st_size
                if self._wal_index.exists():
                    return _Files(path, inode, "locked", None)
                way = "immutable" if is_empty else "copied"
        # The counter is read last. A writer that has come and gone has changed it by now.
        return _Files(path, inode, way, self._counter.read())

    def _connection(self, files: _Files) -> sqlite3.Connection:
        if self not in _kept:
            if len(_kept) >= _CONNECTIONS_KEPT:
                _close(next(iter(_kept)))
            if files.way == "copied":
                connection = self._connect_to_copy()
            else:
                how = "readonly_shm=1" if files.way == "locked" else "immutable=1"
                connection = _connect(files.path, f"mode=ro&{how}")
            _kept[self] = files, connection
        return _kept[self][1]

    def _connect_to_copy(self) -> sqlite3.Connection:
        """The copy has no name once it is open, and so goes with the connection."""
        with tempfile.TemporaryDirectory(prefix="nearkin-") as directory:
            copy = Path(shutil.copyfile(self._path, Path(directory) / self._path.name))
            shutil.copyfile(self._wal, beside(copy, WAL))
            connection = _connect(copy, "mode=ro")
            connection.execute("PRAGMA schema_version").fetchall()
        return connection


def _connect(path: Path, options: str) -> sqlite3.Connection:
    uri = f"{path.as_uri()}?{options}"
    return sqlite3.connect(uri, timeout=0, isolation_level=None, check_same_thread=False, uri=True)


#: The connections that were made last. The caller of each function below holds `lock`.
_kept: dict[ReadOnlySqlite, tuple[_Files, sqlite3.Connection]] = {}


def _close(database: ReadOnlySqlite) -> None:
    if kept := _kept.pop(database, None):
        kept[1].close()


def close_all() -> None:
    for database in list(_kept):
        _close(database)


@contextmanager
def all_closed() -> Iterator[None]:
    """No read-only connection exists in this block, and none keeps an old file after it.

    SQLite shares the index of a write-ahead log between the connections of a process. If a
    read-only one had mapped it first, no other could write.
    """
    with lock:
        close_all()
        yield


def _inode(path: Path) -> int | None:
    try:
        return path.stat().st_ino
    except FileNotFoundError:
        return None
