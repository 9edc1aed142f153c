import numpy as np
import pytest

from nearkin import InvalidArgument, Neighbor
from tests import support


def test_the_textbook_example(create):
    rows = [[1, 1], [1, 2], [2, 1], [5, 5], [5, 6], [6, 5]]
    for form in (list, np.array):
        shop = create()
        shop.add(form(rows), labels=form([0, 0, 0, 1, 1, 1]))
        hits = shop.search(form([3, 3]), k=3)
        assert hits.distances.round(3).tolist() == [[2.236, 2.236, 2.828]]
        assert hits.ids.tolist() == [[1, 2, 0]]
        assert shop.classify(form([3, 3]), k=3).labels.tolist() == [0]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("metric", support.METRICS)
def test_search_equals_the_oracle(create, rng, metric, dtype):
    rows, _, queries = support.clustered(rng, 1500, 9)
    shop = create(9, metric=metric, dtype=dtype)
    for part in np.split(rows, [1100, 1400]):
        shop.add(part)
    ids, distances = support.nearest(queries, rows, 7, metric)
    hits = shop.search(queries, k=7)
    assert np.array_equal(hits.ids, ids)
    np.testing.assert_allclose(hits.distances, distances, 1e-4 if dtype == "float32" else 1e-11)
    assert np.array_equal(shop.search(queries[0], k=7).distances, hits.distances[:1])


def test_hits_as_arrays_and_as_rows(create):
    shop = create()
    shop.upsert(
        ["a", "b"], [[3, 4], [6, 8]], labels=[1, None], metadata={"p": [9.5, 2], "q": [1, 2]}
    )
    hits = shop.search([0, 0], k=7, fields=["p"])
    assert (len(hits), hits.counts.tolist(), hits.plan) == (1, [2], "exact")
    assert hits.labels.tolist() == [[1, None]]
    assert hits.metadata["p"].tolist() == [[9.5, 2]]
    assert list(hits) == [[Neighbor("a", 5, 1, {"p": 9.5}), Neighbor("b", 10, None, {"p": 2})]]
    with pytest.raises(InvalidArgument, match=r"no field is named 'r'.*'p', 'q'"):
        shop.search([0, 0], fields=["r"])


def test_nothing_to_search_and_nothing_asked(create):
    shop = create()
    assert shop.search([[0, 0]] * 3).ids.shape == (3, 0)
    shop.add([1, 1], labels=[1])
    assert len(shop.search(np.empty((0, 2)))) == len(shop.search([])) == 0
    assert shop.classify([], k=1).labels.shape == shop.regress([], k=1).values.shape == (0,)


@pytest.mark.parametrize("k", [0, -1, 2.5, 10**12, "3"])
def test_bad_k(create, k):
    shop = create()
    for call in (shop.search, shop.classify, shop.regress):
        with pytest.raises(InvalidArgument, match=r"^k "):
            call([0, 0], k=k)


def test_an_offset_does_not_hide_differences_in_a_large_batch(create):
    shop = create()
    shop.add([[40000, 40000], [40001, 40000], [40003, 40000]])
    hits = shop.search(np.tile([40003, 40000], (64_000, 1)), k=3)
    assert (hits.ids == [2, 1, 0]).all()
    assert (hits.distances == [0, 2, 3]).all()


def test_float64_tells_timestamps_apart(create):
    shop = create(1, dtype="float64")
    shop.add([[1700000000], [1700000060]])
    assert shop.search([1700000000]).distances.tolist() == [[0, 60]]


def test_cosine_stays_within_its_range(create, rng):
    vectors = rng.normal(size=(100, 5))
    shop = create(5, metric="cosine")
    shop.add(vectors)
    distances = shop.search(np.vstack([3 * vectors, -vectors]), k=100).distances
    assert 0 <= distances[:100, 0].min() <= distances[:100, 0].max() < 1e-12
    assert 2 - 1e-6 < distances.max() <= 2


def test_equal_distances_come_in_the_order_written(create):
    shop = create(1)
    shop.upsert(range(3000, 0, -1), np.ones((3000, 1)))
    shop.upsert([0, 2999], [[-1], [1]])
    assert shop.search([0], k=3).ids.tolist() == [[3000, 2998, 2997]]
    assert shop.search([0], k=3001).ids[0, -3:].tolist() == [1, 0, 2999]


def test_a_large_reply(create, rng):
    rows = rng.random((1200, 4), np.float32)
    shop = create(4)
    shop.upsert([f"row-{number}" for number in range(1200)], rows)
    hits = shop.search(rows[:700], k=1000)
    assert hits.ids.shape == (700, 1000)
    assert hits.ids[:, 0].tolist() == [f"row-{number}" for number in range(700)]


@pytest.mark.parametrize("index", ["ivf", "hnsw", "kdtree"])
def test_any_index_works_on_ten_rows(create, rng, index):
    rows = rng.random((10, 4), np.float32)
    shop = create(4, index=index)
    shop.add(rows)
    shop.wait_until_indexed()
    shop.optimize()
    assert np.array_equal(shop.search(rows, k=3).ids, support.nearest(rows, rows, 3)[0])


def test_an_index_is_built_and_meets_its_target(create, rng):
    rows, _, queries = support.clustered(rng, 40_000, 48)
    shop = create(48, index="ivf")
    shop.add(rows)
    shop.wait_until_indexed()
    info, table = shop.info(), support.distances(queries, rows)
    assert (info.index, info.unindexed_rows) == ("ivf", 0)
    assert info.measured_recall >= 0.95
    assert info.recall_sample > 0
    hits = shop.search(queries)
    assert hits.plan in ("ivf", "exact+ivf")  # A few queries may be unlike any that it knows.
    assert support.recall(hits.ids, table) >= 0.94
    np.testing.assert_allclose(hits.distances, np.take_along_axis(table, hits.ids, 1), 1e-5)
    assert support.recall(shop.search(queries, exact=True).ids, table) == 1
