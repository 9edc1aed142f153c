"""The column itself, and the joining of columns."""

import json
from collections.abc import Iterable, Mapping, Sequence, Sized
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin.core.columns import timestamps
from nearkin.errors import FailedPrecondition

#: "null" is the type of a column in which no cell has a value.
ColumnType = Literal[
    "null", "int", "float", "bool", "string", "list", "int_list", "timestamp", "json"
]
#: The types that a label can have.
SCALAR_TYPES: tuple[ColumnType, ...] = ("null", "int", "float", "bool", "string")
#: The type of the items of each type of list.
ITEM_TYPES: dict[ColumnType, ColumnType] = {"list": "string", "int_list": "int"}

#: How `Column.values` holds each type. A list is a Python list, a timestamp is the microseconds
#: since 1970 in UTC, and a JSON value is its text.
DTYPES: dict[ColumnType, np.dtype[Any]] = {
    "null": np.dtype(object),
    "int": np.dtype("<i8"),
    "float": np.dtype("<f8"),
    "bool": np.dtype(bool),
    "string": np.dtype(object),
    "list": np.dtype(object),
    "int_list": np.dtype(object),
    "timestamp": np.dtype("<i8"),
    "json": np.dtype(object),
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
        """The array that users see: one of objects, with None, if there are nulls.

        Timestamps are always `datetime64`, with NaT for a null.
        """
        if self.type == "timestamp":
            times = self.values.view(timestamps.DATETIME)
            return np.where(self.has_value, times, np.datetime64("NaT", "us"))
        if self.type == "json":
            return self._spread(objects(map(json.loads, self.filled)))
        return self._spread(self.filled)

    def to_list(self) -> list[Any]:
        """The cells as Python's own values. A timestamp is a `datetime` in UTC."""
        is_time = self.type == "timestamp"
        cells = self._spread(timestamps.to_datetimes(self.filled)) if is_time else self.to_array()
        return list(cells.tolist())

    def raw_cells(self) -> list[Any]:
        """The cells as `values` holds them, with None for a null."""
        return list(self._spread(self.filled).tolist())

    def cell_bytes(self) -> NDArray[np.int64]:
        """An upper bound on each cell's size in a message."""
        sizes = np.full(self.size, 12)
        if self.type in ("string", "json"):
            sizes[self.has_value] += 4 * _lengths(self.filled)
        elif self.type == "list":
            sizes[self.has_value] += 4 * _lengths(map("_".join, self.filled))
        elif self.type == "int_list":
            sizes[self.has_value] += 10 * _lengths(self.filled)
        elif self.type == "timestamp":
            sizes += timestamps.TEXT_LENGTH
        return sizes

    def _spread(self, filled: NDArray[Any]) -> NDArray[Any]:
        if len(filled) == self.size:
            return filled
        cells = np.full(self.size, None)
        cells[self.present] = filled
        return cells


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
    """The cells of several columns in turn. One that has no values may be of any type."""
    if len(parts) == 1:
        return parts[0]
    types = {part.type for part in parts}
    type = types.pop() if len(types) == 1 else _type_of_values(parts)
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


def _type_of_values(parts: Sequence[Column]) -> ColumnType:
    typed = [part for part in parts if part.type != "null"]
    types = sorted({part.type for part in typed if part.has_value.any()})
    # A large read takes several requests, and a write or `alter` can come between them.
    if len(types) > 1:
        raise FailedPrecondition(
            f"a column had {' and '.join(types)} values, since its type changed during the call; "
            "make the call again"
        )
    return types[0] if types else typed[0].type


def _lengths(cells: Iterable[Sized]) -> NDArray[np.int64]:
    return np.fromiter(map(len, cells), np.int64)
