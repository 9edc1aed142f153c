"""A catalogue with a NumPy model of it, and random filters and boosts with their references."""

from datetime import timedelta

import numpy as np

from nearkin import col, km_from
from tests import support

NOW = np.datetime64("2026-05-01T12:00:00", "us")
DAY = np.timedelta64(1, "D")
TAGS = [[], ["new"], ["new", "sale"], ["gift", "sale"]]


class Shop:
    """A collection whose ids are row numbers, and the same rows in arrays. NaN is a gap."""

    def __init__(self, collection, rng, vectors, metric="l2"):
        self.collection, self.rng, self.metric = collection, rng, metric
        self.vectors, self.cells = vectors.copy(), self.random_cells(len(vectors))
        self.live = np.ones(len(vectors), bool)
        tail = len(vectors) - 40
        self._write(np.arange(tail))
        collection.wait_until_indexed()
        self._write(np.arange(tail, len(vectors)))

    def random_cells(self, count):
        rng = self.rng
        gaps = np.where(rng.random(count) < 0.1, np.nan, 0)
        return {
            "sales": np.floor(rng.pareto(1, count)),
            "price": rng.uniform(1, 100, count) + gaps,
            "stock": rng.integers(3, size=count),
            "brand": rng.zipf(1.5, count) % 50,
            "colour": rng.choice(["red", "green", "grey"], count).astype(object),
            "tags": np.array(TAGS, object)[rng.integers(len(TAGS), size=count)],
            "added": NOW - (rng.exponential(90 * 86400, count) * 1e6).astype("m8[us]"),
            "lat": rng.uniform(48, 50, count),
            "lon": rng.uniform(1, 3, count),
        }

    def change(self, count=5):
        """Delete some rows, give some new sales and prices, and write some again."""
        gone, updated, rewritten = self.rng.permutation(np.flatnonzero(self.live))[
            : 3 * count
        ].reshape(3, -1)
        self.collection.delete(gone)
        self.live[gone] = False
        cells = {"sales": self.rng.choice([0.0, 1e6], count), "price": np.full(count, 2.5)}
        self.collection.update(updated, metadata=cells)
        for name, values in cells.items():
            self.cells[name][updated] = values
        self.rewrite(rewritten, self.vectors[self.rng.permutation(rewritten)] * 1.01)

    def rewrite(self, ids, vectors):
        self.vectors[ids], self.live[ids] = vectors, True
        self._write(ids)

    def distances(self, queries):
        return support.distances(queries, self.vectors, self.metric)

    def ranked(self, scores, allowed=True, per_brand=None):
        """The ids in the order of their scores, with at most so many of each brand."""
        order = np.argsort(scores, kind="stable")
        order = order[(self.live & allowed)[order]]
        if per_brand:
            is_of_brand = self.cells["brand"][order][:, None] == np.arange(50)
            order = order[is_of_brand.cumsum(axis=0)[is_of_brand] <= per_brand]
        return order

    def random_filter(self):
        """A filter, or None, and the rows that it matches."""
        rng, cells = self.rng, self.cells
        price, brand, brands = rng.uniform(0, 100), rng.integers(55), rng.integers(9, size=3)
        tag, colour = rng.choice(["new", "sale", "none"]), rng.choice(["red", "grey"])
        has_tag = np.array([tag in tags for tags in cells["tags"]])
        return [
            (None, np.ones(len(has_tag), bool)),
            (col("price") < price, cells["price"] < price),
            (~(col("price") < price), cells["price"] >= price),
            (col("brand") == brand, cells["brand"] == brand),
            (
                col("colour").startswith(colour[:3]),
                np.strings.startswith(self._colours, colour[:3]),
            ),
            (
                col("price").is_null() | col("tags").contains(tag),
                np.isnan(cells["price"]) | has_tag,
            ),
            (
                col("brand").isin(brands) & (col("colour") != colour),
                np.isin(cells["brand"], brands) & (cells["colour"] != colour),
            ),
        ][rng.integers(7)]

    def random_boost(self, size):
        """A boost of about this size, and its value for each row."""
        rng, cells = self.rng, self.cells
        now, days = NOW + rng.integers(3600) * np.timedelta64(1, "s"), int(rng.choice([1, 30]))
        age = np.abs(cells["added"] - now) / DAY
        where, matches = self.random_filter()
        terms = [
            (col("sales").log1p() / 4, np.log1p(cells["sales"]) / 4),
            (col("sales") * 0.01, cells["sales"] * 0.01),
            (col("added").decay(now, timedelta(days)), 0.5 ** (age / days)),
            (1 - col("price") / 100, 1 - np.nan_to_num(cells["price"]) / 100),
            (1 / col("stock"), (cells["stock"] > 0) / np.maximum(cells["stock"], 1)),
            (km_from("lat", "lon", (49, 2)).decay(0, 10), 0.5 ** (self.km_from(49, 2) / 10)),
            (col("price").decay(40, 5) * col("stock"), self._near_40 * cells["stock"]),
            (0 * col("id") + 1 if where is None else where, matches),
        ]
        picks = rng.choice(len(terms), rng.integers(1, 4), replace=False)
        weights = size * rng.choice([1, 1, 0.3, -1], len(picks))
        return (
            sum(weight * terms[pick][0] for weight, pick in zip(weights, picks, strict=True)),
            sum(weight * terms[pick][1] for weight, pick in zip(weights, picks, strict=True)),
        )

    def km_from(self, latitude, longitude):
        """By the angle between two points of a sphere."""

        def point(north, east):
            north, east = np.radians(north), np.radians(east)
            return np.stack(
                [np.cos(north) * np.cos(east), np.cos(north) * np.sin(east), np.sin(north)]
            )

        cosines = point(latitude, longitude) @ point(self.cells["lat"], self.cells["lon"])
        return 6371.0088 * np.arccos(cosines)

    @property
    def _near_40(self):
        return np.nan_to_num(0.5 ** (np.abs(self.cells["price"] - 40) / 5))

    @property
    def _colours(self):
        return self.cells["colour"].astype(str)

    def _write(self, ids):
        metadata = {name: values[ids] for name, values in self.cells.items()}
        self.collection.upsert(ids, self.vectors[ids], metadata=metadata)


def ids_of(rows):
    return [row.id for row in rows]
