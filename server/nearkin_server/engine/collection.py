"""A collection as the features see it, and one that lives whole in this process."""

import logging
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from nearkin.errors import NearkinError, NotFound
from nearkin_server.engine.background import Background
from nearkin_server.engine.memo import Memo
from nearkin_server.engine.recall import RecallWatch
from nearkin_server.engine.shard import Shard
from nearkin_server.engine.source import Source
from nearkin_server.engine.status import Status, status_of
from nearkin_server.engine.upkeep import Upkeep
from nearkin_server.storage.entries import Entry, Head
from nearkin_server.storage.files import Files
from nearkin_server.storage.log import Log
from nearkin_server.storage.requests import Request

logger = logging.getLogger(__name__)

#: From the collection as it is under the write lock, to the entry to log and the reply to keep.
Prepare = Callable[[Source], tuple[Entry | None, Any]]


class Collection(ABC):
    def __init__(self, name: str, uid: str) -> None:
        self.name = name
        self.uid = uid
        self.memo = Memo()

    @abstractmethod
    def source(self, lasting: bool = False) -> Source:
        """The collection as it is now. One that is read for over a moment must be `lasting`."""

    @abstractmethod
    def write(self, request: Request | None, prepare: Prepare) -> Any:
        """Log and apply one write, once, and return its reply."""

    @abstractmethod
    def status(self) -> Status: ...

    @abstractmethod
    def wait_until_indexed(self, position: int, seconds: float) -> bool: ...

    @abstractmethod
    def optimize(self, start: bool, seconds: float) -> bool: ...


class LocalCollection(Collection):
    def __init__(self, name: str, uid: str, log: Log, files: Files, background: Background) -> None:
        super().__init__(name, uid)
        self._background = background
        self._watch = RecallWatch()
        self.shard = Shard(log, files, self._watch)
        self._upkeep = Upkeep(name, self.shard, self._watch, background)
        self._writing = threading.Lock()
        self._dropped = False
        self.shard.sweep()
        background.add(self._upkeep)

    def source(self, lasting: bool = False) -> Source:
        return self.shard.snapshot

    def write(self, request: Request | None, prepare: Prepare) -> Any:
        shard = self.shard

        def at_head(head: Head) -> tuple[Entry | None, Any]:
            if head.position != shard.snapshot.head.position:
                raise _Behind(head.position)
            return prepare(shard.snapshot)

        with self._writing:
            if self._dropped:
                raise NotFound(f"collection {self.name!r} has been dropped")
            try:
                entry, reply, position = shard.log.append(request, at_head)
            except _Behind as behind:  # an earlier commit reported a failure, and yet took effect
                shard.catch_up(*behind.args)
                entry, reply, position = shard.log.append(request, at_head)
            shard.advance(entry) if entry else shard.catch_up(position)
        return reply

    def status(self) -> Status:
        return status_of(self.shard, self._watch, self._upkeep.error)

    def wait_until_indexed(self, position: int, seconds: float) -> bool:
        return self._upkeep.wait_until_indexed(position, seconds)

    def optimize(self, start: bool, seconds: float) -> bool:
        return self._upkeep.optimize(start, seconds)

    def close(self, dropped: bool = False) -> None:
        self._background.remove(self._upkeep)
        self._upkeep.close()
        with self._writing:
            self._dropped = dropped
            try:
                if not dropped:
                    self.shard.checkpoint()
                    self.shard.log.database.reclaim()
            except (OSError, NearkinError) as error:
                logger.warning("%r will replay its log when it opens: %s", self.name, error)
            self.shard.log.database.close()


class _Behind(Exception):
    """The log is ahead of the snapshot, at the position given."""
