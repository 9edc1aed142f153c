"""A collection as the features see it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from nearkin_server.collection.commits import Attempt, Commit, CommitQueue
from nearkin_server.collection.statistics_cache import StatisticsCache
from nearkin_server.collection.status import Status
from nearkin_server.shard.protocol import Reader
from nearkin_server.storage.catalogue import Catalogue
from nearkin_server.storage.database import Execute
from nearkin_server.storage.entries import Entry
from nearkin_server.storage.log import Log


class Collection(ABC):
    """One collection, on one node or over a cluster. An engine makes it, for any thread to use."""

    def __init__(self, name: str, uid: str, log: Log, catalogue: Catalogue) -> None:
        self.name = name
        self.uid = uid
        self.log = log
        self.statistics = StatisticsCache()
        self._catalogue = catalogue
        self._queue = CommitQueue()

    @abstractmethod
    def reader(self, pinned: bool = False) -> Reader:
        """The collection as it is now. One that is read for over a moment must be `pinned`."""

    @abstractmethod
    def status(self) -> Status: ...

    @abstractmethod
    def wait_until_indexed(self, position: int, seconds: float) -> bool: ...

    @abstractmethod
    def optimize(self, start: bool, seconds: float) -> bool: ...

    def write(self, attempts: Sequence[Attempt]) -> None:
        """Give each its outcome. A write that has a reply is durable, and the next read sees it."""
        self._queue.add(attempts)
        for attempt in attempts:
            if group := self._queue.wait(attempt):
                try:
                    self._commit(group)
                except BaseException as error:
                    # An outcome may rest on an earlier write of the same commit, so none stands.
                    for own in group:
                        own.fail(error)
                finally:
                    self._queue.release()

    @abstractmethod
    def _commit(self, attempts: Sequence[Attempt]) -> None:
        """Log the attempts with `_check_and_log`, and see that the next read finds them."""

    @abstractmethod
    def _reader_at_end(self, execute: Execute) -> Reader:
        """The rows at the end of the log, inside the transaction that holds its write lock."""

    def _check_and_log(self, attempts: Sequence[Attempt]) -> list[Entry]:
        log, requests = self.log, [attempt.request for attempt in attempts if attempt.request]
        with log.transaction() as execute:
            reader = self._reader_at_end(execute)
            commit = Commit(reader, self._catalogue, log.replies(execute, requests))
            commit.check(attempts)
            entries = commit.entries()
            log.append(execute, entries, commit.replies)
        return entries
