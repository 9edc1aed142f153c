"""Exact search under `dot` stops early where it can, and is exact wherever it stops."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nearkin.core.vectors import lengths
from nearkin_server.index.allowed import Allowed
from nearkin_server.index.longest_first import LongestFirst
from nearkin_server.index.searcher import flat_of
from nearkin_server.index.top_k import nearest_of
from nearkin_server.space.vectors import Queries, Vectors
from tests import support
from tests.index.test_exact import SHAPES

ROWS = 17_000


class AlwaysBanded(LongestFirst):
    def _banded_seconds(self, queries, fetch_k, allowed):
        return 0


@settings(max_examples=60)
@given(
    shape=st.sampled_from(sorted(SHAPES)),
    dtype=st.sampled_from([np.float32, np.float64]),
    keep_copy=st.booleans(),
    dim=st.sampled_from([2, 5, 20]),
    count=st.sampled_from([1, 12]),
    k=st.sampled_from([1, 60]),
    share=st.sampled_from([1, 0.9, 0.02]),
)
def test_bands_find_what_a_scan_does(shape, dtype, keep_copy, dim, count, k, share):
    rng = np.random.default_rng(dim)
    rows = SHAPES[shape](rng.normal(size=(ROWS, dim))).astype(dtype)
    probes = rng.normal(size=(count, dim)).astype(dtype)
    probes[1:2] = 0
    vectors, allowed = Vectors(rows, lengths(rows), "dot"), Allowed(ROWS, rng.random(ROWS) < share)
    queries = Queries.of(probes, lengths(probes), "dot")
    found = AlwaysBanded(vectors, keep_copy).nearest(queries, k, allowed)

    true = np.sort(support.distances(probes, rows[allowed.rows], "dot"))[:, :k]
    error = 1e-4 * np.abs(true) + 1e-5 * lengths(probes)[:, None] * lengths(rows)[found.rows]
    assert (np.abs(found.distances - true) <= error).all()
    scan = nearest_of(vectors, queries, np.tile(allowed.rows, (count, 1)), k)
    assert np.array_equal(found.rows, scan.rows)


@pytest.mark.parametrize(("spread", "most_read"), [(1, 0.15), (0, 1)])
def test_it_learns_whether_bands_save_reading(rng, monkeypatch, spread, most_read):
    rows = rng.normal(size=(4 * ROWS, 8))
    rows *= 10 ** rng.uniform(-spread, spread, (len(rows), 1)) / lengths(rows)[:, None]
    rows, probes = rows.astype(np.float32), rng.normal(size=(100, 8)).astype(np.float32)
    flat = flat_of(Vectors(rows, lengths(rows), "dot"))
    search = Queries.of(probes, lengths(probes), "dot"), 10, Allowed(len(rows))
    flat.observe(search[0], flat.nearest(*search), search[2])
    pairs, kernel = [], flat._kernel

    def counted(queries, block, *rest):
        pairs.append(len(queries) * len(block))
        return kernel(queries, block, *rest)

    monkeypatch.setattr(flat, "_kernel", counted)
    assert np.array_equal(flat.nearest(*search).rows, support.nearest(probes, rows, 10, "dot")[0])
    assert 0 < sum(pairs) <= most_read * len(probes) * len(rows)


def test_what_one_k_has_shown_counts_for_another(rng):
    rows = (rng.normal(size=(4 * ROWS, 8)) * 10 ** rng.uniform(-1, 1, (4 * ROWS, 1))).astype("f4")
    vectors, everything = Vectors(rows, lengths(rows), "dot"), Allowed(len(rows))
    flat = flat_of(vectors)
    before = flat.seconds(1000, 5, everything), flat.cost_version
    queries = vectors.as_queries(slice(50))
    flat.observe(queries, flat.nearest(queries, 10, everything), everything)
    assert flat.seconds(1000, 5, everything) < before[0] / 2
    assert flat.cost_version != before[1]


def test_queries_that_an_index_answers_show_that_bands_would_do(local, rng):
    rows = (rng.normal(size=(4 * ROWS, 8)) * 10 ** rng.uniform(-1, 1, (4 * ROWS, 1))).astype("f4")
    shop = local.create_collection("shop", 8, metric="dot", index="ivf")
    shop.add(rows)
    shop.wait_until_indexed()
    [collection] = local._transport.engine.resolve("shop")
    searcher, everything = collection.reader().segments[0].searcher, Allowed(len(rows))
    searcher._pays = lambda *_: True
    searcher._improve = lambda _, searched, *__: searched.found  # No query is searched exactly.
    before = searcher._flat.seconds(1000, 10, everything)
    assert shop.search(rng.normal(size=(100, 8))).plan == "ivf"
    assert searcher._flat.seconds(1000, 10, everything) < before / 2
