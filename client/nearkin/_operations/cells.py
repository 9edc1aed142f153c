"""Reading the labels and the metadata of a write."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin.core.columns import ID, LABEL, Column, as_column
from nearkin.core.columns.reading import check_ordered, is_lone
from nearkin.core.columns.tables import as_table
from nearkin.core.limits import quoted
from nearkin.core.schema import check_field_name, describe
from nearkin.core.vectors import Matrix
from nearkin.errors import InvalidArgument


class Cells(NamedTuple):
    """The columns of a write, with its ids if it has any."""

    columns: dict[str, Column]
    #: For each field that only some records name: the rows that do not.
    unnamed: dict[str, NDArray[np.bool_]]


def cells_of_rows(
    ids: Column | None, labels: Any, metadata: Any, size: int, is_single: bool
) -> Cells:
    """The cells of `size` rows. A lone value goes to every row.

    `is_single` says that the caller gave one id or vector by itself, and not in a batch.
    """
    columns = {} if ids is None else {ID: ids}
    if labels is not None:
        columns[LABEL] = _column(labels, LABEL, size)
    if metadata is None:
        return Cells(columns, {})
    table = as_table(metadata, "metadata")
    for name, cells in table.cells.items():
        if isinstance(cells, Mapping) and size > 1 and ids and _has_keys(cells, ids):
            raise InvalidArgument(f"{describe(name)} is a dict by id; give its values as a list")
        if is_single and isinstance(metadata, Mapping) and _is_one_list(cells):
            cells = [cells]
        column = _column(cells, name, size)
        # A whole frame is often given, and its ids and labels beside it.
        if name not in columns or column.raw_cells() != columns[name].raw_cells():
            columns[check_field_name(name)] = column
    return Cells(columns, table.absent)


def check_not_a_column(labels: Any, matrix: Matrix, cells: Cells) -> None:
    """Refuse the name of a column as the lone label, which every row would be given."""
    if not isinstance(labels, str) or len(matrix.values) < 2:
        return
    if labels in matrix.names or (labels != LABEL and labels in cells.columns):
        raise InvalidArgument(
            f"labels is {quoted(labels)}, the name of a column; pass its values, as in "
            f"labels=table[{quoted(labels)}], and leave it out of the vectors"
        )


def cells_of_matches(label: Any, metadata: Any) -> dict[str, Column]:
    """One cell for each field, for all the rows that a filter matches."""
    if not isinstance(metadata, Mapping | None):
        raise InvalidArgument(
            'with where=, metadata must map each field to one value, as in {"on_sale": True}'
        )
    if not is_lone(label):
        raise InvalidArgument("with where=, labels must be one value, for all the rows that match")
    given = {} if label is None else {LABEL: label}
    for name, value in as_table(metadata or {}, "metadata").cells.items():
        given[check_field_name(name)] = value
    return {name: as_column([value], describe(name)) for name, value in given.items()}


def is_same_for_all(labels: Any, metadata: Any) -> bool:
    """Whether every row gets the same cells, so that the order of the rows does not matter."""
    is_dict = isinstance(metadata, Mapping | None)
    return is_lone(labels) and is_dict and all(map(is_lone, (metadata or {}).values()))


def _column(cells: Any, name: str, size: int) -> Column:
    what = describe(name)
    if type(cells) is not list and is_lone(cells):
        return as_column([cells], what).take(np.zeros(size, np.int64))
    check_ordered(cells, what)
    return as_column(cells, what, has_lists=name != LABEL)


def _is_one_list(cells: Any) -> bool:
    """Whether the value for a single row is a list. With one item, it is read as a column."""
    if isinstance(cells, set | frozenset):
        return True
    is_list = isinstance(cells, list | tuple) or getattr(cells, "ndim", None) == 1
    return is_list and len(cells) != 1


def _has_keys(cells: Mapping[Any, Any], ids: Column) -> bool:
    return len(cells) == ids.size and cells.keys() == set(ids.values.tolist())
