"""Graph indexes: slow to build, and often the fastest to search. Width is the beam's size."""

import importlib.util
from abc import abstractmethod
from pathlib import Path
from typing import Any, ClassVar, Self

import faiss
import numpy as np

from nearkin_server.arrays import Doubles, Ints, Singles
from nearkin_server.index.kinds import EFFORT_GRID, FAISS_METRICS, FaissIndex, Index
from nearkin_server.space.metrics import Kernel
from nearkin_server.space.vector_types import Codec

_ENOUGH_RECALL = 0.998


class Graph(Index):
    """An index that walks from row to nearer row, and so finds only what a link leads to."""

    can_lose_any_row = True

    @abstractmethod
    def _step_seconds(self) -> float:
        """The cost of one more unit of width."""

    def seconds(self, depth: Any, width: Any) -> Any:
        return (np.maximum(depth, width) + 8) * self._step_seconds()

    def needs(self, queries: Singles, truth: Ints, most_seconds: float) -> tuple[Doubles, Doubles]:
        count, k = truth.shape
        widths, depths = np.full(truth.shape, np.inf), np.full(truth.shape, np.inf)
        pending, width = np.arange(count), 0
        worthwhile = (self.seconds(0, EFFORT_GRID) <= most_seconds) & (512 + 2 * k >= EFFORT_GRID)
        for wider in EFFORT_GRID[worthwhile & (k // 8 <= EFFORT_GRID)].tolist():
            # Wide searches are dear, so they are tried in longer steps.
            step = 1.3 if wider >= 128 or k > 64 else 1.13 if wider >= 40 else 1
            if wider < step * width:
                continue
            width = wider
            met = self.depths(queries[pending], truth[pending], width, width)
            widths[pending] = np.where(met < np.inf, np.minimum(widths[pending], width), np.inf)
            depths[pending] = met
            pending = pending[np.isinf(met).any(axis=1)]
            found = np.isfinite(widths)
            if min(found.mean(), found[:, 0].mean()) >= _ENOUGH_RECALL:
                break
        return widths, depths


class Hnsw(Graph, FaissIndex):
    """Faiss's HNSW, over a copy of the rows. It is the only index that can serve l1."""

    kind = "hnsw"
    kernels: ClassVar[tuple[Kernel, ...]] = ("l2", "l1", "ip")
    links = 16

    @classmethod
    def build(cls, points: Singles, kernel: Kernel, variant: str, codec: Codec) -> Self:
        # Faiss cannot measure l1 on codes. Rows that are near under l2 are good candidates for it.
        metric = FAISS_METRICS["l2" if kernel == "l1" and codec != "Flat" else kernel]
        index = faiss.index_factory(points.shape[1], f"HNSW{cls.links},{codec}", metric)
        index.train(points)
        return cls._filled(index, points)

    @classmethod
    def _filled(cls, index: Any, points: Singles) -> Self:
        index.hnsw.efConstruction = 80
        index.add(points)
        return cls(index)

    @classmethod
    def row_bytes(cls, dim: int, number_bytes: int) -> int:
        return number_bytes * dim + 160

    @property
    def private_bytes(self) -> int:
        return 12 * self.size  # Faiss does not map each node's level and the place of its links.

    def search(self, queries: Singles, depth: int, width: int) -> Ints:
        parameters = faiss.SearchParametersHNSW()
        parameters.efSearch = max(width, depth)
        return self._search(queries, depth, parameters)

    def _step_seconds(self) -> float:
        return float(8e-7 + self.index.d * 4e-9)


class Pipnn(Graph, FaissIndex):
    """Faiss's PiPNN graph, over 8-bit codes."""

    kind = "pipnn"
    kernels = ("l2", "ip")

    @classmethod
    def build(cls, points: Singles, kernel: Kernel, variant: str, codec: Codec) -> Self:
        index = faiss.index_factory(points.shape[1], "PiPNN48,SQ8", FAISS_METRICS[kernel])
        index.train(points)
        index.add(points)
        return cls(index)

    @classmethod
    def row_bytes(cls, dim: int, number_bytes: int) -> int:
        return dim + 208

    @property
    def private_bytes(self) -> int:
        return 0

    def extend(self, points: Singles, kernel: Kernel) -> Self:
        return self.build(points, kernel, "", "Flat")  # it takes a single `add`

    def search(self, queries: Singles, depth: int, width: int) -> Ints:
        parameters = faiss.SearchParametersPiPNN()
        parameters.search_L = max(width, depth)
        return self._search(queries, depth, parameters)

    def _step_seconds(self) -> float:
        return float(8e-7 + self.index.d * 2e-9)


class Symphony(Graph):
    """SymphonyQG, from rabitqlib: each node holds codes of its neighbours, to scan with SIMD."""

    kind = "symphonyqg"
    kernels = ("l2", "ip")
    is_mapped = False
    least_dim = 64

    def __init__(self, index: Any, file_bytes: int = 0) -> None:
        self._index = index
        self._file_bytes = file_bytes

    @staticmethod
    def is_available() -> bool:
        supported = {"AVX2", "NEON", "ASIMD"} & set(faiss.supported_instruction_sets())
        return bool(supported and importlib.util.find_spec("rabitqlib"))

    @classmethod
    def build(cls, points: Singles, kernel: Kernel, variant: str, codec: Codec) -> Self:
        from rabitqlib import SymqgIndex

        # Long vectors are searched faster as 8-bit codes, which take fewer reads of memory.
        dim = points.shape[1]
        bits: Any = 8 if dim >= 256 else 32
        index = SymqgIndex(dim, nbits=bits, metric="ip" if kernel == "ip" else "l2", seed=0)
        index.add(points, num_threads=faiss.omp_get_max_threads())
        return cls(index)

    @classmethod
    def load(cls, path: Path) -> Self:
        if not cls.is_available():  # The file would load, and then fail each search.
            raise ValueError(f"{path.name} needs rabitqlib, and a processor with AVX2 or NEON")
        from rabitqlib import SymqgIndex

        return cls(SymqgIndex.load(path), path.stat().st_size)

    @classmethod
    def row_bytes(cls, dim: int, number_bytes: int) -> int:
        return 8 * dim + 640

    @property
    def size(self) -> int:
        return int(self._index.num_points)

    @property
    def private_bytes(self) -> int:
        return self._file_bytes

    def save(self, path: Path) -> None:
        self._index.save(path)

    def extend(self, points: Singles, kernel: Kernel) -> Self:
        self._index = None  # it takes a single `add`, and two of them are large
        return self.build(points, kernel, "", "Flat")

    def search(self, queries: Singles, depth: int, width: int) -> Ints:
        try:
            found: Ints = self._index.search(queries, depth, max(width, depth))[0]
        except ValueError:  # a coordinate is beyond its range, so exact search must answer
            return np.full((len(queries), depth), -1)
        return found

    def _step_seconds(self) -> float:
        return float(3e-7 + self._index.dim * 1e-9)
