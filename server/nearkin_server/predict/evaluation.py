"""Scoring every k and vote from one list of voters for each row."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin_server import workers
from nearkin_server.arrays import Doubles, Ints
from nearkin_server.predict import scoring as scores
from nearkin_server.predict import votes
from nearkin_server.predict.left_out import LeftOut, Voters
from nearkin_server.predict.scoring import Scoring
from nearkin_server.predict.votes import PLAIN_VOTES, Task, Ties, Vote

LARGEST_K = 64
#: Softmax is tried at these multiples of the data's own temperature.
_TEMPERATURES = (0.25, 0.5, 1, 2, 4)
_FOLDS = 10
# Weights are summed as integers of this scale, so that equal sums come out equal.
_UNIT = 2.0**48


class Rule(NamedTuple):
    """One way to weigh the voters, which is tried at every k."""

    vote: Vote
    temperature: float | None = None
    balanced: bool = False

    def weigh(self, voters: Voters, class_weights: Doubles | None) -> Doubles:
        weights = votes.weights(voters.distances, self.vote, self.temperature)
        if self.balanced:
            assert class_weights is not None
            weights *= class_weights[voters.values]
        return weights


def _rules_to_try(task: Task, scoring: Scoring, distances: Doubles, weighted: bool) -> list[Rule]:
    """The rules for voters at these distances. The simplest come first, and so win a tie."""
    temperature = votes.natural_temperature(distances[:, :10])
    rules = [Rule(PLAIN_VOTES[task]), Rule("weighted")] if weighted else [Rule(PLAIN_VOTES[task])]
    rules += [Rule("softmax", temperature * factor) for factor in _TEMPERATURES]
    if scoring in scores.BY_CLASS:
        rules += [rule._replace(balanced=True) for rule in rules]
    return rules


def _predictions(
    task: Task, voters: Voters, rules: list[Rule], class_weights: Doubles | None = None
) -> NDArray[Any]:
    """What each rule predicts, of shape (rules, rows, k). No class may weigh more than 1."""
    result = np.empty((len(rules), *voters.values.shape), voters.values.dtype)

    def predict(rows: slice) -> None:
        some = Voters(voters.distances[rows], voters.values[rows])
        under: Callable[[Doubles], NDArray[Any]] = (
            running_winners(some.values, "nearest")
            if task == "classify"
            else running_means(some.values)
        )
        for number, rule in enumerate(rules):
            result[number, rows] = under(rule.weigh(some, class_weights))

    if len(voters.values):
        workers.in_chunks(predict, len(voters.values), result.size * 4e-8, most=512)
    return result


def running_winners(classes: Ints, ties: Ties) -> Callable[[Doubles], Ints]:
    """A function from weights to the winning class at each k, all of shape (rows, voters)."""
    rows, k = classes.shape
    starts = np.arange(0, rows * k, k)[:, None]
    # Sorted stably, each class forms a run that starts with its nearest voter.
    order = (classes.argsort(axis=1, kind="stable") + starts).ravel()
    back = np.empty_like(order)
    back[order] = np.arange(rows * k)
    voted = classes.take(order)
    starts_run = np.append(True, voted[1:] != voted[:-1])
    starts_run[::k] = True
    run = np.maximum.accumulate(np.where(starts_run, np.arange(rows * k), 0))
    # Each voter's class is known by one place in its row; the least place wins a tie.
    place = (order.take(run) if ties == "nearest" else run).take(back).reshape(rows, k) - starts
    class_at = classes if ties == "nearest" else voted

    def winners(weights: Doubles) -> Ints:
        cast = (weights * _UNIT).astype(np.int64).take(order)
        sums = cast.cumsum()  # an overflow cancels out in the differences
        totals = (sums - (sums - cast).take(run)).take(back).reshape(rows, k)
        best = np.maximum.accumulate(totals, axis=1)
        new_leads = (np.diff(best, axis=1, prepend=-1) > 0).cumsum(axis=1)
        claims = np.where(totals == best, new_leads * k + (k - 1 - place), 0)
        return np.asarray(class_at.take(k - 1 - np.maximum.accumulate(claims, axis=1) % k + starts))

    return winners


def running_means(values: Doubles) -> Callable[[Doubles], Doubles]:
    """A function from weights to the mean at each k."""
    return lambda weights: (weights * values).cumsum(axis=1) / weights.cumsum(axis=1)


class Selection(NamedTuple):
    """The rule and the k that predict best, and the choices that judge them fairly."""

    #: The mean loss of each rule at each k.
    grid: Doubles
    #: The best rule's place, and its k.
    rule: int
    k: int
    #: For each row, the rule and the k - 1 that are best on the other folds.
    unseen: tuple[Ints, Ints, Ints]


def select(losses: NDArray[Any]) -> Selection:
    """Choose by the losses of shape (rules, rows, k). The rows must be in no special order."""
    total, without_folds = _sums(losses)
    return _least(total / losses.shape[1], without_folds, losses.shape[1])


class Choice(NamedTuple):
    """The vote that predicts some left-out rows best."""

    rules: list[Rule]
    #: The score of each rule at each k, where a row's copies may not vote on it.
    grid: Doubles
    rule: Rule
    k: int
    #: Each row's prediction by the choice of the other folds, without its copies and with them.
    guesses: NDArray[Any]
    guesses_with_copies: NDArray[Any]


def choose(
    scoring: Scoring,
    voters: LeftOut,
    truth: NDArray[Any],
    weighted: bool,
    class_weights: Doubles | None,
) -> Choice:
    """Judge each vote by the worse of its scores with a row's copies and without them.

    With them, k = 1 is perfect for data that was loaded twice. Without them, a vote could win
    that obeys a lone copy, though equal rows of a table often have different labels.
    """
    task = scores.task_scored_by(scoring)
    others, non_duplicates, has_copy = voters
    rules = _rules_to_try(task, scoring, non_duplicates.distances, weighted)
    without = with_copies = _predictions(task, non_duplicates, rules, class_weights)
    table = judged = _scores_by_fold(scoring, without, truth)
    if has_copy.any():
        some = Voters(*(array[has_copy, : without.shape[2]] for array in others))
        with_copies = without.copy()
        with_copies[:, has_copy] = _predictions(task, some, rules, class_weights)
        judged = np.minimum(table, _scores_by_fold(scoring, with_copies, truth))
    _, rule, k, unseen = _least(-judged[-1], -judged[:-1], len(truth))
    return Choice(rules, table[-1], rules[rule], k, without[unseen], with_copies[unseen])


def _scores_by_fold(scoring: Scoring, predicted: NDArray[Any], truth: NDArray[Any]) -> Doubles:
    """The score of each rule at each k: without each fold in turn, and last on all the rows."""
    folds = _folds_of(len(truth))
    if scoring in scores.BY_CLASS:
        table = [
            [scores.class_scores(scoring, guesses, truth, folds) for guesses in own.T]
            for own in predicted
        ]
        return np.moveaxis(np.array(table), 2, 0)
    total, without_folds = _sums(scores.losses(scoring, predicted, truth[:, None]))
    sizes = np.append(len(truth) - np.bincount(folds, minlength=_FOLDS), len(truth))
    means = np.concatenate([without_folds, total[None]]) / sizes.clip(1)[:, None, None]
    return np.asarray(scores.from_loss(scoring, means, truth))


def _folds_of(rows: int) -> Ints:
    return np.arange(rows) % _FOLDS


def _sums(losses: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Over all the rows, and without each fold in turn."""
    by_fold = np.stack([losses[:, fold::_FOLDS].sum(axis=1) for fold in range(_FOLDS)])
    total = by_fold.sum(axis=0)
    return total, total - by_fold


def _least(grid: Doubles, without_folds: NDArray[Any], rows: int) -> Selection:
    k = grid.shape[1]
    rule, place = divmod(int(grid.argmin()), k)
    choices = without_folds.reshape(len(without_folds), -1).argmin(axis=1)[_folds_of(rows)]
    return Selection(grid, rule, place + 1, (choices // k, np.arange(rows), choices % k))
