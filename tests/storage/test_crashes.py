"""Writes survive a crash at any moment. Set NEARKIN_CRASHES for a longer run."""

import os
import random
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import nearkin
from nearkin._transport import common
from nearkin_server.cli.launch import ServerProcess
from tests.ledger import DIM, Ledger

CRASHES = int(os.environ.get("NEARKIN_CRASHES", 5))


class Alterer:
    """Gives a field another name and type in each step. A kill must leave a whole step."""

    TYPES = ("int", "string")

    def __init__(self, db):
        self.step, self.values = 0, list(range(2000))
        db.create_collection("altered", 1).add([[0]] * 2000, metadata={"0": self.values})

    def write(self, shop):
        old, new = self.step, self.step + 1
        shop.alter(rename={str(old): str(new)}, retype={str(old): self.TYPES[new % 2]})
        self.step = new

    def check(self, shop):
        [(name, cells)] = next(shop.scan()).metadata.items()
        assert int(name) in (self.step, self.step + 1)
        self.step = int(name)
        assert cells.tolist() == list(map(str if self.step % 2 else int, self.values))


def test_no_acknowledged_write_is_lost_to_a_kill(tmp_path, monkeypatch):
    monkeypatch.setattr(common, "RETRY_PAUSES", ())
    rng, ledgers, indexed = random.Random(0), [Ledger(number, 4000) for number in range(3)], 0
    # The writers of a few rows each are many and quick, so they share commits.
    ledgers += [Ledger(number, 30) for number in range(400, 408)]
    with nearkin.open(tmp_path) as db:
        db.create_collection("shop", DIM, index="ivf")
        alterer = Alterer(db)

    def write(shop, ledger):
        with pytest.raises(nearkin.Unavailable):
            while True:
                ledger.write(shop)

    def hurry(shop):
        with pytest.raises(nearkin.Unavailable):
            while True:
                shop.wait_until_indexed()
                shop.optimize()

    for _ in range(CRASHES):
        server = ServerProcess(tmp_path)
        with nearkin.Client(server.address) as db, ThreadPoolExecutor(len(ledgers) + 2) as pool:
            try:
                shop = db.collection("shop")
                for ledger in ledgers:
                    ledger.check(shop)
                assert shop.count() == sum(ledger.rows for ledger in ledgers)
                work = [pool.submit(write, shop, ledger) for ledger in ledgers]
                alterer.check(db.collection("altered"))
                work.append(pool.submit(write, db.collection("altered"), alterer))
                work.append(pool.submit(hurry, shop))
                time.sleep(rng.uniform(0, 1))
                indexed += any(tmp_path.rglob("*.index"))
            finally:
                server.stop(kill=True)
        for future in work:
            future.result()
    with nearkin.open(tmp_path) as db:
        for ledger in ledgers:
            ledger.check(db.collection("shop"))
        alterer.check(db.collection("altered"))
    assert alterer.step
    assert indexed or CRASHES < 20


@pytest.mark.parametrize("fault", ["crash", "error"])
def test_a_fault_at_each_sync_rename_and_commit(tmp_path, fault):
    command = [sys.executable, "-m", "tests.storage.faults", fault, tmp_path]
    assert int(subprocess.check_output(command, timeout=900)) > 30
