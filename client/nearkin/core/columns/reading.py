"""Reading a column from whatever a user gave for it."""

from collections.abc import Iterable, Mapping
from typing import Any, cast

import numpy as np

from nearkin.core.columns.cells import from_array, from_objects, untensored
from nearkin.core.columns.checks import check_ids
from nearkin.core.columns.column import DTYPES, Column
from nearkin.errors import InvalidArgument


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
        if array.ndim == 1:
            return from_array(array, name)
        if array.dtype.kind in "iufb":
            raise InvalidArgument(
                f"{name} must have one value for each row, not shape {array.shape}"
            )
        cells = array.tolist()
    if isinstance(cells, Mapping):
        raise InvalidArgument(f"{name} must have one value for each row, but is a mapping")
    lone = isinstance(cells, str | bytes) or not isinstance(cells, Iterable)
    return from_objects([cells] if lone else list(cast(Iterable[Any], cells)), name)


def as_ids(ids: object, name: str = "ids") -> Column:
    return check_ids(as_column(ids, name), name)


def _cells_of(table: Any) -> Any:
    if hasattr(table, "to_datetime64"):
        return table
    if getattr(table, "ndim", 1) == 2:
        return table.to_numpy()
    return table.to_list() if hasattr(table, "to_list") else list(table)
