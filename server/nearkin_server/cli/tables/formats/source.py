"""The bytes of a file, which may be compressed."""

import bz2
import gzip
import importlib
import io
import lzma
import zipfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePath
from typing import IO, Any

import pyarrow as pa

from nearkin.core.limits import quoted
from nearkin.errors import FailedPrecondition, InvalidArgument
from nearkin_server.cli.tables.options import ReadOptions
from nearkin_server.cli.tables.table import listed

_CODECS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".gzip": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": lambda path: io.BufferedReader(pa.input_stream(path, "zstd")),
    ".lz4": lambda path: io.BufferedReader(pa.input_stream(path, "lz4")),
}


@dataclass(frozen=True)
class Source:
    """A file that is to be read, and what is known before it is opened."""

    path: Path
    options: ReadOptions
    #: Whether it is read for queries. Some files hold both rows and queries.
    is_queries: bool = False
    #: The columns that are named elsewhere, and so must not be spread into fields.
    whole: frozenset[str] = frozenset()

    @property
    def is_compressed(self) -> bool:
        return self.path.suffix.lower() in (*_CODECS, ".zip")

    @property
    def suffix(self) -> str:
        """That of the format, under any compression."""
        name = self._member or (self.path.stem if self.is_compressed else self.path.name)
        return PurePath(name).suffix.lower()

    def binary(self) -> IO[bytes]:
        if self._member:
            with zipfile.ZipFile(self.path) as archive:  # The member keeps the file open.
                return archive.open(self._member)
        codec = _CODECS.get(self.path.suffix.lower())
        return codec(self.path) if codec else self.path.open("rb")

    def text(self) -> IO[str]:
        """Line ends stay as they are, and a byte-order mark is skipped."""
        encoding = "utf-8-sig" if self.options.encoding == "utf-8" else self.options.encoding
        try:
            "".encode(encoding)
        except LookupError:
            raise InvalidArgument(f"--encoding {quoted(encoding)} is not known") from None
        return io.TextIOWrapper(self.binary(), encoding, newline="")

    def uncompressed(self) -> Path:
        """For a format that is not read from start to end."""
        if self.is_compressed:
            raise ValueError(f"a {self.suffix} file cannot be read while it is packed; unpack it")
        return self.path

    def choose(self, what: str, names: Sequence[str], likely: Sequence[str]) -> str:
        """The part of the file that `--table` names, or else the only likely one."""
        stated = self.options.table
        if stated in names or (stated is None and len(likely) == 1):
            return stated or likely[0]
        if not names:
            raise ValueError(f"it has no {what}")
        raise InvalidArgument(
            f"{self.path.name} has the {what} {listed(names)}; name one with --table"
        )

    def library(self, module: str) -> Any:
        try:
            return importlib.import_module(module)
        except ModuleNotFoundError:
            raise FailedPrecondition(
                f"{self.suffix} files need the formats extra: pip install 'nearkin[formats]'"
            ) from None

    @cached_property
    def _member(self) -> str | None:
        if self.path.suffix.lower() != ".zip":
            return None
        with zipfile.ZipFile(self.path) as archive:
            names = [own.filename for own in archive.infolist() if not own.is_dir()]
        names = [name for name in names if not PurePath(name).name.startswith(".")]
        return self.choose("files", names, names)
