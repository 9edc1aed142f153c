"""The handler that learns a space, as a job that is polled by its token."""

from functools import partial
from typing import Any

import xxhash

from nearkin.core import wire
from nearkin.core.columns import LABEL
from nearkin.core.rpc import request_id
from nearkin.core.wire.votes import METHOD, SCORING, write_choice
from nearkin.v1 import learn_pb2 as pb
from nearkin_server.collection.engine import Engine
from nearkin_server.query.predicting import learning
from nearkin_server.service.handlers.evaluate import stated_task
from nearkin_server.service.tokens import request_of
from nearkin_server.storage.requests import Request

_POLL_SECONDS = 0.5


def learn(engine: Engine, request: pb.LearnRequest) -> Any:
    job = request.token or _start(engine, request)
    try:
        state = engine.jobs.wait(job, _POLL_SECONDS)
    finally:
        engine.drop_abandoned_drafts()
    if "result" not in state:
        return pb.LearnResponse(token=job, **state)
    fields = dict(state["result"])
    best = fields.pop("best")
    for name, enum in {"task": wire.TASK, "scoring": SCORING, "method": METHOD}.items():
        fields[name] = enum.number(fields[name])
    response = pb.LearnResponse(progress=1, report=pb.LearnReport(**fields))
    write_choice(response.report.best, *best)
    return response


def _start(engine: Engine, request: pb.LearnRequest) -> str:
    options = learning.LearnOptions(
        source=request.collection,
        name=request.name,
        target=request.target or LABEL,
        task=stated_task(request),
        scoring=SCORING.name(request.scoring),
    )
    once = request_of(request) or Request(request_id(), "")
    # It becomes part of a name, which an id may not fit.
    job = xxhash.xxh3_128_hexdigest(once.id.encode())
    engine.jobs.start(once._replace(id=job), partial(learning.learn, engine, job, options))
    return job
