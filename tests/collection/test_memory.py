"""Replies are sized before they are read, and memory that is freed can be used again."""

import ctypes
import gc
import struct
import weakref
from contextlib import suppress
from dataclasses import replace
from functools import partialmethod
from types import SimpleNamespace

import numpy as np
import pytest

import nearkin
from nearkin import col
from nearkin.core.columns import ID, as_ids
from nearkin.core.vectors import Matrix
from nearkin_server.cluster.sharding import Shards
from nearkin_server.memory import MemoryBudget, release_freed, within_budget
from nearkin_server.query import paging
from nearkin_server.query.queries import queries_of
from nearkin_server.segment.columns import Layer
from nearkin_server.segment.filters import json_paths
from nearkin_server.segment.filters.boosts import SegmentBoost
from nearkin_server.service import archive
from nearkin_server.shard.partition import shard_of
from nearkin_server.shard.protocol import SearchParams

ROWS = 3000


@pytest.fixture
def text_read(monkeypatch):
    """The size of each piece of text that has been taken out of a stored column."""
    sizes = []

    def counted(layer, take, places):
        sizes.append(int(layer.text_bytes(places).sum()))
        return take(layer, places)

    for kind in (Layer, *Layer.__subclasses__()):
        monkeypatch.setattr(kind, "take", partialmethod(counted, kind.take))
    return sizes


@pytest.fixture
def shop(local):
    """Several segments, with two fields of 1,000 bytes in each row."""
    shop = local.create_collection("shop", 1, index="flat")
    for ids in np.split(np.arange(ROWS), [2000]):
        texts = [f"{id:04}" + "文" * 332 for id in ids]
        tags = [[text[:-3]] for text in texts]
        shop.upsert(ids, ids[:, None] % 10, metadata={"text": texts, "tags": tags})
    return shop


@pytest.mark.parametrize("options", [{}, {"group_by": "id"}])
def test_the_reply_limit_covers_all_segments_and_fields(shop, monkeypatch, text_read, options):
    monkeypatch.setattr("nearkin.core.limits.REPLY_BYTES", 5_000_000)
    assert len(shop.search([0], ROWS, fields=["text"], **options).ids[0]) == ROWS
    text_read.clear()
    with pytest.raises(nearkin.ResourceExhausted, match="above the limit of 5,000,000"):
        shop.search([0], ROWS, fields=["text", "tags"], **options)
    assert sum(text_read) == 0


def test_a_large_read_needs_room_while_pages_and_deletes_go_on(local, shop):
    memory = local._transport.engine.memory
    assert shop.search([[0]] * 4, ROWS, fields=["text"]).ids.shape == (4, ROWS)
    memory.limit = 1
    with pytest.raises(nearkin.ResourceExhausted, match="memory budget"):
        shop.search([[0]] * 4, ROWS, fields=["text"])
    assert sum(map(len, shop.scan())) == shop.delete(where=col("id") >= 0) == ROWS


@pytest.mark.parametrize("kind", ["path", "ranking"])
def test_parsed_paths_and_boost_rankings_are_kept_only_within_the_budget(local, monkeypatch, kind):
    monkeypatch.setattr("nearkin_server.shard.optimizer.scheduler.Scheduler.add", lambda *_: None)
    shop, sales = local.create_collection("shop", 1, index="flat"), np.arange(5000)
    cells = {"sales": sales, "attrs": [{"n": n} for n in sales.tolist()]}
    shop.upsert(sales, sales[:, None], metadata=cells)
    owner, name = (json_paths, "_extract") if kind == "path" else (SegmentBoost, "_sort_base")
    compute, results = getattr(owner, name), []

    def watched(*arguments):
        result = compute(*arguments)
        results.append(weakref.ref(result.is_null if kind == "path" else result))
        return result

    def kept_after_a_read(n):
        if kind == "path":
            assert shop.count(col("attrs")["n"] < n) == n
        else:
            assert shop.search([0], n, boost=2 * col("sales")).ids[0, -1] == len(sales) - n
        assert results
        gc.collect()
        return sum(own() is not None for own in results)

    monkeypatch.setattr(owner, name, watched)
    memory = local._transport.engine.memory
    limit, memory.limit = memory.limit, 1
    assert kept_after_a_read(3) == 0
    memory.limit = limit
    assert kept_after_a_read(4) == kept_after_a_read(5) == 1


def test_reads_that_run_together_share_the_budget(local):
    memory, size = local._transport.engine.memory, 100 << 20
    memory.limit = memory.used() + 6 * size
    first = within_budget(size, dict)
    with pytest.raises(nearkin.ResourceExhausted, match="memory budget"):
        within_budget(size, dict)
    del first
    assert within_budget(size, dict) == {}


def test_pages_read_each_text_once(local, shop, monkeypatch, text_read, tmp_path):
    monkeypatch.setattr("nearkin.core.limits.REPLY_BYTES", 100_000)
    monkeypatch.setattr(paging, "PAGE_BYTES", 100_000)
    wanted = np.arange(ROWS + 50)[::-1]
    for read, ids in [
        (lambda: list(shop.scan()), np.arange(ROWS)),
        (lambda: [shop.get(wanted, missing="skip")], wanted[50:]),
    ]:
        text_read.clear()
        texts = np.concatenate([page.metadata["text"] for page in read()])
        assert [int(text[:4]) for text in texts] == ids.tolist()
        assert sum(text_read) <= 2000 * ROWS
        assert max(text_read) <= 100_000
    archive.write(tmp_path / "backup", archive.fetch(local, []))
    assert [state.rows for state in archive.verify(tmp_path / "backup")] == [ROWS]


def test_shards_send_the_text_of_the_rows_that_win_and_no_other(
    local, shop, monkeypatch, text_read
):
    """Each shard is played by a collection that holds its share of the rows."""
    engine, rows = local._transport.engine, shop.get(range(300))
    owners = shard_of(as_ids(rows.ids), 3)
    for number in range(3):
        own = rows.ids[owners == number]
        part = local.create_collection(f"part{number}", 1)
        part.upsert(own, own[:, None], metadata={"text": rows.metadata["text"][own], "n": own})
    parts = [collection.reader() for collection in engine.resolve("part0", "part1", "part2")]
    schema = parts[0].state.schema
    state = replace(
        parts[0].state, schema=replace(schema, settings=replace(schema.settings, shards=3))
    )
    shards = Shards(state, lambda numbers, read: [read(n, parts[n]) for n in numbers], {})
    queries = queries_of(schema, Matrix(np.full((10, 1), -1, np.float32)))

    text_read.clear()
    found = shards.neighbours(queries, 50, SearchParams(), [ID, "text", "n"])
    assert (
        found.columns[ID].values.tolist() == found.columns["n"].values.tolist() == [*range(50)] * 10
    )
    assert found.columns["text"].values.tolist() == rows.metadata["text"][:50].tolist() * 10
    assert sum(text_read) == 50 * 1000

    monkeypatch.setattr("nearkin.core.limits.REPLY_BYTES", 400_000)
    with pytest.raises(nearkin.ResourceExhausted, match="above the limit"):
        shards.neighbours(queries, 50, SearchParams(), [ID, "text"])
    assert sum(text_read) == 50 * 1000


def test_on_macos_the_budget_counts_the_footprint(monkeypatch):
    def proc_pid_rusage(pid, version, usage):
        resident, footprint = 900, 300
        ctypes.memmove(usage, struct.pack("16x10Q", *[0] * 6, resident, footprint, 0, 0), 96)
        return 0

    memory = MemoryBudget(1000)
    monkeypatch.setattr("sys.platform", "darwin")
    monkeypatch.setattr(
        ctypes, "CDLL", lambda *_, **__: SimpleNamespace(proc_pid_rusage=proc_pid_rusage)
    )
    assert memory.spare() == 700


@pytest.mark.parametrize("how", ["drop", "delete"])
def test_the_memory_of_removed_rows_can_be_written_again(local, monkeypatch, how):
    monkeypatch.setattr("nearkin_server.shard.optimizer.scheduler.Scheduler.add", lambda *_: None)
    monkeypatch.setattr("nearkin_server.memory._RELEASE_SECONDS", 0)
    memory, texts = local._transport.engine.memory, ["x" * 3000] * 1100

    def rows_that_fit():
        shop = local.create_collection("shop", 1, exist_ok=True)
        with suppress(nearkin.ResourceExhausted):
            for _ in range(100):
                shop.add(np.zeros((1100, 1)), metadata={"text": texts})
        rows = shop.count()
        local.drop_collection("shop") if how == "drop" else shop.delete(where=col("id") >= 0)
        return rows

    release_freed()
    memory.limit = memory.used() + (60 << 20)
    first = rows_that_fit()
    assert 0 < first < 100 * 1100
    assert rows_that_fit() > first / 2
