from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nearkin
from nearkin import FailedPrecondition, InvalidArgument, NotFound, col
from tests import support

ROWS = 300
ids = st.integers(0, ROWS - 1)
options = st.fixed_dictionaries(
    {"k": st.integers(1, 20)},
    optional={
        "exclude": st.lists(st.integers(-5, ROWS + 5), max_size=5) | st.just(list(range(250))),
        "diversity": st.sampled_from([0.3, 0.7, 1.0]),
        "per_group": st.integers(1, 3),
        "below": st.integers(0, ROWS),
    },
)


class Shop:
    """A collection beside a plain reference for it."""

    def __init__(self, create, metric, name):
        rng = np.random.default_rng(1)
        self.metric, self.name = metric, name
        self.rows = rng.normal(size=(ROWS, 5))
        self.brands = [None if pick < 0.02 else f"b{int(pick**3 * 9)}" for pick in rng.random(ROWS)]
        self.collection = create(5, metric=metric, dtype="float64")
        metadata = {"brand": self.brands, "number": range(ROWS)}
        self.collection.upsert(self.names(range(ROWS)), self.rows, metadata=metadata)

    def names(self, numbers):
        return list(map(self.name, numbers))

    def distances(self, queries):
        return support.distances(queries, self.rows, self.metric)

    def arguments(self, options):
        arguments = dict(options)
        if "per_group" in options:
            arguments["group_by"] = "brand"
        if "below" in options:
            arguments["where"] = col("number") < arguments.pop("below")
        if "exclude" in options:
            arguments["exclude"] = self.names(options["exclude"])
        return arguments

    def check(self, neighbors, scores, left_out, options):
        banned = {*left_out, *options.get("exclude", ())}
        taken, ranked = Counter(), []
        for row in np.argsort(scores, kind="stable"):
            if row not in banned and row < options.get("below", ROWS) and scores[row] < np.inf:
                taken[self.brands[row]] += 1
                if not self.brands[row] or taken[self.brands[row]] <= options.get(
                    "per_group", ROWS
                ):
                    ranked.append(row)
        k, diversity = options["k"], options.get("diversity", 0)
        picks = ranked[:k]
        if diversity:
            pool, picks = ranked[1 : max(4 * k, 50)], ranked[:1]
            metric, costs = self.metric, scores
            if metric == "dot" and pool:
                metric, costs = "cosine", scores / np.abs(scores[picks + pool]).max()
            while pool and len(picks) < k:
                apart = support.distances(self.rows[picks], self.rows, metric).min(axis=0)
                picks.append(
                    max(pool, key=lambda r: diversity * apart[r] - (1 - diversity) * costs[r])
                )
                pool.remove(picks[-1])
        assert [neighbor.id for neighbor in neighbors] == self.names(picks)
        assert [neighbor.distance for neighbor in neighbors] == pytest.approx(scores[picks])


@pytest.fixture(params=[("l2", int), ("cosine", str), ("dot", int)], ids=lambda p: p[0])
def shop(request, create):
    return Shop(create, *request.param)


def test_search_and_similar_equal_the_reference(shop):
    @settings(max_examples=30)
    @given(st.lists(ids, min_size=1, max_size=4), options)
    def check(rows, options):
        arguments, queries = shop.arguments(options), shop.rows[rows] + 0.1
        for hits, scores in zip(
            shop.collection.search(queries, **arguments), shop.distances(queries), strict=True
        ):
            shop.check(hits, scores, [], options)
        for row, hits in zip(
            rows, shop.collection.similar(shop.names(rows), **arguments), strict=True
        ):
            shop.check(hits, shop.distances(shop.rows[row])[0], [row], options)

    check()


def test_recommend_equals_the_reference(shop):
    @settings(max_examples=50)
    @given(st.lists(ids, min_size=1, max_size=6, unique=True), st.data(), options)
    def check(examples, data, options):
        likes = data.draw(st.integers(1, len(examples)))
        weighted, by_id, best = (data.draw(st.booleans()) for _ in range(3))
        weights = np.linspace(0.5, 2, len(examples)) if weighted else np.ones(len(examples))
        vectors = shop.rows[examples] + (0 if by_id else 0.1)
        if best:
            table = shop.distances(vectors)
            table = np.where(table > 0, table / weights[:, None], table * weights[:, None])
            scores = table[:likes].min(axis=0)
            scores[table[likes:].min(axis=0, initial=np.inf) < scores] = np.inf
        else:
            points = vectors
            if shop.metric == "cosine":
                points = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
            target = np.average(points[:likes], axis=0, weights=weights[:likes])
            if likes < len(examples):
                target = 2 * target - np.average(points[likes:], axis=0, weights=weights[likes:])
            scores = shop.distances(target)[0]
        given = shop.names(examples) if by_id else vectors
        [hits] = shop.collection.recommend(
            positive=given[:likes],
            negative=given[likes:],
            positive_weights=weights[:likes] if weighted else None,
            negative_weights=weights[likes:] if weighted else None,
            strategy="best" if best else "average",
            **shop.arguments(options),
        )
        shop.check(hits, scores, examples if by_id else [], options)

    check()


def test_best_works_with_as_many_examples_as_are_allowed(create, rng):
    rows, brands = rng.normal(size=(6000, 4)), rng.integers(6, size=6000)
    shop = create(4, metric="dot", dtype="float64", index="flat")
    shop.upsert(range(6000), rows, metadata={"brand": brands})
    weights = rng.uniform(0.5, 2, (1024, 1))
    table = support.distances(rows[:1024], rows, "dot")
    scores = np.where(table > 0, table / weights, table * weights).min(axis=0)
    ranked = 1024 + np.argsort(scores[1024:])
    one_of_each = ranked[np.sort(np.unique(brands[ranked], return_index=True)[1])]
    for options, expected in [
        ({"k": 10}, ranked[:10]),
        ({"k": 1000, "exclude": ranked[:2000]}, ranked[2000:3000]),
        ({"k": 100_000}, ranked),
        ({"k": 10, "group_by": "brand"}, one_of_each),
    ]:
        hits = shop.recommend(
            range(1024),
            positive_weights=weights[:, 0],
            strategy="best",
            fields=["brand"],
            **options,
        )
        assert np.array_equal(hits.ids[0], expected)
        assert np.allclose(hits.distances[0], scores[expected])
        assert np.array_equal(hits.metadata["brand"][0], brands[expected])


def test_best_searches_deeply_around_the_example_that_needs_it(create, rng):
    rows, likes = rng.normal(size=(3000, 4)), rng.normal(size=(40, 4))
    likes[1:] += 100
    shop = create(4, dtype="float64")
    shop.upsert(range(3000), rows)
    expected = support.distances(likes, rows, "l2").min(axis=0).argsort()[:500]
    assert np.array_equal(shop.recommend(likes, k=500, strategy="best").ids[0], expected)


def test_diversity_under_dot_does_not_depend_on_scale(create, rng):
    items = rng.normal(size=(300, 8)) * rng.lognormal(0, 0.4, (300, 1))
    items[0] = 0
    users, picks = np.vstack([rng.normal(size=(20, 8)), np.zeros(8)]), []
    for item_scale, user_scale in [(1, 1), (16, 1 / 16), (1024, 1), (1, 1024)]:
        shop = create(8, metric="dot")
        shop.upsert(range(300), items * item_scale)
        picks.append(shop.search(users * user_scale, diversity=0.3).ids)
    assert all(np.array_equal(own, picks[0]) for own in picks)
    assert not np.array_equal(picks[0], shop.search(users).ids)


def test_each_query_can_exclude_its_own_ids(shop, rng):
    order = np.argsort(shop.distances(shop.rows[:40]), axis=1)
    seen = [row[: rng.choice([0, 3, 100, 295])].tolist() for row in order]
    hits = shop.collection.search(shop.rows[:40], exclude=[shop.names(own) for own in seen])
    for query, own in enumerate(seen):
        shop.check(hits[query], shop.distances(shop.rows[query])[0], own, {"k": 10})
    with pytest.raises(FailedPrecondition, match=r"from 5 to 10 neighbours.*hits\[i\]"):
        _ = hits.ids
    with pytest.raises(InvalidArgument, match="2 lists for 40 queries"):
        shop.collection.search(shop.rows[:40], exclude=[[], []])


def test_within_equals_the_reference(shop):
    table = shop.distances(shop.rows[:20] + 0.1)
    for share, limit in ((0.01, 1000), (0.4, 1000), (0.3, 80), (1, 1000)):
        radius = np.quantile(table, share) + 1e-9
        hits = shop.collection.within(shop.rows[:20] + 0.1, radius, limit=limit)
        assert np.array_equal(hits.truncated, (table <= radius).sum(axis=1) > limit)
        for own, scores in zip(hits, np.where(table <= radius, table, np.inf), strict=True):
            shop.check(own, scores, [], {"k": limit})


def test_a_radius_is_a_distance_and_is_inclusive(create):
    shop = create()
    shop.add([3, 4])
    assert [shop.within([0, 0], radius).counts[0] for radius in (4.9, 5, 6)] == [0, 1, 1]


def test_a_source_looks_ids_up_elsewhere(create):
    users, items = create(), create()
    users.upsert([42, 7], [[1, 0], [0, 1]])
    items.upsert([42, 1], [[1, 0.1], [0, 1]])
    assert items.similar([42, 7], k=1, source=users.name).ids.tolist() == [[42], [1]]
    assert items.recommend([42], k=1, source=users.name).ids.tolist() == [[42]]
    assert items.similar([42], source=items.name).ids.tolist() == [[1]]
    skipping = items.similar([9, 7], source=users.name, missing="skip", exclude=[[42], [1]])
    assert skipping.ids.tolist() == [[42]]
    with pytest.raises(NotFound, match=r"id 1$"):
        items.recommend([42], [1], source=users.name)


def test_a_split_batch_of_ids(create):
    shop = create(1, index="kdtree")
    ids = shop.add(np.arange(17_000)[:, None])
    shop.wait_until_indexed()
    hits = shop.similar(ids[1:-2], k=1, exclude=ids[:-3, None])
    assert np.array_equal(hits.ids[:, 0], ids[2:-1])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"positive": []}, "at least one positive"),
        ({"positive": [0], "positive_weights": [1, 2]}, "2 weights for 1"),
        ({"positive": [0], "positive_weights": [0]}, "must be positive"),
        ({"positive": [0, [1.0, 2.0]]}, "all ids, or vectors"),
        ({"positive": [[1, 0], [-1, 0]]}, "cancel out"),
        ({"positive": [0], "diversity": 1.5}, "from 0 to 1"),
        ({"positive": [0], "per_group": 2}, "needs group_by"),
        ({"positive": [0], "group_by": "nope"}, "no field"),
        ({"positive": [0], "strategy": "worst"}, "one of"),
        ({"positive": [0], "exclude": ["a"]}, "has int ids"),
    ],
)
def test_bad_recommendations(create, arguments, message):
    shop = create(metric="cosine")
    shop.add([1, 1])
    with pytest.raises(InvalidArgument, match=message):
        shop.recommend(**arguments)


def test_unknown_ids_can_be_skipped_and_are_told(create):
    shop = create(1)
    shop.upsert(["a", "b", "c", "d"], [[0], [1], [5], [6]])
    hits = shop.similar(["a", "new", "d"], k=1, missing="skip", exclude=[None, ["a"], ["c"]])
    assert (hits.found.tolist(), hits.ids.tolist()) == ([True, False, True], [["b"], ["b"]])
    page = shop.recommend(["gone", "d"], k=1, positive_weights=[9, 1], missing="skip")
    assert page.ids.tolist() == [["c"]]
    with pytest.raises(nearkin.NotFound, match="none of the positive"):
        shop.recommend(["gone"], missing="skip")
