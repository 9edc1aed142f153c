"""What a caller asks of a vote: checking it, and filling in the collection's defaults."""

import math
from dataclasses import replace
from typing import Literal, NamedTuple

from nearkin import _limits as limits
from nearkin._columns import LABEL
from nearkin._limits import quoted
from nearkin._schema import Schema
from nearkin.errors import FailedPrecondition, InvalidArgument
from nearkin_server.engine.source import Scope, Source
from nearkin_server.predict.votes import Vote
from nearkin_server.storage.entries import DefaultVote, Head

Task = Literal["classify", "regress"]

PLAIN_VOTES: dict[Task, Vote] = {"classify": "majority", "regress": "mean"}
_DEFAULT_K = 5


class Ballot(NamedTuple):
    """None leaves a choice to the collection."""

    target: str
    scope: Scope
    k: int | None = None
    vote: Vote | None = None
    temperature: float | None = None
    explain: bool = False
    coverage: float | None = None


def task_for(schema: Schema, target: str, stated: Task | None) -> Task:
    type = schema.type_of(target)
    task = stated or ("regress" if type == "float" else "classify")
    if task == "regress" and type in ("string", "list"):
        raise InvalidArgument(f"regress needs numbers, but {quoted(target)} holds {type} values")
    if type == "list":
        raise InvalidArgument(f"{quoted(target)} holds lists, which cannot be classes")
    return task


def settle(head: Head, task: Task, ballot: Ballot) -> DefaultVote:
    """The k, vote and temperature to use. Without a temperature, the data's own stands in."""
    plain, temperature = PLAIN_VOTES[task], ballot.temperature
    default = head.votes.get(f"{task} {ballot.target}") or DefaultVote(_DEFAULT_K, plain, None)
    vote = ballot.vote or default.vote
    if vote not in (plain, "weighted", "softmax"):
        raise InvalidArgument(f'vote="{vote}" is not for {task}; use "{plain}"')
    if vote == "weighted" and head.schema.settings.metric == "dot":
        raise InvalidArgument('1 / distance means nothing under "dot"; use vote="softmax"')
    if temperature is None:
        temperature = default.temperature if vote == "softmax" else None
    elif vote != "softmax":
        raise InvalidArgument('temperature is for vote="softmax"')
    elif not 0 < temperature < math.inf:
        raise InvalidArgument(f"temperature must be above 0 and finite, but is {temperature}")
    if ballot.coverage is not None and not 0 < ballot.coverage < 1:
        raise InvalidArgument(f"coverage must be between 0 and 1, but is {ballot.coverage}")
    k = default.k if ballot.k is None else limits.check("k", ballot.k, limits.K, 1)
    return DefaultVote(k, vote, temperature)


def with_default_vote(head: Head, task: Task | None, target: str, vote: DefaultVote) -> Head:
    task = task_for(head.schema, target, task)
    checked = settle(head, task, Ballot(target, Scope(), *vote))
    return replace(head, votes={**head.votes, f"{task} {target}": checked})


def no_voters(source: Source, scope: Scope) -> FailedPrecondition:
    if not source.count(Scope()):
        return FailedPrecondition("the collection is empty, so no row can vote")
    rows = "no row" if scope.where is None else "no row that matches the filter"
    what = "a label" if scope.having == LABEL else f"a value in {quoted(scope.having)}"
    advice = "; write labels, or name a field as the target" if scope.having == LABEL else ""
    return FailedPrecondition(f"{rows} has {what}, so none can vote{advice}")
