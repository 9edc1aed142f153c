"""Scores of predictions, as scikit-learn defines them. More is always better."""

from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from nearkin_server.arrays import Doubles, Ints
from nearkin_server.predict.votes import Task

Scoring = Literal["accuracy", "balanced_accuracy", "f1_macro", "r2"]

#: The first of each is the default.
SCORINGS: dict[Task, tuple[Scoring, ...]] = {
    "classify": ("accuracy", "balanced_accuracy", "f1_macro"),
    "regress": ("r2",),
}
#: Under these, a small class counts as much as a large one.
BY_CLASS: tuple[Scoring, ...] = ("balanced_accuracy", "f1_macro")
# The scores of classes are summed as integers of this scale, so that equal sums come out equal.
_UNIT = 2.0**45


def task_scored_by(scoring: Scoring) -> Task:
    return next(task for task, own in SCORINGS.items() if scoring in own)


def losses(scoring: Scoring, guesses: NDArray[Any], truth: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(np.square(guesses - truth) if scoring == "r2" else guesses != truth)


def score(scoring: Scoring, guesses: NDArray[Any], truth: NDArray[Any]) -> float:
    if scoring in BY_CLASS:
        return float(class_scores(scoring, guesses, truth, np.zeros(len(truth), np.int64))[-1])
    return float(from_loss(scoring, losses(scoring, guesses, truth).mean(), truth))


def from_loss(scoring: Scoring, mean_loss: Any, truth: NDArray[Any]) -> Any:
    """As in scikit-learn, a constant truth has an R² of 1 if it is met, and else 0."""
    if scoring != "r2":
        return 1 - mean_loss
    if truth.min() == truth.max():
        return np.less_equal(mean_loss, 1e-24 * truth[0] ** 2) * 1.0
    return 1 - mean_loss / truth.var()


def class_scores(scoring: Scoring, guesses: Ints, truth: Ints, folds: Ints) -> Doubles:
    """A score from `BY_CLASS` without each fold in turn, and last that of all the rows.

    Only the cells of the table of classes by folds that have rows are counted, so the number of
    classes costs nothing.
    """
    count, is_right = folds.max() + 1, guesses == truth
    # A row counts for its true class, and under F1 for its guess too. The last bit marks a hit.
    sides = (truth, guesses) if scoring == "f1_macro" else (truth,)
    marks = np.sort(np.concatenate([(own * count + folds) * 2 + is_right for own in sides]))
    cell_starts = _run_starts(marks >> 1)
    classes, cell_folds = np.divmod(marks[cell_starts] >> 1, count)
    right, among = np.add.reduceat(marks & 1, cell_starts), np.diff(cell_starts, append=len(marks))

    starts = _run_starts(classes)
    all_right, all_among = np.add.reduceat(right, starts), np.add.reduceat(among, starts)
    terms, cells = _ratios(all_right, all_among), np.diff(starts, append=len(classes))
    right_left, among_left = all_right.repeat(cells) - right, all_among.repeat(cells) - among
    sums = np.full(count + 1, terms.sum())
    np.add.at(sums, cell_folds, _ratios(right_left, among_left) - terms.repeat(cells))
    classes_left = len(starts) - np.bincount(cell_folds[among_left == 0], minlength=count + 1)
    return np.asarray(sums / _UNIT / classes_left.clip(1))


def _run_starts(ordered: Ints) -> Ints:
    return np.flatnonzero(np.append(True, ordered[1:] != ordered[:-1]))


def _ratios(right: Ints, among: Ints) -> Ints:
    return np.asarray(np.rint(right / among.clip(1) * _UNIT), np.int64)


def baseline(scoring: Scoring, truth: NDArray[Any]) -> float:
    """The score of always guessing the commonest class, or the mean."""
    guess = truth.mean() if scoring == "r2" else np.bincount(truth).argmax()
    return score(scoring, np.full(len(truth), guess), truth)
