"""Single calls on wordnet: filters, recommendations, gRPC's share, and searching under writes."""

import asyncio
import multiprocessing
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import grpc
import numpy as np

import nearkin
from benchmarks import datasets
from benchmarks.common import (
    Truth,
    copy_of,
    free_port,
    in_turn,
    latencies,
    loaded,
    print_table,
)
from nearkin import col
from nearkin_server.cli.launch import ServerProcess

SHARES = (0.0001, 0.001, 0.01, 0.1, 0.5, 0.99)


def filters(shop, data, metadata):
    rows = []
    for share in SHARES:
        rows.append(row := [f"{share:.2%}"])
        for field in ("lot", "rank"):
            below = round(share * len(data.rows))
            where, truth = col(field) < below, Truth(data, metadata[field] < below, depth=10)
            batch = shop.search(data.queries, where=where).ids
            singles = []
            times = latencies(
                lambda q: singles.append(shop.search(q, where=where).ids[0]),  # noqa: B023
                data.queries[:600],
            )
            assert batch.shape[1] == np.shape(singles)[1] == min(10, below)
            recalls = [truth.recall(found, 10) for found in (batch, singles)]
            row += [f"{min(recalls):.3f}", f"{np.median(times):,.0f}"]
    print_table(["matches", "at random: recall", "p50 µs", "by label: recall", "p50 µs"], rows)


def recommendations(shop, data):
    rng, size = np.random.default_rng(0), len(data.rows)
    # Each user likes rows that are near one another, and has seen those and many others.
    liked = shop.search(data.queries[:300], 20).ids
    users = [(own, rng.choice(size, 1000, replace=False)) for own in liked]
    options = {"where": col("lot") < size // 2, "group_by": "brand", "per_group": 2}
    works = {
        "search": lambda: latencies(lambda q: shop.search(q).ids, data.queries[:300]),
        "recommend": lambda: latencies(
            lambda user: shop.recommend(user[0], exclude=user[1], **options).ids, users
        ),
    }
    search, recommend = (np.median(times) for times in in_turn(works, 5).values())
    print(f"\nrecommend takes {recommend:.0f} µs, {recommend / search:.2f} times a search.")


def echo(port, ready):
    import uvloop

    async def answer(_, context):
        while await context.read() is not grpc.aio.EOF:
            await context.write(bytes(300))

    async def serve():
        server, handlers = (
            grpc.aio.server(),
            {"Echo": grpc.stream_stream_rpc_method_handler(answer)},
        )
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("bare", handlers)])
        server.add_insecure_port(f"127.0.0.1:{port}")
        await server.start()
        ready.set()
        await server.wait_for_termination()

    uvloop.run(serve())


async def floor(address, queries):
    """A search beside a message of its size that a bare grpcio stream echoes."""
    context, port = multiprocessing.get_context("spawn"), free_port()
    bare = context.Process(target=echo, args=(port, ready := context.Event()), daemon=True)
    bare.start()
    ready.wait()
    async with (
        nearkin.AsyncClient(address) as db,
        grpc.aio.insecure_channel(f"127.0.0.1:{port}") as link,
    ):
        stream, shop, times = link.stream_stream("/bare/Echo")(), db.collection("wordnet"), [[], []]

        async def bounce(query):
            await stream.write(query.tobytes())
            await stream.read()

        for part in np.array_split(queries, 10):
            for own, call in zip(times, (bounce, shop.search), strict=True):
                for query in part:
                    start = time.perf_counter()
                    await call(query)
                    own.append((time.perf_counter() - start) * 1e6)
    bare.terminate()
    empty, search = np.median(times, axis=1)
    print(f"\nA search: {search:.0f} µs. An echo: {empty:.0f} µs. Ours: {1 - empty / search:.0%}.")


def rewrite(address, seconds):
    """Write stored rows again, 1,000 a second. The true neighbours stay the same."""
    data, rng = datasets.load("wordnet"), np.random.default_rng(1)
    with nearkin.Client(address) as db:
        start = time.monotonic()
        for tick in range(10 * seconds):
            time.sleep(max(start + tick / 10 - time.monotonic(), 0))
            ids = rng.integers(len(data.rows), size=100)
            db.collection("wordnet").upsert(ids, data.rows[ids])
        assert time.monotonic() - start < 1.05 * seconds


def churn(address, shop, data):
    truth, found = Truth(data, depth=10), []

    def one_round():
        found.append([])
        return latencies(lambda q: found[-1].append(shop.search(q).ids[0]), data.queries)

    idle = np.concatenate([one_round() for _ in range(8)])
    writer = multiprocessing.get_context("spawn").Process(target=rewrite, args=(address, 60))
    writer.start()
    time.sleep(2)
    found, busy = [], []
    while writer.is_alive():
        busy.append(one_round())
    assert writer.exitcode == 0
    recall = min(truth.recall(ids, 10) for ids in found)
    rows = [
        [name, *np.percentile(times, [50, 99]).round()]
        for name, times in (("idle", idle), ("1,000 rows/s", busy))
    ]
    print_table(["", "p50 µs", "p99 µs"], rows)
    print(f"The lowest recall of a round was {recall:.3f}.")


def main():
    data, rng = datasets.load("wordnet"), np.random.default_rng(0)
    size = len(data.rows)
    metadata = {
        "lot": rng.permutation(size),
        "rank": data.labels.argsort(kind="stable").argsort(),  # so a range is a run of classes
        "brand": np.char.add("brand ", rng.integers(200, size=size).astype(str)),
    }
    with ExitStack() as stack:
        # A directory that holds wordnet already spares the time of `optimize()`.
        given = copy_of(sys.argv[1]) if sys.argv[1:] else tempfile.TemporaryDirectory()
        server = stack.enter_context(ServerProcess(Path(stack.enter_context(given))))
        db = stack.enter_context(nearkin.Client(server.address))
        shop = db.collection(data.name) if sys.argv[1:] else loaded(db, data)
        shop.optimize()
        shop.update(range(size), metadata=metadata)
        recommendations(shop, data)
        asyncio.run(floor(server.address, data.queries))
        filters(shop, data, metadata)
        churn(server.address, shop, data)


if __name__ == "__main__":
    main()
