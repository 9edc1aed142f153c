"""Results as tables, and parts of results."""

import json
from datetime import UTC, datetime
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest

import nearkin

MARKUP = "<script>alert('$1 & $2')</script>"
METADATA = {
    "added": [datetime(2026, 5, 1, tzinfo=UTC), None, None],
    "attrs": [{"a": [1]}, "text", None],
    "big": [2**53 + 1, None, 3],
    "cast": [[1], [], None],
    "distance": [0.5, None, 1.5],
    "new": [True, None, False],
    "tags": [["a"], None, []],
    MARKUP: [MARKUP, "", None],
}


@pytest.fixture(scope="module")
def shop():
    with nearkin.open() as client:
        shop = client.create_collection("shop", 2)
        shop.upsert(list("abc"), [[0, 0], [1, 0], [3, 0]], labels=[1, 1, 2], metadata=METADATA)
        yield shop


@pytest.mark.parametrize("export", ["to_pandas", "to_arrow"])
def test_a_table_of_rows_can_be_written_back(shop, local, export):
    rows = shop.get(list("abc"))
    table, copy = getattr(rows, export)(), local.create_collection("copy", 2)
    fields = {name: table[name] for name in METADATA}
    copy.upsert(table["id"], table["vector"], labels=table["label"], metadata=fields)
    assert copy.info().columns == shop.info().columns
    again = copy.get(list("abc"))
    assert {name: [row.metadata[name] for row in again] for name in METADATA} == METADATA
    assert (again.labels.tolist(), again.vectors.tolist()) == ([1, 1, 2], rows.vectors.tolist())
    assert len(getattr(rows[:0], export)()) == 0


def test_a_table_of_hits_has_a_row_for_each_neighbour(shop):
    hits = shop.within([[0, 0], [9, 9], [3, 0]], radius=1.5, fields=["distance"])
    expected = {
        "query": [0, 0, 2],
        "rank": [0, 1, 0],
        "id": ["a", "b", "c"],
        "distance": [0.0, 1.0, 0.0],
        "label": [1, 1, 2],
        "metadata.distance": [0.5, None, 1.5],
    }
    assert hits.to_arrow().to_pydict() == expected
    assert hits.to_pandas().equals(pd.DataFrame(expected))
    assert hits[1:2].to_pandas().shape == (0, 6)


@pytest.mark.parametrize(
    "index", [slice(1, None), slice(None, None, -2), [2, 0, 2], [], [True, False, True]]
)
def test_part_of_a_result_is_the_result_of_that_part(shop, index):
    queries, ids = np.array([[0, 0], [0.9, 0], [2.9, 0]]), np.array(list("abc"))
    picks = np.arange(3)[index]
    hits = shop.within(queries, radius=1, limit=1, fields=["tags"])
    assert list(hits[index]) == [hits[query] for query in picks]
    assert hits[index].truncated.tolist() == hits.truncated[picks].tolist()
    assert (
        shop.get(ids)[index].to_arrow().to_pydict() == shop.get(ids[picks]).to_arrow().to_pydict()
    )
    for vote, arrays in [(shop.classify, ["labels", "probabilities"]), (shop.regress, ["values"])]:
        whole = vote(queries, k=2, explain=True)
        for name in [*arrays, "nearest_distance"]:
            expected = getattr(whole, name)[picks][::-1]
            assert np.array_equal(getattr(whole[index][::-1], name), expected)
        assert list(whole[index].neighbors) == list(whole.neighbors[index])


def test_scores_and_vectors_go_with_their_neighbours(shop):
    hits = shop.search([[0, 0], [3, 0]], k=2, vectors=True, boost=5 * (nearkin.col("big") == 3))
    assert hits.vectors.tolist() == [[[3, 0], [0, 0]], [[3, 0], [1, 0]]]
    assert [(own.score, own.vector.tolist()) for own in hits[0]] == [(-2, [3, 0]), (0, [0, 0])]
    assert hits[1:].to_arrow().select(["score", "vector"]).to_pydict() == {
        "score": [-5, 2],
        "vector": [[3, 0], [1, 0]],
    }


def test_bad_indexes(shop):
    for result in (shop.get(["a"]), shop.search([0, 0]), shop.classify([0, 0], k=1)):
        with pytest.raises(IndexError):
            result[1]
        for index in ("id", (0, 0), 0.5):
            with pytest.raises(nearkin.InvalidArgument, match="a position"):
                result[index]


def test_tables_of_predictions(local, rng):
    shop, points = local.create_collection("line", 1), rng.random((200, 1))
    shop.add(points, labels=np.where(points[:, 0] > 0.5, "high", "low"), metadata={"y": points})
    classes = shop.classify([[0.1], [0.9]], coverage=0.9)
    assert classes.to_arrow().select(["label", "set"]).to_pylist() == [
        {"label": "low", "set": ["low"]},
        {"label": "high", "set": ["high"]},
    ]
    assert classes[1].to_pandas()["set"].tolist() == [["high"]]
    values = shop.regress([[0.1], [0.9]], target="y", coverage=0.9)
    table = values[1:].to_pandas()
    assert table[["lower", "upper"]].values.tolist() == values.intervals[1:].tolist()
    assert table["value"].tolist() == pytest.approx([0.9], abs=0.05)


def test_a_notebook_shows_text_as_text(shop):
    for result in (
        shop.get(["a"] * 30),
        shop.search([0, 0], fields=[MARKUP]),
        shop.classify([0, 0], k=1, target=MARKUP),
    ):
        page = ElementTree.fromstring(result._repr_html_())
        assert MARKUP in [cell.text for cell in page.iter("td")]
        assert page.find(".//script") is None
        assert len(page.findall(".//tbody/tr")) <= 20


def test_dicts_are_ready_for_json(shop):
    rows = shop.search([0, 0], k=3, fields=True, vectors=True).to_dicts()
    assert json.loads(json.dumps(rows, allow_nan=False)) == rows
    columns = {name: [row[name] for row in rows] for name in rows[0]}
    assert columns == METADATA | {
        "query": [0, 0, 0],
        "rank": [0, 1, 2],
        "id": ["a", "b", "c"],
        "distance": [0, 1, 3],
        "label": [1, 1, 2],
        "added": ["2026-05-01T00:00:00.000000Z", None, None],
        "metadata.distance": METADATA["distance"],
        "vector": [[0, 0], [1, 0], [3, 0]],
    }
    votes = shop.classify([3, 0], k=1).to_dicts()
    assert json.dumps(votes) == '[{"label": 2, "confidence": 1.0, "nearest_distance": 0.0}]'
    assert shop.get([]).to_dicts() == []


def test_a_gap_in_a_vector_is_none_in_a_dict(local):
    rows = [[1, np.nan], [2, 3], [4, 5]]
    table = local.create_collection("table", scale=nearkin.Scale.fit(rows))
    assert table.get(table.add(rows)[:1]).to_dicts()[0]["vector"] == [1, None]
