"""Inverted lists of 4-bit codes, scanned with SIMD: quick to build, and sound on most data."""

import math
from typing import Any, Self

import faiss
import numpy as np

from nearkin_server.arrays import Doubles, Ints, Singles
from nearkin_server.index.kinds import FAISS_METRICS, FaissIndex
from nearkin_server.space.metrics import Kernel

_TRAINING_POINTS_PER_LIST = 64
_PCA_SIZES = (32, 64, 96, 128, 192, 256)
_PCA_KEEPS = 0.92
_UNCODED_DIM = 16
_DEEPER = 8
_DEEPEST = 8192


class Ivf(FaissIndex):
    """Width is the number of lists probed.

    The "compact" variant drops the dimensions that carry little and codes the rest coarsely. The
    "fine" one keeps them all, and codes each point's offset from the centre of its list; with
    few dimensions, where 4-bit codes cannot tell near rows apart, it keeps the points themselves.
    """

    kind = "ivf"
    kernels = ("l2", "ip")

    def __init__(self, index: Any) -> None:
        super().__init__(index)
        self._lists = lists = faiss.downcast_index(faiss.extract_index_ivf(index))
        mapping = index.d * lists.d if lists.d < index.d else 0
        self._setup_seconds = 5e-6 + (lists.nlist * lists.d + mapping) * 0.08e-9
        size, codes = lists.ntotal / lists.nlist, getattr(lists, "M", 0)
        self._setup_seconds += codes * 5e-8
        self._list_seconds = 1e-7 + codes * (size * 0.032e-9 + (2e-8 if lists.by_residual else 0))
        self._list_seconds += 0 if codes else size * (2e-9 + lists.d * 0.1e-9)

    @classmethod
    def build(cls, points: Singles, kernel: Kernel, variant: str) -> Self:
        size, dim = points.shape
        nlist = max(round(math.sqrt(size)), 1)
        training = min(size, max(nlist * _TRAINING_POINTS_PER_LIST, 4096))
        sample = points[np.sort(np.random.default_rng(0).choice(size, training, replace=False))]
        if variant == "fine" and dim <= _UNCODED_DIM:
            index = faiss.index_factory(dim, f"IVF{nlist},Flat", FAISS_METRICS[kernel])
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
    def _filled(cls, index: Any, clusterings: list[Any], sample: Singles, points: Singles) -> Self:
        for clustering in clusterings:
            clustering.niter = 8
            clustering.min_points_per_centroid = 1  # or it prints warnings
        index.train(sample)
        index.add(points)
        return cls(index)

    @classmethod
    def row_bytes(cls, dim: int) -> int:
        return 16 + (4 * dim if dim <= _UNCODED_DIM else min(dim // 2, 32 + dim // 4))

    def search(self, queries: Singles, depth: int, width: int) -> Ints:
        parameters = faiss.SearchParametersIVF()
        parameters.nprobe = min(width, self._lists.nlist)
        return self._search(queries, depth, parameters)

    def seconds(self, depth: Any, width: Any) -> Any:
        return self._setup_seconds + width * self._list_seconds + depth * 1.5e-7

    def needs(self, queries: Singles, truth: Ints, most_seconds: float) -> tuple[Doubles, Doubles]:
        lists = self._lists
        mapped = queries
        if isinstance(self.index, faiss.IndexPreTransform):
            mapped = self.index.chain.at(0).apply(queries)
        turn = np.argsort(lists.quantizer.search(mapped, lists.nlist)[1])
        widths = np.take_along_axis(turn, self._list_of_each()[truth], axis=1) + 1.0
        # Narrower searches meet fewer rivals, so one wide search bounds the depth for them all.
        width = int(np.quantile(widths, 0.999))
        depth = min(max(8 * truth.shape[1], 512), lists.ntotal)
        depths = self.depths(queries, truth, depth, width)
        # Codes rank the neighbours of some queries poorly, and only those pay for a deeper look.
        deeper = min(_DEEPER * depth, lists.ntotal, _DEEPEST)
        lacking = np.flatnonzero(np.isinf(depths).mean(axis=1) > 0.01)
        if len(lacking) and deeper > depth and self.seconds(deeper, width) < most_seconds:
            depths[lacking] = self.depths(queries[lacking], truth[lacking], deeper, width)
        return widths.astype(np.float64), depths

    def _list_of_each(self) -> Ints:
        lists = self._lists
        result = np.empty(lists.ntotal, np.int64)
        for number in range(lists.nlist):
            if size := lists.invlists.list_size(number):
                result[faiss.rev_swig_ptr(lists.invlists.get_ids(number), size)] = number
        return result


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
