"""Background work, seen through the in-process client."""

import gc
import threading
import traceback
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import nearkin
from nearkin import col
from nearkin.core.schema import Settings
from nearkin_server.index import build
from nearkin_server.index.graphs import Symphony
from nearkin_server.shard.optimizer import policy
from tests import support


@pytest.fixture
def data(rng):
    return support.clustered(rng, 20_000, 64)


def indexed(db, rows, labels=None, **settings):
    shop = db.create_collection("shop", rows.shape[1], **settings)
    shop.add(rows, labels=labels)
    shop.wait_until_indexed()
    return shop


def index_files(directory):
    return {path.name for path in directory.rglob("*.index")}


@pytest.mark.parametrize("index", ["ivf", "hnsw"])
def test_deletes_never_shorten_a_result(local, rng, data, index):
    rows, _, queries = data
    shop, table = indexed(local, rows, index=index), support.distances(queries, rows)
    assert shop.info().index == index
    live = np.ones(len(rows), bool)
    for doomed in (np.argsort(table[:5])[:, :200].ravel(), rng.permutation(len(rows))[200:]):
        live[doomed] = False
        shop.delete(doomed)
        ids = np.concatenate([shop.search(query).ids for query in queries])
        assert ids.shape == (200, 10)
        assert support.recall(ids, table, live) >= 0.94
        assert support.recall(ids[:5], table[:5], live) >= 0.9


def test_changing_a_column_rebuilds_nothing_and_shows_at_once(tmp_path, data):
    rows, labels, _ = data
    with nearkin.open(tmp_path) as db:
        shop = indexed(db, rows, labels)
        shop.update(range(len(rows)), metadata={"stock": np.ones(len(rows), bool)})
        before, in_stock = index_files(tmp_path), col("stock") == True  # noqa: E712
        assert shop.search(rows[7], where=in_stock).ids[0, 0] == 7
        shop.update([7], labels=[99], metadata={"stock": [False]})
        assert 7 not in shop.search(rows[7], where=in_stock).ids
        assert shop.search(rows[0], where=col("label") == 99).ids.tolist() == [[7]]
        shop.wait_until_indexed()
    with nearkin.open(tmp_path) as db:
        assert db.collection("shop").info().unindexed_rows == 0
    assert index_files(tmp_path) == before != set()


def test_a_merge_takes_in_what_changed_while_it_ran(local, monkeypatch, data):
    rows, labels, _ = data
    building, go_on, real = threading.Event(), threading.Event(), build.build

    def held(order):
        building.set()
        go_on.wait()
        return real(order)

    monkeypatch.setattr(build, "build", held)
    shop = local.create_collection("shop", 64)
    shop.add(rows, labels=labels)
    try:
        assert building.wait(60)
        shop.delete([1])
        shop.update([2], labels=[77], metadata={"note": ["new"]})
        shop.upsert([3], rows[1])
        assert shop.search(rows[1], k=1).ids.tolist() == [[3]]
    finally:
        go_on.set()
    shop.wait_until_indexed()
    assert (shop.info().index, shop.count()) == ("ivf", len(rows) - 1)
    changed = shop.get([1, 2, 3], missing="skip")
    assert changed.labels.tolist() == [77, labels[3]]
    assert changed.metadata["note"].tolist() == ["new", None]
    assert np.array_equal(changed.vectors, rows[[2, 1]])


def test_writes_go_through_while_threads_search(local, data):
    rows, _, queries = data
    shop, done = indexed(local, rows), threading.Event()

    def search():
        while not done.is_set():
            assert shop.search(queries[:20]).ids.shape == (20, 10)

    with ThreadPoolExecutor(4) as pool:
        searchers = [pool.submit(search) for _ in range(4)]
        try:
            for start in range(0, 6000, 500):
                shop.upsert(range(start, start + 500), rows[start : start + 500] + 1)
                assert shop.search(rows[start] + 1, k=1, exact=True).ids[0, 0] == start
            shop.wait_until_indexed()
        finally:
            done.set()
    for searcher in searchers:
        searcher.result()


def test_rewriting_the_same_rows_takes_no_more_memory_or_disk(tmp_path, rng):
    with nearkin.open(tmp_path) as db:
        shop, vectors = db.create_collection("shop", 256), rng.random((1000, 256), np.float32)
        shop.upsert(range(1000), vectors)  # what it imports must not count
        tracemalloc.start()
        for _ in range(150):
            shop.upsert(range(1000), vectors)
        gc.collect()
        held = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        assert held < 10 * vectors.nbytes
        support.eventually(lambda: support.stored_bytes(tmp_path) < 60 * vectors.nbytes)
    assert support.stored_bytes(tmp_path) < 2 * vectors.nbytes


def test_optimize_autotunes_and_the_winner_survives_a_restart(tmp_path, data):
    rows, _, queries = data
    with nearkin.open(tmp_path) as db:
        shop = indexed(db, rows[:-10])
        shop.add(rows[-10:])
        shop.optimize()
        info, files = shop.info(), index_files(tmp_path)
        assert (info.segments, info.unindexed_rows) == (1, 0)
        graph = "symphonyqg" if Symphony.is_available() else "pipnn"
        assert all(kind in info.index_reason for kind in ("flat", "ivf", graph, info.index))
        assert any(name.endswith("ivf.index") for name in files)
    with nearkin.open(tmp_path) as db:
        shop = db.collection("shop")
        shop.optimize()
        assert (shop.info().index_reason, index_files(tmp_path)) == (info.index_reason, files)
        assert support.recall(shop.search(queries).ids, support.distances(queries, rows)) >= 0.94


def test_autotuning_runs_by_itself_at_rest_and_after_doubling(local, monkeypatch, rng):
    monkeypatch.setattr(policy, "AUTOTUNE_PAUSE", 0.2)
    monkeypatch.setattr(policy, "SAVE_PAUSE", 0.1)
    shop = local.create_collection("shop", 3, metric="cosine")
    for _ in range(2):
        shop.add(rng.normal(size=(5000, 3)))
        shop.wait_until_indexed()
        support.eventually(lambda: "the fastest" in shop.info().index_reason)
        assert shop.info().segments == 1


def test_a_named_index_is_honoured(local, data):
    shop = indexed(local, data[0], index="ivf")
    shop.optimize()
    assert (shop.info().index, shop.info().index_reason) == ("ivf", "it was asked for")


def test_few_distinct_vectors_are_searched_exactly(local, rng):
    shop = local.create_collection("shop", 2)
    shop.add(rng.integers(2, size=(5000, 2)))
    shop.optimize()
    assert shop.info().background_error is None
    assert shop.search([1, 1], k=50).distances.max() == 0


def test_a_builder_that_fails_gives_its_traceback(tmp_path):
    spec = build.BuildSpec(str(tmp_path / "missing"), str(tmp_path), Settings(2))
    with pytest.raises(RuntimeError, match="FileNotFoundError") as failure:
        build.build_in_subprocess(spec, lambda: True)
    assert "Traceback" in "".join(traceback.format_exception_only(failure.value))


def test_a_failed_build_is_shown_and_tried_again(local, monkeypatch, data):
    def fail(order):
        raise OSError("no luck")

    with monkeypatch.context() as patch:
        patch.setattr(build, "build", fail)
        with pytest.raises(nearkin.FailedPrecondition, match="no luck"):
            indexed(local, data[0])
        shop = local.collection("shop")
        assert "no luck" in shop.info().background_error
        assert shop.search(data[0][5]).ids[0, 0] == 5
    support.eventually(lambda: shop.info().index == "ivf" and not shop.info().background_error)


def test_a_write_that_keeps_more_text_than_a_reply_may_hold_is_applied(local, monkeypatch):
    shop = local.create_collection("shop", 1)
    shop.upsert(range(100), [[0]] * 100, metadata={"text": ["x" * 100] * 100})
    monkeypatch.setattr("nearkin.core.limits.REPLY_BYTES", 1000)
    shop.upsert(range(100), [[1]] * 100)
    assert shop.get([7]).metadata["text"].tolist() == ["x" * 100]
    with pytest.raises(nearkin.ResourceExhausted, match="reply would have"):
        shop.search([[0]] * 9, 100, fields=["text"])
