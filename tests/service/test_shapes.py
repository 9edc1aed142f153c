"""A read is prepared once for each shape and snapshot, and its plan is never out of date."""

import gc
import weakref

import numpy as np
import pytest

import nearkin
from nearkin import col
from nearkin.core import limits, wire
from nearkin_server.query.pipeline import Pipeline
from nearkin_server.segment.filters import compiler
from nearkin_server.service.methods import METHODS
from nearkin_server.transport.in_process import InProcess
from tests import support


def count_calls(monkeypatch, owner, name):
    calls, real = [], getattr(owner, name)

    def counted(*arguments):
        calls.append(None)
        return real(*arguments)

    monkeypatch.setattr(owner, name, counted)
    return calls


def test_a_shape_is_the_same_in_any_encoding_and_with_any_inputs():
    method = METHODS["Search"]

    def split(*parts):
        payload = b"".join(method.request(**part).SerializeToString() for part in parts)
        return method.shape.split(method.request.FromString(payload))

    name, k = {"collection": "shop"}, {"k": 3}
    queries = {"queries": {"packed": np.float32([1, 2]).tobytes(), "rows": 1, "dim": 2}}
    shape, _ = split(name | queries | k)
    for parts in [
        (name | k, queries),
        (queries, k, name),
        ({"k": 9, "collection": "other"}, queries, name, k),
        (name, {"queries": {"values": [1]}}, k, {"queries": {"values": [2]}}),
        (name | k | queries, {"exclude": {"ids": {"ints": [7]}}}),
    ]:
        same, inputs = split(*parts)
        assert same is shape
        assert inputs.matrix.values.tolist() == [[1, 2]]
    assert split(name | k, queries, {"k": 4})[0] is not shape


def test_every_collection_keeps_its_shapes_while_all_are_searched_in_turn():
    method, queries = METHODS["Search"], {"values": [1, 2]}

    def shapes():
        return [
            method.shape.split(method.request(collection=f"shop-{n}", k=k, queries=queries))[0]
            for n in range(limits.COLLECTIONS)
            for k in (1, 10)
        ]

    assert shapes() == shapes()


def test_a_shape_is_planned_once_for_each_snapshot(local, monkeypatch):
    shop = local.create_collection("shop", 1)
    shop.add([[0], [1], [2]], metadata={"n": [0, 1, 2]})
    plans = count_calls(monkeypatch, Pipeline, "__init__")
    for id in (0, 1, 0):
        assert shop.search([id], k=1, where=col("n") < 2, exclude=[id]).ids.tolist() == [[1 - id]]
        assert shop.similar([id], k=1, where=col("n") < 2).ids.tolist() == [[1 - id]]
    assert len(plans) == 2


def test_requests_that_differ_only_in_values_share_their_plan_and_timing(local, monkeypatch):
    shop = local.create_collection("shop", 1)
    shop.add([[0], [1], [2]], metadata={"n": [0, 1, 2]})
    plans = count_calls(monkeypatch, Pipeline, "__init__")
    for n in range(200):
        hits = shop.search([0], k=1, where=col("n") >= n % 3, boost=col("n").decay(-n, 1))
        assert hits.ids.item() == n % 3
    assert len(plans) == 1

    def timing(name, where):
        request = METHODS[name].request(collection="shop")
        wire.write_filter(request.where, where)
        if name == "Classify":
            request.queries.values.append(0)
        return METHODS[name].shape.split(request)[0].timing

    for name in ("Count", "Classify"):
        assert timing(name, col("n") == 1) is timing(name, col("n") == 2)
        assert timing(name, col("n") == 1) is not timing(name, col("n") > 1)


def test_a_filter_is_evaluated_again_only_when_its_column_changes(local, monkeypatch):
    shop, ids = local.create_collection("shop", 1, index="flat"), np.arange(5000)
    shop.upsert(ids, ids[:, None], metadata={"n": ids, "other": ids})
    shop.wait_until_indexed()
    evaluations = count_calls(monkeypatch, compiler, "_evaluate")

    def first():
        return shop.search([0], k=1, where=col("n") >= 10).ids.item()

    assert first() == 10
    shop.delete([10])
    shop.update([11], metadata={"other": [0]})
    assert (first(), len(evaluations)) == (11, 1)
    shop.update([11], metadata={"n": [0]})
    assert first() == 12


def test_the_same_request_follows_writes_and_the_schema(create):
    shop = create(1)

    def ask():
        hits = shop.search([0], k=2, where=col("n") > 0, fields=["n"])
        return [(hit.id, hit.label) for hit in hits[0]], shop.count(where=col("n") > 0)

    shop.upsert([1], [[1]])
    for _ in range(2):
        with pytest.raises(nearkin.InvalidArgument, match="no field is named 'n'"):
            ask()
    for write, expected in [
        (lambda: shop.upsert([2], [[2]], metadata={"n": [1]}), ([(2, None)], 1)),
        (lambda: shop.update([1], labels=["a"], metadata={"n": [5]}), ([(1, "a"), (2, None)], 2)),
        (lambda: shop.upsert([2], [[0]]), ([(2, None), (1, "a")], 2)),
        (lambda: shop.delete([2]), ([(1, "a")], 1)),
    ]:
        write()
        assert ask() == ask() == ask() == expected


def test_the_same_request_follows_the_default_vote(create):
    shop = create(1)
    # Pairs of rows share a label, so only the nearest row is a good guide.
    shop.add([[10 * (n // 2) + n % 2] for n in range(40)], labels=np.arange(40) // 2 % 2)
    assert [shop.classify([0]).k for _ in range(3)] == [5, 5, 5]
    best = shop.evaluate(apply=True).k
    assert shop.classify([0]).k == best != 5


def test_the_same_request_follows_aliases_and_drops(db, create):
    old, new, alias = create(1), create(1), db.collection("shape-alias")
    old.upsert([1, 2], [[0], [5]])
    new.upsert([1, 3], [[5], [0]])

    def ask():
        return alias.search([0], k=1).ids.item(), old.similar([1], 1, source=alias.name).ids.item()

    # A row leaves itself out only while the source is its own collection.
    db.set_aliases({alias.name: old.name})
    assert ask() == ask() == ask() == (1, 2)
    new.upsert([1], [[1]])
    db.set_aliases({alias.name: new.name})
    assert ask() == ask() == ask() == (3, 1)
    db.set_aliases({alias.name: None})
    with pytest.raises(nearkin.NotFound):
        ask()

    for _ in range(3):
        assert old.search([0], k=1).ids.item() == 1
    db.drop_collection(old.name)
    with pytest.raises(nearkin.NotFound):
        old.search([0], k=1)
    db.create_collection(old.name, 1).upsert(["x"], [[0]])
    assert old.search([0], k=1).ids.item() == "x"


def test_plans_keep_no_snapshot_alive(tmp_path):
    transport = InProcess(tmp_path)
    with nearkin.open(tmp_path) as db:
        shop = db.create_collection("shop", 1)
        shop.add([[0], [1]], labels=[0, 1])
        shop.search([0], where=col("label") == 0), shop.similar([0]), shop.classify([0], k=1)
        shop.recommend([0], strategy="best"), shop.get([0]), shop.count()
        snapshot = weakref.ref(transport.engine.resolve("shop")[0].reader())
        gc.disable()
        try:
            shop.add([[2]], labels=[2])
            support.eventually(lambda: snapshot() is None)
        finally:
            gc.enable()
    transport.close()


@pytest.mark.parametrize("metric", ["l2", "cosine", "dot"])
def test_a_lone_query_and_a_batch_agree_over_a_tail_with_ties(local, rng, metric):
    shop = local.create_collection("shop", 3, metric=metric, index="flat")
    rows = rng.integers(1, 6, (5050, 3))
    shop.add(rows[:5000])
    shop.add(rows[5000:] * rng.integers(1, 3, (50, 1)))
    shop.delete(rng.integers(5050, size=300))
    queries = rng.integers(1, 9, (20, 3))
    batch = shop.search(queries, k=60)
    lone = np.vstack([shop.search(query, k=60).distances for query in queries])
    np.testing.assert_allclose(lone, batch.distances, atol=1e-6)
    assert (batch.ids >= 5000).any()
    if metric != "cosine":  # whose ties depend on rounding
        assert [shop.search(query, k=60).ids[0].tolist() for query in queries] == batch.ids.tolist()
