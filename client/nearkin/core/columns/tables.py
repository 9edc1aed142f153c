"""Reading named columns from a frame, a dict of columns, or records."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin.core.columns import frames
from nearkin.core.columns.column import Column
from nearkin.core.columns.reading import as_column, check_ordered, is_lone
from nearkin.core.limits import quoted
from nearkin.errors import InvalidArgument


class Table(NamedTuple):
    """A user's table, cut into columns that have not been read yet."""

    #: What `as_column` takes, by name.
    cells: dict[str, Any]
    #: For each name that only some records have: which of them lack it.
    absent: dict[str, NDArray[np.bool_]]


def is_table(value: Any) -> bool:
    """Whether it has columns with names: a frame, a dict, a structured array, or records."""
    if isinstance(value, list | tuple):
        return bool(value) and _is_record(value[0])
    if isinstance(value, np.ndarray | np.void):
        return value.dtype.names is not None
    if isinstance(value, Mapping) or _is_record(value):
        return True
    wrapped = frames.wrap(value, "the table")
    return frames.is_frame(wrapped) and has_names(wrapped.columns)


def as_columns(table: Any, what: str) -> dict[str, Column]:
    """Read every column of a table. A dict of lone values is a table of one row."""
    columns = {}
    for name, cells in as_table(table, what).cells.items():
        label = f"{what}[{quoted(name)}]"
        check_ordered(cells, label)
        columns[name] = as_column([cells] if isinstance(cells, Mapping) else cells, label)
    check_equal_sizes({name: column.size for name, column in columns.items()}, what)
    return columns


def as_table(table: Any, what: str) -> Table:
    if isinstance(table, Mapping):
        return Table(_checked(dict(table), what), {})
    if isinstance(table, np.ndarray | np.void) and table.dtype.names:
        return Table({name: table[name] for name in table.dtype.names}, {})
    if _is_record(table):
        return _from_records([table], what)
    if frames.is_frame(frame := frames.wrap(table, what)):
        return Table(_checked(frame.to_dict(as_series=True), what), {})
    if not is_lone(table) and (
        frame is not None or isinstance(table, Sequence | Iterator | np.ndarray)
    ):
        return _from_records(list(table) if frame is None else frame.to_list(), what)
    raise InvalidArgument(
        f'{what} must be a frame, a dict of columns such as {{"price": [1.5, 2.5]}}, '
        f"or a list of dicts, not {quoted(table)}"
    )


def has_names(labels: Any) -> bool:
    """Whether the labels of a frame's columns, or of one row's values, are names."""
    return len(labels) > 0 and all(isinstance(label, str) for label in labels)


def check_equal_sizes(sizes: Mapping[str, int], what: str) -> None:
    if len(set(sizes.values())) > 1:
        short, long = min(sizes, key=sizes.__getitem__), max(sizes, key=sizes.__getitem__)
        raise InvalidArgument(
            f"{what}: column {quoted(short)} has {sizes[short]} rows, "
            f"but {quoted(long)} has {sizes[long]}"
        )


def _is_record(value: Any) -> bool:
    if isinstance(value, Mapping):
        return True
    # One row of a pandas frame is a series that has the names as its index. A series of vectors
    # or of dicts may have text for an index too, but that is the ids of its rows.
    if not (hasattr(type(value), "iloc") and value.ndim == 1 and has_names(value.index)):
        return False
    return value.dtype != object or any(
        is_lone(cell) and not isinstance(cell, Mapping) for cell in value.dropna()
    )


def _from_records(records: list[Any], what: str) -> Table:
    if set(map(type, records)) != {dict}:
        records = [_as_dict(record, row, what) for row, record in enumerate(records)]
    names = _checked(dict.fromkeys(chain.from_iterable(records)), what)
    cells = {name: [record.get(name) for record in records] for name in names}
    if all(len(record) == len(names) for record in records):
        return Table(cells, {})
    absent = {name: np.array([name not in record for record in records]) for name in names}
    return Table(cells, {name: lacks for name, lacks in absent.items() if lacks.any()})


def _as_dict(record: Any, row: int, what: str) -> dict[str, Any]:
    if record is None:
        return {}
    if not hasattr(record, "keys"):
        raise InvalidArgument(f"{what}: row {row} is {quoted(record)}, not a dict of fields")
    # Iterating over a series would widen its float32 values, which those of its array keep.
    values = record.values() if isinstance(record, Mapping) else record.array
    fields = dict(zip(record.keys(), values, strict=True))
    if len(fields) < len(record):
        raise InvalidArgument(f"{what}: row {row} has two values of one name")
    return fields


def _checked(cells: dict[Any, Any], what: str) -> dict[str, Any]:
    for name in cells:
        if not isinstance(name, str):
            raise InvalidArgument(f"{what}: a column's name must be a string, not {quoted(name)}")
    return cells
