"""Exact search and indexes for packed bits, on Faiss's Hamming kernels."""

import math
from pathlib import Path
from typing import IO, Any, ClassVar, Self

import faiss
import numpy as np

from nearkin.core.vectors import FLOAT64, Numbers
from nearkin_server import workers
from nearkin_server.arrays import Doubles, Ints
from nearkin_server.index.allowed import Allowed
from nearkin_server.index.exact import Flat
from nearkin_server.index.graphs import Hnsw
from nearkin_server.index.ivf import InvertedFile, training_sample
from nearkin_server.index.kinds import FaissIndex
from nearkin_server.index.top_k import Found, smallest
from nearkin_server.space.metrics import Kernel
from nearkin_server.space.vector_types import Codec
from nearkin_server.space.vectors import Queries, Vectors

_RESULTS_AT_ONCE = 1 << 20
_BYTES_PER_BLOCK = 1 << 22
_COUNTED_BITS = 512
# What it costs to ask a mask about one row, for each query; and to copy one row, for all of them.
_ASKING_SECONDS = 2.2e-9
_COPYING_SECONDS = 6e-9


class BitFlat(Flat):
    """Compares each query with every row. Nothing is rounded, so the result needs no proof."""

    def __init__(self, vectors: Vectors) -> None:
        super().__init__(vectors, keep_copy=False)
        self.least_pair_seconds = _pair_seconds(vectors.dim)

    def seconds(self, queries: int, k: int, allowed: Allowed) -> float:
        scanning = queries * (allowed.count * self.least_pair_seconds + k * 2e-7)
        if allowed.share == 1:
            return scanning
        return scanning + min(self._mask_seconds(queries, allowed))

    def nearest(self, queries: Queries, k: int, allowed: Allowed) -> Found:
        allowed = allowed.counted()
        parts = workers.in_chunks(
            lambda chunk: self._nearest(queries.values[chunk], k, allowed),
            queries.size,
            self.seconds(queries.size, k, allowed),
            most=max(_RESULTS_AT_ONCE // k, 1),
            least=32,
        )
        return Found.stack(parts)

    def _mask_seconds(self, queries: int, allowed: Allowed) -> tuple[float, float]:
        """The cost of passing over the rows that are not allowed, and of copying out the rest."""
        asking = queries * self.vectors.size * _ASKING_SECONDS
        return asking, allowed.count * (_COPYING_SECONDS + self.vectors.dim * 1e-10)

    def _nearest(self, queries: Numbers, k: int, allowed: Allowed) -> Found:
        values = self.vectors.values
        if allowed.share == 1:
            return _nearest_bits(queries, values, k)
        asking, copying = self._mask_seconds(len(queries), allowed)
        if asking < copying:
            if BitFlat not in allowed.derived:
                assert allowed.mask is not None
                bitmap = np.packbits(allowed.mask, bitorder="little")
                allowed.derived[BitFlat] = faiss.IDSelectorBitmap(bitmap)
            return _nearest_bits(queries, values, k, allowed.derived[BitFlat])
        best, step = None, max(_BYTES_PER_BLOCK // self.vectors.dim, k)
        for start in range(0, allowed.count, step):
            some = allowed.rows[start : start + step]
            places, distances = _nearest_bits(queries, values.take(some, axis=0), min(k, len(some)))
            found = Found(some.take(places), distances)
            if best:
                both = np.hstack([best.rows, found.rows]), np.hstack([best.distances, distances])
                found = smallest(*both, k)
            best = found
        assert best
        return best


class BinaryIndex(FaissIndex):
    """One of Faiss's binary indexes. It keeps each row's bits, and so ranks them exactly."""

    kernels: ClassVar[tuple[Kernel, ...]] = ("hamming",)
    ranks_exactly = True
    score_type = np.int32

    @classmethod
    def load(cls, path: Path) -> Self:
        return cls(faiss.read_index_binary(str(path), faiss.IO_FLAG_MMAP_IFC))

    def _write(self, file: IO[bytes]) -> None:
        faiss.write_index_binary(self.index, faiss.PyCallbackIOWriter(file.write))


class BitIvf(BinaryIndex, InvertedFile):
    """Inverted lists of whole rows."""

    def __init__(self, index: Any) -> None:
        super().__init__(index)
        # Counting picks dozens of lists faster than a heap, but keeps room for each distance.
        faiss.downcast_IndexBinary(index.quantizer).use_heap = index.d > _COUNTED_BITS
        pair = _pair_seconds(index.code_size)
        self._setup_seconds = 3e-6 + index.nlist * pair
        self._list_seconds = 1.5e-7 + index.ntotal / index.nlist * pair

    @classmethod
    def build(cls, points: Numbers, kernel: Kernel, variant: str, codec: Codec) -> Self:
        # The centres are as cheap to scan as the rows, so it pays to have more of them.
        nlist = max(round(2 * math.sqrt(len(points))), 1)
        index = faiss.index_binary_factory(8 * points.shape[1], f"BIVF{nlist}")
        return cls._filled(index, [index.cp], training_sample(points, nlist // 2), points)

    @classmethod
    def row_bytes(cls, dim: int, number_bytes: int) -> int:
        return dim + 8

    @property
    def private_bytes(self) -> int:
        return 0

    def needs(self, queries: Numbers, truth: Ints, most_seconds: float) -> tuple[Doubles, Doubles]:
        ranks = np.arange(1.0, truth.shape[1] + 1)
        return self._widths(queries, truth), np.tile(ranks, (len(truth), 1))


class BitHnsw(BinaryIndex, Hnsw):
    """Faiss's HNSW, over a copy of the bits."""

    @classmethod
    def build(cls, points: Numbers, kernel: Kernel, variant: str, codec: Codec) -> Self:
        return cls._filled(faiss.IndexBinaryHNSW(8 * points.shape[1], cls.links), points)

    def _step_seconds(self) -> float:
        return float(6e-7 + self.index.code_size * 4e-9)


def _pair_seconds(row_bytes: int) -> float:
    return (1.2e-9 if row_bytes % 8 == 0 else 3.5e-9) + row_bytes * 2e-11


def _nearest_bits(queries: Numbers, rows: Numbers, k: int, selector: Any = None) -> Found:
    """Faiss keeps the first rows among equals, and puts them in order, as `Found` needs."""
    count, pointer = len(queries), faiss.swig_ptr
    distances, found = np.empty((count, k), np.int32), np.empty((count, k), np.int64)
    heaps = faiss.int_maxheap_array_t()
    heaps.nh, heaps.k, heaps.ids, heaps.val = count, k, pointer(found), pointer(distances)
    exactly = faiss.EXACT_TOPK
    faiss.hammings_knn_hc(heaps, pointer(queries), pointer(rows), *rows.shape, 1, exactly, selector)
    return Found(found, distances.astype(FLOAT64))
