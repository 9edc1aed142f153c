"""Building indexes, and measuring them against exact search."""

import time
from collections.abc import Callable
from typing import NamedTuple

import faiss
import numpy as np
from numpy.typing import NDArray

from nearkin.core.vectors import Floats, lengths
from nearkin_server import workers
from nearkin_server.arrays import Doubles, Ints, Singles
from nearkin_server.index.allowed import Allowed
from nearkin_server.index.calibrated import (
    KEPT_RANKS,
    TIMED_K,
    CalibratedIndex,
    Effort,
    Family,
    Sample,
)
from nearkin_server.index.copies import find_originals
from nearkin_server.index.kinds import EFFORT_GRID, Index
from nearkin_server.index.searcher import flat_of
from nearkin_server.index.tuning.plans import efficient_efforts, misses
from nearkin_server.lazy import cached_property
from nearkin_server.space.vectors import Queries, Vectors

#: Fewer distinct rows leave too small a sample to calibrate on.
LEAST_ROWS = 4096
# For each sample: its neighbours, and the share of the queries that it takes. Recall at a large k
# varies little between queries, and is dear to measure.
_SAMPLES = ((64, 1.0), (256, 0.35), (1024, 0.1))
_MEANS = {Family.MEAN_OF_2: 2, Family.MEAN_OF_3: 3, Family.MEAN_OF_8: 8, Family.MEAN_OF_30: 30}
# Each family that is made from rows is this many times smaller than the held-out one.
_MADE_FEWER = 6
_LEAST_SECONDS = 3e-4
_FAR_ROWS = 1024
_MOST_OUTLIERS = 16


class _Truth(NamedTuple):
    """The part of a sample that does not depend on the index."""

    families: NDArray[np.uint8]
    offsets: Doubles
    distances: Doubles
    #: The queries as an index takes them, and the positions of their true neighbours in it.
    mapped: Singles
    neighbours: Ints
    #: For each neighbour, how many distinct distances are nearer to its query.
    tiers: Ints


class Calibrator:
    """Builds indexes of a segment's distinct rows, and measures them on families of queries.

    One family is a sample of the rows, which is kept out of each index until that is measured.
    A row that is in a graph leads straight to its own neighbours, which would flatter recall by
    several points. The others are what the server makes from rows, and real queries if any.
    """

    def __init__(
        self,
        vectors: Vectors,
        sample: int,
        threads: int,
        remembered: Floats | None = None,
        only_k: int | None = None,
    ) -> None:
        """`only_k` measures nothing but held-out rows at that k, which is enough for a race."""
        self._only_k = only_k
        self._timed_k = (only_k,) if only_k else TIMED_K
        self.vectors = vectors
        self.flat = flat_of(vectors, keep_copy=False)
        self._threads = threads
        self._remembered = remembered
        self._originals = find_originals(vectors)
        rows = np.arange(vectors.size)
        if self._originals is not None:
            rows = rows[self._originals == rows]
        self.distinct = len(rows)
        held = np.random.default_rng(0).choice(len(rows), min(sample, len(rows) // 8), False)
        self._kept = len(rows) - len(held)
        self._rows = np.concatenate([np.delete(rows, held), rows[held], [-1]])
        #: Held-out rows, or all of them where they are too few to spare any.
        self.queries = vectors.as_queries(rows[held] if len(held) else rows)

    def calibrate(self, kind: type[Index], variant: str, recall: float) -> CalibratedIndex:
        """Build an index without the held-out rows, and measure it."""
        kernel, transform = self.vectors.metric.kernel, self.flat.transform
        index = self._on_all_threads(
            lambda: kind.build(self._points[: self._kept], kernel, variant, self.vectors.type.codec)
        )
        # An index is of no use where it takes half as long as exact search.
        most_seconds = max(self.flat.seconds(1, 1, Allowed(self.vectors.size)) / 2, _LEAST_SECONDS)
        samples = [_sample(index, truth, most_seconds) for truth in self._truths]
        calibrated = CalibratedIndex(index, transform, self._rows, self._originals, samples)
        corrections = [self._cost_correction(calibrated, k, recall) for k in self._timed_k]
        calibrated.cost_correction = np.interp(TIMED_K, self._timed_k, corrections)
        return calibrated

    def complete(self, calibrated: CalibratedIndex) -> CalibratedIndex:
        """Put the held-out rows into an index, and set apart the rows that it cannot find."""
        kernel = self.vectors.metric.kernel
        index = self._on_all_threads(lambda: calibrated.index.extend(self._points, kernel))
        calibrated.index = index
        lost = self._lost_positions(calibrated)
        calibrated.outliers, rows = self._rows[lost], self._rows.copy()
        rows[lost] = -1  # Else a search that does meet one would return it twice.
        calibrated.rows = None if index.relabel(rows) else rows
        return calibrated

    def _cost_correction(self, index: CalibratedIndex, k: int, recall: float) -> float:
        effort, everything = usual_effort(index, k, recall)[0], Allowed(self.vectors.size)
        some = self.queries.take(slice(max(int(0.02 / effort.seconds), 8)))
        seconds = timed(lambda: index.nearest(some, k, everything, effort))
        return seconds / some.size / effort.seconds

    def _lost_positions(self, index: CalibratedIndex) -> Ints:
        """The most isolated of the rows that a search by their own vectors wrongly misses.

        A graph can prune every link to a row, and codes describe only the range of most rows.
        """
        vectors, everything = self.vectors, Allowed(self.vectors.size)
        suspects = np.arange(self.distinct)
        if not index.index.can_lose_any_row:
            offsets = self.flat.transform.centre_distances(self._points)
            suspects = np.argpartition(-offsets, _FAR_ROWS)[:_FAR_ROWS]

        def shortfalls(positions: Ints, effort: Effort) -> Doubles:
            """How much farther the nearest row found is than the row itself."""

            def measure(chunk: slice) -> Doubles:
                rows = self._rows[positions[chunk]]
                queries = vectors.as_queries(rows)
                found = index.nearest(queries, 1, everything, effort)
                gaps = found.distances - vectors.distances(queries, rows[:, None])
                return np.where(found.rows[:, 0] == rows, 0, gaps[:, 0])

            seconds = len(positions) * effort.seconds
            return np.concatenate(workers.in_chunks(measure, len(positions), seconds, most=4096))

        for width in (16, 128):
            effort = Effort(0, 16, width, index.seconds(1, 16, width))
            gaps = shortfalls(suspects, effort) if len(suspects) else np.empty(0)
            suspects, gaps = suspects[gaps > 0], gaps[gaps > 0]
        # Scoring a row costs every query some time, so only those that lie far out are worth it.
        held_out = self._truths[0].distances[self._truths[0].families == Family.HELD_OUT]
        usual = np.quantile(held_out[:, 0], 0.99) if vectors.metric.is_distance else 0
        worst = np.argsort(-gaps)[:_MOST_OUTLIERS]
        return suspects[worst[gaps[worst] > usual]]

    def _on_all_threads(self, build: Callable[[], Index]) -> Index:
        faiss.omp_set_num_threads(self._threads)
        try:
            return build()
        finally:
            faiss.omp_set_num_threads(1)

    @cached_property
    def _points(self) -> Singles:
        return self.flat.transform.rows(self._rows[:-1])

    def _families(self) -> dict[Family, Floats]:
        if self._only_k:
            return {Family.HELD_OUT: self.queries.values}
        vectors, metric, rng = self.vectors, self.vectors.metric, np.random.default_rng(1)
        count = self.queries.size // _MADE_FEWER

        def mean(size: int) -> Doubles:
            chosen = rng.choice(self._rows[: self._kept], (size, count))
            parts = (metric.points(vectors.read(rows), vectors.lengths[rows]) for rows in chosen)
            return np.asarray(sum(part.astype(np.float64) for part in parts) / size)

        means = {family: mean(size) for family, size in _MEANS.items()}
        means[Family.DIFFERENCE_OF_MEANS] = 2 * mean(3) - mean(2)
        dtype = self.queries.values.dtype
        families = {family: metric.queries_near(own, dtype) for family, own in means.items()}
        families[Family.HELD_OUT] = self.queries.values
        if self._remembered is not None:
            families[Family.REMEMBERED] = rng.permutation(self._remembered).astype(dtype)
        return families

    @cached_property
    def _truths(self) -> list[_Truth]:
        vectors, transform = self.vectors, self.flat.transform
        position = np.full(vectors.size, -1)
        position[self._rows[: self._kept]] = np.arange(self._kept)
        kept, families = Allowed(vectors.size, position >= 0), self._families()
        values = np.concatenate(list(families.values()))
        labels = np.repeat(list(families), [len(own) for own in families.values()]).astype(np.uint8)
        # Each sample takes the queries that are this early in their family.
        places = np.concatenate([np.arange(len(own)) / len(own) for own in families.values()])
        sizes = lengths(values)
        order = np.flatnonzero(sizes > 0)  # Rows can cancel out, and leave no direction.
        order = order[places[order].argsort(kind="stable")]
        queries = Queries.of(values[order], sizes[order], vectors.metric.name)

        # Each query is searched once, for as many neighbours as its deepest sample needs.
        truths, start, parts = [], 0, []
        for k, share in [(self._only_k, 1.0)] if self._only_k else reversed(_SAMPLES):
            end = int(places[order].searchsorted(share))
            new = queries.take(slice(start, end))
            parts.append(self.flat.nearest(new, k, kept))
            self.flat.observe(new, parts[-1], kept)
            rows = np.concatenate([part.rows[:, :k] for part in parts])
            ranks = np.append(KEPT_RANKS[k > KEPT_RANKS], k) - 1
            distances = np.concatenate([part.distances[:, :k] for part in parts])
            some, start = queries.take(slice(end)), end
            truth = _Truth(
                families=labels[order[:end]],
                offsets=transform.offsets(some),
                distances=vectors.metric.comparable(distances[:, ranks], some.lengths[:, None]),
                mapped=transform.queries(some),
                neighbours=position[rows],
                tiers=(np.diff(distances, prepend=distances[:, :1]) > 0).cumsum(axis=1),
            )
            truths.append(truth)
        return truths[::-1]


def usual_effort(index: CalibratedIndex, k: int, recall: float) -> tuple[Effort, float]:
    """The least effort that meets a target on held-out rows, or else the best; and its recall."""
    efforts, sample = efficient_efforts(index, 0, k), index.sample_for(k)
    assert sample
    recalls = 1 - misses(sample, efforts, k)
    place = int(np.minimum(recalls, recall).argmax())
    return efforts[place], float(recalls[place])


def _sample(index: Index, truth: _Truth, most_seconds: float) -> Sample:
    needs = np.empty((2, *truth.neighbours.shape), np.uint8)
    # One family at a time, so that easy queries do not pay for the wide searches of hard ones.
    for family in np.unique(truth.families):
        own = truth.families == family
        needs[:, own] = EFFORT_GRID.searchsorted(
            index.needs(truth.mapped[own], truth.neighbours[own], most_seconds)
        )
    if index.ranks_exactly:
        # Any of the rows at one distance is as good as another, so the easiest count first.
        needs = (np.sort(truth.tiers * 256 + needs) % 256).astype(np.uint8)
    return Sample(truth.families, truth.offsets, truth.distances, needs[0], needs[1])


def timed(work: Callable[[], object]) -> float:
    """The processor time of `work` on one thread, which other processes disturb little."""
    times = []
    with workers.Allowance(alone=True):
        for _ in range(3):
            start = time.thread_time()
            work()
            times.append(time.thread_time() - start)
    return max(min(times), 1e-6)
