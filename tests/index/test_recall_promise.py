"""Recall holds for each kind of query from its first call, seen through the in-process client."""

import numpy as np
import pytest

import nearkin
from nearkin import col
from nearkin_server.index.calibrated import Family
from nearkin_server.shard.optimizer import recall_checks
from nearkin_server.shard.reader import ShardReader
from tests import support

ROWS, DIM = 20_000, 48
# The queries of a test are a sample too.
SLACK = 0.025


def shaped(rng, shape, count):
    """Rows of one of the shapes that indexes find hard."""
    if shape == "islands":  # A mean of several lies in empty space.
        return rng.normal(size=(300, DIM))[rng.integers(300, size=count)] + 0.3 * rng.normal(
            size=(count, DIM)
        )
    rows = support.clustered(rng, count, DIM)[0].astype(float)
    if shape == "skewed":
        rows *= 10 ** rng.uniform(-1, 1, (count, 1))
    if shape == "tight group":
        tight = rng.random(count) < 0.03
        rows[tight] = rows[0] + 0.002 * rng.normal(size=(tight.sum(), DIM))
    return rows


def unusual(rng, kind, rows, count):
    def mean(size):
        return rows[rng.integers(len(rows), size=(count, size))].mean(axis=1)

    if kind == "random":
        return rng.normal(size=(count, DIM)) * rows.std()
    if kind == "near one row":
        return rows[0] + 0.002 * rng.normal(size=(count, DIM))
    return 2 * mean(5) - mean(2) if kind == "difference" else mean(rng.choice([3, 5, 20]))


def loaded(db, rows, **settings):
    shop = db.create_collection("shop", DIM, **{"index": "ivf"} | settings)
    shop.add(rows, metadata={"odd": np.arange(len(rows)) % 2})
    shop.wait_until_indexed()
    return shop


def searcher_of(db):
    [collection] = db._transport.engine.resolve("shop")
    return collection.reader().segments[0].searcher


@pytest.mark.parametrize("seed", range(6))
def test_any_mix_of_queries_meets_its_target(local, seed):
    rng = np.random.default_rng(seed)
    shape = ["islands", "tight group", "skewed", "plain"][seed % 4]
    metric = rng.choice(["dot"] if shape == "skewed" else ["l2", "cosine"])
    points = shaped(rng, shape, ROWS + 2000).astype(np.float32)
    rows, usual = points[:ROWS], points[ROWS:]
    shop = loaded(local, rows, metric=metric, index="hnsw" if seed % 3 == 1 else "ivf")
    assert {shop.search(query).plan for query in usual[:20]} != {"exact"}
    for kind in rng.permutation(["mean", "difference", "random", "near one row"]):
        queries = unusual(rng, kind, rows, 300).astype(np.float32)
        k, target = rng.choice([5, 10, 30]), rng.choice([0.9, 0.95, 0.99])
        allowed = np.arange(ROWS) % 2 == 1 if rng.random() < 0.3 else None
        options = {"recall": target, "where": None if allowed is None else col("odd") == 1}
        step, others = [(1, 0), (300, 0), (10, 490)][rng.integers(3)]
        found = []
        for start in range(0, len(queries), step):
            mixed = [queries[start : start + step], usual[rng.integers(2000, size=others)]]
            hits = shop.search(np.concatenate(mixed), k, **options)
            found.append(hits.ids[:step])
        table = support.fast_distances(queries, rows, metric)
        measured = support.recall(np.concatenate(found), table, allowed)
        assert measured >= target - SLACK, (shape, metric, kind, k, target, step)


def test_recommendations_meet_the_target_and_are_reported_apart(local, monkeypatch, rng):
    monkeypatch.setattr(recall_checks, "_CPU_SHARE", 1)
    rows = shaped(rng, "islands", ROWS)
    shop, likes = loaded(local, rows), rng.integers(ROWS, size=(300, 3))
    before = shop.info()
    assert (before.recall_kind, before.recall_is_live) == ("search, k=10", False)
    table = support.fast_distances(rows[likes].mean(axis=1), rows)
    np.put_along_axis(table, likes, np.inf, axis=1)

    def is_live():
        ids = np.concatenate([shop.recommend(own).ids for own in likes])
        assert support.recall(ids, table) >= 0.95 - SLACK
        shop.search(rows[:300] + 0.1, recall=0.5)
        return [own for own in routers.routers.values() if own.measured().is_live][1:]

    routers = searcher_of(local).experience
    support.eventually(is_live)
    info = shop.info()
    assert info.measured_recall > 0.93, "a lower target must not be mixed in"
    assert "recommend, k=13" in {str(kind) for kind in routers.kinds()}


def test_info_shows_the_worst_kind(local, rng):
    rows = shaped(rng, "plain", ROWS)
    shop = loaded(local, rows)
    for row in rows[:40]:
        shop.search(row + 0.1, k=20)
    [router] = (own for own in searcher_of(local).experience.routers.values() if own.waiting)
    cells = router.plan.calibration.cells
    router.learn(cells, np.full((len(cells), len(router.plan.seconds)), 0.5), False)
    info = shop.info()
    assert (info.recall_kind, info.recall_is_live) == ("search, k=20", True)
    assert info.measured_recall < 0.7 and info.recall_sample > 1000


def test_unfamiliar_queries_stop_being_exact_and_a_restart_remembers(tmp_path, rng):
    rows = shaped(rng, "islands", ROWS)
    # These few rows are far closer together than any that the index is calibrated on.
    rows[:12] = rows[0] + 1e-3 * rng.normal(size=(12, DIM))
    queries = rows[0] + 1e-3 * rng.normal(size=(60, DIM))

    def plans(shop):
        results = [shop.search(query) for query in queries]
        ids = np.concatenate([hits.ids for hits in results])
        assert support.recall(ids, support.distances(queries, rows)) >= 0.95
        return [hits.plan for hits in results]

    with nearkin.open(tmp_path) as db:
        shop = loaded(db, rows)
        assert "exact" in plans(shop)[0]
        support.eventually(lambda: set(plans(shop)) == {"ivf"})
    with nearkin.open(tmp_path) as db:
        assert set(plans(db.collection("shop"))) == {"ivf"}
    [evidence] = tmp_path.rglob("*evidence")
    evidence.write_bytes(b"damaged")
    with nearkin.open(tmp_path) as db:
        assert db.collection("shop").info().unindexed_rows == 0
        assert "exact" in plans(db.collection("shop"))[0]


def test_a_reader_that_follows_the_log_takes_over_saved_evidence(local, rng):
    rows = shaped(rng, "plain", ROWS)
    shop = loaded(local, rows)
    [collection] = local._transport.engine.resolve("shop")
    collection.writer.checkpoint()
    follower = ShardReader(collection.shard.log, collection.shard.store.files)
    searcher = follower.snapshot.segments[0].searcher
    shop.search(100 * unusual(rng, "random", rows, 1000))
    assert not searcher.measured(0.95).is_live
    collection.writer.save_evidence()
    collection.writer.checkpoint()
    follower.reload()
    assert follower.snapshot.segments[0].searcher is searcher
    assert searcher.measured(0.95).is_live


def test_a_new_index_is_calibrated_on_the_queries_that_the_old_one_met(local, rng):
    rows = shaped(rng, "plain", ROWS)
    shop = loaded(local, rows)
    shop.search(100 * unusual(rng, "random", rows, 1000))
    met = len(searcher_of(local).experience.remembered)
    shop.delete([0])
    shop.optimize()
    [index] = searcher_of(local).indexes
    assert (index.samples[0].families == Family.REMEMBERED).sum() >= met >= 16


def test_the_kinds_that_are_kept_are_bounded(local, monkeypatch, rng):
    monkeypatch.setattr("nearkin_server.index.tuning.experience._KINDS_KEPT", 4)
    rows = shaped(rng, "plain", ROWS)
    shop = loaded(local, rows)
    for target in np.linspace(0.8, 0.9, 9):
        assert shop.search(rows[0], recall=target).ids[0, 0] == 0
    assert len(searcher_of(local).experience.kinds()) == 4


def test_a_rare_sort_of_query_is_checked_without_waiting_for_the_background(
    local, monkeypatch, rng
):
    monkeypatch.setattr(recall_checks.RecallChecker, "is_due", lambda *_: False)
    points = shaped(rng, "plain", ROWS + 3000)
    rows, usual = points[:ROWS], points[ROWS:]
    shop, queries, found = loaded(local, rows), unusual(rng, "random", rows, 300), []
    for some in np.split(queries, 30):
        shop.search(usual[rng.integers(3000, size=990)], recall=0.9)
        found += [shop.search(query, recall=0.9).ids for query in some]
    assert support.recall(np.concatenate(found), support.fast_distances(queries, rows)) >= 0.89
