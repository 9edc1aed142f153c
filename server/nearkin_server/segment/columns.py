"""Stored columns, and work on the values of columns."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from nearkin.core.columns import DTYPES, Column, ColumnType, concatenate, nulls
from nearkin_server.arrays import Ints, Mask
from nearkin_server.lazy import cached_property
from nearkin_server.segment.sizes import CELL_BYTES
from nearkin_server.storage.arrow import from_arrow, from_mask, offsets, to_arrow, type_of
from nearkin_server.storage.column_types import COLUMN_TYPES

# A patch is folded into the layer below it once it is this fraction of that layer's size.
_FOLDED_AT = 1 / 4
# A layer below this size is quicker to copy than to read through a patch.
_SMALL_LAYER_BYTES = 64 << 10
# A write folds no more text than this. More is left to the background; see `segment.folding`.
_MOST_FOLDED_BYTES = 32 << 20
# Up to this size, a layer that NumPy cannot view is copied, which makes reading it quicker.
_COPIED_ROWS = 4096


class Layer:
    """Immutable values for all the rows of a segment, or, as a patch, for some of them."""

    def __init__(self, array: Any, rows: Ints | None = None) -> None:
        self.array = array
        #: The rows that a patch has values for, in order. None for a base.
        self.rows = rows
        self.type = type_of(array)
        self.size = len(array)
        self.is_full: bool = not array.null_count
        self.is_text = COLUMN_TYPES[self.type].is_text

    @cached_property
    def nbytes(self) -> int:
        return int(self.array.nbytes) + (0 if self.rows is None else self.rows.nbytes)

    @cached_property
    def longest_text(self) -> int:
        if not self.is_text:
            return 0
        return int(self.text_bytes(np.arange(self.size)).max(initial=0))

    def locate(self, rows: Ints) -> tuple[Ints, Mask]:
        """The place of each row in this patch, and whether the patch has the row at all."""
        assert self.rows is not None
        places = self.rows.searchsorted(rows)
        return places, self.rows.take(places, mode="clip") == rows

    def take(self, places: Ints) -> Column:
        if self.type == "null":
            return nulls(len(places))
        if self.is_text:
            # Calling one of Arrow's kernels takes several times as long as reading one cell.
            array = self.array
            return from_arrow(array.slice(places[0], 1) if len(places) == 1 else array.take(places))
        if self.size <= _COPIED_ROWS or (self.is_full and self.type != "bool"):
            return self.numbers.take(places)
        array = self.array  # read in place, so that processes share a mapped file's pages
        validity, data = array.buffers()
        if self.type == "bool":
            values = _bits(data, places + array.offset)
        else:
            values = np.frombuffer(data, DTYPES[self.type], self.size, 8 * array.offset)[places]
        if self.is_full:
            return Column(self.type, values)
        present = _bits(validity, places + array.offset)
        values[~present] = 0
        return Column(self.type, values, present)

    def text_bytes(self, places: Ints) -> Ints:
        """The size of the text in some cells, found without reading it."""
        if not self.is_text:
            return np.zeros(len(places), np.int64)
        array = self.array
        bounds = offsets(array)
        starts, ends = bounds[places], bounds[places + 1]
        if not COLUMN_TYPES[self.type].is_list:
            return ends - starts
        sizes: Ints = CELL_BYTES * (ends - starts)
        if self.type == "list":
            items = offsets(array.values)
            sizes += items[ends] - items[starts]
        return sizes

    def move_to(self, mapped: "Layer") -> None:
        """Use an equal layer in a mapped file from now on, and so give up the memory."""
        self.array, self.rows = mapped.array, mapped.rows
        self.__dict__.pop("numbers", None)

    @cached_property
    def numbers(self) -> Column:
        """The cells in NumPy, which takes a few rows many times faster than Arrow.

        It is a view, unless they are booleans or have nulls.
        """
        return from_arrow(self.array)


class StoredColumn:
    """One immutable column of a segment: a base, and patches of the rows that have changed.

    Each layer is several times smaller than the one below it. So a change copies little more than
    itself, averaged over many changes, and a read looks through few layers.
    """

    def __init__(self, layers: Sequence[Layer]) -> None:
        #: The base comes first, and the newest patch last. Only the base can have no type.
        self.layers = layers
        self.type = layers[-1].type
        #: If true, no cell is null.
        self.is_full = all(layer.is_full for layer in layers)

    @classmethod
    def of(cls, array: Any) -> "StoredColumn":
        return cls([Layer(array)])

    @property
    def array(self) -> Any:
        """The whole column in Arrow. It is a copy if there are patches."""
        return self.map(lambda layer: _typed(layer, self.type))

    @cached_property
    def nbytes(self) -> int:
        return sum(layer.nbytes for layer in self.layers)

    @cached_property
    def deferred_fold(self) -> int | None:
        """The lowest layer that the patches above it should be folded into, if no write will."""
        for start, lower in enumerate(self.layers[:-1]):
            patches = self.layers[start + 1 :]
            if _is_deferred([lower, *patches]) and _should_fold(lower, *patches):
                return start
        return None

    def map(self, function: Callable[[Layer], Any]) -> Any:
        """Apply a function that gives an Arrow value for each cell, without joining the layers."""
        base, *patches = self.layers
        if not patches:
            return function(base)
        picks, start = np.arange(base.size), base.size
        for patch in patches:
            picks[patch.rows] = start + np.arange(patch.size)
            start += patch.size
        return pa.concat_arrays([function(layer) for layer in self.layers]).take(picks)

    def test(self, function: Callable[[Layer], Any]) -> Any:
        """As `map`, for booleans, which can be replaced in far less time than they are picked."""
        base, *patches = self.layers
        verdicts = function(base)
        for patch in patches:
            is_patched = np.zeros(base.size, bool)
            is_patched[patch.rows] = True
            verdicts = pc.replace_with_mask(verdicts, from_mask(is_patched), function(patch))
        return verdicts

    def take(self, rows: Ints) -> Column:
        if len(self.layers) == 1:
            return self.layers[0].take(rows)
        parts, back = self._by_layer(rows)
        return concatenate([layer.take(places) for layer, places in parts]).take(back)

    def take_array(self, rows: Ints) -> Any:
        """As `take`, in Arrow."""
        if len(self.layers) == 1:
            return self.layers[0].array.take(rows)
        parts, back = self._by_layer(rows)
        arrow_type = COLUMN_TYPES[self.type].arrow
        arrays = [layer.array.take(places).cast(arrow_type) for layer, places in parts]
        return pa.concat_arrays(arrays).take(back)

    def text_bytes(self, rows: Ints) -> Ints:
        """The size of the text in each of these rows, found without reading it."""
        if len(self.layers) == 1:
            return self.layers[0].text_bytes(rows)
        parts, back = self._by_layer(rows)
        return np.concatenate([layer.text_bytes(places) for layer, places in parts])[back]

    def changed(self, rows: Ints, column: Column) -> "StoredColumn":
        """A version with new values in these distinct rows."""
        order = rows.argsort()
        return self.patched(Layer(to_arrow(column.take(order)), rows[order]))

    def patched(self, patch: Layer) -> "StoredColumn":
        layers = [*self.layers, patch]
        while len(layers) > 1 and _should_fold(*layers[-2:]) and not _is_deferred(layers[-2:]):
            layers[-2:] = [_folded(*layers[-2:])]
        return StoredColumn(layers)

    def _by_layer(self, rows: Ints) -> tuple[list[tuple[Layer, Ints]], Ints]:
        """The places of rows in the newest layer that has each, and the order that undoes this."""
        parts, positions, pending = [], [], np.arange(len(rows))
        for patch in reversed(self.layers[1:]):
            places, is_here = patch.locate(rows)
            parts.append((patch, places[is_here]))
            positions.append(pending[is_here])
            rows, pending = rows[~is_here], pending[~is_here]
        order = np.concatenate([*positions, pending])
        back = np.empty_like(order)
        back[order] = np.arange(len(order))
        return [*parts, (self.layers[0], rows)], back


def _is_deferred(layers: Sequence[Layer]) -> bool:
    size = sum([layer.nbytes for layer in layers])
    return size > _MOST_FOLDED_BYTES and COLUMN_TYPES[layers[-1].type].is_plain_text


def _should_fold(lower: Layer, *patches: Layer) -> bool:
    lower_bytes = max(lower.nbytes, 8 * lower.size)  # a base without a type takes no space yet
    return (
        lower_bytes < _SMALL_LAYER_BYTES
        or sum([patch.nbytes for patch in patches]) >= _FOLDED_AT * lower_bytes
        or sum([patch.size for patch in patches]) >= _FOLDED_AT * lower.size
    )


def _folded(lower: Layer, patch: Layer) -> Layer:
    assert patch.rows is not None
    if lower.rows is None:
        return Layer(StoredColumn([lower, patch]).array)
    # Of equal rows, `unique` tells the place of the first, which is the newer.
    rows, picks = np.unique(np.concatenate([patch.rows, lower.rows]), return_index=True)
    return Layer(pa.concat_arrays([patch.array, lower.array]).take(picks), rows)


def _typed(layer: Layer, type: ColumnType) -> Any:
    return layer.array if layer.type == type else pa.nulls(layer.size, COLUMN_TYPES[type].arrow)


def _bits(bitmap: Any, places: Ints) -> Mask:
    bits: Mask = (np.frombuffer(bitmap, np.uint8)[places >> 3] >> (places & 7)) & 1 != 0
    return bits


def sorted_distinct(array: Any) -> Any:
    distinct = pc.unique(array).drop_null()
    if type_of(array) == "float":
        distinct = pc.unique(pc.add(distinct, 0.0))  # Arrow tells -0.0 from 0.0
    return distinct if type_of(array) == "null" else distinct.take(pc.sort_indices(distinct))


def factorise(column: Column) -> tuple[Column, Ints]:
    """The sorted distinct values, and each cell's place among them; 0 for a null."""
    if COLUMN_TYPES[column.type].is_text:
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
    if COLUMN_TYPES[cells.type].is_text:
        return np.asarray(pc.index_in(to_arrow(cells), to_arrow(among)).fill_null(-1), np.int64)
    order = among.values.argsort(kind="stable")
    places = order.take(among.values.searchsorted(cells.values, sorter=order), mode="clip")
    return np.where(among.values.take(places) == cells.values, places, -1)


def index_in_sorted(cells: Column, among: Column) -> Ints:
    """As `index_in`, among sorted distinct values. A few cells cost no pass over those."""
    is_quicker_to_hash = COLUMN_TYPES[cells.type].is_text and 16 * cells.size > among.size
    if is_quicker_to_hash or not among.size:
        return index_in(cells, among)
    places = among.values.searchsorted(cells.values).clip(max=among.size - 1)
    return np.where(among.values[places] == cells.values, places, -1)


def digest(column: Column) -> str:
    """Equal for equal columns without nulls."""
    values = column.values
    content = repr(values.tolist()).encode() if values.dtype.kind == "O" else values.tobytes()
    return column.type + xxhash.xxh3_128_hexdigest(content)


def scrambled(numbers: Ints) -> Ints:
    """A hash of each number that is not negative, and is the same in every release."""
    mixed = numbers.view(np.uint64)
    for factor in (0x9E3779B97F4A7C15, 0xD6E8FEB86659FD93, 0xD6E8FEB86659FD93):
        mixed = (mixed ^ (mixed >> 32)) * np.uint64(factor)
    return (mixed >> 1).view(np.int64)
