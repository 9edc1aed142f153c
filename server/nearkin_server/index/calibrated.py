"""An approximate index, with what was measured about it when it was built."""

import math
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin_server import workers
from nearkin_server.arrays import Doubles, Ints
from nearkin_server.index.allowed import Allowed
from nearkin_server.index.copies import Copies, CopyGroups
from nearkin_server.index.kinds import EFFORT_GRID, Index
from nearkin_server.index.mapped import save_arrays
from nearkin_server.index.top_k import Found, nearest_of
from nearkin_server.lazy import cached_property
from nearkin_server.space.transform import IndexTransform
from nearkin_server.space.vectors import Queries

#: The values of k at which an index is timed.
TIMED_K = (1, 10, 100)
#: The ranks at which calibration keeps the distance of the true neighbour.
KEPT_RANKS = np.union1d(np.arange(1, 17), EFFORT_GRID[::3])
_CANDIDATES_AT_ONCE = 1 << 18
# A lone search this short is not worth the bookkeeping of chunks.
_BRIEF_SECONDS = 2e-4


class Family(IntEnum):
    """The kinds of queries that an index is calibrated on. Saved indexes hold these numbers."""

    HELD_OUT = 0
    #: Real queries that earlier indexes of the collection met.
    REMEMBERED = 1
    MEAN_OF_2 = 2
    MEAN_OF_3 = 3
    MEAN_OF_8 = 4
    MEAN_OF_30 = 5
    DIFFERENCE_OF_MEANS = 6


class Sample(NamedTuple):
    """Calibration queries, and what an index needs to find each of their true neighbours.

    Recall at any k and effort can be read off this without searching again.
    """

    families: NDArray[np.uint8]
    #: How far each query is from the centre of the rows; see `IndexTransform.offsets`.
    offsets: Doubles
    #: The distance of the true neighbour at each of `KEPT_RANKS`, and of the last one.
    distances: Doubles
    #: The least width and depth, of shape (queries, neighbours), as places on `EFFORT_GRID`.
    widths: NDArray[np.uint8]
    depths: NDArray[np.uint8]


class Effort(NamedTuple):
    """One way to search one of a segment's indexes."""

    #: Its position among the segment's indexes.
    index_number: int
    depth: int
    width: int
    #: About what one query costs.
    seconds: float


@dataclass(eq=False)
class CalibratedIndex:
    """Turns an index's proposals into neighbours, and knows what that costs and misses.

    `Calibrator` makes it. Once it is complete it never changes, and any thread may search it.
    """

    index: Index
    transform: IndexTransform
    #: The row at each position of the index, then -1 for padding to read; None if the index
    #: returns the rows themselves.
    rows: Ints | None
    #: For each row, the first that equals it; None if the index holds every row.
    originals: Ints | None
    #: From many queries with few neighbours, to few queries with many.
    samples: list[Sample]
    #: Measured over modelled time, at each of `TIMED_K`.
    cost_correction: Doubles = field(default_factory=lambda: np.ones(len(TIMED_K)))
    #: Rows that the index cannot find even by their own vectors. Every search scores them.
    outliers: Ints = field(default_factory=lambda: np.empty(0, np.int64))

    def arrays(self) -> dict[str, Any]:
        """All that `from_arrays` needs beside the index and the rows."""
        arrays = {
            "cost_correction": self.cost_correction,
            "outliers": self.outliers,
            "samples": np.array(len(self.samples)),
        }
        if self.rows is not None:
            arrays["rows"] = self.rows
        if self.originals is not None:
            arrays["originals"] = self.originals
        for number, sample in enumerate(self.samples):
            arrays |= {f"{number}.{name}": array for name, array in sample._asdict().items()}
        return arrays

    @classmethod
    def from_arrays(cls, index: Index, transform: IndexTransform, arrays: Any) -> "CalibratedIndex":
        samples = [
            Sample(*(arrays[f"{number}.{name}"] for name in Sample._fields))
            for number in range(int(arrays["samples"]))
        ]
        rows, originals = arrays.get("rows"), arrays.get("originals")
        correction, outliers = arrays["cost_correction"], arrays["outliers"]
        return cls(index, transform, rows, originals, samples, correction, outliers)

    def save(self, index_path: Path, tuning_path: Path) -> None:
        self.index.save(index_path)
        save_arrays(tuning_path, self.arrays())

    @property
    def private_bytes(self) -> int:
        """As `Index.private_bytes`. Its own arrays are mapped, but not the groups of copies."""
        return self.index.private_bytes + (0 if self.originals is None else self.originals.nbytes)

    def sample_for(self, k: int) -> Sample | None:
        """The largest sample that knows k neighbours of each query."""
        return next((sample for sample in self.samples if sample.widths.shape[1] >= k), None)

    def seconds(self, k: int, depth: Any, width: Any) -> Any:
        """What one query costs, with the scoring of its candidates, for numbers or arrays."""
        modelled = self.index.seconds(depth, width) + depth * self.transform.vectors.pair_seconds
        return modelled * np.interp(math.log(k), np.log(TIMED_K), self.cost_correction)

    def nearest(
        self, queries: Queries, k: int, allowed: Allowed, effort: Effort, trusted: int | None = None
    ) -> Found:
        """A query with fewer than k allowed rows among its first `trusted` ends in padding.

        The index is not told of the mask: beyond the number of rows that it was calibrated for,
        what it returns has no known recall, however well it matches.
        """
        if queries.size == 1 and effort.seconds < _BRIEF_SECONDS:
            return self._search(queries, k, allowed, effort, trusted)
        parts = workers.in_chunks(
            lambda chunk: self._search(queries.take(chunk), k, allowed, effort, trusted),
            queries.size,
            queries.size * effort.seconds,
            most=_CANDIDATES_AT_ONCE // effort.depth + 1,
        )
        return Found.stack(parts)

    def _search(
        self, queries: Queries, k: int, allowed: Allowed, effort: Effort, trusted: int | None
    ) -> Found:
        copies = None if self.originals is None else self._copies(allowed)
        outliers = self.outliers
        positions = self.index.search(self.transform.queries(queries), effort.depth, effort.width)
        rows = positions if self.rows is None else self.rows.take(positions)
        if len(outliers):
            rows = np.concatenate([outliers[None].repeat(len(rows), axis=0), rows], axis=1)
        if allowed.share < 1:
            passes = (copies or allowed).allows(rows) & (rows >= 0)
            if trusted is not None:
                first = passes[:, len(outliers) : len(outliers) + trusted]
                passes &= first.sum(axis=1, keepdims=True) >= k
            rows = np.where(passes, rows, -1)
        found = nearest_of(self.transform.vectors, queries, rows, k)
        return copies.expand(found) if copies else found

    @cached_property
    def _copy_groups(self) -> CopyGroups:
        assert self.originals is not None
        workers.leave_event_loop()
        return CopyGroups(self.originals)

    def _copies(self, allowed: Allowed) -> Copies:
        if Copies not in allowed.derived:
            allowed.derived[Copies] = Copies(self._copy_groups, allowed)
        copies: Copies = allowed.derived[Copies]
        return copies
