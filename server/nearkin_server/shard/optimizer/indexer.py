"""Having the indexes of a segment built, and loading them."""

import threading
from dataclasses import replace
from enum import Enum, auto

from nearkin.core.schema import Settings
from nearkin.core.vectors import Floats
from nearkin_server import workers
from nearkin_server.index import build
from nearkin_server.index.tuning.experience import latest_queries
from nearkin_server.memory import MemoryBudget
from nearkin_server.segment.data import SegmentData
from nearkin_server.segment.segment import Segment
from nearkin_server.shard.reader import ShardReader
from nearkin_server.storage.entries import CollectionState


class Builder(Enum):
    """Where an index is built."""

    #: On the job's own thread, which spares a short build the start of a process.
    THREAD = auto()
    #: In a process with one thread, so that searches keep the interpreter and the other cores.
    ONE_CORE = auto()
    #: In a process that uses every core.
    ALL_CORES = auto()


class Indexer:
    """Builds indexes for one shard. The optimizer makes it, and its jobs use it at once."""

    def __init__(self, shard: ShardReader, memory: MemoryBudget, closed: threading.Event) -> None:
        """A build in a subprocess is stopped once `closed` is set."""
        self._shard, self._memory, self._closed = shard, memory, closed

    def index(
        self, data: SegmentData, prefix: str, builder: Builder, state: CollectionState
    ) -> Segment:
        """A segment with the index that a rule picks. Its files start with `prefix`.

        `state` is that under which it was decided to build one.
        """
        spec, remembered = self._spec(data, prefix, state.schema.settings, autotune=False)
        if builder is Builder.THREAD:
            built = build.build(spec)
        else:
            threads = 1 if builder is Builder.ONE_CORE else workers.cores()
            built = build.build_in_subprocess(spec, lambda: not self._closed.is_set(), threads)
        return self._load(data, built, remembered, state, autotuned=False)

    def autotune(self, data: SegmentData, prefix: str) -> Segment:
        """As `index`, with the candidate that measures fastest."""
        state = self._shard.snapshot.state
        if not self.wants_autotuning(data):  # The settings may have been altered meanwhile.
            raise build.Stopped
        spec, remembered = self._spec(data, prefix, state.schema.settings, autotune=True)
        built = build.build_in_subprocess(spec, lambda: self.wants_autotuning(data))
        return self._load(data, built, remembered, state, autotuned=True)

    def untuned(self) -> list[Segment]:
        """The segments whose indexes autotuning could improve on."""
        snapshot = self._shard.snapshot
        if snapshot.state.schema.settings.index != "auto":
            return []
        return [
            own
            for own in snapshot.segments
            if own.indexing and not own.indexing.autotuned and not self.is_outdated(own)
        ]

    def is_outdated(self, segment: Segment) -> bool:
        """Whether its indexes were chosen under settings that have been altered since."""
        indexing = segment.indexing
        return indexing is not None and indexing.version < self._shard.snapshot.state.index_version

    def wants_autotuning(self, data: SegmentData) -> bool:
        return not self._closed.is_set() and any(own.data is data for own in self.untuned())

    def check_open(self) -> None:
        if self._closed.is_set():
            raise build.Stopped

    def _spec(
        self, data: SegmentData, prefix: str, settings: Settings, autotune: bool
    ) -> tuple[build.BuildSpec, Floats]:
        files, remembered = self._shard.store.files, self._remembered(settings)
        spec = build.BuildSpec(
            rows=str(files.path(data.files.get("points") or data.files["vectors"])),
            prefix=str(files.directory / prefix),
            settings=settings,
            autotune=autotune,
            memory=self._memory.spare() / 2,
            processes=self._memory.processes,
        )
        if len(remembered):
            queries = files.write(prefix + "queries", [remembered])
            spec = replace(spec, remembered=str(files.path(queries)))
        return spec, remembered

    def _remembered(self, settings: Settings) -> Floats:
        """The queries that the shard's indexes have checked; those of the largest count most."""
        segments = sorted(self._shard.snapshot.segments, key=lambda own: own.live.count)
        queries = [own.searcher.experience.remembered for own in segments]
        none = settings.query_format.empty(0)
        return latest_queries([none, *queries]).astype(none.dtype)

    def _load(
        self,
        data: SegmentData,
        built: build.Built,
        remembered: Floats,
        state: CollectionState,
        autotuned: bool,
    ) -> Segment:
        store = self._shard.store
        indexing = store.adopt(built, autotuned)._replace(version=state.index_version)
        indexed = store.with_index(Segment.of(data, {}), indexing)
        indexed.searcher.experience.remember(remembered)
        indexed.searcher.experience.unsaved = len(remembered)
        # This spares the first call a plan.
        indexed.searcher.measured(state.schema.settings.recall)
        return indexed
