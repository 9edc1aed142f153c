"""Writes through one process, and reads through all the others, against a plain model."""

import mmap
import os
import signal
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest

import nearkin
from nearkin import col
from nearkin_server.cli.launch import ServerProcess
from nearkin_server.storage.sqlite import writable
from tests import support
from tests.workers.connections import client_of_each, processes_of

DIM = 12
ROUNDS = int(os.environ.get("NEARKIN_WORKER_ROUNDS", "1"))
ACTIONS = [*["upsert", "update", "delete"] * 4, "load", "merge", "swap", "load", "merge", "swap"]


class Model:
    """What the alias "live" should hold: a vector and a number for each id."""

    def __init__(self, rng):
        self.rng, self.rows, self.version = rng, {}, 0

    def write(self, db, action):
        live, rng = db.collection("live"), self.rng
        some = [str(id) for id in rng.permutation(sorted(self.rows))[:20]]
        if action in ("upsert", "load"):
            self._upsert(live, 1500 if action == "load" else 5)
        elif action == "update":
            number = int(rng.integers(10))
            live.update(some, metadata={"number": [number] * len(some)})
            self.rows |= {id: (self.rows[id][0], number) for id in some}
        elif action == "delete":
            live.delete(some[:3])
            self.rows = {id: row for id, row in self.rows.items() if id not in some[:3]}
        elif action == "merge":
            live.optimize()
        else:
            self.rows, self.version = {}, self.version + 1
            self._upsert(db.create_collection(f"v{self.version}", DIM, index="flat"), 100)
            db.set_aliases({"live": f"v{self.version}"})
            if self.version > 1:
                db.drop_collection(f"v{self.version - 1}")

    def check(self, db):
        ids = np.array(list(self.rows))
        vectors, numbers = map(np.array, zip(*self.rows.values(), strict=True))
        live, query, low = db.collection("live"), self.rng.normal(size=DIM), numbers < 5
        order, _ = support.nearest(query, vectors[low], 5)
        hits = live.search(query, k=5, where=col("number") < 5)
        assert hits.ids.tolist() == ids[low][order].tolist()
        assert (live.count(), live.count(col("number") < 5)) == (len(ids), low.sum())
        assert np.array_equal(live.get(ids.tolist()).vectors, vectors)
        with pytest.raises(nearkin.NotFound):
            db.collection(f"v{self.version - 1}").count()

    def _upsert(self, collection, count):
        ids = [f"id {number}" for number in self.rng.choice(9000, count, replace=False)]
        vectors = self.rng.normal(size=(count, DIM)).astype(np.float32)
        numbers = self.rng.integers(10, size=count)
        collection.upsert(ids, vectors, metadata={"number": numbers})
        self.rows |= zip(ids, zip(vectors, numbers, strict=True), strict=True)


def test_no_process_gives_a_stale_or_wrong_answer_across_merges_swaps_and_kills(tmp_path, rng):
    model = Model(rng)

    def mix(server, address):
        with ExitStack() as stack:
            clients = list(map(stack.enter_context, client_of_each(server, address).values()))
            assert len(clients) == 3
            for action in rng.permutation(ACTIONS):
                model.write(clients[rng.integers(3)], action)
                for db in (read_only, *clients):
                    model.check(db)

    with nearkin.open(tmp_path) as db:
        model.write(db, "swap")
    with nearkin.open(tmp_path, read_only=True) as read_only:
        for _ in range(ROUNDS):
            with ServerProcess(tmp_path, "--workers", "3", "--http-port", "0") as server:
                mix(server, server.url)
                processes_of(server)[1].kill()
                support.eventually(lambda: "takes calls again" in "".join(server.lines))
                mix(server, server.address)
                # Not even a worker that cannot run outlives the writer, whose log it shares.
                processes_of(server)[1].send_signal(signal.SIGSTOP)
                server.stop(kill=True)
            model.check(read_only)
            with nearkin.open(tmp_path) as db:
                for action in ("upsert", "merge", "swap"):
                    model.write(db, action)
                    model.check(read_only)


def write_until_killed(directory, acknowledged, rng):
    """Add rows that are numbered from 0, and move them to a new collection now and then."""
    writable._MOST_WAL_BYTES, writable._WAL_CHECK_SECONDS, writable._STALLED_SECONDS = 100_000, 0, 0
    while True:
        with nearkin.open(directory) as db:
            live = db.collection("live")
            for action in rng.choice(["add", "merge", "swap"], 10, p=[0.8, 0.1, 0.1]):
                count = live.count()
                if action == "add":
                    live.upsert([count], [[count]])
                    acknowledged[0] = count + 1
                elif action == "merge":
                    live.optimize()
                else:
                    name = f"v{time.time_ns()}"
                    db.create_collection(name, 1).upsert(range(count), np.arange(count)[:, None])
                    db.set_aliases({"live": name})
                    for older in set(db.list_collections()) - {name}:
                        db.drop_collection(older)


def test_reads_race_a_writer_that_comes_and_goes_and_is_killed_at_any_moment(tmp_path, rng):
    acknowledged, stop = memoryview(mmap.mmap(-1, 8)).cast("q"), threading.Event()
    with nearkin.open(tmp_path) as db:
        db.create_collection("first", 1).upsert([0], [[0]])
        db.set_aliases({"live": "first"})

    def read(live):
        while not stop.wait(0.0005):
            least = acknowledged[0]
            last = live.search([1e6], k=1).ids.item()
            assert live.count() >= last + 1 >= least

    with nearkin.open(tmp_path, read_only=True) as db, ThreadPoolExecutor(2) as threads:
        readers = [threads.submit(read, db.collection("live")) for _ in range(2)]
        try:
            for seed in range(3 * ROUNDS):
                goal = acknowledged[0] + rng.integers(5, 20)
                if (writer := os.fork()) == 0:
                    try:
                        write_until_killed(tmp_path, acknowledged, np.random.default_rng(seed))
                    except BaseException:
                        traceback.print_exc()
                    os._exit(1)
                try:
                    support.eventually(lambda: acknowledged[0] >= goal, 30)  # noqa: B023
                finally:
                    os.kill(writer, signal.SIGKILL)
                    os.waitpid(writer, 0)
        finally:
            stop.set()
        for reader in readers:
            reader.result()
