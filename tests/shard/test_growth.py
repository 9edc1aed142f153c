"""Reads that follow a write, which must not pay again for all the rows or all the classes."""

import tracemalloc
from functools import partial

import numpy as np
import pytest
from sklearn import metrics

from nearkin import col
from nearkin_server.predict import linear, scoring
from nearkin_server.segment import distinct
from nearkin_server.shard.optimizer.scheduler import Scheduler


@pytest.fixture(autouse=True)
def no_merges(monkeypatch):
    monkeypatch.setattr(Scheduler, "add", lambda *_: None)


def peak_bytes(call):
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("label_of", [int, "class é{}".format, lambda n: n % 40 == 0])
def test_the_classes_are_those_of_the_live_rows_after_every_write(local, rng, label_of):
    shop, size = local.create_collection("shop", 2), 12_000
    labels = dict(enumerate(map(label_of, rng.zipf(1.5, size).clip(max=300).tolist())))
    shop.upsert(list(labels), rng.random((size, 2)), labels=list(labels.values()))
    for step in range(60):
        if step % 5:
            ids = rng.choice(list(labels), rng.choice([1, 30, 400]), replace=False).tolist()
        else:
            doomed = labels[rng.choice(list(labels)).item()]
            ids = [id for id, label in labels.items() if label == doomed][:2000]
        if step % 3 == 0:
            shop.delete(ids)
            for id in ids:
                del labels[id]
        else:
            new = [
                label_of(n) if n % 9 else None for n in rng.integers(400, size=len(ids)).tolist()
            ]
            if step % 3 == 1:
                shop.update(ids, labels=new)
            else:
                shop.upsert(ids, rng.random((len(ids), 2)), labels=new)
            labels.update(zip(ids, new, strict=True))
        assert shop.classify([0, 0]).classes.tolist() == sorted(set(labels.values()) - {None})


def test_a_vote_after_a_write_reads_neither_every_row_nor_every_class(local, rng, monkeypatch):
    shop, rows = local.create_collection("shop", 2), 30_000
    labels = [f"class {row % 5000}" for row in range(rows)]
    shop.upsert(range(rows), rng.random((rows, 2)), labels=labels)
    sizes = []

    def counting(function):
        return lambda array: sizes.append(len(array)) or function(array)

    for name in ("sorted_distinct", "from_arrow", "ValueIndex"):
        monkeypatch.setattr(distinct, name, counting(getattr(distinct, name)))
    for id in range(rows - 5, rows):
        sizes.clear()
        shop.upsert([id], [[0, 0]], labels=["class 7"])
        shop.update([id - 100], labels=["a new class"])
        assert len(shop.classify([0, 0]).classes) == 5001
    assert 0 < max(sizes) <= 5


@pytest.mark.parametrize("where", [None, col("size") < 30])
def test_a_scan_during_deletes_sorts_the_rows_once(local, rng, where):
    shop, rows = local.create_collection("shop", 2), 100_000
    sizes = rng.integers(100, size=rows)
    shop.upsert(range(rows), rng.random((rows, 2)), metadata={"size": sizes})
    # Rows that are written again keep their places in a scan, but not in their segment.
    shop.upsert(rng.permutation(rows), rng.random((rows, 2)))
    is_expected = sizes < (100 if where is None else 30)
    is_expected[20_000:60_000] = False
    shop.delete(range(20_000, 60_000))
    pages, seen, peaks = shop.scan(where, page_size=1000), [], []
    for doomed in range(rows - 1, rows - 6, -1):
        shop.delete([doomed])
        is_expected[doomed] = False
        peaks.append(peak_bytes(lambda: seen.append(next(pages).ids)))
    seen += [page.ids for page in pages]
    assert np.concatenate(seen).tolist() == np.flatnonzero(is_expected).tolist()
    assert peaks[-1] < 6 * rows


def test_an_audit_of_many_classes_has_no_table_of_rows_by_classes(rng, monkeypatch):
    monkeypatch.setattr(linear, "_STEPS", 2)
    rows, classes = 40_000, 1000
    points, truth, numbers = rng.random((rows, 2)), np.arange(rows) % classes, np.arange(rows)
    opinion = linear.LinearOpinion(points, truth, numbers, classes)
    judged = []
    assert peak_bytes(lambda: judged.extend(opinion.judge(points, truth, numbers))) < rows * classes
    some = slice(rows - 50, rows)
    alone, _ = opinion.judge(points[some], truth[some], numbers[some])
    np.testing.assert_allclose(judged[0][some], alone, rtol=1e-4)
    assert linear.is_feasible(rows, 2, classes)
    assert not linear.is_feasible(rows, 2, 10 * classes)


@pytest.mark.filterwarnings("ignore:y_pred contains classes", "ignore:The number of unique classes")
@pytest.mark.parametrize("name", scoring.BY_CLASS)
@pytest.mark.parametrize("classes", [3, 400])
def test_scores_by_class_need_no_table_of_folds_by_classes(rng, name, classes):
    truth, others = rng.integers(classes, size=(2, 500)) * 1000
    guesses, folds = np.where(rng.random(500) < 0.5, truth, others), np.arange(500) % 10
    oracle = metrics.balanced_accuracy_score
    if name == "f1_macro":
        oracle = partial(metrics.f1_score, average="macro")
    expected = [oracle(truth[folds != fold], guesses[folds != fold]) for fold in range(11)]
    score = partial(scoring.class_scores, name, guesses, truth, folds)
    np.testing.assert_allclose(score(), expected, rtol=0, atol=1e-13)
    assert peak_bytes(score) < 200_000
