"""Having the indexes of a segment built, and loading them."""

import threading
from collections.abc import Callable
from dataclasses import replace
from enum import Enum, auto

import numpy as np

from nearkin.core.vectors import Floats
from nearkin_server import workers
from nearkin_server.index import build
from nearkin_server.index.tuning.experience import latest_queries
from nearkin_server.segment.segment import Segment, SegmentData
from nearkin_server.shard.reader import ShardReader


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

    def __init__(
        self, shard: ShardReader, spare_memory: Callable[[], float], closed: threading.Event
    ) -> None:
        """A build in a subprocess is stopped once `closed` is set."""
        self._shard, self._spare_memory, self._closed = shard, spare_memory, closed
        self._settings = shard.snapshot.state.schema.settings

    def index(self, data: SegmentData, prefix: str, builder: Builder) -> Segment:
        """A segment with the index that a rule picks. Its files start with `prefix`."""
        spec, remembered = self._spec(data, prefix, autotune=False)
        if builder is Builder.THREAD:
            built = build.build(spec)
        else:
            threads = 1 if builder is Builder.ONE_CORE else workers.cores()
            built = build.build_in_subprocess(spec, lambda: not self._closed.is_set(), threads)
        return self._load(data, built, remembered, autotuned=False)

    def autotune(self, data: SegmentData, prefix: str) -> Segment:
        """As `index`, with the candidate that measures fastest."""
        spec, remembered = self._spec(data, prefix, autotune=True)
        built = build.build_in_subprocess(spec, lambda: self.wants_autotuning(data))
        return self._load(data, built, remembered, autotuned=True)

    def untuned(self) -> list[Segment]:
        """The segments whose indexes autotuning could improve on."""
        if self._settings.index != "auto":
            return []
        segments = self._shard.snapshot.segments
        return [own for own in segments if own.indexing and not own.indexing.autotuned]

    def wants_autotuning(self, data: SegmentData) -> bool:
        return not self._closed.is_set() and any(own.data is data for own in self.untuned())

    def check_open(self) -> None:
        if self._closed.is_set():
            raise build.Stopped

    def _spec(
        self, data: SegmentData, prefix: str, autotune: bool
    ) -> tuple[build.BuildSpec, Floats]:
        files, remembered = self._shard.store.files, self._remembered()
        spec = build.BuildSpec(
            rows=str(files.path(data.files.get("points") or data.files["vectors"])),
            prefix=str(files.directory / prefix),
            settings=replace(self._settings, scale=None),  # Those rows are scaled already.
            autotune=autotune,
            memory=self._spare_memory() / 2,
        )
        if len(remembered):
            queries = files.write(prefix + "queries", [remembered])
            spec = replace(spec, remembered=str(files.path(queries)))
        return spec, remembered

    def _remembered(self) -> Floats:
        """The queries that the shard's indexes have checked; those of the largest count most."""
        segments = sorted(self._shard.snapshot.segments, key=lambda own: own.live.count)
        queries = [own.searcher.experience.remembered for own in segments]
        none = np.empty((0, self._settings.dim), self._settings.precision)
        return latest_queries([none, *queries])

    def _load(
        self, data: SegmentData, built: build.Built, remembered: Floats, autotuned: bool
    ) -> Segment:
        store = self._shard.store
        indexed = store.with_index(Segment.of(data, {}), store.adopt(built, autotuned))
        indexed.searcher.experience.remember(remembered)
        indexed.searcher.experience.unsaved = len(remembered)
        indexed.searcher.measured(self._settings.recall)  # This spares the first call a plan.
        return indexed
