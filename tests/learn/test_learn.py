"""Learning a space: what it gains, what it reports, and what the new collection holds."""

import shutil
import sqlite3
import threading
import uuid

import numpy as np
import pandas as pd
import pytest

import nearkin
from nearkin import AlreadyExists, FailedPrecondition, InvalidArgument, NotFound, Scale
from nearkin.core.rpc import Rpc
from nearkin.v1 import learn_pb2
from nearkin.v1.evaluate_pb2 import SetDefaultVoteRequest
from nearkin_server.predict import hashing
from nearkin_server.service import archive
from tests import support


def noisy(rng, size, dim=12):
    """The label is told by two features, and the others drown them."""
    rows = rng.normal(size=(size, dim)).astype(np.float32)
    return rows, (rows[:, 0] * rows[:, 1] > 0) * 1


def houses(rng, size):
    table = pd.DataFrame(rng.normal(size=(size, 6)), columns=[*"abcde", "area"])
    table["town"] = rng.choice(["Ayr", "Bath", None], size)
    return table, (2e5 + 4e4 * table.area + 6e4 * (table.town == "Bath")).astype(int)


@pytest.fixture
def name(db):
    yield (name := uuid.uuid4().hex)
    if name in db.list_collections():
        db.drop_collection(name)


def test_a_learned_collection_predicts_better_and_keeps_its_rows(db, create, name, rng):
    (rows, labels), (queries, truth) = noisy(rng, 500), noisy(rng, 1000)
    ids, shop = [f"row {n}" for n in range(500)], create(12)
    shop.upsert(ids, rows, labels=labels, metadata={"n": np.arange(500)})
    shop.upsert(["bare"], rows[0] + 1)
    report, learned = shop.learn(name), db.collection(name)

    before, after = ((own.classify(queries).labels == truth).mean() for own in (shop, learned))
    assert before < 0.8 < 0.9 < after
    assert report.score == pytest.approx(after, abs=0.06)
    assert report.baseline < report.score_before < report.score
    assert set(list(report.importance)[:2]) == {0, 1}
    assert sum(report.importance.values()) == pytest.approx(1)
    assert shop.info().scale is None

    [old], [new] = shop.scan(), learned.scan()
    assert new.to_pandas().drop(columns="vector").equals(old.to_pandas().drop(columns="vector"))
    assert np.array_equal(new.vectors, old.vectors)
    result = learned.classify(queries[:9], explain=True)
    assert (result.k, result.vote) == (report.k, report.vote)
    map = learned.info().scale.map
    matrix = map.matrix if map.matrix.ndim == 2 else np.diag(map.matrix)
    nearest, distances = support.nearest(queries[:9] @ matrix, rows @ matrix, report.k)
    assert np.array_equal(result.neighbors.ids[:, 0], np.array(ids)[nearest[:, 0]])
    assert np.allclose(result.neighbors.distances, distances, atol=1e-4)
    with pytest.raises(AlreadyExists, match="replaces nothing"):
        shop.learn(name)


def test_a_learned_table_survives_a_restart_and_a_backup(tmp_path, rng):
    (table, prices), (queries, truth) = houses(rng, 400), houses(rng, 200)
    with nearkin.open(tmp_path / "data") as db:
        db.create_collection("houses", scale=Scale.fit(table)).add(table, labels=prices)
        report = db.collection("houses").learn("learned")
        db.collection("learned").add(table[:1], labels=[200_000])
        values = db.collection("learned").regress(queries).values
        archive.write(tmp_path / "backup", archive.fetch(db, ["learned"]))
    assert (report.task, set(list(report.importance)[:2])) == ("regress", {"area", "town"})
    assert 1 - np.square(values - truth).mean() / truth.var() > 0.95 > report.score_before
    with nearkin.open(tmp_path / "data") as db:
        archive.load(db, archive.read(tmp_path / "backup"), {"learned": "restored"}, {})
        for name in ("learned", "restored"):
            assert np.allclose(db.collection(name).regress(queries).values, values)
            assert (
                db.collection(name).count(nearkin.col("town") == "Ayr")
                >= (table.town == "Ayr").sum()
                > 0
            )


@pytest.mark.parametrize(("metric", "dtype"), [("cosine", "float16"), ("dot", "float64")])
def test_wide_rows_are_searched_in_fewer_dimensions(tmp_path, rng, metric, dtype):
    turn = np.linalg.qr(rng.normal(size=(120, 120)))[0]
    labels = rng.integers(2, size=1500)
    rows = rng.normal(size=(1500, 120)) * np.r_[1, np.full(9, 8), np.full(110, 0.3)]
    rows = (rows + np.outer(labels, np.eye(120)[0] * 4)) @ turn
    with nearkin.open(tmp_path) as db:
        shop = db.create_collection("shop", 120, metric=metric, dtype=dtype)
        shop.add(rows, labels=np.where(np.arange(1500) < 600, labels, None))
        report = shop.learn("learned")
        hits = db.collection("learned").search(rows[:5], k=3, vectors=True)
    assert (report.method, report.dim) == ("matrix", 96)
    with nearkin.open(tmp_path) as db:
        learned = db.collection("learned")
        assert np.array_equal(learned.search(rows[:5], k=3).ids, hits.ids)
        assert np.array_equal(hits.vectors[:, 0], rows[:5].astype(dtype))
        assert (learned.classify(rows[600:]).labels == labels[600:]).mean() > 0.9


@pytest.mark.parametrize("copies", [1, 3])
def test_noise_is_no_gain(local, rng, copies):
    rows, labels = rng.normal(size=(200, 60)), rng.integers(2, size=200)
    shop = local.create_collection("shop", 60, metric="l1")
    shop.add(np.tile(rows, (copies, 1)), labels=np.tile(labels, copies))
    shop.update(range(200 * copies), metadata={"number": np.tile(rng.normal(size=200), copies)})
    for target in ("label", "number"):
        report = shop.learn(target, target=target)
        assert (report.method, report.importance) == ("plain", {})
        assert report.score == report.score_before < report.baseline + 0.1
        info = local.collection(target).info()
        assert (info.metric, info.scale, info.rows) == ("l1", None, 200 * copies)


def test_scores_and_coverage_come_from_rows_that_the_fit_never_saw(local, rng):
    """With so many features for so few rows, the map all but learns its rows by heart."""

    def draw(size):
        rows = rng.normal(size=(size, 90))
        return rows, (rows[:, :3].sum(axis=1) + rng.normal(size=size) > 0) * 1

    (rows, labels), (queries, truth) = draw(800), draw(2000)
    local.create_collection("shop", 90).add(rows, labels=labels)
    report = local.collection("shop").learn("learned")
    learned = local.collection("learned")
    result, evaluation = learned.classify(queries, coverage=0.9), learned.evaluate()
    assert report.method != "plain"
    assert evaluation.rows == report.rows < 240
    assert evaluation.score == pytest.approx((result.labels == truth).mean(), abs=0.06)
    covered = [true in own for true, own in zip(truth, result.sets, strict=True)]
    assert np.mean(covered) == pytest.approx(0.9, abs=0.05)


@pytest.mark.parametrize("unit", [1e-60, 1e100])
def test_features_of_any_size_are_learned(local, rng, unit):
    rows = rng.normal(size=(300, 4))
    shop = local.create_collection("shop", 4, dtype="float64")
    shop.add(rows * [1e-6, 1e3, 1, 0] * unit, labels=rows[:, 0] > 0)
    assert shop.learn("learned").score > 0.9


def test_which_rows_are_held_out_never_changes():
    rows = np.array([[0.0, 1], [-0.0, 1], [np.nan, 2], [-np.nan, 2], [3, 1e30]])
    keys = hashing.row_keys(rows)
    assert (keys >> np.uint64(48)).tolist() == [9817, 9817, 33521, 33521, 40043]
    assert np.array_equal(hashing.row_keys(rows[:4].astype(np.float16)), keys[:4])


def test_balanced_scoring_and_learning_again(local, rng):
    rows = rng.normal(size=(800, 10))
    labels = rows[:, 0] + 0.3 * rng.normal(size=800) > 1.2
    shop = local.create_collection("shop", 10, metric="l1")
    shop.add(rows, labels=labels, metadata={"constant": 1})
    first = local.collection("shop").learn("a", scoring="balanced_accuracy")
    again = local.collection("a").learn("b", scoring="balanced_accuracy")
    assert (first.baseline, first.balanced) == (0.5, True)
    assert first.score > first.score_before
    assert (again.score_before, again.score) == pytest.approx((first.score_before, first.score))
    assert local.collection("a").learn("c", target="constant").method == "plain"
    assert [local.collection(name).info().metric for name in "abc"] == ["l2", "l2", "l1"]


def test_what_cannot_be_learned(local):
    shop, bits = (
        local.create_collection("shop", 2),
        local.create_collection("b", 8, metric="hamming"),
    )
    with pytest.raises(FailedPrecondition, match="empty"):
        shop.learn("new")
    shop.add([[1, 1]] * 3, labels=["a", "b", "a"])
    for call, error, message in [
        (lambda: shop.learn("new"), FailedPrecondition, "distinct"),
        (lambda: shop.learn("@new"), InvalidArgument, "cannot start"),
        (lambda: shop.learn("new", scoring="r2"), InvalidArgument, "needs numbers"),
        (lambda: shop.learn("new", target="nope"), InvalidArgument, "no field"),
        (lambda: bits.learn("new"), InvalidArgument, "bits"),
        (lambda: local.call(Rpc("Learn", learn_pb2.LearnRequest(token="x"))), NotFound, "token"),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert local.list_collections() == ["b", "shop"]
    shop.add([2, 2], labels=["b"])
    assert shop.learn("new").method == "plain"


def test_a_retry_follows_the_same_work(local, rng):
    local.create_collection("shop", 12).add(noisy(rng, 30)[0], labels=np.arange(30) % 2)
    request = learn_pb2.LearnRequest(collection="shop", name="new", request_id="once")
    while (first := local.call(Rpc("Learn", request))).token:
        pass
    assert local.call(Rpc("Learn", request)) == first


def test_a_default_vote_that_no_longer_fits_does_not_stop_a_restore(local):
    shop = local.create_collection("shop", 1)
    vote = SetDefaultVoteRequest(collection="shop", task="TASK_REGRESS", choice={"k": 3})
    local.call(Rpc("SetDefaultVote", vote))
    shop.add([1], labels=["text"])
    archive.load(local, list(archive.fetch(local, [])), {"shop": "restored"}, {})
    assert local.collection("restored").count() == 1


def test_a_write_does_not_log_the_scale(tmp_path):
    def logged(scale, directory):
        with nearkin.open(directory) as db:
            db.create_collection("shop", 2000, scale=scale).add(np.ones(2000))
            [path] = directory.glob("collections/*/log.sqlite")
            with sqlite3.connect(path) as log:
                return log.execute("SELECT sum(length(body)) FROM entries").fetchone()[0]

    scale = Scale(np.arange(2000), np.ones(2000), [f"feature {n}" for n in range(2000)])
    assert 8000 < logged(scale, tmp_path / "a") < logged(None, tmp_path / "b") + 20


def test_closing_stops_the_work_and_leaves_no_draft(tmp_path, rng, monkeypatch):
    is_copying = threading.Event()

    def never_indexed(*_):
        is_copying.set()

    monkeypatch.setattr(
        "nearkin_server.collection.local.LocalCollection.wait_until_indexed", never_indexed
    )
    with nearkin.open(tmp_path) as db:
        db.create_collection("shop", 12).add(noisy(rng, 30)[0], labels=np.arange(30) % 2)
        response = db.call(Rpc("Learn", learn_pb2.LearnRequest(collection="shop", name="new")))
        assert is_copying.wait(30) and response.token and response.stage
        assert db.list_collections() == ["shop"]
        assert [part.state.name for part in archive.fetch(db, []) if part.state.name] == ["shop"]
        killed = shutil.copytree(tmp_path, tmp_path.with_name(f"{tmp_path.name}-killed"))
    assert len(list(tmp_path.glob("collections/*"))) == 1

    assert len(list(killed.glob("collections/*"))) == 2
    with nearkin.open(killed) as db:
        assert db.list_collections() == ["shop"]
        assert len(list(killed.glob("collections/*"))) == 1
        with pytest.raises(FailedPrecondition, match="stopped"):
            db.call(Rpc("Learn", learn_pb2.LearnRequest(token=response.token)))
