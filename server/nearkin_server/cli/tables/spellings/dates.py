"""Dates and times as text. One with no zone is in UTC."""

import re
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nearkin_server.cli.tables.options import DateOrder
from nearkin_server.storage.arrow import ARROW_TYPES

_MONTHS = "january february march april may june july august september october november december"
_MONTH_NUMBERS = {
    name: number
    for number, month in enumerate(_MONTHS.split(), 1)
    for name in (month, month[:3], str(number), f"{number:02}")
} | {"sept": 9}
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
_DAY = r"(?P<day>\d\d?)(?:st|nd|rd|th)?"
_MONTH = r"(?P<month>\d\d?)"
_MONTH_NAME = r"(?P<month>(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*)\.?"
_TIME = (
    r"(?:(?:T|,? +)(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d)"
    r"(?:[.,](?P<micro>\d{1,6})\d*)?)?(?: ?(?P<half>[ap])m)?"
    r"(?: ?(?:Z|UTC|GMT|(?P<sign>[-+])(?P<zone_hour>\d\d)(?::?(?P<zone_minute>\d\d))?))?)?"
)


@cache
def _spellings(order: DateOrder | None) -> list[str]:
    """With no order, only those spellings that have one reading."""
    year = r"(?P<year>\d{4})"
    # Two digits could be the year of 01/02/03 at either end, but for an order.
    any_year = r"(?P<year>\d{4}|\d\d)" if order else year
    dates = [
        rf"{year}[-/.]{_MONTH}[-/.]{_DAY}",
        rf"{_WEEKDAY}{_DAY}[-/ ]{_MONTH_NAME},?[-/ ]{any_year}",
        rf"{_WEEKDAY}{_MONTH_NAME} {_DAY},? {year}",
    ]
    if order == "dmy":
        dates.append(rf"{_DAY}[-/.]{_MONTH}[-/.]{any_year}")
    elif order == "mdy":
        dates.append(rf"{_MONTH}[-/.]{_DAY}[-/.]{any_year}")
    else:  # Those who write points put the day first.
        dates.append(rf"{_DAY}[.]{_MONTH}[.]{year}")
    return [f"(?i)^{date}{_TIME}$" for date in dates]


#: A date whose day and month could be either way round.
UNORDERED = r"^\d\d?[-/]\d\d?[-/]\d{4}\b"


def looks_like_date(text: str, order: DateOrder | None = None) -> bool:
    return any(re.match(pattern, text) for pattern in (UNORDERED, *_spellings(order)))


def to_timestamps(texts: Any, order: DateOrder | None) -> Any:
    """Null for a cell that is no date, or that cannot be read without an order."""
    timestamp = ARROW_TYPES["timestamp"]
    for type in (timestamp, pa.timestamp("us")):  # Arrow reads ISO 8601, with zones or without.
        with suppress(pa.ArrowInvalid):
            texts[:4].cast(type)
            return texts.cast(type).cast(timestamp)
    times = pa.nulls(len(texts), pa.int64())
    for spelling in _spellings(order):
        if times.null_count > texts.null_count:
            parts = pc.extract_regex(texts, spelling)
            if parts.null_count < len(parts):
                times = pc.coalesce(times, _microseconds(parts))
    return times.cast(timestamp)


def _microseconds(parts: Any) -> Any:
    """From the named groups of a spelling. A day or a time that does not exist is null."""

    def text(name: str) -> Any:
        return pc.ascii_lower(pc.struct_field(parts, name).fill_null(""))

    def number(name: str) -> Any:
        return np.asarray(pc.ascii_lpad(text(name), 1, "0").cast(pa.int64()))

    def holds(name: str, value: str) -> Any:
        return np.asarray(pc.equal(text(name), value))

    year, day, hour, minute, second = map(number, ("year", "day", "hour", "minute", "second"))
    is_short = np.asarray(pc.binary_length(text("year"))) == 2
    year = year + is_short * np.where(year < 69, 2000, 1900)  # as POSIX has it
    place = pc.index_in(text("month"), pa.array(list(_MONTH_NUMBERS))).fill_null(-1)
    month = np.array([*_MONTH_NUMBERS.values(), 0])[np.asarray(place)]
    months = ((year - 1970) * 12 + month - 1).astype("M8[M]")
    days = months.astype("M8[D]") + (day - 1).astype("m8[D]")
    has_half = ~holds("half", "")
    exists = (month > 0) & (year > 0) & (days.astype("M8[M]") == months)
    exists &= (hour < np.where(has_half, 13, 24)) & (minute < 60) & (second < 60)
    hour = np.where(has_half, hour % 12 + 12 * holds("half", "p"), hour)
    zone_hour, zone_minute = number("zone_hour"), number("zone_minute")
    exists &= (zone_hour < 24) & (zone_minute < 60)
    zone = (zone_hour * 60 + zone_minute) * np.where(holds("sign", "-"), -1, 1)
    seconds = ((days.view(np.int64) * 24 + hour) * 60 + minute - zone) * 60 + second
    micro = np.asarray(pc.ascii_rpad(text("micro"), 6, "0").cast(pa.int64()))
    return pa.array(seconds * 10**6 + micro, mask=~exists)
