"""An engine that follows a data directory which another process writes, or which none does."""

import logging
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, NoReturn

from nearkin.errors import DataLoss, FailedPrecondition, NearkinError
from nearkin_server import workers
from nearkin_server.collection.collection import Collection
from nearkin_server.collection.commits import Attempt
from nearkin_server.collection.engine import Engine
from nearkin_server.collection.naming import NewCollection
from nearkin_server.collection.status import Status, status_of
from nearkin_server.memory import MemoryBudget, release_freed
from nearkin_server.segment.segment import Segment
from nearkin_server.shard.optimizer.active_set import POLL_SECONDS, ActiveSet
from nearkin_server.shard.optimizer.policy import SERVING_SECONDS
from nearkin_server.shard.optimizer.recall_checks import RecallChecker
from nearkin_server.shard.protocol import Reader
from nearkin_server.shard.reader import ShardKey, ShardReader
from nearkin_server.storage.catalogue import Names
from nearkin_server.storage.database import Execute
from nearkin_server.storage.directory import ReadOnlyDirectory
from nearkin_server.storage.searched import SearchedMark

logger = logging.getLogger(__name__)


class NeedsWriter(FailedPrecondition):
    """Only the process that writes can answer. A server's worker then passes the call on."""


def refuse(what: str) -> NoReturn:
    raise NeedsWriter(
        f"{what} needs the writer, and this client was opened with read_only=True; "
        "call the server or the process that writes"
    )


class ReadOnlyCollection(Collection):
    """A collection whose log another process writes. Its engine brings it up to date."""

    def __init__(
        self, name: str, uid: str, directory: ReadOnlyDirectory, held: Sequence[Segment]
    ) -> None:
        self._counter = directory.changes.counter(uid)
        #: The counter's values before the log, and before the manifest, were last followed.
        self._log_seen = self._manifest_seen = self._counter.read()
        log, files = directory.open(uid)
        super().__init__(name, uid, log, directory.catalogue)
        try:
            self.shard = ShardReader(log, files, held=held)
        except BaseException:
            log.database.close()
            raise
        self._checker = RecallChecker()
        self._mark: SearchedMark | None = None

    def catch_up(self) -> None:
        """Take in every write that has been acknowledged."""
        if (seen := self._counter.read()) != self._log_seen:
            workers.leave_event_loop()
            self.shard.catch_up(self.log.state().position)
            self._log_seen = seen

    def follow_manifest(self) -> None:
        """Take over the writer's latest segments and indexes, and let go of their predecessors.

        The log is left to the next read, so that an idle process does not repeat a whole load.
        """
        if (seen := self._counter.read()) != self._manifest_seen:
            # Damage stays, so it is not met again until the next change. A read will report it.
            with suppress(DataLoss):
                if self.log.manifest_version(0) != self.shard.manifest.version:
                    self.shard.reload()
                    release_freed()
            self._manifest_seen = seen

    def is_idle(self) -> bool:
        """Whether `follow_manifest` and `watch_searches` have nothing to do."""
        if self._counter.read() != self._manifest_seen or self._mark or self._is_searched():
            return False
        return not any(own.searcher.experience.waiting() for own in self.shard.snapshot.segments)

    def watch_searches(self) -> None:
        """Tell the writer whether there are any, and check their recall."""
        segments = self.shard.snapshot.segments
        if not self._is_searched():
            self._mark = None
        elif self._mark is None:
            with suppress(OSError):  # The writer is looking for marks, or has dropped it.
                self._mark = SearchedMark(self.shard.store.files)
        if self._checker.is_due(segments):
            self._checker.check(segments)

    def reader(self, pinned: bool = False) -> Reader:
        return self.shard.snapshot

    def status(self) -> Status:
        self.follow_manifest()
        return status_of(self.shard, None)

    def wait_until_indexed(self, position: int, seconds: float) -> bool:
        refuse("waiting for indexes")

    def optimize(self, start: bool, seconds: float) -> bool:
        refuse("optimizing")

    def _is_searched(self) -> bool:
        since = time.monotonic() - SERVING_SECONDS
        return any(segment.data.last_search > since for segment in self.shard.snapshot.segments)

    def _commit(self, attempts: Sequence[Attempt]) -> None:
        refuse("a write")

    def _reader_at_end(self, execute: Execute) -> Reader:
        refuse("a write")


def _follow_manifests(collections: Iterable[ReadOnlyCollection]) -> None:
    for collection in collections:
        with suppress(NearkinError, OSError):  # A read will meet it too, and report it.
            collection.follow_manifest()


class _Damage(NamedTuple):
    """Why a collection could not be opened. It is tried again once its counter has changed."""

    message: str
    seen: int


class ReadOnlyEngine(Engine):
    """The engine of `nearkin.open(read_only=True)`, and of a server's further workers.

    A read first catches up with the catalogue and the log, if their counters have changed. The
    thread "nearkin-follow" does what no read should wait for: it opens new collections, loads new
    segments, lets go of removed files, and checks recall.
    """

    def __init__(
        self,
        path: Path,
        memory: MemoryBudget | None = None,
        held: Mapping[str, Sequence[Segment]] | None = None,
    ) -> None:
        """`held` has segments that are loaded already, by uid, and need not be loaded again."""
        self._directory = ReadOnlyDirectory(path)
        super().__init__(self._directory.catalogue, memory or MemoryBudget())
        self._counter = self._directory.changes.counter(None)
        #: The catalogue, and the value of its counter before it was read.
        self._names: tuple[int | None, Names] = None, Names()
        self._collections: dict[str, ReadOnlyCollection] = {}
        self._polled = ActiveSet(ReadOnlyCollection.is_idle)
        #: The catalogue as it was last followed.
        self._served: Names | None = None
        self._damage: dict[str, _Damage] = {}
        self._opening: dict[str, threading.Lock] = {}
        self._held = dict(held or {})
        self._following = threading.Lock()
        self._closed = threading.Event()
        self._follower = threading.Thread(target=self._keep_up, name="nearkin-follow", daemon=True)
        try:
            self.follow()
        except BaseException:
            self.close()
            raise
        self._held = {}
        self._follower.start()

    def after_fork(self) -> "ReadOnlyEngine":
        """The engine that takes this one's place in a child process.

        Threads that the child lacks may have held any lock here, or left any state half changed.
        Segments never change, so those alone are taken over, with the memory of their indexes.
        """
        held = {uid: own.shard.snapshot.segments for uid, own in self._collections.items()}
        successor = ReadOnlyEngine(self._directory.path, held=held)
        self._collections, self._polled = {}, ActiveSet(ReadOnlyCollection.is_idle)
        return successor

    def names(self) -> Names:
        seen, names = self._names
        if (now := self._counter.read()) != seen:
            workers.leave_event_loop()
            names = self._catalogue.read()
            self._names = now, names
        return names

    def collection(self, uid: str) -> ReadOnlyCollection:
        """The collection, with every write that was acknowledged before this call."""
        try:
            collection = self._collections.get(uid) or self._open(uid)
            collection.catch_up()
        except (NearkinError, OSError):
            self.names().uid(uid)  # Files that are gone because of a drop are no damage.
            raise
        return collection

    def shards(self) -> dict[ShardKey, ShardReader]:
        return {(uid, 0): own.shard for uid, own in self._collections.copy().items()}

    def follow(self) -> None:
        """Serve the collections that are named, each from its latest manifest."""
        with self._following:
            self._follow_catalogue()
            _follow_manifests(self._collections.copy().values())

    def close(self) -> None:
        self._closed.set()
        if self._follower.is_alive():
            self._follower.join()
        for uid in list(self._opening):
            self._forget(uid)
        self._directory.close()

    def _follow_catalogue(self) -> None:
        is_replaced = self._directory.changes.map_again()
        names = self.names()
        are_all_open = len(self._collections) == len(self._opening) == len(names.uids)
        if names is self._served and are_all_open and not is_replaced:
            return
        # These are listed before the catalogue is read, or a new one could pass for dropped.
        known, names = list(self._opening), self.names()
        uids = set(names.uids.values())
        for uid in known:
            if is_replaced or uid not in uids:
                self._forget(uid)
        for uid in uids - self._collections.keys():
            with suppress(NearkinError, OSError):  # A read will meet it too, and report it.
                self._open(uid)
        self._served = names

    def _open(self, uid: str) -> ReadOnlyCollection:
        workers.leave_event_loop()
        with self._opening.setdefault(uid, threading.Lock()):
            if collection := self._collections.get(uid):
                return collection
            names, seen = self.names(), self._directory.changes.counter(uid).read()
            name = names.name(names.uid(uid))
            if (damage := self._damage.get(uid)) is None or damage.seen != seen:
                try:
                    held = self._held.get(uid, ())
                    collection = ReadOnlyCollection(name, uid, self._directory, held)
                except DataLoss as error:
                    damage = self._damage[uid] = _Damage(str(error), seen)
                else:
                    self._collections[uid] = collection
                    self._polled.add(collection)
                    return collection
            raise DataLoss(f"collection {name!r} cannot be served: {damage.message}")

    def _forget(self, uid: str) -> None:
        with self._opening[uid]:
            del self._opening[uid]
            self._damage.pop(uid, None)
            if collection := self._collections.pop(uid, None):
                self._polled.remove(collection)
                collection.log.database.close()

    def _keep_up(self) -> None:
        is_failing = False
        while not self._closed.wait(POLL_SECONDS):
            try:
                with workers.Allowance(alone=True):
                    self._poll()
                is_failing = False
            except Exception:
                if not is_failing:
                    logger.exception("%s cannot be followed", self._directory.path)
                is_failing = True

    def _poll(self) -> None:
        with self._following:
            self._follow_catalogue()
            _follow_manifests(active := self._polled.active())
        for collection in active:
            collection.watch_searches()

    def _lay_out(self, new: NewCollection, execute: Execute) -> None:
        refuse("a new collection")

    def _remove(self, uid: str, execute: Execute) -> None:
        refuse("a drop")

    def _follow(self, names: Names) -> None:
        """No change is made here, so there is none to follow."""

    def _recover(self) -> None:
        """A refused change leaves nothing behind."""
