import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nearkin.core.vectors import lengths
from nearkin_server.index.allowed import Allowed
from nearkin_server.index.exact import Flat, KdTree
from nearkin_server.index.top_k import nearest_of, smallest
from nearkin_server.space.vectors import Queries, Vectors
from tests import support

SHAPES = {
    "plain": lambda x: x,
    "ties": lambda x: np.round(x) + 3.5,
    "offset": lambda x: x + 40_000,
    "far clusters": lambda x: x + 30_000 * np.sign(x[:, :1]),
    "tiny": lambda x: x * 1e-25,
    "huge": lambda x: x * 1e15,
    "one outlier": lambda x: np.vstack([x[:1] * 1e17, x[1:] * 1e-9]),
    "skewed": lambda x: x * np.exp(3 * x[:, :1]),
    "copies": lambda x: x[np.arange(len(x)) % 7],
}


@settings(max_examples=300)
@given(
    shape=st.sampled_from(sorted(SHAPES)),
    metric=st.sampled_from(support.METRICS),
    dtype=st.sampled_from([np.float32, np.float64]),
    kind=st.sampled_from(["flat", "flat without a copy", "kdtree"]),
    dim=st.sampled_from([2, 5, 40]),
    k=st.sampled_from([1, 5, 60]),
    share=st.sampled_from([1, 0.9, 0.2]),
)
def test_exact_search_is_exact_at_any_offset_or_scale(shape, metric, dtype, kind, dim, k, share):
    rng = np.random.default_rng(dim)
    points = SHAPES[shape](rng.normal(size=(2040, dim))).astype(dtype)
    rows, probes = points[:2000], points[1990:]
    vectors = Vectors(rows, lengths(rows), metric)
    tree = kind == "kdtree" and metric != "dot"
    exact = KdTree(vectors) if tree else Flat(vectors, keep_copy=kind == "flat")
    allowed = Allowed(2000, rng.random(2000) < share)
    queries = Queries.of(probes, lengths(probes), metric)
    found = exact.nearest(queries, k, allowed)

    table = support.distances(probes, rows, metric)
    true = np.sort(table[:, allowed.rows])[:, :k]
    error = (1e-4 if dtype == np.float32 else 1e-9) * np.abs(true) + 1e-24 * (metric == "cosine")
    if metric == "dot":
        error += 1e-5 * np.outer(lengths(probes), np.ones(k)) * lengths(rows)[found.rows]
    assert (np.abs(np.take_along_axis(table, found.rows, 1) - true) <= error).all()
    assert (np.abs(found.distances - true) <= error).all()
    # Down to the order of ties, it is what measuring every row gives.
    scan = nearest_of(vectors, queries, np.tile(allowed.rows, (len(probes), 1)), k)
    assert np.array_equal(found.rows, scan.rows)


@pytest.mark.parametrize("scale", [1e-200, 1e140])
@pytest.mark.parametrize("kind", [Flat, KdTree])
def test_float64_beyond_the_range_of_its_squares(rng, kind, scale):
    rows = rng.normal(size=(3000, 3))
    vectors = Vectors(rows * scale, lengths(rows * scale), "l2")
    found = kind(vectors).nearest(vectors.as_queries(slice(50)), 4, Allowed(3000))
    ids, distances = support.nearest(rows[:50], rows, 4)
    assert np.array_equal(found.rows, ids)
    np.testing.assert_allclose(found.distances / scale, distances)


@given(st.integers(1, 30), st.integers(1, 300), st.integers(1, 20), st.integers(2, 1000))
def test_smallest_orders_ties_by_key(queries, width, k, levels):
    rng, k = np.random.default_rng(levels), min(k, width)
    keys = rng.permuted(np.tile(np.arange(width), (queries, 1)), axis=1)
    distances = rng.integers(levels, size=keys.shape).astype(float)
    expected = [
        sorted(zip(d, own, strict=True))[:k] for d, own in zip(distances, keys, strict=True)
    ]
    found = smallest(keys, distances, k)
    assert np.array_equal(np.dstack([found.distances, found.rows]), expected)
