"""Inverted lists: quick to build, and sound on most data."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, Self

import faiss
import numpy as np

from nearkin_server.arrays import Doubles, Ints, Singles
from nearkin_server.index import mapped
from nearkin_server.index.kinds import FAISS_METRICS, FaissIndex
from nearkin_server.space.metrics import Kernel
from nearkin_server.space.vector_types import Codec

_TRAINING_POINTS_PER_LIST = 64
_PCA_SIZES = (32, 64, 96, 128, 192, 256)
_PCA_KEEPS = 0.92
_UNCODED_DIM = 16
_DEEPER = 8
_DEEPEST = 8192


class InvertedFile(FaissIndex):
    """Keeps each point in the list of its nearest centre. Width is the number of lists probed."""

    kind = "ivf"
    _setup_seconds: float
    _list_seconds: float

    def __init__(self, index: Any) -> None:
        super().__init__(index)
        has_transform = isinstance(index, faiss.IndexPreTransform)
        #: The IVF itself, without any transform before it.
        self._lists = faiss.downcast_index(index.index) if has_transform else index

    @classmethod
    def _filled(cls, index: Any, clusterings: list[Any], sample: Singles, points: Singles) -> Self:
        for clustering in clusterings:
            clustering.niter = 8
            clustering.min_points_per_centroid = 1  # or it prints warnings
        index.train(sample)
        index.add(points)
        return cls(index)

    def search(self, queries: Singles, depth: int, width: int) -> Ints:
        parameters = faiss.SearchParametersIVF()
        parameters.nprobe = min(width, self._lists.nlist)
        return self._search(queries, depth, parameters)

    def seconds(self, depth: Any, width: Any) -> Any:
        return self._setup_seconds + width * self._list_seconds + depth * 1.5e-7

    def relabel(self, labels: Ints) -> bool:
        for _, ids in self._ids():
            ids[:] = labels[ids]
        return True

    def _widths(self, queries: Singles, truth: Ints) -> Doubles:
        """How many lists each query must probe to meet each of its true neighbours."""
        lists, list_of_each = self._lists, np.empty(self.size, np.int64)
        for number, ids in self._ids():
            list_of_each[ids] = number
        turn = np.argsort(lists.quantizer.search(queries, lists.nlist)[1])
        return np.take_along_axis(turn, list_of_each[truth], axis=1).astype(np.float64) + 1

    def _ids(self) -> Iterator[tuple[int, Ints]]:
        """The number of each list that has points, and a view of their ids."""
        lists = self._lists.invlists
        for number in range(lists.nlist):
            if size := lists.list_size(number):
                yield number, faiss.rev_swig_ptr(lists.get_ids(number), size)


class Ivf(InvertedFile):
    """Inverted lists of 4-bit codes, scanned with SIMD.

    The "compact" variant drops the dimensions that carry little and codes the rest coarsely. The
    "fine" one keeps them all, and codes each point's offset from the centre of its list; with
    few dimensions, where 4-bit codes cannot tell near rows apart, it keeps the points themselves.
    """

    kernels = ("l2", "ip")
    variants = ("compact", "fine")

    def __init__(self, index: Any) -> None:
        super().__init__(index)
        lists = self._lists
        mapping = index.d * lists.d if lists.d < index.d else 0
        self._setup_seconds = 5e-6 + (lists.nlist * lists.d + mapping) * 0.08e-9
        size, codes = lists.ntotal / lists.nlist, getattr(lists, "M", 0)
        self._setup_seconds += codes * 5e-8
        self._list_seconds = 1e-7 + codes * (size * 0.032e-9 + (2e-8 if lists.by_residual else 0))
        self._list_seconds += 0 if codes else size * (2e-9 + lists.d * 0.1e-9)

    @classmethod
    def build(cls, points: Singles, kernel: Kernel, variant: str, codec: Codec) -> Self:
        size, dim = points.shape
        nlist = max(round(math.sqrt(size)), 1)
        sample = training_sample(points, nlist)
        if variant == "fine" and dim <= _UNCODED_DIM:
            index = faiss.index_factory(dim, f"IVF{nlist},{codec}", FAISS_METRICS[kernel])
            return cls._filled(index, [index.cp], sample, points)
        fine = variant == "fine" or dim <= _UNCODED_DIM
        transform = None if fine or kernel == "ip" else _principal_components(sample)
        dim = transform.d_out if transform else dim
        per_code = 1 if dim <= (64 if fine else 32) else 2 if fine or dim <= 192 else 4
        codes = 2 * math.ceil(dim / per_code / 2)
        if codes * per_code != dim:
            transform = faiss.RemapDimensionsTransform(dim, codes * per_code, False)
        recipe = f"IVF{nlist},PQ{codes}x4fs{'r' if fine and kernel != 'ip' else ''}"
        index = faiss.index_factory(codes * per_code, recipe, FAISS_METRICS[kernel])
        clusterings = [index.cp, index.pq.cp]
        index = faiss.IndexPreTransform(transform, index) if transform else index
        return cls._filled(index, clusterings, sample, points)

    @classmethod
    def load(cls, path: Path) -> Self:
        loaded = super().load(path)
        if not loaded._lists.invlists.compute_ntotal():
            mapped.map_blocks(path, loaded._lists)
        return loaded

    @classmethod
    def row_bytes(cls, dim: int, number_bytes: int) -> int:
        return 16 + (number_bytes * dim if dim <= _UNCODED_DIM else min(dim // 2, 32 + dim // 4))

    @property
    def private_bytes(self) -> int:
        lists = self._lists
        tables = 4 * lists.precomputed_table.size() if hasattr(lists, "pq") else 0
        blocks = self.size * (lists.code_size + 8) if self._has_blocks() else 0
        return int(tables + blocks)

    def _has_blocks(self) -> bool:
        """Whether its lists are those of fast scan, in memory."""
        lists = faiss.downcast_InvertedLists(self._lists.invlists)
        return isinstance(lists, faiss.BlockInvertedLists)

    def _write(self, file: IO[bytes]) -> None:
        if not self._has_blocks():
            super()._write(file)
            return
        with mapped.blocks_detached(self._lists) as blocks:
            super()._write(file)
            mapped.append_blocks(file, blocks)

    def needs(self, queries: Singles, truth: Ints, most_seconds: float) -> tuple[Doubles, Doubles]:
        lists = self._lists
        reduced = queries if lists is self.index else self.index.chain.at(0).apply(queries)
        widths = self._widths(reduced, truth)
        # Narrower searches meet fewer rivals, so one wide search bounds the depth for them all.
        width = int(np.quantile(widths, 0.999))
        depth = min(max(8 * truth.shape[1], 512), lists.ntotal)
        depths = self.depths(queries, truth, depth, width)
        # Codes rank the neighbours of some queries poorly, and only those pay for a deeper look.
        deeper = min(_DEEPER * depth, lists.ntotal, _DEEPEST)
        lacking = np.flatnonzero(np.isinf(depths).mean(axis=1) > 0.01)
        if len(lacking) and deeper > depth and self.seconds(deeper, width) < most_seconds:
            depths[lacking] = self.depths(queries[lacking], truth[lacking], deeper, width)
        return widths, depths


def training_sample(points: Singles, nlist: int) -> Singles:
    count = min(len(points), max(nlist * _TRAINING_POINTS_PER_LIST, 4096))
    return points[np.sort(np.random.default_rng(0).choice(len(points), count, replace=False))]


def _principal_components(sample: Singles) -> Any:
    """A projection to far fewer dimensions, if one keeps nearly all of the variance."""
    dim = sample.shape[1]
    if not 96 <= dim <= 2048:
        return None
    sample = sample[:: math.ceil(len(sample) / 8192)]
    mean = sample.mean(axis=0)
    centred = sample - mean
    variances, axes = np.linalg.eigh(centred.T @ centred)
    kept = np.cumsum(variances[::-1], dtype=float)
    sizes = [n for n in _PCA_SIZES if 3 * n <= dim and kept[n - 1] >= _PCA_KEEPS * kept[-1]]
    if not sizes:
        return None
    size = sizes[0]
    # A random rotation spreads the variance evenly over the codes.
    rotation = np.linalg.qr(np.random.default_rng(0).normal(size=(size, size)))[0]
    matrix = (rotation @ axes[:, -size:].T).astype(np.float32)
    transform = faiss.LinearTransform(dim, size, True)
    faiss.copy_array_to_vector(matrix.ravel(), transform.A)
    faiss.copy_array_to_vector(-matrix @ mean, transform.b)
    transform.is_trained = True
    return transform
