"""The pages of a search follow on from each other, and never repeat a row."""

from datetime import timedelta

import numpy as np
import pytest

from nearkin import FailedPrecondition, InvalidArgument, col
from nearkin.core import limits
from nearkin.core.rpc import Rpc
from nearkin.v1.search_pb2 import SearchRequest
from tests import support
from tests.shop import NOW, Shop, ids_of


def test_random_pages_equal_the_reference(create, rng):
    vectors = rng.normal(size=(1500, 4))
    shop = Shop(create(4, dtype="float64"), rng, vectors)
    for turn in range(12):
        boost, boosted = shop.random_boost(0.5) if turn % 2 else (None, 0)
        where, allowed = shop.random_filter()
        cap = rng.choice([None, 2])
        options = {"group_by": "brand", "per_group": cap} if cap else {}
        options |= {"boost": boost, "where": where, "exclude": [turn, 30, 31]}
        call, query = [("search", vectors[turn]), ("similar", turn), ("recommend", [turn])][
            turn % 3
        ]
        shown, cursor, sizes = [], None, rng.integers(1, 20, 4).tolist()
        for k in sizes:
            page = getattr(shop.collection, call)(query, k=k, after=cursor, **options)
            shown, cursor = shown + ids_of(page[0]), page.cursor
        allowed = allowed & ~np.isin(np.arange(1500), options["exclude"])
        ranked = shop.ranked(shop.distances(vectors[turn])[0] - boosted, allowed, cap)
        assert shown == ranked[: sum(sizes)].tolist()


@pytest.mark.parametrize("options", [{}, {"diversity": 0.5}])
def test_pages_end_with_an_empty_one_and_show_each_row_once(create, rng, options):
    shop, ids = create(), [f"item-{number}" for number in range(25)]
    assert shop.search([0, 0], after=shop.search([0, 0]).cursor).counts.tolist() == [0]
    shop.upsert(ids, rng.random((25, 2)))
    shown, cursor = [], None
    for size in (10, 10, 5, 0, 0):
        page = shop.search([0, 0], after=cursor, **options)
        shown, cursor = shown + ids_of(page[0]), page.cursor
        assert page.counts.tolist() == [size]
        # A row that has been shown stays so, even if it is deleted and written again far away.
        shop.delete(shown[0])
        shop.upsert(shown[0], [9, 9])
    assert sorted(shown) == sorted(ids)


def test_a_cursor_belongs_to_one_query_and_collection(db, create):
    shop, other = create(), create()
    for own in (shop, other):
        own.add(np.arange(60).reshape(30, 2), metadata={"n": range(30), "added": [NOW] * 30})

    def page(collection=shop, query=(0, 0), least=0, weight=1, now=NOW, **options):
        boost = weight * col("added").decay(now, timedelta(1))
        return collection.search(query, where=col("n") >= least, boost=boost, **options)

    cursor = page().cursor
    later = page(now=NOW + np.timedelta64(5, "s"), k=2, fields=True, exclude=[10], after=cursor)
    assert later.ids.tolist() == [[11, 12]]
    assert page(db.collection(shop.info().uid), after=cursor).ids[0, 0] == 10
    for change in ({"collection": other}, {"query": (0, 1)}, {"least": 1}, {"weight": 2}):
        with pytest.raises(InvalidArgument, match="another query or collection"):
            page(after=cursor, **change)
    for wrong in ("page 2", "é", cursor[:9], 2):
        with pytest.raises(
            InvalidArgument, match=r"after (is not a|must be a page's hits\.)\s?cursor"
        ):
            page(after=wrong)
    with pytest.raises(InvalidArgument, match="rows on a search's pages is 10,010"):
        page(after=cursor, k=limits.PAGE_DEPTH)
    with pytest.raises(InvalidArgument, match="one query"):
        page(query=[[0, 0], [1, 1]], after=cursor)
    with pytest.raises(FailedPrecondition, match="one query"):
        _ = page(query=[[0, 0], [1, 1]]).cursor


def test_a_client_without_the_sdk_gets_its_cursors_from_the_server(local):
    shop = local.create_collection("shop", 1)
    shop.add(np.arange(9)[:, None])
    request = SearchRequest(collection=shop.name, queries={"values": [0]}, k=2, after="")
    for expected in ([0, 1], [2, 3], [4, 5]):
        neighbors = local.call(Rpc("Search", request.SerializeToString())).neighbors
        assert neighbors.ids.ints[:] == expected
        request.after = neighbors.cursor


def test_ten_pages_with_writes_between_never_repeat_and_meet_the_target(local, index_pays, rng):
    rows, _, queries = support.clustered(rng, 20_000, 24, queries=8)
    shop = Shop(local.create_collection("shop", 24, index="ivf", recall=0.9), rng, rows)
    # The first calls of a kind are answered exactly, and these pages must come from the index.
    for width in (10, 64, 128, 256):
        shop.collection.search(rows[:150] + 0.1, k=width)
    recalls, plans = [], set()
    for query in queries:
        shown, cursor = np.empty(0, int), None
        for _ in range(10):
            page = shop.collection.search(query, after=cursor)
            shown, cursor = np.append(shown, page.ids), page.cursor
            plans.add(page.plan)
            # Rows that were shown move a little farther off, to where the next page will look.
            moved = rng.choice(shown, 2, replace=False)
            shop.rewrite(moved, query + (shop.vectors[moved] - query) * 1.005)
        assert len(set(shown)) == 100
        distances = shop.distances(query)
        recalls.append(support.recall(shown[None], distances))
    assert np.mean(recalls) >= 0.9
    assert any("ivf" in plan for plan in plans)
