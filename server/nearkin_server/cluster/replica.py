"""One node's copy of one shard, which follows a log that other nodes write to."""

from collections.abc import Callable

from nearkin_server import workers
from nearkin_server.collection.read_only import NeedsWriter
from nearkin_server.collection.status import Status, status_of
from nearkin_server.shard.history import History
from nearkin_server.shard.optimizer.optimizer import Optimizer
from nearkin_server.shard.optimizer.scheduler import Scheduler
from nearkin_server.shard.protocol import Outdated
from nearkin_server.shard.reader import ShardReader
from nearkin_server.shard.snapshot import Snapshot
from nearkin_server.shard.writer import ShardWriter
from nearkin_server.storage.files import Files
from nearkin_server.storage.log import Log

# Nothing wakes a follower that waits for its leader's index, so it is asked again this soon.
_FOLLOWER_WAIT_SECONDS = 0.05


class Replica:
    """A shard's reader, writer and optimizer on one node. The engine makes it, for any thread.

    One replica leads: it merges, indexes and checkpoints, and the others load what it made. Two
    that both think they lead do no harm. Only one can replace the manifest that they began from,
    and the other starts again from the new one. A node's further workers never lead, and share the
    files of its first process, which alone sweeps them.
    """

    def __init__(
        self,
        name: str,
        log: Log,
        files: Files,
        number: int,
        scheduler: Scheduler,
        leads: Callable[[], bool],
        is_worker: bool,
    ) -> None:
        self._leads, self._is_worker = leads, is_worker
        self._history = History()
        self.shard = ShardReader(log, files, number, self._history)
        self._writer = ShardWriter(self.shard)
        #: The version of the manifest at the last sweep of this node's copies of the files.
        self._swept_version = self.shard.manifest.version
        self._optimizer = Optimizer(name, self._writer, scheduler, leads)

    def at(self, position: int, pinned: bool = False) -> Snapshot:
        """The shard at a position that the log has reached."""
        if self.shard.snapshot.state.position < position:
            workers.leave_event_loop()
            self.shard.catch_up(position)
        snapshot: Snapshot | None = self.shard.snapshot
        if snapshot and snapshot.state.position != position:
            snapshot = self._history.get(position)
        if snapshot is None:
            raise Outdated(f"shard {self.shard.number} has moved on from position {position}")
        if pinned:
            self._history.pin(snapshot)
        return snapshot

    def follow(self, position: int, version: int = 0) -> None:
        """Come up to a position of the log, and to a version of the manifest."""
        shard = self.shard
        self._history.expire()
        is_new = max(version, shard.manifest.version) > self._swept_version
        # A checkpoint may hold the lock for long, and the next call will try again.
        if is_new and shard.manifest_lock.acquire(blocking=False):
            try:
                if version > shard.manifest.version:
                    shard.reload()
                if not self._is_worker:
                    self._writer.sweep()
                self._swept_version = shard.manifest.version
            finally:
                shard.manifest_lock.release()
        shard.catch_up(position)

    def status(self, position: int) -> Status:
        if self._is_worker:  # It lacks the evidence of the others, and their background errors.
            raise NeedsWriter("a shard's status comes from its node's first process")
        self.follow(position)
        return status_of(self.shard, self._optimizer.error)

    def maintain(self, position: int, optimize: bool, start: bool, seconds: float) -> bool:
        """Whether indexing, or optimizing, covers a position of the log within the time."""
        self.follow(position, self.shard.log.manifest(self.shard.number).version)
        if not self._leads():
            seconds = min(seconds, _FOLLOWER_WAIT_SECONDS)
        elif optimize:
            return self._optimizer.optimize(start, seconds)
        return self._optimizer.wait_until_indexed(position, seconds)

    def close(self) -> None:
        self._optimizer.close()
