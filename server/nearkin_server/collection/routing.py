"""Taking a write to its collection, exactly once even if an alias moves between two attempts.

A reply is stored in the collection that was written, so a retry first asks those that the alias
has left. The first attempt may still be running. But its alias is checked under its collection's
write lock, and the retry asks under that lock. So either the retry finds its reply, or the first
attempt finds that the alias has moved, and follows it. A name is an alias in this respect, since
renaming moves it.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from nearkin.errors import DataLoss, NotFound, ResourceExhausted
from nearkin_server.collection.commits import Attempt
from nearkin_server.collection.engine import Engine
from nearkin_server.collection.writes import Write
from nearkin_server.storage.catalogue import Names
from nearkin_server.storage.requests import Request

# An alias must be able to leave a collection that is dropped or damaged.
_UNASKABLE = (NotFound, DataLoss)


@dataclass
class Submission:
    """A write on its way to whichever collection its name stands for. One thread uses it."""

    write: Write
    request: Request | None
    #: The bytes of its rows, if it must fit in the memory budget.
    size: int | None = None
    #: Its reply or its exception, once it has one.
    outcome: Any = None

    def result(self) -> Any:
        """Return the reply, or raise the exception."""
        try:
            if isinstance(self.outcome, BaseException):
                raise self.outcome
            return self.outcome
        finally:
            self.outcome = None  # The exception's traceback holds this, which would make a cycle.


def submit(
    engine: Engine, reference: str, write: Write, request: Request | None, size: int | None = None
) -> Any:
    """Write to the collection that a name, an alias or a uid stands for, and return the reply."""
    submission = Submission(write, request, size)
    submit_all(engine, reference, [submission])
    return submission.result()


def submit_all(engine: Engine, reference: str, submissions: Sequence[Submission]) -> None:
    """As `submit`, for writes that may share a commit. Each gets an outcome of its own."""
    while submissions:
        try:
            _try_once(engine, reference, submissions)
        except Exception as error:
            for submission in _pending(submissions):
                submission.outcome = error
        submissions = _pending(submissions)


def _try_once(engine: Engine, reference: str, submissions: Sequence[Submission]) -> None:
    """Those whose alias has moved meanwhile are left without an outcome."""
    names = engine.names()
    if reference in names.former_targets:
        for uid in names.recent_targets(reference):
            _ask_for_replies(engine, uid, [own for own in _pending(submissions) if own.request])
        submissions = _pending(submissions)
    try:
        collection = engine.collection(names.uid(reference))
    except NotFound as error:
        outcomes = [error] * len(submissions)
    else:
        alias = None if reference == collection.uid else (reference, names)
        attempts = [_attempt(engine, submission, alias) for submission in submissions]
        collection.write(attempts)
        outcomes = [attempt.outcome for attempt in attempts]
    for submission, outcome in zip(submissions, outcomes, strict=True):
        submission.outcome = outcome
    # An alias can move on, and its old target be dropped, during an attempt.
    lost = [submission for submission in submissions if isinstance(submission.outcome, NotFound)]
    if lost and engine.names().has_moved(reference, names):
        for submission in lost:
            submission.outcome = None


def _ask_for_replies(engine: Engine, uid: str, submissions: Sequence[Submission]) -> None:
    attempts = [Attempt(None, submission.request) for submission in submissions]
    with suppress(*_UNASKABLE):
        engine.collection(uid).write(attempts)
    for submission, attempt in zip(submissions, attempts, strict=True):
        if not isinstance(attempt.outcome, _UNASKABLE):
            submission.outcome = attempt.outcome


def _attempt(engine: Engine, submission: Submission, alias: tuple[str, Names] | None) -> Attempt:
    try:
        if submission.size is not None:
            engine.memory.admit(submission.size)
    except ResourceExhausted as refusal:
        # A retry of a write that has been made needs no memory, and must not seem to fail.
        return Attempt(refusal.with_traceback(None), submission.request)
    return Attempt(submission.write, submission.request, submission.size or 0, alias)


def _pending(submissions: Sequence[Submission]) -> list[Submission]:
    return [submission for submission in submissions if submission.outcome is None]
