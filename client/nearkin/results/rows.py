"""Stored rows, as `get` and `scan` return them."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray

from nearkin.core.columns import ID, LABEL, nulls
from nearkin.core.schema import Batch
from nearkin.errors import FailedPrecondition
from nearkin.results.base import Selection, Table, Tabular, positions, with_fields


@dataclass(frozen=True, eq=False)
class Row:
    """One stored row."""

    id: int | str
    #: None with ``vectors=False``.
    vector: NDArray[Any] | None
    label: int | float | str | bool | None
    metadata: dict[str, Any]


class Rows(Tabular):
    """Stored rows. Every array has one entry for each.

    ``rows[i]`` is a `Row`. A slice, a list of positions or a mask gives `Rows`.
    """

    def __init__(self, batch: Batch) -> None:
        self._batch = batch

    @property
    def ids(self) -> NDArray[Any]:
        """Integers, or strings in an array of objects."""
        return self._batch.columns[ID].values

    @property
    def vectors(self) -> NDArray[Any]:
        """Shape (rows, columns), in the collection's dtype. Bits come packed into bytes."""
        if self._batch.matrix is None:
            raise FailedPrecondition("these rows were read with vectors=False")
        return self._batch.matrix.values

    @cached_property
    def labels(self) -> NDArray[Any]:
        """Each row's label, or None where it has none."""
        return (self._batch.columns.get(LABEL) or nulls(len(self))).to_array()

    @cached_property
    def metadata(self) -> dict[str, NDArray[Any]]:
        """The values of each field that was read, by its name."""
        columns = self._batch.columns
        return {name: columns[name].to_array() for name in columns if name not in (ID, LABEL)}

    def __len__(self) -> int:
        return len(self.ids)

    @overload
    def __getitem__(self, rows: int | np.integer[Any]) -> Row: ...

    @overload
    def __getitem__(self, rows: Selection) -> "Rows": ...

    def __getitem__(self, rows: int | np.integer[Any] | Selection) -> "Row | Rows":
        if isinstance(rows, int | np.integer):
            row = range(len(self))[rows]
            return next(iter(Rows(self._batch.take(slice(row, row + 1)))))
        return Rows(self._batch.take(positions(rows, len(self))))

    def __iter__(self) -> Iterator[Row]:
        columns, matrix = self._batch.columns, self._batch.matrix
        for row, cells in enumerate(zip(*(own.to_list() for own in columns.values()), strict=True)):
            fields = dict(zip(columns, cells, strict=True))
            vector = matrix.values[row] if matrix else None
            yield Row(fields.pop(ID), vector, fields.pop(LABEL, None), fields)

    def __repr__(self) -> str:
        vectors = f"vectors={self.vectors!r}, " if self._batch.matrix else ""
        return (
            f"Rows(ids={self.ids!r}, {vectors}labels={self.labels!r}, metadata={self.metadata!r})"
        )

    def _table(self) -> Table:
        columns = self._batch.columns
        vectors: Table = {"vector": self.vectors} if self._batch.matrix else {}
        return with_fields({ID: columns[ID]}, columns, vectors)
