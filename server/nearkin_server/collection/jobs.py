"""Long work that one server does, and that any server can tell the state of.

A job is a row among the catalogue's replies to requests, so a retry finds it, and it is forgotten
as they are. Its server rewrites the row every second. One that has stopped changing has died.
"""

import logging
import threading
import time
from collections.abc import Callable
from typing import Any

from nearkin import errors
from nearkin.errors import FailedPrecondition, NearkinError, NotFound, ResourceExhausted
from nearkin_server import workers
from nearkin_server.storage import requests
from nearkin_server.storage.database import Database
from nearkin_server.storage.requests import Reply, Request

logger = logging.getLogger(__name__)

#: It is told the stage and the share that is done, and raises if the work is to stop.
Progress = Callable[[str, float], None]
Work = Callable[[Progress], Any]

_OWNER = "jobs"
_BEAT_SECONDS = 1.0
_SILENT_SECONDS = 30
_MOST_JOBS = 8
_STOPPED = "the server stopped during the work; unless its collection is listed, ask again"


class _Job:
    """A job of this process. `state` is replaced by its worker, and read by any thread."""

    def __init__(self) -> None:
        self.state: dict[str, Any] = {"stage": "Waiting", "progress": 0.0}
        self.has_ended, self.is_stored = threading.Event(), threading.Event()


class Jobs:
    """Runs jobs one at a time, which bounds their memory. An engine makes it, for any thread."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._own: dict[str, _Job] = {}
        self._lock, self._turn = threading.Lock(), threading.Lock()
        self._is_closed = False

    def start(self, request: Request, work: Work) -> None:
        """Start work whose result JSON can hold, unless this request has started it before."""
        job = _Job()
        with self._lock:
            with self._database.transaction(_OWNER) as execute:
                if earlier := requests.find(execute, _OWNER, [request]):
                    earlier[request.id].to(request)
                    return
                if self._is_closed:
                    raise errors.Unavailable("the server is stopping")
                if len(self._own) >= _MOST_JOBS:
                    raise ResourceExhausted(f"the limit of {_MOST_JOBS} jobs at once is reached")
                requests.forget_old(execute, _OWNER)
                requests.record(execute, _OWNER, [Reply(request, job.state)])
            self._own[request.id] = job
        for run in (lambda: self._work(job, work), lambda: self._beat(job, request.id)):
            threading.Thread(target=run, name="nearkin-job", daemon=True).start()

    def wait(self, id: str, seconds: float) -> dict[str, Any]:
        """A job's "stage" and "progress", or its "result". This raises its error, if it has one."""
        state = self._state(id)
        if job := self._own.get(id):
            job.is_stored.wait(seconds)
            state = job.state
        elif "stage" in state:
            time.sleep(seconds)
            state = self._state(id)
        if "error" in state:
            raise getattr(errors, state["error"])(state["message"])
        return state

    def is_running(self, id: str) -> bool:
        try:
            return id in self._own or "stage" in self._state(id)
        except NotFound:
            return False

    def fail_unfinished(self) -> None:
        """For an engine that has just opened a database of its own, where no job can be alive."""
        for id, state, _ in requests.listed(self._database.query, _OWNER):
            if "stage" in state:
                self._store(id, _failure(FailedPrecondition(_STOPPED)))

    def close(self) -> None:
        """Stop the jobs, and wait until each has undone its work."""
        with self._lock:
            self._is_closed = True
        for job in list(self._own.values()):
            job.is_stored.wait()

    def _state(self, id: str) -> dict[str, Any]:
        for _, state, stored_at in requests.listed(self._database.query, _OWNER, id):
            is_silent = "stage" in state and time.time() > stored_at + _SILENT_SECONDS
            return _failure(FailedPrecondition(_STOPPED)) if is_silent else dict(state)
        raise NotFound("no work has this token; it may have ended over an hour ago")

    def _work(self, job: _Job, work: Work) -> None:
        def progress(stage: str, share: float) -> None:
            if self._is_closed:
                raise FailedPrecondition(_STOPPED)
            job.state = {"stage": stage, "progress": share}

        try:
            with self._turn, workers.Allowance():
                progress("Starting", 0.0)
                job.state = {"result": work(progress)}
        except Exception as error:
            job.state = _failure(error)
        finally:
            job.has_ended.set()

    def _beat(self, job: _Job, id: str) -> None:
        has_ended = False
        while not has_ended:
            has_ended = job.has_ended.wait(_BEAT_SECONDS)
            try:
                self._store(id, job.state)
            except NearkinError as error:
                logger.warning("the state of a job cannot be stored: %s", error)
        del self._own[id]
        job.is_stored.set()

    def _store(self, id: str, state: dict[str, Any]) -> None:
        with self._database.transaction(_OWNER) as execute:
            requests.rewrite(execute, _OWNER, id, state)


def _failure(error: Exception) -> dict[str, Any]:
    if isinstance(error, MemoryError):
        error = ResourceExhausted("the server is out of memory")
    elif isinstance(error, errors.Unavailable):  # A client would repeat its poll, not the work.
        error = FailedPrecondition(f"the work was cut short, so ask again: {error}")
    elif not isinstance(error, NearkinError):
        logger.error("a job failed", exc_info=error)
        error = NearkinError(f"the work failed inside the server with {type(error).__name__}")
    kind = next(kind for kind in type(error).__mro__ if kind.__module__ == errors.__name__)
    return {"error": kind.__name__, "message": str(error)}
