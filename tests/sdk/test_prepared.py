"""What the SDK remembers of one call never changes the meaning of another."""

import numpy as np
import pytest

from nearkin import InvalidArgument, col


@pytest.fixture
def line(local):
    shop = local.create_collection("line", 2)
    shop.add(np.arange(20).repeat(2).reshape(-1, 2), labels=np.arange(20))
    return shop


@pytest.mark.parametrize("k", [2.0, [2], "2"])
def test_an_option_is_checked_even_if_it_equals_a_good_one(line, k):
    for call in (line.search, line.classify):
        call([0, 0], k=2)
        with pytest.raises(InvalidArgument, match="k must be an integer"):
            call([0, 0], k=k)


def test_a_filter_keeps_the_values_that_it_was_made_with(line):
    wanted = np.array([3, 4])
    where = col("id").isin(wanted)
    wanted += 10
    assert line.search([0, 0], where=where).ids.tolist() == [[3, 4]]
    assert line.similar(9, where=where).ids.tolist() == [[4, 3]]
    assert line.search([0, 0], where=~where, k=4).ids.tolist() == [[0, 1, 2, 5]]


@pytest.mark.parametrize("rows", [1, 15, 16, 17, 2047, 2048])
@pytest.mark.parametrize("dtype", ["<f4", "<f8", ">f4"])
def test_queries_of_any_size_and_layout_arrive_whole(line, rng, rows, dtype):
    wanted = rng.integers(20, size=rows)
    queries = np.stack([wanted, wanted]).astype(dtype).T
    assert (line.search(queries, k=1).ids.ravel() == wanted).all()
