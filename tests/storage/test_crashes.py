"""Writes, alters and learning survive a crash of the server, or of a worker, at any moment.

Set NEARKIN_CRASHES for a longer run, and NEARKIN_SEED for another. With `-s` it prints counts.
"""

import itertools
import os
import random
import subprocess
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager

import numpy as np
import psutil
import pytest

import nearkin
from nearkin._transport import common
from nearkin_server.cli.launch import ServerProcess
from nearkin_server.collection.naming import DRAFT
from nearkin_server.storage.directory import ReadOnlyDirectory
from nearkin_server.storage.records import files_in
from tests.ledger import DIM, Ledger
from tests.support import eventually
from tests.workers.connections import client_of_each, processes_of

CRASHES = int(os.environ.get("NEARKIN_CRASHES", 5))
SEED = int(os.environ.get("NEARKIN_SEED", 0))
#: Of load before a kill. Most rounds are short, and some last through a merge and its index.
MEAN_SECONDS = 0.25
#: A long run must meet each of these, or it has not tested what it says.
SITUATIONS = [
    "kills of a server without workers",
    "kills of a server with a worker",
    "kills of a worker alone",
    "kills with an index on disk",
    "alters acknowledged",
    "alters cut short",
    "learns killed before their draft",
    "learns killed with a draft on disk",
    "learns found whole",
]


class Alterer:
    """Gives a field another name and type in each step. A kill must leave a whole step."""

    TYPES = ("int", "string")

    def __init__(self, db, seen):
        self.step, self.values, self._seen = 0, list(range(2000)), seen
        self._is_unanswered = False
        db.create_collection("altered", 1).add([[0]] * 2000, metadata={"0": self.values})

    def write(self, shop):
        old, new, self._is_unanswered = self.step, self.step + 1, True
        shop.alter(rename={str(old): str(new)}, retype={str(old): self.TYPES[new % 2]})
        self.step, self._is_unanswered = new, False
        self._seen["alters acknowledged"] += 1

    def check(self, shop):
        [(name, cells)] = next(shop.scan()).metadata.items()
        assert int(name) in (self.step, self.step + self._is_unanswered)
        self._seen["alters cut short"] += self._is_unanswered
        self._seen["alters cut short that had been made"] += int(name) > self.step
        self.step, self._is_unanswered = int(name), False
        assert cells.tolist() == list(map(str if self.step % 2 else int, self.values))


class Learner:
    """Learns from rows whose label only one small feature tells. A kill must leave the whole
    learned collection or none, and the source as it was."""

    # Few have labels, so the fit is quick. The others make the copy last, and need an index.
    ROWS, LABELLED = 5000, 300

    def __init__(self, db, seen):
        rng, self._seen = np.random.default_rng(SEED), seen
        self._rows = (rng.normal(size=(self.ROWS, 4)) * [1, 10, 10, 10]).astype(np.float32)
        self._labels = (self._rows[: self.LABELLED, 0] > 0).astype(int).tolist()
        self._labels += [None] * (self.ROWS - self.LABELLED)
        self._is_acknowledged = False
        source = db.create_collection("source", 4, index="ivf")
        ids = range(self.ROWS)
        source.upsert(ids, self._rows, labels=self._labels, metadata={"n": ids})
        source.wait_until_indexed()

    def learn(self, db):
        db.collection("source").learn("learned")
        self._is_acknowledged = True

    def check(self, db):
        assert self._accuracy(db.collection("source")) < 0.85
        if "learned" in db.list_collections():
            assert self._accuracy(db.collection("learned")) > 0.9
            self._seen["learns found whole"] += 1
            db.drop_collection("learned")
        else:
            assert not self._is_acknowledged
        self._is_acknowledged = False

    def _accuracy(self, collection):
        """Of each row's nearest other, which tells the two spaces apart. The rows are checked."""
        [rows] = collection.scan()
        assert rows.ids.tolist() == rows.metadata["n"].tolist() == list(range(self.ROWS))
        assert np.array_equal(rows.vectors, self._rows)
        assert rows.labels.tolist() == self._labels
        ids, has_label = rows.ids[: self.LABELLED], ~nearkin.col("label").is_null()
        nearest = collection.similar(ids, k=1, where=has_label, exact=True)
        return (nearest.labels[:, 0] == self._labels[: self.LABELLED]).mean()


class Workload:
    """The clients of one directory, which know what it must hold."""

    def __init__(self, directory, seen):
        self._directory = directory
        self._large = [Ledger(number, 4000, SEED) for number in range(3)]
        # The writers of a few rows each are many and quick, so they share commits.
        self._small = [Ledger(number, 30, SEED) for number in range(400, 408)]
        with nearkin.open(directory) as db:
            db.create_collection("shop", DIM, index="ivf")
            self._alterer, self._learner = Alterer(db, seen), Learner(db, seen)

    def check(self, db):
        shop, ledgers = db.collection("shop"), self._large + self._small
        for ledger in ledgers:
            ledger.check(shop)
        assert shop.count() == sum(ledger.rows for ledger in ledgers)
        self._alterer.check(db.collection("altered"))
        self._learner.check(db)
        assert sorted(self.stored_names()) == ["altered", "shop", "source"]
        assert self.folders() == 3

    def stored_names(self):
        """The catalogue's, with those that clients are not shown."""
        with closing(ReadOnlyDirectory(self._directory)) as directory:
            return list(directory.catalogue.read().uids)

    def folders(self):
        return len(list((self._directory / "collections").iterdir()))

    @contextmanager
    def running(self, clients, learns, is_killed, awaits_draft=False):
        """Load through each of the clients, for the block. Calls may fail only after a kill of
        the whole server, which `is_killed` tells."""
        stop, turns = threading.Event(), itertools.cycle(clients)

        def next_of(name):
            return next(turns).collection(name)

        def write_and_read(ledger, writer, reader):
            ledger.write(writer)
            ledger.check(reader)

        def hurry(shop):
            shop.wait_until_indexed()
            shop.optimize()

        def run(step, *arguments, once=False):
            try:
                step(*arguments)
                while not (once or stop.is_set()):
                    step(*arguments)
            except nearkin.Unavailable:
                if not is_killed.is_set():
                    raise

        steps = [(own.write, next_of("shop")) for own in self._large + self._small[2:]]
        for ledger, order in zip(self._small, (clients, clients[::-1]), strict=False):
            ends = order[0].collection("shop"), order[-1].collection("shop")
            steps.append((write_and_read, ledger, *ends))
        steps += [(self._alterer.write, next_of("altered")), (hurry, next_of("shop"))]
        with ThreadPoolExecutor(len(steps) + 1) as pool:
            work = [pool.submit(run, self._learner.learn, next(turns), once=True)] if learns else []
            # A draft lasts so briefly that a kill at a random time would seldom meet one.
            while learns and awaits_draft and self.folders() == 3 and not work[0].done():
                time.sleep(0.002)
            work += [pool.submit(run, *step) for step in steps]
            try:
                yield
            finally:
                stop.set()
        for future in work:
            future.result()


def unnamed_files(path):
    """Those among the segments of any collection that no manifest names."""
    files = {file.name for file in path.glob("collections/*/segments/*")}
    with closing(ReadOnlyDirectory(path)) as directory:
        for uid in directory.catalogue.read().uids.values():
            log, _ = directory.open(uid)
            with closing(log.database):
                files -= {file.name for file in files_in(log.manifest(0).segments)}
    return files


def has_ended(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@contextmanager
def connected(server, rng):
    """A client of each of the server's processes, in any order, over one of its two wires."""
    with ExitStack() as stack:
        clients = client_of_each(server, rng.choice([server.address, server.url])).values()
        yield rng.sample(list(map(stack.enter_context, clients)), len(clients))


def kill_worker(server, workload, rng, learns):
    """The clients' own retries must hide it: no call fails, and none is applied twice."""
    worker = processes_of(server)[1]
    with connected(server, rng) as clients:
        workload.check(clients[0])
        with workload.running(clients, learns, is_killed=threading.Event()):
            time.sleep(rng.uniform(0, MEAN_SECONDS))
            worker.kill()
    eventually(lambda: "takes calls again" in "".join(server.lines))


def kill_server(server, workload, rng, learns):
    workers, is_killed = processes_of(server)[1:], threading.Event()
    with connected(server, rng) as clients, pytest.MonkeyPatch.context() as patch:
        patch.setattr(common, "RETRY_PAUSES", ())
        workload.check(clients[0])
        with workload.running(clients, learns, is_killed, awaits_draft=rng.random() < 0.7):
            time.sleep(rng.expovariate(1 / MEAN_SECONDS))
            is_killed.set()
            server.process.kill()
    try:
        eventually(lambda: all(map(has_ended, workers)), 30)
    finally:  # One that lingered would hold the server's log open, and so hang the test.
        for worker in itertools.filterfalse(has_ended, workers):
            worker.kill()


def test_nothing_acknowledged_is_lost_to_a_kill_and_nothing_is_left_half_done(tmp_path):
    rng, seen, kills = random.Random(SEED), Counter(dict.fromkeys(SITUATIONS, 0)), 0
    workload = Workload(tmp_path, seen)
    for number in itertools.count():
        if kills >= CRASHES:
            break
        # The periods have no common factor, so every combination comes.
        has_worker, learns = number % 3 == 1, number % 5 == 0
        loses_worker = has_worker and number % 2 == 1
        server = ServerProcess(tmp_path, "--http-port", "0", "--workers", str(1 + has_worker))
        try:
            if loses_worker:
                kill_worker(server, workload, rng, learns)
            kill_server(server, workload, rng, learns)
        finally:
            server.stop(kill=True)
        errors = [line for line in server.lines if "ERROR" in line or "Traceback" in line]
        assert ["a worker has ended" in line for line in errors] == [True] * loses_worker, errors

        kills += 1 + loses_worker
        seen["kills of a worker alone"] += loses_worker
        seen[f"kills of a server {'with a worker' if has_worker else 'without workers'}"] += 1
        seen["kills with an index on disk"] += any(tmp_path.rglob("*.index"))
        names = workload.stored_names()
        if any(name.startswith(DRAFT) for name in names):
            seen["learns killed with a draft on disk"] += 1
        elif learns and "learned" not in names:
            seen["learns killed before their draft"] += 1
    with nearkin.open(tmp_path) as db:
        workload.check(db)
    assert unnamed_files(tmp_path) == set()
    print(f"\n{kills:,} kills with seed {SEED}")
    for situation, count in seen.items():
        print(f"{count:8,} {situation}")
    assert seen["alters acknowledged"] and seen["kills of a worker alone"]
    assert all(seen[situation] for situation in SITUATIONS) or CRASHES < 100


@pytest.mark.parametrize("fault", ["crash", "error"])
def test_a_fault_at_each_sync_rename_and_commit(tmp_path, fault):
    command = [sys.executable, "-m", "tests.storage.faults", fault, tmp_path]
    assert int(subprocess.check_output(command, timeout=900)) > 30
