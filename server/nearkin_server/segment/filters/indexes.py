"""Indexes of metadata, which find the rows of a selective filter at the cost of its matches.

Nobody declares them. A layer of a column gets one once several filters have read it, and keeps it
in memory for as long as the layer lives. So deletes and changes to other fields leave it alone,
and a change to its own field only adds a small layer with an index of its own.
"""

import threading
from bisect import bisect_right
from collections.abc import Callable, Sequence
from itertools import chain
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from nearkin.core.columns import ITEM_TYPES, ColumnType
from nearkin.core.expressions import Path
from nearkin.errors import ResourceExhausted
from nearkin_server import workers
from nearkin_server.arrays import Ints, Mask
from nearkin_server.memory import within_budget
from nearkin_server.segment.columns import Layer, StoredColumn, sorted_distinct
from nearkin_server.segment.filters.conditions import Columns, Condition, Test, matches
from nearkin_server.segment.filters.derived import derived
from nearkin_server.segment.filters.json_paths import values_at
from nearkin_server.storage.arrow import from_arrow, type_of
from nearkin_server.widening import widen

_RANGES = ("lt", "le", "gt", "ge")
_POINTS = ("eq", "in", "contains_any", "contains_all")
# A layer of so few rows is indexed at once, and so few rows are checked on the event loop.
_FEW_ROWS = 4096
# An index of a larger layer costs some dozens of passes, which a filter or two would not repay.
_PASSES_BEFORE_INDEXING = 2
_PASSES_AFTER_REFUSAL = 100
# So few rows are checked sooner than the other tests of a filter are looked up.
_ENOUGH = 128


class Lookup(NamedTuple):
    """What indexes say of a filter, before its rows are fetched."""

    #: No more rows than this match.
    most: int
    #: Gives rows in order, among which are all that match.
    rows: Callable[[], Ints]
    #: Whether all of those match.
    is_exact: bool = True


def indexed_rows(condition: Condition, columns: Columns, most: float) -> Ints | None:
    """The rows that match, live or not, in order. None unless indexes narrow them to `most`."""
    lookup = _look_up(condition, columns)
    if lookup is None or lookup.most > most:
        return None
    if lookup.most > _FEW_ROWS * (16 if lookup.is_exact else 1):
        workers.leave_event_loop()
    rows = lookup.rows()
    if lookup.is_exact or not len(rows):
        return rows
    return rows[matches([condition], {name: columns(name).take(rows) for name in condition.fields})]


class ValueIndex:
    """The places of an array, grouped by their values in order. Any thread may read it.

    A list is under each of its items, and a null is under none.
    """

    def __init__(self, array: Any) -> None:
        places = np.flatnonzero(array.is_valid())
        items = array.drop_null()
        self._has_repeats = type_of(array) in ITEM_TYPES
        if self._has_repeats:
            places, items = places.repeat(pc.list_value_length(items)), items.flatten()
        texts = sorted_distinct(items) if type_of(items) == "string" else None
        keys = from_arrow(items).values if texts is None else np.asarray(pc.index_in(items, texts))
        order = keys.argsort(kind="stable")
        keys = keys[order]
        firsts = np.flatnonzero(np.r_[len(keys) > 0, keys[1:] != keys[:-1]])
        self._values = keys[firsts] if texts is None else from_arrow(texts).values
        #: Where each value's places start, and where the last one's end.
        self._starts = np.append(firsts, len(keys))
        self._places = places[order].astype(np.int32)

    def look_up(self, tests: Sequence[Test]) -> Lookup:
        """The places that pass one test, or several that bound a range."""
        operator, column = tests[0]
        if operator not in _POINTS:
            first, last = self._range(tests)
        elif column.size == 1:
            first, last = self._range([Test("eq", column)])
        else:
            return self._any_of(column.values, operator == "contains_all")
        start, end = self._starts.item(first), self._starts.item(max(first, last))
        is_in_order = last - first <= 1 and not self._has_repeats
        places = self._places[start:end]
        return Lookup(
            end - start, lambda: (places if is_in_order else _distinct(places)).astype(np.int64)
        )

    def has_any(self, is_wanted: Callable[[Ints], Mask]) -> Mask:
        """For each value in order, whether one of its places is wanted. It asks about few places,
        and about the last ones first, since old rows are the likeliest to have been deleted."""
        found = np.zeros(len(self._values), bool)

        def attempt(values: Ints, width: int) -> Ints:
            if width > _FEW_ROWS:
                workers.leave_event_loop()
            starts, ends = self._starts[values, None], self._starts[values + 1, None]
            places = self._places[np.maximum(ends - 1 - np.arange(width), starts)]
            found[values] = is_wanted(places.ravel()).reshape(places.shape).any(axis=1)
            undecided: Ints = values[~found[values] & ((ends - starts)[:, 0] > width)]
            return undecided

        widen(attempt, np.arange(len(found)), 1)
        return found

    def _range(self, tests: Sequence[Test]) -> tuple[int, int]:
        """The numbers of the first value that passes, and of the first one after those."""
        values, first, last = self._values, 0, len(self._values)
        for operator, column in tests:
            bound = column.values[0]
            if operator in ("eq", "gt", "ge", "startswith"):
                first = max(
                    first, int(values.searchsorted(bound, "right" if operator == "gt" else "left"))
                )
            if operator == "startswith":
                last = bisect_right(values, bound, first, key=itemgetter(slice(len(bound))))
            elif operator in ("eq", "lt", "le"):
                last = min(
                    last, int(values.searchsorted(bound, "left" if operator == "lt" else "right"))
                )
        return first, last

    def _any_of(self, wanted: NDArray[Any], needs_all: bool) -> Lookup:
        if len(wanted) > _FEW_ROWS:
            workers.leave_event_loop()
        starts = self._starts[self._values.searchsorted(wanted, "left")]
        sizes = self._starts[self._values.searchsorted(wanted, "right")] - starts
        if needs_all:  # The rarest item narrows the rows most.
            rarest = [sizes.argmin()]
            starts, sizes = starts[rarest], sizes[rarest]
        count = int(sizes.sum())

        def rows() -> Ints:
            offsets = np.repeat(starts - (sizes.cumsum() - sizes), sizes)
            return _distinct(self._places[offsets + np.arange(count)]).astype(np.int64)

        return Lookup(count, rows, not needs_all)


class _Demand:
    """How often filters have read one layer, and its index once that has been built."""

    def __init__(self, size: int) -> None:
        self.index: ValueIndex | None = None
        self._is_small = size <= _FEW_ROWS
        self._passes_left = 0 if self._is_small else _PASSES_BEFORE_INDEXING
        self._building = threading.Lock()

    def ask(self, read: Callable[[], Any]) -> ValueIndex | None:
        """One thread builds the index when it is due. Others make their passes meanwhile."""
        if not self._is_small:
            try:
                workers.leave_event_loop()
            except workers.NotQuick:
                return None  # A filter whose mask is known can stay there, and a pass will leave.
        self._passes_left -= 1
        if self._passes_left < 0 and self._building.acquire(blocking=False):
            try:
                array = read()
                # The reservation lasts for as long as this name does.
                _reservation = within_budget(_size_of_index(array), dict)
                self.index = self.index or ValueIndex(array)
            except ResourceExhausted:
                self._passes_left = _PASSES_AFTER_REFUSAL
            finally:
                self._building.release()
        return self.index


def _size_of_index(array: Any) -> int:
    """About the most that an index keeps. Building it takes a few times that, as a read does."""
    items = array.flatten() if type_of(array) in ITEM_TYPES else array
    # Each distinct text becomes a Python string.
    return int(items.nbytes) + len(items) * (76 if type_of(items) == "string" else 12)


def _look_up(condition: Condition, columns: Columns) -> Lookup | None:
    if condition.junction == "all":
        return _narrowest(condition.parts, columns)
    if condition.junction == "any":
        return _union([_look_up(part, columns) for part in condition.parts])
    if condition.test:
        return _in_column(columns(condition.fields[0]), [condition.test])
    if condition.at_path:
        column, (path, tests) = columns(condition.fields[0]), condition.at_path
        return _union([_in_column(column, [test], (path, type)) for type, test in tests.items()])
    return None


def _narrowest(parts: Sequence[Condition], columns: Columns) -> Lookup | None:
    """Of filters that must all hold, the one with the fewest rows. Two bounds count as one."""
    others: list[Condition] = []
    ranges: dict[str, list[Test]] = {}
    for part in parts:
        if part.test and part.test.operator in _RANGES:
            ranges.setdefault(part.fields[0], []).append(part.test)
        else:
            others.append(part)
    best: Lookup | None = None
    for lookup in chain(
        (_look_up(part, columns) for part in others),
        (_in_column(columns(field), tests) for field, tests in ranges.items()),
    ):
        if lookup and (best is None or lookup.most < best.most):
            best = lookup
            if best.most <= _ENOUGH:
                break
    return best if best is None or len(others) + len(ranges) == 1 else best._replace(is_exact=False)


def _union(lookups: Sequence[Lookup | None]) -> Lookup | None:
    return _combined(lookups, lambda parts: _distinct(np.concatenate(parts)))


def _combined(
    lookups: Sequence[Lookup | None], combine: Callable[[list[Ints]], Ints]
) -> Lookup | None:
    """One lookup whose rows are made from those of several. None if one of those is."""
    if len(lookups) == 1:
        return lookups[0]
    known = [lookup for lookup in lookups if lookup]
    if len(known) < len(lookups):
        return None
    return Lookup(
        sum(lookup.most for lookup in known),
        lambda: combine([lookup.rows() for lookup in known]),
        all(lookup.is_exact for lookup in known),
    )


def _in_column(
    column: StoredColumn, tests: Sequence[Test], at: tuple[Path, ColumnType] | None = None
) -> Lookup | None:
    """`at` picks the values of one type at a path of JSON."""
    operator, values = tests[0]
    if operator not in (*_POINTS, *_RANGES, "startswith") or not values.size:
        return None

    def patched(places: list[Ints]) -> Ints:
        found = places[0]
        for patch, own in zip(column.layers[1:], places[1:], strict=True):
            assert patch.rows is not None
            is_replaced = patch.locate(found)[1]
            found = np.concatenate([found[~is_replaced], patch.rows[own]])
        return np.sort(found)

    return _combined([_in_layer(layer, tests, at) for layer in column.layers], patched)


def _in_layer(
    layer: Layer, tests: Sequence[Test], at: tuple[Path, ColumnType] | None
) -> Lookup | None:
    if layer.type == "null":
        return Lookup(0, lambda: np.empty(0, np.int64))
    demand = derived(layer, ("index", at), lambda: _Demand(layer.size))
    index = demand.index or demand.ask(
        lambda: values_at(layer, at[0]).by_type[at[1]] if at else layer.array
    )
    return index.look_up(tests) if index else None


def _distinct(places: NDArray[Any]) -> NDArray[Any]:
    """As `np.unique`, which hashes integers and takes several times as long."""
    ordered = np.sort(places)
    is_first = np.ones(len(ordered), bool)
    np.not_equal(ordered[1:], ordered[:-1], out=is_first[1:])
    return ordered[is_first]
