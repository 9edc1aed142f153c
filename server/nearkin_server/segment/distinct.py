"""The distinct values among live rows, such as a collection's classes.

Every vote asks for them, and every write may change them. So what is known of a large layer is
kept with that layer, and a write costs the next vote no pass over the rows.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nearkin.core.columns import Column
from nearkin_server.arrays import Ints, Mask
from nearkin_server.lazy import cached_property
from nearkin_server.segment.columns import Layer, StoredColumn, digest, sorted_distinct
from nearkin_server.segment.filters.derived import derived
from nearkin_server.segment.filters.indexes import ValueIndex
from nearkin_server.segment.live import LiveRows
from nearkin_server.storage.arrow import from_arrow

# A layer of so few rows is simply read again.
_FEW_ROWS = 4096


class Distinct:
    """Sorted distinct values in Arrow. Any thread may use it.

    Most writes leave a few values more or less as they were, so it keeps its last such variants.
    """

    def __init__(self, array: Any) -> None:
        self.array = array
        self._last_subset: tuple[Mask, Distinct] | None = None
        self._last_superset: tuple[Any, Distinct] | None = None

    @cached_property
    def column(self) -> Column:
        return from_arrow(self.array)

    @cached_property
    def digest(self) -> str:
        return digest(self.column)

    def only(self, is_kept: Mask) -> "Distinct":
        if is_kept.all():
            return self
        last = self._last_subset
        if last is None or not np.array_equal(last[0], is_kept):
            last = self._last_subset = is_kept, Distinct(self.array.filter(is_kept))
        return last[1]

    def including(self, values: Any) -> "Distinct":
        new = sorted_distinct(values.filter(pc.invert(pc.is_in(values, self.array))))
        if not len(new):
            return self
        last = self._last_superset
        if last is None or not last[0].equals(new):
            joined = sorted_distinct(pa.concat_arrays([self.array, new]))
            last = self._last_superset = new, Distinct(joined)
        return last[1]


def union(parts: Sequence[Distinct]) -> Distinct:
    parts = sorted([part for part in parts if len(part.array)], key=lambda part: len(part.array))
    if len(parts) < 2:
        return parts[0] if parts else Distinct(pa.nulls(0))
    return parts[-1].including(pa.concat_arrays([part.array for part in parts[:-1]]))


def distinct_by_layer(column: StoredColumn, live: LiveRows) -> list[Distinct]:
    """The values that each layer gives to live rows."""
    layers = column.layers
    return [
        _in_layer(layer, layers[number + 1 :], live)
        for number, layer in enumerate(layers)
        if layer.type != "null"
    ]


def _in_layer(layer: Layer, patches: Sequence[Layer], live: LiveRows) -> Distinct:
    def is_visible(places: Ints) -> Mask:
        rows = places if layer.rows is None else layer.rows[places]
        visible = live.allows(rows)
        for patch in patches:
            visible &= ~patch.locate(rows)[1]
        return visible

    if not patches and live.count == live.total:
        return _all_in(layer)
    if layer.size <= _FEW_ROWS:
        return Distinct(sorted_distinct(layer.array.filter(is_visible(np.arange(layer.size)))))
    index = derived(layer, "places of values", lambda: ValueIndex(layer.array))
    return _all_in(layer).only(index.has_any(is_visible))


def _all_in(layer: Layer) -> Distinct:
    return derived(layer, "distinct", lambda: Distinct(sorted_distinct(layer.array)))
