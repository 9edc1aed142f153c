"""A thread pool that works for as long as any thread of the program does."""

# This cannot be first imported once the main thread has ended, and pandas needs it. pyarrow imports
# pandas as late as an engine's first write.
import concurrent.futures.thread  # noqa: F401
import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future
from functools import partial
from queue import SimpleQueue
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


class DaemonPool(Executor):
    """A fixed number of daemon threads, for callers that wait for what they submit.

    `ThreadPoolExecutor` refuses work once the main thread has ended, although a program's other
    threads may go on making calls for hours.
    """

    def __init__(self, size: int, name: str) -> None:
        #: None tells one thread to end.
        self._jobs = SimpleQueue[Callable[[], None] | None]()
        self._threads = [
            threading.Thread(target=self._work, name=name, daemon=True) for _ in range(size)
        ]
        for thread in self._threads:
            thread.start()

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        future = Future[T]()
        self._jobs.put(partial(_run, future, partial(fn, *args, **kwargs)))
        return future

    def __exit__(self, *_: object) -> None:
        for _thread in self._threads:
            self._jobs.put(None)
        for thread in self._threads:
            thread.join()

    def _work(self) -> None:
        while job := self._jobs.get():
            job()
            del job  # An idle thread would otherwise keep the last job's arrays alive.


def _run(future: Future[Any], work: Callable[[], Any]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)
