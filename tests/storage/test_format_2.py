"""Data of format 2 opens whole.

`python -m tests.storage.test_format_2` wrote the samples. They must not change once the format has
been released.
"""

import shutil
import tarfile
import tempfile
from datetime import datetime
from pathlib import Path

import numpy as np
import pytest

import nearkin
from nearkin import col
from nearkin_server.service import archive

SAMPLES = Path(__file__).parent / "format-2"
NUMBERS = np.arange(4200)
GRID = np.c_[NUMBERS // 70, NUMBERS % 70]
CELLS = {
    "count": [2**62, None],
    "price": [4.0, 4.99],
    "sold": [None, True],
    "name": ["é", ""],
    "tags": [["a", "b"], []],
    "groups": [[], [3, -1]],
    "added": [datetime(1969, 1, 2), datetime(2026, 5, 1, 12, 0, 0, 7)],
    "attrs": [{"size": {"eu": 42}}, None],
}
BITS = [[1, 0, 0, 0, 0, 0, 0, 0, 0, 1], [1, 1, 1, 0, 0, 0, 0, 0, 0, 0]]
TABLE = {
    "area": np.sin(NUMBERS[:300]),
    "noise": np.cos(NUMBERS[:300] ** 2.0),
    "town": ["Ayr", "Bath", None] * 100,
}


def write_samples(folder):
    """The directory is as a kill leaves it: with files, indexes, and changes only in its logs."""
    with nearkin.open(folder / "live") as db:
        grid = db.create_collection("grid", 2, dtype="uint8", index="ivf", recall=0.9)
        grid.add(GRID, metadata={"text": (NUMBERS % 7).astype(str), "gone": NUMBERS % 2})
        grid.optimize()
        grid.alter(rename={"text": "digit"})
        db.create_collection("bits", 10, metric="hamming").add(BITS)
        houses = db.create_collection("houses", scale=nearkin.Scale.fit(TABLE))
        houses.add(TABLE, labels=100 * TABLE["area"])
        assert houses.learn("learned").method != "plain"
        db.drop_collection("houses")
    with nearkin.open(folder / "live") as db:
        grid = db.collection("grid")
        grid.delete([0])
        grid.alter(retype={"digit": "int"}, drop="gone", add={"gone": "int"})
        shop = db.create_collection("old", 2, dtype="float16", fields={"price": "int"})
        shop.upsert(["a"], [[0.5, 1]], metadata={"price": [4]})
        types = ["int", "float", "bool", "string", "list", "int_list", "timestamp", "json"]
        shop.alter(
            add={name: type for name, type in zip(CELLS, types, strict=True) if name != "price"}
        )
        shop.upsert(["a", "b"], [[0.5, 1], [2, 65504]], metadata=CELLS)
        db.set_aliases({"live": "old"})
        db.rename_collection("old", "shop")
        shutil.copytree(folder / "live", folder / "killed")
        SAMPLES.mkdir(exist_ok=True)
        archive.write(SAMPLES / "all.backup", archive.fetch(db, []))
    with tarfile.open(SAMPLES / "directory.tar.gz", "w:gz") as file:
        file.add(folder / "killed", ".")


@pytest.mark.parametrize("form", ["directory", "read-only", "backup"])
def test_format_2(tmp_path, form):
    names = ["bits", "grid", "learned", "shop"]
    if form != "backup":
        shutil.unpack_archive(SAMPLES / "directory.tar.gz", tmp_path)
    with nearkin.open(tmp_path, read_only=form == "read-only") as db:
        if form == "backup":
            archive.load(db, archive.read(SAMPLES / "all.backup"), {n: n for n in names}, {})
        assert (db.list_collections(), db.list_aliases()) == (names, {"live": "shop"})

        grid = db.collection("grid")
        rows = grid.get(NUMBERS, missing="skip")
        assert (rows.vectors.dtype, rows.vectors.tolist()) == (np.uint8, GRID[1:].tolist())
        assert rows.metadata["digit"].tolist() == (NUMBERS[1:] % 7).tolist()
        assert grid.count(col("gone").is_null()) == 4199
        assert grid.search([3.1, 3.2], k=2, exact=True).ids.tolist() == [[213, 214]]

        shop = db.collection("live")
        info, rows = shop.info(), shop.get(["a", "b"])
        assert (info.dtype, info.fields_declared) == ("float16", True)
        assert rows.vectors.tolist() == [[0.5, 1], [2, 65504]]
        assert {name: cells.tolist() for name, cells in rows.metadata.items()} == CELLS

        assert db.collection("bits").search(BITS[0]).distances.tolist() == [[0, 3]]

        learned = db.collection("learned")
        assert learned.get(range(3)).metadata["town"].tolist() == TABLE["town"][:3]
        value = learned.regress({"area": 0.5, "noise": -1, "town": "Bath"}).values[0]
        assert value == pytest.approx(50, abs=3)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as root:
        write_samples(Path(root))
