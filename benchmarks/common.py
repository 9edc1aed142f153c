"""Timing, ground truth and reporting."""

import os
import shutil
import socket
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np

import nearkin
from nearkin_server.cli.launch import ServerProcess


@contextmanager
def served(*flags):
    """A server process on a new directory, and a client of it."""
    with (
        tempfile.TemporaryDirectory() as data,
        ServerProcess(Path(data), *flags) as server,
        nearkin.Client(server.address) as db,
    ):
        yield server, db


@contextmanager
def copy_of(directory):
    """A directory whose indexes have met only the queries that the original's have."""

    def link_or_copy(source, target):
        (os.link if Path(source).parent.name == "segments" else shutil.copy2)(source, target)

    with tempfile.TemporaryDirectory() as parent:
        yield shutil.copytree(directory, Path(parent) / "data", copy_function=link_or_copy)


def loaded(db, data, name=None, metadata=None, **settings):
    collection = db.create_collection(
        name or data.name, data.rows.shape[1], metric=data.metric, **settings
    )
    collection.upsert(np.arange(len(data.rows)), data.rows, labels=data.labels, metadata=metadata)
    collection.wait_until_indexed()
    return collection


def seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def latencies(call, arguments):
    """Microseconds for each call."""
    return np.array([seconds(lambda: call(argument)) for argument in arguments]) * 1e6  # noqa: B023


def in_turn(works, repeats):
    """Each work's results. They take turns, so that a drift in the machine touches all alike."""
    results = {name: [] for name in works}
    for _ in range(repeats):
        for name, work in works.items():
            results[name].append(work())
    return {name: np.array(values) for name, values in results.items()}


def spread(values):
    """The median, and half the range as a share of it."""
    middle = np.median(values)
    return f"{middle:,.0f} ±{np.ptp(values) / 2 / middle:.0%}"


def print_table(header, rows):
    print("\n| " + " | ".join(header) + " |\n|" + "---|" * len(header))
    for row in rows:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Truth:
    """Exact neighbours from NumPy in float64."""

    def __init__(self, data, allowed=None, depth=100):
        self._rows, self._queries = data.rows.astype(float), data.queries.astype(float)
        if data.metric == "cosine":
            for vectors in (self._rows, self._queries):
                vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
        # Scores that rank as the distances do.
        self._terms = (self._rows**2).sum(axis=1) / 2 * (data.metric == "l2")
        if allowed is not None:
            self._terms[~allowed] = np.inf
        kept = np.isfinite(self._terms)
        rows, terms = (
            (self._rows, self._terms) if kept.all() else (self._rows[kept], self._terms[kept])
        )
        depth = min(depth, len(rows))
        self._best = np.concatenate(
            [
                np.sort(np.partition(terms - part @ rows.T, depth - 1)[:, :depth])
                for part in np.array_split(self._queries, -(-len(self._queries) // 100))
            ]
        )

    def recall(self, found, k):
        """The share of the k wanted for each of the first queries that are no farther than its
        true k-th."""
        good = 0
        for query, best, ids in zip(self._queries, self._best, found, strict=False):
            ids = np.asarray(ids, int)
            scores = self._terms[ids] - self._rows[ids] @ query
            good += (scores <= best[k - 1] + 1e-9 * abs(best[k - 1])).sum()
        return good / (k * len(found))
