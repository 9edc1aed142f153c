"""A shard's files in a directory or bucket that all nodes share, with copies on the local disk."""

import fcntl
import io
import os
import shutil
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import pyarrow.fs

from nearkin.errors import DataLoss, FailedPrecondition, InvalidArgument, Unavailable
from nearkin_server.storage import files
from nearkin_server.storage.files import File, Files

_CHUNK = 8 << 20


class Store:
    """The directory or bucket of one cluster. Each node makes one, for any thread to use."""

    def __init__(self, url: str, cluster: str) -> None:
        self._mark = f"cluster-{cluster}"
        try:
            self.system, self.root = pyarrow.fs.FileSystem.from_uri(url)
        except (ValueError, OSError):  # the message would quote the URL, and any key in it
            raise InvalidArgument("the store must be an absolute path or an s3:// URL") from None
        self._is_local = isinstance(self.system, pyarrow.fs.LocalFileSystem)

    def mark(self) -> None:
        self.put(self._mark, io.BytesIO())

    def check(self) -> None:
        """Files must not go to a mount point whose share is missing, or to another store."""
        with self._reaching():
            is_marked = self.system.get_file_info(f"{self.root}/{self._mark}").is_file
        if not is_marked:
            raise FailedPrecondition(
                f"{self.root} lacks the file {self._mark}, so it is not this cluster's store; "
                "is it shared by all hosts?"
            )

    def put(self, name: str, source: Any) -> None:
        path = f"{self.root}/{name}"
        with self._reaching():
            if not self._is_local:
                with self.system.open_output_stream(path, compression=None) as target:
                    shutil.copyfileobj(source, target, _CHUNK)
                return
            files.make_directory(Path(path).parent)
            with files.replacing(Path(path)) as target:
                shutil.copyfileobj(source, target, _CHUNK)

    def get(self, name: str, path: Path) -> None:
        with self._reaching():
            try:
                source = self.system.open_input_stream(f"{self.root}/{name}", compression=None)
            except FileNotFoundError:
                raise DataLoss(f"{self.root}/{name} is missing") from None
            with source, files.replacing(path) as target:
                shutil.copyfileobj(source, target, _CHUNK)

    def names(self, folder: str) -> set[str]:
        selector = pyarrow.fs.FileSelector(f"{self.root}/{folder}", allow_not_found=True)
        with self._reaching():
            return {info.base_name for info in self.system.get_file_info(selector)}

    def remove(self, names: Iterable[str]) -> None:
        for name in names:
            with self._reaching(), suppress(FileNotFoundError):
                self.system.delete_file(f"{self.root}/{name}")

    def remove_folder(self, folder: str) -> None:
        with suppress(OSError):  # other nodes are removing it too
            self.system.delete_dir(f"{self.root}/{folder}")

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise Unavailable(f"the shared store cannot be used: {error}") from None


class SharedFiles(Files):
    """The files of one replica. `names` and `remove` concern only the local copies."""

    def __init__(self, directory: Path, store: Store, folder: str) -> None:
        super().__init__(directory)
        files.make_directory(directory)
        self._store, self._folder = store, folder

    def secure(self, files: Collection[File]) -> None:
        self._store.check()
        for file in files:
            with self.path(file).open("rb") as source:
                self._store.put(f"{self._folder}/{file.name}", source)

    def path(self, file: File) -> Path:
        path = super().path(file)
        if not path.exists():
            with self._taking_turns():
                if not path.exists():
                    self._store.get(f"{self._folder}/{file.name}", path)
        return path

    def remove(self, names: Iterable[str]) -> None:
        with suppress(FileNotFoundError), self._taking_turns():  # A drop removes the directory.
            super().remove(names)

    def shared_names(self) -> set[str]:
        return self._store.names(self._folder)

    def remove_shared(self, names: Iterable[str]) -> None:
        self._store.remove(f"{self._folder}/{name}" for name in names)

    @contextmanager
    def _taking_turns(self) -> Iterator[None]:
        """A node's workers share the copies. Each is fetched once, so that all map the same file,
        and is not swept as a leftover while it comes."""
        descriptor = os.open(self.directory, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
        finally:
            os.close(descriptor)
