"""Merging columns and folding their patches, while writes go on."""

import threading

import numpy as np
import pyarrow as pa
import pytest

import nearkin
from nearkin_server.segment import columns, folding, merging
from nearkin_server.shard.optimizer.scheduler import Scheduler
from nearkin_server.shard.writer import ShardWriter
from nearkin_server.storage import scratch
from tests import support

ROWS, PART = 3600, 1200
FIELDS = {"text": "string", "empty": "string", "doc": "json", "tags": "list", "count": "int"}
# A pool must outlive every buffer that came from it.
COUNTING_POOL = pa.proxy_memory_pool(pa.default_memory_pool())


@pytest.fixture
def merges_only_on_request(monkeypatch):
    monkeypatch.setattr(Scheduler, "add", lambda *_: None)


def cells(rng, name, count):
    make = {
        "text": lambda n: "é" * (n % 7) + str(n),
        "empty": lambda n: "",
        "doc": lambda n: {"n": n},
        "tags": lambda n: [str(n)] * (n % 3),
        "count": lambda n: n,
    }[name]
    return [make(n) if n % 5 else None for n in rng.integers(10**6, size=count).tolist()]


@pytest.mark.usefixtures("merges_only_on_request")
@pytest.mark.parametrize("in_files", [False, True])
@pytest.mark.parametrize("meanwhile", ["nothing", "few", "many", "delete", "alter"])
def test_a_merge_keeps_every_cell_and_what_changes_meanwhile(
    local, rng, monkeypatch, in_files, meanwhile
):
    monkeypatch.setattr(merging, "_IN_MEMORY_BYTES", 0 if in_files else 1 << 40)
    monkeypatch.setattr(scratch, "_BLOCK_BYTES", 4000)
    monkeypatch.setattr(columns, "_SMALL_LAYER_BYTES", 0)
    shop, model = local.create_collection("shop", 2, fields=FIELDS), {}

    def write(ids, names, is_new=False):
        metadata = {name: cells(rng, name, len(ids)) for name in names}
        if is_new:
            shop.upsert(ids, rng.random((len(ids), 2)), metadata=metadata)
        else:
            shop.update(ids, metadata=metadata)
        for place, id in enumerate(ids):
            row = model.setdefault(id, dict.fromkeys(FIELDS))
            row.update({name: metadata[name][place] for name in names})

    def delete(ids):
        shop.delete(ids)
        for id in ids:
            del model[id]

    # The tail stays open around a larger write, so the merge must put its rows in order.
    write(range(600), FIELDS, is_new=True)
    write(range(PART, 2 * PART), ["count"], is_new=True)
    write(range(600, 900), FIELDS, is_new=True)
    write(range(2 * PART, ROWS), FIELDS, is_new=True)
    delete(range(5, 900, 9))
    write(list(model)[::40], ["text", "tags", "count"])

    def change_then_replace(*arguments, replace=ShardWriter.replace_sources):
        if meanwhile in ("few", "many"):
            write(list(model)[3 :: 50 if meanwhile == "few" else 2], FIELDS)
        elif meanwhile == "delete":
            delete([*range(2 * PART, ROWS), 7])
        elif meanwhile == "alter":
            shop.alter(rename={"text": "empty", "empty": "text"}, retype={"count": "string"})
            for row in model.values():
                count = None if row["count"] is None else str(row["count"])
                row.update(text=row["empty"], empty=row["text"], count=count)
        replace(*arguments)

    monkeypatch.setattr(ShardWriter, "replace_sources", change_then_replace)
    shop.optimize()
    assert shop.info().segments == 1
    assert shop.count() == len(model)
    stored = shop.get(list(model)).metadata
    for name in FIELDS:
        assert stored[name].tolist() == [row[name] for row in model.values()]


@pytest.mark.usefixtures("merges_only_on_request")
def test_a_merge_holds_little_of_its_text_in_memory(local, monkeypatch):
    monkeypatch.setattr(merging, "_IN_MEMORY_BYTES", 1 << 20)
    monkeypatch.setattr(scratch, "_BLOCK_BYTES", 1 << 18)
    shop, texts = local.create_collection("shop", 2), [f"{n:010}" * 150 for n in range(PART)]
    for _ in range(4):
        shop.add(np.zeros((PART, 2)), metadata={"text": texts})
    shop.update([7], metadata={"text": ["new"]})
    usual = pa.default_memory_pool()
    pa.set_memory_pool(COUNTING_POOL)
    try:
        shop.optimize()
    finally:
        pa.set_memory_pool(usual)
    assert 0 < COUNTING_POOL.max_memory() < 4 * PART * len(texts[0]) / 2
    assert shop.info().segments == 1
    assert shop.get([7, 4 * PART - 1]).metadata["text"].tolist() == ["new", texts[-1]]


@pytest.mark.parametrize("name", ["text", "doc"])
def test_an_update_leaves_a_large_fold_to_the_background(tmp_path, rng, monkeypatch, name):
    most, real_folded, real_layer = 2000, columns._folded, folding.Fold.layer
    monkeypatch.setattr(columns, "_MOST_FOLDED_BYTES", most)
    monkeypatch.setattr(columns, "_SMALL_LAYER_BYTES", 100)
    monkeypatch.setattr(scratch, "_BLOCK_BYTES", 4000)
    model, copied, starts, turn = np.full(ROWS, None), [], [], threading.Lock()

    def update(count):
        with turn:
            ids, values = rng.choice(ROWS, count, replace=False), cells(rng, name, count)
            shop.update(ids, metadata={name: values})
            model[ids] = values

    def folded(lower, patch):
        copied.append(lower.nbytes + patch.nbytes)
        return real_folded(lower, patch)

    def layer_during_an_update(fold, scratch):
        update(3)
        starts.append(fold.start)
        return real_layer(fold, scratch)

    def settle():
        def is_settled():
            with shard.lock:
                return not folding.due_fold(shard.snapshot.segments)

        support.eventually(is_settled)
        with turn:
            assert shop.get(range(ROWS)).metadata[name].tolist() == model.tolist()

    monkeypatch.setattr(columns, "_folded", folded)
    monkeypatch.setattr(folding.Fold, "layer", layer_during_an_update)
    with nearkin.open(tmp_path) as db:
        shop = db.create_collection("shop", 2, fields=FIELDS)
        shop.add(rng.random((ROWS, 2)))
        [shard] = db._transport.engine.shards().values()
        for counts in ([600, 600, 600, ROWS], [3, 3, 3, 90, 90, 90]):
            for count in counts:
                update(count)
            settle()
        assert len(shard.snapshot.segments[0].columns[name].layers) <= 5
    assert 0 < max(copied) <= most
    assert min(starts) == 0 < max(starts)
    with nearkin.open(tmp_path) as db:
        assert db.collection("shop").get(range(ROWS)).metadata[name].tolist() == model.tolist()
