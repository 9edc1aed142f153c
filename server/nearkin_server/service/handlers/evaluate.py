"""Handlers that judge a collection by its own rows."""

from typing import Any

from nearkin.core import limits, wire
from nearkin.core.columns import LABEL
from nearkin.core.wire.votes import SCORING, read_choice, write_choice
from nearkin.v1 import evaluate_pb2 as pb
from nearkin_server.collection import writes
from nearkin_server.collection.engine import Engine
from nearkin_server.collection.routing import submit
from nearkin_server.collection.vote_options import scoring_for
from nearkin_server.predict.scoring import task_scored_by
from nearkin_server.query.predicting import audit as auditing
from nearkin_server.query.predicting import evaluation
from nearkin_server.query.predicting.tasks import task_in
from nearkin_server.service.handlers.rows import where_of
from nearkin_server.service.tokens import request_of
from nearkin_server.shard.protocol import SearchParams
from nearkin_server.storage.entries import DefaultVote

_SAMPLE = 10_000
_AUDIT_K = 20
_FINDINGS = 100_000


def evaluate(engine: Engine, request: pb.EvaluateRequest) -> Any:
    [collection] = engine.resolve(request.collection)
    reader, target = collection.reader(pinned=True), request.target or LABEL
    params, scoring = SearchParams(where_of(request), target), SCORING.name(request.scoring)
    task = task_in(reader, params, stated_task(request))
    scoring = scoring_for(task, scoring)
    rows = limits.check("sample", wire.optional(request, "sample", _SAMPLE), limits.SAMPLE, 2)
    result = evaluation.evaluate(reader, task, scoring, params, rows)
    response = pb.EvaluateResponse(
        uid=collection.uid,
        task=wire.TASK.number(task),
        rows=result.rows,
        scoring=SCORING.number(scoring),
        baseline=result.baseline,
        score=result.score,
        score_without_copies=result.score_without_copies,
        copies=result.copies,
    )
    write_choice(response.best, result.k, *result.rule)
    for (vote, temperature, balanced), scores in zip(result.rules, result.grid, strict=True):
        response.curves.add(
            vote=wire.VOTE.number(vote),
            temperature=temperature,
            balanced=balanced,
            scores=scores.tolist(),
        )
    if result.confusion:
        classes, true, predicted, counts = result.confusion
        wire.write_column(response.classes, classes, packed=False)
        response.confusion_true.extend(true.tolist())
        response.confusion_predicted.extend(predicted.tolist())
        response.confusion_counts.extend(counts.tolist())
    if result.errors:
        response.mae, response.rmse = result.errors
    return response


def stated_task(request: Any) -> Any:
    """A request that names a scoring has said what its target holds."""
    scoring = SCORING.name(request.scoring)
    return wire.TASK.name(request.task) or (scoring and task_scored_by(scoring))


def set_default_vote(engine: Engine, request: pb.SetDefaultVoteRequest) -> Any:
    write = writes.SetDefaultVote(*read_default_vote(request))
    submit(engine, request.collection, write, request_of(request))
    return pb.SetDefaultVoteResponse()


def read_default_vote(message: pb.SetDefaultVoteRequest) -> tuple[Any, str, DefaultVote]:
    vote = DefaultVote(**read_choice(message.choice))
    return wire.TASK.name(message.task), message.target or LABEL, vote


def audit(engine: Engine, request: pb.AuditRequest) -> Any:
    [collection] = engine.resolve(request.collection)
    reader, target = collection.reader(pinned=True), request.target or LABEL
    result = auditing.audit(
        reader,
        task_in(reader, SearchParams(where_of(request), target), wire.TASK.name(request.task)),
        target,
        SearchParams(where_of(request)),
        limits.check("k", wire.optional(request, "k", _AUDIT_K), limits.AUDIT_K, 1),
        wire.optional(request, "radius"),
        limits.check("limit", wire.optional(request, "limit", _FINDINGS), limits.ROWS, 1),
    )
    response = pb.AuditResponse(rows=result.rows, radius=result.radius)
    for message, finding in (
        (response.suspect_labels, result.suspects),
        (response.duplicates, result.duplicates),
        (response.outliers, result.outliers),
    ):
        message.total = finding.total
        wire.write_column(message.ids, finding.ids, packed=False)
        wire.write_array(message.scores, finding.scores, packed=False)
    wire.write_column(response.labels, result.labels, packed=False)
    wire.write_column(response.suggested, result.suggested, packed=False)
    wire.write_array(response.groups, result.groups, packed=False)
    wire.write_column(response.rare_labels, result.rare, packed=False)
    return response
