"""Opening a file by its suffix. A format's library is imported only when that format is read."""

import csv
import importlib
import lzma
import zipfile
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pyarrow as pa

from nearkin.core.limits import quoted
from nearkin.errors import InvalidArgument, NearkinError
from nearkin_server.cli.tables.formats.source import Source
from nearkin_server.cli.tables.table import Page, Table

#: The module in `formats` and its function, for each suffix.
_READERS = {
    suffix: reader
    for reader, suffixes in {
        ("delimited", "read"): ".csv .tsv .tab .psv .txt .data .dat .vec",
        ("columnar", "read"): ".parquet .parq .pq .arrow .arrows .feather .ipc",
        ("records", "read"): ".jsonl .ndjson .json",
        ("arrays", "read_npy"): ".npy",
        ("arrays", "read_npz"): ".npz",
        ("arrays", "read_vecs"): ".fvecs .ivecs .bvecs",
        ("arrays", "read_hdf5"): ".hdf5 .h5",
        ("sheets", "read"): ".xlsx .xlsm .xlsb .xls .ods",
        ("arff", "read"): ".arff",
        ("faiss_index", "read"): ".faiss .index",
    }.items()
    for suffix in suffixes.split()
}
_UNREADABLE = (
    ValueError,
    OSError,
    EOFError,
    csv.Error,
    zipfile.BadZipFile,
    zlib.error,
    lzma.LZMAError,
    pa.ArrowException,
)


def open_table(source: Source) -> Table:
    with _explained(source):
        module, function = _reader(source)
        formats = importlib.import_module(f"nearkin_server.cli.tables.formats.{module}")
        table: Table = getattr(formats, function)(source)
    unexplained = table.pages

    def pages() -> Iterator[Page]:
        with _explained(source):
            yield from (page for page in _read_ahead(unexplained()) if len(page.rows))

    table.pages = pages
    return table


def _read_ahead(pages: Iterator[Page]) -> Iterator[Page]:
    """Parse the next page while the caller works on this one. Arrow lets go of the GIL for both."""
    pool = ThreadPoolExecutor(1, "nearkin-read")
    try:
        coming = pool.submit(next, pages, None)
        while page := coming.result():
            coming = pool.submit(next, pages, None)
            yield page
    finally:
        pool.shutdown(wait=False)


def _reader(source: Source) -> tuple[str, str]:
    if source.path.is_dir():
        return "columnar", "read_directory"
    if not source.path.is_file():
        raise ValueError("it is read more than once, so it must be a file and not a pipe")
    if source.suffix in _READERS:
        return _READERS[source.suffix]
    if source.options.separator:  # That says that it is a text table, whatever its name.
        return _READERS[".csv"]
    raise InvalidArgument(
        f"{quoted(source.path.name)} must end in one of {' '.join(_READERS)}; if it is a text "
        "table, pass --separator"
    )


@contextmanager
def _explained(source: Source) -> Iterator[None]:
    try:
        yield
    except NearkinError:
        raise
    except _UNREADABLE as error:
        cause: object = error
        if isinstance(error, UnicodeError):
            encoding = source.options.encoding.upper()
            cause = f"it is not {encoding} text; pass --encoding, such as cp1252 or utf-16"
        raise InvalidArgument(f"{source.path.name} cannot be read: {cause}") from None
