"""Checking vectors. The server checks each request with this code, and the SDK
checks with it a whole call that it has to split."""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin.core.columns import Column
from nearkin.core.limits import quoted
from nearkin.errors import InvalidArgument

Floats = NDArray[np.floating[Any]]
#: Rows in any of the types that a collection can store.
Numbers = NDArray[Any]

FLOAT16, FLOAT32, FLOAT64 = np.dtype("<f2"), np.dtype("<f4"), np.dtype("<f8")
INT8, UINT8 = np.dtype("i1"), np.dtype("u1")
Dtype = Literal["float32", "float64", "float16", "int8", "uint8"]
#: The types that a collection can store its vectors in, and that the wire can carry.
STORED_DTYPES: dict[Dtype, np.dtype[Any]] = {
    "float32": FLOAT32,
    "float64": FLOAT64,
    "float16": FLOAT16,
    "int8": INT8,
    "uint8": UINT8,
}
# Between vectors no longer than this, squared distances stay finite.
LONGEST = dict.fromkeys(STORED_DTYPES.values(), 1e18) | {FLOAT64: 1e150}
# Squares of numbers below this start to vanish in float64.
_TINY = 1e-140


class Matrix(NamedTuple):
    """Vectors as a user gave them, before they are checked against a collection."""

    #: Shape (rows, columns), in one of `STORED_DTYPES`.
    values: Numbers
    #: The names of the features, or none.
    names: tuple[str, ...] = ()
    #: For a table with text, dates or gaps: the column of each name. `values` then only counts
    #: the rows, until a collection's scale encodes them.
    cells: tuple[Column, ...] = ()

    @classmethod
    def of_table(cls, columns: Mapping[str, Column]) -> "Matrix":
        """There is at least one column, and all have one size."""
        cells = tuple(columns.values())
        return cls(np.empty((cells[0].size, 0), FLOAT32), tuple(columns), cells)

    def take(self, rows: slice | NDArray[Any]) -> "Matrix":
        return Matrix(self.values[rows], self.names, tuple(own.take(rows) for own in self.cells))

    def row_bytes(self) -> NDArray[np.int64]:
        """An upper bound on each row's size in a message."""
        sizes = np.full(len(self.values), self.values[:1].nbytes)
        for column in self.cells:
            sizes += column.cell_bytes()
        return sizes


class RowFormat(NamedTuple):
    """How vectors of `dim` dimensions lie in memory, in the log and in files."""

    dim: int
    dtype: np.dtype[Any]
    #: Whether each dimension is one bit. Eight share a byte, in the order of `np.packbits`.
    is_bits: bool = False

    @classmethod
    def of(cls, dim: int, dtype: Dtype, metric: str) -> "RowFormat":
        return cls(dim, UINT8, True) if metric == "hamming" else cls(dim, STORED_DTYPES[dtype])

    @property
    def width(self) -> int:
        """The number of columns of an array of these rows."""
        return math.ceil(self.dim / 8) if self.is_bits else self.dim

    @property
    def row_bytes(self) -> int:
        return self.width * self.dtype.itemsize

    @property
    def is_narrow(self) -> bool:
        return self.dtype.itemsize < FLOAT32.itemsize

    def for_queries(self) -> "RowFormat":
        """Queries of narrow numbers keep float32, so that they may lie between stored values."""
        return RowFormat(self.dim, FLOAT32) if self.is_narrow and not self.is_bits else self

    def empty(self, rows: int) -> Numbers:
        return np.empty((rows, self.width), self.dtype)

    def view(self, buffer: Any) -> Numbers:
        """The rows that these bytes hold, without a copy."""
        return np.frombuffer(buffer, self.dtype).reshape(-1, self.width)

    def plain(self, values: Numbers) -> Floats:
        """These rows as a float for each dimension, which no collection takes for packed bits."""
        return widened(np.unpackbits(values, axis=1, count=self.dim) if self.is_bits else values)

    def conform(self, matrix: Matrix, feature_names: Sequence[str], what: str) -> Numbers:
        """The vectors in this format, and in a collection's order of features."""
        if self.is_bits:
            return _as_bits(matrix, self, feature_names, what)
        return conform(matrix, self.dim, self.dtype, feature_names, what)


def default_dtype(metric: str | None) -> Dtype:
    return "uint8" if metric == "hamming" else "float32"


def widened(values: Numbers) -> Floats:
    """Narrow numbers in float32, which holds each of them exactly. Others stay as they are."""
    return values.astype(FLOAT32) if values.itemsize < FLOAT32.itemsize else values


def lengths(vectors: Numbers) -> NDArray[np.float64]:
    """The Euclidean length of each row, right at any scale."""
    if len(vectors) == 1 and vectors.itemsize <= 4:  # a lone query, at a third of the cost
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
) -> Numbers:
    """The vectors as a collection stores them: in its order of features and at its precision."""
    values = matrix.values
    if matrix.names and matrix.names != feature_names:
        values = values[:, feature_order(matrix.names, feature_names, what)]
    if values.shape[1] != dim:
        if not len(values):
            return np.empty((0, dim), dtype)
        raise InvalidArgument(
            f"{what}: row 0 has {values.shape[1]} dimensions, but the collection has {dim}"
        )
    if values.dtype != dtype:
        if dtype.itemsize < FLOAT32.itemsize:
            return _narrowed(values, dtype, what)
        if values.itemsize > dtype.itemsize:
            _check_float32(values, what)
    return np.ascontiguousarray(values, dtype)


def checked_lengths(vectors: Numbers, metric: str, what: str) -> NDArray[np.float64]:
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


def _refuse_row(vectors: Numbers, row: int, longest: float, what: str) -> None:
    column = int(np.argmax(np.abs(vectors[row])))  # NaN counts as the greatest
    value = vectors[row, column]
    reason = "not a finite number"
    if np.isfinite(value):
        reason = f"and distances overflow once a vector is longer than {longest:g}"
    raise InvalidArgument(f"{what}: row {row}, column {column} is {value:g}, {reason}")


def _check_float32(values: Floats, what: str) -> None:
    if values.max(initial=0) <= 2**24 and values.min(initial=0) >= -(2**24):
        return
    for row, column in np.argwhere(rounded_in_float32(values))[:1]:
        value = values[row, column]
        raise InvalidArgument(
            f"{what}: row {row}, column {column} is {value}, and float32 rounds values above "
            f'{2**24}; create the collection with dtype="float64"'
        )


def _narrowed(values: Numbers, dtype: np.dtype[Any], what: str) -> Numbers:
    """float16 rounds, and must not overflow. An integer type must keep every value."""
    with np.errstate(over="ignore", invalid="ignore"):
        result = values.astype(dtype, order="C")
    if dtype == FLOAT16:
        is_lost = np.isinf(result) & np.isfinite(values)
        holds = f"numbers up to {float(np.finfo(dtype).max):g}"
    else:
        is_lost = result != values
        holds = f"whole numbers from {np.iinfo(dtype).min} to {np.iinfo(dtype).max}"
    if is_lost.any():
        raise InvalidArgument(f"{what}: {_first(values, is_lost)}, but {dtype} holds only {holds}")
    return result


def _as_bits(matrix: Matrix, format: RowFormat, feature_names: Sequence[str], what: str) -> Numbers:
    """Pack a 0 or 1 for each bit, or check bytes that are packed already.

    Only uint8 can be bytes, so that bits which are eight times too few are not taken for them.
    """
    (values, names, _), dim, width = matrix, format.dim, format.width
    columns = values.shape[1]
    # A single bit has one column either way. Packed, it is 0 or 128.
    is_packed = values.dtype == UINT8 and columns == width and (dim > 1 or (values > 1).any())
    if is_packed and len(names) in (0, dim):
        if dim % 8 and (spare := values[:, -1] & (0xFF >> dim % 8)).any():
            raise InvalidArgument(
                f"{what}: row {np.argmax(spare > 0)} has a bit set beyond the collection's {dim}; "
                "np.packbits fills a byte from its highest bit, and leaves the rest 0"
            )
        if not names or names == feature_names:
            return np.ascontiguousarray(values)
        values = np.unpackbits(values, axis=1, count=dim)  # Another collection's may be reordered.
    elif columns != dim and len(values):
        raise InvalidArgument(
            f"{what}: row 0 has {columns} {'named ' if names else ''}columns, but the collection "
            f"takes {dim} bits, each 0 or 1, or the {width} uint8 bytes that np.packbits makes"
        )
    bits = conform(Matrix(values, names), dim, values.dtype, feature_names, what)
    is_set = bits == 1
    if (is_other := bits != is_set).any():
        raise InvalidArgument(
            f"{what}: {_first(bits, is_other)}, but a bit is 0 or 1; if these are packed bytes, "
            f"the collection needs dim={8 * dim}, which counts bits"
        )
    return np.packbits(is_set, axis=1)


def _first(values: Numbers, is_wrong: NDArray[np.bool_]) -> str:
    row, column = np.unravel_index(np.argmax(is_wrong), is_wrong.shape)
    return f"row {row}, column {column} is {values[row, column]!s}"


def feature_order(given: Sequence[str], known: Sequence[str], what: str) -> list[int]:
    position = {name: index for index, name in enumerate(given)}
    if len(position) < len(given):
        [(name, _)] = Counter(given).most_common(1)
        raise InvalidArgument(f"{what}: two features are named {quoted(name)}")
    if known and position.keys() != set(known):
        # A file with no header leaves only the places of its features, which fit any names.
        if all(re.fullmatch(r"column \d+", name) for name in known):
            return list(range(len(given)))
        missing, extra = set(known) - position.keys(), position.keys() - set(known)
        faults = [f"{quoted(sorted(missing))} are missing"] if missing else []
        if extra:
            faults.append(f"{quoted(sorted(extra))} are unknown")
        advice = "" if missing else "; leave those columns out"
        raise InvalidArgument(
            f"{what}: the features differ from the collection's: {', and '.join(faults)}{advice}"
        )
    return [position[name] for name in known or given]
