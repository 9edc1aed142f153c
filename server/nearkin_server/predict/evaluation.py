"""Scoring every k and vote from one list of voters for each row."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin_server.arrays import Doubles, Ints
from nearkin_server.predict.votes import Ties, Vote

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


def rules_to_try(plain: Vote, weighted: bool, temperature: float) -> list[Rule]:
    """The simplest come first, and so win a tie."""
    softmax = [Rule("softmax", temperature * factor) for factor in _TEMPERATURES]
    return [Rule(plain), *[Rule("weighted")] * weighted, *softmax]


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
        votes = (weights * _UNIT).astype(np.int64).take(order)
        sums = votes.cumsum()  # an overflow cancels out in the differences
        totals = (sums - (sums - votes).take(run)).take(back).reshape(rows, k)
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
    _, rows, k = losses.shape
    folds = min(_FOLDS, rows)
    by_fold = np.stack([losses[:, fold::folds].sum(axis=1) for fold in range(folds)])
    total = by_fold.sum(axis=0)
    rule, place = divmod(int(total.argmin()), k)
    choices = (total - by_fold).reshape(folds, -1).argmin(axis=1)[np.arange(rows) % folds]
    return Selection(total / rows, rule, place + 1, (choices // k, np.arange(rows), choices % k))


def r_squared(squared_error: Any, truth: NDArray[Any]) -> Any:
    """As in scikit-learn, a constant truth gives 1 if it is met and else 0."""
    if truth.min() == truth.max():
        return np.less_equal(squared_error, 1e-24 * truth[0] ** 2) * 1.0
    return 1 - squared_error / truth.var()
