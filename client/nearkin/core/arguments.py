"""Checking the plain arguments that users pass."""

import operator
from typing import Any

import numpy as np

from nearkin.core import limits
from nearkin.errors import InvalidArgument


def text(what: str, value: object) -> str:
    if not isinstance(value, str):
        raise InvalidArgument(f"{what} must be a string, not {limits.quoted(value)}")
    return limits.check_name(what, value)


def integer(what: str, value: Any, most: int) -> int:
    try:
        return limits.check(what, operator.index(value), most, 1)
    except TypeError:
        raise InvalidArgument(f"{what} must be an integer, not {limits.quoted(value)}") from None


def number(what: str, value: object) -> float:
    if not isinstance(value, int | float | np.integer | np.floating):
        raise InvalidArgument(f"{what} must be a number, not {limits.quoted(value)}")
    return float(value)


def flag(what: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise InvalidArgument(f"{what} must be True or False, not {limits.quoted(value)}")
    return bool(value)
