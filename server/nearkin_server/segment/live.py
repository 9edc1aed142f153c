"""Which rows of a segment have not been deleted or written again."""

from collections.abc import Set

import numpy as np

from nearkin_server.arrays import Ints, Mask
from nearkin_server.index.allowed import Allowed
from nearkin_server.lazy import cached_property

# A mask of up to this many rows is copied in a few microseconds.
_SMALL_ROWS = 64 << 10
# So many deletions can wait to be put into a larger one.
_MOST_DEFERRED = 256


class LiveRows(Allowed):
    """The live rows of one version of a segment. It never changes, so any thread may use it."""

    def __init__(self, total: int, mask: Mask | None = None) -> None:
        super().__init__(total, mask)
        self.total = total

    def has(self, row: int) -> bool:
        return self.mask is None or bool(self.mask[row])

    def only_live(self, rows: Ints) -> Ints:
        """These rows, with -1 in place of each that is not live."""
        return rows if self.mask is None else np.where(self.mask.take(rows), rows, -1)

    def without(self, rows: Ints, may_defer: bool) -> "LiveRows":
        """A version without these distinct live rows.

        If it `may_defer` the copy of a large mask, that is left to the first read that needs it.
        """
        base, deferred = self._parts()
        if may_defer and self.total > _SMALL_ROWS and len(deferred) + len(rows) <= _MOST_DEFERRED:
            count = self.count - len(rows)
            return _Deferred(self.total, count, base, {*deferred, *rows.tolist()})
        mask = _mask_without(self.total, base, deferred)
        mask[rows] = False
        return LiveRows(self.total, mask)

    def extended(self, total: int) -> "LiveRows":
        """A version with new rows at its end."""
        if self.mask is None:
            return LiveRows(total)
        mask = np.ones(total, bool)
        mask[: self.total] = self.mask
        return LiveRows(total, mask)

    def _parts(self) -> tuple[Mask | None, Set[int]]:
        """A mask, and the deletions that it lacks."""
        return self.mask, frozenset()


class _Deferred(LiveRows):
    """An earlier version's mask, and a few deletions since. Writes need no more than that."""

    def __init__(self, total: int, count: int, base: Mask | None, deleted: Set[int]) -> None:
        self.total, self.count, self.share = total, count, count / total
        self.derived = {}
        self._base, self._deleted = base, deleted

    @cached_property
    def mask(self) -> Mask:
        return _mask_without(self.total, self._base, self._deleted)

    def has(self, row: int) -> bool:
        return row not in self._deleted and (self._base is None or bool(self._base[row]))

    def only_live(self, rows: Ints) -> Ints:
        if len(rows) > _MOST_DEFERRED:
            return super().only_live(rows)
        return np.where(np.fromiter(map(self.has, rows.tolist()), bool, len(rows)), rows, -1)

    def _parts(self) -> tuple[Mask | None, Set[int]]:
        return self._base, self._deleted


class ListedRows(Allowed):
    """A few rows of a segment, in order. Their mask is made only if an index needs it."""

    def __init__(self, total: int, rows: Ints) -> None:
        self.count, self.share, self.rows = len(rows), len(rows) / total, rows
        self.derived = {}
        self._total = total

    @cached_property
    def mask(self) -> Mask | None:
        if self.count == self._total:
            return None
        mask = np.zeros(self._total, bool)
        mask[self.rows] = True
        return mask


def _mask_without(total: int, base: Mask | None, deleted: Set[int]) -> Mask:
    mask = np.ones(total, bool) if base is None else base.copy()
    if deleted:
        mask[list(deleted)] = False
    return mask
