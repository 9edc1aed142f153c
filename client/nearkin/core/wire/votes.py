"""Choices of a vote and of a space."""

from typing import Any

from nearkin.core.wire.enums import VOTE, Enum
from nearkin.core.wire.fields import optional
from nearkin.v1 import evaluate_pb2 as pb
from nearkin.v1 import learn_pb2

METHOD = Enum[Any]("the method", learn_pb2.LearnMethod)
SCORING = Enum[Any]("scoring", pb.Scoring)


def write_choice(
    message: pb.VoteChoice, k: int, vote: str, temperature: float | None, balanced: bool
) -> None:
    message.k, message.vote, message.balanced = k, VOTE.number(vote), balanced
    if temperature is not None:
        message.temperature = temperature


def read_choice(message: pb.VoteChoice) -> dict[str, Any]:
    return {"k": message.k, **read_rule(message)}


def read_rule(message: pb.VoteChoice | pb.Curve) -> dict[str, Any]:
    return {
        "vote": VOTE.name(message.vote),
        "temperature": optional(message, "temperature"),
        "balanced": message.balanced,
    }
