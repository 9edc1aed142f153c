"""The metrics. A new one is a class here and a row of `METRICS`, once it has a name in
`nearkin.core.schema.MetricName` and in the protos."""

import math
from abc import ABC, abstractmethod
from typing import Any, ClassVar, Literal

import numpy as np

from nearkin.core.schema import MetricName
from nearkin.core.vectors import FLOAT32, FLOAT64, Floats, Numbers, extremes, lengths
from nearkin_server.arrays import Doubles, Ints, Mask, Singles
from nearkin_server.faiss_loader import faiss
from nearkin_server.space.kernel_rows import NUMBERS_PER_BLOCK, KernelRows, blocks

#: What an index compares rows by, once they are transformed: a distance, or the inner product.
Kernel = Literal["l2", "l1", "ip", "hamming"]

#: Rows whose length is this close to 1 serve as their own directions.
UNIT_TOLERANCE = 1e-6
# Float32 cannot be trusted with a smaller square or product, nor with a smaller 1 - cos.
_VANISHING = 1e-30
_FINE_COSINE = 0.01
_ONE = np.array(1, np.float32)


class Metric(ABC):
    """How far apart two vectors are, and what follows from that for searching and voting.

    Smaller is always nearer. Metrics hold no state, so any thread may use them.
    """

    name: ClassVar[MetricName]
    kernel: ClassVar[Kernel]
    #: Whether it is never negative, and is 0 from a vector to itself. Trees, radii, votes by
    #: 1 / distance and the search for near-duplicates all need that.
    is_distance: ClassVar[bool] = True
    #: Whether only a vector's direction counts, so that a zero vector has no place.
    ignores_length: ClassVar[bool] = False
    #: It grows with this power of the gap between two nearby points.
    power: ClassVar[int] = 1
    #: Up to this distance, two vectors are the same point apart from rounding.
    zero: ClassVar[float] = 0

    @abstractmethod
    def paired(self, left: Doubles, right: Doubles) -> Doubles:
        """The distance between each row of `left` and that of `right`. It may change `left`."""

    @abstractmethod
    def fast(self, queries: Floats, stored: KernelRows, rows: Ints) -> tuple[Doubles, Mask | None]:
        """Distances from each query to its rows in float32, and those that are too imprecise.

        The queries come from `kernel_queries`. Row -1 is at infinity.
        """

    @abstractmethod
    def from_kernel(self, distances: Doubles, rounding: float) -> Doubles:
        """A lower bound on this metric, from one on the kernel's distance between `points`.

        Exact search is exact only if this is a true bound. `points` may be off by `rounding`.
        """

    def fast_table(self, queries: Floats, stored: KernelRows, rows: Ints) -> Doubles | None:
        """As `fast` for rows that all the queries share, if the metric has a quicker way."""
        return None

    def can_be_fast(self, sizes: Doubles) -> bool:
        """Whether `fast` can measure rows of these lengths."""
        return True

    def factors(self, sizes: Doubles) -> Singles | None:
        """What `fast` needs to know about each of the rows that have these lengths."""
        return None

    def kernel_queries(self, values: Floats, sizes: Doubles) -> Floats:
        return values

    def points(self, values: Floats, sizes: Doubles) -> Floats:
        """Vectors in the form in which they are averaged and, but for bits, indexed."""
        return values

    def queries_near(self, means: Floats, dtype: np.dtype[Any]) -> Numbers:
        """Values for queries, of this type, that stand for these averages of `points`."""
        return means.astype(dtype)

    def fast_error(self, distances: Doubles) -> Doubles:
        """What the relative error of `fast` applies to."""
        return np.abs(distances)

    def comparable(self, distances: Any, query_lengths: Any) -> Any:
        """Distances in a form that can be compared between queries of these lengths."""
        return distances


class Euclidean(Metric):
    """The straight-line distance, not its square."""

    name = "l2"
    kernel = "l2"

    def paired(self, left: Doubles, right: Doubles) -> Doubles:
        left -= right
        return lengths(left)

    def fast(self, queries: Floats, stored: KernelRows, rows: Ints) -> tuple[Doubles, Mask | None]:
        squares = stored.measure(faiss.fvec_L2sqr_by_idx, queries, rows)
        imprecise = squares < _VANISHING if extremes(squares)[0] < _VANISHING else None
        return np.sqrt(squares, dtype=FLOAT64), imprecise

    def from_kernel(self, distances: Doubles, rounding: float) -> Doubles:
        return distances


class Manhattan(Metric):
    """The sum of the differences in each dimension."""

    name = "l1"
    kernel = "l1"

    def paired(self, left: Doubles, right: Doubles) -> Doubles:
        left -= right
        return np.asarray(np.einsum("ij->i", np.abs(left, out=left)))

    def fast(self, queries: Floats, stored: KernelRows, rows: Ints) -> tuple[Doubles, Mask | None]:
        """Faiss has no kernel for chosen rows under l1. It sums the differences all the same, so
        that a pair has the distance that `fast_table` gives it. These blocks stay in the cache."""
        result, dim = np.empty(rows.shape), queries.shape[1]
        for block in blocks(rows, dim):
            differences = stored.take(rows[block])
            differences -= queries[block[0], None]
            sums = _l1_table(np.zeros((1, dim), np.float32), differences.reshape(-1, dim))
            result[block] = sums.reshape(differences.shape[:2])
        result[rows < 0] = np.inf
        return result, None

    def fast_table(self, queries: Floats, stored: KernelRows, rows: Ints) -> Doubles | None:
        result = np.empty((len(queries), len(rows)))
        for _, some in blocks(rows[None], queries.shape[1]):
            result[:, some] = _l1_table(queries, stored.take(rows[some]))
        return result

    def from_kernel(self, distances: Doubles, rounding: float) -> Doubles:
        return distances


class Cosine(Metric):
    """1 - cos, which is half the square of the Euclidean distance between directions."""

    name = "cosine"
    kernel = "l2"
    ignores_length = True
    power = 2
    zero = 1e-14

    def paired(self, left: Doubles, right: Doubles) -> Doubles:
        # Unlike 1 - cos, half the squared chord keeps its precision near 0.
        left /= lengths(left)[:, None]
        left -= right / lengths(right)[:, None]
        return np.asarray(np.minimum(np.einsum("ij,ij->i", left, left) / 2, 2))

    def fast(self, queries: Floats, stored: KernelRows, rows: Ints) -> tuple[Doubles, Mask | None]:
        assert stored.factors is not None
        cosines = stored.measure(faiss.fvec_inner_products_by_idx, queries, rows)
        cosines *= stored.factors.take(rows)
        least, most = extremes(cosines)
        imprecise = None
        if most > 1 - _FINE_COSINE or least < -1:
            imprecise = (cosines > 1 - _FINE_COSINE) | ((cosines < -1) & (rows >= 0))
        return (_ONE - cosines).astype(FLOAT64), imprecise

    def can_be_fast(self, sizes: Doubles) -> bool:
        return bool(sizes.min(initial=1) > _VANISHING)

    def factors(self, sizes: Doubles) -> Singles | None:
        return (1 / sizes).astype(np.float32)

    def kernel_queries(self, values: Floats, sizes: Doubles) -> Floats:
        least = extremes(sizes)[0]
        if values.dtype != FLOAT32 or least < _VANISHING:
            return self.points(values, sizes).astype(FLOAT32)
        return values * (1 / least if len(values) == 1 else (1 / sizes).astype(FLOAT32)[:, None])

    def points(self, values: Floats, sizes: Doubles) -> Floats:
        return values / sizes[:, None]

    def from_kernel(self, distances: Doubles, rounding: float) -> Doubles:
        return np.square(np.maximum(distances - rounding, 0)) / 2

    def fast_error(self, distances: Doubles) -> Doubles:
        return np.where(distances < _FINE_COSINE / 2, distances, 1)


class Dot(Metric):
    """The negated inner product. A long row is near to many queries, and no row need be the
    nearest to itself."""

    name = "dot"
    kernel = "ip"
    is_distance = False

    def paired(self, left: Doubles, right: Doubles) -> Doubles:
        return np.asarray(0 - np.einsum("ij,ij->i", left, right))

    def fast(self, queries: Floats, stored: KernelRows, rows: Ints) -> tuple[Doubles, Mask | None]:
        products = stored.measure(faiss.fvec_inner_products_by_idx, queries, rows)
        sizes = np.abs(products)
        imprecise = sizes < _VANISHING if extremes(sizes)[0] < _VANISHING else None
        return 0 - products.astype(FLOAT64), imprecise

    def from_kernel(self, distances: Doubles, rounding: float) -> Doubles:
        return distances

    def comparable(self, distances: Any, query_lengths: Any) -> Any:
        """A query's length scales all of its products, and changes no rank."""
        return distances / (query_lengths + (query_lengths == 0))


class Hamming(Metric):
    """The number of bits that differ. Rows and queries are bytes, with any spare bits at 0."""

    name = "hamming"
    kernel = "hamming"

    def paired(self, left: Doubles, right: Doubles) -> Doubles:
        return differing_bits(left.astype(np.uint8), right.astype(np.uint8))

    def fast(self, queries: Numbers, stored: KernelRows, rows: Ints) -> tuple[Doubles, Mask | None]:
        """Faiss has no kernel for chosen rows of bits."""
        result = np.empty(rows.shape)
        for block in blocks(rows, queries.shape[1], 4 * NUMBERS_PER_BLOCK):
            chosen = stored.take(rows[block])
            result[block] = differing_bits(chosen, queries[block[0], None])
        result[rows < 0] = np.inf
        return result, None

    def from_kernel(self, distances: Doubles, rounding: float) -> Doubles:
        return distances

    def points(self, values: Numbers, sizes: Doubles) -> Floats:
        return np.unpackbits(values, axis=1).astype(np.float32)

    def queries_near(self, means: Floats, dtype: np.dtype[Any]) -> Numbers:
        """The majority of each bit. Ties are set in turn, so two rows give one between them."""
        is_tied = np.abs(means - 0.5) < 1e-6
        bits = np.where(is_tied, is_tied.cumsum(axis=1) % 2 == 1, means > 0.5)
        return np.packbits(bits, axis=1)


METRICS: dict[MetricName, Metric] = {
    metric.name: metric for metric in (Euclidean(), Manhattan(), Cosine(), Dot(), Hamming())
}


def _l1_table(queries: Floats, rows: Numbers) -> Singles:
    table: Singles = faiss.pairwise_distances(queries, rows, faiss.METRIC_L1)
    return table


def differing_bits(left: Numbers, right: Numbers) -> Doubles:
    """The Hamming distances between rows of bytes, which are broadcast against each other."""
    word = f"u{math.gcd(left.shape[-1], 8)}"
    counts = np.bitwise_count(left.view(word) ^ right.view(word))
    return np.asarray(np.einsum("...k->...", counts.astype(FLOAT64)))
