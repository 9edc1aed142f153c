"""Filters that are new on every call find the same rows once their fields have been indexed."""

import operator

import numpy as np
import pytest

from nearkin import col
from tests import support

ROWS = 12_000
EPOCH = np.datetime64("2026-01-01", "us")


class Catalogue:
    """Cells as Python lists, and random filters on them beside what each must match."""

    def __init__(self, rng):
        self.rng = rng
        self.draw = {
            "tenant": lambda: int(rng.zipf(1.3) % 300),
            "price": lambda: float(rng.integers(-200, 200) / 4) * rng.choice([1, -1]),
            "name": lambda: "".join(rng.choice(list("abé😀"), rng.integers(6))),
            "added": lambda: EPOCH + np.timedelta64(rng.integers(3000), "h"),
            "rare": lambda: bool(rng.random() < 0.02),
            "tags": lambda: [f"t{item}" for item in rng.integers(90, size=rng.integers(4))],
            "groups": lambda: rng.integers(90, size=rng.integers(4)).tolist(),
            "attrs": lambda: {"size": [int(rng.integers(80)), 0.5, "7"][rng.integers(9) % 7 % 3]},
        }
        self.cells = {name: self.values(name, ROWS) for name in self.draw}

    def values(self, name, count):
        pool = [self.draw[name]() for _ in range(min(count, 1500))] + [None] * (count // 100)
        return [pool[pick] for pick in self.rng.integers(len(pool), size=count)]

    def filter(self, depth=0):
        rng = self.rng
        if depth < 2 and rng.random() < 0.4:
            join = [operator.and_, operator.or_][rng.integers(2)]
            return tuple(map(join, self.filter(depth + 1), self.filter(depth + 1)))
        name = rng.choice(list(self.draw))
        first, second = self.draw[name](), self.draw[name]()
        field, cells = col(name), self.cells[name]
        if name == "attrs":
            field, first, second = field["size"], int(rng.integers(80)), 0.5
            cells = [cell and cell["size"] for cell in cells]
            cells = [None if isinstance(cell, str) else cell for cell in cells]
        if name in ("tags", "groups"):
            items = [*first, *second, "t1" if name == "tags" else 1][:2]
            tests = [
                (field.contains(items[0]), lambda cell: items[0] in cell),
                (field.contains_any(items), lambda cell: not {*items}.isdisjoint(cell)),
                (field.contains_all(items), lambda cell: {*items} <= {*cell}),
            ]
        else:
            tests = [
                (field == first, lambda cell: cell == first),
                (field.isin([first, second, first]), lambda cell: cell in (first, second)),
                ((field > first) & (field <= second), lambda cell: first < cell <= second),
                ((field >= first) & (field < second), lambda cell: first <= cell < second),
            ]
        if name == "name":
            tests.append((field.startswith(first), lambda cell: cell.startswith(first)))
        where, holds = tests[rng.integers(len(tests))]
        return where, np.array([cell is not None and bool(holds(cell)) for cell in cells])


@pytest.fixture
def catalogue(rng):
    return Catalogue(rng)


def test_random_filters_agree_with_python_across_writes(local, catalogue, rng):
    shop, vectors = (
        local.create_collection("shop", 4, index="flat"),
        rng.normal(size=(ROWS, 4)).astype(np.float32),
    )
    shop.add(vectors, metadata=catalogue.cells)
    is_live = np.ones(ROWS, bool)
    for step in range(120):
        if step > 50 and step % 4 == 0:
            ids, name = (
                rng.choice(np.flatnonzero(is_live), 40, False),
                rng.choice([*catalogue.draw]),
            )
            values = catalogue.values(name, 30)
            shop.update(ids[:30], metadata={name: values})
            for id, value in zip(ids, values, strict=False):
                catalogue.cells[name][id] = value
            shop.upsert(ids[25:35], vectors[ids[25:35]])
            shop.delete(ids[35:])
            is_live[ids[35:]] = False
        where, expected = catalogue.filter()
        ids = np.flatnonzero(expected & is_live)
        assert shop.count(where) == len(ids)
        query = rng.normal(size=4).astype(np.float32)
        nearest = ids[support.nearest(query, vectors[ids], 5)[0][0]]
        assert shop.search(query, k=5, where=where).ids[0].tolist() == nearest.tolist()
