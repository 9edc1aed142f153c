"""One node's copy of one shard, which follows a log that other nodes write to."""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable

from nearkin.core.columns import ID
from nearkin.errors import DataLoss
from nearkin_server.cluster.sharding import shard_of
from nearkin_server.cluster.shared_store import SharedFiles
from nearkin_server.collection.status import Status, status_of
from nearkin_server.segment.columns import Layer
from nearkin_server.shard.apply import apply, stamped
from nearkin_server.shard.optimizer.optimizer import Optimizer
from nearkin_server.shard.optimizer.scheduler import Scheduler
from nearkin_server.shard.protocol import Outdated
from nearkin_server.shard.shard import Overtaken, Shard
from nearkin_server.shard.snapshot import Snapshot
from nearkin_server.storage.entries import Entry
from nearkin_server.storage.log import Log, Manifest, Trimmed
from nearkin_server.storage.records import files_in

_KEPT_BYTES = 256 << 20


class _Kept:
    """Snapshots by position: up to a count and a size, for a time after their last use."""

    def __init__(self, count: int, seconds: float) -> None:
        self._count, self._seconds = count, seconds
        self._snapshots = OrderedDict[int, tuple[float, Snapshot, int]]()
        self._lock = threading.Lock()

    def get(self, position: int) -> Snapshot | None:
        return self._snapshots.get(position, (0, None, 0))[1]

    def add(self, snapshot: Snapshot, size: int = 0) -> None:
        with self._lock:
            until = time.monotonic() + self._seconds
            self._snapshots[snapshot.state.position] = until, snapshot, size
            self._snapshots.move_to_end(snapshot.state.position)
        self.expire()

    def expire(self) -> None:
        with self._lock:
            while (kept := self._snapshots) and (
                len(kept) > self._count
                or (len(kept) > 4 and sum(own[2] for own in kept.values()) > _KEPT_BYTES)
                or next(iter(kept.values()))[0] < time.monotonic()
            ):
                kept.popitem(last=False)


class Replica(Shard):
    """One replica leads: it merges, indexes and checkpoints, and the others load what it made.

    Two that both think they lead do no harm. Only one can replace the manifest that they began
    from, and the other starts again from the new one.
    """

    def __init__(
        self,
        name: str,
        log: Log,
        files: SharedFiles,
        number: int,
        scheduler: Scheduler,
        leads: Callable[[], bool],
    ) -> None:
        self._files, self._scheduler, self._leads = files, scheduler, leads
        self._recent, self._pinned = _Kept(128, 5), _Kept(16, 300)
        self._needs_reload = False
        super().__init__(log, files, number)
        self._optimizer = Optimizer(name, self, scheduler)
        scheduler.add(self._optimizer)

    @property
    def leads(self) -> bool:
        return self._leads()

    def at(self, position: int, pinned: bool = False) -> Snapshot:
        if self.snapshot.state.position < position:
            self.follow(position)
        snapshot: Snapshot | None = self.snapshot
        if snapshot and snapshot.state.position != position:
            snapshot = self._recent.get(position) or self._pinned.get(position)
        if snapshot is None:
            raise Outdated(f"shard {self.number} has moved on from position {position}")
        if pinned:
            self._pinned.add(snapshot)
        return snapshot

    def follow(self, position: int, version: int = 0) -> None:
        """Come up to a position of the log, and to a version of the manifest."""
        self._recent.expire()
        self._pinned.expire()
        if version > self.manifest.version and self._checkpointing.acquire(blocking=False):
            try:  # the version may be that of a checkpoint of ours, which has just ended
                if version > self.manifest.version:
                    self._open()
            finally:
                self._checkpointing.release()
        self.catch_up(position)

    def status(self, position: int) -> Status:
        self.follow(position)
        return status_of(self, self._optimizer.error)

    def maintain(self, position: int, optimize: bool, start: bool, seconds: float) -> bool:
        self.follow(position, self.log.manifest(self.number).version)
        if optimize and self.leads:
            return self._optimizer.optimize(start, seconds)
        # Nothing wakes a follower that waits, so it is asked again soon.
        return self._optimizer.wait_until_indexed(
            position, seconds if self.leads else min(seconds, 0.05)
        )

    def close(self) -> None:
        self._scheduler.remove(self._optimizer)
        self._optimizer.close()

    def sweep(self) -> None:
        with self._checkpointing:  # downloads are not swept while they are loaded
            super().sweep()

    def catch_up(self, position: int) -> None:
        try:
            self._replay(position)
        except Trimmed:  # a checkpoint has overtaken this replica
            self._open()
            self.catch_up(position)

    def _own(self, entry: Entry) -> Entry:
        batch = stamped(entry)
        owners = shard_of(batch.columns[ID], entry.state.schema.settings.shards)
        return entry._replace(batch=batch.take(owners == self.number))

    def _apply(self, entry: Entry) -> None:
        before = self.snapshot
        self._recent.add(before)
        super()._apply(self._own(entry))
        replaced = _layers(before) - _layers(self.snapshot)  # only the old snapshot holds these
        self._recent.add(before, sum(layer.nbytes for layer in replaced))

    def _open(self) -> None:
        """Start again from the latest manifest. Reads go on while its files are fetched."""
        with self._checkpointing:
            while True:
                manifest = self.log.manifest(self.number)
                try:
                    self._adopt(manifest)
                    break
                except (DataLoss, Trimmed):
                    if self.log.manifest(self.number).version == manifest.version:
                        raise
            self.sweep()

    def _adopt(self, manifest: Manifest) -> None:
        self._needs_reload = True
        segments = self.store.load(manifest.segments, self.snapshot.segments)
        saved = snapshot = Snapshot(manifest.state, segments)
        with self.lock:
            for entry in self.log.entries(manifest.state.position, self.snapshot.state.position):
                snapshot = apply(snapshot, self._own(entry), self.claimed)
            self._recent.add(self.snapshot)
            self.manifest, self.saved, self.snapshot = manifest, saved, snapshot
            self.logged_bytes, self._needs_reload = 0, False

    def _save(self, snapshot: Snapshot) -> None:
        # Listed first: only a node that starts from the new manifest can add a file that counts.
        before = self._files.shared_names()
        try:
            if self._needs_reload:
                raise Overtaken
            super()._save(snapshot)
        except Overtaken:
            self._open()
        else:
            self._files.remove_shared(before - {f.name for f in files_in(self.manifest.segments)})

    def _commit_unknown(self, manifest: Manifest) -> None:
        """Files that this one names may be removed by whoever replaced the manifest."""
        self._needs_reload = True


def _layers(snapshot: Snapshot) -> set[Layer]:
    columns = (cells for segment in snapshot.segments for cells in segment.columns.values())
    return {layer for cells in columns for layer in cells.layers}
