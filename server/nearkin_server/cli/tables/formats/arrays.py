"""Files of arrays: NumPy's, HDF5, and the .fvecs family."""

import math
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from tokenize import TokenError
from typing import IO, Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from nearkin.core import limits
from nearkin.core.limits import quoted
from nearkin.errors import InvalidArgument
from nearkin_server.cli.tables.formats.source import Source
from nearkin_server.cli.tables.table import Table, numbered, rows_per_page

_VECS = {".fvecs": "<f4", ".ivecs": "<i4", ".bvecs": "u1"}
# As ann-benchmarks names them.
_METRICS = {"euclidean": "l2", "angular": "cosine", "hamming": "hamming", "dot": "dot", "ip": "dot"}


def as_arrow(array: NDArray[Any]) -> Any:
    """A column, or a list for each row. An image or any other tensor is laid flat."""
    if array.dtype.kind == "S":
        array = np.char.decode(array)
    array = np.ascontiguousarray(array, array.dtype.newbyteorder("="))
    if array.ndim == 1:
        return pa.array(array)
    return pa.FixedSizeListArray.from_arrays(array.ravel(), math.prod(array.shape[1:]))


def read_npy(source: Source) -> Table:
    def columns() -> Iterator[dict[str, Any]]:
        with source.binary() as file:
            yield from _slices({"vector": _NpyArray(file)})
            # This also reaches the end of a compressed file, where its checksum is compared.
            if file.read(1):
                raise ValueError("more follows its first array; join the arrays and save them once")

    return Table(source.path, lambda: numbered(columns()))


def read_npz(source: Source) -> Table:
    def columns() -> Iterator[dict[str, Any]]:
        with zipfile.ZipFile(source.uncompressed()) as archive, ExitStack() as stack:
            arrays = {
                name.removesuffix(".npy"): _NpyArray(stack.enter_context(archive.open(name)))
                for name in archive.namelist()
            }
            yield from _slices(_chosen(source, arrays))

    return Table(source.path, lambda: numbered(columns()))


def read_hdf5(source: Source) -> Table:
    h5py, path = source.library("h5py"), source.uncompressed()
    if not h5py.is_hdf5(path):
        raise ValueError("it is not an HDF5 file")
    with h5py.File(path) as file:
        names: list[str] = []
        file.visit(names.append)
        names = [name for name in names if isinstance(file[name], h5py.Dataset)]
        distance = file.attrs.get("distance", "")
    notes, hints = [], {}
    if {"train", "test"} <= set(names) and not source.options.table:
        names = ["test" if source.is_queries else "train"]
        notes = [f"The array {names[0]!r} is read."]
    if distance := distance.decode() if isinstance(distance, bytes) else str(distance):
        hints["metric"] = _METRICS.get(distance, distance)

    def columns() -> Iterator[dict[str, Any]]:
        with h5py.File(path) as file:
            yield from _slices(_chosen(source, {name: file[name] for name in names}))

    return Table(path, lambda: numbered(columns()), notes=notes, hints=hints)


def read_vecs(source: Source) -> Table:
    """Each vector is its number of dimensions, and then its numbers."""

    def columns() -> Iterator[dict[str, Any]]:
        with source.binary() as file:
            if not (start := file.read(4)):
                return
            dim = int.from_bytes(start, "little")
            if not 0 < dim <= limits.DIM:
                raise ValueError(f"it is not a {source.suffix} file")
            row = np.dtype([("dim", "<i4"), ("vector", _VECS[source.suffix], (dim,))])
            size, first = rows_per_page(row.itemsize) * row.itemsize, 1
            while data := start + file.read(size - len(start)):
                block = np.frombuffer(data, row, len(data) // row.itemsize)
                for n in np.flatnonzero(block["dim"] != dim)[:1]:
                    raise ValueError(f"row {first + n} has {block['dim'][n]} dimensions, not {dim}")
                start, first = b"", first + len(block)
                if len(data) % row.itemsize:
                    raise ValueError(f"it ends within row {first}, which needs {dim} numbers")
                yield {"vector": as_arrow(block["vector"])}

    hints = {"dtype": "uint8"} if source.suffix == ".bvecs" else {}
    return Table(source.path, lambda: numbered(columns()), hints=hints)


def _chosen(source: Source, arrays: Mapping[str, Any]) -> dict[str, Any]:
    """The arrays that are the table's columns."""
    names = source.options.table.split(",") if source.options.table else list(arrays)
    if set(names) <= arrays.keys() and len({arrays[name].shape[:1] for name in names}) == 1:
        return {name: arrays[name] for name in names}
    if not arrays:
        raise ValueError("it has no arrays")
    shapes = ", ".join(f"{quoted(name)} {own.shape}" for name, own in list(arrays.items())[:20])
    raise InvalidArgument(
        f"{source.path.name} has the arrays {shapes}; name some that have one number of rows "
        "with --table"
    )


def _slices(arrays: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    for name, array in arrays.items():
        is_text = array.dtype.kind == "O" and "vlen" in (array.dtype.metadata or {})  # HDF5's
        if (
            not (array.dtype.kind in "iufbUSM" or is_text)
            or not array.shape
            or 0 in array.shape[1:]
        ):
            raise ValueError(
                f"{quoted(name)} is an array of {array.dtype} with shape {array.shape}, and must "
                "be a column or a matrix of numbers, text or dates"
            )
    size = next(iter(arrays.values())).shape[0]
    step = rows_per_page(sum(a.dtype.itemsize * math.prod(a.shape[1:]) for a in arrays.values()))
    for start in range(0, size, step):
        rows = slice(start, min(start + step, size))
        yield {name: _decoded(as_arrow(array[rows])) for name, array in arrays.items()}


def _decoded(array: Any) -> Any:
    return array.cast(pa.string()) if pa.types.is_binary(array.type) else array


class _NpyArray:
    """An array that is sliced from its start to its end. `np.load` would read all of it at once."""

    def __init__(self, file: IO[bytes]) -> None:
        format: Any = np.lib.format
        try:
            is_old = format.read_magic(file) == (1, 0)
        except ValueError:
            raise ValueError("it is not one of NumPy's files") from None
        read_header = format.read_array_header_1_0 if is_old else format.read_array_header_2_0
        try:
            self.shape, self._by_column, self.dtype = read_header(file)
        except (ValueError, TypeError, SyntaxError, TokenError):
            raise ValueError("the header of an array is damaged") from None
        self._file = file
        self._whole: NDArray[Any] | None = None

    def __getitem__(self, rows: slice) -> NDArray[Any]:
        if not self._by_column:
            return self._next((rows.stop - rows.start, *self.shape[1:]))
        if self._whole is None:
            self._whole = self._next(self.shape[::-1]).T
        return self._whole[rows]

    def _next(self, shape: tuple[int, ...]) -> NDArray[Any]:
        size = math.prod(shape) * self.dtype.itemsize
        if len(data := self._file.read(size)) != size:
            raise ValueError(f"it ends before its array of shape {self.shape} does")
        return np.frombuffer(data, self.dtype).reshape(shape)
