import numpy as np
import pytest
from sklearn import datasets
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor

from nearkin import FailedPrecondition, InvalidArgument, col
from tests import support


@pytest.mark.parametrize("metric", ["l2", "l1", "cosine"])
@pytest.mark.parametrize("name", ["iris", "wine", "digits", "diabetes"])
def test_votes_equal_scikit_learns(create, name, metric):
    X, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    held = np.arange(len(X)) % 4 == 0
    rows, labels, queries = X[~held], y[~held], X[held]
    distances = support.nearest(queries, rows, 6, metric)[1]
    queries = queries[distances[:, 5] - distances[:, 4] > 1e-5 * distances[:, 5]]
    assert len(queries) > held.sum() / 3
    for dtype, tolerance in (("float64", 1e-7), ("float32", 1e-4)):
        shop = create(X.shape[1], metric=metric, dtype=dtype, index="flat")
        shop.add(rows, labels=labels)
        for weights, vote in (("uniform", None), ("distance", "weighted")):
            options = {"weights": weights, "metric": metric}
            expected = KNeighborsRegressor(**options).fit(rows, labels).predict(queries)
            values = shop.regress(queries, vote=vote).values
            np.testing.assert_allclose(values, expected, tolerance, tolerance)
            peer = KNeighborsClassifier(**options).fit(rows, labels)
            result = shop.classify(queries, vote=vote, ties="smallest")
            assert np.array_equal(result.classes, peer.classes_)
            assert np.array_equal(result.labels, peer.predict(queries))
            np.testing.assert_allclose(
                result.probabilities, peer.predict_proba(queries), 0, tolerance
            )


def test_padding_never_votes(create):
    shop = create(1)
    shop.add([[0], [1], [2]], labels=["a", "a", "b"])
    with pytest.warns(UserWarning, match="k is 7, but only 3"):
        result = shop.classify([2], k=7, explain=True)
    assert (result.labels.tolist(), result.k, result.vote) == (["a"], 7, "majority")
    assert result.confidence == pytest.approx([2 / 3])
    assert result.neighbors.labels.tolist() == [["b", "a", "a"]]


def test_at_distance_zero_only_those_vote(create):
    shop = create(1)
    shop.add([[0], [0.1], [0.2]], labels=["a", "b", "b"])
    result = shop.classify([0], k=3, vote="weighted")
    assert (result.labels.tolist(), result.probabilities.tolist()) == (["a"], [[1, 0]])


def test_ties(create):
    shop = create(1)
    shop.add([[1], [3]], labels=["b", "a"])
    assert shop.classify([0], k=2).labels.tolist() == ["b"]
    assert shop.classify([0], k=2, ties="smallest").labels.tolist() == ["a"]


@pytest.mark.parametrize("metric", ["l2", "dot"])
def test_softmax_follows_its_formula(create, rng, metric):
    rows, values, queries = rng.normal(size=(60, 3)), rng.normal(size=60), rng.normal(size=(9, 3))
    shop = create(3, metric=metric, dtype="float64")
    shop.add(rows, labels=values)
    ids, distances = support.nearest(queries, rows, 8, metric)
    for temperature in (0.3, None):
        result = shop.regress(queries, k=8, vote="softmax", temperature=temperature)
        weights = np.exp(-(distances - distances[:, :1]) / (temperature or result.temperature))
        mean = np.average(values[ids], axis=1, weights=weights)
        variance = np.average((values[ids] - mean[:, None]) ** 2, axis=1, weights=weights)
        np.testing.assert_allclose([result.values, result.spread], [mean, variance**0.5])
        np.testing.assert_allclose(result.nearest_distance, distances[:, 0])


def test_the_default_temperature_follows_the_scale_of_the_data(create, rng):
    rows, labels, queries = support.clustered(rng, 300, 4)
    results = []
    for scale in (1, 1024):
        shop = create(4)
        shop.add(rows * scale, labels=labels)
        results.append(shop.classify(queries * scale, vote="softmax"))
    assert results[1].temperature == pytest.approx(1024 * results[0].temperature)
    np.testing.assert_allclose(results[0].probabilities, results[1].probabilities)


def test_only_labelled_rows_vote(create):
    shop = create(1)
    with pytest.raises(FailedPrecondition, match="empty"):
        shop.classify([0])
    shop.add([[0], [1]])
    with pytest.raises(FailedPrecondition, match="no row has a label"):
        shop.regress([0])
    shop.add([[5], [6]], labels=[True, False], metadata={"size": [None, 2.5]})
    result = shop.classify([0], k=1)
    assert (result.labels.tolist(), result.nearest_distance.tolist()) == ([True], [5])
    assert shop.regress([0], k=1, target="size").values.tolist() == [2.5]
    with pytest.raises(FailedPrecondition, match="matches the filter"):
        shop.classify([0], where=col("id") < 2)


def test_classes_are_those_of_all_live_rows(create):
    shop = create(1)
    shop.add([[0], [1], [2]], labels=["z", "é", "B"])
    assert shop.classify([0], k=1, where=col("id") == 0).classes.tolist() == ["B", "z", "é"]
    assert shop.classify([0], k=1).probabilities.tolist() == [[0, 1, 0]]
    shop.delete([2])
    shop.update([1], labels=["a"])
    assert shop.classify([0], k=1).classes.tolist() == ["a", "z"]


def test_many_classes_and_a_split_batch(create):
    shop = create(1, index="kdtree")
    shop.add(np.arange(100_000)[:, None], labels=np.arange(100_000) * 2)
    shop.wait_until_indexed()
    result = shop.classify(np.arange(20_000)[:, None] + 0.25, k=3)
    assert np.array_equal(result.labels, np.arange(20_000) * 2)
    assert len(result.classes) == 100_000


@pytest.mark.parametrize(
    ("call", "options", "message"),
    [
        ("classify", {"vote": "weighted"}, "softmax"),
        ("classify", {"vote": "mean"}, "not for classify"),
        ("classify", {"vote": "best"}, "one of"),
        ("classify", {"temperature": 1}, "is for"),
        ("classify", {"vote": "softmax", "temperature": 0}, "above 0"),
        ("classify", {"target": "tags"}, "list values"),
        ("classify", {"target": "nope"}, "no field"),
        ("regress", {}, "needs numbers"),
        ("regress", {"vote": "majority", "target": "id"}, "not for regress"),
    ],
)
def test_votes_that_make_no_sense(create, call, options, message):
    shop = create(1, metric="dot")
    shop.add([1], labels=["a"], metadata={"tags": [["x"]]})
    with pytest.raises(InvalidArgument, match=message):
        getattr(shop, call)([1], k=1, **options)
