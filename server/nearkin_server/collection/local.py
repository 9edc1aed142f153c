"""An engine on one data directory."""

import logging
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from nearkin.errors import DataLoss, FailedPrecondition, NearkinError, NotFound
from nearkin_server.collection.collection import Collection
from nearkin_server.collection.commits import Attempt
from nearkin_server.collection.engine import Engine
from nearkin_server.collection.naming import NewCollection
from nearkin_server.collection.status import Status, status_of
from nearkin_server.index.searcher import Searcher
from nearkin_server.memory import MemoryBudget, release_freed
from nearkin_server.shard.optimizer.jobs import Job
from nearkin_server.shard.optimizer.optimizer import Optimizer
from nearkin_server.shard.optimizer.scheduler import Scheduler
from nearkin_server.shard.protocol import Reader
from nearkin_server.shard.reader import ShardKey, ShardReader
from nearkin_server.shard.snapshot import Snapshot
from nearkin_server.shard.writer import ShardWriter
from nearkin_server.storage.catalogue import Catalogue, Names
from nearkin_server.storage.database import Execute
from nearkin_server.storage.directory import Directory
from nearkin_server.storage.entries import CollectionState
from nearkin_server.storage.files import Files
from nearkin_server.storage.log import Log
from nearkin_server.storage.requests import Request

logger = logging.getLogger(__name__)


@dataclass
class _Checkpoint(Job):
    """A checkpoint on a caller's thread. As a job, it cannot run into the collection's close."""

    writer: ShardWriter

    def run(self) -> None:
        self.writer.checkpoint()


def _indexes(snapshot: Snapshot) -> set[Searcher]:
    return {segment.searcher for segment in snapshot.segments if segment.indexing}


class LocalCollection(Collection):
    """A collection that is one shard in this process, which alone writes to its log."""

    def __init__(
        self,
        name: str,
        uid: str,
        log: Log,
        files: Files,
        catalogue: Catalogue,
        scheduler: Scheduler,
    ) -> None:
        super().__init__(name, uid, log, catalogue)
        self.shard = ShardReader(log, files)
        self.writer = ShardWriter(self.shard)
        #: Held for each commit, so that closing waits for the one that is under way.
        self._committing = threading.Lock()
        #: Whether the snapshot is known to be at the end of the log.
        self._is_in_step = True
        self._dropped = False
        self.writer.sweep()
        self._optimizer = Optimizer(name, self.writer, scheduler)

    def reader(self, pinned: bool = False) -> Reader:
        return self.shard.snapshot

    def status(self) -> Status:
        return status_of(self.shard, self._optimizer.error)

    def wait_until_indexed(self, position: int, seconds: float) -> bool:
        is_done = self._optimizer.wait_until_indexed(position, seconds)
        # Other processes find an index only once a manifest names it, which a merge does last.
        if is_done and _indexes(self.shard.snapshot) - _indexes(self.shard.saved):
            self._optimizer.run(_Checkpoint(self.writer))
        return is_done

    def optimize(self, start: bool, seconds: float) -> bool:
        return self._optimizer.optimize(start, seconds)

    def close(self, dropped: bool = False) -> None:
        self._optimizer.close()
        with self._committing:
            self._dropped = dropped
            try:
                if not dropped:
                    self.writer.save_evidence()
                    self.writer.checkpoint()
                    self.log.database.reclaim()
            except (OSError, NearkinError) as error:
                logger.warning("%r will replay its log when it opens: %s", self.name, error)
            self.log.database.close()

    def _commit(self, attempts: Sequence[Attempt]) -> None:
        with self._committing:
            if self._dropped:
                raise NotFound(f"collection {self.name!r} has been dropped")
            if not self._is_in_step:  # A commit that reported a failure may have taken effect.
                self.shard.catch_up(self.log.state().position)
            self._is_in_step = False
            self.shard.advance(self._check_and_log(attempts))
            self._is_in_step = True

    def _reader_at_end(self, execute: Execute) -> Reader:
        return self.shard.snapshot


class LocalEngine(Engine):
    """The collections of one data directory. `nearkin serve` and `nearkin.open` make it."""

    def __init__(self, path: Path, memory: MemoryBudget | None = None) -> None:
        self._directory = Directory(path)
        super().__init__(self._directory.catalogue, memory or MemoryBudget())
        self._scheduler = Scheduler(self.memory)
        self._collections: dict[str, LocalCollection | DataLoss] = {}
        #: Whether the directory may hold the files of a collection that has no name.
        self._has_leftovers = True
        try:
            self._follow(self._catalogue.read())
            self.jobs.fail_unfinished()
            self.drop_abandoned_drafts()
        except BaseException:
            self.close()
            raise

    def collection(self, uid: str) -> Collection:
        collection = self._collections.get(uid)
        if collection is None:
            raise NotFound("the collection has been dropped")
        if isinstance(collection, DataLoss):
            raise DataLoss(*collection.args)
        return collection

    def shards(self) -> dict[ShardKey, ShardReader]:
        collections = self._collections.copy().items()
        return {(uid, 0): own.shard for uid, own in collections if isinstance(own, LocalCollection)}

    def stage(self, name: str, state: CollectionState, request: Request | None) -> str:
        """A cluster's backup is restored as one shard."""
        settings = replace(state.schema.settings, shards=1, replicas=1)
        state = replace(state, schema=replace(state.schema, settings=settings))
        return super().stage(name, state, request)

    def close(self) -> None:
        self.jobs.close()
        with self._changing:
            for collection in self._collections.values():
                if isinstance(collection, LocalCollection):
                    collection.close()
            self._scheduler.close()
            self._directory.close()

    def _lay_out(self, new: NewCollection, execute: Execute) -> None:
        if (settings := new.state.schema.settings).shards > 1 or settings.replicas > 1:
            raise FailedPrecondition("shards and replicas need a cluster, and this is one node")
        self._directory.create(new.uid, new.state)
        # It is opened before the commit, so that a collection which cannot be opened is not made.
        self._collections[new.uid] = self._open(new.name, new.uid)

    def _remove(self, uid: str, execute: Execute) -> None:
        """A collection has a database of its own, which `_follow` removes after the commit."""

    def _follow(self, names: Names) -> None:
        self._serve(names)
        if not self._has_leftovers:
            return
        try:
            self._directory.remove_all_but(set(names.uids.values()))
            self._has_leftovers = False
        except OSError as error:  # the change has been made, so it must not seem to fail
            logger.warning(
                "the files of a dropped collection stay until the next change: %s", error
            )

    def _recover(self) -> None:
        # No file is removed: after a failed commit, a restart may find either catalogue.
        self._has_leftovers = True
        with suppress(NearkinError, OSError):
            self._serve(self._catalogue.read())

    def _serve(self, names: Names) -> None:
        for name, uid in names.uids.items():
            if uid not in self._collections:
                self._collections[uid] = self._open(name, uid)
        if dropped := self._collections.keys() - names.uids.values():
            self._has_leftovers = True
            for uid in dropped:
                self._close_dropped(uid)
            release_freed()

    def _close_dropped(self, uid: str) -> None:
        if isinstance(collection := self._collections.pop(uid), LocalCollection):
            collection.close(dropped=True)

    def _open(self, name: str, uid: str) -> LocalCollection | DataLoss:
        try:
            log, files = self._directory.open(uid)
            try:
                return LocalCollection(name, uid, log, files, self._catalogue, self._scheduler)
            except BaseException:
                log.database.close()
                raise
        except DataLoss as error:
            logger.error("collection %r cannot be served: %s", name, error)
            return DataLoss(f"collection {name!r} cannot be served: {error}")
