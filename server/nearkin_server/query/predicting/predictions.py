"""Calls in which neighbours vote."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np

from nearkin.core import limits
from nearkin.core.columns import Column, concatenate
from nearkin.core.vectors import Matrix
from nearkin.errors import FailedPrecondition
from nearkin_server.arrays import Doubles, Ints
from nearkin_server.collection.statistics_cache import StatisticsCache
from nearkin_server.collection.vote_options import VoteOptions, no_voters, settle, task_for
from nearkin_server.lazy import cached_property
from nearkin_server.predict import conformal, votes
from nearkin_server.predict.left_out import Voters
from nearkin_server.predict.votes import Tally, Task, Ties, Vote
from nearkin_server.query.pipeline import result_names
from nearkin_server.query.predicting.leave_one_out import (
    LeaveOneOut,
    leave_one_out,
    natural_temperature,
)
from nearkin_server.query.predicting.samples import ClassSizes
from nearkin_server.query.queries import check_volume, queries_of
from nearkin_server.segment.columns import factorise, index_in_sorted
from nearkin_server.segment.filters import compile_filter
from nearkin_server.shard.protocol import Neighbors, Reader

T = TypeVar("T")

_CALIBRATION_ROWS = 10_000
#: A small class is calibrated on this many rows, if it has them.
_CALIBRATION_CLASS_ROWS = 500
_CALIBRATION_DRIFT = 0.02


class VoteResult(NamedTuple):
    """A vote as it was held."""

    k: int
    vote: Vote
    temperature: float | None
    balanced: bool
    voters: Neighbors
    weights: Doubles

    def weigh(self, distances: Doubles) -> Doubles:
        """The weights that this vote gives to the first k of other neighbours."""
        return votes.weights(distances[:, : self.k], self.vote, self.temperature)


class Classified(NamedTuple):
    """What `Predictor.classify` finds for a batch of queries."""

    result: VoteResult
    tally: Tally
    #: The label of each class number; None if they are the same.
    labels: Column | None
    #: With a coverage: the size of each set, and their labels in turn.
    sets: tuple[Ints, Column] | None = None


class Regressed(NamedTuple):
    """What `Predictor.regress` finds for a batch of queries."""

    result: VoteResult
    values: Doubles
    spread: Doubles
    #: With a coverage: half the width of each interval.
    margins: Doubles | None = None


class Predictor:
    """A vote whose options have been checked and planned against one reader.

    Like a `Pipeline`, it is kept with that reader, and is given it for each run. Any thread may
    use it.
    """

    def __init__(
        self, reader: Reader, statistics: StatisticsCache, task: Task, options: VoteOptions
    ) -> None:
        self.options = options
        self._schema = schema = reader.state.schema
        self._statistics = statistics
        target = options.target
        self._choice = settle(reader.state, task_for(schema, target, task), options)
        self._params = options.params._replace(having=target, call=task)
        #: The neighbours that are fetched. Label sets are drawn from more than the voters.
        self._width = self._choice.k
        if task == "classify" and options.coverage is not None:
            self._width = max(self._width, conformal.POOL)
        # The voters of a table are shown with their cells, which are what made them near.
        names = result_names(schema, list(schema.settings.table)) if options.explain else []
        self._nearest = reader.prepare_search(self._params, list(dict.fromkeys([*names, target])))

    def classify(self, reader: Reader, matrix: Matrix, ties: Ties) -> Classified:
        result, pool = self._vote(reader, matrix)
        voted = result.voters.columns[self.options.target]
        # Classes need numbers that sort as their labels do, which integers already are.
        labels, codes = (None, voted.values) if voted.type == "int" else factorise(voted)
        weights = result.weights
        if result.balanced and voted.size:
            weights = weights * self._class_weights(reader, voted).reshape(weights.shape)
        tally = votes.tally(codes.reshape(weights.shape), weights, ties)
        if (coverage := self.options.coverage) is None:
            return Classified(result, tally, labels)
        return Classified(result, tally, labels, self._label_sets(reader, result, pool, coverage))

    def regress(self, reader: Reader, matrix: Matrix) -> Regressed:
        result, _ = self._vote(reader, matrix)
        numbers = result.voters.columns[self.options.target].values.astype(np.float64)
        values, spread = votes.average(numbers.reshape(result.weights.shape), result.weights)
        if (coverage := self.options.coverage) is None:
            return Regressed(result, values, spread)

        def calibrate(sample: LeaveOneOut) -> conformal.Errors:
            distances, numbers = sample.voters.non_duplicates
            values, spread = votes.average(numbers.astype(np.float64), result.weigh(distances))
            return conformal.Errors.of(sample.truth.values - values, spread)

        errors = self._calibration(reader, result, calibrate, 0)
        _check_enough(errors.nonconformity, coverage)
        return Regressed(result, values, spread, errors.margins(spread, coverage))

    def _vote(self, reader: Reader, matrix: Matrix) -> tuple[VoteResult, Neighbors]:
        """The vote, and the pool of neighbours that starts with its voters."""
        k, vote, temperature, balanced = self._choice
        queries, count = queries_of(self._schema, matrix), len(matrix.values)
        check_volume(count, self._width, reader, self._params)
        voters = pool = self._nearest(queries, self._width, 0)
        if not len(pool.distances) and not reader.count(self._params):
            raise no_voters(reader, self._params)
        if self._width > k:
            first = np.tile(np.arange(pool.table.shape[1]) < k, count)
            voters = pool.take(np.minimum(pool.counts, k), first)
        if vote == "softmax" and temperature is None:
            temperature = natural_temperature(reader, self._statistics)
        distances = voters.distances.reshape(count, -1) if count else np.empty((0, k))
        weights = votes.weights(distances, vote, temperature)
        return VoteResult(k, vote, temperature, balanced, voters, weights), pool

    def _label_sets(
        self, reader: Reader, result: VoteResult, pool: Neighbors, coverage: float
    ) -> tuple[Ints, Column]:
        def support(labels: Column, voters: Voters, temperature: float, always: Ints) -> Tally:
            weights = result.weigh(voters.distances)
            if result.balanced:
                weights *= self._class_weights(reader, labels)[voters.values[:, : result.k]]
            pool_weights = votes.weights(voters.distances, "softmax", temperature)
            return conformal.support(voters.values, weights, pool_weights, always)

        def calibrate(sample: LeaveOneOut) -> tuple[Column, conformal.ClassSupport, float]:
            voters = sample.voters.non_duplicates
            labels, truth, [classes] = sample.as_classes(voters)
            temperature = votes.natural_temperature(voters.distances[:, :10])
            fit = support(labels, voters._replace(values=classes), temperature, truth[:0])
            calibrated = conformal.ClassSupport(fit, truth, sample.is_random, labels.size)
            return labels, calibrated, temperature

        known, calibrated, temperature = self._calibration(
            reader, result, calibrate, _CALIBRATION_CLASS_ROWS
        )
        _check_enough(calibrated.nonconformity, coverage)
        thresholds, voted = calibrated.thresholds(coverage), pool.columns[self.options.target]
        if thresholds is None or not voted.size:
            return np.full(len(pool.counts), -1), voted.take(slice(0))
        labels, codes = factorise(concatenate([voted, known.take(thresholds.always)]))
        voters = Voters(pool.table, codes[: voted.size].reshape(pool.table.shape))
        sizes, members = conformal.label_sets(
            support(labels, voters, temperature, codes[voted.size :]),
            thresholds.least[index_in_sorted(labels, known)],
        )
        return sizes, labels.take(members)

    def _class_weights(self, reader: Reader, labels: Column) -> Doubles:
        key, params = (self._voters_key, "class sizes"), self._params
        measure = partial(ClassSizes.of, reader, params)
        sizes = self._statistics.get(key, reader, params, _CALIBRATION_DRIFT, measure)
        return sizes.weights(labels)

    def _calibration(
        self, reader: Reader, result: VoteResult, fit: Callable[[LeaveOneOut], T], class_rows: int
    ) -> T:
        params, width = self._params, self._width
        key = (self._voters_key, result.k, result.vote, result.temperature, result.balanced)
        rows = min(_CALIBRATION_ROWS, limits.NEIGHBORS // (2 * width))

        def compute() -> T:
            return fit(leave_one_out(reader, params, rows, width, class_rows))

        return self._statistics.get(key, reader, params, _CALIBRATION_DRIFT, compute)

    @cached_property
    def _voters_key(self) -> Hashable:
        """Equal for votes that draw on the same rows in the same way."""
        where = self._params.where
        condition = None if where is None else compile_filter(where, self._schema).key
        return (
            self._params._replace(where=None),
            condition,
            self._schema.type_of(self.options.target),
        )


def _check_enough(nonconformity: Doubles, coverage: float) -> None:
    if len(nonconformity) < (least := conformal.least_rows(coverage)):
        raise FailedPrecondition(
            f"coverage {coverage} takes {least:,} labelled rows to calibrate on, "
            f"and there are {len(nonconformity):,}"
        )
