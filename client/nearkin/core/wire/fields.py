"""Protobuf's repeated and optional fields."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

# Protobuf keeps the interpreter's lock while it converts values, and would stall a server's loop.
_VALUES_AT_ONCE = 8192


def extend(repeated: Any, values: NDArray[Any]) -> None:
    for start in range(0, len(values), _VALUES_AT_ONCE):
        repeated.extend(values[start : start + _VALUES_AT_ONCE].tolist())


def as_array(repeated: Any, dtype: np.dtype[Any]) -> NDArray[Any]:
    array = np.empty(len(repeated), dtype)
    for start in range(0, len(array), _VALUES_AT_ONCE):
        array[start : start + _VALUES_AT_ONCE] = repeated[start : start + _VALUES_AT_ONCE]
    return array


def optional(message: Any, field: str, default: Any = None) -> Any:
    return getattr(message, field) if message.HasField(field) else default
