"""Operations in which neighbours vote."""

import warnings
from typing import Any, Literal

import numpy as np
from google.protobuf.message import Message
from numpy.typing import NDArray

from nearkin._operations.base import Handle, Operation
from nearkin._operations.prepared import field, prepared, where_field
from nearkin._operations.queries import ask, set_accuracy
from nearkin._operations.rows import ArrayLike
from nearkin.core import limits, wire
from nearkin.core.arguments import integer, number, text
from nearkin.core.expressions import Filter
from nearkin.core.vector_input import as_matrix
from nearkin.results import Classification, Regression
from nearkin.v1 import predict_pb2 as pb

# Sizes the requests of a call that leaves k to the server.
_LARGEST_DEFAULT_K = 64
# Ratings in half steps are classes, but more fractions than this are amounts.
_MOST_FRACTIONAL_CLASSES = 20
_NO_CLASSES = ("", np.empty(0))


def classify(
    self: Handle,
    queries: ArrayLike,
    k: int | None = None,
    *,
    vote: Literal["majority", "weighted", "softmax"] | None = None,
    ties: Literal["nearest", "smallest"] = "nearest",
    temperature: float | None = None,
    balanced: bool | None = None,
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
        balanced: Divide each voter's weight by the size of its class, so that small classes can
            win. By default what ``evaluate`` stored; else False.
        target: A metadata field to predict in place of the label.
        explain: Return the voters too, as ``neighbors``.
        coverage: Also return ``sets`` of labels that hold the true one this often, such as 0.9,
            whichever class that is.

    See ``search`` for the other options.
    """
    options = _classify_options(
        self.name, ties, balanced, k, vote, temperature, target, recall, exact, explain, coverage
    ) + where_field("Classify", where)
    key = (self.name, target or "")
    digest, classes = self._known_classes.get(key, _NO_CLASSES)
    options += field("Classify", "known_classes", digest.encode())
    matrix = as_matrix(queries, "queries")
    width = max(k or 0, _LARGEST_DEFAULT_K) if coverage or not k else k
    responses = yield from ask(self, "Classify", options, matrix, width, timeout)
    if len(responses) > 1 or responses[0].HasField("classes"):
        lists = {response.classes_digest: _classes_in(response, classes) for response in responses}
        self._known_classes[key] = _, classes = next(reversed(lists.items()))
        if len(lists) > 1:  # A write between the parts of a large batch has changed the classes.
            classes = np.unique(np.concatenate([*lists.values()]))
        _warn_of_quantities(classes)
    _warn_of_few_voters(responses[0].poll)
    return Classification(responses, coverage is not None, classes)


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
    options = _regress_options(
        self.name, k, vote, temperature, target, recall, exact, explain, coverage
    ) + where_field("Regress", where)
    matrix = as_matrix(queries, "queries")
    responses = yield from ask(self, "Regress", options, matrix, k or _LARGEST_DEFAULT_K, timeout)
    _warn_of_few_voters(responses[0].poll)
    return Regression(responses, coverage is not None)


@prepared
def _classify_options(collection: str, ties: str, balanced: bool | None, *shared: Any) -> Message:
    request = pb.ClassifyRequest(collection=collection, ties=wire.TIES.number(ties))
    if balanced is not None:
        request.balanced = bool(balanced)
    return _with_options(request, *shared)


@prepared
def _regress_options(collection: str, *shared: Any) -> Message:
    return _with_options(pb.RegressRequest(collection=collection), *shared)


def _with_options(
    request: pb.ClassifyRequest | pb.RegressRequest,
    k: int | None,
    vote: str | None,
    temperature: float | None,
    target: str | None,
    recall: float | None,
    exact: bool,
    explain: bool,
    coverage: float | None,
) -> Message:
    set_accuracy(request, recall, exact)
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
    return request


def _classes_in(response: pb.ClassifyResponse, known: NDArray[Any]) -> NDArray[Any]:
    if not response.HasField("classes"):
        return known
    classes = wire.read_column(response.classes).values
    classes.flags.writeable = False  # Later results share it.
    return classes


def _warn_of_quantities(classes: NDArray[Any]) -> None:
    if classes.dtype.kind == "f" and np.count_nonzero(classes % 1) > _MOST_FRACTIONAL_CLASSES:
        warnings.warn(
            f"classify takes each of {len(classes):,} distinct numbers for a class of its own; "
            "to predict a number, use regress",
            stacklevel=4,
        )


def _warn_of_few_voters(summary: pb.Poll) -> None:
    if summary.voters < summary.k:
        warnings.warn(f"k is {summary.k}, but only {summary.voters} rows can vote", stacklevel=4)
