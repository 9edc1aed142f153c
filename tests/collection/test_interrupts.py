"""Ctrl-C at any point of an in-process call leaves the data whole and writable."""

import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest

import nearkin
from nearkin import col
from tests.ledger import DIM, Ledger, vectors_of

KEPT = []


def interrupt(call, step):
    """Raise `KeyboardInterrupt` at the call's nth step, and return the number of steps it took.

    A step is the start of a function or the return from a built-in one, which is where Python
    runs signal handlers. Python 3.14 also runs them between a lock's `__enter__` and its `with`
    block, and then never releases the lock. No Python code can guard against that.
    """
    steps = 0

    def profile(frame, event, argument):
        nonlocal steps
        if event == "c_return" and argument.__name__ == "__enter__":
            return
        if event in ("call", "c_return") and frame.f_code.co_filename != __file__:
            steps += 1
            if steps == step:
                raise KeyboardInterrupt

    try:
        sys.setprofile(profile)
        call()
    except KeyboardInterrupt as error:
        sys.setprofile(None)
        KEPT.append(error)  # as a notebook does, which keeps every frame of the call alive
    finally:
        sys.setprofile(None)
    return steps


# Python drops an interrupt that lands in a finalizer, with a warning.
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_interrupted_calls_leave_the_data_whole_and_writable(tmp_path):
    rng, ledger, db = np.random.default_rng(0), Ledger(0, 300), nearkin.open(tmp_path)
    shop, notes = db.create_collection("shop", DIM), db.create_collection("notes", 1)
    db.set_aliases({"live": "shop"})
    live, queries = db.collection("live"), vectors_of(np.arange(5), 1)
    ledger.write(shop, "upsert", 200)

    def drop():
        with suppress(nearkin.NotFound):
            db.drop_collection("spare")

    calls = [
        lambda: ledger.write(live, "upsert", 30),
        lambda: ledger.write(shop, "upsert", 100),
        lambda: ledger.write(shop, "update", 30),
        lambda: ledger.write(live, "delete", 10),
        lambda: notes.add([[1], [2]], metadata={"text": ["a", "b"]}),
        lambda: notes.delete(where=col("id") >= 0),
        lambda: db.create_collection("spare", 2, exist_ok=True),
        drop,
        lambda: db.set_aliases({"moving": rng.choice(["shop", "notes"]).item()}),
        shop.optimize,
        shop.wait_until_indexed,
        shop.info,
        lambda: shop.search(queries, where=col("label") > int(rng.integers(99))),
        lambda: shop.regress(queries, coverage=0.8),
        lambda: shop.get(ledger.ids, missing="skip"),
        lambda: list(shop.scan(page_size=99)),
        lambda: nearkin.open(tmp_path).close(),
    ]
    lengths = [[interrupt(call, None) for _ in range(2)][-1] for call in calls]
    with ThreadPoolExecutor(1) as other_thread:
        for turn in range(25 * len(calls)):
            number = turn % len(calls)
            interrupt(calls[number], rng.integers(lengths[number]) + 1)
            ledger.check(shop)
            assert notes.count() % 2 == 0
            other_thread.submit(ledger.write, shop, "upsert", 1).result(60)
            if "spare" in db.list_collections():
                db.collection("spare").add([1, 2])
    assert len(KEPT) > 20 * len(calls)
    KEPT.clear()

    db._transport._shared.release(everyone=True)  # an interrupted close may have left a user
    with nearkin.open(tmp_path) as db:
        ledger.check(db.collection("live"))
        ledger.write(db.collection("live"), "upsert", 5)
        ledger.check(db.collection("shop"))
        assert all(db.collection(name).count() >= 0 for name in db.list_collections())
