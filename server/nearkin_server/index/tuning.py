"""Building indexes, and measuring them against exact search."""

import time
from collections.abc import Callable
from functools import cached_property

import faiss
import numpy as np

from nearkin_server import workers
from nearkin_server.index.calibration import to_rungs
from nearkin_server.index.copies import find_originals
from nearkin_server.index.exact import Flat
from nearkin_server.index.kinds import Index
from nearkin_server.index.searcher import EXACT, Searcher, Target
from nearkin_server.index.tuned import TIMED_K, Tuned
from nearkin_server.index.vectors import Allowed, Doubles, Ints, Queries, Singles, Vectors

#: Fewer distinct rows leave too small a sample to tune on.
LEAST_ROWS = 4096
#: The extra efforts that live queries may turn out to need.
STRETCHES = tuple(1.3**step for step in range(22))


class Bench:
    """A segment's distinct rows, with a sample held out of them to serve as queries.

    The sample is kept out of each index until that is tuned. A row that is in a graph leads
    straight to its own neighbours, which would flatter recall by several points.
    """

    def __init__(self, vectors: Vectors, sample: int, threads: int) -> None:
        self.vectors = vectors
        self.flat = Flat(vectors, keep_copy=False)
        self._threads = threads
        self._originals = find_originals(vectors)
        rows = np.arange(vectors.size)
        if self._originals is not None:
            rows = rows[self._originals == rows]
        self.distinct = len(rows)
        held = np.random.default_rng(0).choice(len(rows), min(sample, len(rows) // 8), False)
        self._kept = len(rows) - len(held)
        self._rows = np.concatenate([np.delete(rows, held), rows[held], [-1]])
        self.queries = vectors.as_queries(rows[held])

    def tune(self, kind: type[Index], variant: str, recall: float) -> Tuned:
        """Build an index without the sample, and measure it on the sample."""
        metric, frame = self.vectors.metric, self.flat.frame
        index = self._on_all_threads(
            lambda: kind.build(self._points[: self._kept], metric, variant)
        )
        mapped = frame.queries(self.queries)
        samples = [to_rungs(*index.needs(mapped[: len(truth)], truth)) for truth in self._truths]
        tuned = Tuned(index, frame, self._rows, self._originals, samples)
        everything = Allowed(self.vectors.size)
        pace = []
        for k in TIMED_K:
            plan = tuned.plan(k, recall) or tuned.plan(k, 0.5)
            if plan is None:
                pace.append(1.0)
                continue
            some = self.queries.take(slice(max(int(0.02 / plan.seconds), 8)))
            seconds = timed(lambda: tuned.nearest(some, k, everything, plan, k))  # noqa: B023
            pace.append(seconds / some.size / plan.seconds)
        tuned.pace = np.array(pace)
        return tuned

    def complete(self, tuned: Tuned) -> Tuned:
        """Put the sample into a tuned index."""
        metric = self.vectors.metric
        tuned.index = self._on_all_threads(lambda: tuned.index.extend(self._points, metric))
        return tuned

    def _on_all_threads(self, build: Callable[[], Index]) -> Index:
        faiss.omp_set_num_threads(self._threads)
        try:
            return build()
        finally:
            faiss.omp_set_num_threads(1)

    @cached_property
    def _points(self) -> Singles:
        return self.flat.frame.rows(self._rows[:-1])

    @cached_property
    def _truths(self) -> list[Ints]:
        """True neighbours, as positions: a few for many queries, and many for a few.

        Recall at a large k varies little between queries, and is dear to measure.
        """
        position = np.full(self.vectors.size, -1)
        position[self._rows[: self._kept]] = np.arange(self._kept)
        kept = Allowed(self.vectors.size, position >= 0)
        count = self.queries.size
        return [
            position[self.flat.nearest(self.queries.take(slice(queries)), k, kept).rows]
            for queries, k in ((count, 128), (max(count // 10, 64), 1024))
        ]


def timed(work: Callable[[], object]) -> float:
    """The processor time of `work` on one thread, which other processes disturb little."""
    times = []
    with workers.Allowance(alone=True):
        for _ in range(3):
            start = time.thread_time()
            work()
            times.append(time.thread_time() - start)
    return max(min(times), 1e-6)


def recall_of(found: Doubles, true: Doubles) -> Doubles:
    """For each query, the share of its neighbours that are no farther than the true k-th."""
    recall: Doubles = (found <= true[:, -1:]).mean(axis=1)
    return recall


def stretch_for(searcher: Searcher, queries: Queries, k: int, recall: float) -> float:
    """The least extra effort at which these queries meet the target."""
    everything = Allowed(searcher.vectors.size)
    true = searcher.nearest(queries, k, everything, EXACT, set()).distances
    for stretch in STRETCHES:
        found = searcher.nearest(queries, k, everything, Target(recall, stretch), set())
        if recall_of(found.distances, true).mean() >= recall:
            break
    return stretch
