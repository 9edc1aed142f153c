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
    """A score from `BY_CLASS` without each fold in turn, and last that of all the rows."""
    size, count = max(truth.max(), guesses.max()) + 1, folds.max() + 1

    def counted(classes: Ints, weights: Any = None) -> Doubles:
        by_fold = np.bincount(folds * size + classes, weights, count * size).reshape(count, size)
        total = by_fold.sum(axis=0)
        return np.vstack([total - by_fold, total])

    right, among = counted(truth, guesses == truth), counted(truth)
    if scoring == "f1_macro":
        right, among = 2 * right, among + counted(guesses)
    return np.asarray((right / among.clip(1)).sum(axis=1) / (among > 0).sum(axis=1).clip(1))


def baseline(scoring: Scoring, truth: NDArray[Any]) -> float:
    """The score of always guessing the commonest class, or the mean."""
    guess = truth.mean() if scoring == "r2" else np.bincount(truth).argmax()
    return score(scoring, np.full(len(truth), guess), truth)
