"""The threads that do background work for every shard in a process."""

import logging
import threading
import weakref
from collections.abc import MutableSet
from typing import Protocol

from nearkin_server.memory import MemoryBudget
from nearkin_server.shard.optimizer.active_set import POLL_SECONDS, ActiveSet
from nearkin_server.shard.optimizer.jobs import Job

logger = logging.getLogger(__name__)


class Client(Protocol):
    """A shard's optimizer, as the scheduler sees it."""

    def is_idle(self) -> bool:
        """Whether it will have no job until its shard is written to or searched."""

    def next_merge(self) -> Job | None: ...

    def next_autotune(self) -> Job | None: ...

    def next_check(self) -> Job | None: ...

    def run(self, job: Job) -> object: ...


class Scheduler:
    """Four threads that ask each active client in turn for a job, and run it. An engine makes it.

    Two threads merge and checkpoint, and one of them at most takes a long job, so that short ones
    never wait. One autotunes, and one checks recall.
    """

    def __init__(self, memory: MemoryBudget) -> None:
        self.memory = memory
        #: Slots, each for one job at a time: a long merge, a short build of an index for a shard
        #: that is being searched, and autotuning. None is waited for under another lock.
        self.long_job = threading.Lock()
        self.short_build = threading.Lock()
        self.autotune_slot = threading.Lock()
        self._clients = ActiveSet[Client](lambda client: client.is_idle())
        self._closed = False
        self._woken = threading.Condition()
        self._threads = [
            # Daemons, so that a program which forgets to close its engine still ends.
            threading.Thread(target=self._work, args=[ask], name=f"nearkin-{ask}", daemon=True)
            for ask in ("next_merge", "next_merge", "next_autotune", "next_check")
        ]
        for thread in self._threads:
            thread.start()

    def add(self, client: Client) -> None:
        self._clients.add(client)

    def remove(self, client: Client) -> None:
        self._clients.remove(client)

    def wake(self, client: Client) -> None:
        """Ask a client for jobs now."""
        self._clients.activate(client)
        with self._woken:
            self._woken.notify_all()

    def close(self) -> None:
        with self._woken:
            self._closed = True
            self._woken.notify_all()
        for thread in self._threads:
            thread.join()

    def _work(self, ask: str) -> None:
        failing = weakref.WeakSet[Client]()
        while not self._closed:
            if not self._round(ask, failing):
                with self._woken:
                    if not self._closed:
                        self._woken.wait(POLL_SECONDS)

    def _round(self, ask: str, failing: MutableSet[Client]) -> bool:
        """Give each active client a turn, and tell whether any had work.

        One that fails is asked again in the next round, but logged only when it starts to fail.
        """
        worked = False
        for client in self._clients.active():
            try:
                if job := getattr(client, ask)():
                    client.run(job)
                    worked = True
            except Exception:
                if client not in failing:
                    logger.exception("background work failed, and will be tried again")
                failing.add(client)
            else:
                if failing:
                    failing.discard(client)
        return worked
