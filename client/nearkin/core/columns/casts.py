"""Giving a column another type: that of the field it is written to, or a field's new one."""

import json
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nearkin.core import limits
from nearkin.core.columns import json_text, timestamps
from nearkin.core.columns.cells import from_objects, to_json
from nearkin.core.columns.checks import CellRefused, check_cells, map_cells
from nearkin.core.columns.column import DTYPES, ITEM_TYPES, Column, ColumnType, nulls, with_nulls

_Convert = Callable[[Any], Any]
#: What a tentative field becomes, by its type and that of the cells which do not fit it.
_SETTLED: dict[tuple[ColumnType, ColumnType], ColumnType] = {
    ("string", "list"): "list",
    ("int", "int_list"): "int_list",
    ("int", "list"): "int_list",  # if the lists are empty
    ("list", "int"): "int_list",
    ("list", "int_list"): "int_list",
    ("list", "json"): "json",
}


def cast_column(column: Column, type: ColumnType, name: str) -> Column:
    """Give written values the stored type, unless that would change one.

    ISO 8601 text is a timestamp, any value is JSON, and an empty list is a list of either kind.
    """
    source = column.type
    if source == type:
        return column
    if not column.has_value.any():
        return nulls(column.size, type)
    if {source, type} == {"int", "float"}:
        values, exact = convert_numbers(column.values, type)
        for row in np.flatnonzero(column.has_value & ~exact)[:1]:
            raise _misfit(column, row, type, name)
        return Column(type, values, column.present)
    if type == "json":
        return _converted(_without_timestamps(column), type, to_json, name)
    if (source, type) == ("string", "timestamp"):
        return _converted(column, type, timestamps.from_text, name)
    if source in ITEM_TYPES and type in ITEM_TYPES:
        return _converted(column, type, _empty_list, name)
    if source == "json" and type in ITEM_TYPES:
        # One stray item makes a whole column of lists JSON, and the error should name its row.
        return _converted(column, type, _json_reader(type), name)
    if column.size == 1 and ITEM_TYPES.get(type) == source:
        # For one row, ["sale"] has been read as a column of one text. The field knows better.
        return _converted(column, type, _listed, name)
    raise _misfit(column, int(np.argmax(column.has_value)), type, name)


def convert_column(column: Column, type: ColumnType, name: str) -> Column:
    """Give stored values a new type. Beyond `cast_column`, it reads and writes text, and makes
    each value a list of one, or the reverse."""
    source = column.type
    if source == type or not column.has_value.any():
        return cast_column(column, type, name)
    if ITEM_TYPES.get(type) == source:
        return _converted(column, type, _listed, name)
    if ITEM_TYPES.get(source) == type:
        return _converted(column, type, _only_item, name)
    if source == "json":
        return _converted(column, type, _json_reader(type), name)
    if type == "string":
        texts = _without_timestamps(column)
        write = repr if source == "float" else json_text.write  # They agree, and `repr` is quicker.
        return texts if texts.type == type else _converted(column, type, write, name)
    if source == "string" and type == "json":
        return check_cells(column._replace(type=type), name)
    if source == "string" and type in ("int", "float", "bool"):
        return _converted(column, type, _json_reader(type), name)
    return cast_column(column, type, name)


def wider_type(stored: ColumnType, incoming: ColumnType, tentative: bool) -> ColumnType | None:
    """The type that a field takes in order to hold values that `cast_column` has refused, if
    `convert_column` can give it to every stored value.

    A field is `tentative` while `leaves_type_open` holds for all that was written to it.
    """
    if (stored, incoming) == ("int", "float"):
        return "float"
    return _SETTLED.get((stored, incoming)) if tentative else None


def leaves_type_open(column: Column) -> bool:
    """Whether these cells may be of another type than they were read as.

    For one row, ["sale"] may have been meant as a list. Empty lists may be lists of anything.
    """
    if column.type == "list":
        return not any(column.filled)
    return column.type in ("string", "int") and (column.size == 1 or not column.has_value.any())


def convert_numbers(
    values: NDArray[Any], type: ColumnType
) -> tuple[NDArray[Any], NDArray[np.bool_]]:
    """Turn integers into floats or back, and tell which values came through unchanged."""
    with np.errstate(invalid="ignore"):
        converted = values.astype(DTYPES[type])
        floats = converted if type == "float" else values
        return converted, (converted.astype(values.dtype) == values) & (floats < 2.0**63)


def _converted(column: Column, type: ColumnType, convert: _Convert, name: str) -> Column:
    try:
        filled = map_cells(convert, column.filled, column.has_value, name)
    except CellRefused as error:
        raise _misfit(column, error.row, type, name) from None
    return check_cells(with_nulls(type, filled.astype(DTYPES[type]), column.has_value), name)


def _misfit(column: Column, row: int, type: ColumnType, name: str) -> CellRefused:
    [value] = _without_timestamps(column.take(slice(row, row + 1))).to_list()
    message = f"{name} holds {type} values, and row {row} has {limits.quoted(value)}"
    if column.type == "json" and type not in ITEM_TYPES and not isinstance(value, list | dict):
        message += " in a column of JSON values"  # The value alone may look as if it fits.
    elif type == "timestamp":
        message += "; use a datetime, or ISO 8601 text such as '2026-05-01T12:00:00Z'"
    return CellRefused.at(row, value, message)


def _without_timestamps(column: Column) -> Column:
    if column.type != "timestamp":
        return column
    return with_nulls("string", timestamps.to_texts(column.filled), column.has_value)


def _listed(value: Any) -> list[Any]:
    return [value]


def _only_item(items: list[Any]) -> Any:
    [item] = items
    return item


def _empty_list(items: list[Any]) -> list[Any]:
    if items:
        raise ValueError("the list has items")
    return items


def _json_reader(type: ColumnType) -> _Convert:
    """A function from JSON text to a cell of this type."""
    plain = {"int": int, "float": float, "bool": bool, "string": str}.get(type)

    def read(text: str) -> Any:
        json_text.check(text)
        value = json.loads(text)
        if value.__class__ is plain:
            return value
        cell = from_objects([value], "")
        if cell.type == "json" or ITEM_TYPES.get(type) == cell.type:
            raise ValueError("it is of another type")
        return cast_column(cell, type, "").values[0]

    return read
