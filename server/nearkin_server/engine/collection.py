"""A collection as the features see it, and one that lives whole in this process."""

import logging
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from nearkin.errors import NearkinError, NotFound
from nearkin_server.engine.background import Background
from nearkin_server.engine.memo import Memo
from nearkin_server.engine.recall import RecallWatch
from nearkin_server.engine.shard import Shard
from nearkin_server.engine.source import Source
from nearkin_server.engine.upkeep import Upkeep
from nearkin_server.index.choice import USUAL_K, least_indexed_rows
from nearkin_server.index.searcher import Target
from nearkin_server.storage.entries import Entry, Head
from nearkin_server.storage.files import Files
from nearkin_server.storage.log import Log
from nearkin_server.storage.requests import Request

logger = logging.getLogger(__name__)

#: From the collection as it is under the write lock, to the entry to log and the reply to keep.
Prepare = Callable[[Source], tuple[Entry | None, Any]]

_LEAST_LIVE_SAMPLE = 32


@dataclass(frozen=True)
class Status:
    rows: int
    index: str
    index_reason: str
    measured_recall: float
    recall_sample: int
    recall_is_live: bool
    segments: int
    unindexed_rows: int
    bytes: int
    background_error: str | None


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
        snapshot, watch = self.shard.snapshot, self._watch
        settings, segments = snapshot.head.schema.settings, snapshot.segments
        main = max(segments, key=lambda segment: segment.live.count, default=None)
        unindexed = sum(segment.live.count for segment in segments if not segment.indexing)
        index, reason = "flat", "exact search is quick for so few rows"
        if main and main.indexing:
            index, reason = main.indexing.kind, main.indexing.reason
        elif settings.index == "flat" or settings.recall >= 1:
            reason = "exact search was asked for"
        elif unindexed >= least_indexed_rows(settings):
            reason = "an index is being built"
        plan = main.searcher.plan(USUAL_K, Target(settings.recall)) if main else None
        recall, sample = plan.effort[2:] if plan else (1.0, 0)
        is_live = plan is not None and watch.measured[1] >= _LEAST_LIVE_SAMPLE
        if is_live:
            recall, sample = watch.measured
        if plan and watch.stretch > 1:
            reason += f"; widened {watch.stretch:.1f} times for the live queries"
        stored = sum(file.size for file in self.shard.store.files_of(segments))
        return Status(
            rows=sum(segment.live.count for segment in segments),
            index=index,
            index_reason=reason,
            measured_recall=recall,
            recall_sample=sample,
            recall_is_live=is_live,
            segments=len(segments),
            unindexed_rows=unindexed,
            bytes=stored + self.shard.logged_bytes,
            background_error=self._upkeep.error,
        )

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
