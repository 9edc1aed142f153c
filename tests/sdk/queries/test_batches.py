"""Batches in which each query has its own filter, exclusions or examples."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import sparse

from nearkin import InvalidArgument, NotFound, col
from nearkin._operations import recommending
from nearkin.core import limits
from nearkin_server.query.query_filters import FilteredFetch
from tests import support
from tests.shop import Shop, ids_of


def test_a_filter_for_each_query_equals_the_reference(create, rng):
    shop = Shop(create(4, dtype="float64"), rng, rng.normal(size=(1500, 4)))
    shop.change()
    for count, k, cap, size in [(2, 3, None, 0), (40, 10, None, 0), (25, 5, 1, 0.3)]:
        filters = [shop.random_filter() for _ in range(count)]
        filters += filters[-1:] * (40 if count == 40 else 0)
        queries = rng.normal(size=(len(filters), 4))
        boost, boosted = shop.random_boost(size) if size else (None, 0)
        seen = rng.random((len(filters), 1500)) < 0.2
        hits = shop.collection.search(
            queries,
            k,
            where=[where for where, _ in filters],
            exclude=sparse.csr_array(seen),
            boost=boost,
            **{"group_by": "brand"} if cap else {},
        )
        scores = shop.distances(queries) - boosted
        for user, (_, allowed) in enumerate(filters):
            expected = shop.ranked(scores[user], allowed & ~seen[user], cap)[:k]
            assert ids_of(hits[user]) == expected.tolist()


def test_narrow_filters_are_not_tried_on_every_query(local, rng, monkeypatch):
    shop, tenants = local.create_collection("shop", 1), rng.permutation(2000) % 200
    shop.add(np.arange(2000)[:, None], metadata={"tenant": tenants})
    tried, together = [], FilteredFetch._together
    monkeypatch.setattr(
        FilteredFetch, "_together", lambda *args: tried.extend(args[1]) or together(*args)
    )
    hits = shop.search(np.zeros((200, 1)), k=3, where=[col("tenant") == n for n in range(200)])
    assert hits.ids.tolist() == tenants.argsort(kind="stable").reshape(200, -1)[:, :3].tolist()
    assert 0 < len(tried) < 20


def test_a_filter_on_long_text_does_not_count_towards_the_reply(local, monkeypatch):
    shop = local.create_collection("shop", 1)
    shop.add(np.arange(50)[:, None], metadata={"text": [f"{n}:" + "a" * 9000 for n in range(50)]})
    monkeypatch.setattr(limits, "REPLY_BYTES", 100_000)
    where = [col("text").startswith(f"{n}:") for n in (7, 8, 9)]
    assert shop.search(np.zeros((3, 1)), where=where).ids.tolist() == [[7], [8], [9]]


def test_similar_and_within_take_a_filter_for_each(create):
    shop, where = create(1), [col("id") > 4, col("id") > 5, None, col("id") < 0]
    assert shop.search(np.zeros((4, 1)), where=where).counts.tolist() == [0] * 4
    shop.add(np.arange(8)[:, None])
    hits = shop.similar([0, 99, 2, 3], k=2, where=where, missing="skip")
    assert list(map(ids_of, hits)) == [[5, 6], [1, 3], []]
    hits = shop.within([[4], [4], [0], [0]], 2, where=where)
    assert list(map(ids_of, hits)) == [[5, 6], [6], [0, 1, 2], []]
    for wrong, message in [
        (where[:3], "where has 3 filters for 4 queries"),
        ([*where[:3], "id < 1"], "where must be a filter"),
        ([*where[:3], col("prize") < 1], "no field is named 'prize'"),
    ]:
        with pytest.raises(InvalidArgument, match=message):
            shop.search(np.zeros((4, 1)), where=wrong)


@pytest.mark.parametrize(("strategy", "metric"), [("average", "cosine"), ("best", "l2")])
def test_a_batch_of_users_gets_what_each_would_alone(create, rng, monkeypatch, strategy, metric):
    monkeypatch.setitem(recommending._USERS, strategy, 7)
    shop = Shop(create(4, dtype="float64", metric=metric), rng, rng.normal(size=(300, 4)), metric)
    own = {
        "positive": [rng.integers(300, size=rng.integers(1, 5)).tolist() for _ in range(10)],
        "negative": [rng.integers(300, size=rng.integers(3)) for _ in range(10)],
        "exclude": [rng.integers(300, size=50) for _ in range(10)],
        "where": [shop.random_filter()[0] for _ in range(10)],
    }
    own["positive_weights"] = [rng.uniform(1, 2, len(likes)) for likes in own["positive"]]
    shared = {"strategy": strategy, "boost": 0.01 * col("stock"), "fields": ["brand"], "k": 5}
    hits = shop.collection.recommend_batch(**own, **shared)
    assert len(hits) == 10
    for user, rows in enumerate(hits):
        [alone] = shop.collection.recommend(**{name: own[name][user] for name in own}, **shared)
        assert [(row.id, row.metadata) for row in rows] == [(row.id, row.metadata) for row in alone]
        np.testing.assert_allclose([row.score for row in rows], [row.score for row in alone])


@pytest.fixture
def line(create):
    shop = create(1)
    shop.add(np.arange(6)[:, None] ** 1.5, metadata={"n": range(6), "text": list("abcdef")})
    return shop


@pytest.mark.parametrize("strategy", ["average", "best"])
def test_a_user_without_a_known_positive_is_an_error_unless_skipped(line, strategy):
    def ask(positive, **options):
        return list(map(ids_of, line.recommend_batch(positive, k=1, strategy=strategy, **options)))

    assert ask([[99], [0, 98], None, [5]], exclude=[[], [1], [], []], missing="skip") == [
        [], [2], [], [4],
    ]  # fmt: skip
    assert ask([[99], []], missing="skip", fields=True, boost=col("n")) == [[], []]
    assert ask([]) == []
    with pytest.raises(NotFound, match="no row has id 99"):
        ask([[0], [99]])
    for positive, options, message in [
        ([[0], []], {}, "user 1 has no positive example"),
        ([0, 1], {}, "a list for each query"),
        ([[0], [1]], {"negative": [[2]]}, "negative has 1 lists for 2 users"),
        ([[0], [1]], {"positive_weights": [[1, 2], []]}, "a weight for each"),
        ([{0, 1}], {"positive_weights": [[1, 2]]}, "is a set"),
    ]:
        with pytest.raises(InvalidArgument, match=message):
            ask(positive, **options)


def test_lists_of_ids_come_in_any_form(local):
    shop, lists = local.create_collection("line", 1), [[0, 2], [1]]
    shop.add(np.arange(5)[:, None] ** 1.5)
    with_a_stored_zero = sparse.csr_matrix(([1, 5, 1, 0], [0, 2, 1, 0], [0, 2, 4]))
    for form in [
        with_a_stored_zero,
        with_a_stored_zero.tocsc(),
        sparse.coo_array(with_a_stored_zero),
        [with_a_stored_zero[0], with_a_stored_zero[1]],
        pd.Series(lists, index=[7, 3]),
        pl.Series(lists),
        pa.chunked_array([lists]),
        np.ma.masked_less([[0, 2], [1, -1]], 0),
        [{0, 2}, np.array([1])],
        tuple(map(np.array, lists)),
    ]:
        assert shop.search([[0], [0]], k=2, exclude=form).ids.tolist() == [[1, 3], [0, 2]]
        assert shop.recommend_batch(form, k=1).ids.tolist() == [[1], [0]]
    for form in [
        sparse.csr_array([[1, 0, 1]])[0],
        sparse.csr_matrix([[1, 0, 1]]),
        pd.DataFrame({"id": [0, 2]}),
        pl.Series([0, 2]),
        {0, 2},
        iter([0, 2]),
    ]:
        assert shop.search([0], k=2, exclude=form).ids.tolist() == [[1, 3]]
    for form in [{0: [1]}, np.array([True, False]), with_a_stored_zero, [[0], 1]]:
        with pytest.raises(InvalidArgument, match="exclude"):
            shop.search([0], exclude=form)


def test_examples_come_in_any_form(local):
    shop, vectors = local.create_collection("plane", 2), [[0.0, 1.0], [2.0, 1.0]]
    shop.add(pd.DataFrame({"x": [1, 1, 9], "y": [1, 0, 9]}))
    for form in [
        pd.Series(list(np.array(vectors))),
        pl.Series(vectors),
        pa.array(vectors),
        pl.DataFrame({"y": [1, 1], "x": [0, 2]}),
        [{"y": 1, "x": 0}, {"y": 1, "x": 2}],
        iter(vectors),
    ]:
        assert shop.recommend(form, k=1).distances.tolist() == [[0]]
    for form in [0, {0}, pl.Series([0]), pa.array([0]), pd.Series([0], dtype="Int64"), iter([0])]:
        assert shop.recommend(form, k=1).ids.tolist() == [[1]]
    assert shop.recommend_batch([vectors, np.array([[8, 8]])], k=1).ids.tolist() == [[0], [2]]
    for form in [sparse.csr_array([[1, 0]]), {0: 2.5}, [[0, 1], [2]]]:
        with pytest.raises(InvalidArgument, match="positive"):
            shop.recommend(form)


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_a_stored_vector_of_bytes_is_not_taken_for_ids(local, dtype):
    shop = local.create_collection("bytes", 2, dtype=dtype)
    shop.add([[1, 2], [50, 50], [60, 60], [1, 3]])
    vectors = shop.get([0]).vectors
    with pytest.raises(InvalidArgument, match="could be ids or vectors"):
        shop.recommend(vectors[0])
    with pytest.raises(InvalidArgument, match="could be ids or vectors"):
        shop.recommend_batch(vectors)
    assert shop.recommend([vectors[0]], k=2).ids.tolist() == [[0, 3]]
    assert shop.recommend_batch(vectors[:, None], k=2).ids.tolist() == [[0, 3]]


def test_dislikes_in_a_sparse_matrix_are_not_taken_for_likes(local):
    shop, ratings = local.create_collection("line", 1), sparse.csr_array([[0, 1, 0, -1, 0]])
    shop.add(np.arange(5.0)[:, None])
    with pytest.raises(InvalidArgument, match="below 0"):
        shop.recommend_batch(ratings)
    assert shop.recommend_batch(ratings > 0, ratings < 0, k=1).ids.tolist() == [[0]]


def test_searches_return_all_fields_and_vectors(line):
    for hits in (
        line.search([1], k=2, fields=True, vectors=True),
        line.within([0.9], 1, fields=True, vectors=True),
        line.similar(2, k=2, where=col("n") < 2, fields=True, vectors=True),
        line.recommend([2], k=2, where=col("n") < 2, strategy="best", fields=True, vectors=True),
    ):
        assert hits.vectors.tolist() == [[[1], [0]]]
        assert [row.metadata for row in hits[0]] == [{"n": 1, "text": "b"}, {"n": 0, "text": "a"}]
    assert line.search([1], where=col("n") < 0, vectors=True).vectors.size == 0


def test_recall_holds_with_a_filter_for_each_query(local, index_pays, rng):
    rows, clusters, queries = support.clustered(rng, 20_000, 24, queries=300)
    shop, prices = local.create_collection("shop", 24, index="ivf"), rng.random(20_000)
    shop.add(rows, metadata={"price": prices, "cluster": clusters})
    shop.wait_until_indexed()
    budgets, avoided = rng.uniform(0.01, 1, 300), rng.integers(20, size=(300, 8))
    where = [
        (col("price") < budget) & ~col("cluster").isin(own)
        for budget, own in zip(budgets, avoided, strict=True)
    ]
    allowed = (prices < budgets[:, None]) & ~(clusters == avoided[..., None]).any(axis=1)
    hits = shop.search(queries, where=where)
    table = np.where(allowed, support.fast_distances(queries, rows), np.inf)
    assert np.take_along_axis(allowed, hits.ids, axis=1).all()
    assert support.recall(hits.ids, table) >= 0.95
    assert "ivf" in hits.plan
