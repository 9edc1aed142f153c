"""Group commit: the writes that wait for a collection at one moment share a transaction.

There is no timer and no thread for this. The first writer in the queue commits for all who are
behind it, while later ones gather. Each write keeps its own checks, error and reply.
"""

import threading
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

from nearkin.core.columns import ID
from nearkin.core.schema import Batch
from nearkin.errors import NearkinError
from nearkin_server.collection.writes import Write, last_of_each
from nearkin_server.shard.protocol import Reader
from nearkin_server.storage.catalogue import Catalogue, Names
from nearkin_server.storage.entries import Entry
from nearkin_server.storage.requests import Reply, Request

# A commit takes no further write once it has this many, or rows of this size. A large write gains
# nothing from company, and would hold the small ones up.
MOST_WRITES = 64
_MOST_BYTES = 256 << 10
_MOST_ROWS = 4096


class Attempt:
    """One try of a write on one collection, from the queue to its outcome.

    The caller's thread makes it, and the thread that leads its commit fills the outcome in.
    """

    def __init__(
        self,
        write: Write | NearkinError | None,
        request: Request | None,
        size: int = 0,
        alias: tuple[str, Names] | None = None,
    ) -> None:
        """If the request has had a reply, that is the outcome, and the rest does not matter.

        Args:
            write: What to write; or the error to refuse it with; or None, only to ask.
            size: About the bytes of its rows.
            alias: The name or alias that led here, and the names that it was resolved in.
        """
        self.write, self.request, self.size, self.alias = write, request, size, alias
        #: A reply or an exception. It stays None if there was nothing to write, or the alias moved.
        self.outcome: Any = None
        #: Whether a commit has taken it up. Its outcome holds only once that commit has ended.
        self.is_settled = False
        #: Held until its commit has ended, or until it is to lead one.
        self.wakeup = threading.Lock()
        self.wakeup.acquire()

    def fail(self, error: BaseException) -> None:
        # A traceback would keep the snapshot and the rows in a cycle. Only a fault's is logged.
        self.outcome = error.with_traceback(None) if isinstance(error, NearkinError) else error
        self.is_settled = True


class CommitQueue:
    """The attempts that wait for one collection, in the order in which they came."""

    def __init__(self) -> None:
        self._waiting = deque[Attempt]()
        self._lock = threading.Lock()

    def add(self, attempts: Sequence[Attempt]) -> None:
        """The caller must then `wait` for each of them, in this order."""
        with self._lock:
            if attempts and not self._waiting:
                attempts[0].wakeup.release()
            self._waiting.extend(attempts)

    def wait(self, attempt: Attempt) -> list[Attempt]:
        """Wait until the attempt has been committed, or until it is first in the queue.

        In the second case, this returns the attempts that the caller must commit and `release`.
        """
        attempt.wakeup.acquire()
        if attempt.is_settled:
            return []
        with self._lock:
            attempts = list(islice(self._waiting, MOST_WRITES))
        size = 0
        for number, own in enumerate(attempts):
            size += own.size
            if number and size > _MOST_BYTES:
                return attempts[:number]
        return attempts

    def release(self) -> None:
        """Wake those that the leader has settled, and let the next in the queue lead."""
        with self._lock:
            waiting = self._waiting
            waiting.popleft()
            while waiting and waiting[0].is_settled:
                waiting.popleft().wakeup.release()
            if waiting:
                waiting[0].wakeup.release()


class Commit:
    """Checks attempts in turn under the log's write lock, and gathers what is to be logged.

    The leader makes one for each transaction. Nothing that it gathers is visible until that has
    ended, so it stops before a write that would read the rows of an earlier one.
    """

    def __init__(self, reader: Reader, catalogue: Catalogue, earlier: dict[str, Reply]) -> None:
        """`reader` is at the end of the log. `earlier` has the attempts' stored replies, by id."""
        #: The replies that are to be stored.
        self.replies: list[Reply] = []
        self._reader, self._catalogue, self._known = reader, catalogue, earlier
        self._state = reader.state
        self._entries: list[Entry] = []

    def check(self, attempts: Sequence[Attempt]) -> None:
        """Settle the first of the attempts, and as many more as can share its transaction."""
        written, rows = set[Any](), 0
        for attempt in attempts:
            write = attempt.write
            if written and isinstance(write, Write) and write.reads_any(self._state, written):
                return
            attempt.is_settled = True
            try:
                entry = self._check(attempt)
            except Exception as error:
                attempt.fail(error)
                continue
            if entry:
                self._entries.append(entry)
                self._state, rows = entry.state, rows + entry.batch.size
                if attempt is attempts[-1] or rows > _MOST_ROWS or entry.action == "alter":
                    return
                written.update(entry.batch.columns[ID].values.tolist())

    def entries(self) -> list[Entry]:
        """What to log. Neighbours that are alike become one entry, which is applied at the cost
        of one."""
        if len(self._entries) < 2:
            return self._entries
        runs: list[list[Entry]] = []
        for entry in self._entries:
            if runs and _shape(runs[-1][0]) == _shape(entry):
                runs[-1].append(entry)
            else:
                runs.append([entry])
        first = self._reader.state.position + 1
        return [_joined(run, position) for position, run in enumerate(runs, first)]

    def _check(self, attempt: Attempt) -> Entry | None:
        request = attempt.request
        if request and (earlier := self._known.get(request.id)):
            attempt.outcome = earlier.to(request)
            return None
        if not isinstance(attempt.write, Write):
            attempt.outcome = attempt.write
            return None
        if attempt.alias and self._catalogue.current().has_moved(*attempt.alias):
            return None
        entry, attempt.outcome = attempt.write.check(self._state, self._reader)
        if request:
            self._known[request.id] = reply = Reply(request, attempt.outcome)
            self.replies.append(reply)
        return entry


def _shape(entry: Entry) -> tuple[Any, ...]:
    return entry.action, {name: column.type for name, column in entry.batch.columns.items()}


def _joined(run: Sequence[Entry], position: int) -> Entry:
    batch, last = last_of_each(Batch.join([entry.batch for entry in run])), run[-1]
    return last._replace(batch=batch, state=replace(last.state, position=position), points=None)
