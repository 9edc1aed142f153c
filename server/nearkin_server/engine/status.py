"""The state of a collection's indexes and files."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from nearkin_server.engine.recall import RecallWatch
from nearkin_server.engine.shard import Shard
from nearkin_server.index.choice import USUAL_K, least_indexed_rows
from nearkin_server.index.searcher import Target

_LEAST_LIVE_SAMPLE = 32


@dataclass(frozen=True)
class Status:
    rows: int
    index: str
    index_reason: str
    measured_recall: float
    recall_sample: int
    recall_is_live: bool
    segments: int
    unindexed_rows: int
    bytes: int
    background_error: str | None


def status_of(shard: Shard, watch: RecallWatch, error: str | None) -> Status:
    snapshot = shard.snapshot
    settings, segments = snapshot.head.schema.settings, snapshot.segments
    main = max(segments, key=lambda segment: segment.live.count, default=None)
    unindexed = sum(segment.live.count for segment in segments if not segment.indexing)
    index, reason = "flat", "exact search is quick for so few rows"
    if main and main.indexing:
        index, reason = main.indexing.kind, main.indexing.reason
    elif settings.index == "flat" or settings.recall >= 1:
        reason = "exact search was asked for"
    elif unindexed >= least_indexed_rows(settings):
        reason = "an index is being built"
    plan = main.searcher.plan(USUAL_K, Target(settings.recall)) if main else None
    recall, sample = plan.effort[2:] if plan else (1.0, 0)
    is_live = plan is not None and watch.measured[1] >= _LEAST_LIVE_SAMPLE
    if is_live:
        recall, sample = watch.measured
    if plan and watch.stretch > 1:
        reason += f"; widened {watch.stretch:.1f} times for the live queries"
    stored = sum(file.size for file in shard.store.files_of(segments))
    return Status(
        rows=sum(segment.live.count for segment in segments),
        index=index,
        index_reason=reason,
        measured_recall=recall,
        recall_sample=sample,
        recall_is_live=is_live,
        segments=len(segments),
        unindexed_rows=unindexed,
        bytes=stored + shard.logged_bytes,
        background_error=error,
    )


def combined(shards: Sequence[Status]) -> Status:
    """Sizes add up. The rest is told of the shard whose recall is lowest."""
    names = ("rows", "segments", "unindexed_rows", "bytes")
    sizes: dict[str, Any] = {name: sum(getattr(own, name) for own in shards) for name in names}
    return replace(
        min(shards, key=lambda shard: (shard.measured_recall, -shard.rows)),
        **sizes,
        background_error=next(filter(None, (shard.background_error for shard in shards)), None),
    )
