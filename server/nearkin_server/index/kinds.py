"""The interface of approximate indexes, and what Faiss's have in common."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import IO, Any, ClassVar, Self

import faiss
import numpy as np
from numpy.typing import NDArray

from nearkin_server import workers
from nearkin_server.arrays import Doubles, Ints, Singles
from nearkin_server.space.metrics import Kernel
from nearkin_server.space.vector_types import Codec

#: The widths and depths that tuning tells apart.
EFFORT_GRID: Ints = np.unique(np.round(1.07 ** np.arange(144)).astype(np.int64))

FAISS_METRICS: dict[Kernel, int] = {
    "l2": faiss.METRIC_L2,
    "l1": faiss.METRIC_L1,
    "ip": faiss.METRIC_INNER_PRODUCT,
}


class Index(ABC):
    """Proposes near points, which it knows by their position.

    Two numbers set the effort of a search: its width is how far it explores, and its depth is
    how many candidates it returns to be ranked exactly.
    """

    kind: ClassVar[str]
    #: Faiss accepts other pairs of index and kernel, and then aborts or answers wrongly.
    kernels: ClassVar[tuple[Kernel, ...]]
    #: The ways in which it can be built, with the one to try first in front.
    variants: ClassVar[tuple[str, ...]] = ("",)
    #: Whether a row can be out of its reach although it is not far from the centre.
    can_lose_any_row: ClassVar[bool] = False
    #: Whether `load` maps its file, so that processes share one copy.
    is_mapped: ClassVar[bool] = True
    #: Whether it orders its candidates by their true distances.
    ranks_exactly: ClassVar[bool] = False

    @classmethod
    @abstractmethod
    def build(cls, points: Singles, kernel: Kernel, variant: str, codec: Codec) -> Self:
        """An index that keeps whole points does so in `codec`, at the size of the stored rows."""

    @classmethod
    @abstractmethod
    def load(cls, path: Path) -> Self: ...

    @classmethod
    @abstractmethod
    def row_bytes(cls, dim: int, number_bytes: int) -> int:
        """About how much memory it takes for each point, under a codec of this size."""

    @property
    @abstractmethod
    def size(self) -> int:
        """The number of points."""

    @property
    @abstractmethod
    def private_bytes(self) -> int:
        """About how much memory it takes, once loaded, that other processes cannot share."""

    @abstractmethod
    def save(self, path: Path) -> None: ...

    @abstractmethod
    def extend(self, points: Singles, kernel: Kernel) -> Self:
        """An index of `points`, which start with those that this one holds. It may be this one."""

    @abstractmethod
    def search(self, queries: Singles, depth: int, width: int) -> Ints:
        """Positions of shape (queries, depth), best first, padded with -1."""

    @abstractmethod
    def needs(self, queries: Singles, truth: Ints, most_seconds: float) -> tuple[Doubles, Doubles]:
        """The least width and the least depth that find each true neighbour; infinite if none.

        A search that would cost a query more than `most_seconds` need not be tried.
        """

    @abstractmethod
    def seconds(self, depth: Any, width: Any) -> Any:
        """A model of what one query costs, for numbers or arrays."""

    def relabel(self, labels: Ints) -> bool:
        """Make searches return these labels in place of positions, if it can."""
        return False

    def depths(self, queries: Singles, truth: Ints, depth: int, width: int) -> Doubles:
        """The place of each true neighbour among the candidates of one search; infinite if none."""
        parts = workers.in_chunks(
            lambda chunk: _depths_of(truth[chunk], self.search(queries[chunk], depth, width)),
            len(queries),
            len(queries) * self.seconds(depth, width),
            most=256,
        )
        return np.concatenate(parts)


class FaissIndex(Index):
    """An index that Faiss holds, saves and searches."""

    score_type: ClassVar[type[np.number[Any]]] = np.float32

    def __init__(self, index: Any) -> None:
        self.index = index

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.index,)

    @classmethod
    def load(cls, path: Path) -> Self:
        return cls(faiss.read_index(str(path), faiss.IO_FLAG_MMAP_IFC))

    @property
    def size(self) -> int:
        return int(self.index.ntotal)

    def save(self, path: Path) -> None:
        # Given a path, Faiss does not report a failed write.
        with path.open("wb") as file:
            self._write(file)

    def _write(self, file: IO[bytes]) -> None:
        faiss.write_index(self.index, faiss.PyCallbackIOWriter(file.write))

    def extend(self, points: Singles, kernel: Kernel) -> Self:
        self.index.add(points[self.index.ntotal :])
        return self

    def _search(self, queries: Singles, depth: int, parameters: Any) -> Ints:
        count, pointer = len(queries), faiss.swig_ptr
        scores, found = (
            np.empty((count, depth), self.score_type),
            np.empty((count, depth), np.int64),
        )
        self.index.search_c(
            count, pointer(queries), depth, pointer(scores), pointer(found), parameters
        )
        return found


def _depths_of(truth: Ints, candidates: Ints) -> Doubles:
    """How many of each query's candidates it takes to include each of its true neighbours."""
    depth = candidates.shape[1]
    span = max(truth.max(), candidates.max()) + 2
    shift = np.arange(len(truth))[:, None] * span + 1
    # One sort of (query, position, place) makes all the queries searchable at once.
    keys: NDArray[Any] = np.sort((candidates + shift) * depth + np.arange(depth), axis=1).ravel()
    wanted = truth + shift
    met = keys.take(np.searchsorted(keys, wanted * depth), mode="clip")
    return np.where(met // depth == wanted, met % depth + 1, np.inf)
