"""Parquet and Arrow IPC files, and directories of their parts."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet

from nearkin.core.limits import quoted
from nearkin_server.cli.tables.formats import nested
from nearkin_server.cli.tables.formats.source import Source
from nearkin_server.cli.tables.table import Table, listed, numbered, rows_per_page

_PARQUET = (".parquet", ".parq", ".pq")
_IPC = (".arrow", ".arrows", ".feather", ".ipc")
# A table format keeps deleted rows in its old parts, and only its log says which are live.
_TABLE_FORMATS = {"_delta_log": "Delta Lake", ".hoodie": "Hudi", "metadata/*.avro": "Iceberg"}


def read(source: Source) -> Table:
    path = source.path
    # pandas' manual names a file whose pages are compressed df.parquet.gzip.
    if source.is_compressed and _magic(path) != b"PAR1":
        source.uncompressed()
    table = Table(path, lambda: numbered(_columns(source, path, {})))
    for batch in islice(_batches(path), 1):
        table.hints = json.loads((batch.schema.metadata or {}).get(b"nearkin", "{}"))
    return table


def read_directory(source: Source) -> Table:
    root = source.path
    for pattern, name in _TABLE_FORMATS.items():
        if any(root.glob(pattern)):
            raise ValueError(f"it is a {name} table, whose parts hold deleted rows; export it")
    files = sorted(filter(Path.is_file, root.rglob("*")), key=_natural_order)
    files = [own for own in files if all(p[0] not in "._" for p in own.relative_to(root).parts)]
    parts = [own for own in files if own.suffix.lower() in (*_PARQUET, *_IPC, "")]
    if not parts:
        raise ValueError("a directory must hold Parquet or Arrow parts, and it has none")
    others = [own.name for own in sorted(set(files) - set(parts))]
    is_partitioned = any("=" in str(own.parent.relative_to(root)) for own in parts)
    keys = _partition_keys(root, parts) if is_partitioned else {}

    def columns() -> Iterator[dict[str, Any]]:
        for part in parts:
            try:
                yield from _columns(source, part, keys.get(part, {}))
            except (ValueError, OSError) as error:
                raise ValueError(f"in {part.relative_to(root)}, {error}") from None

    note = f"Only its Parquet and Arrow parts are read, and not {listed(others)}."
    return Table(root, lambda: numbered(columns()), notes=[note] if others else [])


def _partition_keys(root: Path, parts: list[Path]) -> dict[Path, dict[str, Any]]:
    """The cells that each part's directories give it, by names such as year=2024."""
    import pyarrow.dataset as datasets

    def keys(partitioning: Any) -> dict[Path, dict[str, Any]]:
        dataset = datasets.dataset(
            list(map(str, parts)),
            format="parquet" if _magic(parts[0]) == b"PAR1" else "ipc",
            partitioning=partitioning,
            partition_base_dir=str(root),
        )
        return {
            Path(own.path): datasets.get_partition_keys(own.partition_expression)
            for own in dataset.get_fragments()
        }

    # Arrow takes zip=01234 for a number. A key that does not survive that is read as text.
    inferred = keys("hive")
    schema = pa.schema({name: pa.string() for own in inferred.values() for name in own})
    texts = keys(datasets.partitioning(schema, flavor="hive"))
    codes = {
        name
        for part, own in inferred.items()
        for name, value in own.items()
        if value is not None and str(value) != texts[part][name]
    }
    return {
        part: {name: texts[part][name] if name in codes else value for name, value in own.items()}
        for part, own in inferred.items()
    }


def _natural_order(path: Path) -> list[Any]:
    """part-2 comes before part-10."""
    return [int(run) if n % 2 else run for n, run in enumerate(re.split(r"(\d+)", str(path)))]


def _magic(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(4)


def _columns(source: Source, path: Path, keys: dict[str, Any]) -> Iterator[dict[str, Any]]:
    step = None
    for batch in _batches(path):
        for name, count in Counter(batch.schema.names).most_common(1):
            if count > 1:
                raise ValueError(f"it has {count} columns named {quoted(name)}")
        start = 0
        while start < len(batch):
            # Sparse vectors and dictionaries grow as they are unwrapped, so a few rows go first.
            part = batch.slice(start, step or 16)
            columns = dict(zip(part.schema.names, part.columns, strict=True))
            columns = nested.spread(columns, source.whole)
            step = rows_per_page(sum(own.nbytes for own in columns.values()) / len(part))
            yield columns | {
                k: pa.repeat(v, len(part)) for k, v in keys.items() if k not in columns
            }
            start += len(part)


def _batches(path: Path) -> Iterator[Any]:
    if _magic(path) == b"PAR1" or path.suffix.lower() in _PARQUET:
        yield from _parquet(path)
        return
    for batch in _ipc(path):
        batch.validate(full=True)  # IPC's buffers are used just as they are found.
        yield batch


def _parquet(path: Path) -> Iterator[Any]:
    try:
        file = pyarrow.parquet.ParquetFile(
            path, buffer_size=1 << 20, pre_buffer=False, arrow_extensions_enabled=True
        )
    except pa.ArrowInvalid:
        raise ValueError("it is not a Parquet file, or its end is missing") from None
    with file:
        if one := next(file.iter_batches(16), None):
            yield from file.iter_batches(rows_per_page(one.nbytes / len(one)))


def _ipc(path: Path) -> Iterator[Any]:
    with pa.memory_map(str(path)) as file:
        if _magic(path) == b"ARRO":
            reader = pa.ipc.open_file(file)
            yield from map(reader.get_batch, range(reader.num_record_batches))
        elif _magic(path) == b"\xff" * 4:
            yield from pa.ipc.open_stream(file)
        else:
            raise ValueError("it is not an Arrow IPC file or stream")
