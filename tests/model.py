"""Random writes, alters, merges and restores, beside a dictionary that says what must be stored."""

import uuid
from datetime import datetime

import numpy as np
import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

import nearkin
from nearkin import col
from nearkin_server.service import archive
from tests import support

VALUES = {
    "int": [0, -7, 2**53 + 1],
    "float": [0.5, 3.0],
    "bool": [True, False],
    "string": ["3", "2026-05-01T12:00:00Z", "é"],
    "list": [[], ["a", "b"]],
    "int_list": [[], [4, -1]],
    "timestamp": [datetime(1969, 1, 2, 3), datetime(2026, 5, 1, 0, 0, 0, 7)],
    "json": [{"size": {"eu": 42}}, {"size": [1, None]}],
}
#: What each value becomes under a retype. One that is not listed makes that fail.
CONVERSIONS = {
    ("int", "float"): {0: 0.0, -7: -7.0, 3: 3.0},
    ("float", "int"): {0: 0, -7: -7, 3: 3},
    ("int", "int_list"): {value: [value] for value in (0, -7, 3, 2**53 + 1)},
    ("string", "int"): {"3": 3},
    ("string", "list"): {value: [value] for value in VALUES["string"]},
    ("string", "timestamp"): {"2026-05-01T12:00:00Z": datetime(2026, 5, 1, 12)},
}

#: Shrinking a failure takes minutes.
SETTINGS = settings(stateful_step_count=40, phases=[Phase.generate])

ids = st.integers(0, 25)
labels = st.none() | st.sampled_from("abc")
names = st.sampled_from(list(VALUES))
picks = st.integers(0, 11)
points = st.tuples(st.integers(-3, 3), st.integers(-3, 3))


class Model(RuleBasedStateMachine):
    """A subclass gives it `db`. Each field starts under its type's name, and may then change."""

    @initialize(
        id_type=st.sampled_from([int, str]), dtype=st.sampled_from(["float32", "float16", "int8"])
    )
    def start(self, id_type, dtype):
        self.id_type, self.name = id_type, uuid.uuid4().hex
        self.types = {type: type for type in VALUES}
        self.db.create_collection(self.name, 2, dtype=dtype, fields=self.types)
        #: Both in order: by the last write, and by the first. A row has no key for a gap.
        self.rows, self.created = {}, {}

    @property
    def shop(self):
        return self.db.collection(self.name)

    @rule(
        rows=st.lists(st.tuples(ids, points, picks), min_size=1, max_size=12),
        fields=st.sets(names | st.just("label")),
        replace=st.booleans(),
    )
    def upsert(self, rows, fields, replace):
        numbers, vectors, choices = zip(*rows, strict=True)
        cells = {name: [self._value(name, pick) for pick in choices] for name in sorted(fields)}
        metadata = {name: own for name, own in cells.items() if name in self.types}
        written = list(map(self.id_type, numbers))
        self.shop.upsert(
            written, vectors, labels=cells.get("label"), metadata=metadata, replace=replace
        )
        for place, id in enumerate(written):
            old = self.rows.pop(id, {})
            self.rows[id] = {} if replace else old
            new = {name: own[place] for name, own in cells.items()}
            self._change(id, new | {"vector": list(vectors[place])})
        self.created |= dict.fromkeys(list(self.rows)[-len(set(numbers)) :])

    @rule(changes=st.dictionaries(ids, labels, max_size=4))
    def update(self, changes):
        changes = {self.id_type(number): label for number, label in changes.items()}
        count = self.shop.update(list(changes), labels=list(changes.values()), missing="skip")
        assert count == len(changes.keys() & self.rows.keys())
        for id in changes.keys() & self.rows.keys():
            self._change(id, {"label": changes[id]})

    @rule(label=st.sampled_from("abc"), name=names, pick=picks)
    def update_by_label(self, label, name, pick):
        if name in self.types:
            cells, matches = {name: self._value(name, pick)}, self._labelled(label)
            assert self.shop.update(where=col("label") == label, metadata=cells) == len(matches)
            for id in matches:
                self._change(id, cells)

    @rule(name=names)
    def write_a_fraction(self, name):
        if self.types.get(name) == "int" and self.rows:
            id = next(iter(self.rows))
            if self._convert(name, "float", lambda: self.shop.update([id], metadata={name: [0.5]})):
                self._change(id, {name: 0.5})

    @rule(numbers=st.lists(ids, max_size=8))
    def delete(self, numbers):
        doomed = set(map(self.id_type, numbers))
        assert self.shop.delete(doomed) == self._forget(doomed & self.rows.keys())

    @rule(label=st.sampled_from("abc"))
    def delete_by_label(self, label):
        assert self.shop.delete(where=col("label") == label) == self._forget(self._labelled(label))

    @rule(name=names, new_type=st.none() | names)
    def drop_and_add(self, name, new_type):
        drop, add = [name] * (name in self.types), {name: new_type} if new_type else {}
        self.shop.alter(drop=drop, add=add, recall=0.9)
        self.types.pop(name, None)
        self.types |= add
        for row in self.rows.values():
            row.pop(name, None)

    @rule(first=names, second=names)
    def swap_names(self, first, second):
        swap = {first: second, second: first}
        if moves := {old: new for old, new in swap.items() if old in self.types}:
            self.shop.alter(rename=moves)
            self.types = {moves.get(name, name): type for name, type in self.types.items()}
            for id, row in self.rows.items():
                self.rows[id] = {moves.get(name, name): value for name, value in row.items()}

    @rule(conversion=st.sampled_from(list(CONVERSIONS)))
    def retype(self, conversion):
        old, new = conversion
        for name in [name for name, type in self.types.items() if type == old][:1]:
            self._convert(name, new, lambda name=name: self.shop.alter(retype={name: new}))

    @rule(call=st.sampled_from(["optimize", "wait_until_indexed"]))
    def merge(self, call):
        getattr(self.shop, call)()

    @rule()
    def back_up_and_restore(self):
        parts = list(archive.fetch(self.db, [self.name]))
        archive.load(self.db, parts, {self.name: "restored"}, {})
        self.db.drop_collection(self.name)
        self.db.rename_collection("restored", self.name)

    @invariant()
    def agrees(self):
        scanned = {}
        for page in self.shop.scan(page_size=9):
            assert page.metadata.keys() == self.types.keys()
            columns = {"vector": page.vectors, "label": page.labels, **page.metadata}
            columns = {name: cells.tolist() for name, cells in columns.items()}
            for place, id in enumerate(page.ids.tolist()):
                scanned[id] = _without_gaps({name: own[place] for name, own in columns.items()})
        assert scanned == self.rows
        assert list(scanned) == list(self.created)
        assert self.shop.count() == len(self.rows)
        for name, type in self.types.items():
            if type in ("int", "string", "timestamp"):
                value = VALUES[type][0]
                matches = sum(row.get(name) == value for row in self.rows.values())
                assert self.shop.count(col(name) == value) == matches
        if self.rows:
            vectors, queries = [row["vector"] for row in self.rows.values()], [[0, 0], [2, 1]]
            expected = np.array(list(self.rows))[support.nearest(queries, vectors, 6)[0]]
            assert self.shop.search(queries, k=6).ids.tolist() == expected.tolist()

    def _value(self, name, pick):
        values = [*("abc" if name == "label" else VALUES.get(self.types.get(name), ())), None]
        return values[pick % len(values)]

    def _change(self, id, cells):
        self.rows[id] = _without_gaps(self.rows[id] | cells)

    def _convert(self, name, type, call):
        """Make a call that gives a field a new type, and tell whether it could."""
        conversion = CONVERSIONS[self.types[name], type]
        rows = [row for row in self.rows.values() if name in row]
        if any(row[name] not in conversion for row in rows):
            with pytest.raises(nearkin.InvalidArgument, match="cannot change"):
                call()
            return False
        call()
        self.types[name] = type
        for row in rows:
            row[name] = conversion[row[name]]
        return True

    def _labelled(self, label):
        return [id for id, row in self.rows.items() if row.get("label") == label]

    def _forget(self, doomed):
        for id in doomed:
            del self.rows[id], self.created[id]
        return len(doomed)


def _without_gaps(row):
    return {name: value for name, value in row.items() if value is not None}
