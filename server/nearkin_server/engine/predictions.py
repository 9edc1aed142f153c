"""Calls in which neighbours vote."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import numpy as np

from nearkin import _limits as limits
from nearkin._columns import ID, LABEL, Column
from nearkin._vectors import Matrix
from nearkin.errors import FailedPrecondition
from nearkin_server import workers
from nearkin_server.engine.ballots import Ballot, Task, no_voters, settle, task_for
from nearkin_server.engine.cells import factorise
from nearkin_server.engine.filters import compile_filter
from nearkin_server.engine.lookups import check_volume, queries_of
from nearkin_server.engine.memo import Memo
from nearkin_server.engine.source import Neighbors, Source
from nearkin_server.engine.trials import Trial, hold_trial, natural_temperature
from nearkin_server.index.vectors import Doubles, Ints
from nearkin_server.predict import conformal, votes
from nearkin_server.predict.votes import Tally, Ties, Vote

T = TypeVar("T")

_CALIBRATION_ROWS = 10_000
_CALIBRATION_DRIFT = 0.02


class Poll(NamedTuple):
    """A vote as it was held."""

    k: int
    vote: Vote
    temperature: float | None
    voters: Neighbors
    weights: Doubles

    def weigh(self, distances: Doubles) -> Doubles:
        """The weights that this vote gives to the first k of other neighbours."""
        return votes.weights(distances[:, : self.k], self.vote, self.temperature)


class Classified(NamedTuple):
    poll: Poll
    tally: Tally
    #: The label of each class number; None if they are the same.
    labels: Column | None
    #: With a coverage: the size of each set, and their labels in turn.
    sets: tuple[Ints, Column] | None = None


class Regressed(NamedTuple):
    poll: Poll
    values: Doubles
    spread: Doubles
    margins: Doubles | None = None


def classify(source: Source, memo: Memo, matrix: Matrix, ballot: Ballot, ties: Ties) -> Classified:
    least = 0 if ballot.coverage is None else conformal.POOL
    poll, pool = _hold(source, memo, matrix, ballot, "classify", least)
    labels, codes = _class_codes(poll.voters.columns[ballot.target])
    tally = votes.tally(codes.reshape(poll.weights.shape), poll.weights, ties)
    if ballot.coverage is None:
        return Classified(poll, tally, labels)
    return Classified(poll, tally, labels, _label_sets(source, memo, ballot, poll, pool))


def regress(source: Source, memo: Memo, matrix: Matrix, ballot: Ballot) -> Regressed:
    poll, _ = _hold(source, memo, matrix, ballot, "regress", 0)
    numbers = poll.voters.columns[ballot.target].values.astype(np.float64)
    values, spread = votes.average(numbers.reshape(poll.weights.shape), poll.weights)
    if ballot.coverage is None:
        return Regressed(poll, values, spread)

    def calibrate(trial: Trial) -> conformal.Errors:
        distances, numbers = trial.voters.strangers
        values, spread = votes.average(numbers.astype(np.float64), poll.weigh(distances))
        return conformal.Errors.of(trial.truth.values - values, spread)

    errors = _calibration(source, memo, ballot, poll, 0, calibrate)
    _check_enough(errors.misfits, ballot.coverage)
    return Regressed(poll, values, spread, errors.margins(spread, ballot.coverage))


def _class_codes(labels: Column) -> tuple[Column | None, Ints]:
    """Numbers that sort as the labels do, and the labels by number unless they are those."""
    return (None, labels.values) if labels.type == "int" else factorise(labels)


def _hold(
    source: Source, memo: Memo, matrix: Matrix, ballot: Ballot, task: Task, least: int
) -> tuple[Poll, Neighbors]:
    """The vote, and a pool of at least `least` neighbours that starts with its voters."""
    schema, target = source.head.schema, ballot.target
    k, vote, temperature = settle(source.head, task_for(schema, target, task), ballot)
    queries, scope = queries_of(schema, matrix), ballot.scope._replace(having=target, call=task)
    check_volume(queries.size, max(k, least), source, scope)
    names = [ID, LABEL] if ballot.explain and LABEL in schema.types else [ID] * ballot.explain
    voters = pool = source.neighbours(
        queries, max(k, least), scope, list(dict.fromkeys([*names, target]))
    )
    if not len(pool.distances) and not source.count(scope):
        raise no_voters(source, scope)
    if least > k:
        first = np.tile(np.arange(pool.table.shape[1]) < k, queries.size)
        voters = pool.take(np.minimum(pool.counts, k), first)
    if vote == "softmax" and temperature is None:
        temperature = natural_temperature(source, memo)
    workers.expect(len(pool.distances) * 1e-7)
    distances = voters.table if queries.size else np.empty((0, k))
    return Poll(k, vote, temperature, voters, votes.weights(distances, vote, temperature)), pool


def _label_sets(
    source: Source, memo: Memo, ballot: Ballot, poll: Poll, pool: Neighbors
) -> tuple[Ints, Column]:
    assert ballot.coverage is not None

    def support(classes: Ints, distances: Doubles, temperature: float) -> Tally:
        pool_weights = votes.weights(distances, "softmax", temperature)
        return conformal.support(classes, poll.weigh(distances), pool_weights)

    def calibrate(trial: Trial) -> tuple[Doubles, float]:
        voters = trial.voters.strangers
        _, truth, [classes] = trial.as_classes(voters)
        temperature = votes.natural_temperature(voters.distances[:, :10])
        fit = support(classes, voters.distances, temperature)
        return conformal.class_misfits(fit, truth), temperature

    misfits, temperature = _calibration(source, memo, ballot, poll, conformal.POOL, calibrate)
    _check_enough(misfits, ballot.coverage)
    if not len(pool.counts):
        return pool.counts, pool.columns[ballot.target]
    labels, codes = factorise(pool.columns[ballot.target])
    sizes, members = conformal.label_sets(
        support(codes.reshape(pool.table.shape), pool.table, temperature),
        conformal.bound(misfits, ballot.coverage),
    )
    return sizes, labels.take(members)


def _calibration(
    source: Source, memo: Memo, ballot: Ballot, poll: Poll, pool: int, fit: Callable[[Trial], T]
) -> T:
    scope, k = ballot.scope._replace(having=ballot.target), max(poll.k, pool)
    condition = None if scope.where is None else compile_filter(scope.where, source.head.schema).key
    key = (pool, ballot.target, poll[:3], condition, scope.recall)
    rows = min(_CALIBRATION_ROWS, limits.NEIGHBORS // (k + 1))
    return memo.get(
        key, source, scope, _CALIBRATION_DRIFT, lambda: fit(hold_trial(source, scope, rows, k))
    )


def _check_enough(misfits: Doubles, coverage: float) -> None:
    if len(misfits) < (least := conformal.least_rows(coverage)):
        raise FailedPrecondition(
            f"coverage {coverage} takes {least:,} labelled rows to calibrate on, "
            f"and there are {len(misfits):,}"
        )
