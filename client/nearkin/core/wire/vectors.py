"""Matrices of rows or queries."""

import numpy as np

from nearkin.core.vectors import FLOAT32, FLOAT64, STORED_DTYPES, Matrix, Numbers, conform
from nearkin.core.wire.enums import DTYPE
from nearkin.core.wire.fields import as_array, extend
from nearkin.errors import InvalidArgument
from nearkin.v1 import data_pb2

_DTYPE_NUMBERS = {dtype: DTYPE.number(name) for name, dtype in STORED_DTYPES.items()}


def write_matrix(message: data_pb2.Vectors, matrix: Matrix, packed: bool = True) -> None:
    values, names = matrix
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
    return not (vectors.values or vectors.doubles)


def _wrong_size(rows: int, dim: int, of: str, count: float) -> InvalidArgument:
    return InvalidArgument(
        f"vectors are said to be {rows} rows of {dim} {of}, but there are {count:g} numbers"
    )
