"""The results of votes."""

import copy
from collections.abc import Sequence
from functools import cached_property
from typing import Any, ClassVar, Self, cast

import numpy as np
from numpy.typing import NDArray

from nearkin.core import wire
from nearkin.core.columns import objects
from nearkin.errors import FailedPrecondition
from nearkin.results.base import Selection, Table, Tabular, joined, positions
from nearkin.results.hits import Hits


class Prediction(Tabular):
    """What every vote reports. Its arrays have one entry for each query.

    A position, a slice, a list of positions or a mask gives the predictions of those queries.
    """

    _SHOWN: ClassVar[tuple[str, ...]] = ("k", "vote", "temperature", "nearest_distance")

    def __init__(self, parts: Sequence[Any], has_coverage: bool) -> None:
        # Columns are decoded on demand: few callers read them all.
        self._parts = parts
        self._has_coverage = has_coverage
        #: Which of the responses' queries it stands for. None says all.
        self._queries: NDArray[np.int64] | None = None

    @property
    def k(self) -> int:
        """The k that was asked for, or the default that stood in."""
        return int(self._parts[0].poll.k)

    @property
    def vote(self) -> str:
        """The vote that was asked for, or the default that stood in."""
        return wire.VOTE.name(self._parts[0].poll.vote) or ""

    @property
    def temperature(self) -> float | None:
        """For softmax only."""
        return cast(float | None, wire.optional(self._parts[0].poll, "temperature"))

    @cached_property
    def nearest_distance(self) -> NDArray[np.float64]:
        """The distance to the nearest voter. A large one marks a query unlike any stored row."""
        return self._own(joined([part.poll for part in self._parts], "nearest_distance"))

    @cached_property
    def neighbors(self) -> Hits | None:
        """The voters, with ``explain=True``."""
        if not self._parts[0].poll.HasField("neighbors"):
            return None
        hits = Hits([part.poll.neighbors for part in self._parts])
        return hits if self._queries is None else hits[self._queries]

    def __len__(self) -> int:
        return len(self.nearest_distance)

    def __getitem__(self, queries: int | np.integer[Any] | Selection) -> Self:
        picks, some = positions(queries, len(self)), copy.copy(self)
        for name in vars(self):
            if isinstance(getattr(type(self), name, None), cached_property):
                delattr(some, name)
        some._queries = picks if self._queries is None else self._queries[picks]
        return some

    def __repr__(self) -> str:
        shown = ", ".join(f"{name}={getattr(self, name)!r}" for name in self._SHOWN)
        return f"{type(self).__name__}({shown})"

    def _own(self, values: NDArray[Any]) -> NDArray[Any]:
        """Of an array for all the responses' queries, the entries of its own."""
        return values if self._queries is None else values[self._queries]


class Classification(Prediction):
    """The result of ``classify``."""

    _SHOWN = (*Prediction._SHOWN, "labels", "confidence", "classes")

    def __init__(self, parts: Sequence[Any], has_coverage: bool, classes: NDArray[Any]) -> None:
        super().__init__(parts, has_coverage)
        #: Every label among live rows, sorted.
        self.classes = classes

    @cached_property
    def labels(self) -> NDArray[Any]:
        """The label that won each query's vote."""
        return self._own(joined(self._parts, "labels"))

    @cached_property
    def confidence(self) -> NDArray[np.float64]:
        """The winning label's share of the vote."""
        return self._own(joined(self._parts, "confidence"))

    @cached_property
    def sets(self) -> list[NDArray[Any]]:
        """With ``coverage``: each query's likely labels, likeliest first.

        A set is empty where no label is likely enough, and has every class if the neighbours
        alone cannot give the coverage.
        """
        if not self._has_coverage:
            raise FailedPrecondition("label sets need a coverage, as in coverage=0.9")
        # A count of -1 stands for every class.
        counts, labels = joined(self._parts, "set_counts"), joined(self._parts, "set_labels")
        ends = self._own(counts.clip(0).cumsum()).tolist()
        return [
            self.classes if count < 0 else labels[end - count : end]
            for count, end in zip(self._own(counts).tolist(), ends, strict=True)
        ]

    @cached_property
    def probabilities(self) -> NDArray[np.float64]:
        """Each class's share of the vote, with shape (queries, classes)."""
        counts, labels, shares = (
            joined(self._parts, name) for name in ("tally_counts", "tally_labels", "tally_shares")
        )
        table = np.zeros((len(counts), len(self.classes)))
        queries = np.repeat(np.arange(len(counts)), counts)
        table[queries, np.searchsorted(self.classes, labels)] = shares
        return self._own(table)

    def _table(self) -> Table:
        table: Table = {"label": self.labels, "confidence": self.confidence}
        if self._has_coverage:
            table["set"] = objects(labels.tolist() for labels in self.sets)
        return table | {"nearest_distance": self.nearest_distance}


class Regression(Prediction):
    """The result of ``regress``."""

    _SHOWN = (*Prediction._SHOWN, "values", "spread")

    @cached_property
    def values(self) -> NDArray[np.float64]:
        """The weighted mean of the voters' values, for each query."""
        return self._own(joined(self._parts, "values"))

    @cached_property
    def spread(self) -> NDArray[np.float64]:
        """The weighted standard deviation of the voters' values."""
        return self._own(joined(self._parts, "spread"))

    @property
    def intervals(self) -> NDArray[np.float64]:
        """With ``coverage``: each query's lower and upper bound, with shape (queries, 2)."""
        if not self._has_coverage:
            raise FailedPrecondition("intervals need a coverage, as in coverage=0.9")
        margins = self._own(joined(self._parts, "margins"))
        return np.stack([self.values - margins, self.values + margins], axis=1)

    def _table(self) -> Table:
        table: Table = {"value": self.values, "spread": self.spread}
        if self._has_coverage:
            table["lower"], table["upper"] = self.intervals.T
        return table | {"nearest_distance": self.nearest_distance}
