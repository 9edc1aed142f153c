"""Background work on one shard: merging, indexing, checkpoints, autotuning and recall checks."""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import numpy as np

from nearkin.core.vectors import Floats
from nearkin.errors import FailedPrecondition, NearkinError, NotFound, Unavailable
from nearkin_server import workers
from nearkin_server.index import build
from nearkin_server.index.tuning import choice
from nearkin_server.index.tuning.experience import latest_queries
from nearkin_server.memory import release_freed
from nearkin_server.segment.merging import Merge
from nearkin_server.segment.segment import Segment, SegmentData
from nearkin_server.segment.system_columns import PLACE_BITS
from nearkin_server.shard.apply import is_tail_sized
from nearkin_server.shard.optimizer import policy
from nearkin_server.shard.optimizer.recall_checks import RecallChecker
from nearkin_server.shard.optimizer.scheduler import Scheduler, Task
from nearkin_server.shard.shard import Shard

logger = logging.getLogger(__name__)

#: Seconds without a write after which a load is over, the log is saved, and a contest may start.
LOAD_PAUSE = 0.5
SAVE_PAUSE = 5.0
AUTOTUNE_PAUSE = 30.0
#: The least seconds between two saves of what live queries have shown.
EVIDENCE_PAUSE = 60.0
_SEARCHED_WITHIN = 5.0
_LOG_BYTES = 16 << 20
_SEGMENT_BYTES = 4 << 30
_SEGMENT_ROWS = 8 << 20
# Up to this many numbers, starting a process would take about as long as the build.
_SHORT_JOB_NUMBERS = 6 << 20
_SHORT_JOB_ROWS = 100_000


class Optimizer:
    def __init__(self, name: str, shard: Shard, scheduler: Scheduler) -> None:
        self.error: str | None = None
        self._name = name
        self._shard = shard
        self._checker = RecallChecker()
        self._scheduler = scheduler
        self._settings = settings = shard.snapshot.state.schema.settings
        row_bytes = settings.dim * settings.precision.itemsize
        most = min(_SEGMENT_BYTES // row_bytes, _SEGMENT_ROWS)
        self._limits = policy.Limits(row_bytes, choice.least_indexed_rows(settings), most)
        self._short_rows = min(_SHORT_JOB_NUMBERS // settings.dim, _SHORT_JOB_ROWS)
        self._changed = threading.Condition(shard.lock)
        self._running = 0
        self._closed = False
        self._saving = False
        self._hurry_until = self._retry_at = 0.0
        self._failures = 0
        self._idle_at: object = None
        self._evidence_saved_at = time.monotonic()
        self._optimizing: Future[None] | None = None

    # What the background threads ask for.

    def next_merge(self) -> Task | None:
        shard, now = self._shard, time.monotonic()
        if shard.snapshot is self._idle_at or now < self._retry_at or not shard.leads:
            return None
        with self._changed:
            segments = shard.snapshot.segments
            searched = any(now - own.data.last_search < _SEARCHED_WITHIN for own in segments)
            bulk = now - shard.last_write < LOAD_PAUSE and not searched and now > self._hurry_until
            sources, index = self._plan(bulk)
            slot = self._scheduler.long_job if self._is_long(sources, index) else None
            if slot and not slot.acquire(blocking=False):
                sources, index = self._plan(bulk, self._short_rows)
                slot, sources = None, [] if self._is_long(sources, index) else sources
            if sources:
                shard.claimed.update(source.data for source in sources)
                return self._task(lambda: self._merge(sources, index, slot))
            if self._needs_checkpoint(now):
                self._saving = True
                return self._task(self._checkpoint)
            is_quiet = now - shard.last_write > LOAD_PAUSE and not shard.claimed
            if is_quiet and shard.saved is shard.snapshot and not self._plan(False)[0]:
                self._idle_at = shard.snapshot
                return self._task(self._tidy, reports=False)
        return None

    def next_autotune(self) -> Task | None:
        shard, now = self._shard, time.monotonic()
        if shard.snapshot is not self._idle_at or not shard.leads:
            return None
        if now < self._retry_at or now - shard.last_write < AUTOTUNE_PAUSE:
            return None
        rows = sum(segment.live.count for segment in shard.snapshot.segments)
        for segment in self._autotune_candidates():
            if 4 * segment.live.count >= rows or 2 * segment.live.count >= self._limits.most_rows:
                return self._task(lambda: self._autotune(segment.data))  # noqa: B023
        return None

    def next_check(self) -> Task | None:
        segments, now = self._shard.snapshot.segments, time.monotonic()
        if self._checker.is_due(segments):
            return self._task(lambda: self._checker.check(segments), reports=False)
        if now > self._evidence_saved_at + EVIDENCE_PAUSE and self._shard.leads:
            self._evidence_saved_at = now
            return self._task(self._save_evidence_if_open, reports=False)
        return None

    # What callers ask for.

    def wait_until_indexed(self, position: int, seconds: float) -> bool:
        """Whether, within the time, no work is left on unindexed rows up to this log position."""

        def is_done() -> bool:
            shard = self._shard
            due = shard.claimed | {source.data for source in self._plan(False)[0]}
            return self._closed or not any(
                segment.data in due and segment.data.stamps[0] >> PLACE_BITS <= position
                for segment in shard.snapshot.segments
                if not segment.indexing
            )

        with self._changed:
            self._hurry_until = time.monotonic() + seconds + 1
            failures = self._failures
            self._retry_at = min(self._retry_at, time.monotonic() + 0.5)
            self._scheduler.wake()
            done = self._changed.wait_for(is_done, seconds)
            self._hurry_until = 0 if done else self._hurry_until
            if self._closed:
                raise Unavailable("the collection is closing")
            if not done and self._failures > failures:
                raise FailedPrecondition(f"indexing failed, and will be tried again: {self.error}")
            return done

    def optimize(self, start: bool, seconds: float) -> bool:
        """Whether optimizing ends within the time. It is started if asked, or if none is known."""
        with self._changed:
            future = self._optimizing
            if future is None or (start and future.done()):
                future = self._optimizing = Future()
                task = self._task(self._optimize, future)
                threading.Thread(target=task, name="nearkin-optimize", daemon=True).start()
        try:
            future.result(seconds)
        except TimeoutError:
            return False
        return True

    def save_evidence(self) -> None:
        """Give what live queries have shown to the next checkpoint."""
        shard = self._shard
        learned = [own for own in shard.snapshot.segments if own.searcher.experience.unsaved]
        if not learned:
            return
        with shard.store.workspace() as prefix:
            files = {
                own.searcher: shard.store.files.write(
                    f"{prefix}{number}-evidence", [own.searcher.experience.serialise()]
                )
                for number, own in enumerate(learned)
            }
            shard.rearrange(
                lambda segments: [
                    replace(own, indexing=own.indexing._replace(evidence=files[own.searcher]))
                    if own.indexing and own.searcher in files
                    else own
                    for own in segments
                ]
            )

    def close(self) -> None:
        """Stop the work that is running, and start no more."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._running)

    # The work.

    def _task(
        self, work: Callable[[], None], outcome: Future[None] | None = None, reports: bool = True
    ) -> Task:
        def run() -> None:
            failure: NearkinError | None = None
            with self._changed:
                self._running += 1
            try:
                with workers.Allowance(alone=True):
                    work()
                if reports:
                    self.error, self._failures = None, 0
            except (build.Stopped, NotFound):
                failure = Unavailable("the collection is closing")
            except Exception as error:
                logger.exception("background work on %r failed", self._name)
                self.error, self._failures = f"{type(error).__name__}: {error}", self._failures + 1
                self._retry_at = time.monotonic() + min(0.25 * 2.0 ** min(self._failures, 10), 60)
                failure = FailedPrecondition(f"optimizing failed: {self.error}")
            with self._changed:
                self._running -= 1
                self._changed.notify_all()
            if outcome:
                outcome.set_exception(failure) if failure else outcome.set_result(None)

        return run

    def _check_open(self) -> None:
        if self._closed:
            raise build.Stopped

    def _plan(self, bulk: bool, most_rows: float = math.inf) -> tuple[list[Segment], bool]:
        shard = self._shard
        segments = shard.snapshot.segments
        free = [s for s in segments if s.data not in shard.claimed and s.live.count <= most_rows]
        stats = [
            policy.Stats(
                live=segment.live.count,
                dead=segment.data.size - segment.live.count,
                indexed=segment.indexing is not None,
                in_memory=not segment.data.is_mapped,
                is_tail=segment is segments[-1] and is_tail_sized(segment),
            )
            for segment in free
        ]
        limits = self._limits._replace(most_rows=min(most_rows, self._limits.most_rows))
        job = None if self._closed else policy.next_job(stats, limits, bulk)
        return ([free[number] for number in job.members], job.gets_index) if job else ([], False)

    def _is_long(self, sources: Sequence[Segment], index: bool) -> bool:
        rows = sum(source.live.count for source in sources)
        return rows > self._short_rows or (index and choice.builds_graph(self._settings))

    def _needs_checkpoint(self, now: float) -> bool:
        shard = self._shard
        if self._saving or self._closed or shard.saved is shard.snapshot:
            return False
        # Rows that wait in memory for a merge would be written twice.
        waiting = sum(s.data.vectors.nbytes for s in shard.snapshot.segments if not s.data.files)
        return now - shard.last_write > SAVE_PAUSE or shard.logged_bytes > _LOG_BYTES + 2 * waiting

    def _checkpoint(self) -> None:
        try:
            self._check_open()
            self._shard.checkpoint()
        finally:
            self._saving = False

    def _save_evidence_if_open(self) -> None:
        self._check_open()
        self.save_evidence()

    def _tidy(self) -> None:
        self._check_open()
        self._shard.log.database.reclaim()
        release_freed()

    def _merge(
        self, sources: Sequence[Segment], index: bool, slot: "threading.Lock | None" = None
    ) -> None:
        """Replace claimed segments with one. It is indexed first, so searches never slow down."""
        shard = self._shard
        sources = sorted(sources, key=lambda source: source.data.stamps[0])
        try:
            with self._workspace() as prefix:
                merge, first = Merge(sources), sources[0].data
                whole = len(sources) == 1 and merge.size == first.size and first.is_mapped
                data = first if whole else shard.store.write_merge(merge, sources, prefix)
                built = Segment.of(data, {})
                if index:
                    apart = partial(build.build_in_subprocess, wanted=lambda: not self._closed)
                    is_long = self._is_long(sources, index)
                    built = self._index(built, prefix, apart if is_long else build.build)
                data.prepare()

                def swap(segments: Sequence[Segment]) -> list[Segment]:
                    merged = merge.segment(data, segments)
                    merged = replace(merged, searcher=built.searcher, indexing=built.indexing)
                    gone = {source.data for source in sources}
                    rest = [segment for segment in segments if segment.data not in gone]
                    return [merged, *rest] if merged.live.count else rest

                shard.rearrange(swap)
        finally:
            with self._changed:
                shard.claimed.difference_update(source.data for source in sources)
                self._changed.notify_all()
            if slot:
                slot.release()
        self._shard.checkpoint()
        if slot:
            release_freed()

    @contextmanager
    def _workspace(self) -> Iterator[str]:
        self._check_open()
        store = self._shard.store
        with store.workspace() as prefix:
            try:
                yield prefix
            except BaseException:
                # At once, since a full disk may be the cause.
                store.files.remove(name for name in store.files.names() if name.startswith(prefix))
                raise

    def _remembered(self) -> Floats:
        """The queries that the shard's indexes have checked; those of the largest count most."""
        segments = sorted(self._shard.snapshot.segments, key=lambda own: own.live.count)
        queries = [own.searcher.experience.remembered for own in segments]
        none = np.empty((0, self._settings.dim), self._settings.precision)
        return latest_queries([none, *queries])

    def _index(
        self,
        segment: Segment,
        prefix: str,
        run: Callable[[build.BuildSpec], build.Built],
        autotune: bool = False,
    ) -> Segment:
        store, remembered = self._shard.store, self._remembered()
        files, data = store.files, segment.data
        spec = build.BuildSpec(
            rows=str(files.path(data.files.get("points") or data.files["vectors"])),
            prefix=str(files.directory / prefix),
            settings=replace(self._settings, scale=None),  # Those rows are scaled already.
            autotune=autotune,
            memory=self._scheduler.spare_memory() / 2,
        )
        if len(remembered):
            queries = files.write(prefix + "queries", [remembered])
            spec = replace(spec, remembered=str(files.path(queries)))
        indexed = store.with_index(segment, store.adopt(run(spec), autotune))
        indexed.searcher.experience.remember(remembered)
        indexed.searcher.experience.unsaved = len(remembered)
        indexed.searcher.measured(self._settings.recall)  # This spares the first call a plan.
        return indexed

    def _autotune_candidates(self) -> list[Segment]:
        return [
            segment
            for segment in self._shard.snapshot.segments
            if self._settings.index == "auto" and segment.indexing
            if not segment.indexing.autotuned
        ]

    def _autotune(self, data: SegmentData) -> None:
        """Give a segment the winner of a contest, unless it is merged away meanwhile."""

        def is_wanted() -> bool:
            return not self._closed and any(s.data is data for s in self._autotune_candidates())

        while not self._scheduler.autotune_slot.acquire(timeout=0.1):
            self._check_open()
        try:
            with self._workspace() as prefix:
                run = partial(build.build_in_subprocess, wanted=is_wanted)
                best = self._index(Segment.of(data, {}), prefix, run, autotune=True)
                self._shard.rearrange(
                    lambda segments: [
                        replace(s, searcher=best.searcher, indexing=best.indexing)
                        if s.data is data
                        else s
                        for s in segments
                    ]
                )
        except (build.Stopped, RuntimeError):
            if is_wanted():
                raise
            self._check_open()
        finally:
            self._scheduler.autotune_slot.release()
        self._shard.checkpoint()

    def _optimize(self) -> None:
        shard, limits = self._shard, self._limits
        with self._changed:
            self._changed.wait_for(lambda: self._closed or not shard.claimed)
            self._check_open()
            groups: list[list[Segment]] = [[]]
            for segment in sorted(shard.snapshot.segments, key=lambda s: s.data.stamps[0]):
                if sum(s.live.count for s in [*groups[-1], segment]) > limits.most_rows:
                    groups.append([])
                groups[-1].append(segment)
            groups = [group for group in groups if group and not self._is_optimal(group)]
            shard.claimed.update(segment.data for group in groups for segment in group)
        try:
            while groups:
                group = groups.pop()
                self._merge(group, sum(s.live.count for s in group) >= limits.least_indexed)
        finally:
            with self._changed:
                shard.claimed.difference_update(s.data for group in groups for s in group)
        for segment in self._autotune_candidates():
            self._autotune(segment.data)

    def _is_optimal(self, group: Sequence[Segment]) -> bool:
        first = group[0]
        settled = first.indexing or first.live.count < self._limits.least_indexed
        return len(group) == 1 and first.live.mask is None and bool(settled)
