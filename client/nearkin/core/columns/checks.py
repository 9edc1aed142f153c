"""The values that no column may hold, and errors that name the row of one."""

from collections.abc import Callable
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nearkin.core import limits
from nearkin.core.columns import json_text, timestamps
from nearkin.core.columns.column import ITEM_TYPES, Column, nulls
from nearkin.errors import InvalidArgument


class CellRefused(InvalidArgument):
    """One cell of a column is at fault. A caller who knows that row's id can name it instead."""

    row: int
    value: Any

    @classmethod
    def at(cls, row: int, value: Any, message: str) -> "CellRefused":
        error = cls(message)
        error.row, error.value = int(row), value
        return error


def map_cells(
    function: Callable[[Any], Any], filled: NDArray[Any], present: NDArray[np.bool_], name: str
) -> NDArray[np.object_]:
    """Apply a function to the cells that are present, and name the row of any that it refuses.

    The function refuses with a `ValueError`, whose text is the reason.
    """
    results: list[Any] = []
    try:
        results.extend(map(function, filled.tolist()))
    except ValueError as error:
        # `extend` has kept the results that came before the error.
        row, value = np.flatnonzero(present)[len(results)], filled.item(len(results))
        message = f"{name}: row {row} is {limits.quoted(value)}, but {error}"
        raise CellRefused.at(row, value, message) from None
    return np.fromiter(results, object, len(results))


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
    type, values, _ = column
    if type == "float" and not np.isfinite(column.filled).all():
        row = int(np.argmax(~np.isfinite(values) & column.has_value))
        message = f"{name}: row {row} is {values[row]}, not a finite number"
        raise CellRefused.at(row, values[row], message)
    if type == "timestamp":
        outside = ((values < timestamps.FIRST) | (values > timestamps.LAST)) & column.has_value
        for row in np.flatnonzero(outside)[:1].tolist():
            message = f"{name}: row {row} is a time outside the years 1 to 9999"
            raise CellRefused.at(row, values[row], message)
    elif type == "json":
        map_cells(json_text.check, column.filled, column.has_value, name)
    elif type == "string":
        _check_lengths(column, len, f"a text in {name}", limits.TEXT_LENGTH)
    elif type in ITEM_TYPES:
        _check_lengths(column, len, f"a list in {name}", limits.LIST_ITEMS)
        if type == "list" and _longest(chain.from_iterable(column.filled)) > limits.TEXT_LENGTH:
            _check_lengths(column, _longest, f"a text in {name}", limits.TEXT_LENGTH)
    return column


def _longest(texts: Any) -> int:
    return max(map(len, texts), default=0)


def _check_lengths(column: Column, length: Callable[[Any], int], what: str, most: int) -> None:
    cells = column.filled.tolist()
    if max(map(length, cells), default=0) > most:
        lengths = list(map(length, cells))
        row = np.flatnonzero(column.has_value)[np.argmax(lengths)]
        limits.check(f"the length of {what}, in row {row},", max(lengths), most)
