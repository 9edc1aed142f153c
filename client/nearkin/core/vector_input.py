"""Reading vectors from the arrays, tensors and tables that users have."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from nearkin.core.columns.cells import untensored as untensored
from nearkin.core.vectors import FLOAT32, FLOAT64, Floats, Matrix
from nearkin.errors import InvalidArgument


def as_matrix(vectors: Any, what: str) -> Matrix:
    """Read what a user gave, without changing a value. One vector is a batch of one."""
    names: tuple[str, ...] = ()
    array = vectors
    if type(vectors) is not np.ndarray:
        if isinstance(vectors, Matrix):
            return vectors
        names = _feature_names(vectors)
        array = _as_array(vectors, what)
    if array.dtype != FLOAT32 and array.dtype != FLOAT64:
        array = _as_floats(array, what)
    if array.ndim == 1:
        array = array[None] if len(array) else array.reshape(0, 0)
    if array.ndim != 2:
        raise InvalidArgument(f"{what} must be one vector or a matrix, not shape {array.shape}")
    return Matrix(array, names if len(names) == array.shape[1] else ())


def _feature_names(table: Any) -> tuple[str, ...]:
    # One row of a DataFrame is a Series that has the names as its index.
    names = table.keys() if hasattr(table, "iloc") else getattr(table, "columns", ())
    if hasattr(table, "iloc") and table.ndim == 1 and len(table) and np.ndim(table.iloc[0]):
        return ()
    return tuple(names) if all(isinstance(name, str) for name in names) else ()


def _as_array(vectors: Any, what: str) -> NDArray[Any]:
    if hasattr(vectors, "toarray"):
        raise InvalidArgument(f"{what} is a sparse matrix; make it dense with .toarray()")
    if isinstance(vectors, list | tuple) and vectors and hasattr(vectors[0], "detach"):
        vectors = list(map(untensored, vectors))
    try:
        return np.asarray(untensored(vectors))
    except ValueError:
        sizes = [np.size(np.array(row, object)) for row in vectors]
        row = int(np.argmax(np.array(sizes) != sizes[0]))
        raise InvalidArgument(
            f"{what}: row {row} has {sizes[row]} dimensions, but row 0 has {sizes[0]}"
        ) from None


def _as_floats(array: NDArray[Any], what: str) -> Floats:
    if array.dtype == object and array.ndim:  # a column of vectors, or a table of mixed types
        array = _as_array(array.tolist(), what)
    if array.dtype.kind not in "iufb":
        raise InvalidArgument(f"{what} must be real numbers, without text or gaps")
    if array.dtype.kind in "iu" and array.dtype.itemsize > 2:
        peak = max(int(array.max(initial=0)), -int(array.min(initial=0)))
        if peak > 2**53 and (array.astype(FLOAT64).astype(object) != array.astype(object)).any():
            raise InvalidArgument(f"{what} holds integers above {2**53} that float64 would round")
        return array.astype(FLOAT32 if peak <= 2**24 else FLOAT64)
    return array.astype(FLOAT32 if array.dtype.itemsize <= 4 else FLOAT64)
