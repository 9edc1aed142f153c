"""Columns from Python objects and NumPy arrays: the type that each kind of value stands for."""

import math
import sys
from collections.abc import Callable, Mapping
from datetime import date
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nearkin.core import limits
from nearkin.core.columns import json_text, timestamps
from nearkin.core.columns.arrays import as_array
from nearkin.core.columns.checks import check_cells, map_cells
from nearkin.core.columns.column import DTYPES, Column, ColumnType, nulls, objects, with_nulls
from nearkin.errors import InvalidArgument

_NULL_CLASSES = ("NoneType", "NAType", "NaTType", "MaskedConstant")
_PLAIN_TYPES: dict[type, ColumnType] = {
    type(None): "null",
    bool: "bool",
    int: "int",
    float: "float",
    str: "string",
    list: "list",
    dict: "json",
}
_ADVICE = "use numbers, text, booleans, times, lists or dicts"


def from_array(array: NDArray[Any], name: str, present: NDArray[np.bool_] | None = None) -> Column:
    """Read an array of one dimension. NaN and NaT are nulls, as is any cell not `present`."""
    kind = array.dtype.kind
    if kind in "fM":
        present = ~np.isnan(array) if present is None else present & ~np.isnan(array)
    if present is not None and not present.any():
        return nulls(len(array))
    filled = array if present is None else array[present]
    if kind == "f":
        column = Column("float", widened_floats(filled))
    elif kind == "M":
        column = Column("timestamp", timestamps.from_datetime64(filled))
    elif kind == "b":
        column = Column("bool", filled)
    elif kind == "i" or (kind == "u" and filled.max(initial=0) < 2**63):
        column = Column("int", filled.astype(DTYPES["int"], copy=False))
    elif kind in "uOUT":
        cells = (
            array if present is None else np.where(present, array.astype(object), np.array(None))
        )
        return from_objects(cells.tolist(), name)
    else:
        raise InvalidArgument(f"{name} holds {array.dtype} values; {_ADVICE}")
    if present is not None:
        column = with_nulls(column.type, column.values, present)
    return check_cells(column, name)


def widened_floats(numbers: NDArray[Any]) -> NDArray[np.float64]:
    """Floats as float64. A narrower one goes by its shortest decimal form, so 4.2 stays 4.2."""
    if numbers.dtype.itemsize >= 8:
        return numbers.astype(DTYPES["float"])
    # Writing the digits is the slow part, and ratings and prices repeat.
    distinct, places = np.unique(numbers, return_inverse=True)
    return distinct.astype(bytes).astype(DTYPES["float"])[places]


def from_objects(cells: list[Any], name: str) -> Column:
    """Read one Python value for each row. None, NaN, and pandas' NA and NaT are nulls."""
    values, everywhere = objects(cells), np.ones(len(cells), bool)
    classes = set(map(type, cells))
    if not classes <= _PLAIN_TYPES.keys():
        readers = {kind: _reader_of(kind) for kind in classes}
        values = map_cells(lambda cell: readers[type(cell)](cell), values, everywhere, name)
        classes = set(map(type, values))
    found = set(map(_TYPES.__getitem__, classes))
    present = everywhere
    if len(found) > 1 or found & {"null", "float"}:
        types = objects(map(_TYPES.__getitem__, map(type, values)))
        floats = types == "float"
        present = types != "null"
        present[floats] = ~np.isnan(values[floats].astype(float))
        found = set(types[present])
        if found == {"int", "float"}:
            map_cells(_exact_float, values[types == "int"], types == "int", name)
            found = {"float"}
        elif len(found) > 1 and "json" not in found:
            first = int(np.argmax(present))
            other = np.argmax(present & (types != types[first]))
            raise InvalidArgument(
                f"{name} mixes {' and '.join(sorted(found))} values: row {first} is "
                f"{limits.quoted(cells[first])}, and row {other} is {limits.quoted(cells[other])}"
            )
    if not found:
        return nulls(len(cells))
    column_type = "json" if "json" in found else found.pop()
    return check_cells(_typed(column_type, values[present], present, name), name)


def is_null(cell: object) -> bool:
    return type(cell).__name__ in _NULL_CLASSES or (isinstance(cell, float) and math.isnan(cell))


def to_json(value: Any) -> str:
    """The JSON text of a value. What JSON lacks goes in as a column would read it."""
    return json_text.write(_json_value(value, 0))


class _Microseconds(int):
    """A timestamp among the plain values of a column that is being read."""


_TYPES: dict[type, ColumnType] = {**_PLAIN_TYPES, _Microseconds: "timestamp"}


def _typed(type: ColumnType, filled: NDArray[Any], present: NDArray[np.bool_], name: str) -> Column:
    if type == "list":
        type, filled = _typed_lists(filled, present, name)
    if type == "json":
        filled = map_cells(to_json, filled, present, name)
    try:
        if type == "string":
            _check_text(filled.tolist())
        return with_nulls(type, filled.astype(DTYPES[type], copy=False), present)
    except (OverflowError, ValueError):
        map_cells(_check_text if type == "string" else _int64, filled, present, name)
        raise


def _typed_lists(
    lists: NDArray[Any], present: NDArray[np.bool_], name: str
) -> tuple[ColumnType, NDArray[Any]]:
    """The type of a column of lists, and copies of them. Empty lists alone are lists of text."""
    classes = set(map(type, chain.from_iterable(lists)))
    if classes <= _PLAIN_TYPES.keys():
        lists = objects(map(list, lists))
    else:
        lists = map_cells(lambda items: _json_value(items, 0), lists, present, name)
        classes = set(map(type, chain.from_iterable(lists)))
    if classes <= {str}:
        _check_all(_check_text, lists, present, name)
        return "list", lists
    if classes == {int}:
        _check_all(_check_integers, lists, present, name)
        return "int_list", lists
    return "json", lists


def _check_all(
    check: Callable[[Any], None], cells: NDArray[Any], present: NDArray[np.bool_], name: str
) -> None:
    """Check the items of all cells at once, and go row by row only to name the one at fault."""
    try:
        check(chain.from_iterable(cells))
    except ValueError:
        map_cells(check, cells, present, name)


def _json_value(value: Any, depth: int) -> Any:
    if type(value) not in _PLAIN_TYPES:
        value = _reader_of(type(value))(value)
    if type(value) is dict:
        json_text.check_level(depth)
        for key in value:
            if not isinstance(key, str):
                raise ValueError(f"JSON's keys are text, which {limits.quoted(key)} is not")
        return {key: _json_value(item, depth + 1) for key, item in value.items()}
    if type(value) is list:
        json_text.check_level(depth)
        return [_json_value(item, depth + 1) for item in value]
    if type(value) is _Microseconds:
        return timestamps.to_texts(np.array([value], np.int64))[0]
    return None if type(value) is float and math.isnan(value) else value


def _reader_of(kind: type) -> Callable[[Any], Any]:
    """The function that turns a value of this class into a plain one, or refuses it."""
    if kind.__name__ in _NULL_CLASSES:
        return lambda _: None
    readers: list[tuple[Any, Callable[[Any], Any]]] = [
        (bool | np.bool_, bool),
        (np.timedelta64, _refuse),  # It is a subclass of `np.integer`.
        (int | np.integer, int),
        (np.float16 | np.float32, lambda number: float(str(number))),
        (float | np.floating, float),
        (str, str.__str__),  # `str` would give the name of an enum's member.
        (date, lambda day: _Microseconds(timestamps.from_date(day))),
        (np.datetime64, _read_datetime64),
        (list | tuple, list),
        (set | frozenset, _read_set),
        (Mapping, dict),
        (_loaded_class("decimal", "Decimal"), _read_decimal),
        (_loaded_class("uuid", "UUID"), str),
    ]
    for kinds, reader in readers:
        if issubclass(kind, kinds):
            return reader
    if hasattr(kind, "as_py"):
        return _read_arrow_scalar
    is_array = hasattr(kind, "__array__") and not issubclass(kind, np.generic)
    return _read_array if is_array else _refuse


def _loaded_class(module: str, name: str) -> Any:
    """A class, or no class if its module was never imported: then no value can be of it."""
    return getattr(sys.modules.get(module), name, ())


def _plain(value: Any) -> Any:
    return _reader_of(type(value))(value)


def _read_datetime64(time: np.datetime64) -> Any:
    if np.isnat(time):
        return None
    return _Microseconds(timestamps.from_datetime64(np.array([time]))[0])


def _read_decimal(number: Any) -> int | float:
    if not number.is_finite():
        return math.nan if number.is_nan() else float(number)
    is_whole = number == number.to_integral_value()
    if is_whole and (number.as_tuple().exponent >= 0 or number.copy_abs() > 2**53):
        return int(_int64(number))
    return float(number)


def _read_set(items: Any) -> list[Any]:
    try:
        return sorted(map(_plain, items))
    except TypeError:
        raise ValueError("the items of a set must be of one type") from None


def _read_arrow_scalar(scalar: Any) -> Any:
    value = scalar.as_py()
    return _plain(np.float32(value) if value and str(scalar.type) == "float" else value)


def _read_array(value: Any) -> Any:
    array = value if isinstance(value, np.ndarray) else as_array(value, "it")[0]
    if not array.ndim:
        return _plain(array[()]) if array.dtype != object else _refuse(value)
    # `tolist` would widen a float32 as it is, and turn nanoseconds into integers.
    return list(array) if array.dtype.kind in "fMm" else array.tolist()


def _refuse(value: Any) -> Any:
    raise ValueError(f"no column holds {type(value).__name__} values; {_ADVICE}")


def _int64(number: Any) -> Any:
    if not -(2**63) <= number < 2**63:
        raise ValueError("a whole number cannot be outside signed 64 bits")
    return number


def _check_integers(numbers: Any) -> None:
    _int64(max(numbers := list(numbers), default=0))
    _int64(min(numbers, default=0))


def _exact_float(number: int) -> None:
    if float(_int64(number)) != number:
        raise ValueError("the column holds float values, and a float would round it")


def _check_text(texts: Any) -> None:
    try:
        "".join(texts).encode()
    except UnicodeEncodeError:
        raise ValueError("a lone surrogate is not valid text") from None
