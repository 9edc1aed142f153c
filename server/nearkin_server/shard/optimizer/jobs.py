"""The kinds of background work. Each job holds what it needs, and gives it back when it ends."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from nearkin_server.index import build
from nearkin_server.memory import release_freed
from nearkin_server.segment.data import SegmentData
from nearkin_server.segment.folding import Fold
from nearkin_server.segment.merging import Merge
from nearkin_server.segment.segment import Segment
from nearkin_server.shard.optimizer.indexer import Builder, Indexer
from nearkin_server.shard.optimizer.recall_checks import RecallChecker
from nearkin_server.shard.reader import ShardReader
from nearkin_server.shard.writer import ShardWriter
from nearkin_server.storage.scratch import Scratch


class Job(ABC):
    """One piece of work on one shard. The optimizer makes it, and one thread runs it."""

    #: Whether its success shows that an earlier failure of background work is over.
    clears_error: ClassVar[bool] = True

    @abstractmethod
    def run(self) -> None:
        """Raises `build.Stopped` if the shard closes meanwhile."""

    def release(self) -> None:  # noqa: B027
        """Give back what it holds. This is called whether or not it has run."""


class MergeJob(Job):
    """Replaces segments with one. That is indexed first, so searches never slow down."""

    def __init__(
        self,
        writer: ShardWriter,
        indexer: Indexer,
        sources: Sequence[Segment],
        gets_index: bool,
        builder: Builder,
        slot: "threading.Lock | None" = None,
    ) -> None:
        """It claims its sources, so the caller holds the shard's lock.

        It takes over any `slot` of the scheduler's that the caller has acquired for it.
        """
        self._writer, self._indexer, self._slot = writer, indexer, slot
        self._gets_index, self._builder = gets_index, builder
        self._sources = sorted(sources, key=lambda source: source.data.seqs[0])
        self._state = writer.shard.snapshot.state
        writer.shard.claimed.update(source.data for source in sources)

    def run(self) -> None:
        self._merge()
        self.release()
        self._writer.checkpoint()
        if self._builder is Builder.ALL_CORES:  # Only a long merge frees much.
            release_freed()

    def release(self) -> None:
        shard = self._writer.shard
        with shard.lock:
            shard.claimed.difference_update(source.data for source in self._sources)
            shard.claims_changed.notify_all()
        if self._slot:
            self._slot.release()
        self._sources, self._slot = [], None

    def _merge(self) -> None:
        merge, data = Merge(self._sources), self._sources[0].data
        with self._writer.workspace() as prefix:
            only_needs_index = (
                len(self._sources) == 1 and merge.size == data.size and data.is_mapped
            )
            if not only_needs_index:
                data = self._writer.shard.store.write_merge(merge, prefix)
            built = Segment.of(data, {})
            if self._gets_index:
                built = self._indexer.index(data, prefix, self._builder, self._state)
            data.prepare()
            scratch = Scratch(self._writer.shard.store.files.directory, prefix)
            merge.join_columns(self._writer.shard.snapshot.segments, scratch)
            self._writer.replace_sources(merge, built)


@dataclass
class FoldJob(Job):
    """Folds the patches that updates have left on a column of much text."""

    writer: ShardWriter
    fold: Fold
    #: The scheduler's for a long job, which the optimizer has taken for this one.
    slot: threading.Lock

    def run(self) -> None:
        self.writer.fold(self.fold)
        self.writer.checkpoint()

    def release(self) -> None:
        self.slot.release()


@dataclass
class AutotuneJob(Job):
    """Gives a segment the fastest of the candidate indexes, unless it is merged away meanwhile."""

    writer: ShardWriter
    indexer: Indexer
    data: SegmentData
    #: The scheduler's, since one process autotunes one segment at a time.
    slot: threading.Lock

    def run(self) -> None:
        while not self.slot.acquire(timeout=0.1):
            self.indexer.check_open()
        try:
            with self.writer.workspace() as prefix:
                self.writer.replace_index(self.indexer.autotune(self.data, prefix))
        except (build.Stopped, RuntimeError):
            # The builder fails if the segment's files are swept, which is no fault.
            if self.indexer.wants_autotuning(self.data):
                raise
            self.indexer.check_open()
        finally:
            self.slot.release()
        self.writer.checkpoint()


@dataclass
class CheckpointJob(Job):
    """Saves the snapshot, and trims the log."""

    writer: ShardWriter
    #: The optimizer's, which it has taken for this job so as to start no second one.
    slot: threading.Lock

    def run(self) -> None:
        self.writer.checkpoint()

    def release(self) -> None:
        self.slot.release()


@dataclass
class TidyJob(Job):
    """Gives back the disk and the memory that writes have left unused."""

    clears_error = False
    shard: ShardReader

    def run(self) -> None:
        self.shard.log.database.reclaim()
        release_freed()


@dataclass
class RecallCheckJob(Job):
    """Compares some of the queries that indexes have answered with exact search."""

    clears_error = False
    checker: RecallChecker
    segments: Sequence[Segment]

    def run(self) -> None:
        self.checker.check(self.segments)


@dataclass
class SaveEvidenceJob(Job):
    """Saves what those checks have shown."""

    clears_error = False
    writer: ShardWriter

    def run(self) -> None:
        self.writer.save_evidence()
