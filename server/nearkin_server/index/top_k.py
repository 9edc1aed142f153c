"""The k nearest of some candidates. All merging of neighbours goes through `smallest_at`."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nearkin_server.arrays import Doubles, Ints
from nearkin_server.space.vectors import Queries, Vectors


class Found(NamedTuple):
    """Rows and their distances, both of shape (queries, k). Padding is -1 at infinity."""

    rows: Ints
    distances: Doubles

    @classmethod
    def stack(cls, parts: Sequence["Found"]) -> "Found":
        return parts[0] if len(parts) == 1 else cls(*map(np.concatenate, zip(*parts, strict=True)))

    @property
    def has_padding(self) -> bool:
        distances = self.distances
        return bool(
            distances.item(-1) == np.inf
            or (len(distances) > 1 and distances[:, -1].max() == np.inf)
        )

    def replace(self, queries: Ints, better: "Found") -> None:
        self.rows[queries], self.distances[queries] = better

    def take(self, queries: Ints) -> "Found":
        return Found(self.rows[queries], self.distances[queries])

    def union(self, other: "Found") -> "Found":
        """The k nearest distinct rows of two searches for the same queries."""
        count, k = self.rows.shape
        rows = np.concatenate([self.rows, other.rows], axis=1)
        order = rows.argsort(axis=1) + np.arange(0, 2 * count * k, 2 * k)[:, None]
        rows = rows.take(order)
        distances = np.concatenate([self.distances, other.distances], axis=1).take(order)
        distances[:, 1:][rows[:, 1:] == rows[:, :-1]] = np.inf
        return smallest(rows, distances, k)


def nearest_of(vectors: Vectors, queries: Queries, rows: Ints, k: int) -> Found:
    """The k nearest of each query's candidate rows; equal distances in row order."""
    return smallest(rows, vectors.distances(queries, rows), k)


def merge_sources(keys: Sequence[Ints], distances: Sequence[Doubles], k: int) -> Ints:
    """The k nearest of the candidates that several segments or shards have for the same queries.

    Each source gives arrays of shape (queries, its candidates). The result has shape (queries, k
    or fewer), and holds positions among all the candidates, flattened one source after another.
    """
    table = np.concatenate(distances, axis=1)
    count, width = table.shape
    if not table.size:
        return np.empty((count, 0), np.int64)
    best = smallest_at(np.concatenate(keys, axis=1), table, min(k, width))
    if count == 1:
        return best
    ends = np.cumsum([part.size for part in distances])
    positions = np.split(np.arange(table.size), ends[:-1])
    return np.concatenate([part.reshape(count, -1) for part in positions], axis=1).take(best)


def smallest(keys: Ints, distances: Doubles, k: int) -> Found:
    """The k least distances in each row, with their keys; equal ones in the order of the keys."""
    order = smallest_at(keys, distances, k)
    return Found(keys.take(order), distances.take(order))


def smallest_at(keys: Ints, distances: Doubles, k: int) -> Ints:
    """As `smallest`, but gives the flat positions."""
    count, width = distances.shape
    order: Ints
    if distances.size <= 256:
        order = np.lexsort((keys, distances))
        order = order if k == width else order[:, :k]
    elif width > 4 * k + 64:
        kth = np.partition(distances, k - 1)[:, k - 1 : k]
        near = np.flatnonzero(distances <= kth)
        query = near // width
        near = near[np.lexsort((keys.take(near), distances.take(near), query))]
        return near.take(np.searchsorted(query, np.arange(count))[:, None] + np.arange(k))
    else:
        # Sorting on one key is much faster, so only the rows that have ties pay for two.
        order = np.argsort(distances)[:, : k + 1]
        best = distances.take(order + np.arange(0, count * width, width)[:, None])
        tied = np.flatnonzero(((best[:, 1:] == best[:, :-1]) & (best[:, 1:] < np.inf)).any(axis=1))
        if len(tied):
            order[tied] = np.lexsort((keys[tied], distances[tied]))[:, : k + 1]
        order = order[:, :k]
    return order if count == 1 else order + np.arange(0, count * width, width)[:, None]
