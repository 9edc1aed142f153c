"""Slips that are easy to make, and that would otherwise go unnoticed or unexplained."""

import numpy as np
import pandas as pd
import pytest

import nearkin
from nearkin import InvalidArgument
from nearkin.core.rpc import Rpc
from nearkin.v1.rows_pb2 import AddRequest


@pytest.mark.parametrize("address", ["http://localhost:7465", "localhost:7464", "127.0.0.1:7464"])
def test_an_address_is_not_opened_as_a_directory(tmp_path, monkeypatch, address):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InvalidArgument, match=r"use nearkin\.Client"):
        nearkin.open(address)
    assert not list(tmp_path.iterdir())


def test_the_name_of_a_column_is_not_a_label(local):
    shop, table = local.create_collection("shop", 2), pd.DataFrame({"x": [1, 2], "sold": [0, 1]})
    with pytest.raises(InvalidArgument, match=r"labels=table\['sold'\]"):
        shop.add(table, labels="sold")
    with pytest.raises(InvalidArgument, match="the name of a column"):
        shop.upsert([1, 2], table.to_numpy(), labels="sold", metadata=table)
    shop.add(table, labels="label")
    assert next(shop.scan()).labels.tolist() == ["label", "label"]
    with pytest.raises(InvalidArgument, match=r"'s: \['sku'\] are unknown; leave those columns"):
        shop.search(table.assign(sku=7))


def test_a_query_that_a_result_lacks(local):
    shop = local.create_collection("shop", 1)
    shop.upsert([1, 2], [[0], [1]])
    with pytest.raises(IndexError, match="unknown ids were skipped"):
        shop.similar(9, missing="skip")[0]
    with pytest.raises(IndexError, match=r"query 1, but the number of queries is 1$"):
        shop.search([0])[1]
    assert shop.search([0])[-1][0].id == 1


@pytest.mark.parametrize("form", ["1.2{},99 €", "${}", "{}%", "{}", "01/02/20{}"])
def test_fitting_warns_of_numbers_and_dates_that_are_still_text(form):
    texts = [*map(form.format, range(10, 60)), "-", None]
    with pytest.warns(UserWarning, match="column 'fee' is text, such as"):
        nearkin.Scale.fit({"x": range(52), "fee": texts})


@pytest.mark.filterwarnings("error")
def test_codes_and_few_grades_are_fitted_without_a_warning():
    table = {
        "postcode": [f"{997 * n:05}" for n in range(60)],
        "sku": [f"K-{n}" for n in range(60)],
        "grade": ["1.5", "2.5", "3"] * 20,
    }
    encodings = nearkin.Scale.fit(table).encodings
    assert [own.categories for own in encodings] == [(), (), ("1.5", "2.5", "3")]


@pytest.mark.filterwarnings("error")
def test_classifying_amounts_warns(local):
    shop, rows = local.create_collection("shop", 1), np.arange(30.0)
    shop.add(rows[:, None], labels=rows + 0.99, metadata={"stars": rows % 9 / 2, "code": rows})
    with pytest.warns(UserWarning, match="30 distinct numbers .* use regress"):
        shop.classify([3], k=1)
    assert shop.classify([3], k=1, target="stars").labels.tolist() == [1.5]
    assert shop.classify([3], k=1, target="code").labels.tolist() == [3]


def test_text_that_came_as_json_is_refused_as_such(local):
    shop = local.create_collection("shop", 1, fields={"town": "string"})
    rows = {"vectors": {"values": [0]}, "metadata": {"town": {"json_texts": ['"Bath"']}}}
    with pytest.raises(InvalidArgument, match="has 'Bath' in a column of JSON values"):
        local.call(Rpc("Add", AddRequest(collection=shop.name, rows=rows)))
