"""Writes that wait together share a commit, and each ends as it would have alone."""

import shutil
from functools import partial

import numpy as np

import nearkin
from nearkin import col
from nearkin.core.rpc import Rpc
from nearkin_server.storage.log import Log
from tests.sdk.test_retries import add_request
from tests.storage.together import outcome, together


def contents(shop):
    rows = shop.get(range(400), missing="skip")
    cells = {name: column.tolist() for name, column in rows.metadata.items()}
    ties = shop.search([0], 400, exact=True).ids.tolist()
    return rows.ids.tolist(), rows.vectors.tolist(), rows.labels.tolist(), cells, ties


def random_write(rng):
    ids = rng.integers(12, size=rng.integers(1, 4)).tolist()
    vectors, labels = rng.integers(2, size=(len(ids), 1)), rng.integers(3, size=len(ids))
    notes = {"note": [rng.choice(["a", None])] * len(ids)}
    writes = [
        lambda shop: shop.upsert(ids, vectors, labels=labels),
        lambda shop: shop.upsert(ids, vectors, labels=labels),
        lambda shop: shop.upsert(ids, vectors, metadata=notes),
        lambda shop: shop.upsert(ids, vectors, labels=["text"] * len(ids)),
        lambda shop: shop.upsert(ids, np.c_[vectors, vectors]),
        lambda shop: shop.add(vectors, labels=labels),
        lambda shop: shop.update(ids, labels=labels),
        lambda shop: shop.update(ids, metadata=notes, missing="skip"),
        lambda shop: shop.delete(ids),
        lambda shop: shop.delete(where=col("label") == int(labels[0])),
    ]
    return writes[rng.integers(len(writes))]


def test_writes_that_wait_together_end_as_they_would_in_turn(tmp_path, rng):
    with nearkin.open(tmp_path / "live") as db:
        grouped, serial = db.create_collection("grouped", 1), db.create_collection("serial", 1)
        for shop in (grouped, serial):
            shop.upsert([0], [0], labels=[0])
        for _ in range(25):
            writes = [random_write(rng) for _ in range(12)]
            expected = [outcome(partial(write, serial)) for write in writes]
            assert together(db, "grouped", [partial(w, grouped) for w in writes]) == expected
            assert contents(grouped) == contents(serial)
        expected = contents(serial)
        [collection] = db._transport.engine.resolve("grouped")
        home = tmp_path / "live/collections" / collection.uid[1:]
        with collection.shard.manifest_lock, collection.log.transaction():
            shutil.copytree(home, tmp_path / "crashed")
    shutil.rmtree(home)
    (tmp_path / "crashed").rename(home)  # The shared entries are now replayed from the log.
    with nearkin.open(tmp_path / "live") as db:
        assert contents(db.collection("grouped")) == expected


def test_a_commit_is_shared_and_is_not_visible_before_it_ends(local, monkeypatch):
    shop, append, commits = local.create_collection("shop", 1), Log.append, []

    def watched(log, execute, entries, replies):
        append(log, execute, entries, replies)
        commits.append((len(entries), len(replies), shop.count()))

    monkeypatch.setattr(Log, "append", watched)
    calls = [partial(shop.upsert, [id], [id]) for id in range(20)]
    calls.insert(7, partial(shop.upsert, [99], [1, 2]))
    outcomes = together(local, "shop", calls)
    assert outcomes.pop(7)[0] is nearkin.InvalidArgument
    assert outcomes == [None] * 20
    assert commits[1:] == [(1, 20, 0)]
    assert shop.count() == 20


def test_a_retry_in_the_same_commit_is_applied_once(local):
    shop, request = local.create_collection("shop", 2), add_request("shop")
    reused = add_request("shop")
    reused.request_id, reused.rows.vectors.values[0] = request.request_id, 9

    def send(message):
        return local.call(Rpc("Add", message)).ids.ints[:]

    first, retry, other = together(
        local, "shop", [partial(send, m) for m in (request, request, reused)]
    )
    assert (first, retry, other[0], shop.count()) == ([0], [0], nearkin.InvalidArgument, 1)


def test_a_commit_that_fails_acknowledges_none_of_its_writes(local, monkeypatch):
    shop, append, error = local.create_collection("shop", 1), Log.append, nearkin.ResourceExhausted

    def failing(log, execute, entries, replies):
        append(log, execute, entries, replies)
        if entries:
            raise error("no luck")

    with monkeypatch.context() as patch:
        patch.setattr(Log, "append", failing)
        outcomes = together(local, "shop", [partial(shop.add, [n]) for n in range(5)])
    assert (outcomes, shop.count()) == ([(error, "no luck")] * 5, 0)
    assert shop.add([1]).tolist() == [0]
