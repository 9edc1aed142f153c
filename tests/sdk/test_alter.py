"""Declared fields, altering a collection, and renaming one."""

import uuid
from datetime import UTC, datetime

import numpy as np
import pytest

import nearkin
from nearkin import InvalidArgument, col
from nearkin_server.service import archive
from nearkin_server.shard.optimizer.indexer import Indexer
from tests import support

ROWS = [[0, 0], [1, 0], [2, 0]]


def cells(shop):
    rows = next(shop.scan())
    return {name: values.tolist() for name, values in rows.metadata.items()}


def test_declared_fields_refuse_any_other_until_it_is_added(create, db):
    shop = create(fields={"price": "float", "added": "timestamp"})
    assert shop.info().columns == {"added": "timestamp", "price": "float"}
    shop.upsert([1], [[0, 0]], labels=["a"], metadata={"price": [4], "added": ["2026-05-01"]})
    with pytest.raises(InvalidArgument, match=r"no field is named 'prise'.*alter"):
        shop.upsert([2], [[0, 0]], metadata={"prise": [4]})
    shop.alter(add={"prise": "int"})
    shop.update([1], metadata={"prise": [5]})
    added = datetime(2026, 5, 1, tzinfo=UTC)
    assert shop.count(col("added") == added) == shop.count(col("prise") == 5) == shop.count() == 1

    db.create_collection(shop.name, 2, fields={"price": "float"}, exist_ok=True)
    with pytest.raises(nearkin.AlreadyExists, match="string field 'price'"):
        db.create_collection(shop.name, 2, fields={"price": "string"}, exist_ok=True)


def test_fields_are_dropped_renamed_and_retyped_at_one_moment(create):
    shop = create()
    metadata = {"a": [1, 2, None], "b": ["x", "y", "z"], "c": ["7", "8", "9"], "d": [1, 1, 1]}
    shop.upsert([1, 2, 3], ROWS, metadata=metadata)
    assert shop.count(col("a") == 2) == shop.count(col("d") == 1) - 2
    shop.alter(
        drop="d", add={"d": "int"}, rename={"a": "b", "b": "a", "c": "e"}, retype={"c": "int"}
    )
    assert cells(shop) == {"a": ["x", "y", "z"], "b": [1, 2, None], "d": [None] * 3, "e": [7, 8, 9]}
    assert (shop.count(col("d") == 1), shop.count(col("b") == 2)) == (0, 1)
    assert shop.search([2, 0], k=1, where=col("e") < 9, fields=["a"]).metadata["a"] == [["y"]]
    with pytest.raises(InvalidArgument, match="no field is named 'c'"):
        shop.count(col("c") == "7")


@pytest.mark.parametrize(
    "change, message",
    [
        ({}, "alter needs"),
        ({"add": {"a": "int"}}, "'a' already"),
        ({"add": {"label": "int"}}, "cannot be named"),
        ({"add": {"x": "integer"}}, "must be one of"),
        ({"add": {"x": None}}, "needs a type"),
        ({"add": ["x"]}, "must be a dict"),
        ({"drop": ["x"]}, "no field is named 'x'"),
        ({"drop": ["id"]}, "cannot be dropped"),
        ({"drop": ["a"], "retype": {"a": "float"}}, "both"),
        ({"rename": {"a": "b"}}, "two fields"),
        ({"rename": {"a": ""}}, "length"),
        ({"retype": {"id": "string"}}, "ids cannot"),
        ({"retype": {"label": "list"}}, "labels must"),
        ({"drop": ["a"], "retype": {"b": "int"}}, "the row with id 30 has 'many'"),
        ({"drop": ["a"], "recall": 1.5}, "recall must"),
        ({"drop": ["a"], "index": "kdtree"}, "kdtree"),
    ],
)
def test_a_refused_change_changes_nothing(create, change, message):
    shop, metadata = create(metric="dot"), {"a": [1, 2, 3], "b": ["1", None, "many"]}
    shop.upsert([10, 20, 30], ROWS, metadata=metadata)
    with pytest.raises(InvalidArgument, match=message):
        shop.alter(**change)
    assert cells(shop) == metadata


def test_text_becomes_timestamps_whatever_deleted_rows_held(create):
    shop = create()
    seen = ["2025-06-02 09:00:00", "2025-06-02T12:00:00+02:00", "never"]
    shop.upsert([1, 2, 3], ROWS, metadata={"seen": seen})
    shop.delete([3])
    shop.alter(retype={"seen": "timestamp"})
    assert shop.count(col("seen") == datetime(2025, 6, 2, 10)) == 1
    assert shop.count(col("seen") < datetime(2025, 6, 2, 10)) == 1


def test_integers_widen_to_floats_only_if_all_survive(create):
    shop = create()
    shop.upsert([1, 2], ROWS[:2], labels=[4, 9], metadata={"price": [4, 2**53 + 1]})
    with pytest.raises(InvalidArgument, match=f"id 2 has {2**53 + 1}"):
        shop.upsert([3], ROWS[2], metadata={"price": [4.99]})
    shop.update([2], metadata={"price": [9.0]})
    assert shop.info().columns["price"] == "int"
    with pytest.raises(InvalidArgument, match="labels holds int"):
        shop.update([2], labels=[0.5])
    shop.alter(retype={"label": "float"})
    shop.upsert([3], ROWS[2], labels=[0.5], metadata={"price": [4.99]})
    assert shop.info().columns == {"id": "int", "label": "float", "price": "float"}
    assert (cells(shop), shop.count(col("price") < 5)) == ({"price": [4, 9, 4.99]}, 2)


def test_only_a_field_that_came_one_row_at_a_time_widens_to_lists(create):
    shop = create()
    shop.upsert([1], ROWS[0], metadata={"tags": ["sale"], "brand": ["a"]})
    shop.upsert([2, 3], ROWS[1:], metadata={"brand": ["b", "c"]})
    shop.update([2], metadata={"tags": [["new", "red"]]})
    assert cells(shop)["tags"] == [["sale"], ["new", "red"], None]
    with pytest.raises(InvalidArgument, match="holds string"):
        shop.update([2], metadata={"brand": [["x", "y"]]})
    shop.update([2], metadata={"tags": None})
    shop.alter(retype={"tags": "string"})
    assert cells(shop)["tags"] == ["sale", None, None]


def test_a_stray_list_cannot_change_a_field_that_has_many_values(local):
    shop = local.create_collection("shop", 1)
    for id in range(101):
        shop.upsert(id, [id], metadata={"price": id})
    with pytest.raises(InvalidArgument, match="holds int values, and cannot take a list"):
        shop.upsert([0], [[0]], metadata={"price": [[]]})


def test_a_field_that_widens_to_lists_loses_its_default_vote(local):
    shop = local.create_collection("shop", 1)
    for id in range(12):
        shop.upsert([id], [[id]], metadata={"kind": ["ab"[id // 6]]})
    shop.evaluate(target="kind", apply=True)
    shop.update([0], metadata={"kind": [["a", "b"]]})
    assert not next(archive.fetch(local, ["shop"])).state.default_votes


def test_a_default_vote_follows_its_field(create, rng):
    shop, (rows, labels, _) = create(dim=4), support.clustered(rng, 200, 4)
    shop.add(rows, metadata={"kind": labels})
    chosen = shop.evaluate(target="kind", apply=True).k
    assert chosen != 5
    shop.alter(rename={"kind": "class"})
    assert shop.classify(rows[0], target="class").k == chosen
    shop.alter(drop="class")
    shop.update(range(200), metadata={"class": labels})
    assert shop.classify(rows[0], target="class").k == 5


def test_a_renamed_collection_keeps_its_rows_and_aliases(create, db):
    shop, other, alias, name = create(), create(), uuid.uuid4().hex, uuid.uuid4().hex
    shop.add(ROWS)
    db.set_aliases({alias: shop.name})
    for taken in other.name, alias:
        with pytest.raises(nearkin.AlreadyExists):
            db.rename_collection(shop.name, taken)
    with pytest.raises(nearkin.FailedPrecondition, match="is an alias"):
        db.rename_collection(alias, name)
    db.rename_collection(shop.name, name)
    assert db.collection(name).count() == db.collection(alias).count() == 3
    assert db.list_aliases()[alias] == db.collection(alias).info().name == name
    with pytest.raises(nearkin.NotFound):
        shop.count()
    db.set_aliases({alias: None})
    db.rename_collection(name, shop.name)


def test_the_server_reports_its_version(db):
    assert db.server_version() == nearkin.__version__


def test_searches_meet_the_target_throughout_a_change_of_index(local, rng):
    rows, _, queries = support.clustered(rng, 8000, 24)
    shop, table = local.create_collection("shop", 24, index="ivf"), support.distances(queries, rows)
    shop.add(rows)
    shop.wait_until_indexed()
    for change, index in ({"index": "hnsw", "recall": 0.99}, "hnsw"), ({"index": "flat"}, "flat"):
        shop.alter(**change)

        def has_changed(index=index):
            is_done = shop.info().index == index
            assert support.recall(shop.search(queries).ids, table) >= 0.98
            return is_done

        support.eventually(has_changed)
    assert shop.search(queries).plan == "exact"
    shop.alter(index="ivf")
    shop.wait_until_indexed()
    assert (shop.info().index, shop.info().recall) == ("ivf", 0.99)
    assert np.array_equal(shop.get(range(8000)).vectors, rows)


def test_an_index_that_was_planned_before_a_change_is_replaced(local, rng, monkeypatch):
    shop, index = local.create_collection("shop", 24, index="ivf"), Indexer.index
    monkeypatch.setattr(Indexer, "index", lambda *all: shop.alter(index="flat") or index(*all))
    shop.add(support.clustered(rng, 5000, 24)[0])
    shop.wait_until_indexed()
    assert (shop.info().requested_index, shop.info().index) == ("flat", "flat")


def test_a_field_that_changes_type_between_the_parts_of_a_read_loses_no_values(local, monkeypatch):
    shop = local.create_collection("shop", 2)
    shop.upsert([1, 2, 3], ROWS, metadata={"a": [None, 2, 3]})
    monkeypatch.setattr("nearkin._operations.rows._IDS_PER_GET", 1)
    call, retypes = local._transport.call, ["float", "string"]

    def retype_after_each_part(rpc):
        response = call(rpc)
        if rpc.method == "Get" and retypes:
            shop.alter(retype={"a": retypes.pop(0)})
        return response

    monkeypatch.setattr(local._transport, "call", retype_after_each_part)
    assert shop.get([1, 2]).metadata["a"].tolist() == [None, 2.0]
    retypes.append("float")
    with pytest.raises(nearkin.FailedPrecondition, match=r"float.*string.*again"):
        shop.get([2, 3])
