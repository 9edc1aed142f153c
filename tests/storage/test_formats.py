"""Data of every released format opens whole. The files under format-N must never change."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import nearkin
from nearkin._columns import as_ids
from nearkin_server.engine.sharding import shard_of
from nearkin_server.rpc import archive

SAMPLES = Path(__file__).parent / "format-1"


@pytest.mark.parametrize("form", ["directory", "backup"])
def test_format_1(tmp_path, form):
    """The directory was left by a crash, with segments, an index, and writes only in its log."""
    if form == "directory":
        shutil.unpack_archive(SAMPLES / "directory.tar.gz", tmp_path)
    with nearkin.open(tmp_path) as db:
        if form == "backup":
            names = {name: name for name in ("grid", "shop")}
            archive.load(db, archive.read(SAMPLES / "all.backup"), names, {})
        assert (db.list_collections(), db.list_aliases()) == (["grid", "shop"], {"live": "shop"})

        grid, numbers = db.collection("grid"), np.arange(1, 4200)
        rows = grid.get(range(4200), missing="skip")
        assert np.array_equal(rows.vectors, np.c_[numbers // 70, numbers % 70])
        assert rows.labels.tolist() == [9, *(numbers[1:] // 70 // 30)]
        assert grid.search([3, 3], k=3).ids.tolist() == [[213, 143, 212]]
        assert (grid.classify([0, 0]).k, grid.add([0, 0]).tolist()) == (3, [4200])

        shop = db.collection("live")
        info, rows = shop.info(), next(shop.scan())
        assert (info.metric, info.dtype, info.recall) == ("cosine", "float64", 0.9)
        assert info.scale == nearkin.Scale([1, 2], [3, 4], ["x", "y"])
        assert (rows.ids.tolist(), rows.labels.tolist()) == (["é", "b"], ["tea", None])
        assert rows.vectors.tolist() == [[0.1, 0.2], [1700000001, 5]]
        assert {name: cells.tolist() for name, cells in rows.metadata.items()} == {
            "count": [2**62, None],
            "price": [1.5, 2.5],
            "sold": [None, True],
            "tags": [["a", "b"], []],
        }


def test_rows_keep_their_shards():
    assert shard_of(as_ids([0, 1, 2, -1, 2**62]), 1000).tolist() == [0, 751, 515, 241, 984]
    assert shard_of(as_ids(["", "a", "é"]), 1000).tolist() == [138, 719, 795]
