"""Filters that have been checked against a schema, and their evaluation on a few rows.

`compiler` makes them, and evaluates them on whole columns with Arrow. A call of Arrow costs more
than NumPy takes for a search's candidates, and it takes one value where a batch has one for each
query. So the common tests have a second form here, and the others fall back on Arrow's.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from nearkin.core.columns import Column, ColumnType, concatenate
from nearkin.core.expressions import Operator, Path
from nearkin_server.arrays import Ints, Mask
from nearkin_server.segment.columns import StoredColumn
from nearkin_server.segment.filters.memberships import Memberships
from nearkin_server.storage.arrow import from_arrow, to_arrow

#: From the name of a column to the column.
Columns = Callable[[str], StoredColumn]

COMPARISONS: dict[str, Any] = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}


class Test(NamedTuple):
    """A test of a column's cells, with values that have the type of those cells or their items."""

    #: "contains" is left only for text. On a list it has become "contains_any".
    operator: Operator
    values: Column


class Condition(NamedTuple):
    """A filter that `compile_filter` has checked against a schema. Any thread may use it."""

    #: Equal for equal filters.
    key: Hashable
    #: Equal for filters that differ only in their values.
    form: Hashable
    #: The columns that it reads.
    fields: tuple[str, ...]
    #: From a segment's columns to true, false or null for each row.
    evaluate: Callable[[Columns], Any]
    #: How it joins its `parts`, if it has any.
    junction: Literal["all", "any", "not"] | None = None
    parts: tuple["Condition", ...] = ()
    #: Set if it is a test of its one field, and that is not JSON.
    test: Test | None = None
    #: Set if it is a test of its one JSON field: the path, and the test for each type of value.
    at_path: tuple[Path, Mapping[ColumnType, Test]] | None = None


def matches(conditions: Sequence[Condition], cells: Mapping[str, Column]) -> Mask:
    """Which rows match. The conditions have one form, and each in turn has as many of the rows."""
    return _verdicts(conditions, cells)[0].ravel()


def _verdicts(conditions: Sequence[Condition], cells: Mapping[str, Column]) -> tuple[Mask, Mask]:
    """Where each condition is true and where it is false, as a row for each."""
    first = conditions[0]
    if first.junction is None:
        verdicts = _test_together(conditions, cells[first.fields[0]]) if first.test else None
        return verdicts or _test_each(conditions, cells)
    operands = zip(*(condition.parts for condition in conditions), strict=True)
    true, false = zip(*(_verdicts(parts, cells) for parts in operands), strict=True)
    if first.junction == "not":
        return false[0], true[0]
    if first.junction == "all":
        return np.logical_and.reduce(true), np.logical_or.reduce(false)
    return np.logical_or.reduce(true), np.logical_and.reduce(false)


def _test_together(conditions: Sequence[Condition], column: Column) -> tuple[Mask, Mask] | None:
    tests = [condition.test for condition in conditions if condition.test]
    count, operator = len(tests), tests[0].operator
    present = column.has_value.reshape(count, -1)
    if operator == "is_null":
        return ~present, present
    if not present.any():
        return present, present
    values = concatenate([test.values for test in tests])
    if operator in ("eq", "ne") or (operator in COMPARISONS and column.type != "string"):
        holds = COMPARISONS[operator](column.values.reshape(count, -1), values.values[:, None])
    elif operator in ("in", "contains_any"):
        sets = Memberships(values, np.array([test.values.size for test in tests]))
        holds = _has_member(sets, column, present.shape[1]).reshape(count, -1)
    else:
        return None
    return holds & present, ~holds & present


def _has_member(sets: Memberships, column: Column, width: int) -> Mask:
    """Whether each cell, or an item of it, is in the set that its run of `width` rows has."""
    rows: Ints = np.flatnonzero(column.has_value)
    items = column.take(rows)
    if column.type in ("list", "int_list"):
        lists = to_arrow(Column(column.type, items.values))
        items, rows = from_arrow(lists.flatten()), rows.repeat(np.diff(lists.offsets))
    holds = np.zeros(column.size, bool)
    holds[rows[sets.has(rows // width, items)]] = True
    return holds


def _test_each(conditions: Sequence[Condition], cells: Mapping[str, Column]) -> tuple[Mask, Mask]:
    arrays = {name: to_arrow(cells[name]) for name in conditions[0].fields}
    width = len(next(iter(arrays.values()))) // len(conditions)
    true, false = np.empty((2, len(conditions), width), bool)
    for number, condition in enumerate(conditions):
        own = {name: array.slice(number * width, width) for name, array in arrays.items()}
        columns = {name: StoredColumn.of(array) for name, array in own.items()}
        verdicts = from_arrow(condition.evaluate(columns.__getitem__))
        true[number] = verdicts.values & verdicts.has_value
        false[number] = ~verdicts.values & verdicts.has_value
    return true, false
