"""Segment and index files: each is written once under a new name, synced and checksummed."""

import os
import uuid
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

import pyarrow as pa
import xxhash

from nearkin.errors import DataLoss
from nearkin_server.storage.database import checksum


class File(NamedTuple):
    """How a manifest names a file."""

    name: str
    size: int
    checksum: str


def new_prefix() -> str:
    """What the names of one job's files start with."""
    return uuid.uuid4().hex[:16] + "-"


def sync(path: Path) -> None:
    """Make a file's content, or a directory's names, survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def make_directory(path: Path) -> None:
    if not path.is_dir():
        make_directory(path.parent)
        path.mkdir(0o700, exist_ok=True)
        sync(path.parent)


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A private file that takes the place of `path`, durably, if the block ends well."""
    draft = path.with_name(f".{new_prefix()}draft")
    try:
        with _create_private(draft) as file:
            yield file
        sync(draft)
        draft.replace(path)
        sync(path.parent)
    finally:
        draft.unlink(missing_ok=True)


class Files:
    """The files of one shard, in a directory. Any thread may use it."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory

    def write(self, name: str, chunks: Iterable[Any]) -> File:
        path, digest = self.directory / name, xxhash.xxh3_64()
        with _create_private(path) as file:
            for chunk in chunks:
                file.write(chunk)
                digest.update(chunk)
            written = File(name, file.tell(), digest.hexdigest())
        # Now, not later: after one failed sync another may succeed, though the data is gone.
        sync(path)
        return written

    def adopt(self, path: Path) -> File:
        """Take over a file that a library has written into the directory."""
        path.chmod(0o600)
        sync(path)
        data = _mapped(path)
        return File(path.name, data.size, checksum(data))

    def secure(self, files: Collection[File]) -> None:
        """Make files durable, as they must be before a manifest names them."""
        sync(self.directory)

    def shared_names(self) -> set[str]:
        """The files that `secure` has copied to where other processes find them. Here none are."""
        return set()

    def remove_shared(self, names: Iterable[str]) -> None:
        """Remove such copies."""

    def path(self, file: File) -> Path:
        return self.directory / file.name

    def read(self, file: File, verify: bool = True) -> Any:
        """The file's content, mapped into memory."""
        path = self.path(file)
        try:
            data = _mapped(path)
        except FileNotFoundError:
            raise DataLoss(f"{path} is missing") from None
        if data.size != file.size:
            raise DataLoss(f"{path} is damaged: it has {data.size} bytes, not {file.size}")
        if verify and checksum(data) != file.checksum:
            raise DataLoss(f"{path} is damaged: it fails its checksum")
        return data

    def names(self) -> set[str]:
        return {path.name for path in self.directory.iterdir()}

    def remove(self, names: Iterable[str]) -> None:
        # Readers keep what they have mapped.
        for name in names:
            (self.directory / name).unlink(missing_ok=True)


def _mapped(path: Path) -> Any:
    # Unlike Python's own map, this one holds no descriptor once the block ends.
    with pa.memory_map(str(path)) as file:
        return file.read_buffer()


def _create_private(path: Path) -> IO[bytes]:
    return os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb")
