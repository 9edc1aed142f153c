"""Many sets of values, one for each query of a batch, which are all looked into at once."""

import numpy as np

from nearkin.core.columns import Column
from nearkin_server.arrays import Ints, Mask
from nearkin_server.segment.columns import factorise, index_in

# Integers within this span serve as their own codes, which saves sorting them twice.
_NARROW_SPAN = 1 << 40


class Memberships:
    """Sets of values of one type, given as all their members in turn and the size of each set."""

    def __init__(self, members: Column, counts: Ints) -> None:
        values = members.values
        self._distinct: Column | None = None
        self._least = self._span = 0
        if members.type == "int" and len(values):
            self._least = int(values.min())
            self._span = int(values.max()) - self._least + 1
        if 0 < self._span < _NARROW_SPAN:
            codes = values - self._least
        elif len(values):
            self._distinct, codes = factorise(members)
            self._span = self._distinct.size
        else:
            codes = np.empty(0, np.int64)
        self._pairs = np.repeat(np.arange(len(counts)) * self._span, counts) + codes
        self._pairs.sort()

    def has(self, sets: Ints, cells: Column) -> Mask:
        """Whether each cell is a member of the set whose number stands beside it."""
        if not len(self._pairs):
            return np.zeros(cells.size, bool)
        if self._distinct is None:
            values, least = cells.values, self._least
            codes = np.where((values >= least) & (values <= least + self._span - 1), values, least)
            codes = np.where(codes == values, codes - least, -1)
        else:
            codes = index_in(cells, self._distinct)
        pairs = sets * self._span + codes
        is_listed = self._pairs.take(self._pairs.searchsorted(pairs), mode="clip") == pairs
        return np.asarray(is_listed & (codes >= 0))
