"""Calls that share a stream or an index call keep their own answers, errors and deadlines."""

import asyncio
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress

import grpc
import numpy as np
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest
from grpc_health.v1.health_pb2_grpc import HealthStub

import nearkin
from nearkin._transport import common, grpc_blocking
from nearkin.core import limits
from nearkin.core.rpc import path
from nearkin.v1.search_pb2 import SearchRequest
from nearkin_server import workers
from nearkin_server.collection.local import LocalEngine
from nearkin_server.query import search as searching
from nearkin_server.service.access import Listener
from nearkin_server.service.batching import Batcher
from nearkin_server.service.monitoring import Monitor
from nearkin_server.transport.server import serving
from tests import support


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
    gate, batches, real = threading.Event(), [], searching.search

    def search(pipeline, reader, matrix, exclusion):
        if pipeline.options.k == 2:
            workers.leave_event_loop()
            gate.wait(60)
        found = real(pipeline, reader, matrix, exclusion)
        # A call that leaves the event loop starts again, so only those that end are counted.
        batches.append(len(matrix.values))
        return found

    monkeypatch.setattr(searching, "search", search)
    engine = LocalEngine(tmp_path)
    async with (
        serving(engine, Listener(port=0), Monitor()) as addresses,
        nearkin.AsyncClient(addresses.grpc) as db,
    ):
        shop = await db.create_collection("shop", 1)
        await shop.add([[0], [1], [2]])
        try:
            yield shop, gate, batches, addresses.grpc
        finally:
            asyncio.get_running_loop().call_later(0.2, gate.set)
    gate.set()
    engine.close()


def test_waiting_calls_share_an_index_call(tmp_path, monkeypatch):
    async def run():
        async with watched(tmp_path, monkeypatch) as (shop, _, batches, _):
            await asyncio.gather(*(shop.search([0], k=1) for _ in range(64)))
            assert sum(batches) == 64 > len(batches)

    asyncio.run(run())


def search_request(k):
    queries = {"packed": bytes(4), "rows": 1, "dim": 1}
    return SearchRequest(collection="shop", queries=queries, k=k).SerializeToString()


def test_unary_calls_share_an_index_call(tmp_path, monkeypatch):
    async def run():
        async with watched(tmp_path, monkeypatch) as (_, _, batches, address):
            with grpc.insecure_channel(address) as channel:
                search = channel.unary_unary(path("Search"))
                for rounds in range(1, 50):
                    calls = [search.future(search_request(1)) for _ in range(200)]  # the loop waits
                    await asyncio.to_thread(list, (call.result() for call in calls))
                    assert sum(batches) == 200 * rounds
                    if max(batches) > 1:
                        break
            assert max(batches) > 1

    asyncio.run(run())


def test_past_the_queue_limit_calls_are_refused_and_late_ones_dropped(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "QUEUED_CALLS", 100)

    async def run():
        async with watched(tmp_path, monkeypatch) as (shop, gate, batches, _):
            searches = (shop.search([0], k=2, timeout=1) for _ in range(150))
            errors = await asyncio.gather(*searches, return_exceptions=True)
            assert Counter(map(type, errors)) == {
                nearkin.ResourceExhausted: 50,
                nearkin.DeadlineExceeded: 100,
            }
            await asyncio.sleep(0.2)  # the server's deadlines start a little later
            gate.set()
            while True:
                with suppress(nearkin.ResourceExhausted):
                    await shop.search([0], k=2)
                    break
            assert sum(batches) < 100

    asyncio.run(run())


def test_a_flood_is_refused_only_as_resource_exhausted(tmp_path, monkeypatch):
    flood, queued = 4000, 16  # grpcio's own queue holds 3,000 at most, unless it is told otherwise.

    async def run():
        async with watched(tmp_path, monkeypatch) as (shop, gate, _, address):
            monkeypatch.setattr(limits, "QUEUED_CALLS", queued)
            options = [("grpc.use_local_subchannel_pool", 1)]
            channels = [grpc.insecure_channel(address, options) for _ in range(8)]
            searches = [channel.unary_unary(path("Search")) for channel in channels]
            # The server's loop is this one, so it takes no call until all have been sent.
            calls = [searches[n % 8].future(search_request(2)) for n in range(flood)]
            await asyncio.to_thread(
                support.eventually, lambda: sum(call.done() for call in calls) >= flood - queued
            )
            assert (await shop.count(), (await shop.info()).rows) == (3, 3)
            gate.set()
            codes = await asyncio.to_thread(Counter, (call.code().name for call in calls))
            assert codes == {"OK": queued, "RESOURCE_EXHAUSTED": flood - queued}
            for channel in channels:
                channel.close()

    asyncio.run(run())


@pytest.mark.parametrize("fault", [RuntimeError, SystemExit, None])
def test_a_call_whose_work_breaks_down_is_never_a_success(tmp_path, monkeypatch, fault):
    def break_down(*_):
        if fault:
            raise fault

    async def run():
        async with watched(tmp_path, monkeypatch) as (shop, _, _, _):
            with monkeypatch.context() as patch:
                patch.setattr(Batcher, "run", break_down)
                cause = fault.__name__ if fault else "before it had an answer"
                with pytest.raises(nearkin.NearkinError, match=cause):
                    await shop.upsert([7], [7])
            assert await shop.count() == 3

    asyncio.run(run())


def test_a_stop_lets_a_slow_call_on_a_stream_end(tmp_path, monkeypatch):
    monkeypatch.setattr(common, "RETRY_PAUSES", ())

    async def run():
        async with watched(tmp_path, monkeypatch) as (_, _, _, address):
            db = nearkin.AsyncClient(address)
            slow = asyncio.create_task(db.collection("shop").search([0], k=2))
            await asyncio.sleep(0)
            await db.collection("shop").count()  # It follows the search on the stream.
        assert (await slow).ids.tolist() == [[0, 1]]
        await db.close()

    asyncio.run(run())


def test_a_stop_turns_health_off_and_lets_running_calls_end(tmp_path, monkeypatch):
    async def run():
        async with watched(tmp_path, monkeypatch) as (_, _, _, address):
            channel = grpc.aio.insecure_channel(address)
            slow = channel.unary_unary(path("Search"))(search_request(2))
            health = HealthStub(channel).Watch(HealthCheckRequest())
            assert (await health.read()).status == 1
            await asyncio.sleep(0.2)
        assert (await health.read()).status == 2
        assert await slow
        await channel.close()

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
    shop, real, losses = remote(1), grpc_blocking.GrpcLink.call, [1, 2]

    def lossy(*arguments):
        response = real(*arguments)
        if losses and losses.pop():
            raise nearkin.Unavailable("the reply was lost")
        return response

    monkeypatch.setattr(grpc_blocking.GrpcLink, "call", lossy)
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
        db.set_aliases({"users": None, "items": None})
