"""What all results share."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nearkin.core import limits, wire
from nearkin.core.columns import ID, LABEL, Column, concatenate
from nearkin.errors import InvalidArgument

#: A slice, a list of positions, or a mask.
Selection = slice | Sequence[int] | Sequence[bool] | NDArray[Any]
#: An array has one number or one vector for each row.
Table = dict[str, Column | NDArray[Any]]


class Tabular(ABC):
    """A result that can be laid out as a table."""

    @abstractmethod
    def _table(self) -> Table: ...

    def to_pandas(self) -> Any:
        """As a ``pandas.DataFrame``. Integers and booleans with gaps have its nullable types."""
        from nearkin.results import exports

        return exports.to_pandas(self._table())

    def to_arrow(self) -> Any:
        """As a ``pyarrow.Table``, which polars and DuckDB also read."""
        from nearkin.results import exports

        return exports.to_arrow(self._table())

    def to_dicts(self) -> list[dict[str, Any]]:
        """As a dict for each row, ready for JSON: a gap is None, and a time is ISO 8601 text."""
        from nearkin.results import exports

        return exports.to_dicts(self._table())

    def _repr_html_(self) -> str:
        from nearkin.results import exports

        return exports.to_html(self._table())


def joined(parts: Sequence[Any], name: str) -> NDArray[Any]:
    """The values of one column, from every response of a call."""
    if len(parts) == 1:
        return wire.read_values(getattr(parts[0], name))
    return concatenate([wire.read_column(getattr(part, name)) for part in parts]).values


def positions(selection: object, size: int) -> NDArray[np.int64]:
    """The positions that an index picks. One that is out of range raises `IndexError`."""
    if isinstance(selection, slice):
        return np.arange(*selection.indices(size))
    picks = np.atleast_1d(np.asarray(selection))
    if (
        isinstance(selection, tuple)
        or picks.ndim > 1
        or (picks.size and picks.dtype.kind not in "iub")
    ):
        raise InvalidArgument(
            "a result takes a position, a slice, a list of positions or a mask, "
            f"not {limits.quoted(selection)}"
        )
    return np.arange(size)[picks] if picks.size else np.arange(0)


def with_fields(first: Table, columns: Mapping[str, Column], last: Table) -> Table:
    """A table with the label and the metadata fields between its own columns.

    A field that has the name of one of those, such as "distance", becomes "metadata.distance".
    """
    table = first | ({LABEL: columns[LABEL]} if LABEL in columns else {})
    for name, column in columns.items():
        if name in (ID, LABEL):
            continue
        title = name
        while title in first or title in last or (title != name and title in columns):
            title = f"metadata.{title}"
        table[title] = column
    return table | last
