"""Learning a space."""

from collections.abc import Callable

from nearkin._operations.base import Handle, Operation
from nearkin._operations.collections import poll
from nearkin.core import wire
from nearkin.core.arguments import text
from nearkin.core.rpc import request_id
from nearkin.core.wire.votes import METHOD, SCORING, read_choice
from nearkin.reports import Learning, Scoring, Task, ranked
from nearkin.v1 import learn_pb2 as pb


def learn(
    self: Handle,
    name: str,
    *,
    target: str | None = None,
    task: Task | None = None,
    scoring: Scoring | None = None,
    progress: Callable[[str, float], object] | None = None,
    timeout: float = 86400,
) -> Operation[Learning]:
    """Copy this collection into a new one, in which rows with like labels lie near one another.

    The new one has the same rows, ids and fields, takes the same queries, and has the best vote
    as its default. If learning does not help, it keeps the plain space. This one is left alone.

    Args:
        name: That of the new collection, which appears only when it is whole.
        progress: It is called about twice a second, with the stage and the share that is done.

    See ``evaluate`` for the other options.
    """
    request = pb.LearnRequest(
        collection=self.name,
        name=text("a collection's name", name),
        target="" if target is None else text("target", target),
        task=wire.TASK.number(task),
        scoring=SCORING.number(scoring),
        request_id=request_id(),
    )

    def tell(response: pb.LearnResponse) -> None:
        if progress:
            progress(response.stage, response.progress)

    report: pb.LearnReport = (yield from poll("Learn", request, timeout, tell)).report
    return Learning(
        task=wire.TASK.name(report.task) or "classify",
        scoring=SCORING.name(report.scoring) or "accuracy",
        method=METHOD.name(report.method) or "plain",
        dim=report.dim,
        rows=report.rows,
        baseline=report.baseline,
        score_before=report.score_before,
        score=report.score,
        **read_choice(report.best),
        importance=ranked(report.feature_names, report.importance),
    )
