"""Calls that share a stream or an index call keep their own answers, errors and deadlines."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager

import numpy as np
import pytest

import nearkin
from nearkin._transport import blocking, common
from nearkin_server import workers
from nearkin_server.engine import lookups
from nearkin_server.engine.engine import LocalEngine
from nearkin_server.rpc.server import Listener, serving


def ask(shop, number):
    """One of several kinds of call, whose answer must be `number`."""
    query = [np.nan] if number % 10 == 9 else [[number]] * (1 + number % 3)
    kind = ("search", "classify", "regress")[number % 4 % 3]
    return getattr(shop, kind)(query, k=1, **({} if kind == "search" else {"explain": True}))


def check(number, result):
    if number % 10 == 9:
        assert "row 0, column 0 is nan" in str(result)
        return
    answers = result.values if isinstance(result, nearkin.Regression) else result.labels
    assert answers.ravel().tolist() == [number] * (1 + number % 3)
    assert getattr(result, "neighbors", result).ids.ravel().tolist() == answers.ravel().tolist()


def test_threads_and_tasks_each_get_their_own_answer(any_server, remote, monkeypatch):
    monkeypatch.setattr(common, "STREAM_SECONDS", 0.01)  # and streams are renewed meanwhile
    shop = remote(1)
    shop.add(np.arange(600)[:, None], labels=np.arange(600))
    with ThreadPoolExecutor(32) as pool:
        futures = [pool.submit(ask, shop, number) for number in range(600)]
    for number, future in enumerate(futures):
        check(number, future.exception() or future.result())

    db = nearkin.AsyncClient(any_server.address)

    async def together():
        calls = [ask(db.collection(shop.name), number) for number in range(600)]
        return await asyncio.gather(*calls, return_exceptions=True)

    for _ in range(2):  # a client may outlive its event loop
        for number, result in enumerate(asyncio.run(together())):
            check(number, result)


@asynccontextmanager
async def watched(tmp_path, monkeypatch):
    """A server on this loop. It counts index calls, and holds those with k=2 at a gate."""
    gate, batches, real = threading.Event(), [], lookups.search

    def search(source, matrix, options):
        if options.k == 2:
            workers.expect(1)
            gate.wait(60)
        batches.append(len(matrix.values))
        return real(source, matrix, options)

    monkeypatch.setattr(lookups, "search", search)
    engine = LocalEngine(tmp_path)
    async with serving(engine, Listener(port=0)) as address, nearkin.AsyncClient(address) as db:
        shop = await db.create_collection("shop", 1)
        await shop.add([[0], [1], [2]])
        try:
            yield shop, gate, batches, address
        finally:
            gate.set()
    engine.close()


@pytest.mark.parametrize("streamed_bytes", [common.STREAMED_BYTES, 0], ids=["stream", "unary"])
def test_waiting_calls_share_an_index_call(tmp_path, monkeypatch, streamed_bytes):
    monkeypatch.setattr(common, "STREAMED_BYTES", streamed_bytes)

    async def run():
        async with watched(tmp_path, monkeypatch) as (shop, _, batches, _):
            await asyncio.gather(*(shop.search([0], k=1) for _ in range(64)))
            assert sum(batches) == 64 > len(batches)

    asyncio.run(run())


def test_slow_calls_hold_up_no_others_and_keep_their_own_deadlines(tmp_path, monkeypatch):
    async def run():
        async with watched(tmp_path, monkeypatch) as (shop, gate, _, address):
            slow = [asyncio.create_task(shop.search([0], k=2)) for _ in range(40)]
            with pytest.raises(nearkin.DeadlineExceeded):
                await shop.search([0], k=2, timeout=0.05)
            slow.pop().cancel()
            assert (await shop.search([2], k=1)).ids.tolist() == [[2]]
            with nearkin.Client(address) as db:
                search = db.collection("shop").search
                with pytest.raises(nearkin.DeadlineExceeded):
                    await asyncio.to_thread(search, [0], k=2, timeout=0.05)
                assert (await asyncio.to_thread(search, [1], k=1)).ids.tolist() == [[1]]
            assert not any(task.done() for task in slow)
            gate.set()
            assert {hits.ids.tobytes() for hits in await asyncio.gather(*slow)} == {
                np.arange(2).tobytes()
            }

    asyncio.run(run())


def test_a_write_whose_reply_is_lost_is_applied_once(remote, monkeypatch):
    shop, real, losses = remote(1), blocking._Link.call, [1, 2]

    def lossy(*arguments):
        response = real(*arguments)
        if losses and losses.pop():
            raise nearkin.Unavailable("the reply was lost")
        return response

    monkeypatch.setattr(blocking._Link, "call", lossy)
    assert (shop.add([1]).tolist(), shop.count()) == ([0], 1)


def test_a_model_swap_never_mixes_users_and_items(any_server):
    with nearkin.Client(any_server.address) as db, ThreadPoolExecutor(4) as pool:
        done = threading.Event()

        def publish(model):
            # Only a user and an item of one model are at distance 0.
            for kind in ("users", "items"):
                db.create_collection(f"{kind}-{model}", 1).upsert([1], [model], labels=[model])
            db.set_aliases({"users": f"users-{model}", "items": f"items-{model}"})

        def query():
            seen = set()
            while not done.is_set():
                for call in (db.collection("items").similar, db.collection("items").recommend):
                    [[hit]] = call([1], source="users")
                    assert hit.distance == 0
                    seen.add(hit.label)
            return seen

        publish(0)
        queries = [pool.submit(query) for _ in range(4)]
        try:
            for model in range(1, 101):
                publish(model)
                db.drop_collection(f"users-{model - 1}")
                db.drop_collection(f"items-{model - 1}")
        finally:
            done.set()
        assert len(set().union(*(future.result() for future in queries))) > 50
