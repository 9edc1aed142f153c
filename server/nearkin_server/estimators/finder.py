"""An index over an array in memory."""

import threading
from concurrent.futures import Future
from functools import cached_property
from typing import Any

import numpy as np

from nearkin.core.schema import MetricName, Settings
from nearkin.core.vectors import Floats, checked_lengths, lengths
from nearkin_server import workers
from nearkin_server.arrays import Doubles, Ints
from nearkin_server.index.allowed import Allowed
from nearkin_server.index.calibrated import CalibratedIndex
from nearkin_server.index.searcher import Goal
from nearkin_server.index.tuning.choice import Choice, choose_quickly, least_indexed_rows
from nearkin_server.space.transform import IndexTransform
from nearkin_server.space.vectors import Queries, Vectors


class Finder:
    """Finds neighbours for an estimator, as a segment does for a collection."""

    def __init__(self, rows: Floats, metric: MetricName, recall: float) -> None:
        vectors = Vectors(rows, checked_lengths(rows, metric, "X"), metric)
        settings, choice = Settings(vectors.dim, metric, recall=recall), Choice("flat", "")
        if vectors.size >= least_indexed_rows(settings):
            choice = _build_on_new_thread(vectors, settings)
        self._adopt(vectors, choice, recall)

    @property
    def rows(self) -> Floats:
        return self._searcher.vectors.values

    @property
    def zero(self) -> float:
        """The distance up to which two rows count as copies."""
        return self._searcher.vectors.metric.zero

    def kneighbors(self, queries: Floats, k: int) -> tuple[Doubles, Ints]:
        vectors = self._searcher.vectors
        with np.errstate(over="ignore"):
            values = np.ascontiguousarray(queries, vectors.values.dtype)
        if values.itemsize < queries.itemsize and not np.array_equal(values, queries):
            return self._in_float64.kneighbors(queries, k)
        sizes = checked_lengths(values, "l2", "X")
        # To scikit-learn, a zero vector is at cosine distance 1 from everything.
        real = sizes > 0 if vectors.metric.ignores_length and not sizes.all() else slice(None)
        distances, rows = np.ones((len(values), k)), np.tile(np.arange(k), (len(values), 1))
        if len(sizes[real]):
            checked = Queries.of(values[real], sizes[real], vectors.metric.name)
            with workers.Allowance():
                rows[real], distances[real] = self._searcher.nearest(
                    checked, k, self._everything, self._goal, set()
                )
        return distances, rows

    def __getstate__(self) -> Any:
        """The rows and the built index, without what is derived from them."""
        vectors = self._searcher.vectors
        indexes = [(own.index, own.arrays()) for own in self._searcher.indexes]
        return vectors.values, vectors.metric.name, self._goal.recall, self._kind, indexes

    def __setstate__(self, state: Any) -> None:
        rows, metric, recall, kind, parts = state
        vectors = Vectors(rows, lengths(rows), metric)
        indexes = [
            CalibratedIndex.from_arrays(own, IndexTransform(vectors), rest) for own, rest in parts
        ]
        self._adopt(vectors, Choice(kind, "", indexes), recall)

    @cached_property
    def _in_float64(self) -> "Finder":
        """The same rows and index, for the queries that float32 would round."""
        rows, *rest = self.__getstate__()
        wide = Finder.__new__(Finder)
        wide.__setstate__((rows.astype(np.float64), *rest))
        return wide

    def _adopt(self, vectors: Vectors, choice: Choice, recall: float) -> None:
        self._kind, self._goal = choice.kind, Goal(recall)
        self._searcher, self._everything = choice.searcher(vectors), Allowed(vectors.size)


def _build_on_new_thread(vectors: Vectors, settings: Settings) -> Choice:
    """GNU OpenMP keeps a team of workers for each thread that has used it, and no worker survives
    a fork. A child that built on its main thread would wait for ever for its parent's team.
    """
    built = Future[Choice]()

    def build() -> None:
        try:
            with workers.Allowance():
                built.set_result(choose_quickly(vectors, settings, workers.cores()))
        except BaseException as error:
            built.set_exception(error)

    # An executor would refuse the work once the main thread has ended.
    threading.Thread(target=build, name="nearkin-fit").start()
    return built.result()
