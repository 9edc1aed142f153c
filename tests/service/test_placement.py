"""Where reads run. The times are given to the code, and none is measured here."""

import asyncio
import math
import threading
from contextlib import closing

import numpy as np
import pytest

import nearkin
from nearkin.core import limits, wire
from nearkin.core.cursors import Page
from nearkin.core.wire.expressions import write_formula
from nearkin.v1.search_pb2 import SearchRequest, SearchResponse, SimilarResponse
from nearkin_server import workers
from nearkin_server.service import dispatch, placement
from nearkin_server.service.batching import Call
from nearkin_server.service.methods import METHODS
from nearkin_server.service.monitoring import Monitor
from nearkin_server.service.placement import QUICK_SECONDS, Timing, Unmeasured
from nearkin_server.transport.in_process import InProcess


def verdict(timing, layout="a", is_prepared=True, size=1):
    try:
        timing.admit(layout, is_prepared, size)
    except Unmeasured:
        return "probe"
    except workers.NotQuick:
        return "pool"
    return "loop"


def test_only_what_was_measured_to_be_quick_runs_on_the_loop():
    timing = Timing()
    assert verdict(timing) == "probe"
    timing.record("a", False, 1, 10 * QUICK_SECONDS)
    assert (verdict(timing, is_prepared=False), verdict(timing)) == ("pool", "probe")
    timing.record("a", True, 1, QUICK_SECONDS / 10)
    assert [verdict(timing, size=size) for size in (1, 9, 11)] == ["loop", "loop", "pool"]
    assert verdict(timing, layout="b") == "probe"
    timing.forget()
    assert verdict(timing) == "probe"
    timing.record("a", True, 1, 5 * QUICK_SECONDS)
    assert verdict(timing) == "pool"


def test_the_loop_is_left_before_long_work_and_between_chunks(monkeypatch):
    done, clock = [], [0]
    times = {"monotonic": lambda: 0, "thread_time": lambda: clock[0]}
    monkeypatch.setattr(workers, "time", type("Clock", (), times))

    def work(chunk):
        done.append(threading.current_thread())
        clock[0] += 0.6

    workers.leave_loop_at(1)
    try:
        with pytest.raises(workers.NotQuick):
            workers.in_chunks(work, 10, seconds=2, most=1)
        assert not done
        with pytest.raises(workers.NotQuick):
            workers.in_chunks(work, 10, seconds=0.1, most=1)
        assert done == [threading.current_thread()] * 2
    finally:
        workers.leave_loop_at(math.inf)


@pytest.fixture
def served(tmp_path, monkeypatch):
    """A collection, and a function that dispatches reads of it together. No time is too long."""
    monkeypatch.setattr(placement, "QUICK_SECONDS", 60)
    for name in ("LONGEST_SECONDS", "_TURN_SECONDS", "_BURST_SECONDS", "_PROBE_SECONDS"):
        monkeypatch.setattr(dispatch, name, 60)
    with (
        nearkin.open(tmp_path) as db,
        closing(InProcess(tmp_path)) as transport,
        closing(dispatch.Dispatcher(transport.engine, Monitor())) as dispatcher,
    ):

        async def ask(method, requests):
            method = METHODS[method]
            payloads = [method.request(collection="shop", **own) for own in requests]
            calls = [Call(method, payload.SerializeToString(), None) for payload in payloads]
            dispatcher.dispatch(calls)
            await asyncio.gather(*(call.later for call in calls if call.later))
            return calls

        shop = db.create_collection("shop", 1, index="flat")
        yield shop, lambda method, *requests: asyncio.run(ask(method, requests))


def query(value, **options):
    return {"queries": {"values": [value]}, "k": 1} | options


def test_a_shape_stays_on_the_loop_through_small_writes_but_not_large_ones(served):
    shop, ask = served
    positive = {"where": {"test": {"field": "id", "operator": "OPERATOR_GT"}}}
    positive["where"]["test"]["values"] = {"ints": [0]}

    def is_on_loop():
        [call] = ask("Search", query(0, **positive))
        assert isinstance(call.result, bytes)
        return not call.later

    shop.add(np.arange(5000)[:, None])
    shop.wait_until_indexed()
    assert [is_on_loop(), is_on_loop()] == [False, True]
    shop.add([[1]])
    shop.delete([7])
    assert is_on_loop()
    shop.add(np.arange(5000)[:, None])
    assert not is_on_loop()


def test_a_new_tenant_and_a_new_now_run_on_the_loop(served):
    shop, ask = served
    shop.add(np.arange(5000)[:, None], metadata={"tenant": np.arange(5000) % 100})
    shop.wait_until_indexed()

    def is_on_loop(number):
        request = SearchRequest()
        wire.write_filter(request.where, nearkin.col("tenant") == number)
        write_formula(request.boost, nearkin.col("id").decay(number, 1000))
        [call] = ask("Search", query(0, where=request.where, boost=request.boost))
        assert SearchResponse.FromString(call.result).neighbors.ids.ints == [number]
        return not call.later

    # The first few are timed, and make the field's index.
    assert not is_on_loop(0)
    assert list(map(is_on_loop, range(1, 20)))[5:] == [True] * 14
    shop.delete([4999])
    shop.add([[9000]], metadata={"tenant": [20]})
    assert is_on_loop(20)


def test_long_text_leaves_the_loop_though_its_shape_is_quick(served):
    shop, ask = served
    shop.add([[0], [1], [2], [90], [91], [92]], metadata={"text": ["a"] * 3 + ["a" * 60_000] * 3})
    calls = [ask("Search", query(value, k=3, fields=["text"]))[0] for value in (0, 0, 90)]
    assert [bool(call.later) for call in calls] == [True, False, True]
    assert len(calls[2].result) > 180_000


def test_a_burst_of_a_new_quick_shape_is_not_refused(served, monkeypatch):
    shop, ask = served
    monkeypatch.setattr(limits, "QUEUED_CALLS", 8)
    shop.add(np.arange(100)[:, None])
    calls = ask("Search", *map(query, range(100)))
    ids = [SearchResponse.FromString(call.result).neighbors.ids.ints[:] for call in calls]
    assert ids == [[number] for number in range(100)]


def test_similar_calls_share_a_search_and_keep_their_own_errors(served, monkeypatch):
    shop, ask = served
    shop.add([[0], [1], [10], [11]])
    options = {"k": 1, "missing": "MISSING_ERROR"}
    requests = [{"ids": {"ints": ids}} | options for ids in ([0], [2, 3], [1], [9])]
    ask("Similar", requests[0])
    sizes = []
    monkeypatch.setattr(Monitor, "batched", lambda _, calls: sizes.append(calls))
    together, [*beside_a_fault, fault] = ask("Similar", *requests[:3]), ask("Similar", *requests)
    assert sizes[0] == 3
    assert isinstance(fault.result, nearkin.NotFound)
    for calls in (together, beside_a_fault):
        ids = [SimilarResponse.FromString(call.result).neighbors.ids.ints[:] for call in calls]
        assert ids == [[1], [3, 2], [0]]


def test_a_page_whose_boost_tests_for_a_json_object_is_refused(served):
    shop, ask = served
    shop.add([[0]], metadata={"attrs": [{"size": 1}]})
    request = SearchRequest()
    test = request.boost.matches.test
    test.field, test.operator = "attrs", "OPERATOR_EQ"
    test.values.jsons.add().struct_value.update({"size": 1})
    [call] = ask("Search", query(0, boost=request.boost, after=""))
    assert isinstance(call.result, nearkin.InvalidArgument)


def test_a_fault_in_reading_one_call_spares_those_that_came_with_it(served, monkeypatch):
    shop, ask = served
    shop.add([[0]])
    monkeypatch.setattr(Page, "of", lambda request: 1 / 0)
    faulty, sound = ask("Search", query(0, after=""), query(0))
    assert "ZeroDivisionError" in str(faulty.result)
    assert SearchResponse.FromString(sound.result).neighbors.ids.ints == [0]
