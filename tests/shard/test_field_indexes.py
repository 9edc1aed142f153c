"""When a field gets its index, and what leaves that in place."""

import numpy as np
import pytest

from nearkin import ResourceExhausted, col
from nearkin_server.segment.filters import indexes
from nearkin_server.segment.matching import Matcher


@pytest.fixture
def work(monkeypatch):
    """The number of rows of each index that is built, and of each pass that is made."""
    done, build, make_pass = [], indexes.ValueIndex.__init__, Matcher._pass
    monkeypatch.setattr(
        indexes.ValueIndex,
        "__init__",
        lambda self, array: done.append(("index", len(array))) or build(self, array),
    )
    monkeypatch.setattr(
        Matcher,
        "_pass",
        lambda self, *rest: done.append(("pass", self.data.size)) or make_pass(self, *rest),
    )
    return done


@pytest.fixture
def shop(local):
    shop, numbers = local.create_collection("shop", 1, index="flat"), np.arange(20_000)
    shop.add(numbers[:, None], metadata={"tenant": numbers % 100, "stock": numbers})
    return shop


def test_an_index_outlasts_deletes_and_updates(shop, work):
    assert [shop.count(col("tenant") == tenant) for tenant in range(5)] == [200] * 5
    assert work == [("pass", 20_000), ("pass", 20_000), ("index", 20_000)]
    shop.delete([5])
    shop.update([105], metadata={"stock": [0]})
    shop.update([205], metadata={"tenant": [6]})
    assert [shop.count(col("tenant") == tenant) for tenant in (5, 6)] == [198, 201]
    assert work[3:] == [("index", 1)]


def test_without_memory_to_spare_filters_go_on_as_passes(shop, work, monkeypatch):
    def refuse(size, read):
        raise ResourceExhausted("no room")

    monkeypatch.setattr(indexes, "within_budget", refuse)
    assert [shop.count(col("tenant") == tenant) for tenant in range(5)] == [200] * 5
    assert work == [("pass", 20_000)] * 5
