"""Every type of field, and every way to write and read fields, through each client."""

import uuid
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest

from nearkin import FailedPrecondition, InvalidArgument, col

NOON = datetime(2026, 5, 1, 12, 0, 0, 7, UTC)
CELLS = {
    "added": [NOON, None, datetime.min.replace(tzinfo=UTC), datetime.max.replace(tzinfo=UTC)],
    "attrs": [{"size": {"eu": 2**63 - 1}, "é": [1.5, None]}, "plain", None, []],
    "cast": [[2**63 - 1, -1], [], [3], None],
}


def fields_of(rows):
    return [row.metadata for row in rows]


def test_each_type_comes_back_as_written(create):
    shop = create(1)
    # A few rows and many are logged and stored in different ways.
    for copies in (1, 300):
        metadata = {name: cells * copies for name, cells in CELLS.items()}
        ids = shop.add(np.arange(4 * copies)[:, None], metadata=metadata)
        expected = [{name: CELLS[name][row] for name in CELLS} for row in range(4)]
        assert fields_of(shop.get(ids)) == expected * copies
    shop.update([0, 5], metadata={name: [cells[3], cells[0]] for name, cells in CELLS.items()})
    shop.optimize()
    assert fields_of(shop.get([0, 5, 6])) == [expected[3], expected[0], expected[2]]
    assert shop.search([1196], k=1, fields=list(CELLS))[0][0].metadata == expected[0]
    types = {"id": "int", "added": "timestamp", "attrs": "json", "cast": "int_list"}
    assert shop.info().columns == types
    added = shop.get([5, 1]).metadata["added"]
    assert (added.dtype, added.tolist()) == ("M8[us]", [NOON.replace(tzinfo=None), None])


def test_values_match_themselves(create):
    shop, ids = create(1), [uuid.UUID(int=1), uuid.UUID(int=2**127)]
    values = {
        "stars": np.float32([4.2, 4.1]),
        "price": [Decimal("19.99"), Decimal("4.35")],
        "day": [date(2026, 5, 1), date(2026, 5, 2)],
        "owner": ids,
    }
    shop.upsert(ids, [[0], [1]], metadata=values)
    assert shop.get(ids).ids.tolist() == list(map(str, ids))
    for name, cells in values.items():
        assert shop.count(col(name) == cells[0]) == 1
    assert shop.count((col("stars") >= 4.2) & (col("price") == 19.99)) == 1


def test_a_field_reads_values_as_its_own_type(create):
    shop = create(1, fields={"at": "timestamp", "any": "json", "cast": "int_list"})
    tokyo = NOON.astimezone(timezone(timedelta(hours=9)))
    texts = [tokyo.isoformat(), "2026-05-01 12:00:00.000007"]
    shop.upsert([1, 2], [[1], [2]], metadata={"at": texts, "any": ["{}", "7"], "cast": [[], []]})
    assert fields_of(shop.get([1, 2])) == [
        {"at": NOON, "any": "{}", "cast": []},
        {"at": NOON, "any": "7", "cast": []},
    ]
    for name, cells, message in [
        ("at", [texts[0], "May 1"], "row 1 has 'May 1'"),
        ("at", [None, 1777636800], "row 1 has 1777636800"),
        ("cast", [[1], [2, "x"]], r"row 1 has \[2, 'x'\]"),
        ("cast", [[], ["x"]], r"row 1 has \['x'\]"),
        ("cast", [1, 2], "row 0 has 1"),
    ]:
        with pytest.raises(InvalidArgument, match=f"'{name}'.*{message}"):
            shop.update([1, 2], metadata={name: cells})
    for label in (NOON, {"a": 1}, [1, 2]):
        with pytest.raises(InvalidArgument, match="labels must be"):
            shop.update([1], labels=[label])


def test_a_list_of_one_for_a_single_id_leaves_the_type_open(create):
    shop = create(1)
    shop.upsert(1, [1], metadata={"tags": ["sale"], "cast": [7], "brand": ["acme"]})
    assert fields_of(shop.get(1)) == [{"tags": "sale", "cast": 7, "brand": "acme"}]
    shop.upsert(2, [2], metadata={"tags": ["new", "red"], "cast": [8, 9]})
    shop.upsert(3, [3], metadata={"tags": ["old"], "cast": []})
    rows = shop.get([1, 2, 3]).metadata
    assert rows["tags"].tolist() == [["sale"], ["new", "red"], ["old"]]
    assert rows["cast"].tolist() == [[7], [8, 9], []]
    assert shop.count(col("tags").contains("sale")) == 1
    # Once several rows have come together, the field is known to hold text.
    shop.update([2, 3], metadata={"brand": ["b", "c"]})
    with pytest.raises(InvalidArgument, match=r"'brand'] holds string values"):
        shop.update(1, metadata={"brand": ["a", "b"]})
    with pytest.raises(InvalidArgument, match=r"'tags'] has 2 rows"):
        shop.update([1], metadata={"tags": ["a", "b"]})


@pytest.mark.parametrize(("items", "type"), [([1], "int_list"), ([{"a": 1}], "json")])
def test_empty_lists_leave_the_type_open(create, items, type):
    shop = create(1)
    shop.add([[0], [1]], metadata={"open": [[], None], "text": [[], ["a"]]})
    shop.update([1], metadata={"open": [items]})
    assert shop.get([0, 1]).metadata["open"].tolist() == [[], items]
    assert shop.info().columns["open"] == type
    with pytest.raises(InvalidArgument, match="holds list values"):
        shop.update([1], metadata={"text": [items]})


def test_a_lone_value_goes_to_every_row(create):
    shop = create(1)
    lone = {"on": True, "at": NOON, "attrs": {"a": 1}, "note": "new"}
    ids = shop.add([[0], [1], [2]], labels="x", metadata=lone)
    assert shop.update({0, 2}, metadata={"note": None}) == 2
    assert fields_of(shop.get(ids)) == [lone | {"note": None}, lone, lone | {"note": None}]
    assert shop.get(ids).labels.tolist() == ["x"] * 3
    with pytest.raises(InvalidArgument, match="has 1 rows"):
        shop.update(ids, metadata={"note": ["one"]})


def test_update_by_a_filter(create):
    shop = create(1)
    shop.add(np.zeros((4, 1)), metadata={"brand": ["x", "y", "x", None], "price": [1, 2, 3, 4]})
    cells = {"tags": ["sale"], "price": None}
    assert shop.update(where=col("brand") == "x", labels=1, metadata=cells) == 2
    assert shop.update(where=col("brand") == "z", metadata=cells) == 0
    rows = shop.get(range(4))
    assert rows.labels.tolist() == [1, None, 1, None]
    assert rows.metadata["tags"].tolist() == [["sale"], None, ["sale"], None]
    assert rows.metadata["price"].tolist() == [None, 2, None, 4]
    for bad in ({"labels": [1, 2]}, {"metadata": [cells]}, {"ids": [1], "labels": 1}, {}):
        with pytest.raises(InvalidArgument):
            shop.update(where=col("brand") == "x", **bad)


def test_replace_drops_what_it_does_not_name(create):
    shop = create(1)
    shop.upsert([1, 2], [[1], [2]], labels="x", metadata={"a": [1, 2], "b": [3, 4]})
    shop.upsert([1, 3], [[1], [3]], metadata=[{"a": 5}, {"b": 6}], replace=True)
    rows = shop.get([1, 2, 3])
    assert rows.labels.tolist() == [None, "x", None]
    assert fields_of(rows) == [{"a": 5, "b": None}, {"a": 2, "b": 4}, {"a": None, "b": 6}]


def test_each_record_keeps_what_it_does_not_name(create):
    shop = create(1)
    shop.upsert([1, 2], [[1], [2]], metadata=[{"a": 1, "b": "x"}, {"a": 2, "b": "y"}])
    records = [{"b": "lost"}, {"b": None}, {"c": True}, {"a": 0.5}]
    shop.upsert([1, 2, 3, 1], np.zeros((4, 1)), metadata=records)
    assert shop.update([9, 3, 2], metadata=[{}, {"a": 3}, {"c": False}], missing="skip") == 2
    assert fields_of(shop.get([1, 2, 3])) == [
        {"a": 0.5, "b": "x", "c": None},
        {"a": 2.0, "b": None, "c": False},
        {"a": 3.0, "b": None, "c": True},
    ]


def test_reading_some_fields(create):
    shop = create(2)
    assert len(shop.get([1], fields=["price"], missing="skip")) == 0
    table = pd.DataFrame({"id": range(20), "price": np.arange(20) / 2, "title": ["t"] * 20})
    shop.upsert(table["id"], np.ones((20, 2)), labels=7, metadata=table)
    rows = shop.get(range(20), fields=["price"], vectors=False)
    assert rows.to_pandas().equals(table[["id"]].assign(label=7, price=table["price"]))
    with pytest.raises(FailedPrecondition, match="vectors=False"):
        _ = rows.vectors
    pages = list(shop.scan(col("price") < 5, fields="title", vectors=False, page_size=6))
    assert [page.to_arrow().shape for page in pages] == [(6, 3), (4, 3)]
    bare = shop.get([3], fields=[])
    assert (bare.metadata, bare.vectors.tolist()) == ({}, [[1, 1]])
    with pytest.raises(InvalidArgument, match="no field is named 'cost'"):
        shop.get([3], fields="cost")
