"""An index over an array in memory."""

import threading
from concurrent.futures import Future
from typing import Any

import numpy as np

from nearkin._schema import Metric, Settings
from nearkin._vectors import Floats, checked_lengths, lengths
from nearkin_server import workers
from nearkin_server.index.choice import Choice, choose_quickly, least_indexed_rows
from nearkin_server.index.frame import Frame
from nearkin_server.index.searcher import Target
from nearkin_server.index.tuned import Tuned
from nearkin_server.index.vectors import Allowed, Doubles, Ints, Queries, Vectors


class Finder:
    def __init__(self, rows: Floats, metric: Metric, recall: float) -> None:
        vectors = Vectors(rows, checked_lengths(rows, metric, "X"), metric)
        settings, choice = Settings(vectors.dim, metric, recall=recall), Choice("flat", "")
        if vectors.size >= least_indexed_rows(settings):
            choice = _build_on_new_thread(vectors, settings)
        self._adopt(vectors, choice, recall)

    def kneighbors(self, queries: Floats, k: int) -> tuple[Doubles, Ints]:
        vectors = self._searcher.vectors
        values = np.ascontiguousarray(queries, vectors.values.dtype)
        sizes = checked_lengths(values, "l2", "X")
        # To scikit-learn, a zero vector is at cosine distance 1 from everything.
        real = sizes > 0 if vectors.metric == "cosine" and not sizes.all() else slice(None)
        distances, rows = np.ones((len(values), k)), np.tile(np.arange(k), (len(values), 1))
        if len(sizes[real]):
            checked = Queries.of(values[real], sizes[real], vectors.metric)
            with workers.Allowance():
                rows[real], distances[real] = self._searcher.nearest(
                    checked, k, Allowed(vectors.size), self._target, set()
                )
        return distances, rows

    def __getstate__(self) -> Any:
        """The rows and the built index, without what is derived from them."""
        vectors = self._searcher.vectors
        tuned = [(t.index, t.rows, t.originals, t.samples, t.pace) for t in self._searcher.tuned]
        return vectors.values, vectors.metric, self._target.recall, self._kind, tuned

    def __setstate__(self, state: Any) -> None:
        rows, metric, recall, kind, parts = state
        vectors = Vectors(rows, lengths(rows), metric)
        tuned = [Tuned(index, Frame(vectors), *tuning) for index, *tuning in parts]
        self._adopt(vectors, Choice(kind, "", tuned), recall)

    def _adopt(self, vectors: Vectors, choice: Choice, recall: float) -> None:
        self._kind, self._target = choice.kind, Target(recall)
        self._searcher = choice.searcher(vectors)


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
