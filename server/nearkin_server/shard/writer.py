"""Changing how one shard is stored: its segments, its files and its manifest. No row changes."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from nearkin_server.segment.folding import Fold
from nearkin_server.segment.merging import Merge
from nearkin_server.segment.segment import Segment
from nearkin_server.shard.reader import ShardReader
from nearkin_server.shard.snapshot import Snapshot
from nearkin_server.storage.files import File
from nearkin_server.storage.log import Manifest
from nearkin_server.storage.records import files_in
from nearkin_server.storage.scratch import Scratch


class ShardWriter:
    """Checkpoints and sweeps a reader's shard, and puts new segments and indexes in place.

    The owner of the reader makes it. The optimizer's jobs use it, on several threads at once, and
    it works under the reader's two locks.
    """

    def __init__(self, shard: ShardReader) -> None:
        self.shard = shard
        self._store = shard.store
        #: The files of manifests whose commits reported a failure, and may have happened.
        self._maybe_committed: set[File] = set()

    @contextmanager
    def workspace(self) -> Iterator[str]:
        """A prefix for new files, which must be part of a published segment when the block ends."""
        files = self._store.files
        with self._store.workspace() as prefix:
            try:
                yield prefix
            except BaseException:
                # They are removed at once, since a full disk may be the cause.
                files.remove(name for name in files.names() if name.startswith(prefix))
                raise

    def replace_sources(self, merge: Merge, built: Segment) -> None:
        """Publish a merge, with all that has changed in its sources since it began."""
        with self.shard.lock:
            segments = self.shard.snapshot.segments
            merged = merge.segment(built.data, segments)
            merged = replace(merged, searcher=built.searcher, indexing=built.indexing)
            gone = {source.data for source in merge.sources}
            rest = [segment for segment in segments if segment.data not in gone]
            self.shard.replace_segments([merged, *rest] if merged.live.count else rest)

    def fold(self, fold: Fold) -> None:
        """Fold patches, and publish the result with those that have come meanwhile."""
        with self.workspace() as prefix:
            layer = fold.layer(Scratch(self._store.files.directory, prefix))
        with self.shard.lock:
            segments = self.shard.snapshot.segments
            self.shard.replace_segments([fold.applied(own, layer) for own in segments])

    def replace_index(self, built: Segment) -> None:
        """Give the indexes of `built` to the segment that has its data, if there still is one."""
        with self.shard.lock:
            segments = list(self.shard.snapshot.segments)
            for number, own in enumerate(segments):
                if own.data is built.data:
                    segments[number] = replace(
                        own, searcher=built.searcher, indexing=built.indexing
                    )
            self.shard.replace_segments(segments)

    def save_evidence(self) -> None:
        """Write what live queries have shown about the indexes, for the next checkpoint to name."""
        searchers = [segment.searcher for segment in self.shard.snapshot.segments]
        learned = [searcher for searcher in searchers if searcher.experience.unsaved]
        if not learned:
            return
        with self.workspace() as prefix:
            files = {
                searcher: self._store.files.write(
                    f"{prefix}{number}-evidence", [searcher.experience.serialise()]
                )
                for number, searcher in enumerate(learned)
            }
            with self.shard.lock:
                segments = list(self.shard.snapshot.segments)
                for number, own in enumerate(segments):
                    if own.indexing and own.searcher in files:
                        indexing = own.indexing._replace(evidence=files[own.searcher])
                        segments[number] = replace(own, indexing=indexing)
                self.shard.replace_segments(segments)

    def checkpoint(self) -> None:
        """Put the snapshot into files, and trim the log that they cover.

        A crash before the manifest is replaced leaves the old files and the whole log; one
        after it leaves files that nothing names. Either way the next sweep removes the extras.
        """
        shard = self.shard
        with shard.manifest_lock:
            with shard.lock:
                snapshot, logged = shard.snapshot, shard.logged_bytes
            try:
                if snapshot is shard.saved:
                    return
                if shard.needs_reload or not self._save(snapshot):
                    shard.reload()
                    return
                with shard.lock:
                    shard.logged_bytes = max(shard.logged_bytes - logged, 0)
            finally:
                self.sweep()

    def sweep(self) -> None:
        """Remove the files that nothing names."""
        shard = self.shard
        with shard.manifest_lock:  # Otherwise the files that a reload has just fetched could go.
            # The files are listed before the segments are read. The other way round, a job could
            # publish its segment and leave its workspace in between, and would lose its files.
            names = self._store.sweepable()
            keep = files_in(shard.manifest.segments) | self._store.files_of(shard.snapshot.segments)
            self._store.files.remove(names - {file.name for file in keep | self._maybe_committed})

    def _save(self, snapshot: Snapshot) -> bool:
        """Returns False if another process has replaced the manifest first."""
        shard, files = self.shard, self._store.files
        # These are listed before the manifest is replaced. After that, another node may start from
        # the new manifest and share files for the next one, which must not be taken for leftovers.
        shared_before = files.shared_names()
        with self._store.workspace() as prefix:
            records = self._store.save(snapshot.segments, prefix)
            files.secure(files_in(records) - files_in(shard.manifest.segments))
            manifest = Manifest(snapshot.state, records, shard.manifest.version + 1)
            try:
                if not shard.log.replace_manifest(shard.number, manifest):
                    return False
            except BaseException:
                self._commit_unknown(manifest)
                raise
            shard.manifest, shard.saved, self._maybe_committed = manifest, snapshot, set()
        files.remove_shared(shared_before - {file.name for file in files_in(records)})
        return True

    def _commit_unknown(self, manifest: Manifest) -> None:
        """Prepare for both outcomes of a commit that reported a failure."""
        shard = self.shard
        if shard.log.is_shared:
            # If another node's manifest won, that node may remove the files that this one names.
            shard.needs_reload = True
        else:
            # A restart may find either manifest, so the sweep must keep the files of both.
            self._maybe_committed |= files_in(manifest.segments)
            shard.manifest = shard.log.manifest(shard.number)
