"""Matrices of rows or queries, and rows with their columns."""

import numpy as np

from nearkin.core import limits
from nearkin.core.columns import check_cells
from nearkin.core.columns.tables import check_equal_sizes
from nearkin.core.limits import quoted
from nearkin.core.schema import Batch
from nearkin.core.vectors import FLOAT32, FLOAT64, STORED_DTYPES, Matrix, Numbers, conform
from nearkin.core.wire.columns import read_column, read_columns, write_column, write_columns
from nearkin.core.wire.enums import DTYPE
from nearkin.core.wire.fields import as_array, extend
from nearkin.errors import InvalidArgument
from nearkin.v1 import data_pb2

_DTYPE_NUMBERS = {dtype: DTYPE.number(name) for name, dtype in STORED_DTYPES.items()}


def write_matrix(message: data_pb2.Vectors, matrix: Matrix, packed: bool = True) -> None:
    values, names, cells = matrix
    if cells:
        message.rows = len(values) if packed else 0
        message.feature_names.extend(names)
        for name, column in zip(names, cells, strict=True):
            write_column(message.cells[name], column, packed)
        return
    message.rows, message.dim = values.shape
    message.dtype = _DTYPE_NUMBERS[values.dtype]
    if names:
        message.feature_names.extend(names)
    if packed:
        message.packed = values.tobytes()
    else:
        plain = message.doubles if values.dtype == FLOAT64 else message.values
        extend(plain, values.ravel())


def read_matrix(message: data_pb2.Vectors) -> Matrix:
    packed, rows, dim = message.packed, message.rows, message.dim
    singles, doubles = message.values, message.doubles
    dtype = STORED_DTYPES[DTYPE.name(message.dtype) or "float32"]
    values: Numbers
    if not packed and message.cells:
        return _read_table(message)
    if singles or doubles:
        if packed or (singles and doubles):
            raise InvalidArgument("vectors must have only one of packed, values and doubles")
        numbers = singles or doubles
        dim = dim or len(numbers)
        rows = rows or len(numbers) // dim
        if len(numbers) != rows * dim:
            raise _wrong_size(rows, dim, "numbers", len(numbers))
        values = as_array(numbers, FLOAT64 if doubles else FLOAT32).reshape(rows, dim)
        if dtype.kind in "iu":  # That is how JSON tells packed bytes from bits.
            values = conform(Matrix(values), dim, dtype, (), "vectors")
    elif len(packed) != rows * dim * dtype.itemsize or (rows and not dim):
        raise _wrong_size(rows, dim, f"{dtype.name} numbers", len(packed) / dtype.itemsize)
    else:
        values = np.ndarray((rows, dim), dtype, packed)
    if not (names := message.feature_names):
        return Matrix(values)
    if len(names) != dim:
        raise InvalidArgument(f"there are {len(names)} feature names for {dim} dimensions")
    return Matrix(values, tuple(names))


def is_packed(vectors: data_pb2.Vectors) -> bool:
    """Whether the request that holds these vectors is to be answered with packed columns."""
    return not (vectors.values or vectors.doubles) and bool(vectors.rows or not vectors.cells)


def _read_table(message: data_pb2.Vectors) -> Matrix:
    if message.values or message.doubles or message.packed:
        raise InvalidArgument("vectors must have either cells or numbers, not both")
    limits.check("the number of columns", len(message.cells), limits.DIM)
    names = message.feature_names or sorted(message.cells)
    if sorted(names) != sorted(message.cells):
        raise InvalidArgument("the feature names must be those of the cells")
    columns = {name: check_cells(read_column(message.cells[name]), quoted(name)) for name in names}
    check_equal_sizes({name: column.size for name, column in columns.items()}, "the cells")
    return Matrix.of_table(columns)


def _wrong_size(rows: int, dim: int, of: str, count: float) -> InvalidArgument:
    return InvalidArgument(
        f"vectors are said to be {rows} rows of {dim} {of}, but there are {count:g} numbers"
    )


def write_batch(message: data_pb2.Rows, batch: Batch, packed: bool = True) -> None:
    write_columns(message, batch.columns, packed)
    if batch.matrix:
        write_matrix(message.vectors, batch.matrix, packed)


def read_batch(message: data_pb2.Rows) -> Batch:
    read = _read_table if message.vectors.cells else read_matrix
    matrix = read(message.vectors) if message.HasField("vectors") else None
    return Batch(read_columns(message), matrix)
