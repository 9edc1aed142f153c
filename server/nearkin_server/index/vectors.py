"""Stored vectors, and the distances to them that users see."""

from collections.abc import Sequence
from itertools import product
from typing import Any, NamedTuple

import faiss
import numpy as np
from numpy.typing import NDArray

from nearkin.core.schema import Metric
from nearkin.core.vectors import FLOAT32, Floats, extremes, lengths
from nearkin_server.lazy import cached_property

Ints = NDArray[np.int64]
Doubles = NDArray[np.float64]
Singles = NDArray[np.float32]
Mask = NDArray[np.bool_]

# Float32 cannot be trusted with a smaller square or product, nor with a smaller 1 - cos.
_VANISHING = 1e-30
FINE_COSINE = 0.01
_NUMBERS_PER_BLOCK = 1 << 16
_ONE = np.array(1, np.float32)

pointer = faiss.swig_ptr


class Queries(NamedTuple):
    values: Floats
    lengths: Doubles
    #: What the float32 kernels take: the values, or under cosine their directions.
    single: Floats

    @classmethod
    def of(cls, values: Floats, lengths: Doubles, metric: Metric) -> "Queries":
        if metric != "cosine":
            return cls(values, lengths, values)
        least = extremes(lengths)[0]
        if values.itemsize == 8 or least < _VANISHING:
            return cls(values, lengths, (values / lengths[:, None]).astype(FLOAT32))
        inverse = 1 / least if len(values) == 1 else (1 / lengths).astype(FLOAT32)[:, None]
        return cls(values, lengths, values * inverse)

    @property
    def size(self) -> int:
        return len(self.values)

    def take(self, rows: slice | NDArray[Any]) -> "Queries":
        values = self.values[rows]
        single = values if self.single is self.values else self.single[rows]
        return Queries(values, self.lengths[rows], single)

    @classmethod
    def join(cls, parts: Sequence["Queries"]) -> "Queries":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))


class Found(NamedTuple):
    """Rows and their distances, both of shape (queries, k). Padding is -1 at infinity."""

    rows: Ints
    distances: Doubles

    @classmethod
    def stack(cls, parts: Sequence["Found"]) -> "Found":
        return parts[0] if len(parts) == 1 else cls(*map(np.concatenate, zip(*parts, strict=True)))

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


class Allowed:
    """The rows that a search may return."""

    def __init__(self, total: int, mask: Mask | None = None) -> None:
        self.count = total if mask is None else int(np.count_nonzero(mask))
        self.share = self.count / max(total, 1)
        #: None where all are allowed.
        self.mask = None if self.count == total else mask
        #: What indexes have worked out from the mask.
        self.derived: dict[object, Any] = {}

    @cached_property
    def rows(self) -> Ints:
        return np.arange(self.count) if self.mask is None else np.flatnonzero(self.mask)


class Vectors:
    """The rows of one segment, in the space that is searched."""

    def __init__(self, values: Floats, lengths: Doubles, metric: Metric) -> None:
        self.values = values
        self.lengths = lengths
        self.metric = metric
        self.size: int = values.shape[0]
        self.dim: int = values.shape[1]
        #: Whether Faiss's float32 kernels can measure distances to these rows.
        self.fast = values.dtype == FLOAT32 and metric != "l1"
        if self.fast and metric == "cosine":
            self.fast = lengths.min(initial=1) > _VANISHING
        self._is_single_l1 = values.dtype == FLOAT32 and metric == "l1"
        #: The cost of one distance to a row that is not in the processor's cache.
        number = 0.55e-9 if self.fast else 0.8e-9 if self._is_single_l1 else 2.5e-9
        self.pair_seconds: float = 4e-8 + self.dim * number

    def as_queries(self, rows: slice | Ints) -> Queries:
        return Queries.of(self.values[rows], self.lengths[rows], self.metric)

    def nearest_of(self, queries: Queries, rows: Ints, k: int) -> Found:
        """The k nearest of each query's candidate rows; equal distances in row order."""
        return smallest(rows, self.distances(queries, rows), k)

    def distances(self, queries: Queries, rows: Ints) -> Doubles:
        """From each query to each of its rows, of shape (queries, candidates)."""
        if self._is_single_l1:
            return self._l1(queries, rows)
        if not self.fast:
            result = np.full(rows.shape, np.inf)
            return self._refine(result, rows >= 0, queries, rows)
        raw = np.empty(rows.shape, FLOAT32)
        kernel = (
            faiss.fvec_L2sqr_by_idx if self.metric == "l2" else faiss.fvec_inner_products_by_idx
        )
        # For row -1 these kernels give the worst value.
        kernel(
            pointer(raw), pointer(queries.single), self._start, pointer(rows), self.dim, *rows.shape
        )
        doubtful = None
        if self.metric == "l2":
            result = np.sqrt(raw.astype(np.float64))
            if extremes(raw)[0] < _VANISHING:
                doubtful = raw < _VANISHING
        elif self.metric == "dot":
            result, size = 0 - raw.astype(np.float64), np.abs(raw)
            if extremes(size)[0] < _VANISHING:
                doubtful = size < _VANISHING
        else:
            raw *= self._inverse_lengths.take(rows)
            result = (_ONE - raw).astype(np.float64)
            least, most = extremes(raw)
            if most > 1 - FINE_COSINE or least < -1:
                doubtful = (raw > 1 - FINE_COSINE) | ((raw < -1) & (rows >= 0))
        return result if doubtful is None else self._refine(result, doubtful, queries, rows)

    @cached_property
    def _start(self) -> Any:
        return pointer(self.values)

    @cached_property
    def _inverse_lengths(self) -> Singles:
        return (1 / self.lengths).astype(np.float32)

    def _l1(self, queries: Queries, rows: Ints) -> Doubles:
        """Faiss has no kernel for chosen rows under l1. These blocks stay in the cache."""
        result, pairs = np.empty(rows.shape), max(_NUMBERS_PER_BLOCK // self.dim, 1)
        step = max(pairs // rows.shape[1], 1)
        for first, start in product(range(0, len(rows), step), range(0, rows.shape[1], pairs)):
            block = slice(first, first + step), slice(start, start + pairs)
            gaps = self.values.take(rows[block], axis=0)
            gaps -= queries.values[block[0], None]
            result[block] = np.einsum("ijk->ij", np.abs(gaps, out=gaps))
        result[rows < 0] = np.inf
        return result

    def _refine(self, result: Doubles, pairs: Mask, queries: Queries, rows: Ints) -> Doubles:
        which, columns = np.nonzero(pairs)
        step = max(_NUMBERS_PER_BLOCK // self.dim, 1)
        for start in range(0, len(which), step):
            block = which[start : start + step], columns[start : start + step]
            result[block] = paired(queries.values[block[0]], self.values[rows[block]], self.metric)
        return result


def paired(left: Floats, right: Floats, metric: Metric) -> Doubles:
    """The distance between each row of `left` and the same row of `right`, in float64."""
    a, b = left.astype(np.float64), right.astype(np.float64, copy=False)
    result: Doubles
    if metric == "dot":
        result = 0 - np.einsum("ij,ij->i", a, b)
    elif metric == "cosine":
        # Unlike 1 - cos, half the squared chord keeps its precision near 0.
        a /= lengths(a)[:, None]
        a -= b / lengths(b)[:, None]
        result = np.minimum(np.einsum("ij,ij->i", a, a) / 2, 2)
    else:
        a -= b
        result = lengths(a) if metric == "l2" else np.einsum("ij->i", np.abs(a, out=a))
    return result


def same_point(distances: Doubles, metric: Metric) -> Mask:
    """Which distances are 0, apart from the rounding of directions. It is not for dot."""
    return distances <= (1e-14 if metric == "cosine" else 0)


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
