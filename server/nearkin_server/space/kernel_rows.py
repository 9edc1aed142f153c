"""A segment's rows, in the form that the metrics' fast kernels take them."""

from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np

from nearkin.core.vectors import Floats, Numbers
from nearkin_server.arrays import Ints, Singles
from nearkin_server.faiss_loader import faiss
from nearkin_server.space.vector_types import Widen

#: So many numbers stay in the processor's cache between two passes.
NUMBERS_PER_BLOCK = 1 << 16

_pointer = faiss.swig_ptr
_WIDENED_AT_ONCE = 1 << 16
_IN_ORDER = np.arange(_WIDENED_AT_ONCE)


class KernelRows:
    """Float32 rows or packed bits, which kernels read where they lie. Any thread may use it."""

    def __init__(self, values: Numbers, factors: Singles | None) -> None:
        self._values = values
        self._address = _pointer(values)
        #: What the metric has worked out about each row, if anything.
        self.factors = factors

    def take(self, rows: Ints) -> Numbers:
        return self._values.take(rows, axis=0)

    def measure(self, kernel: Any, queries: Floats, rows: Ints) -> Singles:
        """Run one of Faiss's kernels for chosen rows. For row -1 they give the worst value."""
        result, dim = np.empty(rows.shape, np.float32), queries.shape[1]
        kernel(_pointer(result), _pointer(queries), self._address, _pointer(rows), dim, *rows.shape)
        return result


class NarrowRows(KernelRows):
    """Faiss has no kernel for chosen narrow rows, so these are widened a block at a time."""

    def __init__(self, values: Numbers, factors: Singles | None, widen: Widen) -> None:
        super().__init__(values, factors)
        self._widen = widen
        self._in_order = _pointer(_IN_ORDER)

    def take(self, rows: Ints) -> Numbers:
        values = self._values.take(rows, axis=0)
        result = np.empty(values.shape, np.float32)
        self._widen(result, values)
        return result

    def measure(self, kernel: Any, queries: Floats, rows: Ints) -> Singles:
        result, dim = np.empty(rows.shape, np.float32), queries.shape[1]
        has_padding = rows.size > 0 and rows.item(rows.argmin()) < 0
        if rows.size * dim <= _WIDENED_AT_ONCE and not has_padding:  # as for most lone queries
            wide = self.take(rows)
            inputs = _pointer(queries), _pointer(wide), self._in_order
            kernel(_pointer(result), *inputs, dim, *rows.shape)
            return result
        # Fresh memory for each block would cost more in page faults than all the rest.
        room = min(max(_WIDENED_AT_ONCE // dim, 1), rows.size), dim
        narrow, wide = np.empty(room, self._values.dtype), np.empty(room, np.float32)
        address, order = _pointer(wide), self._in_order
        for block in blocks(rows, dim, _WIDENED_AT_ONCE):
            own = result[block]
            chosen = rows[block].ravel()
            if has_padding:  # Under a filter most rows can be padding, which is not worth widening.
                real, places = (chosen >= 0).nonzero()[0], np.full(len(chosen), -1)
                places[real] = _IN_ORDER[: len(real)]
                chosen, order = chosen.take(real), _pointer(places)
            count = len(chosen)
            self._widen(wide[:count], self._values.take(chosen, 0, narrow[:count], "clip"))
            kernel(_pointer(own), _pointer(queries[block[0]]), address, order, dim, *own.shape)
        return result


def blocks(rows: Ints, dim: int, numbers: int = NUMBERS_PER_BLOCK) -> Iterator[tuple[slice, slice]]:
    """Cut a table of each query's rows into contiguous parts that have so many numbers."""
    pairs = max(numbers // dim, 1)
    step = max(pairs // max(rows.shape[1], 1), 1)
    for first, start in product(range(0, len(rows), step), range(0, rows.shape[1], pairs)):
        yield slice(first, first + step), slice(start, start + pairs)
