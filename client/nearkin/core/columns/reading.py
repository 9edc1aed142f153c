"""Reading one column from whatever a user gave for it."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from nearkin.core.columns import frames
from nearkin.core.columns.arrays import as_array, is_array
from nearkin.core.columns.cells import from_array, from_objects
from nearkin.core.columns.checks import check_ids
from nearkin.core.columns.column import DTYPES, Column
from nearkin.errors import InvalidArgument


def as_column(cells: Any, name: str, *, has_lists: bool = True) -> Column:
    """Read a list, an array, a tensor, a series or a frame of one column. A lone value is one cell.

    None, NaN, NaT, pandas' NA and masked values are nulls. With `has_lists`, the rows of a matrix
    of text or integers are lists.
    """
    if isinstance(cells, Column):
        return cells
    if type(cells) is int or (type(cells) is list and set(map(type, cells)) == {int}):
        array = np.array(cells, ndmin=1)
        if array.dtype == DTYPES["int"]:  # Otherwise one is too large, and is named below.
            return Column("int", array)
    if type(cells) is list:
        return from_objects(cells, name)
    if type(cells) is range and max(abs(cells.start), abs(cells.stop), abs(cells.step)) < 2**53:
        return Column("int", cells.start + cells.step * np.arange(len(cells), dtype=np.int64))
    if (wrapped := frames.wrap(cells, name)) is not None:
        if frames.is_frame(wrapped):
            _check_one_column(wrapped.shape, name)
            [wrapped] = wrapped.iter_columns()
        return frames.from_series(wrapped, name)
    if is_array(cells):
        return _from_any_array(cells, name, has_lists)
    if isinstance(cells, Mapping):
        raise InvalidArgument(f"{name} must have one value for each row, but is a mapping")
    return from_objects([cells] if is_lone(cells) else list(cells), name)


def as_ids(ids: object, name: str = "ids") -> Column:
    return check_ids(as_column(ids, name, has_lists=False), name)


def is_lone(value: Any) -> bool:
    """Whether it is the value of one cell, such as a number or a dict, and not a run of values."""
    if isinstance(value, str | bytes | bytearray | Mapping) or hasattr(type(value), "as_py"):
        return True
    is_run = isinstance(value, Iterable) or is_array(value)
    return not is_run or getattr(value, "ndim", None) == 0


def check_ordered(cells: object, name: str) -> None:
    """Refuse a set where each value belongs to one row."""
    if isinstance(cells, set | frozenset) and len(cells) > 1:
        raise InvalidArgument(f"{name} is a set, which has no order to pair with rows; use a list")


def _from_any_array(cells: Any, name: str, has_lists: bool) -> Column:
    array, mask = as_array(cells, name)
    is_text = array.dtype.kind in "OUT"
    if (
        has_lists
        and array.ndim == 2
        and (is_text or (array.dtype.kind in "iu" and array.shape[1] != 1))
    ):
        return from_objects((array if mask is None else cells).tolist(), name)
    if array.ndim > 1:
        _check_one_column(array.shape, name)
    return from_array(array.reshape(-1), name, None if mask is None else ~mask.reshape(-1))


def _check_one_column(shape: tuple[int, ...], name: str) -> None:
    if shape[1:] != (1,):
        raise InvalidArgument(f"{name} must have one value for each row, not shape {shape}")
