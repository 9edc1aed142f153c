"""The longest time for which the server's event loop stands still, under its heaviest calls.

The server runs in this process, beside a timer that notes how late each of its ticks is. Callers
in another process run each kind of work in turn, and then all at once. Quick searches go on
throughout. On Linux, the time that the loop spent waiting for a core is shown apart.
"""

import argparse
import asyncio
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import uvloop

import nearkin
from benchmarks import datasets
from benchmarks.common import loaded, print_table
from benchmarks.recall import copy_of
from nearkin import col
from nearkin_server.collection.local import LocalEngine
from nearkin_server.service.access import Listener
from nearkin_server.service.monitoring import Monitor
from nearkin_server.transport.server import serving, tune_process

TICK = 0.001
ROWS = 100_000


class Caller:
    """Each public method is one call of a kind of work."""

    def __init__(self, db):
        self._db = db
        self._rng = np.random.default_rng()
        self._queries = datasets.load("wordnet").queries
        self._wordnet, self._ties, self._texts, self._load = map(
            db.collection, ("wordnet", "ties", "texts", "load")
        )

    def _some(self, count):
        return self._queries[self._rng.integers(len(self._queries), size=count)]

    def _random(self, count, dim):
        return self._rng.standard_normal((count, dim), np.float32)

    def quick(self):
        self._wordnet.search(self._some(1))
        time.sleep(0.002)

    def large_batches(self):
        self._wordnet.search(self._some(20_000))

    def exact(self):
        self._wordnet.search(self._some(self._rng.choice([1, 200])), exact=True)

    def ties(self):
        self._ties.search(self._rng.integers(2, size=(self._rng.choice([1, 16]), 4)))

    def unfamiliar_queries(self):
        self._wordnet.search(self._random(1, self._queries.shape[1]))
        self._wordnet.search(self._some(1), k=int(self._rng.integers(1, 200)))

    def new_filters(self):
        self._wordnet.search(self._some(1), where=col("id") > int(self._rng.integers(ROWS)))
        tags = [f"tag {number}" for number in self._rng.integers(ROWS, size=1000)]
        self._texts.count(where=col("text").isin(tags))

    def votes_and_examples(self):
        self._wordnet.classify(self._some(self._rng.choice([1, 5000])), coverage=0.9)
        self._wordnet.recommend(self._some(30), strategy="best", diversity=0.5)

    def long_text(self):
        # The rows near the origin have long texts, and the rest have short ones.
        query = self._random(1, 8) * self._rng.choice([0, 3])
        self._texts.search(query, k=100, fields=["text"])
        self._texts.search(self._random(500, 8) * 3, k=100, fields=["text"])

    def large_upserts_and_merges(self):
        ids = self._rng.integers(ROWS) + np.arange(40_000)
        tags = [f"tag {id}" for id in ids]
        self._load.upsert(ids, self._random(len(ids), 128), metadata={"tag": tags})
        self._load.search(self._random(1, 128))

    def small_writes_and_deletes(self):
        self._wordnet.upsert([10 * ROWS + self._rng.integers(ROWS)], self._some(1), labels=[0])
        self._wordnet.delete(self._rng.integers(ROWS, size=2))
        self._load.delete(where=col("id") == int(self._rng.integers(ROWS)))


KINDS = [name for name in vars(Caller) if not name.startswith("_")]


def fill(address):
    rng = np.random.default_rng(0)
    with nearkin.Client(address) as db:
        if "wordnet" not in db.list_collections():
            loaded(db, datasets.load("wordnet"))
        db.create_collection("load", 128)
        db.create_collection("ties", 4).add(rng.integers(2, size=(ROWS, 4)))
        vectors = rng.standard_normal((ROWS, 8))
        vectors[:200] *= 0.01
        texts = [f"tag {row}" * (8000 if row < 200 else 1) for row in range(ROWS)]
        db.create_collection("texts", 8).add(vectors, metadata={"text": texts})
        for name in ("ties", "texts"):
            db.collection(name).wait_until_indexed()


def call_for(address, kinds, seconds):
    """Repeat each kind of work on a thread of its own, and return the number of rounds."""
    with nearkin.Client(address) as db, ThreadPoolExecutor(len(kinds)) as pool:
        works = [getattr(Caller(db), kind) for kind in kinds]
        end = time.monotonic() + seconds

        def repeat(work):
            rounds = 0
            while time.monotonic() < end:
                work()
                rounds += 1
            return rounds

        return sum(pool.map(repeat, works))


def waited_for_a_core():
    """In seconds, by this thread so far."""
    statistics = Path("/proc/thread-self/schedstat")
    return int(statistics.read_text().split()[1]) / 1e9 if statistics.exists() else 0


async def stalls_during(work):
    """For each tick, in milliseconds: how late it was, and that without waiting for a core."""
    stalls, last, waited = [], time.monotonic(), waited_for_a_core()
    while not work.done():
        await asyncio.sleep(TICK)
        now, waits = time.monotonic(), waited_for_a_core()
        stalls.append((now - last - TICK, now - last - TICK - (waits - waited)))
        last, waited = now, waits
    return 1000 * np.array(stalls).T


async def measure(directory, kinds, seconds):
    engine, loop = LocalEngine(Path(directory)), asyncio.get_running_loop()
    context = multiprocessing.get_context("spawn")
    rounds = {kind.replace("_", " "): {"quick", kind} for kind in kinds} | {"all at once": kinds}
    async with serving(engine, Listener(port=0), Monitor(slow_seconds=np.inf)) as addresses:
        tune_process()
        # The callers give way, since those of a real server do not use its cores.
        with ProcessPoolExecutor(1, context, os.nice, (19,)) as callers:
            await loop.run_in_executor(callers, fill, addresses.grpc)
            rows = []
            for name, some in rounds.items():
                work = loop.run_in_executor(callers, call_for, addresses.grpc, some, seconds)
                late, own = await stalls_during(work)
                figures = np.quantile(late, 0.99), late.max(), own.max()
                rows.append([name, await work, *(f"{figure:.1f}" for figure in figures)])
    engine.close()
    print_table(["work", "rounds", "p99, ms", "longest, ms", "without waiting for a core"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=KINDS, help=", ".join(KINDS))
    parser.add_argument("--seconds", type=float, default=10, help="for each kind of work")
    parser.add_argument("--data", help="a directory that has wordnet already, to work on a copy of")
    arguments = parser.parse_args()
    with copy_of(arguments.data) if arguments.data else tempfile.TemporaryDirectory() as directory:
        uvloop.run(measure(directory, arguments.kinds, arguments.seconds))


if __name__ == "__main__":
    main()
