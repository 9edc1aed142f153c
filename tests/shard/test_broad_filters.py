"""A search under a broad filter tests its candidates, and makes a pass only when that is repaid."""

import numpy as np
import pytest

import nearkin
from nearkin import col
from nearkin_server.segment.matching import Matcher
from tests import support

ROWS = 40_000
RNG = np.random.default_rng(0)
VECTORS = RNG.normal(size=(ROWS, 4)).astype(np.float32)
PRICES = RNG.random(ROWS)
IS_LIVE = np.arange(ROWS) % 11 > 0


@pytest.fixture(scope="module", params=["kdtree", "ivf"])
def shop(request):
    with nearkin.open() as db:
        shop, numbers = db.create_collection("shop", 4, index=request.param), np.arange(ROWS)
        metadata = {"price": np.ma.array(PRICES, mask=numbers % 7 == 0), "x": VECTORS[:, 0]}
        shop.upsert(numbers, VECTORS, metadata=metadata | {"name": numbers.astype(str)})
        shop.wait_until_indexed()
        shop.delete(numbers[~IS_LIVE])
        yield shop


@pytest.fixture
def passes(monkeypatch):
    made, make = [], Matcher._pass
    monkeypatch.setattr(Matcher, "_pass", lambda *own: made.append(own) or make(*own))
    return made


def recall(shop, query, where, matches, k=10):
    found, rows = shop.search(query, k, where=where).ids[0], np.flatnonzero(matches & IS_LIVE)
    assert len(set(found)) == min(k, len(rows)) and np.isin(found, rows).all()
    true = rows[support.nearest(query[None], VECTORS[rows], len(found))[0][0]]
    return np.isin(found, true).mean()


def test_new_filters_keep_the_recall_target(shop, rng, passes):
    has_price, names = np.arange(ROWS) % 7 > 0, np.arange(ROWS).astype(str)
    recalls = []
    for query, bound in zip(rng.normal(size=(60, 4)), rng.uniform(0.2, 0.8, 60), strict=True):
        digit, x = str(int(bound * 10)), float(np.float32(bound).round(3))
        for where, matches in [
            (col("price") < bound, has_price & (bound > PRICES)),
            (~(col("price") < bound), has_price & (bound <= PRICES)),
            # This one removes whole neighbourhoods, which a sample cannot foresee.
            (col("x") > x, VECTORS[:, 0] > x),
            (
                col("name").contains(digit) | (col("price") * 2 < bound),
                (np.char.find(names, digit) >= 0) | (has_price & (bound > 2 * PRICES)),
            ),
        ]:
            recalls.append(recall(shop, query, where, matches))
    assert np.mean(recalls) >= (1 if shop.info().index == "kdtree" else 0.95)
    if shop.info().index == "kdtree":  # An approximate index also needs passes for its evidence.
        assert len(passes) < len(recalls) / 2


@pytest.mark.parametrize("shop", ["kdtree"], indirect=True)
def test_a_filter_that_comes_again_gets_one_pass(shop, rng, passes):
    where, matches = col("x") * 1 < 2, VECTORS[:, 0] < 2
    for query in rng.normal(size=(20, 4)):
        recall(shop, query, where, matches)
    assert len(passes) == 1
    assert shop.count(where) == np.count_nonzero(matches & IS_LIVE)


@pytest.mark.parametrize("k", [1, 10, 400, 600])
@pytest.mark.parametrize("misleads", ["few", "many"])
def test_a_misleading_sample_changes_no_answer(shop, k, misleads):
    """The filter matches the sampled rows alone, or all but those."""
    sampled = np.random.default_rng(0).choice(ROWS, 512, replace=False)
    matches = np.isin(np.arange(ROWS), sampled)
    where = ~~col("name").isin([*sampled.astype(str), f"new for {k}"])
    if misleads == "many":
        where, matches = ~where, ~matches
    assert recall(shop, VECTORS[5], where, matches, k) >= 0.9
    assert shop.count(where) == np.count_nonzero(matches & IS_LIVE)
