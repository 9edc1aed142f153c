"""Exact search: a fast method proposes rows, and a bound on its error proves them enough."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import faiss
import numpy as np

from nearkin.core.vectors import FLOAT64, Floats, lengths
from nearkin_server import workers
from nearkin_server.arrays import Doubles, Ints, Singles
from nearkin_server.index.allowed import Allowed
from nearkin_server.index.kinds import FAISS_METRICS
from nearkin_server.index.top_k import Found, nearest_of, smallest
from nearkin_server.lazy import cached_property
from nearkin_server.space.metrics import UNIT_TOLERANCE
from nearkin_server.space.transform import IndexTransform, transform_of
from nearkin_server.space.vectors import Queries, Vectors

_PAIRS_AT_ONCE = 1 << 21
_DIRECT_NUMBERS = 32
_TREE_NORMS = {"l1": 1, "l2": 2}
_NUMBERS_PER_BLOCK = 1 << 22
_NUMBERS_PER_QUERY = 1 << 14
# Proposing costs about this much before it looks at a row.
_SETUP_SECONDS = 8e-5
# How far a direction that is computed in float64 can be from the true one.
_DIRECTION_ERROR = 1e-13


class Exact(ABC):
    """Finds the true neighbours among one segment's rows. Any thread may use it."""

    kind: ClassVar[str]

    def __init__(self, vectors: Vectors) -> None:
        self.vectors = vectors
        self._kernel_name = vectors.metric.kernel
        #: Whether Faiss measures the distances that are reported, as it does for all but l1.
        self._is_in_faiss = vectors.is_fast and self._kernel_name != "l1"
        # Twice the worst relative error of a float32 sum over the dimensions.
        self._error = (vectors.dim + 8) * 2.0**-23

    @property
    @abstractmethod
    def private_bytes(self) -> int:
        """About how much memory it takes that other processes cannot share."""

    def seconds(self, queries: int, k: int, allowed: Allowed) -> float:
        return min(self._scan_seconds(queries, allowed), self._proof_seconds(queries, k, allowed))

    def nearest(self, queries: Queries, k: int, allowed: Allowed) -> Found:
        """The true k nearest allowed rows, of which there must be at least k."""
        count = queries.size
        scan, proof = self._scan_seconds(count, allowed), self._proof_seconds(count, k, allowed)
        if scan <= proof:
            return self._scan(queries, k, allowed)
        parts = workers.in_chunks(
            lambda chunk: self._prove(queries.take(chunk), k, allowed),
            count,
            proof,
            most=max(_PAIRS_AT_ONCE // self._first_fetch_k(k, allowed), 1),
            least=1024,
        )
        return Found.stack(parts)

    @abstractmethod
    def _propose(self, queries: Queries, fetch_k: int, allowed: Allowed) -> tuple[Ints, Doubles]:
        """`fetch_k` rows for each query, and a distance that no other allowed row is below."""

    @abstractmethod
    def _propose_seconds(self, queries: int, fetch_k: int, allowed: Allowed) -> float: ...

    def _first_fetch_k(self, k: int, allowed: Allowed) -> int:
        return k + 6 + k // 8

    def _scan_seconds(self, queries: int, allowed: Allowed) -> float:
        vectors = self.vectors
        pair = vectors.pair_seconds
        if self._is_in_faiss:
            pair = 1e-8 + vectors.dim * 0.25e-9 + vectors.scale_seconds
        elif vectors.is_fast:  # Under l1, the rows are fetched once for all the queries.
            pair = 1e-8 + vectors.dim * 2e-10 + pair / queries
        return queries * allowed.count * pair

    def _proof_seconds(self, queries: int, k: int, allowed: Allowed) -> float:
        fetch_k = self._first_fetch_k(k, allowed)
        if fetch_k >= allowed.count:
            return np.inf
        rescoring = queries * fetch_k * self.vectors.pair_seconds
        return _SETUP_SECONDS + self._propose_seconds(queries, fetch_k, allowed) + rescoring

    def _prove(self, queries: Queries, k: int, allowed: Allowed) -> Found:
        fetch_k = self._first_fetch_k(k, allowed)
        found, unproven = self._attempt(queries, k, fetch_k, allowed)
        # Ties at the k-th place, or rounding, can leave the margin too thin.
        fetch_k *= 16
        if (
            len(unproven)
            and fetch_k * 8 < allowed.count
            and len(unproven) * fetch_k < _PAIRS_AT_ONCE
        ):
            some = queries.take(unproven)
            seconds = self._propose_seconds(some.size, fetch_k, allowed)
            seconds += some.size * fetch_k * self.vectors.pair_seconds
            [(wider, still)] = workers.in_chunks(
                lambda _: self._attempt(some, k, fetch_k, allowed), 1, seconds, most=1
            )
            found.replace(unproven, wider)
            unproven = unproven[still]
        if len(unproven):
            found.replace(unproven, self._scan(queries.take(unproven), k, allowed))
        return found

    def _attempt(
        self, queries: Queries, k: int, fetch_k: int, allowed: Allowed
    ) -> tuple[Found, Ints]:
        rows, floor = self._propose(queries, fetch_k, allowed)
        found = nearest_of(self.vectors, queries, rows, k)
        kth = found.distances[:, -1]
        # The distances that we report are rounded too, and they decide the order.
        slack = self.vectors.metric.fast_error(kth) if self.vectors.is_fast else np.abs(kth)
        return found, np.flatnonzero(~(floor > kth + self._error * slack))

    def _scan(self, queries: Queries, k: int, allowed: Allowed) -> Found:
        allowed = allowed.counted()

        def scan(chunk: slice) -> Found:
            table = self.vectors.table(queries.take(chunk), allowed.rows)
            rows = allowed.rows[None] if len(table) == 1 else np.tile(allowed.rows, (len(table), 1))
            return smallest(rows, table, k)

        seconds = self._scan_seconds(queries.size, allowed)
        most = max(_PAIRS_AT_ONCE // 8 // allowed.count, 1)
        return Found.stack(workers.in_chunks(scan, queries.size, seconds, most))


class Flat(Exact):
    """Compares each query with every row, through the kernels of Faiss's flat indexes."""

    kind = "flat"
    #: It changes when `seconds` has learned something new, so that choices can be made again.
    cost_version = 0

    def __init__(self, vectors: Vectors, keep_copy: bool = True) -> None:
        """Rows that need a transform get it once if `keep_copy`, else for each batch.

        Narrow rows always get it for each batch, since a copy would undo what they save.
        """
        super().__init__(vectors)
        self._keep_copy = keep_copy and not vectors.is_narrow
        #: What one query and one row cost in the largest batch.
        self.least_pair_seconds = 1.3e-9 + vectors.dim * (
            2e-10 if self._kernel_name == "l1" else 2.5e-11
        )
        #: What reading one row costs, however many queries there are.
        self._row_seconds = vectors.scale_seconds + vectors.dim * (
            0.1e-9 if self._kernel_name == "l1" else 0.6e-9
        )

    def least_seconds(self, allowed: Allowed) -> float:
        """No query costs less. It is quicker to work out than `seconds`."""
        return allowed.count * self.least_pair_seconds

    def observe(self, queries: Queries, found: Found, allowed: Allowed) -> None:
        """Learn what such searches cost here from their results, however those were found.

        The queries must be a fair sample. The few that an index gives up on are not.
        """

    @cached_property
    def transform(self) -> IndexTransform:
        workers.leave_event_loop()
        return transform_of(self.vectors)

    @property
    def private_bytes(self) -> int:
        is_copied = self._keep_copy and not self.transform.is_identity
        return 4 * self.vectors.size * self.vectors.dim if is_copied else 0

    @cached_property
    def _whole(self) -> tuple[Singles, Singles] | None:
        if not (self.transform.is_identity or self._keep_copy):
            return None
        return self._block(slice(None))

    def _block(self, rows: slice | Ints) -> tuple[Singles, Singles]:
        """Transformed rows, and the term that each adds to its score."""
        transform = self.transform
        block = transform.rows(rows)
        if self._kernel_name == "ip":
            # With all terms equal, the least |q|² + term - 2qx is the greatest product.
            return block, np.full(len(block), transform.radius**2, np.float32)
        return block, np.square(transform.row_lengths(rows, block)).astype(np.float32)

    def _propose_seconds(self, queries: int, fetch_k: int, allowed: Allowed) -> float:
        return allowed.count * (self._row_seconds + queries * self.least_pair_seconds)

    def _propose(self, queries: Queries, fetch_k: int, allowed: Allowed) -> tuple[Ints, Doubles]:
        mapped = self.transform.queries(queries)
        scores, rows = self._best(mapped, fetch_k, allowed)
        return rows, self._floor(scores[:, -1].astype(FLOAT64), mapped, queries)

    def _best(self, mapped: Singles, fetch_k: int, allowed: Allowed) -> tuple[Singles, Ints]:
        """The least scores of each transformed query, in order, and their rows."""
        whole, allowed = self._whole, allowed.counted()
        if whole and allowed.share == 1 and mapped.size <= _DIRECT_NUMBERS:
            return self._direct(mapped, whole[0], fetch_k)
        if whole and allowed.share == 1:
            return self._kernel(mapped, *whole, fetch_k)
        if whole and allowed.share > 0.8 and self._is_in_faiss:
            assert allowed.mask is not None
            terms = np.where(allowed.mask, whole[1], np.float32(np.inf))
            return self._kernel(mapped, whole[0], terms, fetch_k)
        best = faiss.ResultHeap(len(mapped), fetch_k)
        self._offer(best, mapped, np.arange(len(mapped)), allowed.rows)
        best.finalize()
        return best.D, best.I

    def _offer(self, best: Any, mapped: Singles, chosen: Ints, rows: Ints) -> None:
        """Score some rows for the chosen queries, and add them to those queries' heaps."""
        whole, queries = self._whole, mapped.take(chosen, axis=0)
        # For a few queries, reading is most of the work, so the blocks stay in the cache.
        numbers = min(_NUMBERS_PER_QUERY * (len(chosen) + 8), _NUMBERS_PER_BLOCK)
        step = max(numbers // self.vectors.dim, best.k)
        for start in range(0, len(rows), step):
            some = rows[start : start + step]
            if whole:
                block, terms = whole[0].take(some, axis=0), whole[1].take(some)
            else:
                block, terms = self._block(some)
            fetch_k = min(best.k, len(some))
            if queries.size <= _DIRECT_NUMBERS:
                scores, places = self._direct(queries, block, fetch_k)
            else:
                scores, places = self._kernel(queries, block, terms, fetch_k)
            best.add_result_subset(chosen, scores, some[places])

    def _direct(self, queries: Singles, block: Singles, fetch_k: int) -> tuple[Singles, Ints]:
        """As `_kernel`, row by row. For a few short queries that beats a product of matrices."""
        scores, rows = faiss.knn(queries, block, fetch_k, FAISS_METRICS[self._kernel_name])
        if self._kernel_name == "ip":
            scores = 2 * (self.transform.radius**2 - scores)
        return scores, rows

    def _kernel(
        self, queries: Singles, block: Singles, terms: Singles, fetch_k: int
    ) -> tuple[Singles, Ints]:
        scores: Singles
        rows: Ints
        if self._kernel_name not in ("l2", "ip"):  # Only those two are products of matrices.
            scores, rows = faiss.knn(queries, block, fetch_k, FAISS_METRICS[self._kernel_name])
            return scores, rows
        count, dim = queries.shape
        scores, rows = np.empty((count, fetch_k), np.float32), np.empty((count, fetch_k), np.int64)
        inputs = faiss.swig_ptr(queries), faiss.swig_ptr(block), dim, count, len(block), fetch_k
        faiss.knn_L2sqr_with_norms(
            *inputs,
            faiss.swig_ptr(scores),
            faiss.swig_ptr(rows),
            faiss.swig_ptr(terms),
            min(count, 1024),
            1024,
        )
        return scores, rows

    def _floor(self, last: Doubles, mapped: Singles, queries: Queries) -> Doubles:
        """The least true distance of a row that scored no better than the last one proposed."""
        transform, metric, error = self.transform, self.vectors.metric, self._error
        floor: Doubles
        if metric.kernel == "ip":
            square = transform.radius**2
            floor = (last - 2 * square - 6 * error * square) / (2 * transform.radius)
            return np.asarray(np.ldexp(floor, -transform.exponent) * queries.lengths)
        # A row that could matter is no farther from the origin than the query plus `last`.
        if metric.kernel == "l1":
            floor = last - error * (2 * np.abs(mapped).sum(axis=1, dtype=FLOAT64) + last) - 1e-36
        else:
            assert metric.kernel == "l2", "each kernel needs a bound of its own"
            lost = error * (2 * lengths(mapped) + np.sqrt(last)) ** 2 + 1e-36
            floor = np.sqrt(np.maximum(last - lost, 0))
        rounding = 2 * UNIT_TOLERANCE if transform.centre is None else _DIRECTION_ERROR
        return metric.from_kernel(np.ldexp(floor, -transform.exponent), rounding)


class KdTree(Exact):
    """SciPy's k-d tree, which prunes well up to about ten dimensions."""

    kind = "kdtree"
    kernels = tuple(_TREE_NORMS)

    def __init__(self, vectors: Vectors) -> None:
        from scipy.spatial import cKDTree  # slow to import

        super().__init__(vectors)
        peak = 1 if vectors.metric.ignores_length else vectors.lengths.max()
        self._exponent = -int(np.frexp(peak)[1])
        points = self._map(vectors.read(slice(None)), vectors.lengths)
        self._tree: Any = cKDTree(points, balanced_tree=False)

    @property
    def private_bytes(self) -> int:
        return self.vectors.size * self.row_bytes(self.vectors.dim)

    @staticmethod
    def row_bytes(dim: int) -> int:
        """SciPy keeps each row in float64, with its number and its share of the nodes."""
        return 8 * dim + 24

    def _map(self, values: Floats, sizes: Doubles) -> Doubles:
        points = self.vectors.metric.points(values, sizes)
        with np.errstate(over="ignore"):
            return np.ldexp(points, self._exponent, dtype=np.float64).clip(-1e150, 1e150)

    def _first_fetch_k(self, k: int, allowed: Allowed) -> int:
        # The tree knows no mask, so it must pass enough rows to meet k allowed ones.
        return k + 1 if allowed.share == 1 else int((k + 3 * k**0.5 + 3) / allowed.share)

    def _propose_seconds(self, queries: int, fetch_k: int, allowed: Allowed) -> float:
        visited = min(fetch_k * 1.7 ** min(self.vectors.dim, 40), self.vectors.size)
        return queries * (1e-6 + fetch_k * 1e-7 + visited * self.vectors.dim * 2e-9)

    def _propose(self, queries: Queries, fetch_k: int, allowed: Allowed) -> tuple[Ints, Doubles]:
        metric = self.vectors.metric
        points = self._map(queries.values, queries.lengths)
        distances, rows = self._tree.query(points, fetch_k, p=_TREE_NORMS[metric.kernel])
        rows = np.ascontiguousarray(rows, np.int64)
        if allowed.share < 1:
            rows[~allowed.allows(rows)] = -1
        floor: Doubles = np.ldexp(distances[:, -1] * (1 - 1e-9) - 1e-150, -self._exponent)
        return rows, metric.from_kernel(floor, _DIRECTION_ERROR)
