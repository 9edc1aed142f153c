"""Identical rows. An index holds one of each, since copies trap a graph and flood a list."""

import numpy as np

from nearkin.core.vectors import widened
from nearkin_server import workers
from nearkin_server.arrays import Ints, Mask
from nearkin_server.index.allowed import Allowed
from nearkin_server.index.top_k import Found, smallest
from nearkin_server.space.vectors import Vectors

_BLOCK = 4096
_FEW_COPIES = 100_000


def find_originals(vectors: Vectors) -> Ints | None:
    """For each row, the first that equals it; None if copies are too rare to matter."""
    values = vectors.values
    probe = np.random.default_rng(0).standard_normal((vectors.dim,), np.float32)
    parts = (widened(values[start : start + _BLOCK]) for start in range(0, vectors.size, _BLOCK))
    keys = np.concatenate([np.einsum("ij,j->i", part, probe.astype(part.dtype)) for part in parts])
    order = np.lexsort((vectors.lengths, keys))
    suspects = np.flatnonzero(keys[order[1:]] == keys[order[:-1]]) + 1
    is_copy = np.zeros(vectors.size, bool)
    for start in range(0, len(suspects), _BLOCK):
        some = suspects[start : start + _BLOCK]
        is_copy[some] = (values[order[some]] == values[order[some - 1]]).all(axis=1)
    group = np.cumsum(~is_copy) - 1
    if is_copy.mean() < 0.02 and np.bincount(group).max() <= 16:
        return None
    originals = np.empty(vectors.size, np.int64)
    originals[order] = order[~is_copy][group]
    return originals


class CopyGroups:
    """The sets of equal rows in one segment. They are numbered from 1, and 0 is for lone rows."""

    def __init__(self, originals: Ints) -> None:
        has_copies = np.bincount(originals, minlength=len(originals)) > 1
        #: The first row of each group.
        self.originals = np.flatnonzero(has_copies)
        #: The group of each row, and then 0 for padding to read.
        self.numbers = np.append((has_copies.cumsum() * has_copies)[originals], 0)
        members = np.flatnonzero(self.numbers)
        #: The rows of each group in turn.
        self.members = members[self.numbers[members].argsort(kind="stable")]


class Copies:
    """The allowed rows of each group. Each delete and each filter makes one anew."""

    def __init__(self, groups: CopyGroups, allowed: Allowed) -> None:
        allowed = allowed.counted()
        members, mask = groups.members, allowed.mask
        if len(members) > _FEW_COPIES:
            workers.leave_event_loop()
        self._numbers = groups.numbers
        self._members = members[allowed.allows(members)]
        self._sizes = np.bincount(self._numbers[self._members], minlength=len(groups.originals) + 1)
        self._starts = np.cumsum(self._sizes) - self._sizes
        #: The originals that stand for an allowed row. None where all do.
        self._mask = None if mask is None else mask.copy()
        if self._mask is not None:
            self._mask[groups.originals] = self._sizes[1:] > 0

    def allows(self, rows: Ints) -> Mask:
        return np.ones(rows.shape, bool) if self._mask is None else self._mask.take(rows)

    def expand(self, found: Found) -> Found:
        """Give each original's place to its allowed copies, up to the same k."""
        groups = self._numbers.take(found.rows)
        if np.count_nonzero(groups):  # Most queries meet no copy.
            some = np.flatnonzero(groups.any(axis=1))
            found.replace(some, self._spread(found.take(some), groups[some]))
        return found

    def _spread(self, found: Found, groups: Ints) -> Found:
        count, k = groups.shape
        sizes = np.where(groups > 0, self._sizes.take(groups), found.rows >= 0)
        before = sizes.cumsum(axis=1) - sizes
        taken = (k - before).clip(0, sizes).ravel()
        source = np.arange(count * k).repeat(taken)
        copy = np.arange(len(source)) - (taken.cumsum() - taken)[source]
        place = (source // k, before.take(source) + copy)
        group, chosen = groups.take(source), found.rows.take(source)
        chosen[group > 0] = self._members[(self._starts[group] + copy)[group > 0]]
        rows, distances = np.full((count, k), -1), np.full((count, k), np.inf)
        rows[place], distances[place] = chosen, found.distances.take(source)
        return smallest(rows, distances, k)
