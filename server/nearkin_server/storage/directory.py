"""A data directory: its format version, its lock and its layout."""

import shutil
from collections.abc import Set
from pathlib import Path

import filelock

from nearkin.core.limits import quoted
from nearkin.errors import DataLoss, FailedPrecondition
from nearkin_server.storage import files, log, requests
from nearkin_server.storage.catalogue import Catalogue
from nearkin_server.storage.database import Sqlite
from nearkin_server.storage.entries import CollectionState
from nearkin_server.storage.files import Files
from nearkin_server.storage.log import Log

#: Of directories and of cluster databases. Records of format 1 are read as they are, and are
#: replaced as checkpoints come, so an upgrade has no step that could be left half done.
FORMAT = 2


class Directory:
    """An open data directory, locked against other processes. The engine makes and uses it."""

    def __init__(self, path: Path, read_only: bool = False) -> None:
        """Unless it is `read_only`, a directory of an older format is upgraded."""
        self.path = path
        self._read_only = read_only
        self._format = path / "FORMAT"
        self._collections = path / "collections"
        try:
            self._check_format()
            files.make_directory(path)
            self._lock = filelock.FileLock(path / "LOCK", mode=0o600, thread_local=False)
            self._lock.acquire(blocking=False)
        except filelock.Timeout:
            raise FailedPrecondition(f"{path} is in use by another nearkin process") from None
        except OSError as error:
            raise FailedPrecondition(f"{path} cannot be used for data: {error}") from None
        try:
            # Without its catalogue, a directory's collections must not pass for leftovers.
            is_new = not (self._collections.is_dir() and any(self._collections.iterdir()))
            self.catalogue = Catalogue(Sqlite(path / "catalogue.sqlite", create=is_new))
            if is_new:
                self.catalogue.create()
                files.make_directory(self._collections)
            # An older release must be shut out before anything is written that it cannot read.
            if not read_only and self._check_format() != FORMAT:
                with files.replacing(self._format) as file:
                    file.write(f"nearkin {FORMAT}\n".encode())
        except BaseException:
            self._lock.release()
            raise

    def create(self, uid: str, state: CollectionState) -> None:
        """Lay out an empty collection. Until the catalogue names it, it is a leftover."""
        home = self._home(uid)
        files.make_directory(home / "segments")
        database = Sqlite(home / "log.sqlite", create=True)
        try:
            database.create_tables(log.TABLES)
            with database.transaction(uid) as execute:
                Log(database, uid).create(execute, state, shards=1)
        finally:
            database.close()
        files.sync(home)

    def open(self, uid: str) -> tuple[Log, Files]:
        home = self._home(uid)
        if not (home / "segments").is_dir():
            raise DataLoss(f"{home / 'segments'} is missing")
        database = Sqlite(home / "log.sqlite")
        try:
            if not self._read_only:
                database.create_tables([requests.INDEX])  # a log of format 1 lacks it
        except BaseException:
            database.close()
            raise
        return Log(database, uid), Files(home / "segments")

    def remove_all_but(self, uids: Set[str]) -> None:
        for home in self._collections.iterdir():
            if "@" + home.name not in uids and len(home.name) == 32 and home.is_dir():
                shutil.rmtree(home)

    def close(self) -> None:
        self.catalogue.database.close()
        self._lock.release()

    def _home(self, uid: str) -> Path:
        return self._collections / uid.removeprefix("@")

    def _check_format(self) -> int | None:
        """The directory's format, if it has one yet."""
        if not self._format.exists():
            return None
        text = self._format.read_text(errors="replace")
        product, _, number = text.strip().partition(" ")
        if product != "nearkin" or not number.isdecimal():
            raise FailedPrecondition(f"{self._format} is not nearkin's: it holds {quoted(text)}")
        if int(number) > FORMAT:
            raise FailedPrecondition(
                f"{self.path} has format {number}, and this release reads up to {FORMAT}; "
                "upgrade nearkin"
            )
        return int(number)
