"""Stored columns, and work on the values of columns."""

from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from nearkin import _limits as limits
from nearkin._columns import DTYPES, Column
from nearkin.errors import ResourceExhausted
from nearkin_server import workers
from nearkin_server.index.vectors import Ints
from nearkin_server.storage.arrow import from_arrow, to_arrow, type_of


class Cells:
    """One immutable column of a segment."""

    def __init__(self, array: Any) -> None:
        self.array = array
        self.type = type_of(array)
        self.is_full: bool = not array.null_count
        self._is_text = DTYPES[self.type].kind == "O"

    @classmethod
    def of(cls, column: Column) -> "Cells":
        return cls(to_arrow(column))

    def take(self, rows: Ints, for_reply: bool = True) -> Column:
        if not self._is_text:
            return self._numbers.take(rows)
        workers.expect(len(rows) * 2e-7)
        # A few long cells, asked for many times over, could exhaust the memory.
        if for_reply and len(rows) * self.array.nbytes > limits.REPLY_BYTES and len(rows) > 64:
            size = self._text_bytes.take(rows).sum()
            workers.expect(size * 2e-9)
            if size > limits.REPLY_BYTES:
                raise ResourceExhausted(
                    f"the reply would have {size:,} bytes of text, above the limit of "
                    f"{limits.REPLY_BYTES:,}; ask for fewer rows or fields"
                )
        return from_arrow(self.array.take(rows))

    def changed(self, rows: Ints, column: Column) -> "Cells":
        """A copy with new values in these distinct rows."""
        if not self._is_text:
            values, present = self._numbers.values.copy(), self._numbers.has_value.copy()
            values[rows], present[rows] = column.values, column.has_value
            return Cells.of(Column(self.type, values, None if present.all() else present))
        picks = np.arange(len(self.array))
        picks[rows] = len(picks) + np.arange(len(rows))
        return Cells(pa.concat_arrays([self.array, to_arrow(column)]).take(picks))

    @cached_property
    def _numbers(self) -> Column:
        # NumPy takes a few rows many times faster than Arrow. Without gaps this is a view.
        workers.expect(0 if self.is_full and self.type != "bool" else len(self.array) * 5e-9)
        return from_arrow(self.array)

    @cached_property
    def _text_bytes(self) -> Ints:
        workers.expect(len(self.array) * 5e-9)
        if self.type == "null":
            return np.zeros(len(self.array), np.int64)
        texts = self.array
        if self.type == "list":
            texts = pc.binary_join(texts, pa.scalar("_" * 8, pa.large_string()))
        return np.asarray(pc.binary_length(texts).fill_null(0))


def sorted_distinct(array: Any) -> Any:
    distinct = pc.unique(array).drop_null()
    if type_of(array) == "float":
        distinct = pc.unique(pc.add(distinct, 0.0))  # Arrow tells -0.0 from 0.0
    return distinct if type_of(array) == "null" else distinct.take(pc.sort_indices(distinct))


def factorise(column: Column) -> tuple[Column, Ints]:
    """The sorted distinct values, and each cell's place among them; 0 for a gap."""
    if column.type == "string":
        array = to_arrow(column)
        distinct = sorted_distinct(array)
        codes = np.asarray(pc.index_in(array, distinct).fill_null(0), np.int64)
        return from_arrow(distinct), codes
    values, codes = np.unique(column.values, return_inverse=True)
    return Column(column.type, values), codes


def index_in(cells: Column, among: Column) -> Ints:
    """For each cell, the place of its first equal in another column of its type, or -1."""
    if not among.size or not cells.size:
        return np.full(cells.size, -1)
    if cells.type == "string":
        return np.asarray(pc.index_in(to_arrow(cells), to_arrow(among)).fill_null(-1), np.int64)
    order = among.values.argsort(kind="stable")
    places = order.take(among.values.searchsorted(cells.values, sorter=order), mode="clip")
    return np.where(among.values.take(places) == cells.values, places, -1)


def digest(column: Column) -> str:
    """Equal for equal columns without gaps."""
    values = column.values
    content = repr(values.tolist()).encode() if values.dtype.kind == "O" else values.tobytes()
    return column.type + xxhash.xxh3_128_hexdigest(content)


def scrambled(numbers: Ints) -> Ints:
    """A hash of each number that is not negative, and is the same in every release."""
    mixed = numbers.view(np.uint64)
    for factor in (0x9E3779B97F4A7C15, 0xD6E8FEB86659FD93, 0xD6E8FEB86659FD93):
        mixed = (mixed ^ (mixed >> 32)) * np.uint64(factor)
    return (mixed >> 1).view(np.int64)
