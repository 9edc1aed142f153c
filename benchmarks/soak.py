"""Mixed load whose answers are all checked, and then ten times too much load."""

import argparse
import asyncio
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import grpc
import numpy as np
import psutil

import nearkin
from benchmarks.common import print_table, served
from benchmarks.mixed import Operator, Tenant, create_shop
from nearkin.core.rpc import path
from nearkin.v1.rows_pb2 import CountRequest
from nearkin.v1.search_pb2 import SearchRequest

TENANTS, ROWS_EACH = 32, 3000
#: The operator's rounds are this far apart, or nearer if a fifth of the run is shorter.
OPERATOR_SECONDS = 60
COLUMNS = [
    *["fifth", "calls/s", "memory, MiB: median (peak)", "segments, MiB", "logs, MiB"],
    *["threads", "descriptors", "read, ms: p50 (p99)", "write, ms: p50 (p99)"],
    *["server's CPU, µs a call", "clients' CPU, µs a call"],
]


class Gauges:
    """Measures a server with its workers and its other child processes."""

    def __init__(self, server):
        self._writer = psutil.Process(server.process.pid)
        arguments = self._writer.cmdline()
        self._data = Path(arguments[arguments.index("--data") + 1])

    def sample(self):
        """MiB of memory, of segments and of logs; threads; and descriptors."""

        def use(process):
            memory = process.memory_info()
            return (memory.rss - memory.shared) / 2**20, process.num_threads(), process.num_fds()

        memory, threads, descriptors = self._total(use)
        files = []
        with suppress(FileNotFoundError):  # A collection is dropped while it is listed.
            files += self._data.rglob("*")
        sizes = Counter()
        for file in files:
            with suppress(FileNotFoundError):
                sizes[file.parent.name == "segments"] += file.stat().st_size / 2**20
        return memory, sizes[True], sizes[False], threads, descriptors

    def cpu_seconds(self):
        """The server's, with its children that have ended, and this process's."""
        return np.array([self._total(lambda own: sum(own.cpu_times()[:4])), time.process_time()])

    def _total(self, measure):
        values = [measure(self._writer)]
        for child in self._writer.children(recursive=True):
            with suppress(psutil.Error):  # It has just ended.
                values.append(measure(child))
        return np.sum(values, axis=0)


def watch(gauges, tenants, seconds, stop):
    """The columns for the next part of the run. Sizes and counts are medians of its samples."""
    samples, cpu, start = [], gauges.cpu_seconds(), time.monotonic()
    while time.monotonic() < start + seconds and not stop.wait(min(1, seconds / 10)):
        samples.append(gauges.sample())
    cpu, elapsed = gauges.cpu_seconds() - cpu, time.monotonic() - start
    times = {"read": [], "write": []}
    for tenant in tenants:
        for kind, all_times in times.items():
            own, tenant.seconds[kind] = tenant.seconds[kind], []
            all_times += own
    calls, (memory, *others) = sum(map(len, times.values())), np.median(samples, axis=0)
    return calls, [
        f"{calls / elapsed:,.0f}",
        f"{memory:,.0f} ({max(samples)[0]:,.0f})",
        *(f"{value:,.0f}" for value in others),
        *("{:.1f} ({:.0f})".format(*np.percentile(own, [50, 99]) * 1e3) for own in times.values()),
        *(f"{value:,.0f}" for value in cpu / calls * 1e6),
    ]


def soak(server, db, duration):
    create_shop(db)
    stop, gauges, counts = threading.Event(), Gauges(server), []

    def repeat(step, seconds=0):
        try:
            while not stop.is_set():
                due = time.monotonic() + seconds
                step()
                stop.wait(due - time.monotonic())
        finally:
            stop.set()

    def fifths():
        for fifth in range(1, 6):
            calls, columns = watch(gauges, tenants, duration / 5, stop)
            if stop.is_set():
                return
            counts.append(calls)
            yield fifth, *columns

    with ExitStack() as stack:
        tenants, operator = [], Operator(db)
        for number in range(TENANTS):
            client = stack.enter_context(nearkin.Client([server.address, server.url][number % 2]))
            tenants.append(Tenant(client, number, ROWS_EACH))
        db.collection("shop").wait_until_indexed()
        pool = stack.enter_context(ThreadPoolExecutor(TENANTS + 1))
        work = [pool.submit(repeat, tenant.step) for tenant in tenants]
        work.append(pool.submit(repeat, operator.step, min(OPERATOR_SECONDS, duration / 5)))
        try:
            print_table(COLUMNS, fifths())
        finally:
            stop.set()
            for future in work:
                future.result()
        for tenant in tenants:
            tenant.check_all()
    assert [line for line in server.lines if "ERROR" in line] == []
    print(
        f"\n{sum(counts):,} calls over gRPC and HTTP, and {operator.rounds} rounds of alter, "
        "learn, backup and restore, with no error or wrong answer."
    )


async def overload(address, shop):
    queries = np.random.default_rng(0).random((64, 128), np.float32)
    request = SearchRequest(collection=shop.name, exclude={"counts": [0] * 64})  # never merged
    request.queries.packed, request.queries.rows, request.queries.dim = queries.tobytes(), 64, 128
    payload, outcomes = request.SerializeToString(), Counter()
    async with grpc.aio.insecure_channel(address) as channel:
        search = channel.unary_unary(path("Search"))

        async def call():
            try:
                await search(payload, timeout=60)
                outcomes["OK"] += 1
            except grpc.RpcError as error:
                outcomes[error.code().name] += 1

        start = time.monotonic()
        await asyncio.gather(*(call() for _ in range(200)))
        rate, calls, start = 200 / (time.monotonic() - start), [], time.monotonic()
        outcomes.clear()
        while (elapsed := time.monotonic() - start) < 10:
            calls += [
                asyncio.create_task(call()) for _ in range(int(10 * rate * elapsed) - len(calls))
            ]
            await asyncio.sleep(0.005)
        ended = time.monotonic()

        async def answered_after(quick_call):
            await quick_call
            return (time.monotonic() - ended) * 1e3

        count = CountRequest(collection=shop.name).SerializeToString()
        beside, behind = await asyncio.gather(
            answered_after(asyncio.to_thread(shop.count)),
            answered_after(channel.unary_unary(path("Count"))(count)),
        )
        await asyncio.gather(*calls)
    drained = time.monotonic() - ended
    print(f"\nIt serves {rate:.0f} calls/s. Offered ten times that for 10 s: {dict(outcomes)}.")
    print(
        f"Then a quick call took {beside:.0f} ms from another client, and {behind:.0f} ms on the "
        f"flooded connection. The queue emptied in {drained:.1f} s."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=300, help="0 runs only the overload.")
    parser.add_argument("--workers", default="2", help="For the mixed load.")
    options = parser.parse_args()
    if options.seconds:
        with served("--http-port", "0", "--workers", options.workers) as (server, db):
            soak(server, db, options.seconds)
    with served() as (server, db):
        flat = db.create_collection("flat", 128, index="flat")
        flat.add(np.random.default_rng(1).random((50_000, 128), np.float32))
        asyncio.run(overload(server.address, flat))


if __name__ == "__main__":
    main()
