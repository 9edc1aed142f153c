"""Callers that are slow, silent or too many, against a server whose limits are made small."""

import asyncio
import json
import random
import socket
import sys
import time
from contextlib import ExitStack, closing

import numpy as np
import pytest

import nearkin
from nearkin.core import http_messages
from nearkin.v1.search_pb2 import SearchRequest
from nearkin_server.cli.launch import ServerProcess
from tests import support
from tests.transport.wires import Caller, post, request

clients = pytest.mark.parametrize("connect", [nearkin.Client, support.Awaiting.connect])

IMPATIENT = """
import runpy
from nearkin.core import limits
from nearkin_server.transport import http_connection, http_server

limits.CONNECTIONS, limits.QUEUED_BYTES = 8, 40 << 20
http_connection.IDLE_SECONDS, http_connection.STALL_SECONDS = 2, 1.5
http_server._TICK_SECONDS = 0.05
runpy.run_module("nearkin_server.cli.main", run_name="__main__")
"""
# It is answered with 24 MB, which is more than the buffers of a connection hold.
LARGE_SEARCH = SearchRequest(
    collection="line", k=1000, queries={"packed": bytes(4 * 1500), "rows": 1500, "dim": 1}
).SerializeToString()


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    command = [sys.executable, "-c", IMPATIENT]
    directory = tmp_path_factory.mktemp("impatient")
    with ServerProcess(directory, "--http-port", "0", command=command) as server:
        with nearkin.Client(server.url) as db:
            db.create_collection("line", 1, index="flat").add(np.arange(1000)[:, None])
        yield server.url
    assert [line for line in server.lines[1:] if "slow call" not in line] == []


def begin_large_answer(caller):
    caller.send(request("Search", LARGE_SEARCH, content_type="application/proto"))
    assert caller.socket.recv(12) == b"HTTP/1.1 200"


def test_callers_that_keep_the_server_waiting_are_dropped(url):
    whole = request("ListCollections")
    with ExitStack() as stack:
        *silent, not_reading = (stack.enter_context(Caller(url)) for _ in range(4))
        for caller, sent in zip(silent, [b"", whole[:30], whole[:-1]], strict=True):
            caller.send(sent)
        begin_large_answer(not_reading)
        time.sleep(2.5)
        assert [caller.bytes_until_dropped() for caller in silent] == [0, 0, 0]
        assert not_reading.bytes_until_dropped() < 24e6


def test_a_trickle_does_not_keep_a_request_alive(url):
    with Caller(url) as caller, pytest.raises(ConnectionError):
        caller.send(request("ListCollections", b"", content_length=1000))
        for _ in range(300):
            caller.send(b" ")
            time.sleep(0.05)


def test_a_reader_that_does_not_read_gives_way_to_one_that_does(url):
    with Caller(url) as not_reading:
        begin_large_answer(not_reading)
        answer = post(url, "Search", body=LARGE_SEARCH, content_type="application/proto")
        assert len(answer.body) > 24e6 > not_reading.bytes_until_dropped()


def test_uploads_are_refused_once_they_fill_the_memory_for_them(url):
    half = request("Count", bytes(30 << 20), content_length=60 << 20)
    with Caller(url) as first, Caller(url) as second:
        first.send(half)
        second.send(half)
        assert "overloaded" in json.loads(second.answer().body)["message"]
        assert post(url, "ListCollections").status == 200


def test_idle_connections_give_way_to_a_new_caller(url):
    with ExitStack() as stack:
        callers = [stack.enter_context(Caller(url)) for _ in range(24)]
        time.sleep(0.3)
        assert post(url, "ListCollections").status == 200
        still_open = 0
        for caller in callers:
            caller.socket.setblocking(False)
            try:
                caller.bytes_until_dropped()
            except BlockingIOError:
                still_open += 1
        assert still_open < 8


@clients
def test_a_silent_address_times_out_or_is_given_up_for_the_next(url, connect, monkeypatch):
    monkeypatch.setattr(random, "randrange", lambda _: 0)
    monkeypatch.setattr(http_messages, "CONNECT_SECONDS", 0.5)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"http://127.0.0.1:{silent.getsockname()[1]}"
        with closing(connect(address)) as db, pytest.raises(nearkin.DeadlineExceeded):
            db.collection("line").count(timeout=0.2)
        with closing(connect([address, url], timeout=15)) as db:
            assert db.collection("line").count() == 1000


def test_a_cancelled_call_leaves_its_companions_alone(url):
    async def run():
        async with nearkin.AsyncClient(url) as db:
            calls = [db.collection("line").search([n], k=1) for n in range(10)]
            tasks = list(map(asyncio.create_task, calls))
            await asyncio.sleep(0)
            tasks[0].cancel(), tasks[5].cancel()
            return [(await task).ids.item() for task in tasks[1:5] + tasks[6:]]

    assert asyncio.run(run()) == [1, 2, 3, 4, 6, 7, 8, 9]


def test_a_stop_answers_what_has_begun_and_clients_carry_on_after_it(tmp_path):
    whole = request("CreateCollection", {"name": "shop", "settings": {"dim": 1}})
    with ServerProcess(tmp_path, "--http-port", "0") as server, ExitStack() as stack:
        connects = (nearkin.Client, support.Awaiting.connect)
        dbs = [stack.enter_context(closing(connect(server.url))) for connect in connects]
        slow = stack.enter_context(Caller(server.url))
        slow.send(whole[:-5])
        assert [db.list_collections() for db in dbs] == [[], []]
        server.process.terminate()
        time.sleep(1.2)
        slow.send(whole[-5:])
        answer = slow.answer()
        assert (answer.status, answer.headers["connection"]) == (200, "close")
        assert server.process.wait(15) == 0
        with ServerProcess(tmp_path, "--http-port", server.url.rpartition(":")[2]):
            assert [db.list_collections() for db in dbs] == [["shop"], ["shop"]]
