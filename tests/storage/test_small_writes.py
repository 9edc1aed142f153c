"""A small write costs what it changes."""

from itertools import pairwise

import numpy as np
import pyarrow as pa
import pytest

import nearkin
from nearkin import col
from nearkin.core.columns import as_column, cast_column
from nearkin.core.schema import Batch, Schema, Settings
from nearkin.core.vectors import Matrix
from nearkin_server.segment.column_files import ColumnFiles
from nearkin_server.segment.columns import StoredColumn
from nearkin_server.segment.live import LiveRows
from nearkin_server.storage.entries import CollectionState, Entry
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


def cells_of(snapshot, ids):
    _, rows = snapshot.get(as_column(ids, "ids"), ["id", *VALUES], vectors=True)
    cells = zip(*(column.to_array().tolist() for column in rows.columns.values()), strict=True)
    return {
        id: [*rest, *vector]
        for (id, *rest), vector in zip(cells, rows.matrix.values.tolist(), strict=True)
    }


@pytest.mark.parametrize("name", [int, str])
def test_every_version_of_a_tail_keeps_its_rows(tmp_path, rng, name):
    """Versions share their arrays. The last is also read from its files, with its dead rows."""
    ids, model, versions = list(map(name, range(40))), {}, []
    with nearkin.open(tmp_path) as db:
        shop = db.create_collection("shop", 1)
        [collection] = db._transport.engine.resolve("shop")
        for step in range(1, 200):
            some = [ids[n] for n in rng.choice(40, rng.integers(1, 4), replace=False)]
            field = rng.choice(list(VALUES)).item()
            value = None if step % 5 == 0 else VALUES[field](step)
            metadata, place = {field: [value] * len(some)}, list(VALUES).index(field)
            if step % 11 == 0:
                shop.delete(some)
                model = {id: row for id, row in model.items() if id not in some}
                continue
            if step % 7 == 0:
                shop.update(some, metadata=metadata, missing="skip")
            else:
                shop.upsert(some, [[step]] * len(some), metadata=metadata)
                model = model | {id: [*model.get(id, [None] * 6)[:5], step] for id in some}
            for id in model.keys() & some:
                model = model | {id: [*model[id][:place], value, *model[id][place + 1 :]]}
            versions.append((collection.reader(), model))
        for snapshot, expected in versions:
            assert cells_of(snapshot, ids) == expected
            assert cells_of(snapshot, ids[:1]).get(ids[0]) == expected.get(ids[0])
        vectors = [snapshot.segments[-1].data.vectors for snapshot, _ in versions]
        assert sum(not np.shares_memory(*pair) for pair in pairwise(vectors)) < 10
    with nearkin.open(tmp_path) as db:
        snapshot = db._transport.engine.resolve("shop")[0].reader()
        assert cells_of(snapshot, ids) == model
        assert {id: row for one in ids for id, row in cells_of(snapshot, [one]).items()} == model


def test_deletions_from_a_large_mask_wait_until_it_is_read(rng):
    size = 100_000
    live, model, versions = LiveRows(size), np.ones(size, bool), []
    for rows in np.array_split(rng.choice(size, 900, replace=False), 300):
        live, model = live.without(rows, may_defer=True), model.copy()
        model[rows] = False
        asked = np.r_[rows, rng.integers(size, size=5), -1]
        assert live.only_live(asked).tolist() == np.where(model[asked], asked, -1).tolist()
        assert live.count == model.sum()
        versions.append((live, model))
    assert sum("mask" in vars(live) for live, _ in versions) <= 4
    assert all(np.array_equal(live.mask, model) for live, model in versions)


@pytest.mark.parametrize("size", [1, 64, 65])
def test_an_entry_is_decoded_as_it_was_in_either_encoding(size):
    numbers = range(size)
    columns = {
        type: [None if n % 4 == 3 else make(n) for n in numbers] for type, make in VALUES.items()
    }
    columns |= {"id": [2**63 - 1 - n for n in numbers], "none": [None] * size}
    columns |= {"line\nbreak": ["\n\0\u2028"] * size, "tiny": [5e-324] * size}
    vectors = np.frombuffer(b"\n" * 8 * size, np.float32).reshape(size, 2)
    batch = Batch(
        {name: as_column(cells, name) for name, cells in columns.items()}, Matrix(vectors)
    )
    entry = Entry("put", batch, CollectionState(Schema(Settings(2), {"a\n": "int"}), position=3))
    decoded = Entry.decode(bytes(entry.encode()), read_scale=None)
    assert (decoded.action, decoded.state) == (entry.action, entry.state)
    assert np.array_equal(decoded.batch.matrix.values, vectors)
    assert {name: own.to_array().tolist() for name, own in decoded.batch.columns.items()} == columns
    assert [own.type for own in decoded.batch.columns.values()] == [
        own.type for own in batch.columns.values()
    ]
