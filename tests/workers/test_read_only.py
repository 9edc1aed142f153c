"""`nearkin.open(read_only=True)`, beside a writer in this process or another, and with none."""

import multiprocessing
import os
import pickle
import shutil
import sqlite3
import subprocess
import tarfile
import threading
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import psutil
import pytest

import nearkin
from nearkin import DataLoss, FailedPrecondition, InvalidArgument, NotFound
from nearkin_server.collection.check import check_directory
from nearkin_server.shard.optimizer import policy
from nearkin_server.storage.changes import Counter
from nearkin_server.storage.sqlite import ReadOnlySqlite, writable
from tests import support

ROWS, _, QUERIES = support.clustered(np.random.default_rng(0), 5000, 16)
IDS = [f"row {number}" for number in range(len(ROWS))]


def in_child(work):
    """The result of some work in a forked process, which then ends as if it were killed."""
    receiver, sender = multiprocessing.Pipe(duplex=False)
    if (child := os.fork()) == 0:
        try:
            sender.send(work())
        except BaseException as error:
            sender.send(repr(error))
        finally:
            os._exit(0)
    sender.close()
    assert receiver.poll(60)
    os.waitpid(child, 0)
    return receiver.recv()


def files_of(directory):
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


def removed_but_held(directory):
    process = Path("/proc/self")
    held = (process / "maps").read_text().splitlines()
    held += [os.path.realpath(descriptor) for descriptor in (process / "fd").iterdir()]
    return [name for name in held if str(directory) in name and name.endswith("(deleted)")]


@pytest.fixture(scope="module")
def indexed(tmp_path_factory):
    path = tmp_path_factory.mktemp("indexed")
    with nearkin.open(path) as db:
        shop = db.create_collection("shop", 16, index="ivf")
        shop.upsert(IDS, ROWS)
        shop.wait_until_indexed()
    return path


@pytest.fixture
def directory(indexed, tmp_path):
    return shutil.copytree(indexed, tmp_path / "data")


def test_every_read_sees_the_writes_before_it(directory):
    with nearkin.open(directory, read_only=True) as reader, nearkin.open(directory) as writer:
        for number in range(3):
            writer.create_collection(f"v{number}", 1).upsert([number], [[number]])
            writer.set_aliases({"live": f"v{number}"})
            assert reader.collection("live").search([9]).ids.tolist() == [[number]]
            writer.collection("shop").delete([IDS[number]])
            assert reader.collection("shop").count() == len(ROWS) - number - 1
        writer.drop_collection("v0")
        writer.rename_collection("v1", "older")
        assert reader.list_collections() == ["older", "shop", "v2"]
        assert reader.collection("older").info().name == "older"
        with pytest.raises(NotFound):
            reader.collection("v0").count()


def test_a_read_asks_no_database_while_nothing_changes(directory, monkeypatch):
    with nearkin.open(directory) as writer, nearkin.open(directory, read_only=True) as reader:
        asked, query = [], ReadOnlySqlite.query

        def counted(database, *arguments):
            asked.append(threading.current_thread())
            return query(database, *arguments)

        monkeypatch.setattr(ReadOnlySqlite, "query", counted)
        for _ in range(100):
            reader.collection("shop").get([IDS[0]])
        assert asked.count(threading.current_thread()) <= 2  # the writer's tidying at its start
        asked.clear()
        writer.collection("shop").delete([IDS[0]])
        assert reader.collection("shop").count() == len(ROWS) - 1
        assert threading.current_thread() in asked


def test_writes_are_refused_and_bad_paths_are_named(directory, tmp_path):
    with nearkin.open(directory, read_only=True) as db:
        shop = db.collection("shop")
        for call in (lambda: shop.delete(["a"]), shop.optimize, lambda: db.drop_collection("shop")):
            with pytest.raises(FailedPrecondition, match="read_only=True"):
                call()
    with pytest.raises(NotFound, match="not a nearkin data directory"):
        nearkin.open(tmp_path / "typo", read_only=True)
    assert not (tmp_path / "typo").exists()
    with pytest.raises(InvalidArgument, match="path"):
        nearkin.open(read_only=True)


def kill_after_a_write(directory):
    assert in_child(lambda: nearkin.open(directory).collection("shop").delete([IDS[0]])) == 1


@pytest.mark.parametrize("writer", ["closed", "killed", "killed, and copied without -shm"])
def test_nothing_is_written_and_the_index_serves(directory, writer):
    if was_killed := writer != "closed":
        kill_after_a_write(directory)
    for index in directory.rglob("*-shm") if "copied" in writer else ():
        index.unlink()
    before = files_of(directory)
    with nearkin.open(directory, read_only=True) as db:
        shop = db.collection("shop")
        assert (shop.count(), shop.info().index) == (len(ROWS) - was_killed, "ivf")
        assert np.array_equal(shop.get(IDS[1:]).vectors, ROWS[1:])
    assert [verdict.state for verdict in check_directory(directory)] == ["sound"]
    assert files_of(directory) == before


def test_a_directory_of_format_1_is_read_as_it_is_until_a_writer_comes(tmp_path):
    with tarfile.open(Path(__file__).parents[1] / "storage/format-1/directory.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    [directory] = [marker.parent for marker in tmp_path.rglob("FORMAT")]
    before = files_of(directory)
    with nearkin.open(directory, read_only=True) as reader:
        counts = {name: reader.collection(name).count() for name in reader.list_collections()}
        assert files_of(directory) == before
        with nearkin.open(directory) as writer:
            assert counts == {name: writer.collection(name).count() for name in counts}
            writer.create_collection("new", 1).add([1])
            assert reader.collection("new").count() == 1
    assert sum(counts.values())


def test_a_read_only_mount_is_followed_with_and_without_a_writer(directory, tmp_path):
    if os.geteuid():
        pytest.skip("only root may mount")
    (mount := tmp_path / "mount").mkdir()
    script = 'mount --bind "$0" "$1" && mount -o remount,bind,ro "$1" && echo mounted && cat'
    command = ["unshare", "--mount", "sh", "-c", script, directory, mount]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not holder.stdout.readline():
            pytest.skip("this user may not make a mount namespace")

        # SQLite resolves links itself, so the mount must be entered and not only named.
        def read():
            os.chroot(f"/proc/{holder.pid}/root")
            assert not os.access(mount, os.W_OK)
            shop = nearkin.open(mount, read_only=True).collection("shop")
            counts = [shop.count()]
            for _ in range(3):
                theirs.send("write")
                theirs.recv()
                counts.append(shop.count())
            return counts

        def write():
            ours.recv()
            with nearkin.open(directory) as db:
                db.collection("shop").delete([IDS[1]])
                ours.send("connected")
                ours.recv()
                db.collection("shop").delete([IDS[2]])
            ours.send("closed")
            ours.recv()
            kill_after_a_write(directory)
            ours.send("killed")

        ours, theirs = multiprocessing.Pipe()
        threading.Thread(target=write, daemon=True).start()
        assert in_child(read) == [len(ROWS) - deleted for deleted in range(4)]


def test_a_commit_that_was_never_announced_is_seen_once_a_writer_starts(directory):
    def write():
        db = nearkin.open(directory)
        Counter.change = lambda _: None
        return db.collection("shop").delete([IDS[0]])

    with nearkin.open(directory, read_only=True) as reader:
        assert in_child(write) == 1
        assert reader.collection("shop").count() in (len(ROWS), len(ROWS) - 1)
        with nearkin.open(directory):
            assert reader.collection("shop").count() == len(ROWS) - 1


def test_a_client_survives_forks_amid_reads_and_writes(directory):
    with nearkin.open(directory) as writer, nearkin.open(directory, read_only=True) as reader:
        written, stop = [], threading.Event()
        log = writer.create_collection("log", 1)

        def churn():
            while not stop.is_set():
                written.extend(log.add([1]))
                reader.collection("log").count()

        def index_of():
            [shop] = reader._transport.engine.resolve("shop")
            return id(shop.reader().segments[0].searcher)

        def read():
            return reader.collection("log").count(), index_of()

        (thread := threading.Thread(target=churn)).start()
        try:
            for _ in range(5):
                least = len(written)
                count, index = in_child(read)
                assert count >= least
                assert index == index_of()
        finally:
            stop.set()
            thread.join()
        with pickle.loads(pickle.dumps(reader)) as copy:
            assert copy.collection("log").count() == len(written)


def test_an_idle_reader_lets_go_of_merged_and_dropped_files(directory):
    def write(change):
        with nearkin.open(directory) as db:
            change(db)

    def merge(db):
        db.collection("shop").delete(IDS[1000:])
        db.collection("shop").optimize()

    with nearkin.open(directory, read_only=True) as reader:
        pages = reader.stream(nearkin.core.rpc.Rpc("Backup", nearkin.v1.backup_pb2.BackupRequest()))
        next(pages)
        for change in (merge, lambda db: db.drop_collection("shop")):
            assert in_child(lambda: write(change)) is None  # noqa: B023
        assert removed_but_held(directory)
        assert sum(page.rows.rows.vectors.rows for page in pages) == len(ROWS)
        support.eventually(lambda: not removed_but_held(directory), 10)


def test_a_reader_that_stalls_in_a_transaction_cannot_fill_the_disk(tmp_path, monkeypatch, rng):
    monkeypatch.setattr(writable, "_MOST_WAL_BYTES", 1 << 20)
    monkeypatch.setattr(writable, "_WAL_CHECK_SECONDS", 0)
    monkeypatch.setattr(writable, "_STALLED_SECONDS", 0.01)
    rows = rng.normal(size=(100, 64)).astype(np.float32)
    with nearkin.open(tmp_path) as writer, nearkin.open(tmp_path, read_only=True) as reader:
        shop = writer.create_collection("shop", 64)
        [log] = tmp_path.rglob("log.sqlite")
        with closing(sqlite3.connect(log, isolation_level=None)) as stalled:
            stalled.execute("BEGIN")
            head = stalled.execute("SELECT * FROM heads").fetchall()
            for number in range(100):
                shop.upsert([number], rows[number])
                assert reader.collection("shop").count() == number + 1
                assert log.with_name("log.sqlite-wal").stat().st_size < 2 << 20
            assert stalled.execute("SELECT * FROM heads").fetchall() == head
        shop.delete([0])
        assert np.array_equal(reader.collection("shop").get(range(1, 100)).vectors, rows[1:])


@pytest.mark.parametrize("is_removed", [False, True])
def test_a_kill_while_a_log_is_replaced_by_its_copy_loses_nothing(directory, is_removed):
    kill_after_a_write(directory)
    [log] = directory.rglob("log.sqlite")
    copy = f"{log}-next"
    with closing(sqlite3.connect(f"{log.as_uri()}?mode=ro", uri=True)) as connection:
        connection.execute("VACUUM INTO ?", [copy])
    if is_removed:
        log.unlink()
    for read_only in (True, False):
        with nearkin.open(directory, read_only=read_only) as db:
            assert db.collection("shop").count() == len(ROWS) - 1
    assert not Path(copy).exists()


def test_a_directory_that_is_replaced_by_an_older_copy_is_followed(directory, indexed, tmp_path):
    kill_after_a_write(directory)
    with nearkin.open(directory, read_only=True) as db:
        assert db.collection("shop").count() == len(ROWS) - 1
        older = shutil.copytree(indexed, tmp_path / "older")
        directory.rename(tmp_path / "newer")
        older.rename(directory)
        support.eventually(lambda: db.collection("shop").count() == len(ROWS), 10)


def test_the_writer_merges_during_a_load_that_only_another_process_searches(tmp_path, monkeypatch):
    monkeypatch.setattr(policy, "LOAD_PAUSE", 1000)
    with nearkin.open(tmp_path) as writer, nearkin.open(tmp_path, read_only=True) as reader:
        shop = writer.create_collection("shop", 16, index="flat")
        shop.add(ROWS[:2500])
        shop.add(ROWS[2500:])
        time.sleep(0.3)
        assert shop.info().segments == 2
        reader.collection("shop").search(QUERIES[0])
        support.eventually(lambda: reader.collection("shop").info().segments == 1, 30)


def test_damage_is_named(directory):
    [vectors] = directory.rglob("*-vectors")
    vectors.write_bytes(b"")
    with nearkin.open(directory, read_only=True) as db, pytest.raises(DataLoss, match="-vectors"):
        db.collection("shop").count()


def test_the_id_index_is_mapped_and_is_rebuilt_if_it_is_damaged(directory, caplog):
    [stored] = directory.rglob("*-ids")
    for is_damaged in (False, True):
        if is_damaged:
            stored.unlink()
            stored.write_bytes(bytes(16 * len(ROWS)))
        with nearkin.open(directory, read_only=True) as db:
            assert np.array_equal(db.collection("shop").get(IDS[::-1]).vectors, ROWS[::-1])
            assert is_damaged or str(stored) in {m.path for m in psutil.Process().memory_maps()}
            assert ("will be rebuilt" in caplog.text) == is_damaged
