"""Exact search under the inner product, which can stop before it has read the short rows."""

import math
from collections import Counter

import faiss
import numpy as np

from nearkin_server import workers
from nearkin_server.arrays import Doubles, Ints, Singles
from nearkin_server.index.allowed import Allowed
from nearkin_server.index.exact import Flat
from nearkin_server.index.top_k import Found
from nearkin_server.lazy import cached_property
from nearkin_server.space.vectors import Queries, Vectors

#: A segment of fewer rows is scanned whole in the time that a few bands take.
LEAST_BANDED_ROWS = 16_384
# The share of the rows that each band ends at. Rows that are picked out cost several times as much
# to read as those in a run, so going further would gain nothing.
_BAND_ENDS = 0.5 ** np.arange(8, 1, -1)
_FIRST_BAND_ROWS = 1024
_PICKING_COST = 4
# What a band costs before it has any rows.
_BAND_SECONDS = 4e-5
# The estimate of how far searches get follows about this many of the latest queries.
_QUERIES_REMEMBERED = 64


class LongestFirst(Flat):
    """Reads the longest rows first, in bands that double in size.

    No product exceeds the two lengths multiplied. So a query is done once its results beat that
    bound for the longest row that is left, as in Teflioudi and Gemulla's LEMP. The factors of a
    recommender differ much in length, and their searches mostly end after a small part of the
    rows. Where searches have been seen to go on for longer, they are plain scans.
    """

    def __init__(self, vectors: Vectors, keep_copy: bool = True) -> None:
        super().__init__(vectors, keep_copy)
        #: The mean share of the rows that queries have had to read, by the depth of the search.
        self._shares_read: dict[int, float] = {}
        self._queries_seen = Counter[int]()

    def least_seconds(self, allowed: Allowed) -> float:
        return super().least_seconds(allowed) * _BAND_ENDS.item(0)

    def observe(self, queries: Queries, found: Found, allowed: Allowed) -> None:
        """The last product of each query tells how many bands it needs."""
        if not queries.size or allowed.count < _FIRST_BAND_ROWS:
            return
        ends, longest_left = self._limits
        last = self.vectors.metric.comparable(found.distances[:, -1], queries.lengths)
        read = np.append(ends / self.vectors.size, 1)[(-longest_left).searchsorted(last)].mean()
        depth = _depth(self._first_fetch_k(found.rows.shape[1], allowed), allowed)
        weight = queries.size / (queries.size + min(self._queries_seen[depth], _QUERIES_REMEMBERED))
        before = self._shares_read.get(depth, 1)
        self._shares_read[depth] = share = before + (float(read) - before) * weight
        self._queries_seen[depth] += queries.size
        if round(math.log2(share)) != round(math.log2(before)):
            self.cost_version += 1

    def _propose_seconds(self, queries: int, fetch_k: int, allowed: Allowed) -> float:
        plain = super()._propose_seconds(queries, fetch_k, allowed)
        return min(plain, self._banded_seconds(queries, fetch_k, allowed))

    def _banded_seconds(self, queries: int, fetch_k: int, allowed: Allowed) -> float:
        share = self._likely_share(_depth(fetch_k, allowed))
        row = _PICKING_COST * self._row_seconds + 1.5 * queries * self.least_pair_seconds
        return 3 * _BAND_SECONDS + share * allowed.count * row

    def _likely_share(self, depth: int) -> float:
        """Of a depth that has not been seen, others must tell. A search that is twice as deep is
        taken to read twice as much, and a shallower one no less."""
        known = self._shares_read.copy()
        guesses = (share * 2 ** max(depth - other, 0) for other, share in known.items())
        return known.get(depth) or min(guesses, default=1)

    def _best(self, mapped: Singles, fetch_k: int, allowed: Allowed) -> tuple[Singles, Ints]:
        search = len(mapped), fetch_k, allowed
        if self._banded_seconds(*search) < super()._propose_seconds(*search):
            return self._best_by_bands(mapped, fetch_k, allowed)
        return super()._best(mapped, fetch_k, allowed)

    def _best_by_bands(
        self, mapped: Singles, fetch_k: int, allowed: Allowed
    ) -> tuple[Singles, Ints]:
        best, pending = faiss.ResultHeap(len(mapped), fetch_k), np.arange(len(mapped))
        for band, floor in zip(self._bands, self._floors, strict=True):
            rows = band if allowed.share == 1 else band[allowed.allows(band)]
            self._offer(best, mapped, pending, rows)
            pending = pending[best.D[pending, 0] > floor]  # A heap has its worst score first.
            if not len(pending):
                break
        best.finalize()
        if len(pending):
            best.D[pending], best.I[pending] = super()._best(mapped[pending], fetch_k, allowed)
        return best.D, best.I

    @cached_property
    def _limits(self) -> tuple[Ints, Doubles]:
        """The rows up to the end of each band, and the length of the longest row after them."""
        workers.leave_event_loop()
        ends = (_BAND_ENDS * self.vectors.size).astype(np.int64)
        ends = ends[ends >= _FIRST_BAND_ROWS]
        return ends, -np.partition(-self.vectors.lengths, ends)[ends]

    @cached_property
    def _floors(self) -> Doubles:
        """For each band, the least score that a later row can have."""
        radius = self.transform.radius
        # A transformed query has the length `radius`. `_floor` allows for the rounding of this.
        return np.asarray(
            2 * radius * (radius - np.ldexp(self._limits[1], self.transform.exponent))
        )

    @cached_property
    def _bands(self) -> list[Ints]:
        workers.leave_event_loop()
        ends = self._limits[0]
        order = np.argpartition(-self.vectors.lengths, ends)
        return [np.sort(band) for band in np.split(order, ends)[:-1]]


def _depth(fetch_k: int, allowed: Allowed) -> int:
    """Equal for searches that reach about as far down the ranking of all the rows."""
    return int(fetch_k / allowed.share).bit_length()
