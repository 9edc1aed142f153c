"""The callers of the soak test. Each knows what every one of its answers must be."""

import tempfile
import time
from pathlib import Path

import numpy as np

from nearkin import col
from nearkin_server.service import archive
from tests.ledger import DIM, vectors_of
from tests.support import distances

K = 10


def create_shop(db):
    fields = {"tenant": "int", "version": "int", "price": "float"}
    db.create_collection("shop", DIM, index="ivf", fields=fields)


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5)


class Tenant:
    """The only writer of its rows of the shop. Its filters and boosts are new on every call.

    A row's vector follows from its id and its version, so any caller can check any row.
    """

    def __init__(self, db, number, size):
        #: The seconds that each call has taken. Another thread may take these lists away.
        self.seconds = {"read": [], "write": []}
        self._shop, self._number = db.collection("shop"), number
        self._rng, self._ids = np.random.default_rng(number), np.arange(size) + number * size
        self._is_live, self._version = np.zeros(size, bool), 0
        self._vectors = np.zeros((size, DIM), np.float32)
        self._labels, self._prices = np.zeros(size, int), np.zeros(size)
        # There are three upserts to each delete, so the share of live rows stays as it starts.
        self._upsert(self._some(size * 3 // 4))

    def step(self):
        rng = self._rng
        writes = [*[self._upsert] * 3, self._delete, self._update, self._update_where]
        rng.choice(writes)(self._some(rng.choice([1, 30, 200])))
        for read in (self._get, self._search, self._pages, self._recommend, self._classify):
            read()
        for _ in range(4):
            self._search_all()

    def check_all(self):
        self._get(np.arange(len(self._ids)))

    def _timed(self, kind, call, *arguments, **options):
        start = time.perf_counter()
        result = call(*arguments, **options)
        self.seconds[kind].append(time.perf_counter() - start)
        return result

    def _some(self, count):
        return self._rng.choice(len(self._ids), count, replace=False)

    def _filter(self, width=0.5):
        """A range of this tenant's prices, and the mask of its rows."""
        low = self._rng.uniform(0, 1 - width)
        high, prices = low + width, self._prices
        where = (col("tenant") == self._number) & (col("price") >= low) & (col("price") < high)
        return where, self._is_live & (prices >= low) & (prices < high)

    def _query(self):
        return vectors_of(self._rng.random(1) * 1e3, 1)[0]

    def _upsert(self, rows):
        self._version += 1
        ids, count = self._ids[rows], len(rows)
        self._is_live[rows], self._vectors[rows] = True, vectors_of(ids, self._version)
        self._labels[rows], self._prices[rows] = ids % 5, self._rng.random(count)
        cells = {"tenant": [self._number] * count, "version": [self._version] * count}
        options = {"labels": ids % 5, "metadata": cells | {"price": self._prices[rows]}}
        self._timed("write", self._shop.upsert, ids, self._vectors[rows], **options)

    def _delete(self, rows):
        assert self._timed("write", self._shop.delete, self._ids[rows]) == self._is_live[rows].sum()
        self._is_live[rows] = False

    def _update(self, rows):
        self._prices[rows] = self._rng.random(len(rows))
        options = {"metadata": {"price": self._prices[rows]}, "missing": "skip"}
        count = self._timed("write", self._shop.update, self._ids[rows], **options)
        assert count == self._is_live[rows].sum()

    def _update_where(self, rows):
        where, mask = self._filter(width=len(rows) / len(self._ids))
        self._labels[mask] = label = int(self._rng.integers(5))
        assert self._timed("write", self._shop.update, where=where, labels=label) == mask.sum()

    def _get(self, rows=None):
        rows = self._some(100) if rows is None else rows
        found = self._timed("read", self._shop.get, self._ids[rows], missing="skip")
        rows = rows[self._is_live[rows]]
        assert np.array_equal(found.ids, self._ids[rows])
        assert np.array_equal(found.vectors, self._vectors[rows])
        assert np.array_equal(found.labels, self._labels[rows])
        assert np.array_equal(found.metadata["price"], self._prices[rows])
        where, mask = self._filter()
        assert self._timed("read", self._shop.count, where) == mask.sum()

    def _check(self, ids, found, scores, mask, is_exact):
        """The rows match, have their true scores in order, and if exact are the best."""
        rows = ids - self._ids[0]
        assert len(set(rows)) == len(rows) and rows.min() >= 0 and mask[rows].all()
        assert_close(found, scores[rows])
        assert (np.diff(found) >= 0).all()
        if is_exact:
            assert_close(found, np.sort(scores[mask])[: len(rows)])

    def _search(self):
        query, (where, mask) = self._query(), self._filter()
        weight, is_exact = self._rng.random(), bool(self._rng.integers(2))
        options = {"where": where, "boost": weight * col("price").log1p(), "exact": is_exact}
        hits = self._timed("read", self._shop.search, query, K, **options)
        scores = distances(query, self._vectors)[0] - weight * np.log1p(self._prices)
        assert hits.ids.shape == (1, K)
        self._check(hits.ids[0], hits.scores[0], scores, mask, is_exact)

    def _pages(self):
        query, (where, mask), pages = self._query(), self._filter(), []
        for _ in range(2):
            options = {"where": where, "exact": True, "after": pages[-1].cursor if pages else None}
            pages.append(self._timed("read", self._shop.search, query, K, **options))
        ids = np.concatenate([page.ids[0] for page in pages])
        found = np.concatenate([page.distances[0] for page in pages])
        assert len(ids) == 2 * K
        self._check(ids, found, distances(query, self._vectors)[0], mask, is_exact=True)

    def _recommend(self):
        liked = self._rng.choice(np.flatnonzero(self._is_live), 3, replace=False)
        (where, mask), is_exact = self._filter(), bool(self._rng.integers(2))
        options = {"k": K, "where": where, "exact": is_exact}
        hits = self._timed("read", self._shop.recommend, self._ids[liked], **options)
        mask[liked] = False
        scores = distances(self._vectors[liked].mean(axis=0), self._vectors)[0]
        assert hits.ids.shape == (1, K)
        self._check(hits.ids[0], hits.distances[0], scores, mask, is_exact)

    def _classify(self):
        where, mask = self._filter()
        rows = self._rng.choice(np.flatnonzero(mask), 5)
        options = {"where": where, "exact": True}
        votes = self._timed("read", self._shop.classify, self._vectors[rows], 1, **options)
        assert np.array_equal(votes.labels, self._labels[rows])

    def _search_all(self):
        """Others are changing the rows, so it is their versions that tell their distances."""
        query = self._query()
        hits = self._timed("read", self._shop.search, query, K, fields=["version"])
        vectors = vectors_of(hits.ids[0], hits.metadata["version"][0])
        assert len(set(hits.ids[0])) == K and (np.diff(hits.distances) >= 0).all()
        assert_close(hits.distances, distances(query, vectors))


class Operator:
    """Does the rare and heavy things to the server, beside its tenants."""

    def __init__(self, db):
        self._db, self.rounds = db, 0
        rows = np.random.default_rng(0).normal(size=(2000, 4)) * [1, 10, 10, 10]
        self._source = db.create_collection("source", 4)
        self._source.add(rows, labels=rows[:, 0] > 0)

    def step(self):
        self._alter()
        self._learn()
        self._back_up()
        self.rounds += 1

    def _alter(self):
        shop, old, new = self._db.collection("shop"), f"old{self.rounds}", f"new{self.rounds}"
        shop.alter(add={old: "int"})
        marked = shop.update(where=col("price") < 0.1, metadata={old: 7})
        shop.alter(rename={old: new}, retype={old: "string"})
        # Tenants delete some of the marked rows meanwhile.
        assert marked / 2 < shop.count(col(new) == "7") <= marked
        shop.alter(drop=[new])
        assert shop.get([], fields=True).metadata.keys() == {"tenant", "version", "price"}

    def _learn(self):
        name = f"learned{self.rounds}"
        report = self._source.learn(name)
        assert report.score > report.score_before
        queries = [[1, 0, 0, 0], [-1, 0, 0, 0]]
        assert self._db.collection(name).classify(queries).labels.tolist() == [True, False]
        assert self._db.collection(name).count() == 2000
        self._db.drop_collection(name)

    def _back_up(self):
        with tempfile.TemporaryDirectory() as folder:
            archive.write(file := Path(folder) / "backup", archive.fetch(self._db, ["shop"]))
            [state] = archive.verify(file)
            archive.load(self._db, archive.read(file), {"shop": "restored"}, {})
        ids = set()
        for page in self._db.collection("restored").scan():
            assert np.array_equal(page.vectors, vectors_of(page.ids, page.metadata["version"]))
            ids.update(page.ids.tolist())
        assert len(ids) == state.rows
        self._db.drop_collection("restored")
