"""Random writes, merges and reopenings, against a dictionary."""

import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)

import nearkin
from nearkin_server.shard import apply
from tests import support

ids = st.integers(0, 25)
labels = st.none() | st.sampled_from("abc")
points = st.tuples(st.integers(-3, 3), st.integers(-3, 3))


class Machine(RuleBasedStateMachine):
    @initialize(name=st.sampled_from([int, str]))
    def start(self, name):
        self.name, self.root = name, Path(tempfile.mkdtemp())
        self.directory = self.root / "0"
        self.db = nearkin.open(self.directory)
        self.shop = self.db.create_collection("shop", 2)
        #: Both in order: by the last write, and by the first.
        self.rows, self.born = {}, {}

    def teardown(self):
        if hasattr(self, "db"):
            self.db.close()
            shutil.rmtree(self.root)

    @rule(
        rows=st.lists(st.tuples(ids, points, labels), min_size=1, max_size=12),
        field=st.sampled_from(["label", "note"]),
    )
    def upsert(self, rows, field):
        numbers, vectors, cells = zip(*rows, strict=True)
        columns = {"labels": cells} if field == "label" else {"metadata": {"note": cells}}
        self.shop.upsert(list(map(self.name, numbers)), vectors, **columns)
        for number, vector, cell in rows:
            id = self.name(number)
            old = self.rows.pop(id, {"label": None, "note": None})
            self.rows[id] = old | {"vector": list(vector), field: cell}
        self.born |= dict.fromkeys(list(self.rows)[-len(set(numbers)) :])

    @rule(changes=st.dictionaries(ids, labels, max_size=4))
    def update(self, changes):
        changes = {self.name(number): label for number, label in changes.items()}
        count = self.shop.update(list(changes), labels=list(changes.values()), missing="skip")
        assert count == len(changes.keys() & self.rows.keys())
        for id in changes.keys() & self.rows.keys():
            self.rows[id]["label"] = changes[id]

    @rule(numbers=st.lists(ids, max_size=8))
    def delete(self, numbers):
        doomed = set(map(self.name, numbers))
        assert self.shop.delete(doomed) == self._forget(doomed & self.rows.keys())

    @rule(label=st.sampled_from("abc"))
    def delete_by_label(self, label):
        doomed = [id for id, row in self.rows.items() if row["label"] == label]
        assert self.shop.delete(where=nearkin.col("label") == label) == self._forget(doomed)

    @rule(call=st.sampled_from(["optimize", "wait_until_indexed"]))
    def merge(self, call):
        getattr(self.shop, call)()

    @rule(cleanly=st.booleans())
    def reopen(self, cleanly):
        if not cleanly:  # a copy taken while the engine is open has a log to replay
            [collection] = self.db._transport.engine.resolve("shop")
            self.shop.wait_until_indexed()
            copy = self.root / str(int(self.directory.name) + 1)
            with collection.shard.manifest_lock, collection.log.database.transaction():
                self.directory = shutil.copytree(self.directory, copy)
        self.db.close()
        self.db = nearkin.open(self.directory)
        self.shop = self.db.collection("shop")

    @invariant()
    def agrees(self):
        scanned = {}
        for page in self.shop.scan(page_size=9):
            notes = page.metadata.get("note", [None] * len(page))
            for id, vector, label, note in zip(
                page.ids.tolist(), page.vectors.tolist(), page.labels, notes, strict=True
            ):
                scanned[id] = {"vector": vector, "label": label, "note": note}
        assert scanned == self.rows
        assert list(scanned) == list(self.born)
        assert self.shop.count() == len(self.rows)
        if self.rows:
            vectors, queries = [row["vector"] for row in self.rows.values()], [[0, 0], [2, 1]]
            expected = np.array(list(self.rows))[support.nearest(queries, vectors, 6)[0]]
            assert self.shop.search(queries, k=6).ids.tolist() == expected.tolist()

    def _forget(self, doomed):
        for id in doomed:
            del self.rows[id], self.born[id]
        return len(doomed)


@pytest.mark.parametrize("tail_rows", [4, 1024])
def test_the_engine_agrees_with_a_plain_model(monkeypatch, tail_rows):
    monkeypatch.setattr(apply, "TAIL_ROWS", tail_rows)
    run_state_machine_as_test(Machine, settings=settings(max_examples=25, stateful_step_count=30))
