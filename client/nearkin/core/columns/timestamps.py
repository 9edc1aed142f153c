"""Timestamps, which are held as microseconds since 1970 in UTC. A value with no zone is in UTC."""

from datetime import UTC, date, datetime, timedelta
from typing import Any

import numpy as np
from numpy.typing import NDArray

DATETIME = np.dtype("<M8[us]")
#: The length of a timestamp that `to_texts` writes.
TEXT_LENGTH = len("2026-05-01T12:00:00.000000Z")

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_NAIVE_EPOCH = datetime(1970, 1, 1)
_MICROSECOND = timedelta(microseconds=1)


def from_date(value: date) -> int:
    """The timestamp of a `datetime`, or of the start of a day."""
    if not isinstance(value, datetime):
        value = datetime(value.year, value.month, value.day)
    if value.utcoffset() is None:
        value = value.replace(tzinfo=UTC)
    # pandas' subclass subtracts in nanoseconds, which overflow after a few centuries.
    return datetime.__sub__(value, _EPOCH) // _MICROSECOND


#: The years 1 to 9999, which both Python and ISO 8601 can express.
FIRST, LAST = from_date(datetime.min), from_date(datetime.max)


def from_text(text: str) -> int:
    """The timestamp that ISO 8601 text stands for. Any other text raises `ValueError`."""
    time = datetime.fromisoformat(text)
    return (time - (_EPOCH if time.tzinfo else _NAIVE_EPOCH)) // _MICROSECOND


def from_datetime64(times: NDArray[Any]) -> NDArray[np.int64]:
    """Timestamps from times of any unit. One that is too far off comes out above `LAST`."""
    if not np.can_cast(times.dtype, DATETIME):
        return times.astype(DATETIME).view(np.int64)
    # A coarser unit can overflow. Some releases of NumPy then raise, and others wrap round.
    first, last = np.array([FIRST, LAST], DATETIME).astype(times.dtype)
    fits = (first <= times) & (times <= last)
    return np.where(fits, np.where(fits, times, first).astype(DATETIME).view(np.int64), LAST + 1)


def to_datetimes(values: NDArray[np.int64]) -> NDArray[np.object_]:
    return np.asarray(_EPOCH + values.view("<m8[us]").astype(object))


def to_texts(values: NDArray[np.int64]) -> NDArray[np.object_]:
    return np.datetime_as_string(values.view(DATETIME), timezone="UTC").astype(object)
