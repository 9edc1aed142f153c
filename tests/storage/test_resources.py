"""Many collections, and many requests, fit in what a process has."""

import os
import resource
import time
from contextlib import ExitStack, suppress

import psutil
import pytest

import nearkin
from nearkin_server.storage import requests


@pytest.fixture
def few_descriptors():
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    limit = psutil.Process().num_fds() * 3 // 2 + 60
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, before[1]))
    yield limit
    resource.setrlimit(resource.RLIMIT_NOFILE, before)


def test_there_can_be_more_collections_than_descriptors_for_them(tmp_path, few_descriptors):
    names = [f"c{number}" for number in range(few_descriptors // 2)]
    for rows in (1, 2):
        with nearkin.open(tmp_path) as db:
            for name in names:
                db.create_collection(name, 1, exist_ok=True).add([1])
            assert {db.collection(name).count() for name in names} == {rows}


def test_a_create_that_lacks_descriptors_says_so_and_leaves_nothing(tmp_path, few_descriptors):
    with nearkin.open(tmp_path) as db:
        db.create_collection("first", 1)
        failures = 0
        for spare in range(8):
            with ExitStack() as taken:
                descriptors = []
                with suppress(OSError):
                    while True:
                        descriptors.append(os.open(os.devnull, os.O_RDONLY))
                for number, descriptor in enumerate(descriptors):
                    os.close(descriptor) if number < spare else taken.callback(os.close, descriptor)
                try:
                    db.create_collection(f"c{spare}", 1)
                except nearkin.ResourceExhausted as error:
                    assert "too many open files" in str(error).lower()
                    failures += 1
        assert 0 < failures < 8
        assert len(names := db.list_collections()) == 9 - failures
    with nearkin.open(tmp_path) as db:
        assert db.list_collections() == names
        assert {db.collection(name).add([1])[0] for name in names} == {0}


def test_a_collection_that_cannot_be_opened_is_not_created(tmp_path, monkeypatch):
    def refuse(*_):
        raise nearkin.ResourceExhausted("no luck")

    with nearkin.open(tmp_path) as db, monkeypatch.context() as patch:
        patch.setattr("nearkin_server.storage.directory.Directory.open", refuse)
        with pytest.raises(nearkin.ResourceExhausted, match="no luck"):
            db.create_collection("shop", 1)
    with nearkin.open(tmp_path) as db:
        assert db.list_collections() == []
    assert not list((tmp_path / "collections").iterdir())


def test_old_replies_go_a_few_at_a_time_and_recent_ones_are_not_walked(local):
    shop = local.create_collection("shop", 1)
    [collection] = local._transport.engine.resolve("shop")
    database, now, steps = collection.log.database, int(time.time()), []
    with database.transaction("test") as execute:
        for number in range(20_000):
            age = 2 * requests.KEPT_SECONDS if number < 600 else 0
            row = (collection.uid, str(number), now - age)
            execute("INSERT INTO requests VALUES (?, ?, '', '1', ?)", *row)

    def old_replies():
        return database.query("SELECT count(*) FROM requests WHERE time < ?", now)[0][0]

    shop.delete([1])
    assert 0 < old_replies() < 600
    for _ in range(2 * requests.FORGET_EVERY):
        shop.delete([1])
    assert old_replies() == 0
    shop.add([1])
    database._connection.set_progress_handler(lambda: steps.append(1), 1)
    collection.writer.checkpoint()
    assert 0 < len(steps) < 2000
