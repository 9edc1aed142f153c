import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import nearkin
from nearkin import AlreadyExists, DataLoss, NearkinError
from nearkin_server.cli.launch import ServerProcess
from nearkin_server.query import paging
from nearkin_server.service import archive


def test_a_restore_returns_rows_order_settings_and_aliases(run, monkeypatch, rng):
    monkeypatch.setattr(paging, "PAGE_BYTES", 2000)
    vectors = rng.integers(3, size=(300, 2))
    with nearkin.open("data") as db:
        shop = db.create_collection("shop", 2, metric="l1", scale=nearkin.Scale.fit(vectors))
        shop.add(vectors, labels=vectors[:, 0], metadata={"tags": [["a"], None] * 150})
        shop.upsert(range(50, 0, -1), vectors[50:0:-1])
        shop.delete([299])
        shop.evaluate(apply=True)
        db.create_collection("empty", 3)
        db.set_aliases({"live": "shop"})
        run("backup", "all.backup")
        assert run("restore", "all.backup", data="copy")[1] == {"collection": "shop", "rows": 299}
        with nearkin.open("copy") as other:
            copy = other.collection("live")
            assert other.list_collections() == ["empty", "shop"]
            assert (copy.info().scale, copy.info().name) == (shop.info().scale, "shop")
            assert list(copy.search(vectors, 99, fields=["tags"])) == list(
                shop.search(vectors, 99, fields=["tags"])
            )
            assert next(copy.scan()).ids.tolist() == next(shop.scan()).ids.tolist()
            assert copy.classify([0, 0]).k == shop.classify([0, 0]).k != 5
            assert copy.add([0, 0]).tolist() == [300]
    with pytest.raises(AlreadyExists, match="--as"):
        run("restore", "all.backup")
    run("restore", "all.backup", "-c", "shop", "--as", "old")
    assert [row["rows"] for row in run("check")] == [0, 299, 299]


@pytest.mark.parametrize("flags", [[], ["--native"]])
def test_a_backup_during_writes_is_of_one_moment(tmp_path, flags):
    ids, done = np.arange(3000), threading.Event()
    with (
        ServerProcess(tmp_path / "data", *flags) as server,
        nearkin.Client(server.address) as db,
        ThreadPoolExecutor() as pool,
    ):
        shop = db.create_collection("shop", 1024, index="flat")
        shop.upsert(ids, np.ones((3000, 1024), np.float32), labels=ids * 0)

        def write():
            for version in range(1, 10**6):
                shop.update(ids, labels=ids * 0 + version)
                if done.is_set():
                    return

        writer = pool.submit(write)
        try:
            for name in "abc":
                archive.write(tmp_path / name, archive.fetch(db, []))
        finally:
            done.set()
        writer.result()
        versions = set()
        for name in "abc":
            archive.load(db, archive.read(tmp_path / name), {"shop": name}, {})
            [version] = set(db.collection(name).get(ids).labels)
            versions.add(version)
        assert len(versions) > 1


def test_a_damaged_backup_loads_nothing(run, iris, rng):
    run("backup", "whole")
    whole = Path("whole").read_bytes()
    for place in [*range(40), *rng.integers(len(whole), size=200), len(whole) - 1]:
        flipped = bytearray(whole)
        flipped[place] ^= 1 << rng.integers(8)
        for data in (flipped, whole[:place], whole + b"\0"):
            Path("damaged").write_bytes(data)
            with pytest.raises(NearkinError, match="damaged"):
                archive.verify(Path("damaged"))
    with pytest.raises(DataLoss):
        run("restore", "damaged", "--as", "other")
    with nearkin.open("data") as db, pytest.raises(DataLoss):
        archive.load(db, archive.read(Path("damaged")), {"iris": "other"}, {})
    assert [row["name"] for row in run("list")] == ["iris"]


def test_check_names_the_damaged_file(run, iris):
    [path] = Path("data").rglob("*-vectors")
    path.write_bytes(path.read_bytes()[::-1])
    with pytest.raises(AssertionError, match=path.name):
        run("check")
