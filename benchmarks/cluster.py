"""What a cluster of two nodes costs on wordnet. Run it through scripts/isolated.sh.

The collection of one shard is on both nodes, so the node that is asked answers alone. That of two
shards has one on each.
"""

import tempfile
import time
from contextlib import closing
from functools import partial
from typing import NamedTuple

import numpy as np
import psutil

import nearkin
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
from nearkin import col
from tests.cluster import rig

ROUNDS = 11
CALLS = 100
# A collection that has been read for longer than this, and not written, is under a read lease.
QUIET_SECONDS = 1.3
rng = np.random.default_rng(0)


class Handles(NamedTuple):
    """One collection, through each protocol."""

    grpc: nearkin.Collection
    http: nearkin.Collection


def memory(pids):
    """Each process's private memory, and its mapped files, in MB."""
    sizes = [psutil.Process(pid).memory_info() for pid in pids]
    return np.array([[size.rss - size.shared, size.shared] for size in sizes]) / 1e6


def batch(collection, data):
    return len(data.queries) / seconds(lambda: collection.search(data.queries))


def lone(collection, data):
    return np.median(latencies(collection.search, data.queries[:CALLS]))


def filtered(collection, data):
    """Each call has a filter that has not come before, which about half of the rows match."""

    def search(query):
        collection.search(query, where=col("price") < rng.uniform(0.55, 0.6))

    return np.median(latencies(search, data.queries[:CALLS]))


def write(collection, data):
    """Microseconds to write one row."""
    return seconds(lambda: collection.upsert([-1], data.rows[:1], labels=data.labels[:1])) * 1e6


def writes(collection, data):
    return np.median([write(collection, data) for _ in range(10)])


def lone_after_write(collection, data):
    """These come too soon after a write for a lease, so each asks PostgreSQL."""
    write(collection, data)
    return lone(collection, data)


def read_until_quiet(collection, data):
    end = time.monotonic() + QUIET_SECONDS
    while time.monotonic() < end:
        collection.search(data.queries[0])


def write_after_quiet(collection, data):
    read_until_quiet(collection, data)
    return write(collection, data)


def measured(cases, data, work, protocol, rounds=ROUNDS):
    works = {name: partial(work, getattr(own, protocol), data) for name, own in cases.items()}
    return [spread(values) for values in in_turn(works, rounds).values()]


def compare(cases, data):
    """The reads come first, since a write ends the leases."""
    truth = Truth(data, depth=10)
    recalls = [truth.recall(own.grpc.search(data.queries).ids, 10) for own in cases.values()]
    for own in cases.values():
        read_until_quiet(own.grpc, data)
    measure = partial(measured, cases, data)
    return [
        ["recall", *(f"{recall:.3f}" for recall in recalls)],
        ["batch, queries/s", *measure(batch, "grpc")],
        ["one query, gRPC, µs", *measure(lone, "grpc")],
        ["one query, HTTP, µs", *measure(lone, "http")],
        ["with a new filter, gRPC, µs", *measure(filtered, "grpc")],
        ["with a new filter, HTTP, µs", *measure(filtered, "http")],
        ["one query soon after a write, HTTP, µs", *measure(lone_after_write, "http")],
        ["one-row write, HTTP, µs", *measure(writes, "http")],
        ["the first after a second of reads, µs", *measure(write_after_quiet, "http", 3)],
    ]


def without_http(cluster, data):
    """Nodes then call each other over gRPC."""
    cluster.down()
    cluster.up(2)
    with nearkin.Client(cluster.addresses()[0]) as db:
        read_until_quiet(collection := db.collection("2 shards"), data)
        return spread([lone(collection, data) for _ in range(ROUNDS)])


def main():
    data = datasets.load("wordnet")
    metadata = {"price": rng.random(len(data.rows))}
    with (
        served("--http-port", "0") as (server, _),
        tempfile.TemporaryDirectory() as store,
        closing(rig.PostgresServer()) as postgres,
        rig.running(postgres, store, hosts=2) as cluster,
    ):
        cluster.up(2, "--http-port", 0)
        first, second = cluster.members()
        pids = [server.process.pid, first.pid, second.pid]
        before, cases, loads = memory(pids), {}, []
        for name, asked, settings in (
            ("one node", server, {}),
            ("2 shards", first, {"shards": 2}),
            ("1 shard", first, {"replicas": 2}),
        ):
            start, db = time.perf_counter(), nearkin.Client(asked.address)
            collection = loaded(db, data, name, metadata, index="ivf", **settings)
            loads.append(f"{time.perf_counter() - start:.1f}")
            cases[name] = Handles(collection, nearkin.Client(asked.url).collection(name))
            if name == "2 shards":
                grown = (memory(pids) - before).round()
        print_table(["", *cases], [*compare(cases, data), ["load, s", *loads]])
        names = ["one node", "first of 2 shards", "second of 2 shards"]
        rows = [[name, *own] for name, own in zip(names, grown, strict=True)]
        print_table(["growth in MB", "private memory", "mapped files"], rows)
        print(f"\nOne query on 2 shards, without --http-port: {without_http(cluster, data)} µs")


if __name__ == "__main__":
    main()
