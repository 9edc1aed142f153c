"""Calls in which neighbours vote."""

from typing import NamedTuple

import numpy as np

from nearkin._columns import ID, LABEL, Column
from nearkin._limits import quoted
from nearkin._vectors import Matrix
from nearkin.errors import FailedPrecondition, InvalidArgument
from nearkin_server import workers
from nearkin_server.engine.cells import factorise
from nearkin_server.engine.lookups import check_volume, queries_of
from nearkin_server.engine.memo import Memo
from nearkin_server.engine.source import LOT, Neighbors, Scope, Source
from nearkin_server.index.vectors import Doubles, Ints
from nearkin_server.predict import votes
from nearkin_server.predict.votes import Tally, Ties, Vote

DEFAULT_K = 5
_TEMPERATURE_ROWS = 64
_TEMPERATURE_K = 10


class Ballot(NamedTuple):
    """What a caller asks of a vote. None leaves the choice to the collection."""

    target: str
    scope: Scope
    k: int | None = None
    vote: Vote | None = None
    temperature: float | None = None
    explain: bool = False


class Poll(NamedTuple):
    """A vote as it was held."""

    k: int
    vote: Vote
    temperature: float | None
    voters: Neighbors
    weights: Doubles


def classify(
    source: Source, memo: Memo, matrix: Matrix, ballot: Ballot, ties: Ties
) -> tuple[Poll, Tally, Column | None]:
    """The tally's classes are places in the column that comes with it, or else the labels."""
    if ballot.vote == "mean":
        raise InvalidArgument('vote="mean" is for regress; use "majority"')
    if source.head.schema.type_of(ballot.target) == "list":
        raise InvalidArgument(f"{quoted(ballot.target)} holds lists, which cannot be classes")
    poll = _hold(source, memo, matrix, ballot, "majority")
    labels, codes = class_codes(poll.voters.columns[ballot.target])
    return poll, votes.tally(codes.reshape(poll.weights.shape), poll.weights, ties), labels


def regress(
    source: Source, memo: Memo, matrix: Matrix, ballot: Ballot
) -> tuple[Poll, Doubles, Doubles]:
    if ballot.vote == "majority":
        raise InvalidArgument('vote="majority" is for classify; use "mean"')
    check_numeric(source, ballot.target)
    poll = _hold(source, memo, matrix, ballot, "mean")
    values = poll.voters.columns[ballot.target].values.astype(np.float64)
    return poll, *votes.average(values.reshape(poll.weights.shape), poll.weights)


def check_numeric(source: Source, target: str) -> None:
    if (type := source.head.schema.type_of(target)) in ("string", "list"):
        raise InvalidArgument(f"regress needs numbers, but {quoted(target)} holds {type} values")


def class_codes(labels: Column) -> tuple[Column | None, Ints]:
    """Numbers that sort as the labels do, and the labels by number unless they are those."""
    return (None, labels.values) if labels.type == "int" else factorise(labels)


def no_voters(source: Source, target: str, scope: Scope) -> FailedPrecondition:
    if not source.count(Scope()):
        return FailedPrecondition("the collection is empty, so no row can vote")
    rows = "no row" if scope.where is None else "no row that matches the filter"
    what = "a label" if target == LABEL else f"a value in {quoted(target)}"
    return FailedPrecondition(f"{rows} has {what}, so none can vote")


def natural_temperature(source: Source, memo: Memo) -> float:
    def measure() -> float:
        sample = source.scan(LOT, -1, _TEMPERATURE_ROWS, Scope(), [], vectors=True)
        assert sample.matrix
        queries = queries_of(source.head.schema, sample.matrix)
        found = source.neighbours(queries, _TEMPERATURE_K + 1, Scope(recall=1), [])
        return votes.natural_temperature(found.table[:, 1:])

    return memo.get("temperature", source, Scope(), measure)


def _hold(source: Source, memo: Memo, matrix: Matrix, ballot: Ballot, plain: Vote) -> Poll:
    schema, target, temperature = source.head.schema, ballot.target, ballot.temperature
    k, vote = ballot.k or DEFAULT_K, ballot.vote or plain
    if vote == "weighted" and schema.settings.metric == "dot":
        raise InvalidArgument('1 / distance means nothing under "dot"; use vote="softmax"')
    if temperature is not None and vote != "softmax":
        raise InvalidArgument('temperature is for vote="softmax"')
    if temperature is not None and not 0 < temperature < np.inf:
        raise InvalidArgument(f"temperature must be above 0 and finite, but is {temperature}")
    queries, scope = queries_of(schema, matrix), ballot.scope._replace(having=target)
    check_volume(queries.size, k, source, scope)
    names = [ID, LABEL] if ballot.explain and LABEL in schema.types else [ID] * ballot.explain
    voters = source.neighbours(queries, k, scope, list(dict.fromkeys([*names, target])))
    if not len(voters.distances) and not source.count(scope):
        raise no_voters(source, target, scope)
    if vote == "softmax" and temperature is None:
        temperature = natural_temperature(source, memo)
    workers.expect(len(voters.distances) * 1e-7)
    distances = voters.table if queries.size else np.empty((0, k))
    return Poll(k, vote, temperature, voters, votes.weights(distances, vote, temperature))
