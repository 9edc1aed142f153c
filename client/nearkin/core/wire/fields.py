"""Protobuf's repeated and optional fields."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

# Protobuf keeps the interpreter's lock while it converts values, and would stall a server's loop.
_VALUES_AT_ONCE = 8192
_LENGTH_DELIMITED = 2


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


def field_prefix(number: int, size: int) -> bytes:
    """What protobuf writes before a field of this many bytes: its tag and its size, as varints."""
    encoded = bytearray()
    for value in (number << 3 | _LENGTH_DELIMITED, size):
        while value > 0x7F:
            encoded.append(value & 0x7F | 0x80)
            value >>= 7
        encoded.append(value)
    return bytes(encoded)
