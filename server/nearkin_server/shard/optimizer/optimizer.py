"""Background work on one shard: asking the policy what is due, and running the jobs for it."""

import logging
import math
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import NamedTuple

from nearkin.core.schema import Settings
from nearkin.errors import FailedPrecondition, NearkinError, NotFound, Unavailable
from nearkin_server import workers
from nearkin_server.index import build
from nearkin_server.index.tuning import choice
from nearkin_server.segment.folding import due_fold
from nearkin_server.segment.segment import Segment
from nearkin_server.segment.system_columns import PLACE_BITS
from nearkin_server.shard.apply import is_tail_sized
from nearkin_server.shard.optimizer import jobs, policy
from nearkin_server.shard.optimizer.indexer import Builder, Indexer
from nearkin_server.shard.optimizer.recall_checks import RecallChecker
from nearkin_server.shard.optimizer.scheduler import Scheduler
from nearkin_server.shard.snapshot import Snapshot
from nearkin_server.shard.writer import ShardWriter
from nearkin_server.storage.searched import is_searched_elsewhere

logger = logging.getLogger(__name__)

_SEGMENT_BYTES = 4 << 30
_SEGMENT_ROWS = 8 << 20
# Up to this many numbers, starting a process would take about as long as the build.
_SHORT_JOB_NUMBERS = 6 << 20
_SHORT_JOB_ROWS = 100_000


class _DueMerge(NamedTuple):
    """A plan of the policy's, with segments in place of their numbers."""

    sources: list[Segment]
    gets_index: bool


class Optimizer:
    """Keeps one shard merged, indexed and saved. The shard's owner makes it, and closes it.

    The scheduler's threads ask it for jobs and hand them back to `run`. Callers' threads wait on
    it, and `optimize` has a thread of its own. Its state is guarded by the shard's lock.
    """

    def __init__(
        self,
        name: str,
        writer: ShardWriter,
        scheduler: Scheduler,
        leads: Callable[[], bool] = lambda: True,
    ) -> None:
        """`leads` tells whether this process is the one that merges and checkpoints the shard."""
        #: The last failure, until background work succeeds again.
        self.error: str | None = None
        self._name, self._writer, self._scheduler, self._leads = name, writer, scheduler, leads
        self._shard = shard = writer.shard
        self._closed = threading.Event()
        self._indexer = Indexer(shard, scheduler.memory, self._closed)
        self._checker = RecallChecker()
        self._checkpoint_slot = threading.Lock()
        #: It is also notified when a job ends, and at the close.
        self._changed = shard.claims_changed
        self._running = 0
        self._failures = 0
        self._retry_at = 0.0
        #: Until then a caller waits for indexes, so they are not put off for a load.
        self._hurry_until = 0.0
        #: The last snapshot that was found to need no work.
        self._idle_at: Snapshot | None = None
        self._evidence_saved_at = time.monotonic()
        self._optimizing: Future[None] | None = None
        scheduler.add(self)

    @property
    def _settings(self) -> Settings:
        return self._shard.snapshot.state.schema.settings

    @property
    def _limits(self) -> policy.Limits:
        settings = self._settings
        row_bytes = settings.row_format.row_bytes
        most = min(_SEGMENT_BYTES // row_bytes, _SEGMENT_ROWS)
        return policy.Limits(row_bytes, choice.least_indexed_rows(settings), most)

    @property
    def _short_rows(self) -> int:
        return min(_SHORT_JOB_NUMBERS // self._settings.dim, _SHORT_JOB_ROWS)

    # What the scheduler's threads ask for.

    def is_idle(self) -> bool:
        snapshot = self._shard.snapshot
        if snapshot is not self._idle_at:
            return False
        if not any(segment.indexing for segment in snapshot.segments):
            return True
        learned = [segment.searcher.experience for segment in snapshot.segments]
        return not any(own.unsaved or own.waiting() for own in learned) and not self._to_autotune()

    def next_merge(self) -> jobs.Job | None:
        """A merge; or failing that a fold, a checkpoint or some tidying."""
        shard, now = self._shard, time.monotonic()
        if shard.snapshot is self._idle_at or now < self._retry_at or not self._leads():
            return None
        with shard.lock:
            if self._closed.is_set():
                return None
            quiet_seconds, segments = now - shard.last_write, shard.snapshot.segments
            is_loading = quiet_seconds < policy.LOAD_PAUSE
            bulk = is_loading and not self._is_serving() and now > self._hurry_until
            if job := self._merge_job(bulk):
                return job
            fold = due_fold(own for own in segments if own.data not in shard.claimed)
            if fold and self._scheduler.long_job.acquire(blocking=False):
                return jobs.FoldJob(self._writer, fold, self._scheduler.long_job)
            if shard.saved is not shard.snapshot:
                unwritten = sum(own.data.vectors.nbytes for own in segments if not own.data.files)
                is_due = policy.needs_checkpoint(quiet_seconds, shard.logged_bytes, unwritten)
                if is_due and self._checkpoint_slot.acquire(blocking=False):
                    return jobs.CheckpointJob(self._writer, self._checkpoint_slot)
            elif not (is_loading or fold or shard.claimed or self._due_merge(bulk=False)):
                self._idle_at = shard.snapshot
                return jobs.TidyJob(shard)
        return None

    def next_autotune(self) -> jobs.Job | None:
        shard, now = self._shard, time.monotonic()
        if shard.snapshot is not self._idle_at or not self._leads():
            return None
        if now < self._retry_at or now - shard.last_write < policy.AUTOTUNE_PAUSE:
            return None
        segment = self._to_autotune()
        return self._autotune_job(segment) if segment else None

    def next_check(self) -> jobs.Job | None:
        segments, now = self._shard.snapshot.segments, time.monotonic()
        if self._checker.is_due(segments):
            return jobs.RecallCheckJob(self._checker, segments)
        if now > self._evidence_saved_at + policy.EVIDENCE_PAUSE and self._leads():
            self._evidence_saved_at = now
            return jobs.SaveEvidenceJob(self._writer)
        return None

    def run(self, job: jobs.Job) -> NearkinError | None:
        """Run a job, unless the shard is closing. Returns what to tell a caller if it failed."""
        with self._changed:
            self._running += 1
        try:
            self._indexer.check_open()
            with workers.Allowance(alone=True):
                job.run()
            if job.clears_error:
                self.error, self._failures = None, 0
        except (build.Stopped, NotFound):
            return Unavailable("the collection is closing")
        except Exception as error:
            logger.exception("background work on %r failed", self._name)
            self.error, self._failures = f"{type(error).__name__}: {error}", self._failures + 1
            self._retry_at = time.monotonic() + min(0.25 * 2.0 ** min(self._failures, 10), 60)
            return FailedPrecondition(f"optimizing failed: {self.error}")
        finally:
            job.release()
            with self._changed:
                self._running -= 1
                self._changed.notify_all()
        return None

    # What callers ask for.

    def wait_until_indexed(self, position: int, seconds: float) -> bool:
        """Whether, within the time, no work is left on unindexed rows up to this log position."""
        with self._changed:
            self._hurry_until = time.monotonic() + seconds + 1
            failures = self._failures
            self._retry_at = min(self._retry_at, time.monotonic() + 0.5)
            self._scheduler.wake(self)
            done = self._changed.wait_for(
                lambda: self._closed.is_set() or self._is_indexed(position), seconds
            )
            self._hurry_until = 0 if done else self._hurry_until
            if self._closed.is_set():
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
                threading.Thread(
                    target=self._optimize, args=[future], name="nearkin-optimize", daemon=True
                ).start()
        try:
            future.result(seconds)
        except TimeoutError:
            return False
        return True

    def close(self) -> None:
        """Stop the work that is running, and start no more."""
        self._scheduler.remove(self)
        with self._changed:
            self._closed.set()
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._running)

    # From the policy's plans to jobs.

    def _optimize(self, outcome: Future[None]) -> None:
        """Merge all that can be merged, and then autotune what has an index."""
        try:
            failure = self._run_all(self._full_merge_jobs())
            if not failure:
                failure = self._run_all(list(map(self._autotune_job, self._indexer.untuned())))
            if failure:
                raise failure
        except Exception as error:
            outcome.set_exception(error)
        else:
            outcome.set_result(None)

    def _run_all(self, pending: list[jobs.Job]) -> NearkinError | None:
        """Run jobs until one fails."""
        failure = None
        while pending and not failure:
            failure = self.run(pending.pop())
        for job in pending:
            job.release()
        return failure

    def _full_merge_jobs(self) -> list[jobs.Job]:
        shard = self._shard
        with self._changed:
            self._changed.wait_for(lambda: self._closed.is_set() or not shard.claimed)
            if self._closed.is_set():
                raise Unavailable("the collection is closing")
            segments = sorted(shard.snapshot.segments, key=lambda own: own.data.seqs[0])
            plans = policy.full_merges(self._stats(segments), self._limits)
            return [self._claim(_chosen(segments, plan)) for plan in plans]

    def _merge_job(self, bulk: bool) -> jobs.Job | None:
        """The merge that is due, or a shorter one if the scheduler has no slot for that."""
        due, scheduler = self._due_merge(bulk), self._scheduler
        if due and self._is_long(due):
            if scheduler.long_job.acquire(blocking=False):
                return self._claim(due, scheduler.long_job)
            due = self._due_merge(bulk, self._short_rows)
        if due is None or self._is_long(due):
            return None
        if due.gets_index and self._is_serving():
            # One such build runs at a time. Rows that come meanwhile all go into the next.
            slot = scheduler.short_build
            return self._claim(due, slot) if slot.acquire(blocking=False) else None
        return self._claim(due)

    def _claim(self, due: _DueMerge, slot: "threading.Lock | None" = None) -> jobs.Job:
        builder = Builder.THREAD
        if self._is_long(due):
            builder = Builder.ALL_CORES
        elif slot is self._scheduler.short_build:
            builder = Builder.ONE_CORE
        return jobs.MergeJob(
            self._writer, self._indexer, due.sources, due.gets_index, builder, slot
        )

    def _to_autotune(self) -> Segment | None:
        rows = sum(segment.live.count for segment in self._shard.snapshot.segments)
        for segment in self._indexer.untuned():
            if policy.deserves_autotuning(segment.live.count, rows, self._limits):
                return segment
        return None

    def _autotune_job(self, segment: Segment) -> jobs.Job:
        slot = self._scheduler.autotune_slot
        return jobs.AutotuneJob(self._writer, self._indexer, segment.data, slot)

    def _due_merge(self, bulk: bool, most_rows: float = math.inf) -> _DueMerge | None:
        shard = self._shard
        unclaimed = [own for own in shard.snapshot.segments if own.data not in shard.claimed]
        segments = [own for own in unclaimed if own.live.count <= most_rows]
        limits = self._limits._replace(most_rows=min(most_rows, self._limits.most_rows))
        plan = policy.next_merge(self._stats(segments), limits, bulk)
        return _chosen(segments, plan) if plan else None

    def _stats(self, segments: Sequence[Segment]) -> list[policy.Stats]:
        return [
            policy.Stats(
                live=segment.live.count,
                dead=segment.data.size - segment.live.count,
                indexed=segment.indexing is not None,
                in_memory=not segment.data.is_mapped,
                is_tail=segment is self._shard.snapshot.segments[-1] and is_tail_sized(segment),
                is_outdated=self._indexer.is_outdated(segment),
            )
            for segment in segments
        ]

    def _is_long(self, due: _DueMerge) -> bool:
        rows = sum(source.live.count for source in due.sources)
        return rows > self._short_rows or (due.gets_index and choice.builds_graph(self._settings))

    def _is_serving(self) -> bool:
        since = time.monotonic() - policy.SERVING_SECONDS
        is_searched = any(own.data.last_search > since for own in self._shard.snapshot.segments)
        return is_searched or is_searched_elsewhere(self._shard.store.files)

    def _is_indexed(self, position: int) -> bool:
        shard, due = self._shard, self._due_merge(bulk=False)
        pending = shard.claimed | {source.data for source in (due.sources if due else ())}
        segments = shard.snapshot.segments
        return not any(map(self._indexer.is_outdated, segments)) and not any(
            segment.data in pending and segment.data.seqs[0] >> PLACE_BITS <= position
            for segment in segments
            if not segment.indexing
        )


def _chosen(segments: Sequence[Segment], plan: policy.MergePlan) -> _DueMerge:
    return _DueMerge([segments[number] for number in plan.members], plan.gets_index)
