"""Time and memory at a usual size and at ten times that, along six axes.

The rows are those of sift with index="ivf", and ten noisy copies of them. `benchmarks.axes` has
the other five. Memory is what the server holds apart from mapped files. Neither that nor its CPU
time includes the processes that build large indexes.
"""

import argparse
import ctypes
import tempfile
import threading
import time
import urllib.request
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import psutil

import nearkin
from benchmarks import datasets
from benchmarks.axes import AXES, DIM, QUERIES, once
from benchmarks.common import Truth, free_port, print_table
from nearkin_server.cli.launch import ServerProcess
from nearkin_server.service import archive

WARM_UP_CALLS = 3


def private_bytes(server):
    memory = psutil.Process(server.process.pid).memory_info()
    return memory.rss - memory.shared


def first_answer(folder, ask):
    start = time.perf_counter()
    with ServerProcess(folder) as server, nearkin.Client(server.address) as db:
        ask(db)
        return time.perf_counter() - start


def measure_rows(folder, data, times):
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


def print_rows(sizes):
    data = datasets.load("sift")
    with tempfile.TemporaryDirectory() as root:
        empty = min(
            first_answer(Path(root, "0"), nearkin.Client.list_collections) for _ in range(3)
        )
        print(f"An empty server answers after {empty:.2f} s.")
        header = ["rows", "raw MB", "load, s", "µs a row", "memory, MB", "bytes a row"]
        rows = (measure_rows(Path(root, str(n)), data, n) for n in sizes)
        print_table([*header, "restart, s", "recall after it"], rows)


def cpu_seconds(server):
    """psutil counts in ticks of 10 ms, which is longer than many calls take."""
    clock = ctypes.c_int()
    if ctypes.CDLL(None).clock_getcpuclockid(server.process.pid, ctypes.byref(clock)):
        raise OSError("the server's CPU time cannot be read")
    return time.clock_gettime(clock.value)


class Run:
    """One axis at one size: its rows, the server that has them now, and the figures so far."""

    def __init__(self, axis, size, counts_cpu):
        self.rows, self._counts_cpu = axis.rows(size), counts_cpu
        #: By name and unit: the figure, the ratio that is needed, and the MB that a job took.
        self.figures = {}
        self.peak = 0

    @contextmanager
    def serving(self, folder):
        self._port = free_port()
        with ExitStack() as stack:
            flags = "--metrics-port", str(self._port)
            self.server = stack.enter_context(ServerProcess(folder, *flags))
            self.db = stack.enter_context(nearkin.Client(self.server.address))
            self.shop = self.db.collection("shop")
            yield

    def clock(self):
        return cpu_seconds(self.server) if self._counts_cpu else time.perf_counter()

    def metrics(self):
        with urllib.request.urlopen(f"http://127.0.0.1:{self._port}/metrics") as response:
            return response.read()

    def load(self):
        for name, rows in self.rows.items():
            self.db.create_collection(name, DIM, index="ivf").upsert(**rows)
        self.shop.wait_until_indexed()

    def restore(self, file):
        archive.load(self.db, archive.read(file), {name: name for name in self.rows}, {})
        self.shop.wait_until_indexed()

    def time(self, job):
        first = WARM_UP_CALLS if job.calls > 1 else 0
        for number in range(first):
            job.call(self, number)
        with self._memory_readings() as readings:
            start = self.clock()
            for number in range(first, first + job.calls):
                job.call(self, number)
            seconds = (self.clock() - start) / job.calls
        self.peak = max(self.peak, *readings)
        taken = (max(readings) - readings[0]) / 1e6
        self.figures[f"{job.name}, ms"] = seconds * 1e3, job.needs, taken

    def note(self, name, needs, figure):
        self.figures[name] = figure, needs, None

    @contextmanager
    def _memory_readings(self):
        readings, done = [private_bytes(self.server)], threading.Event()

        def read():
            while not done.wait(0.02):
                readings.append(private_bytes(self.server))

        thread = threading.Thread(target=read)
        thread.start()
        try:
            yield readings
        finally:
            done.set()
            thread.join()


def measure_axis(axis, size, counts_cpu):
    run = Run(axis, size, counts_cpu)
    with tempfile.TemporaryDirectory() as root:
        data, copy, file = (Path(root, name) for name in ("data", "copy", "backup"))
        with run.serving(data):
            run.time(once("load", axis.needs, Run.load))
            wait_for_rest(data)
            start = cpu_seconds(run.server)
            time.sleep(1)
            run.note("idle, ms of CPU a second", 1, (cpu_seconds(run.server) - start) * 1e3)
            run.note("memory at rest, MB", axis.needs, private_bytes(run.server) / 1e6)
            disk = sum(path.stat().st_size for path in data.rglob("*"))
            run.note("disk, MB", axis.needs, disk / 1e6)
            for job in axis.jobs:
                run.time(job)
            backup = once("backup", axis.needs, lambda run: save(run.db, file, list(run.rows)))
            run.time(backup)
        start = 0 if counts_cpu else time.perf_counter()
        with run.serving(data):
            run.shop.search(QUERIES[0])
            # A server verifies the checksums of its files before it answers.
            run.note("restart, ms", axis.needs, (run.clock() - start) * 1e3)
        with run.serving(copy):
            run.time(once("restore", axis.needs, lambda run: run.restore(file)))
    run.note("peak memory, MB", axis.needs, run.peak / 1e6)
    return run.figures


def wait_for_rest(folder):
    """The last of the background work empties each write-ahead log, and then gives memory back."""
    while any(wal.stat().st_size for wal in folder.glob("collections/*/*-wal")):
        time.sleep(0.2)
    time.sleep(0.5)


def save(db, file, names):
    archive.write(file, archive.fetch(db, names))


def compared(name, counts_cpu):
    axis = AXES[name]
    usual, large = (measure_axis(axis, n * axis.usual, counts_cpu) for n in (1, 10))
    yield [f"**{name}**", f"{axis.usual:,}", f"{10 * axis.usual:,}", "", "", ""]
    for what, (before, needs, taken) in usual.items():
        after, _, taken_after = large[what]
        figures = [f"{own:,.0f}" if own >= 100 else f"{own:.3g}" for own in (before, after)]
        memory = "" if taken is None else f"{taken:.0f}, {taken_after:.0f}"
        yield [what, *figures, f"{after / before:.1f}", needs, memory]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    names = ["rows", *AXES]
    parser.add_argument("axes", nargs="*", help=f"some of {', '.join(names)}; all by default")
    parser.add_argument("--times", nargs="+", type=int, default=[1, 10], help="the copies of sift")
    parser.add_argument("--cpu", action="store_true", help="time the server's CPU, but for rows")
    options = parser.parse_args()
    chosen = options.axes or names
    if unknown := set(chosen) - set(names):
        parser.error(f"there is no axis {unknown.pop()!r}")
    if "rows" in chosen:
        print_rows(options.times)
    if others := [name for name in chosen if name != "rows"]:
        header = ["", "usual", "ten times", "ratio", "the job needs", "MB that it takes at each"]
        print_table(header, (row for name in others for row in compared(name, options.cpu)))


if __name__ == "__main__":
    main()
