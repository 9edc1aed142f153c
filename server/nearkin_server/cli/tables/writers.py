"""Writing pages of rows to a file, which appears only once it is whole."""

import shutil
import tempfile
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from nearkin.core.limits import quoted
from nearkin.core.vectors import Floats
from nearkin.errors import InvalidArgument
from nearkin_server.cli.tables.readers import suffix_of
from nearkin_server.cli.tables.survey import kind_of
from nearkin_server.storage.files import replacing

#: The formats that hold nothing but vectors.
BARE = (".npy", ".fvecs")


def write(path: Path, schema: Any, pages: Iterable[Any]) -> None:
    """Write Arrow record batches. A vector column is a list of fixed size."""
    suffix = suffix_of(path)
    if suffix in (*BARE, ".npz") and not any(kind_of(type) == "vector" for type in schema.types):
        raise InvalidArgument(f"{suffix} files are for vectors; use .csv, .parquet or .jsonl")
    with replacing(path) as file:
        if suffix in (".csv", ".tsv"):
            _delimited(file, schema, pages, "," if suffix == ".csv" else "\t")
        else:
            writers = {".parquet": _parquet, ".npy": _npy, ".npz": _npz, ".fvecs": _fvecs}
            writers.get(suffix, _json_lines)(file, schema, pages)


def _parquet(file: IO[bytes], schema: Any, pages: Iterable[Any]) -> None:
    with pyarrow.parquet.ParquetWriter(file, schema, use_dictionary=False) as writer:
        for page in pages:
            writer.write_batch(page)


def _json_lines(file: IO[bytes], schema: Any, pages: Iterable[Any]) -> None:
    options = orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_APPEND_NEWLINE
    for page in pages:
        # As doubles, so that a reader gets the very same numbers.
        columns = [
            _matrix(array).astype(np.float64) if kind_of(array.type) == "vector" else array.tolist()
            for array in page.columns
        ]
        for cells in zip(*columns, strict=True):
            file.write(orjson.dumps(dict(zip(schema.names, cells, strict=True)), option=options))


def _delimited(file: IO[bytes], schema: Any, pages: Iterable[Any], separator: str) -> None:
    def flat(page: Any) -> Any:
        names: list[str] = []
        arrays = []
        for name, array in zip(schema.names, page.columns, strict=True):
            kind = kind_of(array.type)
            if kind == "vector":
                features = orjson.loads(schema.metadata[b"nearkin"])["feature_names"]
                names += features or [f"x{n}" for n in range(array.type.list_size)]
                arrays += list(np.ascontiguousarray(_matrix(array).T))
                continue
            if kind == "list":
                texts = [None if x is None else orjson.dumps(x) for x in array.to_pylist()]
                array = pa.array(texts, pa.string())
            names.append(name)
            arrays.append(_inert(array) if kind == "string" else array)
        if len(set(names)) < len(names):
            raise InvalidArgument("a field has the name of a feature; use .parquet or .jsonl")
        return pa.record_batch(arrays, names=_inert(pa.array(names)).to_pylist())

    header = flat(pa.RecordBatch.from_pylist([], schema)).schema
    options = pyarrow.csv.WriteOptions(delimiter=separator)
    with pyarrow.csv.CSVWriter(file, header, write_options=options) as writer:
        for page in pages:
            writer.write(flat(page))


def _inert(texts: Any) -> Any:
    """An apostrophe keeps a spreadsheet from running a text as a formula."""
    return pc.replace_substring_regex(texts, r"^(\s*[-+=@]|[\t\r])", r"'\1")


def _matrix(array: Any) -> Floats:
    return np.asarray(array.flatten()).reshape(len(array), array.type.list_size)


def _vector_field(schema: Any) -> Any:
    return next(field for field in schema if kind_of(field.type) == "vector")


def _npy(file: IO[bytes], schema: Any, pages: Iterable[Any]) -> None:
    field, rows = _vector_field(schema), 0

    def write_header() -> None:  # NumPy pads it, so that the number of rows can grow
        descr, dim = f"<f{field.type.value_type.byte_width}", field.type.list_size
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
            kind = kind_of(column.type)
            if kind == "list" or (column.null_count and kind != "float") or set("/\\") & set(name):
                raise InvalidArgument(
                    f"a .npz file cannot hold {quoted(name)}, for its gaps, lists or name; "
                    "use .parquet or .jsonl"
                )
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, np.array(column.to_numpy(), str if kind == "string" else None))


def _fvecs(file: IO[bytes], schema: Any, pages: Iterable[Any]) -> None:
    field = _vector_field(schema)
    if field.type.value_type != pa.float32():
        raise InvalidArgument("a .fvecs file would round float64 vectors; use .npy")
    for page in pages:
        words = _matrix(page[field.name]).view("<i4")
        file.write(np.insert(words, 0, field.type.list_size, axis=1).data)
