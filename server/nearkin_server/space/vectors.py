"""Stored vectors and queries, and the distances between them that users see."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin.core.schema import MetricName
from nearkin.core.vectors import Floats
from nearkin_server.arrays import Doubles, Ints, Mask
from nearkin_server.space.metrics import METRICS, NUMBERS_PER_BLOCK
from nearkin_server.space.vector_types import VECTOR_TYPES


class Queries(NamedTuple):
    """Checked queries, in the space that is searched."""

    values: Floats
    lengths: Doubles
    #: What the metric's float32 kernel takes, such as their directions.
    for_kernel: Floats

    @classmethod
    def of(cls, values: Floats, lengths: Doubles, metric: MetricName) -> "Queries":
        return cls(values, lengths, METRICS[metric].kernel_queries(values, lengths))

    @classmethod
    def join(cls, parts: Sequence["Queries"]) -> "Queries":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    @property
    def size(self) -> int:
        return len(self.values)

    def take(self, rows: slice | NDArray[Any]) -> "Queries":
        values = self.values[rows]
        for_kernel = values if self.for_kernel is self.values else self.for_kernel[rows]
        return Queries(values, self.lengths[rows], for_kernel)


class Vectors:
    """The rows of one segment, in the space that is searched. Any thread may read them."""

    def __init__(self, values: Floats, lengths: Doubles, metric: MetricName) -> None:
        self.values = values
        self.lengths = lengths
        self.metric = METRICS[metric]
        self.type = VECTOR_TYPES[values.dtype]
        self.size: int = values.shape[0]
        self.dim: int = values.shape[1]
        is_native = self.type.is_native
        self._kernel_rows = self.metric.kernel_rows(values, lengths) if is_native else None
        #: Whether distances are measured in float32, where that is precise enough.
        self.is_fast = self._kernel_rows is not None
        #: The cost of one distance to a row that is not in the processor's cache.
        self.pair_seconds: float = 4e-8 + self.dim * self.type.number_seconds

    def as_queries(self, rows: slice | Ints) -> Queries:
        return Queries.of(self.values[rows], self.lengths[rows], self.metric.name)

    def distances(self, queries: Queries, rows: Ints) -> Doubles:
        """From each query to each of its rows, of shape (queries, candidates)."""
        if self._kernel_rows is None:
            return self._refine(np.full(rows.shape, np.inf), rows >= 0, queries, rows)
        result, imprecise = self.metric.fast(queries.for_kernel, self._kernel_rows, rows)
        return result if imprecise is None else self._refine(result, imprecise, queries, rows)

    def _refine(self, result: Doubles, pairs: Mask, queries: Queries, rows: Ints) -> Doubles:
        """Measure some of the pairs in float64."""
        which, columns = pairs.nonzero()
        if len(which) == 1 and self.metric.is_distance:
            # Most often this is a stored row that has found itself.
            query, column = which.item(), columns.item()
            if queries.values[query].tobytes() == self.values[rows[query, column]].tobytes():
                result[query, column] = 0
                return result
        step = max(NUMBERS_PER_BLOCK // self.dim, 1)
        for start in range(0, len(which), step):
            block = which[start : start + step], columns[start : start + step]
            left = queries.values[block[0]].astype(np.float64, copy=False)
            right = self.values[rows[block]].astype(np.float64, copy=False)
            result[block] = self.metric.paired(left, right)
        return result
