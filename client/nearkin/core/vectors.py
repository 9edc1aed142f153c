"""Checking vectors. The server checks each request with this code, and the SDK
checks with it a whole call that it has to split."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin.core.limits import quoted
from nearkin.errors import InvalidArgument

Floats = NDArray[np.floating[Any]]

FLOAT32, FLOAT64 = np.dtype("<f4"), np.dtype("<f8")
Dtype = Literal["float32", "float64"]
#: The types that a collection can store its vectors in.
STORED_DTYPES: dict[Dtype, np.dtype[Any]] = {"float32": FLOAT32, "float64": FLOAT64}
# Between vectors no longer than this, squared distances stay finite.
LONGEST = {FLOAT32: 1e18, FLOAT64: 1e150}
# Squares of numbers below this start to vanish in float64.
_TINY = 1e-140


class Matrix(NamedTuple):
    """Vectors as a user gave them, before they are checked against a collection."""

    #: Shape (rows, dim), in float32 or float64.
    values: Floats
    #: The names of the features, or none.
    names: tuple[str, ...] = ()


def lengths(vectors: Floats) -> NDArray[np.float64]:
    """The Euclidean length of each row, right at any scale."""
    if len(vectors) == 1 and vectors.itemsize == 4:  # a lone query, at a third of the cost
        row = vectors[0].astype(FLOAT64)
        return np.array([math.sqrt(row.dot(row))])
    result: NDArray[np.float64] = np.einsum("ij,ij->i", vectors, vectors, dtype=FLOAT64)
    np.sqrt(result, out=result)
    if vectors.dtype == FLOAT64 and result.min(initial=1) < _TINY:
        tiny = result < _TINY
        grown = vectors[tiny] * 2.0**600
        result[tiny] = np.sqrt(np.einsum("ij,ij->i", grown, grown)) * 2.0**-600
    return result


def extremes(numbers: NDArray[Any]) -> tuple[float, float]:
    """The least and the greatest; NaN if there is one, and 1 if there are none."""
    if 0 < numbers.size <= 32:  # NumPy takes longer to start than Python to finish
        few = numbers.ravel().tolist()
        if not math.isnan(sum(few)):
            return min(few), max(few)
    return (numbers.min(), numbers.max()) if numbers.size else (1, 1)


def conform(
    matrix: Matrix, dim: int, dtype: np.dtype[Any], feature_names: Sequence[str], what: str
) -> Floats:
    """The vectors as a collection stores them: in its order of features and at its precision."""
    values = matrix.values
    if matrix.names and matrix.names != feature_names:
        values = values[:, _feature_order(matrix.names, feature_names, what)]
    if values.shape[1] != dim:
        if not len(values):
            return np.empty((0, dim), dtype)
        raise InvalidArgument(
            f"{what}: row 0 has {values.shape[1]} dimensions, but the collection has {dim}"
        )
    if values.dtype.itemsize > dtype.itemsize:
        _check_narrowing(values, what)
    return np.ascontiguousarray(values, dtype)


def checked_lengths(vectors: Floats, metric: str, what: str) -> NDArray[np.float64]:
    """Each row's length. Refuses a row that has no finite distance to others."""
    result = lengths(vectors)
    longest = LONGEST[vectors.dtype]
    least, most = extremes(result)
    if not most <= longest:
        _refuse_row(vectors, int(np.argmin(result <= longest)), longest, what)
    if metric == "cosine" and least == 0:
        raise InvalidArgument(f"{what}: row {np.argmin(result)} is zero, and so has no cosine")
    return result


def rounded_in_float32(values: Floats) -> NDArray[np.bool_]:
    """Which values are so large that float32 would not even keep their whole part."""
    with np.errstate(over="ignore"):
        rounded: NDArray[np.bool_] = (np.abs(values) > 2**24) & (values.astype(FLOAT32) != values)
    return rounded


def _refuse_row(vectors: Floats, row: int, longest: float, what: str) -> None:
    column = int(np.argmax(np.abs(vectors[row])))  # NaN counts as the greatest
    value = vectors[row, column]
    reason = "not a finite number"
    if np.isfinite(value):
        reason = f"and distances overflow once a vector is longer than {longest:g}"
    raise InvalidArgument(f"{what}: row {row}, column {column} is {value:g}, {reason}")


def _check_narrowing(values: Floats, what: str) -> None:
    if values.max(initial=0) <= 2**24 and values.min(initial=0) >= -(2**24):
        return
    for row, column in np.argwhere(rounded_in_float32(values))[:1]:
        value = values[row, column]
        raise InvalidArgument(
            f"{what}: row {row}, column {column} is {value}, and float32 rounds values above "
            f'{2**24}; create the collection with dtype="float64"'
        )


def _feature_order(given: Sequence[str], known: Sequence[str], what: str) -> list[int]:
    position = {name: index for index, name in enumerate(given)}
    if len(position) < len(given):
        [(name, _)] = Counter(given).most_common(1)
        raise InvalidArgument(f"{what}: two features are named {quoted(name)}")
    if known and position.keys() != set(known):
        missing, extra = set(known) - position.keys(), position.keys() - set(known)
        raise InvalidArgument(
            f"{what}: the features differ from the collection's: "
            f"{quoted(sorted(missing))} are missing, and {quoted(sorted(extra))} are unknown"
        )
    return [position[name] for name in known or given]
