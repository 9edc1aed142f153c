"""Calls in which neighbours vote."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import numpy as np

from nearkin.core import limits
from nearkin.core.columns import ID, LABEL, Column
from nearkin.core.vectors import Matrix
from nearkin.errors import FailedPrecondition
from nearkin_server import workers
from nearkin_server.arrays import Doubles, Ints
from nearkin_server.collection.statistics_cache import StatisticsCache
from nearkin_server.collection.vote_options import Task, VoteOptions, no_voters, settle, task_for
from nearkin_server.predict import conformal, votes
from nearkin_server.predict.votes import Tally, Ties, Vote
from nearkin_server.query.leave_one_out import LeaveOneOut, leave_one_out, natural_temperature
from nearkin_server.query.search import check_volume, queries_of
from nearkin_server.segment.columns import factorise
from nearkin_server.segment.filters import compile_filter
from nearkin_server.shard.protocol import Neighbors, Reader

T = TypeVar("T")

_CALIBRATION_ROWS = 10_000
_CALIBRATION_DRIFT = 0.02


class VoteResult(NamedTuple):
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
    poll: VoteResult
    tally: Tally
    #: The label of each class number; None if they are the same.
    labels: Column | None
    #: With a coverage: the size of each set, and their labels in turn.
    sets: tuple[Ints, Column] | None = None


class Regressed(NamedTuple):
    poll: VoteResult
    values: Doubles
    spread: Doubles
    margins: Doubles | None = None


def classify(
    reader: Reader, statistics: StatisticsCache, matrix: Matrix, options: VoteOptions, ties: Ties
) -> Classified:
    least = 0 if options.coverage is None else conformal.POOL
    poll, pool = _hold(reader, statistics, matrix, options, "classify", least)
    labels, codes = _class_codes(poll.voters.columns[options.target])
    tally = votes.tally(codes.reshape(poll.weights.shape), poll.weights, ties)
    if options.coverage is None:
        return Classified(poll, tally, labels)
    return Classified(poll, tally, labels, _label_sets(reader, statistics, options, poll, pool))


def regress(
    reader: Reader, statistics: StatisticsCache, matrix: Matrix, options: VoteOptions
) -> Regressed:
    poll, _ = _hold(reader, statistics, matrix, options, "regress", 0)
    numbers = poll.voters.columns[options.target].values.astype(np.float64)
    values, spread = votes.average(numbers.reshape(poll.weights.shape), poll.weights)
    if options.coverage is None:
        return Regressed(poll, values, spread)

    def calibrate(trial: LeaveOneOut) -> conformal.Errors:
        distances, numbers = trial.voters.non_duplicates
        values, spread = votes.average(numbers.astype(np.float64), poll.weigh(distances))
        return conformal.Errors.of(trial.truth.values - values, spread)

    errors = _calibration(reader, statistics, options, poll, 0, calibrate)
    _check_enough(errors.nonconformity, options.coverage)
    return Regressed(poll, values, spread, errors.margins(spread, options.coverage))


def _class_codes(labels: Column) -> tuple[Column | None, Ints]:
    """Numbers that sort as the labels do, and the labels by number unless they are those."""
    return (None, labels.values) if labels.type == "int" else factorise(labels)


def _hold(
    reader: Reader,
    statistics: StatisticsCache,
    matrix: Matrix,
    options: VoteOptions,
    task: Task,
    least: int,
) -> tuple[VoteResult, Neighbors]:
    """The vote, and a pool of at least `least` neighbours that starts with its voters."""
    schema, target = reader.state.schema, options.target
    k, vote, temperature = settle(reader.state, task_for(schema, target, task), options)
    queries, params = queries_of(schema, matrix), options.params._replace(having=target, call=task)
    check_volume(queries.size, max(k, least), reader, params)
    names = [ID, LABEL] if options.explain and LABEL in schema.types else [ID] * options.explain
    voters = pool = reader.neighbours(
        queries, max(k, least), params, list(dict.fromkeys([*names, target]))
    )
    if not len(pool.distances) and not reader.count(params):
        raise no_voters(reader, params)
    if least > k:
        first = np.tile(np.arange(pool.table.shape[1]) < k, queries.size)
        voters = pool.take(np.minimum(pool.counts, k), first)
    if vote == "softmax" and temperature is None:
        temperature = natural_temperature(reader, statistics)
    workers.expect(len(pool.distances) * 1e-7)
    distances = voters.table if queries.size else np.empty((0, k))
    return VoteResult(
        k, vote, temperature, voters, votes.weights(distances, vote, temperature)
    ), pool


def _label_sets(
    reader: Reader,
    statistics: StatisticsCache,
    options: VoteOptions,
    poll: VoteResult,
    pool: Neighbors,
) -> tuple[Ints, Column]:
    assert options.coverage is not None

    def support(classes: Ints, distances: Doubles, temperature: float) -> Tally:
        pool_weights = votes.weights(distances, "softmax", temperature)
        return conformal.support(classes, poll.weigh(distances), pool_weights)

    def calibrate(trial: LeaveOneOut) -> tuple[Doubles, float]:
        voters = trial.voters.non_duplicates
        _, truth, [classes] = trial.as_classes(voters)
        temperature = votes.natural_temperature(voters.distances[:, :10])
        fit = support(classes, voters.distances, temperature)
        return conformal.class_nonconformity(fit, truth), temperature

    nonconformity, temperature = _calibration(
        reader, statistics, options, poll, conformal.POOL, calibrate
    )
    _check_enough(nonconformity, options.coverage)
    if not len(pool.counts):
        return pool.counts, pool.columns[options.target]
    labels, codes = factorise(pool.columns[options.target])
    sizes, members = conformal.label_sets(
        support(codes.reshape(pool.table.shape), pool.table, temperature),
        conformal.bound(nonconformity, options.coverage),
    )
    return sizes, labels.take(members)


def _calibration(
    reader: Reader,
    statistics: StatisticsCache,
    options: VoteOptions,
    poll: VoteResult,
    pool: int,
    fit: Callable[[LeaveOneOut], T],
) -> T:
    params, k = options.params._replace(having=options.target), max(poll.k, pool)
    condition = (
        None if params.where is None else compile_filter(params.where, reader.state.schema).key
    )
    key = (pool, options.target, poll[:3], condition, params.recall)
    rows = min(_CALIBRATION_ROWS, limits.NEIGHBORS // (k + 1))
    return statistics.get(
        key, reader, params, _CALIBRATION_DRIFT, lambda: fit(leave_one_out(reader, params, rows, k))
    )


def _check_enough(nonconformity: Doubles, coverage: float) -> None:
    if len(nonconformity) < (least := conformal.least_rows(coverage)):
        raise FailedPrecondition(
            f"coverage {coverage} takes {least:,} labelled rows to calibrate on, "
            f"and there are {len(nonconformity):,}"
        )
