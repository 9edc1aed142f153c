"""A write that is sent twice is applied once, and is answered alike."""

import uuid

import pytest

import nearkin
from nearkin.core.rpc import Rpc
from nearkin.v1 import rows_pb2 as pb
from nearkin_server.service.handlers import rows


@pytest.fixture
def sender(db):
    if not hasattr(getattr(db, "_transport", None), "stream"):
        pytest.skip("a request cannot be repeated through this client")
    return db


def add_request(collection):
    batch = {"vectors": {"rows": 1, "dim": 2, "values": [1, 2]}}
    return pb.AddRequest(collection=collection, request_id=uuid.uuid4().hex, rows=batch)


def send(db, request):
    return list(db._transport.call(Rpc("Add", request)).ids.ints)


def test_a_retry_after_its_alias_has_moved_gets_the_stored_reply(sender, create):
    shops, alias = [create(), create(), create()], uuid.uuid4().hex
    shops[0].upsert([6], [[0, 0]])
    sender.set_aliases({alias: shops[0].name})
    request = add_request(alias)
    assert send(sender, request) == [7]
    for target in (shops[1].name, shops[2].name, None):
        sender.set_aliases({alias: target})
        assert send(sender, request) == [7]
        if target:
            assert send(sender, add_request(alias)) == [0]
    assert [shop.count() for shop in shops] == [2, 1, 1]
    with pytest.raises(nearkin.NotFound):
        send(sender, add_request(alias))


@pytest.mark.parametrize("moves", [["new"], ["new", "old"]])
def test_a_first_attempt_that_its_retry_overtakes_is_not_applied(local, monkeypatch, moves):
    old, new = local.create_collection("old", 2), local.create_collection("new", 2)
    local.set_aliases({"live": "old"})
    request, engine = add_request("live"), local._transport.engine
    [stalled] = engine.resolve("old")

    def write_late(*arguments):
        monkeypatch.undo()
        engine.set_aliases({"live": moves[0]}, [], None)
        rows.Add()(engine, request)
        engine.set_aliases({"live": moves[-1]}, [], None)
        return stalled.write(*arguments)

    monkeypatch.setattr(stalled, "write", write_late)
    assert send(local, request) == [0]
    assert (old.count(), new.count()) == (0, 1)


def test_a_retry_gets_its_reply_after_a_restart_and_above_the_budget(tmp_path):
    request = add_request("live")
    with nearkin.open(tmp_path) as db:
        db.create_collection("old", 2), db.create_collection("new", 2)
        db.set_aliases({"live": "old"})
        send(db, request)
        db.set_aliases({"live": "new"})
    with nearkin.open(tmp_path) as db:
        direct = add_request("old")
        send(db, direct)
        db._transport.engine.memory.limit = 1
        assert (send(db, request), send(db, direct)) == ([0], [1])
        with pytest.raises(nearkin.ResourceExhausted, match="budget"):
            send(db, add_request("live"))


@pytest.mark.parametrize("is_overtaken", [False, True])
def test_a_write_is_applied_once_across_a_rename(local, monkeypatch, is_overtaken):
    local.create_collection("shop", 2), local.create_collection("new", 2)
    request, engine = add_request("shop"), local._transport.engine
    [stalled] = engine.resolve("shop")

    def rename_and_retry():
        engine.rename("shop", "old", None)
        engine.rename("new", "shop", None)
        rows.Add()(engine, request)

    def write_late(*arguments):
        monkeypatch.undo()
        rename_and_retry()
        return stalled.write(*arguments)

    if is_overtaken:
        monkeypatch.setattr(stalled, "write", write_late)
    send(local, request)
    if not is_overtaken:
        rename_and_retry()
    counts = [local.collection(name).count() for name in ("old", "shop")]
    assert counts == ([0, 1] if is_overtaken else [1, 0])
