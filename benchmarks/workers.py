"""What further workers add and cost, and a read-only search beside the writer's own.

    python -m benchmarks.workers [--quick] [--wordnet DIRECTORY] [--sift DIRECTORY]

The directories have an optimized collection "wordnet", and a collection "sift" with index="ivf".
They are left as they are, and any that is not given is built. --quick builds both from 20,000 rows.

The load is that of `benchmarks.unary`: h2load over HTTP, with 64 connections.
"""

import argparse
import itertools
import tempfile
import time
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

import nearkin
from benchmarks import datasets, unary
from benchmarks.common import copy_of, in_turn, latencies, loaded, print_table, spread
from nearkin_server.cli.launch import ServerProcess
from nearkin_server.transport.processes.setup import default_workers
from tests.workers.connections import client_of_each, processes_of

WORKERS = (1, 2, 4)
QUICK_ROWS = 20_000


def cpu_seconds(server):
    times = [process.cpu_times() for process in processes_of(server)]
    return sum(own.user + own.system for own in times)


def throughput(directory, queries, rounds):
    encode, flags = unary.HTTP
    bodies = itertools.cycle([encode(query) for query in queries])

    def load(server):
        def run():
            time.sleep(1)  # The server that was loaded before may still be checking its recall.
            before = cpu_seconds(server)
            rate = unary.h2load(server.url, flags, bodies, 150)
            # h2load does not count the calls of its warm-up, which take their time too.
            calls = rate * (unary.SECONDS + unary.WARM_UP_SECONDS)
            return rate, (cpu_seconds(server) - before) / calls * 1e6

        return run

    with ExitStack() as stack:
        # All start from the evidence on recall that one server has gathered, and saved as it stops.
        warm = stack.enter_context(copy_of(directory))
        with ServerProcess(warm, "--http-port", "0") as server:
            in_turn({"warm-up": load(server)}, rounds // 2)
        works = {}
        for count in WORKERS:
            copy = stack.enter_context(copy_of(warm))
            server = ServerProcess(copy, "--http-port", "0", "--workers", str(count))
            works[count] = load(stack.enter_context(server))
        in_turn(works, 1)
        results = in_turn(works, rounds)
    rows = []
    for count, own in results.items():
        rates, times = own.T
        gain, cost = np.median(own / results[1], axis=0)
        rows.append([count, spread(rates), f"{gain:.2f}", spread(times), f"{cost:.2f}"])
    print_table(["workers", "searches/s", "ratio", "CPU µs a call", "ratio"], rows)

    # This supposes a core for each worker, callers on other hosts, and memory that keeps up.
    cost = np.median(results[2][:, 1])
    defaults = {cores: default_workers(cores, 64 << 30) for cores in (4, 8, 16, 32)}
    rows = [[cores, count, f"{count * 1e6 / cost:,.0f}"] for cores, count in defaults.items()]
    print_table(["cores", "workers by default", "searches/s, an estimate"], rows)


def memory(directory, data):
    """Each worker has searched and looked ids up, so that it holds all that it would load."""

    def private_bytes(path, name, queries):
        with ServerProcess(path, "--workers", "3") as server:
            for db in client_of_each(server, server.address).values():
                with db:
                    for query in queries:
                        db.collection(name).search(query)
                    db.collection(name).get([0])
            time.sleep(2)  # for the checks of recall
            sizes = [worker.memory_info() for worker in processes_of(server)[1:]]
            return max(size.rss - size.shared for size in sizes)

    with tempfile.TemporaryDirectory() as empty, copy_of(directory) as copy:
        with nearkin.open(empty) as db:
            db.create_collection("one", data.rows.shape[1]).add(data.rows[0])
        least = private_bytes(Path(empty), "one", data.queries[:10])
        added = private_bytes(copy, "sift", data.queries[:2000]) - least
    sizes = [f"{size / 1e6:,.0f}" for size in (data.rows.nbytes, least, added)]
    header = ["vectors, MB", "private MB of an empty worker", "above that, with the data", "share"]
    print_table(header, [[*sizes, f"{added / data.rows.nbytes:.1%}"]])


def latency(directory, queries, rounds):
    with (
        copy_of(directory) as copy,
        nearkin.open(copy) as writer,
        nearkin.open(copy, read_only=True) as reader,
    ):

        def searches(db):
            search = db.collection("wordnet").search
            latencies(search, queries)
            return lambda: np.median(latencies(search, queries))

        times = in_turn({"writer": searches(writer), "read-only": searches(reader)}, rounds)
    rows = [
        [name, spread(own), f"{np.median(own / times['writer']):.2f}"]
        for name, own in times.items()
    ]
    print_table(["in process", "median µs of a search", "ratio"], rows)


@contextmanager
def prepared(name, given, quick, **settings):
    """A directory with the collection, and its data set."""
    data = datasets.load(name)
    if given:
        yield given, data
        return
    if quick:
        labels = None if data.labels is None else data.labels[:QUICK_ROWS]
        data = replace(data, rows=data.rows[:QUICK_ROWS], labels=labels)
    with tempfile.TemporaryDirectory() as directory:
        with nearkin.open(directory) as db:
            collection = loaded(db, data, **settings)
            if not quick:
                collection.optimize()
        yield directory, data


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--wordnet")
    parser.add_argument("--sift")
    arguments = parser.parse_args()
    quick = arguments.quick
    with prepared("wordnet", arguments.wordnet, quick) as (directory, data):
        throughput(directory, data.queries, 1 if quick else 11)
        latency(directory, data.queries[:1000], 5 if quick else 21)
    with prepared("sift", arguments.sift, quick, index="ivf") as (directory, data):
        memory(directory, data)


if __name__ == "__main__":
    main()
