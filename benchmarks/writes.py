"""One-row writes beside a durable SQLite insert, from one writer and from 32 at once."""

import asyncio
import itertools
import sqlite3
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np
import uvloop

import nearkin
from benchmarks.common import in_turn, latencies, print_table, served

DIM = 256
STORED_ROWS = 20_000
WRITERS = 32
ROUNDS = 5
SECONDS = 0.3

VECTORS = np.random.default_rng(0).random((STORED_ROWS, DIM), np.float32)
NEW_IDS = itertools.count(STORED_ROWS)


def write(shop):
    """One new row with a label. With an asyncio client, this returns an awaitable."""
    id = next(NEW_IDS)
    return shop.upsert([id], VECTORS[id % STORED_ROWS], labels=[id % 10])


def stocked(db):
    """It has no index, whose builds would take the cores from whatever is measured next."""
    shop = db.create_collection("shop", DIM, index="flat")
    shop.upsert(np.arange(STORED_ROWS), VECTORS, labels=np.arange(STORED_ROWS) % 10)
    return shop


def open_sqlite(directory):
    """A database that is as durable as nearkin's log, on the same disk."""
    connection = sqlite3.connect(Path(directory) / "plain.sqlite", isolation_level=None)
    connection.executescript(
        """PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA fullfsync = ON;
        CREATE TABLE rows (id INTEGER PRIMARY KEY, label INTEGER, vector BLOB)"""
    )
    return connection


def insert(connection):
    id = next(NEW_IDS)
    row = (id, id % 10, VECTORS[id % STORED_ROWS].tobytes())
    connection.execute("INSERT INTO rows VALUES (?, ?, ?)", row)


def median_time(call, target):
    """In microseconds. It stops by the clock, since a sync takes far longer on some disks."""
    end, times = time.perf_counter() + SECONDS, []
    while time.perf_counter() < end:
        times.extend(latencies(call, [target] * 10))
    return np.median(times)


def rate_of_threads(shop, writers):
    def keep_writing(_):
        count = 0
        while time.perf_counter() < start + SECONDS:
            write(shop)
            count += 1
        return count

    with ThreadPoolExecutor(writers) as pool:
        start = time.perf_counter()
        return sum(pool.map(keep_writing, range(writers))) / (time.perf_counter() - start)


async def rate_of_tasks(address, writers):
    async def keep_writing():
        count = 0
        while time.perf_counter() < start + SECONDS:
            await write(shop)
            count += 1
        return count

    async with nearkin.AsyncClient(address) as db:
        shop = db.collection("shop")
        await asyncio.gather(*(write(shop) for _ in range(writers)))  # This makes the connections.
        start = time.perf_counter()
        counts = await asyncio.gather(*(keep_writing() for _ in range(writers)))
        return sum(counts) / (time.perf_counter() - start)


def main():
    with (
        tempfile.TemporaryDirectory() as directory,
        closing(open_sqlite(directory)) as plain,
        nearkin.open() as local,
        served("--http-port", "0") as (server, remote),
        nearkin.Client(server.url) as web,
        ThreadPoolExecutor(1) as thread,
    ):
        here, there = stocked(local), stocked(remote)
        times = {
            "SQLite": lambda: median_time(insert, plain),
            "in-process": lambda: median_time(write, here),
            "in-process, off the main thread": lambda: thread.submit(
                median_time, write, here
            ).result(),
            "HTTP": lambda: median_time(write, web.collection("shop")),
            "gRPC": lambda: median_time(write, there),
        }
        medians = {name: np.median(own) for name, own in in_turn(times, ROUNDS).items()}
        rows = [
            [name, f"{us:,.0f}", f"{us / medians['SQLite']:.1f}"] for name, us in medians.items()
        ]
        print_table(["one writer", "p50 µs", "times SQLite"], rows)

        rates = {
            "in-process, threads": lambda writers: rate_of_threads(here, writers),
            "HTTP, asyncio": lambda writers: uvloop.run(rate_of_tasks(server.url, writers)),
            "gRPC, asyncio": lambda writers: uvloop.run(rate_of_tasks(server.address, writers)),
        }
        rows = []
        for name, rate in rates.items():
            works = {writers: partial(rate, writers) for writers in (1, WRITERS)}
            one, many = (np.median(own) for own in in_turn(works, ROUNDS).values())
            rows.append([name, f"{one:,.0f}", f"{many:,.0f}", f"{many / one:.1f}"])
        print_table(["writes a second", "1 writer", f"{WRITERS} writers", "gain"], rows)


if __name__ == "__main__":
    main()
