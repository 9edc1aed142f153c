"""The contract of the log and the catalogue, on each database."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from nearkin import InvalidArgument
from nearkin.core.columns import Column, nulls
from nearkin.core.schema import Batch, Schema, Settings
from nearkin_server.storage.catalogue import Catalogue, Names
from nearkin_server.storage.entries import CollectionState, Entry
from nearkin_server.storage.files import File
from nearkin_server.storage.log import TABLES, Log, Manifest, Trimmed
from nearkin_server.storage.records import SegmentRecord
from nearkin_server.storage.requests import Reply, Request

SEGMENTS = [SegmentRecord({"keys": File("a", 1, "b")}, {}, None, None)]


@pytest.fixture
def log(database):
    database.create_tables(TABLES)
    log = Log(database, "@one")
    with database.transaction("@one") as execute:
        log.create(execute, CollectionState(Schema(Settings(1))), shards=2)
    return log


def append(log, replies=()):
    with log.transaction() as execute:
        state = log.locked_state(execute)
        state = replace(state, position=state.position + 1)
        entry = Entry("delete", Batch({"id": Column("int", np.array([state.position]))}), state)
        log.append(execute, [entry], replies)
    return state


def test_writers_take_turns_and_leave_no_gap(log):
    with ThreadPoolExecutor(8) as pool:
        positions = list(pool.map(lambda _: append(log).position, range(80)))
    ids = [entry.batch.columns["id"].values.item() for entry in log.entries(0, 80)]
    assert sorted(positions) == ids == list(range(1, 81))


def test_replies_are_kept_with_their_entries_or_not_at_all(log):
    a, b, c = (Request(id, "x") for id in "abc")
    state = append(log, [Reply(a, 1), Reply(b, "two")])
    with pytest.raises(ZeroDivisionError), log.transaction() as execute:
        entry = Entry("delete", Batch({"id": nulls(0)}), replace(state, position=2))
        log.append(execute, [entry], [Reply(c, 3)])
        raise ZeroDivisionError
    with log.transaction() as execute:
        replies = log.replies(execute, [a, b, c])
    assert (log.state(), replies) == (state, {"a": Reply(a, 1), "b": Reply(b, "two")})
    assert replies["a"].to(a) == 1
    with pytest.raises(InvalidArgument, match="different"):
        replies["a"].to(Request("a", "y"))


def test_a_manifest_replaces_only_its_forerunner_and_trims_what_all_shards_cover(log):
    states = [append(log) for _ in range(3)]
    assert log.replace_manifest(0, Manifest(states[2], SEGMENTS, 1))
    assert not log.replace_manifest(0, Manifest(states[2], [], 1))
    assert not log.replace_manifest(0, Manifest(states[0], [], 2))
    assert log.manifest(0) == (states[2], SEGMENTS, 1)
    assert len(list(log.entries(0, 3))) == 3
    assert log.replace_manifest(1, Manifest(states[1], [], 1))
    assert len(list(log.entries(2, 3))) == 1
    with pytest.raises(Trimmed):
        list(log.entries(1, 3))


def test_changes_to_the_catalogue_take_turns(database):
    catalogue = Catalogue(database)
    catalogue.create()

    def add(name):
        with catalogue.transaction() as transaction:
            transaction.store(Names({**transaction.names.uids, name: "'?%s"}), None, True)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(add, "abcdefghé"))
    assert catalogue.read() == Names(dict.fromkeys("abcdefghé", "'?%s"), {}, 9)
