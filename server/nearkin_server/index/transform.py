"""The float32 picture of a segment that indexes work on."""

import math

import numpy as np
from numpy.typing import NDArray

from nearkin.core.vectors import FLOAT32, Floats, lengths
from nearkin_server.index.vectors import Doubles, Queries, Singles, Vectors
from nearkin_server.lazy import cached_property

#: Rows whose length is this close to 1 serve as their own directions.
UNIT_TOLERANCE = 1e-6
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
        metric = vectors.metric
        cosine = metric == "cosine"
        some = slice(None, None, math.ceil(vectors.size / _SAMPLE))
        sample = vectors.values[some] / (vectors.lengths[some, None] if cosine else np.float64(1))
        centre = np.median(sample, axis=0, keepdims=True)
        offset = lengths(centre)[0] > 4 * np.median(lengths(sample - centre))
        self.centre = centre if offset and metric != "dot" else None
        peak = 1.0 if cosine else float(vectors.lengths.max())
        #: Distances in the frame are the true ones times 2 to this power.
        self.exponent = 0 if 2**-10 < peak < 2**30 else -math.frexp(peak)[1]
        #: The greatest length of a row that is scaled but not centred.
        self.radius = math.ldexp(peak, self.exponent) or 1.0
        self._moves = (
            self.centre is not None
            or self.exponent != 0
            or not (cosine or vectors.values.dtype == FLOAT32)
        )
        #: Whether the stored rows are already in the frame.
        self.is_identity = not self._moves and vectors.values.dtype == FLOAT32
        if cosine and np.abs(vectors.lengths - 1).max() > UNIT_TOLERANCE:
            self.is_identity = False

    def rows(self, rows: slice | NDArray[np.int64]) -> Singles:
        values = self.vectors.values[rows]
        if self.is_identity:
            return values.astype(np.float32, copy=False)
        return self._map(values, self.vectors.lengths[rows])

    def queries(self, queries: Queries) -> Singles:
        if self.vectors.metric == "dot":
            # Only a query's direction decides the ranking.
            sizes = np.where(queries.lengths > 0, queries.lengths, 1)[:, None]
            return (queries.values / sizes * self.radius).astype(np.float32)
        if not self._moves:
            return queries.single.astype(np.float32, copy=False)
        # Clipping only brings a query nearer to every row, so lower bounds still hold.
        with np.errstate(over="ignore"):
            mapped = self._map(queries.values, queries.lengths)
        return np.clip(mapped, -_FARTHEST, _FARTHEST, out=mapped)

    def offsets(self, queries: Queries) -> Doubles:
        """The square of each query's distance from the mean of the rows, in the frame."""
        return self.centre_distances(self.queries(queries))

    def centre_distances(self, mapped: Singles) -> Doubles:
        """As `offsets`, for rows or queries that are in the frame."""
        mean, square = self._mean
        if len(mapped) == 1:  # This costs a lone query a third as much.
            gap = mapped[0] - mean
            return np.array([float(gap.dot(gap))])
        # The frame is near the origin, so the expansion loses little, and needs no copy.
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
            block = values[rows]
            if self.vectors.metric == "cosine":
                block = block / sizes[rows, None]
            if self.centre is not None:
                block = block - self.centre
            result[rows] = np.ldexp(block, self.exponent) if self.exponent else block
        return result
