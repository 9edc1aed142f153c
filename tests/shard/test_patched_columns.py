"""A test of a column with patches gives what it would on the column as one array."""

import numpy as np
import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from nearkin_server.segment.columns import Layer, StoredColumn
from nearkin_server.storage.arrow import to_mask


@given(st.integers(1, 300), st.lists(st.sampled_from([0, 0.3, 1]), min_size=1, max_size=4))
def test_the_newest_verdict_counts(size, null_shares):
    rng, layers, expected = np.random.default_rng(size), [], np.empty(size, object)
    for share in null_shares:
        rows = np.flatnonzero(rng.random(size) < 0.3) if layers else np.arange(size)
        cells = [None if rng.random() < share else bool(rng.integers(2)) for _ in rows]
        skipped = int(rng.integers(12))  # An array in a file may start within a byte.
        array = pa.array([True] * skipped + cells, pa.bool_())[skipped:]
        layers.append(Layer(array, rows if layers else None))
        expected[rows] = cells
    verdicts = StoredColumn(layers).test(lambda layer: layer.array)
    assert verdicts.to_pylist() == expected.tolist()
    assert to_mask(verdicts).tolist() == [cell is True for cell in expected]
