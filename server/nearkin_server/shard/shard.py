"""The rows that one process holds of a collection: its latest snapshot, and its checkpoints."""

import threading
import time
from collections.abc import Callable, Sequence

from nearkin.errors import DataLoss
from nearkin_server.segment.segment import Segment, SegmentData
from nearkin_server.segment.store import SegmentStore
from nearkin_server.shard.apply import apply
from nearkin_server.shard.snapshot import Snapshot
from nearkin_server.storage.entries import Entry
from nearkin_server.storage.files import File, Files
from nearkin_server.storage.log import Log, Manifest, Trimmed
from nearkin_server.storage.records import files_in


class Overtaken(Exception):
    """Another process has replaced the manifest."""


class Shard:
    """The snapshot is replaced under `lock`, and read without it."""

    def __init__(self, log: Log, files: Files, number: int = 0) -> None:
        self.log = log
        self.number = number
        self.lock = threading.RLock()
        #: The bodies that merges are reading.
        self.claimed: set[SegmentData] = set()
        self.last_write = time.monotonic()
        #: About how much of the log the next checkpoint will trim.
        self.logged_bytes = 0
        self._checkpointing = threading.RLock()
        self._maybe_committed: set[File] = set()
        self.manifest = log.manifest(number)
        self.store = SegmentStore(files, self.manifest.state.schema.settings)
        self.snapshot = self.saved = Snapshot(self.manifest.state, [])
        self._open()

    @property
    def leads(self) -> bool:
        """Whether this process is the one that merges and checkpoints the shard."""
        return True

    def _open(self) -> None:
        segments = self.store.load(self.manifest.segments)
        self.snapshot = self.saved = Snapshot(self.manifest.state, segments)
        self.catch_up(self.log.state().position)

    def advance(self, entry: Entry) -> None:
        """Apply an entry that is in the log, after any that came before it."""
        with self.lock:
            self.catch_up(entry.state.position - 1)
            if self.snapshot.state.position < entry.state.position:
                self._apply(entry)

    def catch_up(self, position: int) -> None:
        try:
            self._replay(position)
        except Trimmed:
            raise DataLoss(f"{self.log.database.name} is damaged: writes are missing") from None

    def rearrange(self, change: Callable[[Sequence[Segment]], Sequence[Segment]]) -> None:
        """Replace the segments with others that hold the same rows."""
        with self.lock:
            snapshot = self.snapshot
            self.snapshot = Snapshot(snapshot.state, change(snapshot.segments))

    def checkpoint(self) -> None:
        """Put the snapshot into files, and trim the log that they cover.

        A crash before the manifest is replaced leaves the old files and the whole log; one
        after it leaves files that nothing names. Either way the next sweep removes the extras.
        """
        with self._checkpointing:
            with self.lock:
                snapshot, logged = self.snapshot, self.logged_bytes
            try:
                if snapshot is not self.saved:
                    self._save(snapshot)
                    with self.lock:
                        self.logged_bytes = max(self.logged_bytes - logged, 0)
            finally:
                self.sweep()

    def sweep(self) -> None:
        """Remove the files that nothing names."""
        # Listed first: a job publishes its segment before it gives up its workspace.
        names = self.store.sweepable()
        keep = files_in(self.manifest.segments) | self.store.files_of(self.snapshot.segments)
        self.store.files.remove(names - {file.name for file in keep | self._maybe_committed})

    def _replay(self, position: int) -> None:
        with self.lock:
            for entry in self.log.entries(self.snapshot.state.position, position):
                self._apply(entry)

    def _apply(self, entry: Entry) -> None:
        self.snapshot = apply(self.snapshot, entry, self.claimed)
        self.last_write = time.monotonic()
        self.logged_bytes += 16_384 + int(entry.batch.row_bytes().sum())

    def _save(self, snapshot: Snapshot) -> None:
        with self.store.workspace() as prefix:
            records = self.store.save(snapshot.segments, prefix)
            self.store.files.secure(files_in(records) - files_in(self.manifest.segments))
            manifest = Manifest(snapshot.state, records, self.manifest.version + 1)
            try:
                if not self.log.replace_manifest(self.number, manifest):
                    raise Overtaken
            except BaseException:
                self._commit_unknown(manifest)
                raise
            self.manifest, self.saved, self._maybe_committed = manifest, snapshot, set()

    def _commit_unknown(self, manifest: Manifest) -> None:
        """A commit that fails may have happened, so the sweep must keep the files of both."""
        self._maybe_committed |= files_in(manifest.segments)
        self.manifest = self.log.manifest(self.number)
