"""Columns of ids, labels and metadata, as the SDK and the server both hold them in flight."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import Any, Literal, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from nearkin.core import limits
from nearkin.core.vector_input import untensored
from nearkin.errors import InvalidArgument

#: "null" is the type of a column in which no cell has a value.
ColumnType = Literal["null", "int", "float", "bool", "string", "list"]

DTYPES: dict[ColumnType, np.dtype[Any]] = {
    "null": np.dtype(object),
    "int": np.dtype("<i8"),
    "float": np.dtype("<f8"),
    "bool": np.dtype(bool),
    "string": np.dtype(object),
    "list": np.dtype(object),
}
ID, LABEL = "id", "label"


class Column(NamedTuple):
    """One typed value for each of a run of rows, any of which may be null."""

    type: ColumnType
    #: One for each cell; arbitrary in a null one.
    values: NDArray[Any]
    #: Whether each cell has a value. None says that all have.
    present: NDArray[np.bool_] | None = None

    @property
    def size(self) -> int:
        return len(self.values)

    @property
    def filled(self) -> NDArray[Any]:
        """The values, without the nulls."""
        return self.values if self.present is None else self.values[self.present]

    @property
    def has_value(self) -> NDArray[np.bool_]:
        return np.ones(self.size, bool) if self.present is None else self.present

    def take(self, rows: slice | NDArray[Any]) -> "Column":
        present = None if self.present is None else self.present[rows]
        return Column(self.type, self.values[rows], present)

    def to_array(self) -> NDArray[Any]:
        """The array that users see: one of objects, with None, if there are nulls."""
        if self.present is None or self.present.all():
            return self.values
        cells = self.values.astype(object)
        cells[~self.present] = None
        return cells

    def cell_bytes(self) -> NDArray[np.int64]:
        """An upper bound on each cell's size in a message."""
        sizes = np.full(self.size, 12)
        if self.type == "string":
            sizes[self.has_value] += 4 * _lengths(self.filled)
        elif self.type == "list":
            sizes[self.has_value] += 4 * _lengths(map("_".join, self.filled))
        return sizes


def objects(cells: Iterable[Any]) -> NDArray[np.object_]:
    return np.fromiter(cells, object)


def with_nulls(type: ColumnType, filled: NDArray[Any], present: NDArray[np.bool_]) -> Column:
    """Spread values over the cells that are present."""
    if len(filled) == len(present):
        return Column(type, filled)
    values = np.zeros(len(present), DTYPES[type])
    values[present] = filled
    return Column(type, values, present)


def nulls(size: int, type: ColumnType = "null") -> Column:
    return Column(type, np.zeros(size, DTYPES[type]), np.zeros(size, bool))


def concatenate(parts: Sequence[Column]) -> Column:
    if len(parts) == 1:
        return parts[0]
    type = next((part.type for part in parts if part.type != "null"), parts[0].type)
    parts = [part if part.type == type else nulls(part.size, type) for part in parts]
    values = np.concatenate([part.values for part in parts])
    if all(part.present is None for part in parts):
        return Column(type, values)
    return Column(type, values, np.concatenate([part.has_value for part in parts]))


def join_columns(parts: Sequence[Mapping[str, Column]]) -> dict[str, Column]:
    """Stack tables. One that has ids may lack a column, which a write added between responses."""
    names = dict.fromkeys(name for part in parts for name in part)
    return {
        name: concatenate([part.get(name) or nulls(part[ID].size) for part in parts])
        for name in names
    }


def as_column(cells: object, name: str) -> Column:
    """Read what a user gave. None, NaN and pandas' NA are nulls; a lone value is one cell."""
    if isinstance(cells, Column):
        return cells
    if type(cells) is int or (type(cells) is list and set(map(type, cells)) == {int}):
        array = np.array(cells, ndmin=1)
        if array.dtype == DTYPES["int"]:  # Otherwise one is too large, and is named below.
            return Column("int", array)
    if hasattr(cells, "to_numpy") and not isinstance(getattr(cells, "dtype", None), np.dtype):
        # Left to themselves, pandas and Arrow turn integers with nulls into floats.
        cells = cast(Any, cells).to_pylist() if hasattr(cells, "to_pylist") else _cells_of(cells)
    if hasattr(cells, "__array__"):
        array = np.atleast_1d(np.asarray(untensored(cells)))
        if array.ndim == 2 and array.shape[1] == 1 and array.dtype.kind in "iufb":
            array = array[:, 0]
        if array.dtype.kind in "iufb":
            return _from_numbers(array, name)
        if array.dtype.kind not in "OUT":
            raise InvalidArgument(f"{name} holds {array.dtype} values; use numbers or text")
        cells = array.tolist()
    if isinstance(cells, Mapping):
        raise InvalidArgument(f"{name} must have one value for each row, but is a mapping")
    lone = isinstance(cells, str | bytes) or not isinstance(cells, Iterable)
    return _from_objects([cells] if lone else list(cast(Iterable[Any], cells)), name)


def as_ids(ids: object, name: str = "ids") -> Column:
    return check_ids(as_column(ids, name), name)


def check_ids(ids: Column, name: str = "ids") -> Column:
    if not ids.size:
        return nulls(0)
    if ids.present is not None and not ids.present.all():
        raise InvalidArgument(f"{name}: row {np.argmin(ids.present)} has no id")
    if ids.type not in ("int", "string"):
        raise InvalidArgument(f"{name} must be integers or strings, not {ids.type} values")
    return ids


def check_cells(column: Column, name: str) -> Column:
    """Refuse the values that no column may hold."""
    if column.type == "float" and not np.isfinite(column.filled).all():
        row = np.argmax(~np.isfinite(column.values) & column.has_value)
        raise InvalidArgument(f"{name}: row {row} is {column.values[row]}, not a finite number")
    if column.type in ("string", "list"):
        texts = column.filled.tolist()
        if column.type == "list":
            longest = max(map(len, texts), default=0)
            limits.check(f"the length of a list in {name}", longest, limits.LIST_ITEMS)
            texts = list(chain.from_iterable(texts))
        longest = max(map(len, texts), default=0)
        limits.check(f"the length of a text in {name}", longest, limits.TEXT_LENGTH)
    return column


def cast_column(column: Column, type: ColumnType, name: str) -> Column:
    """Give a column the stored type, unless that would change a value."""
    if column.type == type:
        return column
    if not column.has_value.any():
        return nulls(column.size, type)
    changed = column.has_value
    if {column.type, type} == {"int", "float"}:
        values, exact = convert_numbers(column.values, type)
        changed = changed & ~exact
        if not changed.any():
            return Column(type, values, column.present)
    row = int(np.argmax(changed))
    value = limits.quoted(column.values[row : row + 1].tolist()[0])
    raise InvalidArgument(f"{name} holds {type} values, and row {row} has {value}")


def convert_numbers(
    values: NDArray[Any], type: ColumnType
) -> tuple[NDArray[Any], NDArray[np.bool_]]:
    """Turn integers into floats or back, and tell which values came through unchanged."""
    with np.errstate(invalid="ignore"):
        converted = values.astype(DTYPES[type])
        floats = converted if type == "float" else values
        return converted, (converted.astype(values.dtype) == values) & (floats < 2.0**63)


def _lengths(texts: Iterable[str]) -> NDArray[np.int64]:
    return np.fromiter(map(len, texts), np.int64)


def _cells_of(table: Any) -> Any:
    if getattr(table, "ndim", 1) == 2:
        return table.to_numpy()
    return table.to_list() if hasattr(table, "to_list") else list(table)


def _from_numbers(array: NDArray[Any], name: str) -> Column:
    if array.ndim != 1:
        raise InvalidArgument(f"{name} must have one value for each row, not shape {array.shape}")
    if array.dtype.kind == "b":
        return Column("bool", array)
    if array.dtype.kind == "f":
        present = ~np.isnan(array)
        if not present.any():
            return nulls(len(array))
        return check_cells(with_nulls("float", array[present].astype("<f8"), present), name)
    if array.dtype == np.uint64 and array.max(initial=0) >= 2**63:
        return _from_objects(array.tolist(), name)
    return Column("int", array.astype("<i8", copy=False))


_TYPES: list[tuple[ColumnType, Any]] = [
    ("bool", bool | np.bool_),
    ("int", int | np.integer),
    ("float", float | np.floating),
    ("string", str),
    ("list", list | tuple | np.ndarray),
]


def _type_of(kind: type, name: str) -> ColumnType:
    if kind.__name__ in ("NoneType", "NAType"):
        return "null"
    for type, kinds in _TYPES:
        if issubclass(kind, kinds):
            return type
    raise InvalidArgument(f"{name} holds a {kind.__name__}; use numbers, text or booleans")


def _from_objects(cells: list[Any], name: str) -> Column:
    type_of = {kind: _type_of(kind, name) for kind in set(map(type, cells))}
    values = objects(cells)
    present = np.ones(len(cells), bool)
    found = set(type_of.values())
    if len(found) > 1 or found & {"null", "float"}:
        types = objects(map(type_of.__getitem__, map(type, cells)))
        floats = types == "float"
        present = types != "null"
        present[floats] = ~np.isnan(values[floats].astype(float))
        found = set(types[present])
        if found == {"int", "float"}:
            integers = _typed("int", values[types == "int"], types == "int", name)
            cast_column(integers, "float", name)
            found = {"float"}
    if len(found) > 1:
        raise InvalidArgument(f"{name} mixes {' and '.join(sorted(found))} values")
    if not found:
        return nulls(len(cells))
    return check_cells(_typed(found.pop(), values[present], present, name), name)


def _typed(type: ColumnType, filled: NDArray[Any], present: NDArray[np.bool_], name: str) -> Column:
    try:
        if type == "list":
            filled = objects(map(list, filled))
            "".join(chain.from_iterable(filled)).encode()
        elif type == "string":
            "".join(filled.tolist()).encode()
        elif type == "int":
            filled = objects(map(int, filled))
        return with_nulls(type, filled.astype(DTYPES[type], copy=False), present)
    except OverflowError:
        first = np.argmax((filled >= 2**63) | (filled < -(2**63)))
        row, value = np.flatnonzero(present)[first], filled[first]
        raise InvalidArgument(f"{name}: row {row} is {value}, outside signed 64 bits") from None
    except TypeError:
        raise InvalidArgument(f"{name}: the items of a list must be strings") from None
    except UnicodeEncodeError:
        raise InvalidArgument(f"{name} holds a lone surrogate, which is not valid text") from None
