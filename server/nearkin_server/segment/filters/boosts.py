"""The boost of a segment's rows, and which of them could have a large one."""

import math
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np

from nearkin.core.expressions import Expression
from nearkin.core.schema import Schema
from nearkin_server import memory, workers
from nearkin_server.arrays import Doubles, Ints
from nearkin_server.lazy import Slot, cached_property, slots
from nearkin_server.segment.columns import Layer, StoredColumn
from nearkin_server.segment.data import SegmentData
from nearkin_server.segment.filters.compiler import compile_filter
from nearkin_server.segment.filters.formulas import (
    Bounds,
    Cells,
    Formula,
    compile_formula,
    without_gaps,
)
from nearkin_server.segment.segment import Segment

_RANKINGS_KEPT = 16
_SIGHTINGS_KEPT = 256
# One call may search several times, so it takes more than two to show that a boost comes again.
_USUAL_SIGHTINGS = 8
# A ranking keeps this share of a segment's rows. A search that needs more measures them all.
_RANKED_SHARE = 1 / 8
_LEAST_RANKED = 16_384
# Bounds are widened by this share of their size, for the rounding of their arithmetic.
_ROUNDING = 1e-9
_QUICK_ROWS = 4096
_BINS = 48


def compile_boost(boost: Expression, schema: Schema) -> Formula:
    return without_gaps(compile_formula(boost, schema, compile_filter, skips_gaps=True))


class _Sorted:
    """The rows that have the largest boosts, with the origins of decays rounded."""

    def __init__(self, boosts: Doubles, rows: Ints | None, kept: int) -> None:
        places, size = np.arange(len(boosts)), len(boosts)
        #: No row that was left out has a larger boost.
        self.rest = -math.inf
        if kept < size:
            places = boosts.argpartition(-kept - 1)[-kept - 1 :]
            places, self.rest = places[1:], float(boosts[places[0]])
        places = places[boosts[places].argsort()]
        #: In ascending order, as `searchsorted` needs them.
        self.boosts: Doubles = boosts[places]
        self.rows: Ints = places if rows is None else rows[places]
        #: A histogram of all the rows, with the finest bins for the largest boosts: the rank at
        #: which each bin ends, its number of rows, and its largest boost.
        self.ends = np.unique(np.append(np.geomspace(1, len(places), _BINS).round(), size))
        self.sizes = np.diff(self.ends, prepend=0)
        starts = (self.ends - self.sizes).astype(np.int64)
        self.levels = np.append(self.rest, self.boosts)[len(places) - starts]


class Ranking(NamedTuple):
    """A segment's rows, live or not, by a bound on their boost. Any thread may use it."""

    #: By the base of each column, which updates leave as it is.
    base: _Sorted
    #: The rows that have been updated since, which also keep their old places in `base`.
    patched: _Sorted | None
    #: What makes a boost of those into a bound on the true one.
    margin: float

    @property
    def ceiling(self) -> float:
        """No row has a larger boost."""
        return max(float(part.boosts[-1]) for part in self._parts) + self.margin

    def histogram(self, skipped: int) -> tuple[Doubles, Doubles]:
        """Bounds on the boosts, and the share of the rows that has each. It leaves out about as
        many rows as `rows` gives for that number, and never more."""
        levels, sizes = [], []
        for part in self._parts:
            first = part.ends.searchsorted(min(skipped, len(part.rows) - 1), "right")
            levels.append(part.levels[first:])
            sizes.append(part.sizes[first:])
        return np.concatenate(levels) + self.margin, np.concatenate(sizes) / self.base.ends[-1]

    def rivals(self, least: Doubles) -> Doubles:
        """How many rows may have at least these boosts; infinity if it cannot name them."""
        least = least - self.margin
        counts = len(self.base.rows) - self.base.boosts.searchsorted(least)
        if self.patched:
            counts += len(self.patched.rows) - self.patched.boosts.searchsorted(least)
        return np.where(least > self.base.rest, counts, np.inf)

    def rows(self, least: float, most: int) -> tuple[Ints, Doubles]:
        """The rows that may have at least this boost, and a bound on that of each. If there are
        more than `most`, at least that many of the best."""
        parts = []
        for part in self._parts:
            boosts, rows = part.boosts, part.rows
            start = max(int(boosts.searchsorted(least - self.margin)), len(rows) - most)
            parts.append((rows[start:], boosts[start:] + self.margin))
        if len(parts) == 1:
            return parts[0]
        # Of a row that both lists have, `unique` tells its place in the first.
        rows, places = np.unique(np.concatenate([rows for rows, _ in parts]), return_index=True)
        return rows, np.concatenate([boosts for _, boosts in parts])[places]

    @property
    def _parts(self) -> list[_Sorted]:
        return [self.patched, self.base] if self.patched else [self.base]


class _Caches(NamedTuple):
    """What one segment keeps of recent boosts, through all its versions."""

    bases: Callable[[Hashable], Slot]
    patches: Callable[[Hashable], Slot]
    sightings: Callable[[Hashable], Slot]


_caches = weakref.WeakKeyDictionary[SegmentData, _Caches]()


class SegmentBoost:
    """One boost on one version of a segment. Any thread may use it.

    Ranking the rows takes a pass over the boost's columns. That pays for a boost which comes
    again, but not for one that has a user's own values. So a boost that is new has only a
    ceiling at first, which the extremes of its columns give.
    """

    def __init__(self, formula: Formula, segment: Segment) -> None:
        self._formula = formula
        self._segment = segment
        self._ranking: Ranking | None = None

    def values(self, rows: Ints) -> Doubles:
        """The boosts of these rows, in their shape."""
        return _values(self._formula, Cells(self._segment.column, rows.ravel()), rows.shape)

    @cached_property
    def ceiling(self) -> float:
        """No row has a larger boost."""
        bounds = self._bounds
        return bounds.high + _ROUNDING * bounds.size

    def ranking_if_usual(self, queries: int) -> Ranking | None:
        """The ranking, once enough queries have had a use for it."""
        if self._ranking is None:
            sightings = self._caches.sightings(self._key)
            sightings.value = (sightings.value or 0) + queries
            if sightings.value < _USUAL_SIGHTINGS:
                return None
        return self.ranking()

    def ranking(self) -> Ranking:
        """A new one that exceeds the memory budget serves only the present call."""
        if self._ranking is not None:
            return self._ranking
        columns = list(map(self._segment.column, self._formula.fields))
        bases = [column.layers[0] for column in columns]
        slot = self._slot(self._caches.bases, bases)
        if (base := slot.value) is None:
            base = self._sort_base()
            if self._segment.is_small or memory.may_keep():
                slot.value = base
        patched = None
        if patches := [layer for column in columns for layer in column.layers[1:]]:
            patches_slot = self._slot(self._caches.patches, [*bases, *patches])
            patched = patches_slot.value = patches_slot.value or self._sort_patched(patches)
        size = max(abs(base.boosts[0]), abs(base.boosts[-1]))
        drift = self._bounds.drift if self._is_rounded else 0
        ranking = Ranking(base, patched, drift + _ROUNDING * size)
        if slot.value is not None:
            self._ranking = ranking
        return ranking

    @cached_property
    def _bounds(self) -> Bounds:
        return self._formula.bounds(self._segment.column)

    @property
    def _is_rounded(self) -> bool:
        return math.isfinite(self._bounds.drift)

    @cached_property
    def _key(self) -> Hashable:
        return self._formula.key(self._is_rounded)

    @cached_property
    def _caches(self) -> _Caches:
        data = self._segment.data
        return _caches.get(data) or _caches.setdefault(
            data, _Caches(slots(_RANKINGS_KEPT), slots(_RANKINGS_KEPT), slots(_SIGHTINGS_KEPT))
        )

    def _slot(self, cache: Callable[[Hashable], Slot], layers: Sequence[Layer]) -> Slot:
        # A weak reference equals only those to the same layer. One without values is made anew
        # for each read, and is like any other such.
        versions = [None if layer.type == "null" else weakref.ref(layer) for layer in layers]
        return cache((self._key, *versions))

    def _sort_base(self) -> _Sorted:
        segment, size = self._segment, self._segment.data.size
        if not segment.is_small:
            workers.leave_event_loop()
        cells = Cells(
            lambda name: StoredColumn(segment.column(name).layers[:1]), None, self._is_rounded
        )
        kept = max(int(size * _RANKED_SHARE), _LEAST_RANKED)
        return _Sorted(_values(self._formula, cells, (size,)), None, kept)

    def _sort_patched(self, patches: Sequence[Layer]) -> _Sorted:
        if sum(patch.size for patch in patches) > _QUICK_ROWS:
            workers.leave_event_loop()
        rows = np.unique(np.concatenate([own.rows for own in patches if own.rows is not None]))
        cells = Cells(self._segment.column, rows, self._is_rounded)
        return _Sorted(_values(self._formula, cells, rows.shape), rows, len(rows))


def _values(formula: Formula, cells: Cells, shape: tuple[int, ...]) -> Doubles:
    with np.errstate(all="ignore"):
        values = formula.values(cells)
    return np.asarray(values.reshape(shape) if values.ndim else np.full(shape, values))
