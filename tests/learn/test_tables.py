"""Collections whose rows are raw tables."""

import json
import urllib.request
from datetime import UTC, datetime

import numpy as np
import pandas as pd
import pytest

import nearkin
from nearkin import InvalidArgument, Scale, col
from tests import support


def customers(rng, size):
    return pd.DataFrame(
        {
            "age": rng.integers(18, 80, size),
            "income": np.where(rng.random(size) < 0.2, np.nan, rng.normal(3e4, 9e3, size)),
            "town": rng.choice(["Ayr", "Bath", "Cork", None], size),
            "owns": rng.random(size) < 0.4,
            "joined": pd.Timestamp("2026-03-01")
            + pd.to_timedelta(rng.integers(10, size=size), "D"),
            "name": [f"person {n}" for n in rng.permutation(size)],
        }
    )


def encoded(rows, fitted):
    """What the documented encoding comes to, in pandas."""

    def numbers(table):
        days = (table.joined - pd.Timestamp("2026-01-01")).dt.days
        return pd.concat([table[["age", "income", "owns"]].astype(float), days], axis=1)

    scaled = (numbers(rows) - numbers(fitted).mean()) / numbers(fitted).std(ddof=0)
    towns = [rows.town == town for town in ("Ayr", "Bath", "Cork")]
    return np.column_stack([scaled.fillna(0), *towns, rows.town.isna(), rows.income.isna()]) * 1.0


def test_a_table_is_searched_by_its_encoding_and_read_as_written(create, rng):
    table, queries = customers(rng, 200), customers(rng, 30)
    queries.loc[:5, "town"] = "Derry"
    shop = create(None, scale=Scale.fit(table))
    shop.add(table, labels=table.age > 50, metadata={"seen": 1})
    info = shop.info()
    assert (info.dim, info.scale.searched_dim, info.scale) == (6, 9, Scale.fit(table))

    distances = support.nearest(encoded(queries, table), encoded(table, table), 5)[1]
    records = json.loads(queries.drop(columns="name").to_json(orient="records", date_format="iso"))
    for form in (queries, queries[queries.columns[::-1]], records):
        assert np.allclose(shop.search(form, k=5).distances, distances, atol=1e-5)
    assert np.allclose(shop.search(records[0], k=5).distances, distances[:1], atol=1e-5)

    rows = shop.get(range(200))
    read = rows.to_pandas()[table.columns]
    assert read.name.tolist() == table.name.tolist()
    assert rows.metadata["town"].tolist() == [None if pd.isna(t) else t for t in table.town]
    assert np.array_equal(rows.metadata["joined"], table.joined)
    assert np.array_equal(read.income.astype(float), table.income, equal_nan=True)
    assert (rows.metadata["age"].dtype, rows.metadata["owns"].dtype) == (np.int64, bool)
    assert shop.count(col("town") == "Ayr") == (table.town == "Ayr").sum()

    voters = shop.classify(table[7:8], explain=True).neighbors
    assert voters[0][0].metadata["name"] == table.name[7]
    own = shop.search(table[:3], k=4)
    assert own.distances[:, 0].tolist() == [0, 0, 0]
    assert np.array_equal(shop.similar([0, 1, 2], k=3).ids, own.ids[:, 1:])
    assert np.array_equal(shop.search(rows.vectors[:3], k=4).ids, own.ids)
    assert np.array_equal(shop.recommend(positive=table[:1], k=4).ids, own.ids[:1])
    assert np.array_equal(shop.recommend_batch([table[:1], table[1:2]], k=4).ids, own.ids[:2])

    shop.upsert([0], records[0] | {"name": "newcomer", "age": 30.5})
    assert shop.get([0]).metadata["town"].tolist() == ["Derry"]
    assert shop.search(records[0] | {"age": 30.5}, k=1).distances.tolist() == [[0]]


def test_what_a_table_refuses(local, rng):
    table = customers(rng, 50)
    shop = local.create_collection("shop", scale=Scale.fit(table))
    shop.add(table)
    for call, message in [
        (lambda: shop.search(table.drop(columns="town")), r"\['town'\] are missing"),
        (lambda: shop.search(table.assign(twon="Ayr")), r"\['twon'\] are unknown"),
        (lambda: shop.search(table.assign(age="old")), "row 0 has 'old'"),
        (lambda: shop.search(table.assign(town=3)), "holds string values"),
        (lambda: shop.add(table.drop(columns="name")), r"\['name'\] are missing"),
        (lambda: shop.add(np.zeros((1, 6))), "need the named columns"),
        (lambda: shop.add(table, metadata={"town": "Ayr"}), "cannot be metadata too"),
        (lambda: shop.update([0], metadata={"town": "Ayr"}), "upsert the whole row"),
        (lambda: shop.update(where=col("age") > 1, metadata={"age": 3}), "upsert the whole row"),
        (lambda: shop.evaluate(target="town"), "cannot be the target"),
        (lambda: shop.audit(target="age"), "cannot be the target"),
        (lambda: shop.learn("new", target="town"), "cannot be the target"),
        (lambda: shop.alter(drop=["town"]), "one of the table's features"),
        (lambda: local.create_collection("a", scale=Scale.fit(table), dtype="int8"), "float64"),
        (lambda: local.create_collection("a", 6).add(table), "must be real numbers"),
        (lambda: local.create_collection("b"), "needs dim"),
        (lambda: Scale.fit(table[["name"]]), "names or ids"),
        (lambda: Scale.fit(table.assign(label=1)), "pass that as labels"),
    ]:
        with pytest.raises(InvalidArgument, match=message):
            call()
    assert shop.count() == 50


def test_numbers_with_gaps_stay_a_matrix(create, rng):
    rows = np.where(rng.random((60, 3)) < [0, 0.3, 0], np.nan, rng.normal(size=(60, 3)))
    frame = pd.DataFrame(rows, columns=["z", "y", "x"])
    shop = create(None, scale=Scale.fit(rows), dtype="float64")
    shop.add(frame)
    assert np.array_equal(shop.get(range(60)).vectors, rows, equal_nan=True)
    scaled = np.nan_to_num((rows - np.nanmean(rows, axis=0)) / np.nanstd(rows, axis=0))
    points = np.c_[scaled, np.isnan(rows[:, 1])]
    assert np.array_equal(shop.search(rows, k=3).ids, support.nearest(points, points, 3)[0])
    assert shop.search([np.nan, 0, 0], k=1).ids.shape == (1, 1)
    with pytest.raises(InvalidArgument, match="row 0, column 2 is inf"):
        shop.add([0, np.nan, np.inf])


def test_pages_give_the_encoding_of_the_whole(rng):
    table = customers(rng, 300).sort_values("income", na_position="first")
    table["joined"] += pd.to_timedelta(rng.integers(10**7, size=300), "s")
    whole, paged = Scale.fit(table), Scale.fit_pages([table[:7], table[7:200], table[200:]])
    assert whole.encodings == paged.encodings
    assert whole.encodings[4].periods == (86_400, 604_800)
    assert np.allclose(whole.transform(table), paged.transform(table), atol=1e-6)


def test_many_distinct_texts_make_few_features(rng):
    common = rng.zipf(1.3, 50_000).astype(str)
    with pytest.warns(UserWarning, match="column 'word' is text"):
        scale = Scale.fit({"id_like": np.arange(50_000).astype(str), "word": common})
    assert [len(own.categories) for own in scale.encodings] == [0, 64]


def test_a_record_is_sent_as_json(server, rng):
    table = customers(rng, 50)
    with nearkin.Client(server.url) as db:
        shop = db.create_collection("json-table", scale=Scale.fit(table))
        shop.add(table, labels=table.owns * 1)
        cells = {
            "age": {"ints": [40]},
            "income": {"present": [False]},
            "town": {"strings": ["Ayr"]},
            "owns": {"bools": [True]},
            "joined": {"strings": ["2026-03-04"]},
        }
        body = json.dumps({"collection": shop.name, "queries": {"cells": cells}}).encode()
        request = urllib.request.Request(
            f"{server.url}/nearkin.v1.NearkinService/Search",
            body,
            {"Content-Type": "application/json"},
        )
        with urllib.request.urlopen(request) as response:
            found = json.load(response)["neighbors"]["ids"]["ints"]
        record = {"age": 40, "income": None, "town": "Ayr", "owns": True}
        hits = shop.search(record | {"joined": datetime(2026, 3, 4, tzinfo=UTC)})
        assert list(map(int, found)) == hits.ids[0].tolist()
        db.drop_collection(shop.name)


def test_dates_that_are_still_text_are_fitted_as_dates(rng):
    table = customers(rng, 200)
    as_read = table.assign(joined=table.joined.dt.strftime("%Y-%m-%d"))
    assert Scale.fit(as_read) == Scale.fit(table)
    assert np.array_equal(Scale.fit(as_read).transform(as_read), Scale.fit(table).transform(table))
    for odd in ("2026-13-45", "20260304"):
        as_read.loc[7, "joined"] = odd
        assert Scale.fit(as_read).fields["joined"] == "string"
