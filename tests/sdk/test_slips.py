"""Slips that are easy to make, and that would otherwise go unnoticed or unexplained."""

import pandas as pd
import pytest

import nearkin
from nearkin import InvalidArgument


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
