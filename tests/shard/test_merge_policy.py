import math

import pytest

from nearkin_server.shard.optimizer.policy import Limits, Stats, next_merge

LIMITS = Limits(row_bytes=512, least_indexed=4096, most_rows=2_000_000)


def settle(segments, limits=LIMITS, bulk=False):
    """Carry out every job on fake segments, and return the number of rows rewritten."""
    rewritten = 0
    for _ in range(1000):
        job = next_merge(segments, limits, bulk)
        if job is None:
            return rewritten
        rows = sum(segments[number].live for number in job.members)
        assert rows <= limits.most_rows or len(job.members) == 1
        rest = [own for number, own in enumerate(segments) if number not in job.members]
        segments[:] = [Stats(rows, 0, job.gets_index, False), *rest]
        rewritten += rows
    raise AssertionError("the policy never comes to rest")


@pytest.mark.parametrize("limits", [LIMITS, LIMITS._replace(least_indexed=math.inf)])
def test_a_trickle_keeps_segments_and_rewriting_logarithmic(limits):
    segments, rewritten = [], 0
    for _ in range(5000):
        segments.append(Stats(1024, 0, False, True))
        rewritten += settle(segments, limits)
        assert len(segments) <= 16
        assert sum(s.live for s in segments if not s.indexed) < limits.least_indexed
    assert rewritten <= 13 * 5000 * 1024


def test_a_load_is_indexed_once_at_its_end():
    segments, rewritten = [], 0
    for _ in range(100):
        segments.append(Stats(10_000, 0, False, True))
        rewritten += settle(segments, bulk=True)
        assert not any(segment.indexed for segment in segments)
    assert rewritten + settle(segments) <= 2 * 1_000_000
    assert segments == [Stats(1_000_000, 0, True, False)]


def test_small_changes_leave_a_large_segment_alone():
    segments = [Stats(1_000_000, 200_000, True, False), Stats(5000, 0, False, True)]
    assert settle(segments) == 5000
    assert settle([Stats(1_000_000, 250_000, True, False)]) == 1_000_000


def test_any_state_comes_to_rest(rng):
    for _ in range(300):
        sizes = (10 ** rng.uniform(0, 6.4, (rng.integers(1, 30), 2))).astype(int).tolist()
        segments = [Stats(live, dead, *(rng.random(2) < 0.5)) for live, dead in sizes]
        settle(segments)
        assert sum(segment.live for segment in segments) == sum(live for live, _ in sizes)
        assert all(4 * segment.dead < segment.live for segment in segments)
