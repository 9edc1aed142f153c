"""The picture of a segment that indexes work on: float32, unless its rows are bits."""

import math

import numpy as np
from numpy.typing import NDArray

from nearkin.core.vectors import Floats, Numbers, lengths
from nearkin_server.arrays import Doubles, Singles
from nearkin_server.lazy import cached_property
from nearkin_server.space.metrics import UNIT_TOLERANCE, differing_bits
from nearkin_server.space.vector_types import BITS
from nearkin_server.space.vectors import Queries, Vectors

_SAMPLE = 256
_MEAN_SAMPLE = 2048
_FARTHEST = 1e15


class IndexTransform:
    """Maps rows and queries to float32, near the origin and at a moderate scale.

    Faiss expands |x - y|² into |x|² + |y|² - 2xy, which an offset ruins, and it squares numbers,
    which an extreme scale ruins. Cosine becomes Euclidean distance between directions. Most data
    needs none of this, and is then used where it lies.
    """

    def __init__(self, vectors: Vectors) -> None:
        self.vectors = vectors
        metric, is_native = vectors.metric, vectors.type.is_native
        some = slice(None, None, math.ceil(vectors.size / _SAMPLE))
        sample = metric.points(vectors.read(some).astype(np.float64), vectors.lengths[some])
        centre = np.median(sample, axis=0, keepdims=True)
        is_offset = lengths(centre)[0] > 4 * np.median(lengths(sample - centre))
        # A shift keeps distances, but changes products.
        self.centre = centre if is_offset and metric.is_distance else None
        peak = 1.0 if metric.ignores_length else float(vectors.lengths.max())
        #: Transformed distances are the true ones times 2 to this power.
        self.exponent = 0 if 2**-10 < peak < vectors.type.longest_indexed else -math.frexp(peak)[1]
        #: The greatest length of a row that is scaled but not centred.
        self.radius = math.ldexp(peak, self.exponent) or 1.0
        is_moved = self.centre is not None or self.exponent != 0
        self._maps_queries = is_moved or not (
            is_native or vectors.is_narrow or metric.ignores_length
        )
        needs_unit = metric.ignores_length and np.abs(vectors.lengths - 1).max() > UNIT_TOLERANCE
        #: Whether the stored rows need no transform.
        self.is_identity = is_native and not (is_moved or needs_unit)
        #: Whether they need none that float32 is too coarse for, once they are read.
        self._is_widened = vectors.is_narrow and vectors.is_fast and not is_moved

    def rows(self, rows: slice | NDArray[np.int64]) -> Singles:
        values, sizes = self.vectors.read(rows), self.vectors.lengths[rows]
        if not (self.is_identity or self._is_widened):
            return self._map(values, sizes)
        if self._is_widened and self.vectors.metric.ignores_length:
            values *= (1 / sizes).astype(np.float32)[:, None]  # This is within `UNIT_TOLERANCE`.
        return values.astype(np.float32, copy=False)

    def row_lengths(self, rows: slice | NDArray[np.int64], mapped: Singles) -> Doubles:
        """The length of each of some rows, given what `rows` made of them."""
        if self._is_widened and self.vectors.metric.ignores_length:
            return np.ones(len(mapped))
        is_known = self.is_identity or self._is_widened
        return self.vectors.lengths[rows] if is_known else lengths(mapped)

    def queries(self, queries: Queries) -> Singles:
        if self.vectors.metric.kernel == "ip":
            # Only a query's direction decides the ranking.
            sizes = np.where(queries.lengths > 0, queries.lengths, 1)[:, None]
            return (queries.values / sizes * self.radius).astype(np.float32)
        if not self._maps_queries:
            return queries.for_kernel.astype(np.float32, copy=False)
        # Clipping only brings a query nearer to every row, so lower bounds still hold.
        with np.errstate(over="ignore"):
            mapped = self._map(queries.values, queries.lengths)
        return np.clip(mapped, -_FARTHEST, _FARTHEST, out=mapped)

    def offsets(self, queries: Queries) -> Doubles:
        """The square of each query's distance from the mean of the rows, once transformed."""
        return self.centre_distances(self.queries(queries))

    def offset(self, query: Queries) -> float:
        """As `offsets`, for a lone query, at a third of the cost."""
        difference = self.queries(query)[0] - self._mean[0]
        return float(difference.dot(difference))

    def centre_distances(self, mapped: Singles) -> Doubles:
        """As `offsets`, for rows or queries that are transformed."""
        mean, square = self._mean
        # They are near the origin, so the expansion loses little, and needs no copy.
        products = np.einsum("ij,ij->i", mapped, mapped) - 2 * np.einsum("ij,j->i", mapped, mean)
        return np.asarray(products.astype(np.float64) + square)

    @cached_property
    def _mean(self) -> tuple[Singles, float]:
        some = slice(None, None, math.ceil(self.vectors.size / _MEAN_SAMPLE))
        mean = self.queries(self.vectors.as_queries(some)).mean(axis=0, dtype=np.float64)
        return mean.astype(np.float32), float(mean @ mean)

    def _map(self, values: Floats, sizes: Doubles) -> Singles:
        result = np.empty(values.shape, np.float32)
        step = max((1 << 16) // values.shape[1], 1)  # float64 copies stay small
        for start in range(0, len(values), step):
            rows = slice(start, start + step)
            block = self.vectors.metric.points(values[rows], sizes[rows])
            if self.centre is not None:
                block = block - self.centre
            result[rows] = np.ldexp(block, self.exponent) if self.exponent else block
        return result


class BitTransform(IndexTransform):
    """Indexes take packed bits as they are. Their centre is the majority of each bit."""

    def __init__(self, vectors: Vectors) -> None:
        self.vectors = vectors
        self.is_identity = True

    def rows(self, rows: slice | NDArray[np.int64]) -> Numbers:
        return self.vectors.read(rows)

    def queries(self, queries: Queries) -> Numbers:
        return queries.values

    def offset(self, query: Queries) -> float:
        return (int.from_bytes(query.values.tobytes(), "big") ^ self._majority_number).bit_count()

    def centre_distances(self, mapped: Numbers) -> Doubles:
        return differing_bits(mapped, self._majority)

    @cached_property
    def _majority(self) -> Numbers:
        vectors = self.vectors
        some = vectors.read(slice(None, None, math.ceil(vectors.size / _MEAN_SAMPLE)))
        return np.packbits(np.unpackbits(some, axis=1).mean(axis=0) > 0.5)

    @cached_property
    def _majority_number(self) -> int:
        return int.from_bytes(self._majority.tobytes(), "big")


def transform_of(vectors: Vectors) -> IndexTransform:
    return BitTransform(vectors) if vectors.type is BITS else IndexTransform(vectors)
