"""Identical rows. An index holds one of each, since copies trap a graph and flood a list."""

import numpy as np

from nearkin.core.vectors import extremes
from nearkin_server.arrays import Doubles, Ints, Mask
from nearkin_server.index.allowed import Allowed
from nearkin_server.index.top_k import Found, smallest
from nearkin_server.space.vectors import Vectors

_BLOCK = 4096


def find_originals(vectors: Vectors) -> Ints | None:
    """For each row, the first that equals it; None if copies are too rare to matter."""
    values = vectors.values
    probe = np.random.default_rng(0).standard_normal((vectors.dim,)).astype(values.dtype)
    keys = np.einsum("ij,j->i", values, probe)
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


class Copies:
    """The allowed rows, grouped under their originals."""

    def __init__(self, originals: Ints, by_original: Ints, allowed: Allowed) -> None:
        self._members = (
            by_original if allowed.mask is None else by_original[allowed.mask[by_original]]
        )
        self._sizes = np.bincount(originals[self._members], minlength=len(originals) + 1)
        self._starts = np.cumsum(self._sizes) - self._sizes
        #: The originals that stand for an allowed row; None if all do.
        self.mask: Mask | None = None if allowed.mask is None else self._sizes > 0

    def expand(self, found: Found) -> Found:
        """Give each original's place to its allowed copies, up to the same k."""
        sizes = self._sizes.take(found.rows)  # the last size, which padding reads, is 0
        if self.mask is None and extremes(sizes)[1] == 1:
            return found
        # Most queries meet no copy, and need no more than their originals' first allowed rows.
        rows = np.where(
            sizes > 0, self._members.take(self._starts.take(found.rows), mode="clip"), -1
        )
        result = Found(rows, found.distances)
        some = ((sizes > 1) | (rows != found.rows)).any(axis=1).nonzero()[0]
        if len(some):
            result.replace(some, self._spread(found.rows[some], found.distances[some], sizes[some]))
        return result

    def _spread(self, originals: Ints, nearness: Doubles, sizes: Ints) -> Found:
        count, k = originals.shape
        before = sizes.cumsum(axis=1) - sizes
        taken = (k - before).clip(0, sizes).ravel()
        source = np.arange(count * k).repeat(taken)
        copy = np.arange(len(source)) - (taken.cumsum() - taken)[source]
        place = (source // k, before.take(source) + copy)
        rows, distances = np.full((count, k), -1), np.full((count, k), np.inf)
        rows[place] = self._members[self._starts[originals.take(source)] + copy]
        distances[place] = nearness.take(source)
        return smallest(rows, distances, k)
