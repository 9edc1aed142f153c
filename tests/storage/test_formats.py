"""Data of every released format opens whole. The files under format-N must never change."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import nearkin
from nearkin.core.columns import as_ids
from nearkin.v1.rows_pb2 import DeleteRequest
from nearkin_server.collection.check import check_directory
from nearkin_server.service import archive
from nearkin_server.service.tokens import request_of
from nearkin_server.shard.partition import shard_of
from nearkin_server.storage import scales
from nearkin_server.storage.entries import CollectionState
from nearkin_server.storage.records import SegmentRecord

SAMPLES = Path(__file__).parent / "format-1"


@pytest.mark.parametrize("form", ["directory", "upgraded", "backup"])
def test_format_1(tmp_path, form):
    """The directory was left by a crash, with segments, an index, and writes only in its log."""
    if form != "backup":
        shutil.unpack_archive(SAMPLES / "directory.tar.gz", tmp_path)
    if form == "upgraded":
        nearkin.open(tmp_path).close()
    assert_whole(tmp_path, form)


def test_a_kill_at_any_step_of_an_upgrade_loses_nothing(tmp_path, monkeypatch):
    """A copy of the directory, taken at each sync, is what a kill would leave."""
    live, copies, sync = tmp_path / "live", [], os.fsync
    shutil.unpack_archive(SAMPLES / "directory.tar.gz", live)
    assert [verdict.rows for verdict in check_directory(live)] == [4199, 2]
    assert (live / "FORMAT").read_text() == "nearkin 1\n"

    def copy_and_sync(descriptor):
        copies.append(shutil.copytree(live, tmp_path / str(len(copies))))
        sync(descriptor)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", copy_and_sync)
        patch.setattr("nearkin_server.shard.optimizer.scheduler.Scheduler.add", lambda *_: None)
        nearkin.open(live).close()
    assert {(copy / "FORMAT").read_text() for copy in copies} == {"nearkin 1\n", "nearkin 2\n"}
    for copy in copies:
        assert_whole(copy, "directory")


def test_records_keep_their_stored_names():
    settings = {"dim": 1, "metric": "l1", "index": "ivf", "recall": 0.9, "dtype": "float64"}
    settings |= {"scale": "apart", "shards": 2, "replicas": 3}
    state = {
        "schema": {
            "settings": settings,
            "types": {"id": "int", "size": "int"},
            "feature_names": [],
            "declared": True,
            "tentative": ["size"],
        },
        "index_version": 8,
        "position": 4,
        "next_id": 5,
        "changes": 6,
        "votes": {"classify label": [7, "softmax", 0.5, True]},
    }
    index = {"kind": "ivf", "library": "1", "index": ["i", 5, "e"], "tuning": ["t", 6, "f"]}
    segment = {
        "body": {"vectors": ["v", 1, "a"], "keys": ["k", 2, "b"]},
        "column_files": [["c", 3, "c"]],
        "columns": {
            "label": [
                {"file": 0, "offset": 0, "column": "old"},
                {"file": 0, "offset": 8, "column": "label"},
            ]
        },
        "live": ["l", 4, "d"],
        "indexing": {
            "kind": "ivf",
            "reason": "why",
            "autotuned": True,
            "version": 8,
            "indexes": [index],
            "evidence": ["v", 7, "g"],
        },
    }
    encoding = {"type": "string", "marks_gaps": True, "categories": ["a"], "periods": []}
    map = {"centre": "AAAAAAAA8D8AAAAAAAAAQA==", "matrix": "AAAAAAAAAEAAAAAAAADwPw=="}
    map |= {"shape": [2, 1], "metric": "cosine", "held_out": 0.25}
    scale = ["AAAAAAAA8D8AAAAAAAAAQA==", ["x"], [encoding], map]
    read_state = CollectionState.from_json(state, lambda: scales.from_json(scale))
    assert read_state.schema.feature_names == ("x",)
    for written, stored in [
        (read_state.to_json(), state),
        (scales.to_json(read_state.schema.settings.scale), scale),
        (SegmentRecord.from_json(segment).to_json(), segment),
    ]:
        assert json.loads(json.dumps(written)) == stored
    assert request_of(DeleteRequest(request_id="a")).digest == "DeleteRequest05bdb7cc5fd0bb04"


def assert_whole(path, form):
    with nearkin.open(path) as db:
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
