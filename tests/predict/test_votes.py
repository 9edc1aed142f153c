from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nearkin_server.predict import votes


@pytest.mark.parametrize("queries", [1, 6])
@given(st.integers(0, 10**6), st.integers(1, 12), st.sampled_from(["nearest", "smallest"]))
def test_a_tally_equals_counting_by_hand(queries, seed, k, ties):
    rng, shape = np.random.default_rng(seed), (queries, k)
    classes, weights = rng.integers(-2, 3, shape), rng.integers(1, 3, shape).astype(float)
    tally = votes.tally(classes, weights, ties)
    for query, end in enumerate(tally.counts.cumsum()):
        counted = Counter()
        for voted, weight in zip(classes[query], weights[query], strict=True):
            counted[voted] += weight
        order = sorted(counted) if ties == "smallest" else counted
        assert tally.winners[query] == max(order, key=counted.get)
        own = slice(end - tally.counts[query], end)
        shares = {voted: weight / counted.total() for voted, weight in counted.items()}
        assert dict(zip(tally.classes[own], tally.shares[own], strict=True)) == pytest.approx(
            shares
        )


def test_extreme_numbers_stay_finite():
    distances = np.array([[5e-324, 1e300]])
    assert votes.weights(distances, "weighted").tolist() == [[1, 0]]
    assert votes.weights(distances, "softmax", 1e-300).tolist() == [[1, 0]]
    mean, spread = votes.average(np.array([[1.7e308, 1.5e308]]), np.ones((1, 2)))
    assert (mean[0], spread[0]) == pytest.approx((1.6e308, 1e307))
