"""Evaluation, stored defaults, coverage and scaling."""

import numpy as np
import pandas as pd
import pytest
from sklearn import datasets, metrics
from sklearn.model_selection import LeaveOneOut, cross_val_predict
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.preprocessing import StandardScaler

import nearkin
from nearkin import AlreadyExists, FailedPrecondition, InvalidArgument, Scale, col
from tests import support

WINE, GRAPES = datasets.load_wine(return_X_y=True)


def curve(report, vote):
    return next(curve.scores for curve in report.grid if curve.vote == vote)


def test_the_grid_is_leave_one_out(create):
    shop = create(13, dtype="float64")
    shop.add(WINE, labels=GRAPES)
    report = shop.evaluate()
    for k in (1, 7, 64):
        peer = KNeighborsClassifier(k, weights="distance").fit(WINE, GRAPES)
        assert curve(report, "weighted")[k - 1] == pytest.approx(peer.score(None, GRAPES))
    [best] = [
        c for c in report.grid if (c.vote, c.temperature) == (report.vote, report.temperature)
    ]
    assert best.scores[report.k - 1] == max(c.scores.max() for c in report.grid)
    assert (report.task, report.rows, report.copies) == ("classify", 178, 0)
    assert (
        report.score == report.score_without_copies == pytest.approx(report.confusion.trace() / 178)
    )

    true, predicted = (np.repeat(a.ravel(), report.confusion.ravel()) for a in np.indices((3, 3)))
    precision, recall, _, rows = metrics.precision_recall_fscore_support(true, predicted)
    assert np.allclose([report.precision, report.recall], [precision, recall])
    assert report.support.tolist() == rows.tolist() == np.bincount(GRAPES).tolist()


def test_regression_is_scored_by_its_errors(create):
    rows, values = datasets.load_diabetes(return_X_y=True)
    shop = create(10, dtype="float64")
    shop.add(rows[:150], metadata={"progress": values[:150]})
    report = shop.evaluate(target="progress", apply=True)
    predicted = cross_val_predict(
        KNeighborsRegressor(9), rows[:150], values[:150], cv=LeaveOneOut()
    )
    assert curve(report, "mean")[8] == pytest.approx(metrics.r2_score(values[:150], predicted))
    assert report.r2 == pytest.approx(1 - report.rmse**2 / values[:150].var())
    assert 0 < report.mae < report.rmse
    assert shop.regress(rows[0], target="progress").k == report.k != 5
    assert shop.classify(rows[0], target="progress").k == 5
    with pytest.raises(FailedPrecondition, match="numbers"):
        _ = report.confusion


def test_the_choice_does_not_inflate_the_score(local, rng):
    gains = []
    for number in range(20):  # the labels are noise, so the true score is a half
        shop = local.create_collection(str(number), 4)
        shop.add(rng.normal(size=(100, 4)), labels=np.arange(100) % 2)
        report = shop.evaluate()
        gains.append([report.score, max(c.scores.max() for c in report.grid)])
    reported, picked = np.mean(gains, axis=0)
    assert reported < 0.53 < picked


@pytest.mark.parametrize("metric", support.METRICS)
@pytest.mark.parametrize("times", [2, 90])
def test_copies_do_not_fool_the_choice(local, metric, times):
    rows = StandardScaler().fit_transform(WINE)[::2] + np.arange(13) % 2
    labels = GRAPES[::2] ^ (np.arange(89) % 7 == 0)
    once, often = (local.create_collection(name, 13, metric=metric, index="flat") for name in "ab")
    once.add(rows, labels=labels)
    often.add(np.tile(rows, (times, 1)), labels=np.tile(labels, times))
    honest, report = once.evaluate(), often.evaluate()
    assert curve(report, "majority")[0] == pytest.approx(curve(honest, "majority")[0])
    assert report.score_without_copies < 0.9
    if metric != "dot":  # where a copy need not be among the neighbours
        assert report.copies == 1
        assert report.score >= report.score_without_copies


def test_a_vote_that_obeys_a_lone_copy_is_not_chosen(local, rng):
    """Equal rows of a table may have different labels, and then a copy is just one more voter."""

    def draw(size):
        rows = rng.integers(30, size=(size, 2))
        return rows, np.sin(rows[:, 0] / 2) + 0.5 * rng.normal(size=size)

    (rows, values), (queries, truth) = draw(1000), draw(2000)
    shop = local.create_collection("shop", 2)
    shop.add(rows, labels=values)
    shop.evaluate(apply=True)
    plain = metrics.r2_score(truth, shop.regress(queries, k=10, vote="mean").values)
    assert metrics.r2_score(truth, shop.regress(queries).values) > plain - 0.01


def test_a_stored_choice_lasts_and_can_be_overridden(tmp_path):
    with nearkin.open(tmp_path) as db:
        shop = db.create_collection("wine", 13)
        shop.add(WINE, labels=GRAPES)
        shop.evaluate()
        assert (shop.classify(WINE[0]).k, shop.classify(WINE[0]).vote) == (5, "majority")
        report = shop.evaluate(apply=True)
        shop.add(WINE[0], labels=[0])
    with nearkin.open(tmp_path) as db:
        shop = db.collection("wine")
        result = shop.classify(WINE[0])
        assert (result.k, result.vote) == (report.k, report.vote) != (5, "majority")
        assert result.temperature == report.temperature
        assert shop.classify(WINE[0], k=3, vote="weighted").k == 3
        assert shop.regress(WINE[0]).vote == "mean"


def test_too_little_to_evaluate(create):
    shop = create()
    with pytest.raises(FailedPrecondition, match="empty"):
        shop.evaluate()
    shop.add([[1, 1]] * 3, labels=["a", "b", None])
    with pytest.raises(FailedPrecondition, match="distinct"):
        shop.evaluate()
    with pytest.raises(InvalidArgument, match="needs numbers"):
        shop.evaluate(task="regress")
    shop.add([2, 2], labels=["a"])
    assert shop.evaluate().rows == 3
    with pytest.raises(FailedPrecondition, match="9 labelled rows"):
        shop.classify([1, 1], k=1, coverage=0.9)
    with pytest.raises(InvalidArgument, match="between 0 and 1"):
        shop.classify([1, 1], coverage=90)
    with pytest.raises(FailedPrecondition, match="coverage"):
        _ = shop.classify([1, 1], k=1).sets


def noisy(rng, size):
    points = rng.uniform(-1, 1, size=(size, 2))
    return points, points[:, 0] + (0.05 + 0.3 * np.abs(points[:, 1])) * rng.normal(size=size)


def covered(sets, truth):
    return np.mean([true in own for true, own in zip(truth, sets, strict=True)])


def test_sets_and_intervals_cover_as_asked(create, rng):
    (rows, values), (queries, truth) = noisy(rng, 6000), noisy(rng, 6000)
    names = np.array(list("abcdefgh"))
    labels, classes = (names[np.digitize(v, np.linspace(-1, 1, 7))] for v in (values, truth))
    shop = create()
    shop.add(rows, labels=labels, metadata={"value": values})
    for coverage in (0.8, 0.9, 0.95):
        result = shop.classify(queries, coverage=coverage)
        assert covered(result.sets, classes) == pytest.approx(coverage, abs=0.02)
        assert np.array_equal(result.labels, shop.classify(queries).labels)
        low, high = shop.regress(queries, target="value", coverage=coverage).intervals.T
        assert ((low <= truth) & (truth <= high)).mean() == pytest.approx(coverage, abs=0.02)
    is_calm = np.abs(queries[:, 1]) < 0.3
    assert (high - low)[is_calm].mean() < 0.8 * (high - low)[~is_calm].mean()
    assert shop.classify(queries[:0], coverage=0.9).sets == []


def test_calibration_follows_the_data_and_the_filter(local, rng):
    shop, rows = local.create_collection("shop", 2), rng.random((4000, 2))
    is_left = rows[:, 0] < 0.5
    shop.add(rows, labels=is_left * 1, metadata={"half": np.arange(4000) % 2})
    assert {len(own) for own in shop.classify(rows + 1e-4, coverage=0.95).sets} <= {0, 1}
    shop.update(range(0, 4000, 2), labels=np.arange(2000) + 2)  # no neighbour tells these
    assert {len(own) for own in shop.classify(rows[:9], coverage=0.95).sets} == {2002}
    assert max(map(len, shop.classify(rows, coverage=0.95, where=col("half") == 1).sets)) == 1


def test_scaling_is_as_in_scikit_learn(db, create):
    table = pd.DataFrame(np.c_[WINE, np.full(178, 0.1)], columns=list("abcdefghijklmn"))
    scale, peer = Scale.fit(table), StandardScaler().fit(table)
    assert np.allclose([scale.mean, scale.deviation], [peer.mean_, peer.scale_])
    assert np.allclose(Scale.fit_pages([table[:9], table[9:]]).deviation, scale.deviation)
    shop, backwards = create(14, scale=scale, dtype="float64"), table[table.columns[::-1]]
    shop.add(backwards, labels=GRAPES)
    ids, distances = support.nearest(peer.transform(table + 0.1), peer.transform(table), 5)
    hits = shop.search(backwards + 0.1, k=5)
    assert np.array_equal(hits.ids, ids)
    assert np.allclose(hits.distances, distances)
    assert np.array_equal(shop.get(range(178)).vectors, table)
    assert np.array_equal(shop.similar([0], k=4).ids, shop.search(table[:1], k=5).ids[:, 1:])
    assert shop.info().scale == scale
    assert shop.evaluate().score > 0.94
    with pytest.raises(AlreadyExists, match="scale"):
        db.create_collection(shop.name, 14, scale=Scale.fit(table + 1), exist_ok=True)
    with pytest.raises(InvalidArgument, match="14 features, but dim is 3"):
        create(3, scale=scale)


def test_a_scaled_collection_is_indexed_and_reopened(tmp_path, rng):
    rows, _, queries = support.clustered(rng, 6000, 32)
    units = 10.0 ** rng.integers(-3, 4, 32)
    peer = StandardScaler().fit(rows)
    with nearkin.open(tmp_path) as db:
        shop = db.create_collection("shop", 32, index="ivf", scale=Scale.fit(rows * units))
        shop.add(rows * units)
        shop.wait_until_indexed()
    with nearkin.open(tmp_path) as db:
        shop = db.collection("shop")
        table = support.distances(peer.transform(queries), peer.transform(rows))
        assert shop.info().index == "ivf"
        assert support.recall(shop.search(queries * units).ids, table) >= 0.94
