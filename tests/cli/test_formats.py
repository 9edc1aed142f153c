"""Each format as its usual writer writes it."""

import gzip
import io
import json
import uuid
import zipfile
from datetime import UTC, date, datetime
from decimal import Decimal
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from nearkin import InvalidArgument
from nearkin_server.faiss_loader import faiss

X = [[0.5, 1.5], [2.5, 0], [4, 3.5]]
FRAME = pd.DataFrame(X, columns=["a", "b"]).assign(kind=list("uvu"))


def json_lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


@pytest.mark.parametrize(
    ("name", "write"),
    [
        *(
            (f"t.csv.{own}", lambda f: FRAME.to_csv(f, index=False))
            for own in ("gz", "bz2", "xz", "zip")
        ),
        ("t.jsonl.gz", lambda name: FRAME.to_json(name, orient="records", lines=True)),
        *(
            ("t.json", lambda name, own=own: FRAME.to_json(name, orient=own, indent=1))
            for own in ("records", "columns", "split")
        ),
        ("t.json", lambda name: Path(name).write_text(json.dumps(FRAME.to_dict("list")))),
        ("t.feather", FRAME.to_feather),
        ("t.parquet.gzip", lambda name: FRAME.to_parquet(name, compression="gzip")),
        ("t.xlsx", lambda name: FRAME.to_excel(name, index=False, startrow=2, startcol=1)),
    ],
)
def test_what_pandas_writes(imported, name, write):
    write(name)
    found = imported(name)
    assert (found["X"], found["kind"]) == (X, list("uvu"))


def test_arrows_codecs(imported):
    with pa.output_stream("t.csv.zst") as file:
        file.write(FRAME.to_csv(index=False).encode())
    assert imported("t.csv.zst")["X"] == X


def test_a_directory_of_parts(imported):
    for part, row in zip((1, 2, 10), X, strict=True):
        Path(f"out/year={part}").mkdir(parents=True)
        pq.write_table(pa.table({"v": [row]}), f"out/year={part}/part.parquet")
    Path("out/_SUCCESS").touch()
    found = imported("out")
    assert (found["X"], found["year"]) == (X, [1, 2, 10])
    Path("out/year=2/part.parquet").write_text("cut")
    with pytest.raises(InvalidArgument, match=r"in year=2/part\.parquet, it is not a Parquet file"):
        imported("out")
    Path("out/_delta_log").mkdir()
    with pytest.raises(InvalidArgument, match="Delta Lake"):
        imported("out")


def test_a_partition_key_keeps_its_leading_zeros(imported):
    for zip_code, row in zip(("01234", "90210", "__HIVE_DEFAULT_PARTITION__"), X, strict=True):
        Path(f"out/year=2026/zip={zip_code}").mkdir(parents=True)
        pq.write_table(pa.table({"v": [row]}), f"out/year=2026/zip={zip_code}/part.parquet")
    found = imported("out")
    assert (found["zip"], found["year"]) == (["01234", "90210", None], [2026] * 3)


SPARK = [{"type": 1, "size": None, "indices": None, "values": row} for row in X]
SPARK[1] = {"type": 0, "size": 2, "indices": [0], "values": [2.5]}


@pytest.mark.parametrize(
    "column",
    [
        SPARK,
        pa.FixedShapeTensorArray.from_numpy_ndarray(np.array(X)),
        list(map(json.dumps, X)),
        [[row] for row in X],
        [list(map(str, row)) for row in X],
        [{"dense": row} for row in X],
    ],
)
def test_vectors_in_their_wrappings(imported, column):
    table = pa.table({"vector": column, "year": [2011, 1987, 2020], "tags": [[1, 2]] * 3})
    pq.write_table(table, "t.parquet")
    for found in (imported("t.parquet"), imported("t.jsonl", json_lines(*table.to_pylist()))):
        assert (found["X"], found["tags"]) == (X, [[1, 2]] * 3)


def test_arrows_types_keep_their_values(imported, run, local):
    ids = [uuid.UUID(int=n) for n in range(3)]
    table = pa.table(
        {
            "key": pa.array([own.bytes for own in ids], pa.uuid()),
            "v": X,
            "price": [Decimal("19.99"), Decimal("4.35"), None],
            "serial": pa.array([Decimal(2**53 + 1)] * 3),
            "long": pa.array([2**64 - 1] * 3, pa.uint64()),
            "stars": np.float32([4.1, 4.2, 4.3]),
            "day": [date(2025, 6, 2)] * 3,
            "text": ["2025-06-02"] * 3,
            "size": [{"eu": 42}] * 3,
        }
    )
    pq.write_table(table, "t.parquet")
    found = imported("t.parquet", None, "--id", "key")
    assert {name: cells[1] for name, cells in found.items()} == {
        "id": str(ids[1]),
        "label": None,
        "X": X[1],
        "price": 4.35,
        "serial": 2**53 + 1,
        "long": str(2**64 - 1),
        "stars": 4.2,
        "day": datetime(2025, 6, 2, tzinfo=UTC),
        "text": "2025-06-02",
        "size": {"eu": 42},
    }
    local.create_collection("old", 2).upsert(["a"], [[0, 0]], metadata={"day": ["2025-01-01"]})
    run("import", "t.parquet", "-c", "old", "--id", "key")
    assert local.collection("old").get(ids[:1]).metadata["day"].tolist() == ["2025-06-02"]


def test_a_lone_line_of_numbers_is_one_vector(imported):
    assert imported("t.jsonl", json_lines(X[0]))["X"] == X[:1]


@pytest.mark.parametrize("page_bytes", [2, 1000])
def test_a_key_of_a_payload_has_one_column_in_every_record(imported, monkeypatch, page_bytes):
    monkeypatch.setattr("nearkin_server.cli.tables.table.PAGE_BYTES", page_bytes)
    records = [{"v": X[0], "a": 1, "payload": {"a": 2}}, {"v": X[1], "payload": {"a": 3}}]
    found = imported("t.jsonl", json_lines(*records))
    assert (found["a"], found["payload.a"]) == ([1, None], [2, 3])
    if page_bytes == 2:  # The first page has given the key its column before the second is read.
        with pytest.raises(InvalidArgument, match="'a' is a key of 'payload', and of later"):
            imported("t.jsonl", json_lines(*records[::-1]))


def test_an_id_that_a_float_has_rounded_is_refused(imported):
    text = "@relation r\n@attribute a real\n@attribute n integer\n@data\n1,9.1e15\n3,4\n"
    with pytest.raises(InvalidArgument, match=r"row 1, column 'n'.*lost some digits"):
        imported("t.arff", text, "--id", "n")


def test_a_qdrant_export(imported):
    payloads = [
        {"id": 5, "price": float("nan"), "seen": "2025-06-02T10:00:00Z", "size": {"eu": 42}},
        {"price": 2, "size": "M"},
        None,
    ]
    ids = [2**64 + 1, 2, "c"]
    points = [
        {"id": i, "vector": v, "payload": p} for i, v, p in zip(ids, X, payloads, strict=True)
    ]
    texts = {
        "t.jsonl": json_lines(*points),
        "t.json": json.dumps(points, indent=1),
        "reply.json": json.dumps({"result": {"points": points}, "status": "ok"}),
    }
    for name, text in texts.items():
        assert imported(name, text, "--id", "id") == {
            "id": list(map(str, ids)),
            "label": [None] * 3,
            "X": X,
            "payload.id": [5, None, None],
            "price": [None, 2, None],
            "seen": [datetime(2025, 6, 2, 10, tzinfo=UTC), None, None],
            "size": [{"eu": 42}, "M", None],
        }
    assert (
        imported("t.json", None, "--id", "id", "--metadata", "payload")["payload"][1] == payloads[1]
    )


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.jsonl", '{"a": 1}\n{"a": 2}\n\n{"a": "x"}\n', "row 4, column 'a': it holds 'x'"),
        ("t.jsonl", '{"a": 1.5}\n{"a": 9007199254740993}\n', "row 2, column 'a'.*digits"),
        ("t.jsonl", '{"v": [1, 2]}\n{"v": [1, true]}\n{"v": [3, 4]}', "row 2, column 'v'"),
        ("t.jsonl", '{"v": [1, 2]}\n{"v": [1, NaN]}\n', "row 2, column 'v'"),
        ("t.jsonl", '{"a": 1}\n{"a": \n', "row 2 is not JSON"),
        ("t.json", '[{"a": 1}, {"a": 2}', "row 2 is not JSON"),
        ("t.json", '[{"a": 1}] [{"a": 2}]', "more follows"),
        ("t.vec", "3 2\na 0.5 1\nb 1 2\n", "counts 3 words, but it has 2"),
        ("t.fvecs", np.int32([2, 0, 0, 2, 0]).tobytes(), "ends within row 2"),
        ("t.npy", b"\x93NUMPY\1\0\3\0{(\n", "header of an array is damaged"),
        ("t.npy", npy(X) + npy(X), "more follows its first array"),
        ("t.npy.gz", gzip.compress(npy(X), mtime=0)[:-8] + bytes(8), "CRC check failed"),
        (
            "t.jsonl",
            json_lines(
                *({"v": {"type": 0, "size": n, "indices": [0], "values": [1.5]}} for n in (3, 5))
            ),
            "from 3 to 5 numbers",
        ),
        ("t.parquet", "a,b", "not a Parquet file"),
        ("t.xlsx", "a,b", "not a workbook"),
        ("t.h5", "a,b", "not an HDF5 file"),
        ("t.faiss", "a,b", "not a Faiss index"),
        ("t.arff", "@relation r\n@attribute a real\n@data\n1,{2}\n3,5\n", "line 5 has 2 cells"),
        ("t.arff", "a,b", "no @data line"),
        ("t.csv.gz", "a,b", "gzip"),
        ("t.doc", "a,b", "must end in"),
    ],
)
def test_a_fault_is_named_in_the_formats_own_terms(imported, name, content, message):
    with pytest.raises(InvalidArgument, match=message):
        imported(name, content)


@pytest.mark.parametrize("first_line", ["", "60 2\n"])
def test_word_vectors(imported, first_line):
    words = ['"', ",", "NA", "12", "#", *(f"w{n}" for n in range(54)), ". . ."]
    with zipfile.ZipFile("words.zip", "w") as archive:
        archive.writestr("README", "")
        archive.writestr("2d.txt", first_line + "".join(f"{word} 0.1 -2 \n" for word in words))
    with pytest.raises(InvalidArgument, match=r"'README', '2d\.txt'; name one with --table"):
        imported("words.zip")
    found = imported("words.zip", None, "--id", "word", "--table", "2d.txt")
    assert (found["id"], found["X"][-1]) == (words, np.float32([0.1, -2]).tolist())


def test_arff(imported):
    text = (
        "% Notes\n@RELATION r\n@ATTRIBUTE 'a b' REAL\n@ATTRIBUTE n NUMERIC\n"
        "@ATTRIBUTE class {u,'v w'}\n@DATA\n0.5,1,'v w'\n% More\n2.5,?,?\n"
    )
    found = imported("t.arff", text, "--label", "class", "--metadata", "n")
    assert (found["X"], found["n"], found["label"]) == ([[0.5], [2.5]], [1, None], ["v w", None])
    with pytest.raises(InvalidArgument, match="line 7 has an integer"):
        imported("t.arff", text.replace("0.5,1,", f"0.5,{2**53 + 1},"), "--metadata", "n")


def test_a_workbook_with_several_sheets(imported):
    frame = FRAME.assign(day=datetime(2025, 6, 2), code="007")
    with pd.ExcelWriter("t.xlsx") as book:
        pd.DataFrame({"Notes": ["none"]}).to_excel(book, sheet_name="About", index=False)
        frame.to_excel(book, sheet_name="May", index=False)
    found = imported("t.xlsx", None, "--metadata", "code")
    assert (found["X"], found["day"][0].isoformat(), found["code"][0]) == (
        X,
        "2025-06-02T00:00:00+00:00",
        "007",
    )
    with pd.ExcelWriter("t.xlsx", mode="a") as book:
        FRAME[:1].to_excel(book, sheet_name="June", index=False)
    with pytest.raises(InvalidArgument, match="--table"):
        imported("t.xlsx")
    assert imported("t.xlsx", None, "--table", "June")["X"] == X[:1]


def test_the_hdf5_of_ann_benchmarks(imported, run):
    with h5py.File("t.hdf5", "w") as file:
        file.update(
            train=np.float32(X), test=np.float32([[9, 0]]), neighbors=[[1]], names=list("abc")
        )
        file.attrs["distance"] = "angular"
    assert (imported("t.hdf5")["X"], run("info")["metric"]) == (X, "cosine")
    assert [(hit["id"], hit["distance"]) for hit in run("search", "t.hdf5", "-k", 1)] == [(1, 0)]
    assert imported("t.hdf5", None, "--table", "train,names")["names"] == list("abc")


def test_bytes_are_numbers_or_bits(imported, run):
    rows = [[200, 3], [17, 255]]
    content = b"".join(b"\2\0\0\0" + bytes(row) for row in rows)
    assert (imported("t.bvecs", content)["X"], imported.result["dtype"]) == (rows, "uint8")
    assert imported("t.bvecs", None, "--metric", "hamming")["X"] == rows
    hits = run("search", "t.bvecs", "-c", imported.collection, "-k", 2)
    assert (imported.result["dim"], [hit["distance"] for hit in hits]) == (16, [0, 11, 0, 11])


@pytest.mark.parametrize("kind", ["IDMap,Flat", "IDMap,HNSW4", "IVF2,Flat", "IDMap,SQ4,RFlat"])
def test_a_faiss_index_gives_its_ids_and_vectors(imported, run, kind):
    index = faiss.index_factory(2, kind, faiss.METRIC_INNER_PRODUCT)
    index.train(np.float32(X * 30))
    index.add_with_ids(np.float32(X), np.array([5, 7, 2**60]))
    faiss.write_index(index, "t.faiss")
    found = imported("t.faiss")
    assert (found["id"], found["X"], run("info")["metric"]) == ([5, 7, 2**60], X, "dot")


def test_a_faiss_index_that_has_lost_its_vectors_is_refused(imported):
    faiss.write_index(faiss.index_factory(2, "SQ4"), "t.index")
    with pytest.raises(InvalidArgument, match="IndexScalarQuantizer does not keep the vectors"):
        imported("t.index")


FIELDS = {
    "price": [1.0, None, 3.0],
    "seen": [datetime(2025, 6, 2, 1, 2, 3, 40, UTC), datetime(1, 1, 1, tzinfo=UTC), None],
    "day": ["2025-06-02", None, "2025-06-03"],
    "payload": [{"a": [1, "é\n"]}, "text", -2],
    "sizes": [[1, 2], [3, 2**62], [5, 6]],
    "tags": [[], ["a,b", '"'], None],
    "zip": ["12345", "NA", None],
}


@pytest.mark.parametrize("suffix", ["parquet", "arrow", "jsonl", "csv"])
@pytest.mark.parametrize(
    "settings", [{"dtype": "float16"}, {"dtype": "int8"}, {"metric": "hamming"}]
)
def test_an_export_is_read_back_the_same(imported, run, local, suffix, settings):
    source = local.create_collection("source", 3, **settings)
    source.upsert(["1", "2", "3"], np.eye(3), labels=["7", None, "8"], metadata=FIELDS)
    options = run("export", f"t.{suffix}")["import_options"]
    found = imported(f"t.{suffix}", None, *options)
    vectors = source.get(["1", "2", "3"]).vectors.tolist()
    assert found == FIELDS | {"id": ["1", "2", "3"], "label": ["7", None, "8"], "X": vectors}
    before, after = source.info(), local.collection(imported.collection).info()
    assert (before.columns, before.dtype, before.metric) == (
        after.columns,
        after.dtype,
        after.metric,
    )


def test_answers_show_every_type(imported, run, local):
    local.create_collection("shop", 1).add([[0], [1], [2]], metadata=FIELDS)
    search = ["search", "--vector", 0, "-k", 1, "--field", "seen", "--field", "payload"]
    [hit] = run(*search)
    assert (hit["seen"], hit["payload"]) == ("2025-06-02T01:02:03.000040Z", FIELDS["payload"][0])
    assert '{"a":[1,"é\\n"]}' in run(*search, text=True)
    run(*search, "-o", "hits.jsonl")
    assert json.loads(Path("hits.jsonl").read_text()) == hit
    [hit] = run("search", "--vector", 0, "-k", 1, "--boost", "10 * price")
    assert (hit["id"], hit["distance"], hit["score"]) == (2, 2, -28)
