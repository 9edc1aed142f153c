"""Load time, memory and restart time on sift with index="ivf", and on ten times its rows."""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

import nearkin
from benchmarks import datasets
from benchmarks.common import Truth, print_table
from nearkin_server.cli.launch import ServerProcess


def private_bytes(server):
    memory = psutil.Process(server.process.pid).memory_info()
    return memory.rss - memory.shared


def first_answer(folder, ask):
    start = time.perf_counter()
    with ServerProcess(folder) as server, nearkin.Client(server.address) as db:
        ask(db)
        return time.perf_counter() - start


def measure(folder, data, times):
    rng, size = np.random.default_rng(0), times * len(data.rows)
    with ServerProcess(folder) as server, nearkin.Client(server.address) as db:
        shop, elapsed = db.create_collection("sift", 128, index="ivf"), 0
        noise = rng.integers(-9, 10, (len(data.rows) + times, 128)).astype(np.float32)
        for copy in range(times):
            rows = data.rows + noise[copy : copy + len(data.rows)] if copy else data.rows
            start = time.perf_counter()
            shop.add(rows, labels=data.labels)
            elapsed += time.perf_counter() - start
        start = time.perf_counter()
        shop.wait_until_indexed()
        elapsed += time.perf_counter() - start
        shop.search(data.queries)
        time.sleep(2)
        memory = private_bytes(server)
    indexes = set(folder.rglob("*.index"))
    restart = min(
        first_answer(folder, lambda db: db.collection("sift").search(data.queries[0]))
        for _ in range(3 if times == 1 else 1)
    )
    with ServerProcess(folder) as server, nearkin.Client(server.address) as db:
        found = db.collection("sift").search(data.queries).ids
    assert indexes == set(folder.rglob("*.index"))
    recall = f"{Truth(data, depth=10).recall(found, 10):.3f}" if times == 1 else ""
    row = [f"{size:,}", f"{size * 512 / 1e6:,.0f}", f"{elapsed:.1f}", f"{elapsed / size * 1e6:.1f}"]
    return [*row, f"{memory / 1e6:,.0f}", f"{memory / size:.0f}", f"{restart:.2f}", recall]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("times", nargs="*", type=int, default=[1, 10])
    data = datasets.load("sift")
    with tempfile.TemporaryDirectory() as root:
        empty = min(
            first_answer(Path(root, "0"), nearkin.Client.list_collections) for _ in range(3)
        )
        print(f"An empty server answers after {empty:.2f} s.")
        header = ["rows", "raw MB", "load, s", "µs a row", "memory, MB", "bytes a row"]
        rows = (measure(Path(root, str(n)), data, n) for n in parser.parse_args().times)
        print_table([*header, "restart, s", "recall after it"], rows)


if __name__ == "__main__":
    main()
