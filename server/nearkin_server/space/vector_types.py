"""The types that vectors are stored in. `nearkin.core.vectors` has their names and limits."""

from typing import Any, NamedTuple

import numpy as np

from nearkin.core.vectors import FLOAT32, FLOAT64


class VectorType(NamedTuple):
    """What searching needs to know about one way of storing numbers."""

    #: Whether Faiss's kernels and indexes take it as it is.
    is_native: bool
    #: The cost of one number of a row that is not in the processor's cache.
    number_seconds: float


VECTOR_TYPES: dict[np.dtype[Any], VectorType] = {
    FLOAT32: VectorType(is_native=True, number_seconds=0.55e-9),
    FLOAT64: VectorType(is_native=False, number_seconds=2.5e-9),
}
