"""An engine on one data directory."""

import logging
import threading
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from nearkin.errors import DataLoss, FailedPrecondition, NearkinError, NotFound
from nearkin_server.collection.collection import Collection, Prepare
from nearkin_server.collection.engine import Engine
from nearkin_server.collection.status import Status, status_of
from nearkin_server.memory import MemoryBudget, release_freed
from nearkin_server.shard.optimizer.optimizer import Optimizer
from nearkin_server.shard.optimizer.scheduler import Scheduler
from nearkin_server.shard.protocol import Reader
from nearkin_server.shard.shard import Shard
from nearkin_server.storage.catalogue import Names
from nearkin_server.storage.database import Execute
from nearkin_server.storage.directory import Directory
from nearkin_server.storage.entries import CollectionState, Entry
from nearkin_server.storage.files import Files
from nearkin_server.storage.log import Log
from nearkin_server.storage.requests import Request

logger = logging.getLogger(__name__)


class LocalCollection(Collection):
    def __init__(self, name: str, uid: str, log: Log, files: Files, scheduler: Scheduler) -> None:
        super().__init__(name, uid)
        self._scheduler = scheduler
        self.shard = Shard(log, files)
        self._optimizer = Optimizer(name, self.shard, scheduler)
        self._writing = threading.Lock()
        self._dropped = False
        self.shard.sweep()
        scheduler.add(self._optimizer)

    def reader(self, pinned: bool = False) -> Reader:
        return self.shard.snapshot

    def write(self, request: Request | None, prepare: Prepare) -> Any:
        shard = self.shard

        def at_state(state: CollectionState) -> tuple[Entry | None, Any]:
            if state.position != shard.snapshot.state.position:
                raise _Behind(state.position)
            return prepare(shard.snapshot)

        with self._writing:
            if self._dropped:
                raise NotFound(f"collection {self.name!r} has been dropped")
            try:
                entry, reply, position = shard.log.append(request, at_state)
            except _Behind as behind:  # an earlier commit reported a failure, and yet took effect
                shard.catch_up(*behind.args)
                entry, reply, position = shard.log.append(request, at_state)
            shard.advance(entry) if entry else shard.catch_up(position)
        return reply

    def status(self) -> Status:
        return status_of(self.shard, self._optimizer.error)

    def wait_until_indexed(self, position: int, seconds: float) -> bool:
        return self._optimizer.wait_until_indexed(position, seconds)

    def optimize(self, start: bool, seconds: float) -> bool:
        return self._optimizer.optimize(start, seconds)

    def close(self, dropped: bool = False) -> None:
        self._scheduler.remove(self._optimizer)
        self._optimizer.close()
        with self._writing:
            self._dropped = dropped
            try:
                if not dropped:
                    self._optimizer.save_evidence()
                    self.shard.checkpoint()
                    self.shard.log.database.reclaim()
            except (OSError, NearkinError) as error:
                logger.warning("%r will replay its log when it opens: %s", self.name, error)
            self.shard.log.database.close()


class _Behind(Exception):
    """The log is ahead of the snapshot, at the position given."""


class LocalEngine(Engine):
    def __init__(self, path: Path, memory: MemoryBudget | None = None) -> None:
        self._directory = Directory(path)
        super().__init__(self._directory.catalogue, memory or MemoryBudget())
        self._scheduler = Scheduler(self.memory.spare)
        self._names = Names()
        self._collections: dict[str, LocalCollection | DataLoss] = {}
        try:
            self._follow(self._catalogue.read())
        except BaseException:
            self.close()
            raise

    def names(self) -> Names:
        return self._names

    def collection(self, uid: str) -> Collection:
        collection = self._collections.get(uid)
        if collection is None:
            raise NotFound("the collection has been dropped")
        if isinstance(collection, DataLoss):
            raise DataLoss(*collection.args)
        return collection

    def stage(self, name: str, state: CollectionState, request: Request | None) -> str:
        """A cluster's backup is restored as one shard."""
        settings = replace(state.schema.settings, shards=1, replicas=1)
        state = replace(state, schema=replace(state.schema, settings=settings))
        return super().stage(name, state, request)

    def close(self) -> None:
        with self._changing:
            for collection in self._collections.values():
                if isinstance(collection, LocalCollection):
                    collection.close()
            self._scheduler.close()
            self._directory.close()

    def _lay_out(self, name: str, uid: str, state: CollectionState, execute: Execute) -> None:
        if (settings := state.schema.settings).shards > 1 or settings.replicas > 1:
            raise FailedPrecondition("shards and replicas need a cluster, and this is one node")
        self._directory.create(uid, state)
        # It is opened before the commit, so that a collection which cannot be opened is not made.
        self._collections[uid] = self._open(name, uid)

    def _follow(self, names: Names) -> None:
        self._serve(names)
        try:
            self._directory.remove_all_but(set(names.uids.values()))
        except OSError as error:  # the change has been made, so it must not seem to fail
            logger.warning(
                "the files of a dropped collection stay until the next change: %s", error
            )

    def _recover(self) -> None:
        # No file is removed: after a failed commit, a restart may find either catalogue.
        with suppress(NearkinError, OSError):
            self._serve(self._catalogue.read())

    def _serve(self, names: Names) -> None:
        for name, uid in names.uids.items():
            if uid not in self._collections:
                self._collections[uid] = self._open(name, uid)
        self._names = names
        if dropped := self._collections.keys() - names.uids.values():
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
                return LocalCollection(name, uid, log, files, self._scheduler)
            except BaseException:
                log.database.close()
                raise
        except DataLoss as error:
            logger.error("collection %r cannot be served: %s", name, error)
            return DataLoss(f"collection {name!r} cannot be served: {error}")
