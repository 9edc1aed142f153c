"""The contract of the log and the catalogue, on each database."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from nearkin import InvalidArgument
from nearkin.core.columns import Column
from nearkin.core.schema import Batch, Schema, Settings
from nearkin_server.storage.catalogue import Catalogue, Names
from nearkin_server.storage.entries import CollectionState, Entry
from nearkin_server.storage.files import File
from nearkin_server.storage.log import TABLES, Log, Manifest, Trimmed
from nearkin_server.storage.records import SegmentRecord
from nearkin_server.storage.requests import Request

SEGMENTS = [SegmentRecord({"keys": File("a", 1, "b")}, {}, None, None)]


@pytest.fixture
def log(database):
    database.create_tables(TABLES)
    log = Log(database, "@one")
    with database.transaction("@one") as execute:
        log.create(execute, CollectionState(Schema(Settings(1))), shards=2)
    return log


def next_entry(state):
    state = replace(state, position=state.position + 1)
    return Entry(
        "delete", Batch({"id": Column("int", np.array([state.position]))}), state
    ), state.position


def test_writers_take_turns_and_leave_no_gap(log):
    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(lambda _: log.append(None, next_entry)[1], range(80)))
    ids = [entry.batch.columns["id"].values.item() for entry in log.entries(0, 80)]
    assert sorted(replies) == ids == list(range(1, 81))


def test_a_request_is_applied_once_and_a_failed_one_not_at_all(log):
    with pytest.raises(ZeroDivisionError):
        log.append(Request("a", "x"), lambda state: 1 / 0)
    assert [log.append(Request("a", "x"), next_entry)[1:] for _ in range(2)] == [(1, 1)] * 2
    with pytest.raises(InvalidArgument, match="different"):
        log.append(Request("a", "y"), next_entry)


def test_a_manifest_replaces_only_its_forerunner_and_trims_what_all_shards_cover(log):
    heads = [log.append(None, next_entry)[0].state for _ in range(3)]
    assert log.replace_manifest(0, Manifest(heads[2], SEGMENTS, 1))
    assert not log.replace_manifest(0, Manifest(heads[2], [], 1))
    assert not log.replace_manifest(0, Manifest(heads[0], [], 2))
    assert log.manifest(0) == (heads[2], SEGMENTS, 1)
    assert len(list(log.entries(0, 3))) == 3
    assert log.replace_manifest(1, Manifest(heads[1], [], 1))
    assert len(list(log.entries(2, 3))) == 1
    with pytest.raises(Trimmed):
        list(log.entries(1, 3))


def test_changes_to_the_catalogue_take_turns(database):
    catalogue = Catalogue(database)
    catalogue.create()

    def add(name):
        catalogue.change(None, lambda names, _: (Names({**names.uids, name: "'?%s"}), True))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(add, "abcdefghé"))
    assert catalogue.read() == Names(dict.fromkeys("abcdefghé", "'?%s"), {}, 9)
