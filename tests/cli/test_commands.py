import subprocess
from pathlib import Path

import pandas as pd
import pytest

import nearkin
from nearkin import FailedPrecondition, InvalidArgument
from nearkin_server.cli.launch import COMMAND
from nearkin_server.cli.where import parse_where


def test_search_and_recommend(run, iris):
    hits = run("search", "--vector", "5.1,3.5,1.4,0.2", "-k", 2, "--where", "id > 0")
    assert [(hit["query"], hit["id"], hit["label"]) for hit in hits] == [
        (1, 17, "setosa"),
        (1, 4, "setosa"),
    ]
    assert len(run("search", "iris.csv", "-k", 4)) == 600
    assert run("search", "iris.csv", "-k", 4, text=True).count("\n") == 601
    varied = run("recommend", "--positive", "0,1", "--negative", 100, "--group-by", "label")
    assert [hit["label"] for hit in varied] == ["setosa", "versicolor", "virginica"]


def test_predictions_go_to_a_file(run, iris):
    run("classify", "iris.csv", "--coverage", 0.95, "-o", "labels.parquet")
    labels = pd.read_parquet("labels.parquet")
    assert (labels.label == iris.species).mean() > 0.95
    assert labels["set"][0].tolist() == ["setosa"]
    width = "petal width (cm)"
    run("import", "iris.csv", "-c", "widths", "--label", width)
    run("regress", "iris.csv", "-c", "widths", "--coverage", 0.9, "-o", "widths.csv")
    widths = pd.read_csv("widths.csv")
    assert iris[width].between(widths.low, widths.high).mean() >= 0.9
    iris.drop(columns=width).to_csv("short.csv", index=False)
    with pytest.raises(InvalidArgument, match="no column 'petal width"):
        run("classify", "short.csv", "-c", "iris")


def test_reports(run, iris):
    report = run("evaluate", "iris", "--apply", "--plot", "iris.png")
    assert (report["score"] > 0.94, len(report["confusion"])) == (True, 3)
    assert Path("iris.png").read_bytes().startswith(b"\x89PNG")
    assert f"k={report['k']}" in run("evaluate", text=True)
    run("import", "iris.csv", "-c", "widths", "--label", "petal width (cm)")
    assert run("evaluate", "widths", "--plot", "widths.svg")["r2"] > 0.9
    assert {101, 142} <= set(run("audit", "iris")["duplicates"]["ids"])
    assert "Suspect labels" in run("audit", "iris", text=True)
    assert run("optimize", "iris")["index"] == "flat"
    assert "sepal length" in run("info", "iris", text=True)


def test_dropping_needs_consent(run, iris):
    with pytest.raises(FailedPrecondition, match="--yes"):
        run("drop", "iris")
    run("drop", "iris", "--yes")
    assert run("list") == []


def test_text_reaches_the_terminal_as_text(run):
    with nearkin.open("data") as db:
        db.create_collection("[red]a", 1).add([1], labels=["\x1b[2J[/b]:smile:"])
    assert "\\x1b[2J[/b]:smile:" in run("search", "--vector", 1, text=True)
    assert "[red]a" in run("list", text=True)


def test_a_mistake_gives_one_line_and_a_status(server):
    command = [*COMMAND, "info", "nothing", "--server", server.address]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (1, "error: no collection is named 'nothing'\n")


@pytest.mark.parametrize(
    ("text", "ids"),
    [
        ("price < 50 and brand in ['a', 'b']", [0]),
        ("-1 < price <= 60 or not sold", [0, 1]),
        ("price is None", [2]),
        ("'x' in tags and col('brand') != 'a'", [1]),
        ("brand not in ('a',) and sold == true", [2]),
    ],
)
def test_where_becomes_a_filter(local, text, ids):
    shop = local.create_collection("shop", 1)
    cells = {"price": [10, 60, None], "brand": list("abc"), "sold": [True, False, True]}
    shop.add([[0]] * 3, metadata=cells | {"tags": [["x"], ["x"], []]})
    assert next(shop.scan(parse_where(text))).ids.tolist() == ids


@pytest.mark.parametrize(
    "text",
    ["open('ran', 'w') == 1", "price = 1", "a == b", "1 < 2", "a ** 2 > 2", "not " * 9000 + "a"],
)
def test_where_is_never_run(run, text):
    with pytest.raises(InvalidArgument, match="--where"):
        parse_where(text)
    assert not Path("ran").exists()
