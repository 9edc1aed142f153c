"""Stored vectors and queries, and the distances between them that users see."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin.core.schema import MetricName, Settings
from nearkin.core.vectors import FLOAT32, Floats, Numbers, lengths
from nearkin.scale import Scale
from nearkin_server.arrays import Doubles, Ints, Mask, Singles
from nearkin_server.space.kernel_rows import NUMBERS_PER_BLOCK, KernelRows, NarrowRows
from nearkin_server.space.metrics import METRICS
from nearkin_server.space.vector_types import BITS, VECTOR_TYPES, Widen

# What applying a scale adds to the cost of one number.
_SCALE_SECONDS = 1.5e-9


class Queries(NamedTuple):
    """Checked queries, in the space that is searched: floats, or packed bits."""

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
    """The rows of one segment, in the space that is searched. Any thread may read them.

    Narrow rows stay as they were written. Those that a search needs are widened to float32, and
    scaled, a block at a time.
    """

    def __init__(
        self, values: Numbers, lengths: Doubles, metric: MetricName, scale: Scale | None = None
    ) -> None:
        """`scale` is one that narrow `values` have yet to get. `lengths` are with it."""
        self.values = values
        self.lengths = lengths
        self.metric = METRICS[metric]
        self.scale = scale
        self.type = BITS if self.metric.kernel == "hamming" else VECTOR_TYPES[values.dtype]
        self.size: int = values.shape[0]
        #: The numbers in a row, which for bits are its bytes.
        self.dim: int = values.shape[1]
        widen = self.type.widen
        self.is_narrow = widen is not None
        #: Whether distances come from the metric's fast kernel, where that is precise enough.
        self.is_fast = (self.type.is_native or self.is_narrow) and self.metric.can_be_fast(lengths)
        self._widen = partial(_scaled, widen, scale) if widen and scale else widen
        self._kernel_rows: KernelRows | None = None
        if self.is_fast:
            factors = self.metric.factors(lengths)
            self._kernel_rows = (
                NarrowRows(values, factors, self._widen)
                if self._widen
                else KernelRows(values, factors)
            )
        #: What scaling adds to the cost of reading a row.
        self.scale_seconds = self.dim * _SCALE_SECONDS if scale else 0
        #: The cost of one distance to a row that is not in the processor's cache.
        self.pair_seconds: float = 4e-8 + self.dim * self.type.number_seconds + self.scale_seconds

    @classmethod
    def of(cls, values: Numbers, lengths: Doubles, settings: Settings) -> "Vectors":
        """From the `Points` of a collection's rows."""
        scale = settings.scale if values.itemsize < FLOAT32.itemsize else None
        return cls(values, lengths, settings.metric, scale)

    @classmethod
    def measured(cls, values: Numbers, settings: Settings) -> "Vectors":
        """As `of`, for rows whose lengths are not at hand."""
        unmeasured = cls.of(values, np.ones(len(values)), settings)
        step = max(NUMBERS_PER_BLOCK // unmeasured.dim, 1)
        parts = (unmeasured.read(slice(at, at + step)) for at in range(0, len(values), step))
        return cls.of(values, np.concatenate([lengths(part) for part in parts]), settings)

    def take(self, rows: Ints) -> "Vectors":
        return Vectors(self.values[rows], self.lengths[rows], self.metric.name, self.scale)

    def read(self, rows: slice | Ints) -> Numbers:
        """Some rows in the form that queries have. Those of a narrow type are a new array."""
        values = self.values[rows] if isinstance(rows, slice) else self.values.take(rows, axis=0)
        if not self._widen:
            return values
        result = np.empty(values.shape, np.float32)
        self._widen(result, np.ascontiguousarray(values))
        return result

    def as_queries(self, rows: slice | Ints) -> Queries:
        return Queries.of(self.read(rows), self.lengths[rows], self.metric.name)

    def distances(self, queries: Queries, rows: Ints) -> Doubles:
        """From each query to each of its rows, of shape (queries, candidates)."""
        if self._kernel_rows is None:
            return self._refine(np.full(rows.shape, np.inf), rows >= 0, queries, rows)
        result, imprecise = self.metric.fast(queries.for_kernel, self._kernel_rows, rows)
        return result if imprecise is None else self._refine(result, imprecise, queries, rows)

    def table(self, queries: Queries, rows: Ints) -> Doubles:
        """From each query to each of the same rows."""
        if self._kernel_rows is not None:
            table = self.metric.fast_table(queries.for_kernel, self._kernel_rows, rows)
            if table is not None:
                return table
        count = len(queries.values)
        return self.distances(queries, rows[None] if count == 1 else np.tile(rows, (count, 1)))

    def _refine(self, result: Doubles, pairs: Mask, queries: Queries, rows: Ints) -> Doubles:
        """Measure some of the pairs in float64."""
        which, columns = pairs.nonzero()
        if len(which) == 1 and self.metric.is_distance:
            # Most often this is a stored row that has found itself.
            query, column = which.item(), columns.item()
            row = rows.item(query, column)
            if queries.values[query].tobytes() == self.read(slice(row, row + 1)).tobytes():
                result[query, column] = 0
                return result
        step = max(NUMBERS_PER_BLOCK // self.dim, 1)
        for start in range(0, len(which), step):
            block = which[start : start + step], columns[start : start + step]
            left = queries.values[block[0]].astype(np.float64, copy=False)
            right = self.read(rows[block]).astype(np.float64, copy=False)
            result[block] = self.metric.paired(left, right)
        return result


def _scaled(widen: Widen, scale: Scale, result: Singles, values: Numbers) -> None:
    widen(result, values)
    rows = result.reshape(-1, result.shape[-1])
    step = max(NUMBERS_PER_BLOCK // rows.shape[1], 1)  # float64 copies stay small
    for start in range(0, len(rows), step):
        rows[start : start + step] = scale.apply(rows[start : start + step])
