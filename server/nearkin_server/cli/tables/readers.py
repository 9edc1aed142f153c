"""Opening a file by its suffix."""

import csv
import json
import zipfile
import zlib
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain, repeat
from pathlib import Path
from typing import IO, Any

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.parquet
from numpy.typing import NDArray

from nearkin.core.limits import quoted
from nearkin.errors import InvalidArgument, NearkinError
from nearkin_server.cli.tables import delimited
from nearkin_server.cli.tables.table import PAGE_BYTES, Page, Table, bad_cell

SUFFIXES = (".csv", ".tsv", ".parquet", ".jsonl", ".ndjson", ".npy", ".npz", ".fvecs")
_UNREADABLE = (
    ValueError,
    OSError,
    EOFError,
    csv.Error,
    zipfile.BadZipFile,
    zlib.error,
    pa.ArrowException,
)


def suffix_of(path: Path) -> str:
    if (suffix := path.suffix.lower()) not in SUFFIXES:
        raise InvalidArgument(f"{quoted(path.name)} must end in one of {', '.join(SUFFIXES)}")
    return suffix


def open_table(path: Path, header: bool | None = None) -> Table:
    suffix = suffix_of(path)
    with _explained(path):
        table = delimited.read(path, header) if suffix in (".csv", ".tsv") else _typed(path, suffix)
    unexplained = table.pages

    def pages() -> Iterator[Page]:
        with _explained(path):
            yield from (page for page in unexplained() if len(page.rows))

    table.pages = pages
    return table


def as_arrow(array: NDArray[Any]) -> Any:
    array = np.ascontiguousarray(array, array.dtype.newbyteorder("="))
    if array.ndim == 1:
        return pa.array(array)
    return pa.FixedSizeListArray.from_arrays(array.ravel(), array.shape[1])


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except NearkinError:
        raise
    except _UNREADABLE as error:
        is_encoding = isinstance(error, UnicodeError) or "invalid UTF8" in str(error)
        cause = "it is not UTF-8 text; save it as UTF-8" if is_encoding else error
        raise InvalidArgument(f"{path.name} cannot be read: {cause}") from None


def _typed(path: Path, suffix: str) -> Table:
    if suffix in (".jsonl", ".ndjson"):
        return Table(path, lambda: _json_pages(path))
    read = {".parquet": _parquet, ".npy": _npy, ".npz": _npz, ".fvecs": _fvecs}[suffix]
    table = Table(path, lambda: _numbered(read, path))
    if suffix == ".parquet":
        metadata = pyarrow.parquet.read_schema(path).metadata or {}
        table.hints = json.loads(metadata.get(b"nearkin", "{}"))
    return table


def _numbered(read: Callable[[Path], Iterator[dict[str, Any]]], path: Path) -> Iterator[Page]:
    first = 1
    for columns in read(path):
        size = len(next(iter(columns.values()), ()))
        yield Page(np.arange(first, first + size), columns)
        first += size


def _parquet(path: Path) -> Iterator[dict[str, Any]]:
    with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
        one = next(file.iter_batches(16), None)
        rows = max(PAGE_BYTES * len(one) // max(one.nbytes, 1), 1) if one else 1
        for batch in file.iter_batches(rows):
            yield dict(zip(batch.schema.names, batch.columns, strict=True))


def _json_pages(path: Path) -> Iterator[Page]:
    with path.open(encoding="utf-8-sig") as file:
        first = 1
        while lines := file.readlines(PAGE_BYTES):
            rows, records = [], []
            for row, line in enumerate(lines, first):
                if not line.isspace():
                    rows.append(row)
                    records.append(_record(path, row, line))
            columns = {}
            for name in dict.fromkeys(chain.from_iterable(records)):
                cells = list(map(dict.get, records, repeat(name)))
                try:
                    columns[name] = pa.array(cells)
                except (pa.ArrowException, OverflowError) as error:
                    row = rows[_first_misfit(cells)]
                    raise bad_cell(path, row, name, str(error)) from None
            yield Page(np.array(rows, np.int64), columns)
            first += len(lines)


def _record(path: Path, row: int, line: str) -> dict[str, Any]:
    try:
        record = orjson.loads(line)
    except orjson.JSONDecodeError as error:
        raise InvalidArgument(f"{path.name}: row {row} is not JSON: {error.msg}") from None
    if not isinstance(record, dict):
        raise InvalidArgument(f"{path.name}: row {row} is not a JSON object")
    return record


def _first_misfit(cells: list[Any]) -> int:
    """The first cell that does not fit in one column with those before it."""

    def fails(last: int) -> bool:
        try:
            pa.array(cells[: last + 1])
        except (pa.ArrowException, OverflowError):
            return True
        return False

    return bisect_left(range(len(cells)), True, key=fails)


def _npy(path: Path) -> Iterator[dict[str, Any]]:
    with path.open("rb") as file:
        yield from _arrays({"vector": file})


def _npz(path: Path) -> Iterator[dict[str, Any]]:
    with zipfile.ZipFile(path) as archive, ExitStack() as stack:
        members = {name: stack.enter_context(archive.open(name)) for name in archive.namelist()}
        yield from _arrays({name.removesuffix(".npy"): file for name, file in members.items()})


def _arrays(files: dict[str, IO[bytes]]) -> Iterator[dict[str, Any]]:
    readers = {name: _ArrayReader(name, file) for name, file in files.items()}
    sizes = {name: reader.shape[0] for name, reader in readers.items()}
    if len(set(sizes.values())) != 1:
        raise ValueError(f"its arrays must have one number of rows, but have {quoted(sizes)}")
    size = max(sizes.values())
    step = max(PAGE_BYTES // max(sum(reader.row_bytes for reader in readers.values()), 1), 1)
    for start in range(0, size, step):
        rows = min(step, size - start)
        yield {name: as_arrow(reader.read(start, rows)) for name, reader in readers.items()}


class _ArrayReader:
    """`np.load` would read all of an archive's member at once."""

    def __init__(self, name: str, file: IO[bytes]) -> None:
        format: Any = np.lib.format
        is_old = format.read_magic(file) == (1, 0)
        read_header = format.read_array_header_1_0 if is_old else format.read_array_header_2_0
        self.shape, self._by_column, self._dtype = read_header(file)
        if self._dtype.kind not in "iufbU" or len(self.shape) not in (1, 2) or 0 in self.shape[1:]:
            raise ValueError(
                f"{quoted(name)} is a {self._dtype} array of shape {self.shape}, and must be a "
                "column or a matrix of numbers or text"
            )
        self.row_bytes = self._dtype.itemsize * (self.shape[1] if len(self.shape) == 2 else 1)
        self._file = file
        self._whole: NDArray[Any] | None = None

    def read(self, start: int, rows: int) -> NDArray[Any]:
        if not self._by_column:
            data = self._file.read(rows * self.row_bytes)
            return np.frombuffer(data, self._dtype).reshape(rows, *self.shape[1:])
        if self._whole is None:
            self._whole = np.frombuffer(self._file.read(), self._dtype)
        return self._whole.reshape(self.shape, order="F")[start : start + rows]


def _fvecs(path: Path) -> Iterator[dict[str, Any]]:
    words = np.memmap(path, "<i4", "r")
    dim = int(words[0])
    if dim < 1 or len(words) % (dim + 1):
        raise ValueError(f"its size does not fit vectors of {dim} dimensions")
    rows, step = words.reshape(-1, dim + 1), max(PAGE_BYTES // (4 * dim), 1)
    for start in range(0, len(rows), step):
        block = rows[start : start + step]
        for row in np.flatnonzero(block[:, 0] != dim)[:1]:
            raise ValueError(f"row {start + row + 1} has {block[row, 0]} dimensions, not {dim}")
        yield {"vector": as_arrow(block[:, 1:].view("<f4"))}
