"""`nearkin learn`, and importing, asking and exporting a table."""

import json

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

from nearkin import AlreadyExists, InvalidArgument
from nearkin_server.cli.main import app
from nearkin_server.cli.session import Session


@pytest.fixture
def run(local, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Session, "db", local)
    return lambda line: CliRunner().invoke(app, line.split(), catch_exceptions=False).stdout


@pytest.fixture
def houses(rng, run):
    table = pd.DataFrame(rng.normal(size=(400, 5)).round(3), columns=[*"abcd", "area"])
    table["town"] = rng.choice(["Ayr", "Bath", None], 400)
    table["price"] = (2e5 + 4e4 * table.area + 6e4 * (table.town == "Bath")).astype(int)
    table["sold"] = pd.Timestamp("2026-01-01") + pd.to_timedelta(rng.integers(9, size=400), "D")
    table["owner"] = [f"owner {n}" for n in range(400)]
    table.loc[::9, "a"] = np.nan
    table[:300].to_csv("houses.csv", index_label="row")
    table[300:].drop(columns="owner").to_csv("new.csv", index=False)
    return table


def test_from_a_raw_file_to_predictions(run, local, houses):
    result = json.loads(run("import houses.csv -c houses --label price --learn --json"))
    assert result["columns"]["features"] == [*"abcd", "area", "town", "sold", "owner"]
    assert result["columns"]["metadata"] == ["row"]
    assert set(list(result["learning"]["importance"])[:2]) == {"area", "town"}
    assert local.list_collections() == ["houses"]
    values = np.array([own["value"] for own in json.loads(run("regress new.csv --json"))])
    assert np.allclose(
        values, local.collection("houses").regress(houses[300:].drop(columns="price")).values
    )
    assert np.corrcoef(values, houses.price[300:])[0, 1] > 0.97
    assert json.loads(run("info --json"))["scale"]["learned"]
    with pytest.raises(AlreadyExists, match="new collection"):
        run("import houses.csv -c houses --label price --learn")
    with pytest.raises(InvalidArgument, match="needs labels"):
        run("import houses.csv -c other --learn")
    with pytest.raises(InvalidArgument, match="needs numbers"):
        run("import houses.csv -c other --label town --learn --task regress")
    assert local.list_collections() == ["houses"]


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_a_table_is_exported_as_written_and_read_back(run, local, houses, suffix):
    run("import houses.csv -c a --label price --id row --features a,area,town,sold")
    options = json.loads(run(f"export out.{suffix} -c a --json"))["import_options"]
    written = getattr(pd, f"read_{suffix}")(f"out.{suffix}")
    for name in ("a", "area", "town"):
        assert written[name].dropna().to_dict() == houses[name][:300].dropna().to_dict()
    assert "vector" not in written
    run(f"import out.{suffix} -c b {' '.join(options)}")
    old, new = (local.collection(name).info().scale for name in "ab")
    assert old.encodings == new.encodings
    assert np.allclose([old.mean, old.deviation], [new.mean, new.deviation])
    run("import new.csv -c b --label price --append")
    assert local.collection("b").count() == 400


def test_numbers_take_gaps_only_with_a_scale(run, local, houses):
    with pytest.raises(InvalidArgument, match=r"row 2, column 'a'.*--scale or --learn"):
        run("import houses.csv -c a --label price --id row")
    run("import houses.csv -c a --label price --id row --scale")
    assert local.collection("a").info().feature_names == (*"abcd", "area")
    assert len(json.loads(run("regress new.csv --json"))) == 100
    text = run("learn learned")
    assert "matter most: 'area'" in text and "unseen rows, R² is" in text
