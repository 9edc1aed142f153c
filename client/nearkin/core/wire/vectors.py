"""Matrices of rows or queries."""

from typing import Any

import numpy as np

from nearkin.core.vectors import FLOAT64, STORED_DTYPES, Floats, Matrix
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
    data: Any = packed
    if singles or doubles:
        if packed or (singles and doubles):
            raise InvalidArgument("vectors must have only one of packed, values and doubles")
        dtype, numbers = FLOAT64 if doubles else dtype, singles or doubles
        dim = dim or len(numbers)
        rows = rows or len(numbers) // dim
        data = as_array(numbers, dtype).view(np.uint8)
    if len(data) != rows * dim * dtype.itemsize or (rows and not dim):
        raise InvalidArgument(
            f"vectors are said to be {rows} rows of {dim} {dtype.name} numbers, "
            f"but there are {len(data) / dtype.itemsize:g} numbers"
        )
    values: Floats = np.ndarray((rows, dim), dtype, data)
    if not (names := message.feature_names):
        return Matrix(values)
    if len(names) != dim:
        raise InvalidArgument(f"there are {len(names)} feature names for {dim} dimensions")
    return Matrix(values, tuple(names))


def is_packed(vectors: data_pb2.Vectors) -> bool:
    """Whether the request that holds these vectors is to be answered with packed columns."""
    return not (vectors.values or vectors.doubles)
