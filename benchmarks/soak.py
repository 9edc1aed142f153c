"""Mixed load from 64 clients whose answers are all checked, and then ten times too much load."""

import argparse
import asyncio
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np
import psutil

import nearkin
from benchmarks.common import print_table, served
from nearkin.core.rpc import path
from nearkin.v1.rows_pb2 import CountRequest
from nearkin.v1.search_pb2 import SearchRequest
from tests.ledger import DIM, Ledger, vectors_of
from tests.support import stored_bytes

CLIENTS, ROWS_EACH = 64, 1500


def client(address, number, until):
    """Only this client writes its ids, so it knows what each read of them must return."""
    ledger, rng, calls = Ledger(number, ROWS_EACH), np.random.default_rng(number), 0
    own = (nearkin.col("id") >= ledger.ids[0]) & (nearkin.col("id") <= ledger.ids[-1])
    with nearkin.Client(address) as db:
        shop = db.collection("shop")
        ledger.write(shop, "upsert", ROWS_EACH)
        while time.monotonic() < until:
            ledger.write(shop, size=rng.choice([1, 30, 200]))
            ledger.check(shop)
            rows = shop.get(rng.choice(ledger.ids, 20), missing="skip")
            assert shop.count(own) == ledger.rows
            assert (shop.search(rows.vectors, 1, exact=True).distances == 0).all()
            assert (
                shop.classify(rows.vectors, 1, where=own, exact=True).labels == rows.labels
            ).all()
            for query in vectors_of(rng.random(10), 1):
                distances = shop.search(query).distances
                assert distances.shape == (1, 10) and (np.diff(distances) >= 0).all()
            calls += 16
    return calls


def soak(server, db, duration):
    db.create_collection("shop", DIM, index="ivf")
    process, until = psutil.Process(server.process.pid), time.monotonic() + duration
    data = Path(process.cmdline()[process.cmdline().index("--data") + 1])

    def peaks():
        samples = []
        for _ in range(duration // 5):
            time.sleep(1)
            memory = process.memory_info()
            sizes = [(memory.rss - memory.shared) >> 20, stored_bytes(data) >> 20]
            samples.append([*sizes, process.num_threads(), process.num_fds()])
        return np.max(samples, axis=0)

    with ThreadPoolExecutor(CLIENTS) as pool:
        clients = [pool.submit(client, server.address, n, until) for n in range(CLIENTS)]
        header = ["fifth of the run", "peak MiB of memory", "MiB of disk", "threads", "descriptors"]
        print_table(header, ([fifth, *peaks()] for fifth in range(1, 6)))
    print(f"{sum(future.result() for future in clients):,} calls, with no error or wrong answer.")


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
    duration = parser.parse_args().seconds
    with served() as (server, db):
        if duration:
            soak(server, db, duration)
        flat = db.create_collection("flat", 128, index="flat")
        flat.add(np.random.default_rng(1).random((50_000, 128), np.float32))
        asyncio.run(overload(server.address, flat))


if __name__ == "__main__":
    main()
