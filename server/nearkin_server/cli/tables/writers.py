"""Writing pages of rows to a file, which appears only once it is whole."""

import shutil
import tempfile
import zipfile
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from nearkin.core.columns import Column, ColumnType, cast_column
from nearkin.core.limits import quoted
from nearkin.core.vectors import FLOAT32, Numbers, widened
from nearkin.errors import InvalidArgument
from nearkin_server.cli.tables.formats.nested import is_list
from nearkin_server.cli.tables.table import JSON, is_string
from nearkin_server.storage.arrow import ARROW_TYPES, to_arrow
from nearkin_server.storage.files import replacing

#: The formats that hold nothing but vectors.
BARE = (".npy", ".fvecs")
#: The formats that record the type of each column, and the collection's settings.
TYPED = (".parquet", ".arrow")


def arrow_type(type: ColumnType) -> Any:
    return JSON if type == "json" else ARROW_TYPES[type]


def arrow_cells(column: Column, type: ColumnType, name: str) -> Any:
    array = to_arrow(cast_column(column, type, name))
    return JSON.wrap_array(array.cast(pa.string())) if type == "json" else array


def write(path: Path, schema: Any, pages: Iterable[Any]) -> None:
    """Write Arrow record batches. A vector column is a list of fixed size."""
    writers = {
        ".csv": partial(_delimited, separator=","),
        ".tsv": partial(_delimited, separator="\t"),
        ".parquet": _parquet,
        ".arrow": _arrow,
        ".jsonl": _json_lines,
        ".ndjson": _json_lines,
        ".npy": _npy,
        ".npz": _npz,
        ".fvecs": _fvecs,
    }
    if (suffix := path.suffix.lower()) not in writers:
        raise InvalidArgument(f"{quoted(path.name)} must end in one of {', '.join(writers)}")
    if suffix in (*BARE, ".npz") and not any(map(_is_vector, schema.types)):
        raise InvalidArgument(f"{suffix} files are for vectors; use .csv, .parquet or .jsonl")
    writer: Any = writers[suffix]
    with replacing(path) as file:
        writer(file, schema, pages)


def _is_vector(type: Any) -> bool:
    return bool(pa.types.is_fixed_size_list(type))


def _parquet(file: IO[bytes], schema: Any, pages: Iterable[Any]) -> None:
    with pyarrow.parquet.ParquetWriter(file, schema, use_dictionary=False) as writer:
        for page in pages:
            writer.write_batch(page)


def _arrow(file: IO[bytes], schema: Any, pages: Iterable[Any]) -> None:
    with pa.ipc.new_file(file, schema) as writer:
        for page in pages:
            writer.write_batch(page)


def _json_lines(file: IO[bytes], schema: Any, pages: Iterable[Any]) -> None:
    def cells(array: Any) -> Any:
        if _is_vector(array.type):
            matrix = _matrix(array)
            # As doubles, so that a reader gets the very same numbers.
            return matrix.astype(np.float64) if matrix.dtype.kind == "f" else matrix
        if array.type == JSON:  # Its own text may have line breaks.
            return [text and orjson.loads(text) for text in array.to_pylist()]
        return (_iso_texts(array) if pa.types.is_timestamp(array.type) else array).to_pylist()

    options = orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_APPEND_NEWLINE
    for page in pages:
        for row in zip(*map(cells, page.columns), strict=True):
            file.write(orjson.dumps(dict(zip(schema.names, row, strict=True)), option=options))


def _iso_texts(times: Any) -> Any:
    texts = times.cast(pa.timestamp("us")).cast(pa.string())
    return pc.replace_substring_regex(texts, r" ([\d:]+)(?:\.0+|(\.\d+))$", r"T\1\2Z")


def _delimited(file: IO[bytes], schema: Any, pages: Iterable[Any], separator: str) -> None:
    def flat(page: Any) -> Any:
        names: list[str] = []
        arrays = []
        for name, array in zip(schema.names, page.columns, strict=True):
            if _is_vector(array.type):
                features = orjson.loads(schema.metadata[b"nearkin"])["feature_names"]
                names += features or [f"x{n}" for n in range(array.type.list_size)]
                arrays += list(np.ascontiguousarray(widened(_matrix(array)).T))
                continue
            if is_list(array.type):
                texts = [None if x is None else orjson.dumps(x) for x in array.to_pylist()]
                array = pa.array(texts, pa.string())
            elif pa.types.is_timestamp(array.type):
                array = _iso_texts(array)
            elif is_string(array.type):
                array = _inert(array)
            names.append(name)
            # No JSON text is a formula: one that starts with a minus is a number.
            arrays.append(array.storage if array.type == JSON else array)
        if len(set(names)) < len(names):
            raise InvalidArgument("a field has the name of a feature; use .parquet or .jsonl")
        return pa.record_batch(arrays, names=_inert(pa.array(names)).to_pylist())

    header = flat(
        pa.record_batch([pa.nulls(0, type) for type in schema.types], schema=schema)
    ).schema
    options = pyarrow.csv.WriteOptions(delimiter=separator)
    with pyarrow.csv.CSVWriter(file, header, write_options=options) as writer:
        for page in pages:
            writer.write(flat(page))


def _inert(texts: Any) -> Any:
    """An apostrophe keeps a spreadsheet from running a text as a formula."""
    return pc.replace_substring_regex(texts, r"^(\s*[-+=@]|[\t\r])", r"'\1")


def _matrix(array: Any) -> Numbers:
    return np.asarray(array.flatten()).reshape(len(array), array.type.list_size)


def _vector_field(schema: Any) -> Any:
    return next(field for field in schema if _is_vector(field.type))


def _npy(file: IO[bytes], schema: Any, pages: Iterable[Any]) -> None:
    field, rows = _vector_field(schema), 0

    def write_header() -> None:  # NumPy pads it, so that the number of rows can grow
        descr, dim = _matrix(pa.nulls(0, field.type)).dtype.str, field.type.list_size
        format: Any = np.lib.format
        header = {"descr": descr, "fortran_order": False, "shape": (rows, dim)}
        format.write_array_header_1_0(file, header)

    write_header()
    for page in pages:
        file.write(_matrix(page[field.name]).data)
        rows += len(page)
    file.seek(0)
    write_header()


def _npz(file: IO[bytes], schema: Any, pages: Iterable[Any]) -> None:
    vectors, rest = _vector_field(schema).name, []

    def set_aside() -> Iterable[Any]:
        for page in pages:
            rest.append(page.drop_columns(vectors))
            yield page

    with zipfile.ZipFile(file, "w") as archive, tempfile.TemporaryFile() as matrix:
        _npy(matrix, schema, set_aside())
        matrix.seek(0)
        with archive.open(f"{vectors}.npy", "w", force_zip64=True) as member:
            shutil.copyfileobj(matrix, member)
        table = pa.Table.from_batches(rest, schema.remove(schema.get_field_index(vectors)))
        for name, column in zip(table.column_names, table.columns, strict=True):
            type = column.type
            has_gaps = column.null_count and not (
                type == pa.float64() or pa.types.is_timestamp(type)
            )
            if is_list(type) or type == JSON or has_gaps or set("/\\") & set(name):
                raise InvalidArgument(
                    f"a .npz file cannot hold {quoted(name)}, for its gaps, lists, JSON or name; "
                    "use .parquet or .jsonl"
                )
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, np.array(column.to_numpy(), str if is_string(type) else None))


def _fvecs(file: IO[bytes], schema: Any, pages: Iterable[Any]) -> None:
    field = _vector_field(schema)
    if field.type.value_type == pa.float64():
        raise InvalidArgument("a .fvecs file would round float64 vectors; use .npy")
    for page in pages:
        words = _matrix(page[field.name]).astype(FLOAT32, copy=False).view("<i4")
        file.write(np.insert(words, 0, field.type.list_size, axis=1).data)
