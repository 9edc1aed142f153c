"""What calls return: NumPy arrays, with row objects on demand.

A column that has nulls comes as an array of objects, with None for each.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, cast

import numpy as np
from numpy.typing import NDArray

from nearkin.core import wire
from nearkin.core.columns import ID, LABEL, Column, ColumnType, concatenate, join_columns, nulls
from nearkin.core.schema import IndexKind, MetricName
from nearkin.core.vectors import Dtype
from nearkin.errors import FailedPrecondition
from nearkin.scale import Scale
from nearkin.v1.search_pb2 import Neighbors


def _joined(parts: Sequence[Any], name: str) -> NDArray[Any]:
    """The values of one column, from every response of a call."""
    if len(parts) == 1:
        return wire.read_values(getattr(parts[0], name))
    return concatenate([wire.read_column(getattr(part, name)) for part in parts]).values


@dataclass(frozen=True)
class Neighbor:
    """One row of a search result."""

    id: int | str
    distance: float
    label: int | float | str | bool | None
    metadata: dict[str, Any]


class Hits:
    """The neighbours of a batch of queries, nearest first.

    The arrays have shape (queries, neighbours). If the queries have different numbers of
    neighbours, the arrays raise an error, and ``hits[i]`` gives each query's rows.
    """

    def __init__(self, parts: Sequence[Neighbors]) -> None:
        # Columns are decoded on demand: few callers read them all.
        self._parts = parts

    @cached_property
    def ids(self) -> NDArray[Any]:
        return self._shaped(_joined(self._parts, "ids"))

    @cached_property
    def distances(self) -> NDArray[np.float64]:
        return self._shaped(_joined(self._parts, "distances"))

    @cached_property
    def counts(self) -> NDArray[np.int64]:
        """The number of neighbours of each query."""
        return _joined(self._parts, "counts")

    @property
    def plan(self) -> str:
        """How they were found, such as ``"exact"`` or ``"ivf widened"``."""
        return "+".join(sorted({plan for part in self._parts for plan in part.plan.split("+")}))

    @cached_property
    def labels(self) -> NDArray[Any]:
        return self._shaped(self._labels.to_array())

    @cached_property
    def metadata(self) -> dict[str, NDArray[Any]]:
        """The fields that were asked for with ``fields=``."""
        return {name: self._shaped(self._columns[name].to_array()) for name in self._fields}

    @property
    def truncated(self) -> NDArray[np.bool_]:
        """For ``within``: whether each query has more rows in range than its limit."""
        if not self._parts[0].HasField("truncated"):
            return np.zeros(len(self), bool)
        return _joined(self._parts, "truncated")

    @property
    def found(self) -> NDArray[np.bool_]:
        """For ``similar``: whether each id asked for is known, and so has a place here."""
        if not self._parts[0].HasField("found"):
            return np.ones(len(self), bool)
        return _joined(self._parts, "found")

    def __len__(self) -> int:
        return len(self.counts)

    def __getitem__(self, query: int) -> list[Neighbor]:
        end = self._ends[query]
        rows = slice(end - self.counts[query], end)
        columns = [self._columns[ID], self._labels, *map(self._columns.__getitem__, self._fields)]
        cells = zip(*(column.take(rows).to_list() for column in columns), strict=True)
        return [
            Neighbor(id, distance, label, dict(zip(self._fields, values, strict=True)))
            for distance, (id, label, *values) in zip(
                self._distances[rows].tolist(), cells, strict=True
            )
        ]

    def __iter__(self) -> Iterator[list[Neighbor]]:
        return map(self.__getitem__, range(len(self)))

    def __repr__(self) -> str:
        return f"Hits({len(self)} queries, {len(self._distances)} neighbours, plan={self.plan!r})"

    @cached_property
    def _distances(self) -> NDArray[np.float64]:
        return _joined(self._parts, "distances")

    @cached_property
    def _columns(self) -> dict[str, Column]:
        return join_columns([wire.read_columns(part) for part in self._parts])

    @cached_property
    def _ends(self) -> NDArray[np.int64]:
        return np.cumsum(self.counts)

    @cached_property
    def _labels(self) -> Column:
        return self._columns.get(LABEL) or nulls(len(self._distances))

    @cached_property
    def _fields(self) -> list[str]:
        return [name for name in self._columns if name not in (ID, LABEL)]

    def _shaped(self, flat: NDArray[Any]) -> NDArray[Any]:
        if len(self._parts) == 1 and len(self._parts[0].counts.packed) == 8:  # one query
            return flat[None]
        counts = self.counts
        if len(counts) > 1 and counts.min() != counts.max():
            raise FailedPrecondition(
                f"the queries have from {counts.min()} to {counts.max()} neighbours, which no "
                "array can hold; use hits[i] for each query's rows, and hits.counts"
            )
        return flat.reshape(len(counts), len(flat) // max(len(counts), 1))


@dataclass(frozen=True, eq=False)
class Rows:
    """Stored rows. Every array has one entry for each."""

    ids: NDArray[Any]
    vectors: NDArray[np.floating[Any]]
    labels: NDArray[Any]
    metadata: dict[str, NDArray[Any]]

    def __len__(self) -> int:
        return len(self.ids)


class Prediction:
    """What every vote reports. Its arrays have one entry for each query."""

    _SHOWN: ClassVar[tuple[str, ...]] = ("k", "vote", "temperature", "nearest_distance")

    def __init__(self, parts: Sequence[Any], has_coverage: bool) -> None:
        # Columns are decoded on demand: few callers read them all.
        self._parts = parts
        self._has_coverage = has_coverage

    @property
    def k(self) -> int:
        """The k that was asked for, or the default that stood in."""
        return int(self._parts[0].poll.k)

    @property
    def vote(self) -> str:
        return wire.VOTE.name(self._parts[0].poll.vote) or ""

    @property
    def temperature(self) -> float | None:
        """For softmax only."""
        return cast(float | None, wire.optional(self._parts[0].poll, "temperature"))

    @cached_property
    def nearest_distance(self) -> NDArray[np.float64]:
        """The distance to the nearest voter. A large one marks a query unlike any stored row."""
        return _joined([part.poll for part in self._parts], "nearest_distance")

    @cached_property
    def neighbors(self) -> Hits | None:
        """The voters, with ``explain=True``."""
        if not self._parts[0].poll.HasField("neighbors"):
            return None
        return Hits([part.poll.neighbors for part in self._parts])

    def __repr__(self) -> str:
        shown = ", ".join(f"{name}={getattr(self, name)!r}" for name in self._SHOWN)
        return f"{type(self).__name__}({shown})"


class Classification(Prediction):
    """The result of ``classify``."""

    _SHOWN = (*Prediction._SHOWN, "labels", "confidence", "classes")

    def __init__(self, parts: Sequence[Any], has_coverage: bool, classes: NDArray[Any]) -> None:
        super().__init__(parts, has_coverage)
        #: Every label among live rows, sorted.
        self.classes = classes

    @cached_property
    def labels(self) -> NDArray[Any]:
        return _joined(self._parts, "labels")

    @cached_property
    def confidence(self) -> NDArray[np.float64]:
        """The winning label's share of the vote."""
        return _joined(self._parts, "confidence")

    @cached_property
    def sets(self) -> list[NDArray[Any]]:
        """With ``coverage``: each query's likely labels, likeliest first.

        A set is empty where no label is likely enough, and has every class if the neighbours
        alone cannot give the coverage.
        """
        if not self._has_coverage:
            raise FailedPrecondition("label sets need a coverage, as in coverage=0.9")
        # A count of -1 stands for every class.
        counts, labels = _joined(self._parts, "set_counts"), _joined(self._parts, "set_labels")
        ends = counts.clip(0).cumsum().tolist()
        return [
            self.classes if count < 0 else labels[end - count : end]
            for count, end in zip(counts.tolist(), ends, strict=True)
        ]

    @cached_property
    def probabilities(self) -> NDArray[np.float64]:
        """Each class's share of the vote, with shape (queries, classes)."""
        counts, labels, shares = (
            _joined(self._parts, name) for name in ("tally_counts", "tally_labels", "tally_shares")
        )
        table = np.zeros((len(counts), len(self.classes)))
        queries = np.repeat(np.arange(len(counts)), counts)
        table[queries, np.searchsorted(self.classes, labels)] = shares
        return table


class Regression(Prediction):
    """The result of ``regress``."""

    _SHOWN = (*Prediction._SHOWN, "values", "spread")

    @cached_property
    def values(self) -> NDArray[np.float64]:
        return _joined(self._parts, "values")

    @cached_property
    def spread(self) -> NDArray[np.float64]:
        """The weighted standard deviation of the voters' values."""
        return _joined(self._parts, "spread")

    @property
    def intervals(self) -> NDArray[np.float64]:
        """With ``coverage``: each query's lower and upper bound, with shape (queries, 2)."""
        if not self._has_coverage:
            raise FailedPrecondition("intervals need a coverage, as in coverage=0.9")
        margins = _joined(self._parts, "margins")
        return np.stack([self.values - margins, self.values + margins], axis=1)


@dataclass(frozen=True)
class CollectionInfo:
    """The settings and state of a collection."""

    name: str
    #: Usable in place of the name. It never comes to mean another collection.
    uid: str
    aliases: tuple[str, ...]
    dim: int
    metric: MetricName
    dtype: Dtype
    scale: Scale | None
    shards: int
    replicas: int
    #: The recall target.
    recall: float
    #: The index that was asked for at creation.
    requested_index: IndexKind
    rows: int
    #: The type of ``"id"``, ``"label"`` and each metadata field.
    columns: dict[str, ColumnType]
    feature_names: tuple[str, ...]
    #: The index that serves most rows, and why.
    index: str
    index_reason: str
    #: Recall against exact search of ``recall_kind``, the worst kind of query among those with
    #: the collection's target. It was measured on ``recall_sample`` queries: live ones if
    #: ``recall_is_live``, else held-out rows. Where search is exact it is 1, with no sample.
    measured_recall: float
    recall_sample: int
    recall_is_live: bool
    recall_kind: str
    segments: int
    #: Rows that no index covers, and that are therefore searched exactly.
    unindexed_rows: int
    #: The size of its files.
    bytes: int
    #: Why background work last failed, until it succeeds again.
    background_error: str | None
