"""Following one shard: its manifest, its files and its log, into snapshots."""

import threading
import time
from collections.abc import Iterable, Sequence
from dataclasses import replace

from nearkin.errors import DataLoss
from nearkin_server.segment.data import SegmentData
from nearkin_server.segment.segment import Segment
from nearkin_server.segment.sizes import batch_bytes
from nearkin_server.segment.store import SegmentStore
from nearkin_server.shard.apply import apply
from nearkin_server.shard.history import History
from nearkin_server.shard.partition import own_part
from nearkin_server.shard.snapshot import Snapshot
from nearkin_server.storage.entries import Entry
from nearkin_server.storage.files import Files
from nearkin_server.storage.log import Log, Manifest, Trimmed

# An entry counts for this much beside its rows, so that a start has few small ones to replay.
_ENTRY_BYTES = 16_384
# The version of the empty manifest that a reader starts from, whose snapshot no read may get.
_UNLOADED = -1

#: A collection's uid, and the number of one of its shards.
ShardKey = tuple[str, int]


class ShardReader:
    """The latest snapshot of one shard. It maps files and replays the log, and writes nothing.

    Every process that serves a shard has one: the writer, which puts a `ShardWriter` beside it, a
    server's further workers, a read-only client and a cluster's replica. Any thread may use it.
    `snapshot` is replaced under `lock`, and read without it. `manifest` is replaced under
    `manifest_lock`, which is held for long and is taken before `lock`.
    """

    def __init__(
        self,
        log: Log,
        files: Files,
        number: int = 0,
        history: History | None = None,
        held: Sequence[Segment] = (),
    ) -> None:
        """`history` is given each snapshot that is replaced by a later one. The vectors and
        indexes of the segments `held` are not loaded again."""
        self.log = log
        self.number = number
        self.lock = threading.RLock()
        self.manifest_lock = threading.RLock()
        #: The segments that merges are reading. New rows must not join them.
        self.claimed: set[SegmentData] = set()
        #: Notified when segments stop being claimed.
        self.claims_changed = threading.Condition(self.lock)
        self.last_write = time.monotonic()
        #: About how much of the log the next checkpoint will trim.
        self.logged_bytes = 0
        #: Whether the segments may name files that another process has removed.
        self.needs_reload = False
        self._history = history
        state = log.state()
        self.store = SegmentStore(files, state.schema.settings)
        self.manifest = Manifest(replace(state, position=0), [], _UNLOADED)
        #: The latest snapshot, and the one that the manifest holds.
        self.snapshot = self.saved = Snapshot(self.manifest.state, [])
        self.reload(held)
        self.catch_up(state.position)

    def advance(self, entries: Iterable[Entry]) -> None:
        """Apply and publish the entries that come next in the log."""
        with self.lock:
            for entry in entries:
                before, own = self.snapshot, own_part(entry, self.number)
                after = apply(before, own, self.claimed)
                if self._history:  # This comes first, so that its position is never missing.
                    self._history.add(before, after)
                self.snapshot = after
                self.last_write = time.monotonic()
                self.logged_bytes += _ENTRY_BYTES + batch_bytes(own.batch)

    def catch_up(self, position: int) -> None:
        """Come up to a position that the log has reached."""
        while True:
            version = self.manifest.version
            try:
                with self.lock:
                    self.advance(self.log.entries(self.snapshot.state.position, position))
                return
            except Trimmed:  # Another process's checkpoint has overtaken this one.
                self.reload()
                if self.manifest.version == version:
                    name = self.log.database.name
                    raise DataLoss(f"{name} is damaged: writes are missing") from None

    def reload(self, held: Sequence[Segment] = ()) -> None:
        """Start again from the latest manifest. Reads go on while its files are fetched."""
        with self.manifest_lock:
            while True:
                manifest = self.log.manifest(self.number)
                try:
                    self._adopt(manifest, held)
                    return
                except (DataLoss, Trimmed):
                    # Its files and entries may be gone because a newer one has replaced it.
                    if self.log.manifest(self.number).version == manifest.version:
                        raise

    def replace_segments(self, segments: Sequence[Segment]) -> None:
        """Replace the segments with others that hold the same rows. The caller holds `lock`."""
        self.snapshot = Snapshot(self.snapshot.state, segments)

    def _adopt(self, manifest: Manifest, held: Sequence[Segment]) -> None:
        self.needs_reload = True
        segments = self.store.load(manifest.segments, held or self.snapshot.segments)
        saved = snapshot = Snapshot(manifest.state, segments)
        with self.lock:
            for entry in self.log.entries(manifest.state.position, self.snapshot.state.position):
                snapshot = apply(snapshot, own_part(entry, self.number), self.claimed)
            if self._history and self.manifest.version != _UNLOADED:
                self._history.add(self.snapshot, snapshot)
            self.manifest, self.saved, self.snapshot = manifest, saved, snapshot
            self.logged_bytes, self.needs_reload = 0, False
