"""Boosted searches rank all matching rows by distance minus boost."""

from datetime import datetime, timedelta

import numpy as np
import pytest

from nearkin import InvalidArgument, col
from nearkin_server.segment.filters import boosts
from tests import support
from tests.shop import NOW, Shop, ids_of


def test_random_boosts_equal_the_reference(create, rng):
    vectors = rng.normal(size=(5000, 4))
    shop = Shop(create(4, dtype="float64", index="flat"), rng, vectors)
    for turn in range(30):
        if turn % 10 == 5:
            shop.change()
        boost, boosted = shop.random_boost(rng.choice([0.02, 0.3, 30]))
        where, allowed = shop.random_filter()
        queries, k = rng.normal(size=(rng.choice([1, 9]), 4)), int(rng.choice([1, 10, 40]))
        distances = shop.distances(queries)
        excluded = np.argsort(distances[0] - boosted)[: rng.choice([0, 7])]
        allowed = allowed & ~np.isin(np.arange(5000), excluded)
        cap = rng.choice([None, None, 2])
        groups = {"group_by": "brand", "per_group": cap} if cap else {}
        hits = shop.collection.search(
            queries, k, boost=boost, where=where, exclude=excluded, **groups
        )
        for rows, own in zip(hits, distances, strict=True):
            expected = shop.ranked(own - boosted, allowed, cap)[:k]
            assert ids_of(rows) == expected.tolist()
            np.testing.assert_allclose([row.distance for row in rows], own[expected])
            scores = (own - boosted)[expected]
            np.testing.assert_allclose([row.score for row in rows], scores, atol=1e-6)


@pytest.mark.parametrize("metric", ["cosine", "dot"])
def test_similar_and_recommend_take_a_boost(create, rng, metric):
    vectors = rng.normal(size=(400, 4))
    shop = Shop(create(4, dtype="float64", metric=metric), rng, vectors, metric)
    boost, boosted = 0.3 * col("sales").log1p(), 0.3 * np.log1p(shop.cells["sales"])
    distances, others = shop.distances(vectors[:3]), np.arange(400) > 2

    hits = shop.collection.similar(0, boost=boost, exclude=[1, 2])
    assert ids_of(hits[0]) == shop.ranked(distances[0] - boosted, others)[:10].tolist()

    weights = np.array([[1], [3], [0.5]])
    nearest = np.where(distances > 0, distances / weights, distances * weights).min(axis=0)
    hits = shop.collection.recommend(
        [0, 1, 2], positive_weights=weights.ravel(), strategy="best", boost=boost, fields=["brand"]
    )
    expected = shop.ranked(nearest - boosted, others)[:10]
    assert ids_of(hits[0]) == expected.tolist()
    np.testing.assert_allclose(hits.distances[0], nearest[expected])
    np.testing.assert_allclose(hits.scores[0], (nearest - boosted)[expected])

    # Diversity picks among the best by score, and starts with the very best.
    ranked = shop.ranked(distances[0] - 100 * boosted)
    hits = shop.collection.search(vectors[0], boost=100 * boost, diversity=0.9)
    assert hits.ids[0, 0] == ranked[0]
    assert set(hits.ids[0]) <= set(ranked[:50])


def test_a_gap_adds_nothing_and_leaves_the_other_terms(create):
    shop = create(1)
    assert shop.search([0], boost=col("a")).scores.tolist() == [[]]
    metadata = {"a": [None, 1, -5], "b": [2, None, 0], "attrs": [{"n": 1}, {"n": "x"}, None]}
    shop.add([[0], [0], [0]], metadata=metadata)

    def boosts_of(boost):
        hits = shop.search([0], boost=boost)
        return (-hits.scores[0, hits.ids[0].argsort()]).tolist()

    assert boosts_of(col("a") + col("b")) == [2, 1, -5]
    assert boosts_of(col("a") * col("b") + 1) == [1, 1, 1]
    assert boosts_of(col("a").log1p() + 4 / col("b")) == [2, np.log(2), 0]
    assert boosts_of(np.float32(0.1) * col("attrs")["n"]) == [0.1, 0, 0]
    assert boosts_of(~(col("a") > 0)) == [0, 0, 1]


def test_a_wrong_boost_says_why(create):
    shop = create(1)
    shop.add([[0]], metadata={"n": [1], "title": ["a"], "added": [datetime(2026, 1, 1)]})
    deep = col("n")
    for _ in range(40):
        deep = deep.log1p()
    for boost, message in [
        (lambda: col("m"), "no field is named 'm'"),
        (lambda: 2 * col("title"), "holds string values, which are not numbers"),
        (lambda: col("added") + 1, "use decay"),
        (lambda: col("added").decay(5, 1), "needs a time as its origin"),
        (lambda: col("n").decay(datetime(2026, 1, 1), 1), "needs a number as its origin"),
        (lambda: col("n").decay(None, 1), "one time or number"),
        (lambda: col("n").decay(0, timedelta(0)), "half_life must be above 0"),
        (lambda: col("n") * float("nan"), "finite number"),
        (lambda: col("n") + "1", "finite number"),
        (lambda: "0.1 * n", "boost must be a formula"),
        (lambda: deep, "depth of the formula is 33"),
        (lambda: sum(col("n") for _ in range(1100)), "number of nodes in the boost"),
    ]:
        with pytest.raises(InvalidArgument, match=message):
            shop.search([0], boost=boost())


@pytest.fixture
def indexed(local, rng):
    rows, _, queries = support.clustered(rng, 20_000, 24, queries=100)
    return Shop(local.create_collection("shop", 24, index="ivf"), rng, rows), queries


def test_boosted_recall_meets_the_target(indexed, index_pays, rng):
    shop, queries = indexed
    shop.change(50)
    distances, plans = shop.distances(queries), set()
    spread = np.ptp(np.sort(distances)[:, :10], axis=1).mean()
    for size in np.repeat([0.2, 1, 5, 100], 3):
        boost, boosted = shop.random_boost(size * spread)
        hits = shop.collection.search(queries, boost=boost)
        assert support.recall(hits.ids, distances - boosted, shop.live) >= 0.94
        plans.add(hits.plan)
    assert any("ivf" in plan for plan in plans)


def test_winners_are_found_beyond_the_empty_space_around_a_small_cluster(local, index_pays, rng):
    centres, promoted = rng.normal(size=(500, 32)), rng.random(500) < 0.15
    rows = centres.repeat(35, axis=0) + 0.2 * rng.normal(size=(17_500, 32))
    shop = local.create_collection("shop", 32, index="ivf")
    shop.add(rows, metadata={"promoted": promoted.repeat(35)})
    shop.wait_until_indexed()
    queries = centres[:300] + 0.2 * rng.normal(size=(300, 32))
    scores = np.sqrt(support.fast_distances(queries, rows)) - 10 * promoted.repeat(35)
    assert support.recall(shop.search(queries, boost=10 * col("promoted")).ids, scores) >= 0.95


def test_a_moving_now_and_small_updates_cost_no_pass(local, rng, monkeypatch):
    shop = Shop(local.create_collection("shop", 4, index="flat"), rng, rng.random((20_000, 4)))
    monkeypatch.setattr(boosts, "_LEAST_RANKED", 100)
    passes, sort = [], boosts.SegmentBoost._sort_base
    monkeypatch.setattr(
        boosts.SegmentBoost, "_sort_base", lambda own: passes.append(1) or sort(own)
    )
    for second in range(20):
        now = NOW + np.timedelta64(second, "s")
        shop.change(1)
        boost = 0.02 * col("sales").log1p() + col("added").decay(now, timedelta(days=7))
        age = (now - shop.cells["added"]) / np.timedelta64(7, "D")
        boosted = 0.02 * np.log1p(shop.cells["sales"]) + 0.5**age
        query = rng.random(4) * (second % 3)
        expected = shop.ranked(shop.distances(query)[0] - boosted)[:10]
        assert shop.collection.search(query, boost=boost).ids[0].tolist() == expected.tolist()
    assert len(passes) == 1
