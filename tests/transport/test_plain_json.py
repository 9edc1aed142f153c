"""JSON requests as people write them by hand."""

import json
from datetime import UTC, datetime
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

import numpy as np
import pytest

import nearkin
from nearkin_server.transport.json_messages import TooSlow, from_json
from tests.conftest import collections_on

FIELDS = {"price": "float", "new": "bool", "tags": "list", "attrs": "json", "added": "timestamp"}


@pytest.fixture
def create(server):
    with nearkin.Client(server.address) as client:
        yield from collections_on(client)


@pytest.fixture
def post(server):
    def call(method, collection, **body):
        url = f"{server.url}/nearkin.v1.NearkinService/{method}"
        text = json.dumps({"collection": collection.name, **body}).encode()
        request = Request(url, text, {"Content-Type": "application/json"})
        try:
            with build_opener(ProxyHandler({})).open(request, timeout=60) as answer:
                return json.load(answer)
        except HTTPError as error:
            return json.load(error)

    return call


@pytest.mark.parametrize("size", [3, 300], ids=["on the loop", "in the child"])
def test_plain_lists_are_stored_as_the_sdk_stores_them(create, post, rng, size):
    shop = create(2, dtype="float64", fields=FIELDS)
    ids, vectors = [2**62 + row for row in range(size)], rng.normal(size=(size, 2))
    cells = {
        "price": [4, 2.5, None],
        "new": [True, None, False],
        "tags": [["a", "b"], [], None],
        "attrs": [{"size": 2**60}, None, {}],
        "added": ["2026-05-01T12:00:00.000Z", None, None],
    }
    metadata = {name: own * (size // 3) for name, own in cells.items()}
    rows = {"ids": ids, "vectors": vectors.tolist(), "labels": ["x"] * size, "metadata": metadata}
    assert post("Upsert", shop, rows=rows) == {"count": str(size)}
    stored = shop.get(ids)
    assert np.array_equal(stored.vectors, vectors) and stored.labels.tolist() == ["x"] * size
    cells["added"][0] = datetime(2026, 5, 1, 12, tzinfo=UTC)
    assert {name: [row.metadata[name] for row in stored[-3:]] for name in cells} == cells


def test_a_search_with_a_filter(create, post):
    shop = create(2)
    shop.upsert(list("abcd"), [[0, 0], [1, 0], [2, 0], [9, 0]], metadata={"price": [9, 1, 2, 3]})
    cheap = {"test": {"field": "price", "operator": "lt", "values": 5}}
    known = {"test": {"field": "id", "operator": "IN", "values": ["a", "c", "d"]}}
    for queries, ids, distances in [
        ([0.5, 0], ["c"], [1.5]),
        ([[0, 0], [8, 0]], ["c", "d"], [2, 1]),
    ]:
        found = post("Search", shop, queries=queries, k=1, where={"all": [cheap, known]})
        assert found["neighbors"]["ids"]["strings"] == ids
        assert found["neighbors"]["distances"]["floats"] == distances
    rows = post("Get", shop, ids="b", fields=["price"])["rows"]
    assert rows["metadata"]["price"]["ints"] == ["1"]
    assert post("Delete", shop, ids=[]) == {} and shop.count() == 4


def test_a_raw_record_is_classified(create, post):
    table = {"age": [20, 30, 40, None], "town": ["Ayr", "Ayr", "Bath", "Bath"]}
    people = create(2, scale=nearkin.Scale.fit(table))
    people.add(table, labels=list("abcd"))
    record = {"town": "Bath", "age": None}
    for queries in [[record], {"cells": record}]:
        assert post("Classify", people, queries=queries, k=1)["labels"]["strings"] == ["d"]
    points = create(2)
    points.add({"x": [0, 5], "y": [5, 0]}, labels=["up", "right"])
    votes = post("Classify", points, queries=[{"y": 0, "x": 4}, {"x": 0, "y": 4}], k=1)
    assert votes["labels"]["strings"] == ["right", "up"]


@pytest.mark.parametrize(
    ("method", "body", "words"),
    [
        ("Upsert", {"rows": [{"id": 1}]}, "rows must be an object with some of ids, vectors"),
        ("Search", {"recall": True}, "recall must be a number, not True"),
        ("Search", {"queries": {"values": [1, True]}}, "queries.values[1] must be a number"),
        ("Get", {"missing": True}, "missing must be text, not True"),
        ("Get", {"missing": 2.5}, "missing must be text, not 2.5"),
        ("Upsert", {"rows": {"metadata": [{}]}}, "rows.metadata must be an object with a value"),
        ("Upsert", {"rows": {"vectors": [[1, 2], [3]]}}, "rows.vectors: row 1 has 1 dimensions"),
        ("Upsert", {"rows": {"ids": {"ints": [1, None]}}}, "ints[1] must be a number, not null"),
        ("Search", {"queries": {"values": [[1]]}}, "queries.values[0] must be a number, not [1]"),
        ("Search", {"queries": "shoes"}, "queries must be a list, or an object"),
        ("Search", {"vector": [1, 2]}, 'no field named "vector"; it has collection, queries'),
        ("Search", {"fields": "price"}, "fields must be a list, not 'price'"),
        ("Search", {"exclude": []}, "exclude must be an object with some of ids, counts"),
        ("Search", {}, "the request has no queries"),
        ("Classify", {}, "the request has no queries"),
        ("Delete", {"where": "price < 5"}, "where must be an object with some of test, all"),
        ("Delete", {"where": {"test": {"operator": "<"}}}, "test.operator must be one of 'eq'"),
    ],
)
def test_an_error_names_the_place_and_the_shape(create, post, method, body, words):
    error = post(method, create(2), **body)
    assert error["code"] == "invalid_argument" and words in error["message"]


def test_only_a_lone_vector_may_be_long_on_the_event_loop():
    def convert(**body):
        return from_json("nearkin.v1.SearchRequest", json.dumps(body).encode(), quickly=True)

    vector = [0.1] * 2000
    assert convert(queries=vector) == convert(queries={"doubles": vector})
    with pytest.raises(TooSlow):
        convert(exclude={"ids": vector})


def test_a_null_for_a_list_of_json_values_is_no_value(create, post):
    shop = create(1)
    shop.add([[0], [1]])
    answer = post("Similar", shop, ids={"ints": [0], "jsons": None}, k=1)
    assert answer["neighbors"]["ids"]["ints"] == ["1"]
