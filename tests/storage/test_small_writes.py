"""A small write costs what it changes."""

import numpy as np
import pyarrow as pa
import pytest

import nearkin
from nearkin import col
from nearkin.core.columns import as_column, cast_column
from nearkin_server.segment.column_files import ColumnFiles
from nearkin_server.segment.columns import StoredColumn
from nearkin_server.storage.files import Files
from nearkin_server.storage.records import SegmentRecord

VALUES = {
    "int": lambda n: n,
    "float": lambda n: n / 2,
    "bool": lambda n: n % 3 == 0,
    "string": lambda n: "é" * (n % 9),
    "list": lambda n: ["ab"] * (n % 4),
}


def writer_of(db, name):
    return db._transport.engine.resolve(name)[0].writer


def sizes(path):
    return {file: file.stat().st_size for file in path.glob("collections/*/segments/*")}


@pytest.mark.parametrize("type", VALUES)
def test_a_patched_column_matches_a_list_through_its_files(tmp_path, monkeypatch, type):
    monkeypatch.setattr("nearkin_server.segment.columns._SMALL_LAYER_BYTES", 0)
    monkeypatch.setattr("nearkin_server.segment.column_files._SMALL_FILE_BYTES", 0)
    rng, size, store = np.random.default_rng(0), 2000, ColumnFiles(Files(tmp_path))
    cells, model, deepest = StoredColumn.of(pa.nulls(size)), [None] * size, 0
    for step in range(150):
        rows = rng.choice(size, rng.choice([1, 3, 10, 60]), replace=False)
        values = [
            None if n % 5 == 0 else VALUES[type](n)
            for n in rng.integers(99, size=len(rows)).tolist()
        ]
        cells = cells.changed(rows, cast_column(as_column(values, "x"), type, "x"))
        for row, value in zip(rows, values, strict=True):
            model[row] = value
        if step % 7 == 0:
            record = SegmentRecord({}, store.save({"x": cells}, str(step)), None, None)
            store = ColumnFiles(Files(tmp_path)) if step % 2 else store
            cells = store.load([SegmentRecord.from_json(record.to_json())])[0]["x"]
        asked = np.r_[rows, rng.integers(size, size=50)]
        expected = [model[row] for row in asked]
        assert cells.take(asked).to_array().tolist() == expected
        assert cells.array.to_pylist() == model
        if type == "string":
            assert cells.text_bytes(asked).tolist() == [len((t or "").encode()) for t in expected]
        if type == "list":
            assert cells.text_bytes(asked).tolist() == [10 * len(t or []) for t in expected]
        deepest = max(deepest, len(cells.layers))
    assert 3 <= deepest <= 7


def test_changing_a_few_cells_copies_and_writes_little(tmp_path):
    size = 10_000
    texts = [f"{n:05}" * 200 for n in range(size)]
    with nearkin.open(tmp_path) as db:
        shop = db.create_collection("shop", 1, index="flat")
        shop.add(np.zeros((size, 1)), metadata={"text": texts, "stock": np.zeros(size, int)})
        shop.optimize()
        before, pool = sizes(tmp_path), pa.default_memory_pool()
        allocated = pool.total_bytes_allocated()
        for row in range(20):
            shop.update([row], metadata={"text": ["x"], "stock": [5], "new": [row]})
        assert shop.count(where=(col("text") == "x") & (col("stock") == 5)) == 20
        writer_of(db, "shop").checkpoint()
        assert pool.total_bytes_allocated() - allocated < 3 << 20  # the text has 10 MB
        assert sum(size for file, size in sizes(tmp_path).items() if file not in before) < 10_000
    with nearkin.open(tmp_path) as db:
        shop = db.collection("shop")
        assert shop.count(where=col("new").is_null()) == size - 20
        shop.delete([0])
        for _ in range(2):
            cells = shop.get([19, 20]).metadata
            assert {name: column.tolist() for name, column in cells.items()} == {
                "text": ["x", texts[20]],
                "stock": [5, 0],
                "new": [19, None],
            }
            shop.optimize()


def test_a_wide_collection_keeps_few_files_and_little_that_is_outdated(tmp_path):
    size, fields = 40_000, [f"f{n}" for n in range(24)]
    with nearkin.open(tmp_path) as db:
        shop = db.create_collection("shop", 1, index="flat")
        ids = shop.add(np.zeros((size, 1)), metadata=dict.fromkeys(fields, np.zeros(size)))
        shop.optimize()
        for field in fields:
            shop.update(ids, metadata={field: np.ones(size)})
            writer_of(db, "shop").checkpoint()
            columns = [n for file, n in sizes(tmp_path).items() if file.name.endswith("columns")]
            assert len(columns) <= 6
            assert sum(columns) < 2.1 * len(fields) * size * 8
