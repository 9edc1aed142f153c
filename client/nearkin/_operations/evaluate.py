"""Operations that judge a collection by its own rows."""

from typing import Any

import numpy as np

from nearkin._operations.base import Handle, Operation
from nearkin.core import limits, wire
from nearkin.core.arguments import integer, number, text
from nearkin.core.expressions import Filter
from nearkin.core.rpc import Rpc, request_id
from nearkin.core.wire.votes import SCORING, read_choice, read_rule
from nearkin.reports import (
    Audit,
    Curve,
    Duplicates,
    Evaluation,
    Finding,
    Scoring,
    SuspectLabels,
    Task,
)
from nearkin.v1 import evaluate_pb2 as pb


def evaluate(
    self: Handle,
    *,
    apply: bool = False,
    scoring: Scoring | None = None,
    task: Task | None = None,
    target: str | None = None,
    where: Filter | None = None,
    sample: int = 10_000,
    timeout: float = 3600,
) -> Operation[Evaluation]:
    """Score every k up to 64 with every vote, by predicting stored rows from the others.

    Args:
        apply: Make the best choice the default of ``classify`` or ``regress``.
        scoring: ``"accuracy"`` or ``"r2"`` by default. ``"balanced_accuracy"`` and ``"f1_macro"``
            count every class alike, and try balanced votes too.
        task: By default ``"regress"`` for floats, and ``"classify"`` for text and booleans. Whole
            numbers are judged by the rows, and refused if they could be either.
        target: A metadata field to predict in place of the label.
        where: Only the rows that match are predicted, and only they vote.
        sample: The most rows to predict. All rows vote.
        timeout: Seconds that the whole call may take.
    """
    request = pb.EvaluateRequest(sample=integer("sample", sample, limits.SAMPLE))
    request.scoring = SCORING.number(scoring)
    _set_subject(request, self, task, target, where)
    response: pb.EvaluateResponse = yield Rpc("Evaluate", request, timeout)
    if apply:
        choice = pb.SetDefaultVoteRequest(
            collection=response.uid,
            task=response.task,
            target=request.target,
            choice=response.best,
            request_id=request_id(),
        )
        yield Rpc("SetDefaultVote", choice)
    true, predicted, counts = np.array(
        [response.confusion_true, response.confusion_predicted, response.confusion_counts], np.int64
    )
    return Evaluation(
        task=wire.TASK.name(response.task) or "classify",
        **read_choice(response.best),
        scoring=SCORING.name(response.scoring) or "accuracy",
        baseline=response.baseline,
        score=response.score,
        copies=response.copies,
        score_without_copies=response.score_without_copies,
        rows=response.rows,
        grid=[Curve(**read_rule(own), scores=np.array(own.scores)) for own in response.curves],
        mae=wire.optional(response, "mae"),
        rmse=wire.optional(response, "rmse"),
        r2=response.score_without_copies if response.HasField("rmse") else None,
        classes=wire.read_column(response.classes).values,
        _cells=(true, predicted, counts),
    )


def audit(
    self: Handle,
    *,
    k: int = 20,
    radius: float | None = None,
    task: Task | None = None,
    target: str | None = None,
    where: Filter | None = None,
    limit: int = 100_000,
    timeout: float = 86400,
) -> Operation[Audit]:
    """Look through every row for likely wrong labels, near-duplicates and outliers.

    Args:
        k: The number of neighbours that judge each row.
        radius: Rows no farther apart are near-duplicates. By default it is at most a tenth of
            the usual distance to the k-th neighbour.
        limit: The most rows in each finding.

    See ``evaluate`` for the other options.
    """
    request = pb.AuditRequest(
        k=integer("k", k, limits.AUDIT_K),
        radius=None if radius is None else number("radius", radius),
        limit=integer("limit", limit, limits.ROWS),
    )
    _set_subject(request, self, task, target, where)
    response: pb.AuditResponse = yield Rpc("Audit", request, timeout)

    def values(column: Any) -> Any:
        return wire.read_column(column).values

    def found(message: pb.Finding) -> tuple[Any, Any, int]:
        return values(message.ids), values(message.scores), message.total

    return Audit(
        response.rows,
        SuspectLabels(
            *found(response.suspect_labels), values(response.labels), values(response.suggested)
        ),
        Duplicates(*found(response.duplicates), values(response.groups), response.radius),
        Finding(*found(response.outliers)),
        values(response.rare_labels),
    )


def _set_subject(
    request: Any, handle: Handle, task: Task | None, target: str | None, where: Filter | None
) -> None:
    request.collection, request.task = handle.name, wire.TASK.number(task)
    request.target = "" if target is None else text("target", target)
    wire.write_filter(request.where, where)
