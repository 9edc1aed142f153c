"""Votes. Every array of voters has shape (queries, k), with the nearest voter first."""

from typing import Literal, NamedTuple

import numpy as np

from nearkin_server.arrays import Doubles, Ints

Task = Literal["classify", "regress"]
Vote = Literal["majority", "mean", "weighted", "softmax"]
Ties = Literal["nearest", "smallest"]

PLAIN_VOTES: dict[Task, Vote] = {"classify": "majority", "regress": "mean"}
_FEW_VOTERS = 32


class Tally(NamedTuple):
    """The votes cast. It is sparse, so the number of classes costs nothing."""

    #: For each query: the winning class and its share, and how many classes have a voter.
    winners: Ints
    confidence: Doubles
    counts: Ints
    #: Those classes, in order, query after query, and their shares.
    classes: Ints
    shares: Doubles

    @property
    def queries(self) -> Ints:
        """The query that each of `classes` belongs to."""
        return np.repeat(np.arange(len(self.counts)), self.counts)


def weights(distances: Doubles, vote: Vote, temperature: float | None = None) -> Doubles:
    """Each voter's weight, scaled so that the nearest has 1."""
    result = np.empty(distances.shape)
    result.fill(1)
    if vote == "weighted":
        # If the nearest is at 0, so that this ratio is 0 for the rest, only those at 0 count.
        np.divide(distances[:, :1], distances, out=result, where=distances > 0)
    elif vote == "softmax":
        assert temperature is not None
        with np.errstate(over="ignore"):
            np.exp((distances[:, :1] - distances) / temperature, out=result)
    return result


def tally(classes: Ints, weights: Doubles, ties: Ties) -> Tally:
    """Add up the weights by class. The classes' numbers must sort as their labels do."""
    queries, k = classes.shape
    if queries == 1 and k <= _FEW_VOTERS:
        return _lone_tally(classes[0].tolist(), weights[0].tolist(), ties)
    first_voters = np.arange(0, queries * k, k)
    # Sorted stably, each class forms a run that starts with its nearest voter.
    voters = (classes.argsort(axis=1, kind="stable") + first_voters[:, None]).ravel()
    voted = classes.take(voters)
    starts_run = np.empty(len(voted), bool)
    np.not_equal(voted[1:], voted[:-1], out=starts_run[1:])
    starts_run[::k] = True
    runs = starts_run.nonzero()[0]
    votes = np.add.reduceat(weights.take(voters), runs)
    query, first_runs = runs // k, runs.searchsorted(first_voters)

    leads = votes == np.maximum.reduceat(votes, first_runs).take(query)
    precedence = voters.take(runs) if ties == "nearest" else runs
    chosen = np.minimum.reduceat(np.where(leads, precedence, len(voted)), first_runs)
    winning = (precedence == chosen.take(query)).nonzero()[0]
    shares = votes / np.add.reduceat(votes, first_runs).take(query)
    voted = voted.take(runs)
    return Tally(voted.take(winning), shares.take(winning), np.bincount(query), voted, shares)


def _lone_tally(classes: list[int], weights: list[float], ties: Ties) -> Tally:
    """For a few voters, NumPy takes longer to start than Python to finish."""
    votes = dict.fromkeys(classes, 0.0)  # in the order of their nearest voters
    for voted, weight in zip(classes, weights, strict=True):
        votes[voted] += weight
    in_order, total = sorted(votes), sum(weights)
    winner = max(votes if ties == "nearest" else in_order, key=votes.__getitem__)
    numbers = np.array([winner, len(votes), *in_order], np.int64)
    shares = np.array([votes[voted] / total for voted in (winner, *in_order)])
    return Tally(numbers[:1], shares[:1], numbers[1:2], numbers[2:], shares[1:])


def average(values: Doubles, weights: Doubles) -> tuple[Doubles, Doubles]:
    """The weighted mean of each query's values, and their weighted standard deviation."""
    # A power of two changes no digit, and keeps sums and squares of any values finite.
    scale = np.frexp(np.abs(values).max(axis=1, keepdims=True))[1]
    values = np.ldexp(values, -scale)
    total = weights.sum(axis=1)
    mean = (weights * values).sum(axis=1) / total
    variance = (weights * (values - mean[:, None]) ** 2).sum(axis=1) / total
    return np.ldexp(mean, scale[:, 0]), np.ldexp(np.sqrt(variance), scale[:, 0])


def natural_temperature(distances: Doubles) -> float:
    """The usual gap between a row's nearest neighbour and its others, given some rows' own."""
    gaps = distances[:, 1:] - distances[:, :1]
    for spacing in (gaps[gaps > 0], np.abs(distances[distances != 0])):
        if len(spacing):
            return float(np.median(spacing))
    return 1.0
