"""Operations in which neighbours vote."""

import warnings
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from nearkin._operations.base import Handle, Operation
from nearkin._operations.queries import ask, joined, set_scope
from nearkin._operations.rows import ArrayLike
from nearkin.core import limits, wire
from nearkin.core.arguments import integer, number, text
from nearkin.core.expressions import Filter
from nearkin.core.vectors import as_matrix
from nearkin.results import Classification, Hits, Regression
from nearkin.v1 import predict_pb2 as pb

# Sizes the requests of a call that leaves k to the server.
_LARGEST_DEFAULT_K = 64


def classify(
    self: Handle,
    queries: ArrayLike,
    k: int | None = None,
    *,
    vote: Literal["majority", "weighted", "softmax"] | None = None,
    ties: Literal["nearest", "smallest"] = "nearest",
    temperature: float | None = None,
    target: str | None = None,
    where: Filter | None = None,
    recall: float | None = None,
    exact: bool = False,
    explain: bool = False,
    coverage: float | None = None,
    timeout: float | None = None,
) -> Operation[Classification]:
    """Predict each query's label by a vote of the k nearest rows that have one.

    Args:
        k: By default what ``evaluate`` stored, as for the vote; else 5, and ``"majority"``.
        vote: ``"majority"`` counts voters equally, ``"weighted"`` by 1 / distance,
            and ``"softmax"`` by exp(-(distance - nearest distance) / temperature).
        ties: Among labels with equal votes, the one with the ``"nearest"`` voter wins, or the
            ``"smallest"`` one, as in scikit-learn.
        temperature: By default it comes from the spacing of the stored rows.
        target: A metadata field to predict in place of the label.
        explain: Return the voters too, as ``neighbors``.
        coverage: Also return ``sets`` of labels that hold the true one this often, such as 0.9.

    See ``search`` for the other options.
    """
    request = pb.ClassifyRequest(collection=self.name, ties=wire.TIES.number(ties))
    _set_options(request, k, vote, temperature, target, explain, coverage)
    set_scope(request, where, recall, exact)
    key = (self.name, request.target)
    known = self._known_classes.get(key, ("", np.empty(0)))
    request.known_classes = known[0]
    matrix = as_matrix(queries, "queries")
    width = max(k or 0, _LARGEST_DEFAULT_K) if coverage or not k else k
    responses = yield from ask("Classify", request, matrix, width, timeout)

    lists = {r.classes_digest: _classes_in(r, known[1]) for r in responses}
    self._known_classes[key] = next(reversed(lists.items()))
    # A write between the parts of a large batch can change the classes.
    classes = np.unique(np.concatenate([*lists.values()])) if len(lists) > 1 else lists.popitem()[1]
    return Classification(
        *_read_polls([response.poll for response in responses]),
        labels=joined([response.labels for response in responses]),
        confidence=joined([response.confidence for response in responses]),
        classes=classes,
        _tally=(
            joined([response.tally_counts for response in responses]),
            joined([response.tally_labels for response in responses]),
            joined([response.tally_shares for response in responses]),
        ),
        _sets=None
        if coverage is None
        else (
            joined([response.set_counts for response in responses]),
            joined([response.set_labels for response in responses]),
        ),
    )


def regress(
    self: Handle,
    queries: ArrayLike,
    k: int | None = None,
    *,
    vote: Literal["mean", "weighted", "softmax"] | None = None,
    temperature: float | None = None,
    target: str | None = None,
    where: Filter | None = None,
    recall: float | None = None,
    exact: bool = False,
    explain: bool = False,
    coverage: float | None = None,
    timeout: float | None = None,
) -> Operation[Regression]:
    """Predict a number for each query, from the k nearest rows that have a numeric label.

    The plain vote is ``"mean"``, and ``coverage`` gives ``intervals``. See ``classify``.
    """
    request = pb.RegressRequest(collection=self.name)
    _set_options(request, k, vote, temperature, target, explain, coverage)
    set_scope(request, where, recall, exact)
    matrix = as_matrix(queries, "queries")
    responses = yield from ask("Regress", request, matrix, k or _LARGEST_DEFAULT_K, timeout)
    return Regression(
        *_read_polls([response.poll for response in responses]),
        values=joined([response.values for response in responses]),
        spread=joined([response.spread for response in responses]),
        _margins=None if coverage is None else joined([r.margins for r in responses]),
    )


def _set_options(
    request: pb.ClassifyRequest | pb.RegressRequest,
    k: int | None,
    vote: str | None,
    temperature: float | None,
    target: str | None,
    explain: bool,
    coverage: float | None,
) -> None:
    request.vote = wire.VOTE.number(vote)
    request.explain = bool(explain)
    if k is not None:
        request.k = integer("k", k, limits.K)
    if temperature is not None:
        request.temperature = number("temperature", temperature)
    if coverage is not None:
        request.coverage = number("coverage", coverage)
    if target is not None:
        request.target = text("target", target)


def _classes_in(response: pb.ClassifyResponse, known: NDArray[Any]) -> NDArray[Any]:
    if not response.HasField("classes"):
        return known
    classes = wire.read_column(response.classes).values
    classes.flags.writeable = False  # later results share it
    return classes


def _read_polls(polls: list[pb.Poll]) -> tuple[int, str, float | None, NDArray[Any], Any]:
    poll = polls[0]
    if poll.voters < poll.k:
        message = f"k is {poll.k}, but only {poll.voters} rows can vote"
        warnings.warn(message, stacklevel=4)
    return (
        poll.k,
        wire.VOTE.name(poll.vote) or "",
        wire.optional(poll, "temperature"),
        joined([poll.nearest_distance for poll in polls]),
        Hits([poll.neighbors for poll in polls]) if poll.HasField("neighbors") else None,
    )
