"""What ``evaluate``, ``learn`` and ``audit`` return."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from nearkin.errors import FailedPrecondition

Task = Literal["classify", "regress"]
Scoring = Literal["accuracy", "balanced_accuracy", "f1_macro", "r2"]
Doubles = NDArray[np.float64]
Ints = NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class Curve:
    """The scores of one vote."""

    vote: str
    temperature: float | None
    balanced: bool
    #: ``scores[k - 1]`` is the score with k voters.
    scores: Doubles


@dataclass(frozen=True, eq=False)
class Evaluation:
    """How well stored rows are predicted from the others.

    All figures but ``score`` keep a row's exact copies from voting on it.
    """

    task: Task
    #: The best choice in the grid, unless that does worse once a row's copies may vote.
    k: int
    vote: str
    temperature: float | None
    balanced: bool
    #: What the scores are.
    scoring: Scoring
    #: The score of always guessing the commonest class, or the mean.
    baseline: float
    #: The score to expect. Each row is predicted by the choice that other rows made, so picking
    #: the best of many does not inflate it.
    score: float
    #: The share of rows that have an exact copy, and the score if those may not vote.
    copies: float
    score_without_copies: float
    #: The number of rows that were predicted.
    rows: int
    grid: list[Curve] = field(repr=False)
    #: For numbers only.
    mae: float | None
    rmse: float | None
    r2: float | None
    #: For classes only: those that the rows have or were given, sorted.
    classes: NDArray[Any] = field(repr=False)
    #: The cells of the confusion matrix that have rows: true class, predicted class and count.
    _cells: tuple[Ints, Ints, Ints] = field(repr=False)

    @cached_property
    def confusion(self) -> Ints:
        """Counts of rows, with the true class down and the predicted one across."""
        true, predicted, counts = self._class_cells()
        table = np.zeros((len(self.classes), len(self.classes)), np.int64)
        table[true, predicted] = counts
        return table

    @property
    def support(self) -> Ints:
        """The number of rows in each class."""
        true, _, counts = self._class_cells()
        return np.bincount(true, counts, len(self.classes)).astype(np.int64)

    @property
    def precision(self) -> Doubles:
        """For each class, the share of its predictions that are right; 0 if there are none."""
        return self._share_right(self._class_cells()[1])

    @property
    def recall(self) -> Doubles:
        """For each class, the share of its rows that are predicted rightly."""
        return self._share_right(self._class_cells()[0])

    def _share_right(self, by: Ints) -> Doubles:
        (true, predicted, counts), size = self._cells, len(self.classes)
        right = np.bincount(by, counts * (true == predicted), size)
        return np.asarray(right / np.bincount(by, counts, size).clip(1))

    def _class_cells(self) -> tuple[Ints, Ints, Ints]:
        if self.task != "classify":
            raise FailedPrecondition('these labels were taken as numbers; use task="classify"')
        return self._cells


@dataclass(frozen=True, eq=False)
class Learning:
    """What ``learn`` has gained. Every score is of rows that the fit never saw."""

    task: Task
    scoring: Scoring
    #: A full linear map, a weight for each feature, or the plain space if neither helped.
    method: Literal["matrix", "weights", "plain"]
    #: The number of dimensions that the new collection searches.
    dim: int
    #: The number of rows that were scored.
    rows: int
    #: The score of always guessing, that of the plain space, and that of the new collection.
    baseline: float
    score_before: float
    score: float
    #: The new collection's default vote.
    k: int
    vote: str
    temperature: float | None
    balanced: bool
    #: Each feature's share of the spread in the learned space, largest first, by its name or else
    #: its number. It is empty for the plain space.
    importance: dict[str | int, float] = field(repr=False)


def ranked(names: Sequence[str], shares: Sequence[float]) -> dict[str | int, float]:
    """`Learning.importance`, from the shares in the order of the features."""
    keys: Sequence[str | int] = names or range(len(shares))
    return dict(sorted(zip(keys, shares, strict=False), key=lambda pair: -pair[1]))


@dataclass(frozen=True, eq=False)
class Finding:
    """Rows that deserve a look, worst first."""

    ids: NDArray[Any]
    scores: Doubles
    #: How many there are, counting any beyond the audit's limit.
    total: int

    def __len__(self) -> int:
        return len(self.ids)


@dataclass(frozen=True, eq=False)
class SuspectLabels(Finding):
    """A score is the odds against the row's own label, or for numbers the size of the error in
    typical errors."""

    labels: NDArray[Any]
    suggested: NDArray[Any]


@dataclass(frozen=True, eq=False)
class Duplicates(Finding):
    """The largest group comes first. A score is the distance to the nearest other member."""

    #: The number of each row's group, from 0.
    group: Ints
    #: Rows no farther apart than this were linked.
    radius: float

    @property
    def groups(self) -> list[NDArray[Any]]:
        """The ids of each group, in the order first written."""
        return np.split(self.ids, np.flatnonzero(np.diff(self.group)) + 1) if len(self) else []


@dataclass(frozen=True, eq=False)
class Audit:
    """The result of ``audit``: the rows that are worth a second look."""

    #: The number of rows that were checked.
    rows: int
    suspect_labels: SuspectLabels
    duplicates: Duplicates
    #: A score is the mean distance to the neighbours; under ``dot``, the vector's length.
    outliers: Finding
    #: Classes with fewer than k rows. They cannot win a vote, so their rows are not suspected.
    rare_labels: NDArray[Any]
