from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import nearkin
from nearkin import FailedPrecondition, InvalidArgument
from nearkin_server.cli.tables import table as tables
from nearkin_server.cli.tables.formats.source import Source
from nearkin_server.cli.tables.options import ReadOptions
from nearkin_server.cli.tables.readers import open_table


def csv(table, **options):
    return table.to_csv(index=False, **options)


SAVED_AS = {
    "clean": csv,
    "semicolons": lambda t: csv(t, sep=";"),
    "tabs": lambda t: csv(t, sep="\t"),
    "decimal commas": lambda t: csv(t, sep=";", decimal=","),
    "quoted decimal commas": lambda t: csv(t, decimal=","),
    "byte-order mark": lambda t: "\ufeff" + csv(t),
    "CRLF": lambda t: csv(t, lineterminator="\r\n"),
    "blank rows": lambda t: "\n" + csv(t).replace("\n", "\n\n,,,,\n  \n", 3),
    "title": lambda t: "Measurements, spring\n\n" + csv(t),
    "padded title": lambda t: "Measurements" + "," * (t.shape[1] - 1) + "\n" + csv(t),
    "padding": lambda t: csv(t).replace(",", " , "),
    "upper case": lambda t: csv(t.rename(columns=str.upper)),
    "reordered": lambda t: csv(t[t.columns[::-1]]),
    "trailing separators": lambda t: csv(t).replace("\n", ",\n"),
}


@pytest.mark.parametrize("how", SAVED_AS)
def test_a_file_as_people_save_it_predicts_like_a_clean_one(run, table, how):
    Path("clean.csv").write_text(csv(table))
    Path("saved.CSV").write_bytes(SAVED_AS[how](table).encode())
    rows, labels = table.drop(columns="species"), table.species
    peer = make_pipeline(StandardScaler(), KNeighborsClassifier(1)).fit(rows[::2], labels[::2])
    Path("half.csv").write_bytes(SAVED_AS[how](table[::2]).encode())
    run("import", "half.csv", "-c", "t", "--label", "species", "--scale")
    for queries in ("clean.csv", "saved.CSV"):
        predicted = [row["label"] for row in run("classify", queries, "-k", 1)]
        assert predicted == peer.predict(rows).tolist()


def test_a_pandas_index_stops_the_import_until_it_is_settled(run, table):
    table.sample(frac=1, random_state=0).to_csv("t.csv")
    with pytest.raises(InvalidArgument, match="'Unnamed: 0' looks like an id"):
        run("import", "t.csv", "-c", "t")
    assert run("list") == []
    for number, flag in enumerate(["--id", "--ignore"]):
        result = run("import", "t.csv", "-c", number, flag, "Unnamed: 0")
        assert (result["dim"], result["columns"]["metadata"]) == (table.shape[1] - 1, ["species"])
    assert (
        run("import", "t.csv", "-c", "two", "--features", ",".join(table.columns[:2]))["dim"] == 2
    )


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        ("a,b\n1.5,2\n\n3,n/a\n", [], "row 4, column 'b': it holds 'n/a'"),
        ("a,b\n1.5,2\n#N/A,4\n", [], "row 3, column 'a': it holds '#N/A'"),
        ("a,b\n1.5,2\n3,\n", [], "row 3, column 'b': it is empty"),
        ("a,b\n1.5,2\n3,oops\n4,5\n", [], "row 3, column 'b': it holds 'oops'"),
        ("a,b\n1.5,2 kg\n3,4 kg\n", [], "row 2, column 'b'"),
        ("a,b\n1.5,2\n3,1e999\n", [], "row 3, column 'b'"),
        ("a,b\n1,2\n3,4,5\n6,7\n", [], "row 3 has 3 cells"),
        ("a;b\n1,234;2\n3,000;4\n", [], "decimals or thousands"),
        ("a;b\n1,5;2,5\n3.5;4,5\n", [], "row 3, column 'a'"),
        ("a,a\n1,2\n", [], "2 columns named 'a'"),
        ("n,a\n1,5\n2,7\n3,1\n4,9\n", [], "'n' looks like an id"),
        ("id,a\n7,5\n8,7\n7,1\n", ["--id", "id"], "row 4, column 'id'.*row 2"),
        ("id,a\n7,5\n,7\n", ["--id", "id"], "row 3, column 'id': it is empty"),
        ("a,b\n1,2\n0,0\n", ["--metric", "cosine"], "row 3 is zero"),
        ("a,b\n1,2\n", ["--label", "c"], "no column 'c'; it has 'a', 'b'"),
        ("a,b\n", [], "no rows"),
        ("", [], "no rows"),
        ("a,b\n1,é\n".encode("latin-1"), [], "not UTF-8"),
        ("1,x\n2,3\n4,5\n", [], "--header or --no-header"),
    ],
)
def test_a_fault_is_named_before_anything_is_stored(run, text, flags, message):
    Path("t.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    nearkin.open("data").close()
    with pytest.raises(InvalidArgument, match=message):
        run("import", "t.csv", "-c", "t", *flags)
    assert run("list") == []


def test_a_file_is_read_in_pages_and_judged_on_all_of_them(run, monkeypatch, rng):
    monkeypatch.setattr(tables, "PAGE_BYTES", 1000)
    table = pd.DataFrame({"x": rng.integers(99, size=900), "zip": "12345", "note": None})
    table = table.astype(object)
    table.loc[899] = [1700000001.5, "00123", "late"]
    table.to_csv("t.csv", index=False)
    assert len(list(open_table(Source(Path("t.csv"), ReadOptions())).pages())) > 5
    assert run("import", "t.csv", "-c", "t", "--metadata", "zip")["dtype"] == "float64"
    with nearkin.open("data") as db:
        rows = db.collection("t").get(range(900))
    assert rows.vectors[:, 0].tolist() == table.x.tolist()
    assert (rows.metadata["zip"][-1], rows.metadata["note"][-1]) == ("00123", "late")


def test_without_ids_nothing_is_overwritten(run, iris):
    with pytest.raises(FailedPrecondition, match="--append"):
        run("import", "iris.csv", "-c", "iris", "--label", "species")
    iris[iris.columns[::-1]].rename(columns=str.upper).to_csv("more.csv", index=False)
    run("import", "more.csv", "-c", "iris", "--label", "species", "--append")
    assert (run("info")["rows"], run("info")["dtype"]) == (300, "float32")
    assert [row["distance"] for row in run("search", "--like", 0, "-k", 1)] == [0]


@pytest.mark.parametrize("text", ["a,5.1,3.5\nb,4.9,3.0\n", 'a,"[1, 2]"\nb,"[3, 4]"\n'])
def test_a_file_without_a_header_keeps_its_first_row(run, text):
    Path("t.csv").write_text(text)
    assert run("import", "t.csv", "-c", "t", "--label", "column 1")["rows"] == 2


@pytest.mark.parametrize("cells", [["007", "7.0"], ["8.0", "08.0"], ["8.45", "008.45"]])
def test_leading_zeros_keep_ids_and_labels_apart_but_not_features(run, cells):
    Path("t.csv").write_text("id,kind,x\n" + "".join(f"{c},{c},{c}\n" for c in cells))
    run("import", "t.csv", "-c", "t", "--id", "id", "--label", "kind")
    with nearkin.open("data") as db:
        rows = db.collection("t").get(cells)
    assert rows.labels.tolist() == cells
    np.testing.assert_allclose(rows.vectors[:, 0], list(map(float, cells)))


@pytest.mark.parametrize("suffix", ["parquet", "jsonl"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("ids", [[2**53 + 1, -1, 0], ["007", "", "2024-01-01"]])
def test_export_then_import_returns_every_value(run, rng, suffix, dtype, ids):
    metadata = {
        "price": [1.0, None, 0.1],
        "count": [None, 2**62 + 1, 3],
        "sold": [True, False, None],
        "vector": ["=1+1", 'é\n"', None],
        "tags": [[], ["a", "b"], None],
        "unused": [None] * 3,
    }
    with nearkin.open("data") as db:
        vectors = rng.normal(size=(3, 5))
        db.create_collection("a", 5, dtype=dtype).upsert(
            ids, vectors, labels=["1", None, "x"], metadata=metadata
        )
        run("export", f"a.{suffix}")
        run("import", f"a.{suffix}", "-c", "b", "--id", "id")
        before, after = (db.collection(name).get(ids) for name in "ab")
        assert db.collection("a").info().columns == db.collection("b").info().columns
    assert before.vectors.tobytes() == after.vectors.tobytes()
    assert after.labels.tolist() == ["1", None, "x"]
    assert {name: cells.tolist() for name, cells in after.metadata.items()} == metadata


@pytest.mark.parametrize("suffix", ["npy", "npz", "fvecs", "csv", "tsv"])
def test_vectors_survive_every_format(run, monkeypatch, rng, suffix):
    monkeypatch.setattr(tables, "PAGE_BYTES", 1000)
    vectors = rng.normal(size=(200, 7)).astype(np.float32)
    np.savez("in.npz", X=np.asfortranarray(vectors), y=np.arange(200) % 3)
    run("import", "in.npz", "-c", "a", "--label", "y")
    run("export", f"a.{suffix}")
    run("import", f"a.{suffix}", "-c", "b", *([] if suffix in ("npy", "fvecs") else ["--id", "id"]))
    with nearkin.open("data") as db:
        assert db.collection("b").get(range(200)).vectors.tobytes() == vectors.tobytes()
    with pytest.raises(nearkin.AlreadyExists, match="--force"):
        run("export", f"a.{suffix}", "-c", "a")


def test_formulas_are_exported_to_csv_as_text(run):
    texts = ["=1+1", "+1", "-x", "@SUM(A1)", "\t=1", "a=b"]
    with nearkin.open("data") as db:
        db.create_collection("a", 1).add([[-1]] * 6, labels=texts, metadata={"=name": [-2] * 6})
    run("export", "a.csv")
    table = pd.read_csv("a.csv")
    assert table.label.tolist() == ["'" + text for text in texts[:-1]] + ["a=b"]
    assert (table["'=name"][0], table.x0[0]) == (-2, -1)
