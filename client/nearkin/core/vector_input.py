"""Reading vectors from the arrays, tensors and tables that users have."""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from itertools import filterfalse
from numbers import Number
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nearkin.core.columns import Column, ColumnType, as_columns, cast_column, concatenate, frames
from nearkin.core.columns.arrays import as_array, is_array
from nearkin.core.columns.arrays import untensored as untensored
from nearkin.core.columns.cells import is_null
from nearkin.core.columns.reading import is_lone
from nearkin.core.columns.tables import as_table, check_equal_sizes, has_names, is_table
from nearkin.core.limits import quoted
from nearkin.core.vectors import FLOAT32, FLOAT64, INT8, STORED_DTYPES, Floats, Matrix
from nearkin.errors import InvalidArgument

_NUMBERS = "iufb"
NUMBER_TYPES: tuple[ColumnType, ...] = ("int", "float", "bool")
#: What the columns of a table can hold, if they are to be features.
CELL_TYPES: tuple[ColumnType, ...] = (*NUMBER_TYPES, "string", "timestamp")


def as_matrix(vectors: Any, what: str) -> Matrix:
    """Read what a user gave, without changing a value. One vector is a batch of one.

    A table with text, dates or gaps is kept as cells, since only its collection knows if it may.
    """
    names: tuple[str, ...] = ()
    array = vectors
    if type(vectors) is not np.ndarray or vectors.dtype.kind not in _NUMBERS:
        if isinstance(vectors, Matrix):
            return vectors
        try:
            array, names = _read(vectors, what)
        except InvalidArgument:
            if not (columns := _table_cells(vectors, what)):
                raise
            return Matrix.of_table(columns)
    if array.dtype != FLOAT32 and array.dtype not in STORED_DTYPES.values():
        # Booleans become int8, since only uint8 may be taken for packed bits.
        array = array.astype(INT8) if array.dtype == bool else _as_floats(array, what)
    if array.ndim == 1:
        array = array[None] if len(array) else array.reshape(0, 0)
    if array.ndim != 2:
        raise InvalidArgument(f"{what} must be one vector or a matrix, not shape {array.shape}")
    return Matrix(array, names)


def as_numbers(matrix: Matrix, takes_gaps: bool, what: str) -> Matrix:
    """A matrix without cells. A gap becomes NaN, if it is taken at all."""
    if not matrix.cells:
        return matrix
    values = np.full((len(matrix.values), len(matrix.cells)), np.nan)
    for place, (name, column) in enumerate(zip(matrix.names, matrix.cells, strict=True)):
        is_number = column.has_value & (column.type in NUMBER_TYPES)
        is_wrong = ~is_number & column.has_value if takes_gaps else ~is_number
        for row in np.flatnonzero(is_wrong)[:1]:
            raise _not_a_number(column.take(slice(row, row + 1)).to_list()[0], row, name, what)
        if is_number.any():
            values[is_number, place] = _as_floats(column.filled, f"{what}[{quoted(name)}]")
    return Matrix(values, matrix.names)


def cells_of(matrix: Matrix) -> Sequence[Column]:
    """The columns of a table, or those of a matrix, in which NaN is a gap."""
    if matrix.cells:
        return matrix.cells
    return [Column("float", own, ~np.isnan(own)) for own in matrix.values.astype(FLOAT64).T]


def stack_tables(tables: Sequence[Matrix], what: str) -> Matrix:
    """The rows of several tables in turn. Whole numbers beside floats become floats."""
    if len({frozenset(table.names) for table in tables}) > 1:
        raise InvalidArgument(f"{what} must have the same columns throughout")
    parts = [dict(zip(table.names, cells_of(table), strict=True)) for table in tables]
    columns = {}
    for name in tables[0].names:
        types = [part[name].type for part in parts if part[name].has_value.any()]
        type: ColumnType = "float" if "float" in types or not types else types[0]
        label = f"{what}[{quoted(name)}]"
        columns[name] = concatenate([cast_column(part[name], type, label) for part in parts])
    return Matrix.of_table(columns)


def _table_cells(table: Any, what: str) -> dict[str, Column]:
    """The columns of a table whose cells could all be encoded. Of anything else, none."""
    frames.wrap(table, what)  # If it cannot be read at all, this names it as the caller does.
    columns = as_columns(table, what) if is_table(table) and not hasattr(table, "toarray") else {}
    are_plain = all(column.type in (*CELL_TYPES, "null") for column in columns.values())
    return columns if are_plain else {}


def is_one_vector(vectors: Any) -> bool:
    """Whether it is a vector by itself, as against a batch that happens to have one."""
    if isinstance(vectors, list | tuple):
        return bool(vectors) and isinstance(vectors[0], Number)
    return getattr(vectors, "ndim", None) == 1 and vectors.dtype != object


def _read(vectors: Any, what: str) -> tuple[NDArray[Any], tuple[str, ...]]:
    """An array of numbers, and the names of its columns if it has them."""
    if type(vectors) is list and vectors and type(vectors[0]) is float:
        return _from_rows(vectors, what), ()
    if hasattr(type(vectors), "iloc") and vectors.ndim == 1 and is_table(vectors):
        # One row of a pandas frame, which would be slow to take apart into columns.
        return _from_rows(vectors.to_numpy(), what, names := tuple(vectors.index)), names
    if (wrapped := frames.wrap(vectors, what)) is not None:
        with frames.reading(what):
            if frames.is_frame(wrapped):
                return _from_frame(wrapped, what)
            vectors = _numpy_of(wrapped)
    if isinstance(vectors, Iterator) or (
        type(vectors) is np.ndarray and vectors.dtype == object and vectors.ndim == 1
    ):
        vectors = list(vectors)
    if is_table(vectors) and not hasattr(vectors, "toarray"):
        return _from_columns(as_table(vectors, what).cells, what)
    if is_array(vectors):
        return _from_rows(_unmasked(vectors, what), what), ()
    if isinstance(vectors, bytes | bytearray):
        return np.frombuffer(vectors, np.uint8), ()
    if isinstance(vectors, Set):
        raise InvalidArgument(f"{what} is a set, which has no order; use a list")
    return _from_rows(np.array(vectors, object) if is_lone(vectors) else list(vectors), what), ()


def _from_frame(frame: Any, what: str) -> tuple[NDArray[Any], tuple[str, ...]]:
    dtypes = set(frame.schema.dtypes())
    # Integers beside floats would be rounded without a word, so those go column by column.
    if all(dtype.is_float() for dtype in dtypes) or (
        len(dtypes) == 1 and dtypes.pop().is_integer()
    ):
        array = frame.to_numpy() if frame.columns else np.empty((len(frame), 0))
        if array.dtype.kind in _NUMBERS and not np.isnan(array).any():
            return array, tuple(frame.columns) if has_names(frame.columns) else ()
    return _from_columns(dict(zip(frame.columns, frame.iter_columns(), strict=True)), what)


def _from_columns(table: Mapping[Any, Any], what: str) -> tuple[NDArray[Any], tuple[str, ...]]:
    """Stack columns of numbers. A table may instead have one column, of whole vectors."""
    columns = {}
    for name, cells in table.items():
        label = f"{what}[{quoted(name)}]"
        if (series := frames.wrap(cells, label)) is not None:
            cells = _numpy_of(series)
        elif is_array(cells):
            cells = np.atleast_1d(_unmasked(cells, label))
        else:
            cells = np.fromiter([cells] if is_lone(cells) else cells, object)
        if cells.ndim > 1 or not is_lone(next(filterfalse(is_null, cells), None)):
            if len(table) > 1:
                raise InvalidArgument(f"{label} holds whole vectors, so pass that column alone")
            return _from_rows(cells, label), ()
        column = columns[name] = _as_floats(_from_rows(cells[:, None], what, [name]), label)
        for row in np.flatnonzero(np.isnan(column))[:1]:
            raise _not_a_number(None, row, name, what)
    check_equal_sizes({name: len(column) for name, column in columns.items()}, what)
    array = np.hstack(list(columns.values())) if columns else np.empty((0, 0))
    return array, tuple(columns) if has_names(columns) else ()


def _numpy_of(series: Any) -> NDArray[Any]:
    values: NDArray[Any] = series.to_numpy()
    if values.ndim > 1 and series.null_count():  # A missing vector has become a row of NaN.
        return np.fromiter(series.to_list(), object)
    return values


def _unmasked(values: Any, what: str) -> NDArray[Any]:
    array, mask = as_array(values, what)
    if mask is not None:
        row, *_, column = np.argwhere(np.atleast_2d(mask))[0]
        raise InvalidArgument(f"{what}: row {row}, column {column} is masked, and so has no value")
    return array


def _from_rows(rows: Any, what: str, names: Sequence[Any] = ()) -> NDArray[Any]:
    """An array of numbers from a list or an array, of numbers or of vectors."""
    if isinstance(rows, np.ndarray):
        if rows.dtype.kind in _NUMBERS:
            return rows
        if rows.dtype.kind in "mM" and rows.size:  # `tolist` would make integers of them.
            raise _not_a_number(rows.flat[0], 0, names[0] if names else 0, what)
        rows = rows.tolist()
        if not isinstance(rows, list):
            raise InvalidArgument(
                f"{what} must have the shape of a vector or a matrix, but is {quoted(rows)}"
            )
    if (
        rows
        and type(rows[0]) is not float
        and not set(map(type, rows)) <= {list, np.ndarray, int, float}
    ):
        rows = [_plain_row(row, f"{what}[{place}]") for place, row in enumerate(rows)]
    try:
        array, _ = as_array(np.asarray(rows), what)
        if array.dtype.kind in _NUMBERS:
            return array
    except (TypeError, ValueError, RuntimeError):
        pass
    return _from_odd_rows(rows, what, names)


def _plain_row(row: Any, what: str) -> Any:
    if is_table(row):
        raise InvalidArgument(f"{what} has names, but the first row has none to match them with")
    if is_array(row) and not isinstance(row, np.generic) and not is_null(row):
        return _unmasked(row, what)
    if isinstance(row, bytes | bytearray):
        return np.frombuffer(row, np.uint8)
    return list(row) if isinstance(row, Iterator) else row


def _from_odd_rows(rows: list[Any], what: str, names: Sequence[Any]) -> NDArray[Any]:
    """Name what NumPy could not read as a matrix of numbers. Only Decimals get through."""
    is_one = all(map(is_lone, rows)) and not all(map(is_null, rows[:2]))
    matrix: list[list[float]] = []
    for row, vector in enumerate([rows] if is_one else rows):
        if is_null(vector):
            raise InvalidArgument(f"{what}: row {row} has no vector; it is missing")
        if is_lone(vector) or isinstance(vector, Set) or not isinstance(vector, Iterable):
            raise InvalidArgument(f"{what}: row {row} is {quoted(vector)}, not a vector")
        numbers = [
            _number(value, row, names[column] if names else column, what)
            for column, value in enumerate(vector)
        ]
        if matrix and len(numbers) != len(matrix[0]):
            raise InvalidArgument(
                f"{what}: row {row} has {len(numbers)} dimensions, but row 0 has {len(matrix[0])}"
            )
        matrix.append(numbers)
    return np.array(matrix)


def _number(value: Any, row: int, column: Any, what: str) -> float:
    if not isinstance(value, Number | np.bool_) or isinstance(value, complex | np.complexfloating):
        raise _not_a_number(value, row, column, what)
    if isinstance(value, int) and (abs(value) >= 2**1023 or float(value) != value):
        raise InvalidArgument(
            f"{what}: row {row}, column {quoted(column)} is an integer that float64 would round"
        )
    try:
        return float(value)  # type: ignore[arg-type]
    except (TypeError, ValueError):
        raise _not_a_number(value, row, column, what) from None


def _not_a_number(value: Any, row: int, column: Any, what: str) -> InvalidArgument:
    found = "missing" if is_null(value) else quoted(value)
    return InvalidArgument(
        f"{what}: row {row}, column {quoted(column)} is {found}, but vectors must be real numbers"
    )


def _as_floats(array: NDArray[Any], what: str) -> Floats:
    if array.dtype.kind in "iu" and array.dtype.itemsize > 2:
        peak = max(int(array.max(initial=0)), -int(array.min(initial=0)))
        if peak > 2**53 and (array.astype(FLOAT64).astype(object) != array.astype(object)).any():
            raise InvalidArgument(f"{what} holds integers above {2**53} that float64 would round")
        return array.astype(FLOAT32 if peak <= 2**24 else FLOAT64)
    return array.astype(FLOAT32 if array.dtype.itemsize <= 4 else FLOAT64, copy=False)
