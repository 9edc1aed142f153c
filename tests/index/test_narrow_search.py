"""Exact search and the recall promise, over narrow rows and bits."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nearkin import Scale
from nearkin.core.schema import Schema, Settings
from nearkin.core.vectors import Matrix
from nearkin_server import workers
from nearkin_server.index import bits
from nearkin_server.index.allowed import Allowed
from nearkin_server.index.exact import KdTree
from nearkin_server.index.searcher import Goal, flat_of
from nearkin_server.index.top_k import nearest_of
from nearkin_server.index.tuning.calibration import Calibrator
from nearkin_server.index.tuning.choice import Choice, kinds_for
from nearkin_server.query.queries import queries_of
from nearkin_server.space.vectors import Vectors
from tests import support
from tests.index import narrow

SHAPES = {
    "plain": narrow.fitted,
    "ties": lambda x, dtype: (np.round(x).clip(-2, 2) + 3).astype(dtype),
    "offset": lambda x, dtype: (np.round(2 * x).clip(-9, 9) + 110).astype(dtype),
    "copies": lambda x, dtype: narrow.fitted(x, dtype)[np.arange(len(x)) % 7],
    "tiny": lambda x, dtype: narrow.fitted((np.abs(x) + 1) * 1e-6, dtype),
    "huge": lambda x, dtype: narrow.fitted(x.clip(-4, 4) * 16_000, dtype),
}


def stored(rows, probes, metric, dtype="uint8", scale=None):
    schema = Schema(Settings(rows.shape[1], metric, dtype=dtype, scale=scale))
    _, values, sizes = schema.points(Matrix(rows), "vectors")
    return Vectors.of(values, sizes, schema.settings), queries_of(schema, Matrix(probes))


@settings(max_examples=120)
@given(
    shape=st.sampled_from(sorted(SHAPES)),
    metric=st.sampled_from(support.METRICS),
    dtype=st.sampled_from(narrow.DTYPES),
    is_tree=st.booleans(),
    is_scaled=st.booleans(),
    dim=st.sampled_from([3, 16, 70]),
    count=st.sampled_from([1, 24]),
    k=st.sampled_from([1, 20]),
    share=st.sampled_from([1, 0.9, 0.2]),
)
def test_exact_search_is_exact_for_the_stored_values(
    shape, metric, dtype, is_tree, is_scaled, dim, count, k, share
):
    rng = np.random.default_rng(dim)
    rows = SHAPES[shape](rng.normal(size=(2000, dim)), dtype)
    # Every other query is a stored row, and the rest lie between the values that can be stored.
    probes = rows[-count:].astype(np.float32)
    probes[::2] *= rng.uniform(0.98, 1.02, probes[::2].shape)
    scale = Scale.fit(rows.astype(float)) if is_scaled else None
    vectors, queries = stored(rows, probes, metric, dtype, scale)
    assert vectors.values.dtype == dtype
    exact = KdTree(vectors) if is_tree and metric != "dot" else flat_of(vectors)
    allowed = Allowed(2000, rng.random(2000) < share)
    found = exact.nearest(queries, k, allowed)

    table = narrow.distances(probes, rows, metric, scale)
    true = np.sort(table[:, allowed.rows])[:, :k]
    # A scaled number is rounded to float32, as it is in a float32 collection.
    error = 1e-4 * np.abs(true) + (1e-5 if scale else 1e-24)
    if metric == "dot":
        error += 1e-5 * queries.lengths[:, None] * vectors.lengths[found.rows]
    assert (np.abs(np.take_along_axis(table, found.rows, 1) - true) <= error).all()
    assert (np.abs(found.distances - true) <= error).all()
    scan = nearest_of(vectors, queries, np.tile(allowed.rows, (count, 1)), k)
    assert np.array_equal(found.rows, scan.rows)


@given(
    dim=st.sampled_from([1, 7, 8, 20, 32, 64, 100, 128, 160, 256, 512, 1000]),
    count=st.sampled_from([1, 40]),
    k=st.sampled_from([1, 10, 100]),
    share=st.sampled_from([1, 0.9, 0.2]),
    block_bytes=st.sampled_from([1 << 11, 1 << 22]),
)
def test_exact_search_of_bits_puts_ties_in_row_order(dim, count, k, share, block_bytes):
    rng = np.random.default_rng(dim)
    rows, probes = rng.integers(2, size=(2, 900, dim), dtype=np.int8)
    vectors, queries = stored(rows, probes[:count], "hamming")
    allowed = Allowed(900, rng.random(900) < share)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(bits, "_BYTES_PER_BLOCK", block_bytes)
        found = flat_of(vectors).nearest(queries, k, allowed)
    table = narrow.bit_distances(probes[:count], rows)
    best = allowed.rows[table[:, allowed.rows].argsort(kind="stable")[:, :k]]
    assert np.array_equal(found.rows, best)
    assert np.array_equal(found.distances, np.take_along_axis(table, best, 1))
    assert np.array_equal(vectors.distances(queries, best), found.distances)


@pytest.mark.parametrize("metric", support.METRICS)
def test_padding_is_at_infinity(rng, metric):
    rows = rng.integers(1, 256, (50, 300), np.uint8)
    vectors, queries = stored(rows, rows[:4], metric)
    chosen = rng.integers(-1, 50, (4, 600))  # These take more than one block.
    chosen[2] = -1
    table = np.take_along_axis(support.distances(rows[:4], rows, metric), chosen, 1)
    expected = np.where(chosen < 0, np.inf, table)
    np.testing.assert_allclose(vectors.distances(queries, chosen), expected, 1e-5, 1e-12)


@pytest.mark.parametrize(("metric", "is_scaled"), [("l2", False), ("cosine", False), ("l2", True)])
def test_searching_keeps_no_wide_copy(rng, metric, is_scaled):
    rows = rng.integers(1, 256, (10_000, 128), np.uint8)
    scale = Scale(np.full(128, 100), np.full(128, 50)) if is_scaled else None
    tracemalloc.start()
    try:
        vectors, queries = stored(rows, rows[:64], metric, scale=scale)
        searcher = Choice("flat", "").searcher(vectors)
        searcher.nearest(queries, 10, Allowed(10_000), Goal(1), set())
        kept = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert kept < rows.nbytes / 2
    assert searcher.private_bytes == 0


@pytest.mark.parametrize(
    ("kind", "variant", "metric", "dtype", "dim"),
    [
        ("ivf", "compact", "cosine", "float16", 32),
        ("ivf", "fine", "l2", "uint8", 12),
        ("hnsw", "", "l1", "int8", 32),
        ("hnsw", "", "l2", "float16", 32),
        ("ivf", "", "hamming", "uint8", 44),
        ("hnsw", "", "hamming", "uint8", 44),
    ],
)
def test_indexes_meet_the_target_at_the_size_of_the_rows(
    rng, tmp_path, index_pays, kind, variant, metric, dtype, dim
):
    size = 30_000 if metric == "hamming" and kind == "ivf" else 8000
    rows, _, probes = support.clustered(rng, size, dim)
    if metric == "hamming":
        rows, probes = (rows > 0).view(np.int8), (probes > 0).view(np.int8)
    else:
        both = narrow.fitted(np.vstack([rows, probes]) * 2000, dtype)
        rows, probes = both[:size], both[size:] + np.float32(0.25)
    vectors, queries = stored(rows, probes, metric, dtype)
    table, everything = narrow.distances(probes, rows, metric), Allowed(size)
    with workers.Allowance():
        calibrator = Calibrator(vectors, 500, 1, only_k=10)
        index = calibrator.complete(calibrator.calibrate(kinds_for(metric)[kind], variant, 0.9))
        searcher = Choice(kind, "", [index]).searcher(vectors)
        plans = set()
        found = searcher.nearest(queries, 10, everything, Goal(0.9), plans)
    assert kind in plans
    assert 0.9 - 0.015 <= support.recall(found.rows, table) < 1
    np.testing.assert_allclose(found.distances, np.take_along_axis(table, found.rows, 1), 1e-4)
    index.index.save(tmp_path / "index")
    overhead = 160 if kind == "hnsw" else 10
    assert (tmp_path / "index").stat().st_size < vectors.values.nbytes + size * overhead


def test_calibration_counts_any_row_at_a_tied_distance(rng):
    """Judged by identity, an index of short codes would seem to miss far more than it does."""
    rows = rng.integers(2, size=(8000, 24), dtype=np.int8)
    vectors, _ = stored(rows, rows[:1], "hamming")
    with workers.Allowance():
        calibrator = Calibrator(vectors, 1000, 1, only_k=64)
        index = calibrator.calibrate(bits.BitIvf, "", 0.9)
        found = index.rows[index.index.search(calibrator.queries.values, 10, 8)]
    held_out = index.rows[index.index.size : -1]
    table = narrow.bit_distances(rows[held_out], rows)
    true = np.sort(table[:, index.rows[: index.index.size]])[:, :10]
    met = np.take_along_axis(table, found, 1)
    matched = sum(np.minimum((true == n).sum(1), (met == n).sum(1)) for n in range(25))
    promised = (index.samples[0].widths[:, :10] < 8).mean()  # The grid starts 1, 2, 3...
    assert promised == pytest.approx(matched.mean() / 10, abs=0.01)
