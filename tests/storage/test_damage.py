import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing, suppress

import numpy as np
import pytest

import nearkin
from nearkin import DataLoss, FailedPrecondition
from tests import support

ROWS, LABELS, _ = support.clustered(np.random.default_rng(0), 5000, 32)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    path = tmp_path_factory.mktemp("original")
    with nearkin.open(path) as db:
        shop = db.create_collection("shop", 32, index="ivf")
        shop.add(ROWS, labels=LABELS)
        shop.wait_until_indexed()
        shop.delete([0])
        db.create_collection("other", 1)
    return path


@pytest.fixture
def directory(original, tmp_path):
    return shutil.copytree(original, tmp_path / "data")


def damage(path, how):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 4
    path.unlink()
    if how != "missing":
        path.write_bytes(data if how == "flipped" else data[: len(data) // 2])


@pytest.mark.parametrize("how", ["flipped", "cut short", "missing"])
@pytest.mark.parametrize("role", ["vectors", "keys", "columns", "live"])
def test_damaged_data_is_named_while_other_collections_serve(directory, role, how):
    [path] = directory.rglob(f"*-{role}")
    damage(path, how)
    files = set(path.parent.iterdir())
    with nearkin.open(directory) as db:
        with pytest.raises(DataLoss, match=path.name):
            db.collection("shop").search(ROWS[0])
        assert db.collection("other").add([1]).tolist() == [0]
        assert set(path.parent.iterdir()) == files
        db.drop_collection("shop")


@pytest.mark.parametrize("how", ["flipped", "cut short", "missing"])
@pytest.mark.parametrize("suffix", ["index", "tuning"])
def test_a_damaged_index_is_rebuilt(directory, suffix, how):
    [path] = directory.rglob(f"*.{suffix}")
    damage(path, how)
    with nearkin.open(directory) as db:
        shop = db.collection("shop")
        assert shop.search(ROWS[1]).ids[0, 0] == 1
        shop.wait_until_indexed()
        assert (shop.info().index, shop.count()) == ("ivf", 4999)


def test_an_index_from_another_library_version_is_rebuilt(directory, monkeypatch):
    [old] = directory.rglob("*.index")
    monkeypatch.setattr("faiss.__version__", "99")
    with nearkin.open(directory) as db:
        db.collection("shop").wait_until_indexed()
    [new] = directory.rglob("*.index")
    assert new != old


@pytest.mark.parametrize(
    "statement",
    [
        "UPDATE entries SET body = zeroblob(length(body)) WHERE position = 2",
        "DELETE FROM entries WHERE position = 1",
        "DELETE FROM entries WHERE position = 2",
        "UPDATE manifests SET checksum = '0'",
        "DELETE FROM heads",
        "DROP TABLE entries",
    ],
)
def test_a_damaged_log_is_named(tmp_path, statement):
    script = f"""if True:
        import nearkin, os
        db = nearkin.open({str(tmp_path)!r})
        shop = db.create_collection("shop", 1)
        shop.add([1]), shop.add([2]), os._exit(0)"""
    subprocess.run([sys.executable, "-c", script], check=True)
    [log] = tmp_path.rglob("log.sqlite")
    with closing(sqlite3.connect(log, isolation_level=None)) as connection:
        connection.execute(statement)
    with nearkin.open(tmp_path) as db, pytest.raises(DataLoss, match=r"log\.sqlite"):
        db.collection("shop").count()


@pytest.mark.parametrize("content", [None, b"", b"junk" * 9999])
def test_a_lost_catalogue_loses_nothing_more(directory, content):
    (directory / "catalogue.sqlite").unlink()
    if content is not None:
        (directory / "catalogue.sqlite").write_bytes(content)
    before = set((directory / "collections").rglob("*"))
    with pytest.raises(DataLoss, match=r"catalogue\.sqlite"):
        nearkin.open(directory)
    assert set((directory / "collections").rglob("*")) == before


def test_a_newer_format_is_refused_untouched(directory):
    (directory / "FORMAT").write_text("nearkin 3\n")

    def state():
        return {path: path.stat().st_mtime_ns for path in directory.rglob("*")}

    before = state()
    with pytest.raises(FailedPrecondition, match="format 3"):
        nearkin.open(directory)
    assert state() == before


def test_data_is_private_to_its_owner(original):
    assert {path for path in original.rglob("*") if path.stat().st_mode & 0o077} == set()


def test_random_damage_never_gives_a_wrong_answer(original, tmp_path, rng):
    files = sorted(
        p.relative_to(original) for p in original.rglob("*") if p.is_file() and p.stat().st_size
    )
    for number in range(120):
        directory = shutil.copytree(original, tmp_path / str(number))
        path = directory / files[number % len(files)]
        data = bytearray(path.read_bytes())
        # Most of a small database is unused, so aim at the bytes that hold something.
        for place in rng.choice(np.flatnonzero(np.frombuffer(data, np.uint8)), rng.integers(1, 9)):
            data[place] = rng.integers(256)
        path.write_bytes(data)
        with suppress(DataLoss, FailedPrecondition), nearkin.open(directory) as db:
            rows = db.collection("shop").get(range(5000), missing="skip")
            assert np.array_equal(rows.vectors, ROWS[1:])
            assert np.array_equal(rows.labels, LABELS[1:])
        shutil.rmtree(directory)
