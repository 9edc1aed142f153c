"""What a caller asks of a vote: checking it, and filling in the collection's defaults."""

import math
from dataclasses import replace
from typing import NamedTuple

from nearkin.core import limits
from nearkin.core.columns import LABEL, SCALAR_TYPES
from nearkin.core.limits import quoted
from nearkin.core.schema import Schema
from nearkin.errors import FailedPrecondition, InvalidArgument
from nearkin_server.predict.scoring import SCORINGS, Scoring
from nearkin_server.predict.votes import PLAIN_VOTES, Task, Vote
from nearkin_server.shard.protocol import Reader, SearchParams
from nearkin_server.space.metrics import METRICS
from nearkin_server.storage.entries import CollectionState, DefaultVote

_DEFAULT_K = 5


class VoteOptions(NamedTuple):
    """None leaves a choice to the collection."""

    target: str
    params: SearchParams
    k: int | None = None
    vote: Vote | None = None
    temperature: float | None = None
    balanced: bool | None = None
    explain: bool = False
    coverage: float | None = None


def task_for(schema: Schema, target: str, stated: Task | None) -> Task:
    type = schema.type_of(target)
    task = stated or ("regress" if type == "float" else "classify")
    if type not in SCALAR_TYPES:
        raise InvalidArgument(f"{quoted(target)} holds {type} values, which cannot be predicted")
    if task == "regress" and type == "string":
        raise InvalidArgument(f"regress needs numbers, but {quoted(target)} holds {type} values")
    return task


def scoring_for(task: Task, stated: Scoring | None) -> Scoring:
    if stated and stated not in SCORINGS[task]:
        choices = ", ".join(map(repr, SCORINGS[task]))
        raise InvalidArgument(f'scoring="{stated}" is not for {task}; use {choices}')
    return stated or SCORINGS[task][0]


def settle(state: CollectionState, task: Task, options: VoteOptions) -> DefaultVote:
    """The k, vote and temperature to use. Without a temperature, the data's own stands in."""
    plain, temperature = PLAIN_VOTES[task], options.temperature
    default = state.votes.get(f"{task} {options.target}") or DefaultVote(_DEFAULT_K, plain, None)
    vote = options.vote or default.vote
    if vote not in (plain, "weighted", "softmax"):
        raise InvalidArgument(f'vote="{vote}" is not for {task}; use "{plain}"')
    if vote == "weighted" and not METRICS[metric := state.schema.settings.metric].is_distance:
        raise InvalidArgument(f'1 / distance means nothing under "{metric}"; use vote="softmax"')
    if temperature is None:
        temperature = default.temperature if vote == "softmax" else None
    elif vote != "softmax":
        raise InvalidArgument('temperature is for vote="softmax"')
    elif not 0 < temperature < math.inf:
        raise InvalidArgument(f"temperature must be above 0 and finite, but is {temperature}")
    if options.coverage is not None and not 0 < options.coverage < 1:
        raise InvalidArgument(f"coverage must be between 0 and 1, but is {options.coverage}")
    k = default.k if options.k is None else limits.check("k", options.k, limits.K, 1)
    balanced = default.balanced if options.balanced is None else options.balanced
    if balanced and task != "classify":
        raise InvalidArgument("balanced is for classes, not for numbers")
    return DefaultVote(k, vote, temperature, balanced)


def with_default_vote(
    state: CollectionState, task: Task | None, target: str, vote: DefaultVote
) -> CollectionState:
    task = task_for(state.schema, target, task)
    checked = settle(state, task, VoteOptions(target, SearchParams(), *vote))
    return replace(state, votes={**state.votes, f"{task} {target}": checked})


def no_voters(reader: Reader, params: SearchParams) -> FailedPrecondition:
    if not reader.count(SearchParams()):
        return FailedPrecondition("the collection is empty, so no row can vote")
    rows = "no row" if params.where is None else "no row that matches the filter"
    what = "a label" if params.having == LABEL else f"a value in {quoted(params.having)}"
    advice = "; write labels, or name a field as the target" if params.having == LABEL else ""
    return FailedPrecondition(f"{rows} has {what}, so none can vote{advice}")
