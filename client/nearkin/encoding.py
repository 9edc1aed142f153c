"""Turning the columns of a table into features: gaps, categories and dates.

A row is stored as one number for each column, its *code*: a number as it is, a time in seconds, a
category's place in the column's list, and NaN for a gap. An `Expansion` makes features of those.
"""

from collections import Counter
from collections.abc import Sequence
from itertools import repeat
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin.core.columns import Column, ColumnType
from nearkin.core.limits import quoted
from nearkin.core.vector_input import CELL_TYPES, NUMBER_TYPES
from nearkin.core.vectors import Floats
from nearkin.errors import InvalidArgument

Doubles = NDArray[np.float64]

MOST_CATEGORIES = 64
#: A day, a week and a year, in seconds.
PERIODS = (86_400.0, 604_800.0, 31_556_952.0)
# Counts are kept for this many texts, so that a column of names takes bounded memory.
_COUNTED = 16_384
# If its commonest texts fill less of a column, it holds names or ids and gives no category.
_LEAST_COVERED = 0.2


class Encoding(NamedTuple):
    """How one column of a table becomes features."""

    type: ColumnType
    #: Whether a feature marks its gaps.
    marks_gaps: bool = False
    #: For text: the values that have a feature each. Any other has none.
    categories: tuple[str, ...] = ()
    #: For times: the cycles, in seconds, whose phase gives two more features each.
    periods: tuple[float, ...] = ()

    @property
    def is_used(self) -> bool:
        """Whether the column gives any feature. One of names or ids gives none."""
        return self.type != "string" or self.marks_gaps or bool(self.categories)

    def check(self) -> None:
        categories, periods = self.categories, self.periods
        if (
            self.type not in CELL_TYPES
            or len(set(categories)) < len(categories)
            or len(categories) > (MOST_CATEGORIES if self.type == "string" else 0)
            or len(periods) > (len(PERIODS) if self.type == "timestamp" else 0)
            or not all(0 < period < np.inf for period in periods)
        ):
            raise InvalidArgument(f"a column cannot be encoded as {quoted(tuple(self))}")


def codes_of(column: Column, categories: Sequence[str] = ()) -> Doubles:
    codes, filled = np.full(column.size, np.nan), column.filled
    if column.type == "string":
        places = dict(zip(categories, range(len(categories)), strict=True))
        filled = np.fromiter(map(places.get, filled.tolist(), repeat(-1)), np.int64, len(filled))
    codes[column.has_value] = filled / 1e6 if column.type == "timestamp" else filled
    return codes


class Expansion:
    """The features of a table: its numbers, categories, marks of gaps and cycles, in that order."""

    def __init__(self, encodings: Sequence[Encoding]) -> None:
        columns = list(enumerate(encodings))
        categories = [(n, code) for n, own in columns for code in range(len(own.categories))]
        cycles = [(n, period) for n, own in columns for period in own.periods]
        self._numbers = np.flatnonzero([own.type != "string" for own in encodings])
        self._marked = np.flatnonzero([own.marks_gaps for own in encodings])
        self._texts, self._codes = np.array(categories, np.int64).reshape(-1, 2).T
        self._times = np.array([n for n, _ in cycles], np.int64)
        self._periods = np.array([period for _, period in cycles])
        #: The column that each feature comes from.
        self.sources = np.concatenate(
            [self._numbers, self._texts, self._marked, self._times, self._times]
        )

    def features(self, codes: Floats, standardised: Floats) -> Doubles:
        """A gap in a number is filled with the mean. Two categories are √2 apart, as two
        standardised numbers are on average, and opposite phases of a cycle are 1 apart."""
        angles = codes[:, self._times] * (2 * np.pi / self._periods)
        features: Doubles = np.hstack(
            [
                standardised[:, self._numbers],
                codes[:, self._texts] == self._codes,
                np.isnan(codes[:, self._marked]),
                np.cos(angles) / 2,
                np.sin(angles) / 2,
            ]
        )
        features[np.isnan(features)] = 0
        return features


class ColumnSurvey:
    """What the pages of one column have shown, from which its encoding follows."""

    def __init__(self, name: str, numbers: int = 0) -> None:
        """`numbers` is how many rows came before, in pages that had nothing but numbers."""
        self._what = f"column {quoted(name)}"
        self.type: ColumnType = "float" if numbers else "null"
        self._filled = numbers
        self._counts = Counter[str]()
        self._first, self._last = np.inf, -np.inf
        #: Whether a time has been met that is not at the phase of the first, for each period.
        self._varies = np.zeros(len(PERIODS), bool)

    def add(self, column: Column) -> None:
        if not len(filled := column.filled):
            return
        if self.type in ("null", column.type):
            self.type = column.type
        elif self.type in NUMBER_TYPES and column.type in NUMBER_TYPES:
            self.type = "float"
        else:
            raise InvalidArgument(f"{self._what} mixes {self.type} and {column.type} values")
        self._filled += len(filled)
        if column.type == "string":
            self._counts.update(filled.tolist())
            if len(self._counts) > 2 * _COUNTED:
                self._counts = Counter(dict(self._counts.most_common(_COUNTED)))
        elif column.type == "timestamp":
            seconds = filled / 1e6
            self._first, self._last = (
                min(self._first, seconds.min()),
                max(self._last, seconds.max()),
            )
            self._varies |= ((seconds[:, None] - self._first) % PERIODS != 0).any(axis=0)

    def encoding(self, rows: int) -> Encoding:
        least = min(max(self._filled // 100, 2), 10)
        common = [own for own in self._counts.most_common(MOST_CATEGORIES) if own[1] >= least]
        if sum(count for _, count in common) < _LEAST_COVERED * self._filled:
            common = []
        # Over less than two turns, a cycle says little that the time itself does not.
        has_cycle = self._varies & (2 * np.array(PERIODS) <= self._last - self._first)
        return Encoding(
            type="float" if self.type == "null" else self.type,
            marks_gaps=self._filled < rows,
            categories=tuple(sorted(text for text, _ in common)),
            periods=tuple(np.array(PERIODS)[has_cycle].tolist()),
        )
