"""The life of a client: closing, forking, pickling and failing to connect."""

import pickle
import socket
import subprocess
import sys

import pytest

import nearkin
from nearkin import FailedPrecondition, InvalidArgument, Unavailable

FORKING = """
import asyncio, os, sys, threading, nearkin

def in_child(work):
    if (pid := os.fork()) == 0:
        try:
            print(work(), flush=True)
        except nearkin.NearkinError as error:
            print(error, flush=True)
        os._exit(0)
    assert os.waitpid(pid, 0)[1] == 0

address, name = sys.argv[1:]
"""


def run(script, *arguments):
    command = [sys.executable, "-c", FORKING + script, *arguments]
    return subprocess.check_output(command, text=True, timeout=120).splitlines()


@pytest.mark.parametrize("busy", [False, True])
def test_a_client_that_was_used_works_after_a_fork(any_server, remote, busy):
    shop = remote(1)
    shop.add([[0], [1]])
    script = f"""
shop, done = nearkin.Client(address).collection(name), threading.Event()

def work():
    return shop.search([1], k=1).ids.item() + shop.info().rows

def keep_busy():
    while not done.is_set():
        assert work() == 3

thread = threading.Thread(target=keep_busy if {busy} else None)
thread.start()
for _ in range(10):
    print(work(), flush=True)
    in_child(work)
done.set()
"""
    assert run(script, any_server.address, shop.name) == ["3"] * 20


def test_http_clients_that_were_used_work_after_a_fork_and_pickling(server):
    script = """
import pickle
db, awaited = nearkin.Client(address), nearkin.AsyncClient(address)
shop, done = db.create_collection(name, 1), threading.Event()
shop.add([[0], [1]])

def keep_busy():
    while not done.is_set():
        assert shop.search([0], k=1).ids.item() == 0

def work():
    count = asyncio.run(awaited.collection(name).count())
    return count + sum(shop.search([1], k=1).ids.item() for _ in range(20))

thread = threading.Thread(target=keep_busy)
thread.start()
for _ in range(5):
    print(work(), flush=True)
    in_child(work)
print(thread.is_alive(), threading.active_count(), pickle.loads(pickle.dumps(shop)).count())
done.set()
thread.join()
db.drop_collection(name)
"""
    assert run(script, server.url, "forked-http") == ["22"] * 10 + ["True 2 2"]


def test_forks_do_not_fail_a_slow_call_of_another_thread(server):
    script = """
import numpy as np
from concurrent.futures import ThreadPoolExecutor

nearkin._transport.common.RETRY_PAUSES = (0.02,)
db, rows = nearkin.Client(address), np.random.default_rng(0).random((10_000, 64), np.float32)
shop = db.create_collection(name, 64, index="flat")
shop.add(rows)
with ThreadPoolExecutor() as pool:
    slow = pool.submit(shop.search, rows, k=1)
    while not slow.done():
        in_child(shop.count)
        threading.Event().wait(0.03)
assert (slow.result().ids.ravel() == np.arange(10_000)).all()
db.drop_collection(name)
"""
    assert set(run(script, server.address, "forked")) == {"10000"}


def test_batches_work_after_the_main_thread_has_ended(server):
    script = """
import numpy as np

def work():
    threading.main_thread().join()
    rows = np.random.default_rng(0).random((2000, 32), np.float32)
    for db in (nearkin.Client(address), nearkin.open()):
        shop = db.create_collection(name, 32, index="ivf")
        shop.add(rows)
        shop.wait_until_indexed()
        found = shop.search(np.tile(rows, (9, 1)), k=1, exact=True)
        print((found.ids.reshape(9, -1) == np.arange(2000)).all(), flush=True)
        db.drop_collection(name)

threading.Thread(target=work).start()
"""
    assert run(script, server.address, "after-main") == ["True", "True"]


def test_where_a_fork_cannot_work_the_error_names_the_fix(server):
    script = """
db = nearkin.AsyncClient(address)
in_child(lambda: type(asyncio.run(db.list_collections())).__name__)
asyncio.run(db.list_collections())
in_child(lambda: asyncio.run(db.list_collections()))
with nearkin.open() as local:
    shop = local.create_collection("shop", 1)
    in_child(shop.count)
    print(shop.add([1]))
"""
    unused, used, in_process, parent = run(script, server.address, "")
    assert (unused, parent) == ("list", "[0]")
    assert "after the fork" in used
    assert "nearkin serve" in in_process


def test_a_handle_can_be_pickled(remote, local):
    shop = remote(1)
    shop.add([1])
    assert pickle.loads(pickle.dumps(shop)).count() == 1
    with pytest.raises(FailedPrecondition, match="nearkin serve"):
        pickle.dumps(local)


def test_an_absent_server_is_named_and_the_next_address_is_tried(server):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        with nearkin.Client(address, timeout=2) as db, pytest.raises(Unavailable, match=address):
            db.collection("shop").count()
        with nearkin.Client([address, server.address]) as db:
            assert isinstance(db.list_collections(), list)


@pytest.mark.parametrize("timeout", [0, -1, float("inf"), float("nan"), None])
def test_timeouts_are_finite(timeout):
    with pytest.raises(InvalidArgument, match="timeout"):
        nearkin.Client(timeout=timeout)


def test_opening_a_directory_twice_shares_the_engine(tmp_path):
    with nearkin.open(tmp_path) as first:
        with nearkin.open(tmp_path / "sub" / "..") as second:
            second.create_collection("shop", 1).add([1])
        with pytest.raises(FailedPrecondition, match="closed"):
            second.list_collections()
        assert first.collection("shop").count() == 1


def test_a_program_that_closes_nothing_ends_and_loses_nothing(server, tmp_path):
    script = """
remote = nearkin.Client(address)
try:
    remote.collection("none").count()
except nearkin.NotFound:
    shop = nearkin.open(name).create_collection("shop", 1)
    shop.add([1])
"""
    run(script, server.address, str(tmp_path))
    with nearkin.open(tmp_path) as db:
        assert db.collection("shop").count() == 1
