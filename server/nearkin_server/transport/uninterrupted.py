"""Keeping Ctrl-C out of the engine, for clients in its own process.

Python raises `KeyboardInterrupt`, and whatever else a signal handler raises, at almost any point
of the main thread: between a transaction's start and the block that would end it, for one. No
`try` can cover that. So the main thread hands its changes to another thread and only waits. An
interrupt ends the wait, and the change runs to its end.

The handover uses a plain lock and a `SimpleQueue`, whose operations are atomic. A `Future` is
written in Python, and an interrupt could leave its own lock held.
"""

import os
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Generic, TypeVar

T = TypeVar("T")


class _Job(Generic[T]):
    """Work that the main thread has handed over, and its outcome."""

    def __init__(self, work: Callable[[], T]) -> None:
        self._work = work
        self._error: BaseException | None = None
        self._running = threading.Lock()
        self._running.acquire()

    def run(self) -> None:
        try:
            self._result = self._work()
        except BaseException as error:
            self._error = error
        self._running.release()

    def wait(self) -> T:
        self._running.acquire()
        if self._error:
            try:
                raise self._error
            finally:
                self._error = None  # its traceback holds this job, which would make a cycle
        return self._result


class _Worker:
    """Runs the main thread's jobs in the order in which they came."""

    def __init__(self) -> None:
        #: Whether the main thread has handed over a job, and has not seen it end well.
        self.may_be_busy = False
        self._jobs = SimpleQueue[Callable[[], None]]()
        # A daemon, so that a program which forgets to close its client still ends.
        threading.Thread(target=self._serve, name="nearkin-main", daemon=True).start()

    def run(self, work: Callable[[], T]) -> T:
        job = _Job(work)
        self.may_be_busy = True
        self._jobs.put(job.run)
        result = job.wait()
        self.may_be_busy = False
        return result

    def _serve(self) -> None:
        while True:
            self._jobs.get()()


_worker: _Worker | None = None


def run(work: Callable[[], T]) -> T:
    """Do work that an interrupt must not cut short."""
    global _worker
    if threading.current_thread() is not threading.main_thread():
        return work()
    _worker = _worker or _Worker()
    return _worker.run(work)


def finish_interrupted() -> None:
    """Wait for work that the main thread gave up waiting for, so that a read comes after it."""
    if _worker and _worker.may_be_busy:
        run(lambda: None)


def _after_fork() -> None:
    global _worker
    _worker = None  # its thread is not in the child


os.register_at_fork(after_in_child=_after_fork)
