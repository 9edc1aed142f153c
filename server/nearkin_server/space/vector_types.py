"""The types that vectors are stored in. `nearkin.core.vectors` has their names and limits."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np

from nearkin.core.vectors import FLOAT16, FLOAT32, FLOAT64, INT8, UINT8, Numbers
from nearkin_server.arrays import Singles
from nearkin_server.faiss_loader import faiss

#: How an index that keeps whole rows stores them, in the words of Faiss's index factory.
Codec = Literal["Flat", "SQfp16", "SQ8"]
#: Fills a float32 array from narrow rows of the same shape. Both are contiguous.
Widen = Callable[[Singles, Numbers], None]


class VectorType(NamedTuple):
    """What searching needs to know about one way of storing numbers."""

    #: Whether the metric's fast kernel takes it as it is.
    is_native: bool
    #: The cost of one number of a row that is not in the processor's cache.
    number_seconds: float
    #: Only a narrow type has this.
    widen: Widen | None = None
    codec: Codec = "Flat"
    #: The size of one number under that codec.
    codec_bytes: int = 4
    #: Indexes take rows up to this length without scaling them.
    longest_indexed: float = 2**30


def _from_float16(result: Singles, values: Numbers) -> None:
    """NumPy converts one number at a time, and takes thirty times as long."""
    faiss.fp16_to_fp32(values.size, faiss.swig_ptr(values.view(np.uint16)), faiss.swig_ptr(result))


# A narrow row is less to fetch, and must then be widened, so it costs what one of float32 does.
_NUMBER_SECONDS = 0.55e-9
# Faiss's "direct" 8-bit codecs would round the queries too, so these learn a range instead.
_BYTES = VectorType(False, _NUMBER_SECONDS, np.copyto, codec="SQ8", codec_bytes=1)

VECTOR_TYPES: dict[np.dtype[Any], VectorType] = {
    FLOAT32: VectorType(is_native=True, number_seconds=_NUMBER_SECONDS),
    FLOAT64: VectorType(is_native=False, number_seconds=2.5e-9),
    # A row that is centred must still be within the range of float16.
    FLOAT16: VectorType(False, _NUMBER_SECONDS, _from_float16, "SQfp16", 2, longest_indexed=2**14),
    INT8: _BYTES,
    UINT8: _BYTES,
}
#: Packed bits, where a number is a byte of them.
BITS = VectorType(is_native=True, number_seconds=0.5e-9, codec_bytes=1)
