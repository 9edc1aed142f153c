"""Scores, votes and coverage where some classes are small, and labels that are whole numbers."""

import numpy as np
import pytest
from sklearn import metrics

import nearkin
from nearkin import InvalidArgument, col
from tests import support


def customers(rng, size, share=0.1):
    churns = rng.random(size) < share
    return rng.normal(size=(size, 2)) + churns[:, None], np.where(churns, "churns", "stays")


def covered(sets, truth):
    return np.array([true in own for true, own in zip(truth, sets, strict=True)])


def test_a_balanced_vote_divides_by_the_size_of_each_class(create, rng):
    (rows, labels), (queries, _) = customers(rng, 400), customers(rng, 50)
    shop = create(dtype="float64")
    shop.add(rows, labels=labels, metadata={"early": np.arange(400) < 150})
    for where, size in ((None, 400), (col("early") == True, 150)):  # noqa: E712
        voted = labels[support.nearest(queries, rows[:size], 15)[0]]
        votes = np.stack(
            [(voted == c).sum(1) / (labels[:size] == c).sum() for c in np.unique(labels)]
        )
        result = shop.classify(queries, k=15, balanced=True, where=where)
        assert np.allclose(result.probabilities, (votes / votes.sum(axis=0)).T)

    report = shop.evaluate(scoring="balanced_accuracy", apply=True)
    assert report.balanced
    assert (report.scoring, report.baseline) == ("balanced_accuracy", 0.5)
    assert report.score == pytest.approx(report.recall.mean())
    stored, plain = shop.classify(queries), shop.classify(queries, balanced=False)
    assert (stored.labels == "churns").sum() > (plain.labels == "churns").sum()
    with pytest.raises(InvalidArgument, match="not for classify"):
        shop.evaluate(task="classify", scoring="r2")


@pytest.mark.parametrize("scoring", ["accuracy", "balanced_accuracy", "f1_macro"])
def test_scores_are_those_of_scikit_learn(local, rng, scoring):
    rows, labels = customers(rng, 300)
    shop = local.create_collection("shop", 2, dtype="float64")
    shop.add(rows, labels=labels)
    report, peer = shop.evaluate(scoring=scoring), metrics.get_scorer(scoring)
    churning = (labels[support.nearest(rows, rows, 8)[0][:, 1:]] == "churns").sum(axis=1)
    for guesses, score in (
        (np.where(churning > 3, "churns", "stays"), report.grid[0].scores[6]),
        (np.full(300, "stays"), report.baseline),
    ):
        assert score == pytest.approx(peer._score_func(labels, guesses, **peer._kwargs))


def test_a_balanced_default_is_kept(tmp_path, rng):
    rows, labels = customers(rng, 300)
    with nearkin.open(tmp_path) as db:
        db.create_collection("shop", 2).add(rows, labels=labels)
        db.collection("shop").evaluate(scoring="balanced_accuracy", apply=True)
        before = db.collection("shop").classify(rows).probabilities
    with nearkin.open(tmp_path) as db:
        assert np.array_equal(db.collection("shop").classify(rows).probabilities, before)
        assert np.array_equal(
            db.collection("shop").classify(rows, balanced=True).probabilities, before
        )


def test_coverage_holds_for_a_small_class(local, rng):
    (rows, labels), (queries, truth) = customers(rng, 5000), customers(rng, 3000, 0.5)
    shop = local.create_collection("shop", 2)
    shop.add(rows, labels=labels)
    shop.add([[9, 9]], labels=["unheard of"])
    for balanced in (False, True):
        sets = shop.classify(queries, coverage=0.9, balanced=balanced).sets
        for label in ("churns", "stays"):
            assert covered(sets, truth)[truth == label].mean() == pytest.approx(0.9, abs=0.04)
        assert not any("unheard of" in own for own in sets)


def test_a_class_that_a_random_sample_would_miss_is_calibrated(local, rng, monkeypatch):
    monkeypatch.setattr("nearkin_server.query.predicting.predictions._CALIBRATION_ROWS", 400)
    shares = []
    for name in "abcd":  # The sample of 400 alone would have 6 rows of the small class.
        (rows, labels), (queries, truth) = customers(rng, 8000, 0.015), customers(rng, 300, 1)
        shop = local.create_collection(name, 2)
        shop.add(rows, labels=labels)
        shares.append(covered(shop.classify(queries, coverage=0.7).sets, truth).mean())
    assert np.mean(shares) == pytest.approx(0.7, abs=0.08)


def test_rare_classes_share_a_threshold(local, rng):
    centres = rng.normal(size=(201, 4))
    labels, truth = (np.r_[np.zeros(1000, int), np.arange(1600) % 200 + 1] for _ in range(2))
    rows, queries = (centres[labels] + 0.3 * rng.normal(size=(2600, 4)) for _ in range(2))
    shop = local.create_collection("shop", 4)
    shop.add(rows, labels=labels)
    sets = shop.classify(queries, coverage=0.9).sets
    assert covered(sets, truth)[truth > 0].mean() == pytest.approx(0.9, abs=0.03)
    assert np.mean(list(map(len, sets))) < 10


def test_a_class_that_neighbours_cannot_find_is_in_every_set(local, rng):
    shop, rows = local.create_collection("shop", 2), rng.random((4000, 2))
    labels = np.where(np.arange(4000) < 20, 2, rows[:, 0] < 0.5)
    shop.add(rows, labels=labels)
    sets = shop.classify(rng.random((200, 2)), coverage=0.9).sets
    assert all(2 in own for own in sets)
    assert np.mean(list(map(len, sets))) < 2.1


def test_whole_numbers_are_judged_by_the_rows(local, rng):
    centres = rng.normal(size=(100, 4))
    kinds = rng.integers(100, size=800)
    rows = centres[kinds] + 0.1 * rng.normal(size=(800, 4))
    targets = {
        "price": (200_000 + 30_000 * (rows[:, 0] + 0.5 * rng.normal(size=800))).astype(int),
        "age": (50 + 8 * (rows[:, 1] + rng.normal(size=800))).astype(int),
        "product": rng.integers(10**6, size=100)[kinds],
        "hard": rng.integers(100, size=800),
        "stars": rng.integers(1, 6, size=800),
        "unclear": rng.integers(10**6, size=800),
    }
    shop = local.create_collection("shop", 4)
    shop.add(rows, metadata=targets)
    tasks = [shop.evaluate(target=name, sample=50).task for name in list(targets)[:-1]]
    assert tasks == ["regress", "regress", "classify", "classify", "classify"]
    assert shop.audit(target="price").rare_labels.size == 0
    with pytest.raises(InvalidArgument, match="could be quantities or classes"):
        shop.evaluate(target="unclear", apply=True)
    assert shop.evaluate(target="unclear", scoring="r2").task == "regress"
