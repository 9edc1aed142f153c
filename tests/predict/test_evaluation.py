import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from nearkin_server.predict import evaluation


@given(st.integers(0, 2**32), st.integers(1, 12), st.sampled_from(["nearest", "smallest"]))
def test_running_winners_equal_a_count_at_each_k(seed, width, ties):
    rng = np.random.default_rng(seed)
    classes, weights = rng.integers(4, size=(9, width)), rng.integers(5, size=(9, width)) / 4
    weights[:, 0] = 1
    winners = evaluation.running_winners(classes, ties)(weights)
    for row, k in np.ndindex(classes.shape):
        voters = classes[row, : k + 1]
        votes = np.bincount(voters, weights[row, : k + 1])
        leaders = voters[votes[voters] == votes.max()]
        assert winners[row, k] == (leaders[0] if ties == "nearest" else leaders.min())
