"""Finding the rows of a segment that a filter allows, at no more cost than a read needs.

A selective filter is looked up in an index of its field. A broad one takes a pass over its columns,
which costs many times what a search does. But an index asks only about its candidates, so for a
search the pass is put off until the filter has been used enough to repay it.
"""

import weakref
from collections.abc import Hashable, Mapping

import numpy as np

from nearkin_server import workers
from nearkin_server.arrays import Ints, Mask
from nearkin_server.index.allowed import Allowed
from nearkin_server.lazy import Slot, cached_property
from nearkin_server.segment.columns import StoredColumn
from nearkin_server.segment.data import MASKS_KEPT, SegmentData
from nearkin_server.segment.filters import Condition
from nearkin_server.segment.filters.conditions import matches
from nearkin_server.segment.filters.indexes import indexed_rows
from nearkin_server.segment.live import ListedRows, LiveRows
from nearkin_server.storage.arrow import to_mask

_FEW_ROWS = 4096
# A filter that finds more than this share of the rows is quicker as a pass than from an index.
_SELECTIVE = 1 / 8
# A pass over fewer rows takes no longer than testing a sample and some candidates does.
_LEAST_SAMPLED_ROWS = 32_768
# A sample says too little about a filter that matches a smaller share.
_LEAST_SAMPLED_SHARE = 1 / 32
# Testing chosen rows costs as much as a pass over so many: for each call, and for each row.
_CALL_COST = 12_000
_ROW_COST = 10


class Matcher:
    """Finds the allowed rows of one version of a segment. Any thread may use it.

    It does not refer to the segment, whose searcher keeps what this gives for later checks.
    """

    def __init__(
        self, data: SegmentData, columns: Mapping[str, StoredColumn], live: LiveRows, is_small: bool
    ) -> None:
        self.data = data
        self._columns = columns
        self._live = live
        self._is_small = is_small

    def find(self, condition: Condition | None, having: str | None, may_estimate: bool) -> Allowed:
        """The live rows that meet a condition and have a value in a column."""
        size, live = self.data.size, self._live
        may_estimate = may_estimate and size >= _LEAST_SAMPLED_ROWS
        most = max(size * (_LEAST_SAMPLED_SHARE if may_estimate else _SELECTIVE), _FEW_ROWS)
        rows = indexed_rows(condition, self._column, most) if condition else None
        if rows is not None:
            return ListedRows(size, rows[self.passes(None, having, rows)] if len(rows) else rows)
        slot = self._slot(condition, having)
        if slot.value is None and condition and may_estimate:
            return self._estimate(condition, having) or self.find(condition, having, False)
        if slot.value is None:
            slot.value = self._pass(condition, having)
        return Allowed(size, slot.value if live.mask is None else slot.value & live.mask)

    def passes(self, condition: Condition | None, having: str | None, rows: Ints) -> Mask:
        """Which of these rows `find` would give."""
        passes = self._live.allows(rows)
        if having is not None:
            passes &= self._column(having).take(rows).has_value
        if condition:
            cells = {name: self._column(name).take(rows) for name in condition.fields}
            passes &= matches([condition], cells)
        return passes

    def _estimate(self, condition: Condition, having: str | None) -> Allowed | None:
        # JSON is parsed once for all passes, but would be parsed anew for each candidate.
        if any(self._column(name).type == "json" for name in condition.fields):
            return None
        sample = self.passes(condition, having, self.data.sample)
        found = int(np.count_nonzero(sample))
        if found < _LEAST_SAMPLED_SHARE * len(sample):
            return None
        return Estimated(self, condition, having, found, len(sample))

    def _slot(self, condition: Condition | None, having: str | None) -> Slot:
        """Where the result of a pass is kept. Only a change to a column that it reads undoes it."""
        names = (*(condition.fields if condition else ()), having or "")
        # A weak reference equals only those to the same version of a column.
        versions = tuple(own and weakref.ref(own) for own in map(self._columns.get, names))
        return self.data.matches((condition and condition.key, having, versions))

    def _pass(self, condition: Condition | None, having: str | None) -> Mask:
        """The rows that match, live or not."""
        if not self._is_small:
            workers.leave_event_loop()
        mask = np.ones(self.data.size, bool)
        if condition:
            mask &= to_mask(condition.evaluate(self._column))
        if having is not None:
            mask &= to_mask(self._column(having).test(lambda layer: layer.array.is_valid()))
        return mask

    def _column(self, name: str) -> StoredColumn:
        return self._columns.get(name) or self.data.column(name)


class Estimated(Allowed):
    """The rows of a broad filter, whose `count` and `share` come from a sample."""

    def __init__(
        self, matcher: Matcher, condition: Condition, having: str | None, found: int, sampled: int
    ) -> None:
        size = matcher.data.size
        # A share of 1 would say that no row needs to be tested.
        self.share = min(found, sampled - 1) / sampled
        self.count = int(self.share * size)
        self.derived = {}
        self._matcher = matcher
        self._filter = condition, having
        self._found = found
        #: What may yet be spent on testing chosen rows, before a pass would have been cheaper.
        self._budget = size

    def allows(self, rows: Ints) -> Mask:
        self._budget -= _CALL_COST + _ROW_COST * rows.size
        if self._budget < 0:
            return self._counted.allows(rows)
        return self._matcher.passes(*self._filter, rows.ravel().clip(0)).reshape(rows.shape)

    def counted(self, up_to: float = np.inf) -> Allowed:
        return self if up_to <= self._found and self._budget >= 0 else self._counted

    @cached_property
    def mask(self) -> Mask | None:
        return self._counted.mask

    @cached_property
    def rows(self) -> Ints:
        return self._counted.rows

    @cached_property
    def _counted(self) -> Allowed:
        allowed = self._matcher.find(*self._filter, may_estimate=False)
        self._budget = -1
        return allowed


class KeptRows:
    """What a `Matcher` has lately found, for filters that come again."""

    def __init__(self, matcher: Matcher) -> None:
        self._matcher = matcher
        self._kept: dict[Hashable, Allowed] = {}

    def find(self, condition: Condition | None, having: str | None, may_estimate: bool) -> Allowed:
        key = condition and condition.key, having
        if (allowed := self._kept.get(key)) is None:
            allowed = self._matcher.find(condition, having, may_estimate)
            # A few rows are found again at little cost, and would push the costly masks out.
            if allowed.count > _FEW_ROWS or not isinstance(allowed, ListedRows):
                if len(self._kept) >= MASKS_KEPT:
                    self._kept.clear()
                self._kept[key] = allowed
        return allowed if may_estimate else allowed.counted()
