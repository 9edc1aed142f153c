"""What scatter and merge cost on wordnet. Run it through scripts/isolated.sh."""

import tempfile
import time
from contextlib import closing

import numpy as np
import psutil

from benchmarks import datasets
from benchmarks.common import (
    Truth,
    in_turn,
    latencies,
    loaded,
    print_table,
    seconds,
    served,
    spread,
)
from tests.cluster import rig


def memory(pids):
    """Each process's private memory, and its mapped files, in MB."""
    sizes = [psutil.Process(pid).memory_info() for pid in pids]
    return np.array([[size.rss - size.shared, size.shared] for size in sizes]) / 1e6


def main():
    data = datasets.load("wordnet")
    truth = Truth(data, depth=10)
    with (
        served() as (server, single),
        tempfile.TemporaryDirectory() as store,
        closing(rig.PostgresServer()) as postgres,
        rig.running(postgres, store, hosts=2) as cluster,
    ):
        cluster.up(2)
        pids = [server.process.pid, *(member.pid for member in cluster.members())]
        before, collections, loads = memory(pids), {}, {}
        for name, db, shards in (("one node", single, 1), ("2 shards", cluster.client(), 2)):
            start = time.perf_counter()
            collections[name] = loaded(db, data, index="ivf", shards=shards)
            loads[name] = time.perf_counter() - start
        batch, single_query = (
            in_turn({name: lambda own=own, f=f: f(own) for name, own in collections.items()}, 25)
            for f in (
                lambda own: len(data.queries) / seconds(lambda: own.search(data.queries)),
                lambda own: np.median(latencies(own.search, data.queries[:100])),
            )
        )
        rows = []
        for name, own in collections.items():
            recall = truth.recall(own.search(data.queries).ids, 10)
            speeds = spread(batch[name]), spread(single_query[name])
            rows.append([name, f"{recall:.3f}", *speeds, f"{loads[name]:.1f}"])
        print_table(["", "recall", "batch, queries/s", "one query, p50 µs", "load, s"], rows)
        grown = (memory(pids) - before).round()
        names = ["one node", "first of two", "second of two"]
        rows = [[name, *own] for name, own in zip(names, grown, strict=True)]
        print_table(["growth in MB", "private memory", "mapped files"], rows)


if __name__ == "__main__":
    main()
