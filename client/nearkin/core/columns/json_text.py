"""The text of JSON cells. Each function raises `ValueError`, with the reason, for a bad value."""

import json
import math
from typing import Any

from nearkin.core import limits

_TOO_DEEP = f"it is nested more than {limits.JSON_DEPTH} deep"


def check(text: str) -> None:
    """Refuse text that is not JSON, or that another parser would read as a different value."""
    if len(text) > limits.JSON_LENGTH:
        raise ValueError(f"it has {len(text):,} characters, above {limits.JSON_LENGTH:,}")
    try:
        value = _DECODER.decode(text)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    if value is None:
        raise ValueError("a cell with no value must be sent as a gap")
    if text.count("[") + text.count("{") > limits.JSON_DEPTH:
        _check_depth(value)
    try:
        (write(value) if "\\u" in text else text).encode()
    except UnicodeEncodeError:
        raise ValueError("it has a lone surrogate, which is not valid text") from None


def write(value: Any) -> str:
    """The text of a value that is made of JSON's own types."""
    return _ENCODER.encode(value)


def check_level(depth: int) -> None:
    """Refuse a list or an object that lies within this many others."""
    if depth >= limits.JSON_DEPTH:
        raise ValueError(_TOO_DEEP)


def _check_depth(value: Any, depth: int = 0) -> None:
    if isinstance(value, dict | list):
        check_level(depth)
        for item in value.values() if isinstance(value, dict) else value:
            _check_depth(item, depth + 1)


def _integer(text: str) -> int:
    if len(text) > 20 or not -(2**63) <= int(text) < 2**63:
        raise ValueError(f"{text[:40]} is outside signed 64 bits")
    return int(text)


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text[:40]} is not a finite number")
    return number


_DECODER = json.JSONDecoder(parse_int=_integer, parse_float=_finite, parse_constant=_finite)
_ENCODER = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"))
