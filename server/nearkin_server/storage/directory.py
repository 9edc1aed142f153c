"""A data directory: its format version, its lock and its layout."""

import shutil
from collections.abc import Set
from pathlib import Path

import filelock

from nearkin.core.limits import quoted
from nearkin.errors import DataLoss, FailedPrecondition, NotFound
from nearkin_server.storage import files, log, requests
from nearkin_server.storage.catalogue import Catalogue
from nearkin_server.storage.changes import Changes
from nearkin_server.storage.entries import CollectionState
from nearkin_server.storage.files import Files
from nearkin_server.storage.log import Log
from nearkin_server.storage.sqlite import ReadOnlySqlite, Sqlite

#: Of directories and of cluster databases. Records of format 1 are read as they are, and are
#: replaced as checkpoints come, so an upgrade has no step that could be left half done.
FORMAT = 2

_FORMAT_FILE, _CHANGES, _CATALOGUE = "FORMAT", "CHANGES", "catalogue.sqlite"
_COLLECTIONS, _LOG = "collections", "log.sqlite"


class Directory:
    """An open data directory, locked against other writers. The engine makes and uses it."""

    def __init__(self, path: Path) -> None:
        """A directory of an older format is upgraded."""
        self.path = path
        self._collections = path / _COLLECTIONS
        try:
            _format_of(path)
            files.make_directory(path)
            self._lock = filelock.FileLock(path / "LOCK", mode=0o600, thread_local=False)
            self._lock.acquire(blocking=False)
        except filelock.Timeout:
            raise FailedPrecondition(
                f"{path} is in use by another nearkin process; to read beside it, use "
                "nearkin.open(path, read_only=True)"
            ) from None
        except OSError as error:
            raise FailedPrecondition(f"{path} cannot be used for data: {error}") from None
        try:
            # Without its catalogue, a directory's collections must not pass for leftovers.
            is_new = not (self._collections.is_dir() and any(self._collections.iterdir()))
            self._changes = Changes(path / _CHANGES, writable=True)
            counter = self._changes.counter(None)
            self.catalogue = Catalogue(Sqlite(path / _CATALOGUE, is_new, counter))
            if is_new:
                self.catalogue.create()
                files.make_directory(self._collections)
            # An older release must be shut out before anything is written that it cannot read.
            if _format_of(path) != FORMAT:
                with files.replacing(path / _FORMAT_FILE) as file:
                    file.write(f"nearkin {FORMAT}\n".encode())
        except BaseException:
            self._lock.release()
            raise

    def create(self, uid: str, state: CollectionState) -> None:
        """Lay out an empty collection. Until the catalogue names it, it is a leftover."""
        home = _home(self.path, uid)
        files.make_directory(home / "segments")
        database = Sqlite(home / _LOG, create=True)
        try:
            database.create_tables(log.TABLES)
            with database.transaction(uid) as execute:
                Log(database, uid).create(execute, state, shards=1)
        finally:
            database.close()
        files.sync(home)

    def open(self, uid: str) -> tuple[Log, Files]:
        home = _home(self.path, uid)
        segments = _files_in(home)
        database = Sqlite(home / _LOG, counter=self._changes.counter(uid))
        try:
            database.create_tables([requests.INDEX])  # a log of format 1 lacks it
        except BaseException:
            database.close()
            raise
        return Log(database, uid), segments

    def remove_all_but(self, uids: Set[str]) -> None:
        for home in self._collections.iterdir():
            if "@" + home.name not in uids and len(home.name) == 32 and home.is_dir():
                shutil.rmtree(home)

    def close(self) -> None:
        self.catalogue.database.close()
        self._changes.close()
        self._lock.release()


class ReadOnlyDirectory:
    """A data directory as any number of processes may have it open. It takes no lock, and writes
    nothing, so one of an older format stays as it is."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            if _format_of(path) is None:
                raise NotFound(f"{path} is not a nearkin data directory")
            self.changes = Changes(path / _CHANGES, writable=False)
        except OSError as error:
            raise FailedPrecondition(f"{path} cannot be read: {error}") from None
        database = ReadOnlySqlite(path / _CATALOGUE, self.changes.counter(None))
        self.catalogue = Catalogue(database, is_shared=True)

    def open(self, uid: str) -> tuple[Log, Files]:
        home = _home(self.path, uid)
        return Log(ReadOnlySqlite(home / _LOG, self.changes.counter(uid)), uid), _files_in(home)

    def close(self) -> None:
        self.catalogue.database.close()
        self.changes.close()


def _home(path: Path, uid: str) -> Path:
    return path / _COLLECTIONS / uid.removeprefix("@")


def _files_in(home: Path) -> Files:
    if not (home / "segments").is_dir():
        raise DataLoss(f"{home / 'segments'} is missing")
    return Files(home / "segments")


def _format_of(path: Path) -> int | None:
    """The directory's format, if it has one yet."""
    file = path / _FORMAT_FILE
    if not file.exists():
        return None
    text = file.read_text(errors="replace")
    product, _, number = text.strip().partition(" ")
    if product != "nearkin" or not number.isdecimal():
        raise FailedPrecondition(f"{file} is not nearkin's: it holds {quoted(text)}")
    if int(number) > FORMAT:
        raise FailedPrecondition(
            f"{path} has format {number}, and this release reads up to {FORMAT}; upgrade nearkin"
        )
    return int(number)
