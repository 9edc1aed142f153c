"""An independent oracle, test data, and the asyncio client in blocking form."""

import asyncio
import inspect
import threading
import time

import numpy as np
from scipy.spatial.distance import cdist

import nearkin

METRICS = ["l2", "l1", "cosine", "dot"]


def distances(queries, rows, metric="l2"):
    """Every distance, in float64, straight from the definitions."""
    queries, rows = np.atleast_2d(np.asarray(queries, float)), np.asarray(rows, float)
    if metric == "dot":
        return -queries @ rows.T
    if metric == "cosine":
        queries, rows = (x / np.linalg.norm(x, axis=1, keepdims=True) for x in (queries, rows))
        return cdist(queries, rows, "sqeuclidean") / 2
    return cdist(queries, rows, "cityblock" if metric == "l1" else "euclidean")


def fast_distances(queries, rows, metric="l2"):
    """Numbers that rank as `distances` do, from one product in float64; not for l1."""
    queries, rows = np.asarray(queries, float), np.asarray(rows, float)
    if metric == "dot":
        return -queries @ rows.T
    if metric == "cosine":
        queries, rows = (x / np.linalg.norm(x, axis=1, keepdims=True) for x in (queries, rows))
    return (queries**2).sum(axis=1)[:, None] - 2 * queries @ rows.T + (rows**2).sum(axis=1)


def nearest(queries, rows, k, metric="l2"):
    table = distances(queries, rows, metric)
    order = np.argsort(table, axis=1, kind="stable")[:, :k]
    return order, np.take_along_axis(table, order, axis=1)


def recall(ids, table, allowed=None):
    """The share of returned rows that are no farther than the true k-th. Ids are row numbers."""
    if allowed is not None:
        assert allowed[ids].all()
        table = np.where(allowed, table, np.inf)
    assert (np.diff(np.sort(ids), axis=1) > 0).all()
    kth = np.partition(table, ids.shape[1] - 1)[:, [ids.shape[1] - 1]]
    return (np.take_along_axis(table, ids, axis=1) <= kth + 1e-6 * np.abs(kth)).mean()


def clustered(rng, rows, dim, queries=200):
    """Rows, their clusters, and queries from the same distribution."""
    labels = rng.integers(20, size=rows + queries)
    rank = min(dim, 12)
    latent = rng.normal(size=(20, rank))[labels] + 0.6 * rng.normal(size=(len(labels), rank))
    points = latent @ rng.normal(size=(rank, dim)) + 0.2 * rng.normal(size=(len(labels), dim))
    points = points.astype(np.float32)
    return points[:rows], labels[:rows], points[rows:]


def eventually(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return result


def stored_bytes(directory):
    total = 0
    for path in directory.rglob("*"):
        try:
            total += path.stat().st_size
        except FileNotFoundError:
            continue
    return total


class Awaiting:
    """Runs the methods of an AsyncClient or AsyncCollection to their end, on a loop of its own."""

    def __init__(self, target, loop):
        self._target, self._loop = target, loop

    @classmethod
    def connect(cls, address, **options):
        loop = asyncio.new_event_loop()
        threading.Thread(target=loop.run_forever, daemon=True).start()
        return cls(nearkin.AsyncClient(address, **options), loop)

    def __getattr__(self, name):
        attribute = getattr(self._target, name)
        if not callable(attribute):
            return attribute
        return lambda *args, **kwargs: self._resolve(attribute(*args, **kwargs))

    def _resolve(self, result):
        if inspect.isasyncgen(result):
            return iter(lambda: self._resolve(_next_or_none(result)), None)
        if inspect.iscoroutine(result):
            result = asyncio.run_coroutine_threadsafe(result, self._loop).result()
        is_handle = isinstance(result, nearkin.AsyncCollection)
        return Awaiting(result, self._loop) if is_handle else result


async def _next_or_none(pages):
    return await anext(pages, None)
