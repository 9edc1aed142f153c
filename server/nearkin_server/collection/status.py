"""The state of a collection's indexes and files."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from nearkin_server.index.tuning.choice import least_indexed_rows
from nearkin_server.index.tuning.router import Measured
from nearkin_server.shard.reader import ShardReader

_EXACT = Measured(1.0, 0, False, "")


@dataclass(frozen=True)
class Status:
    """What `info()` and the metrics tell of a shard or a collection, under the contract's names."""

    rows: int
    index: str
    index_reason: str
    measured_recall: float
    recall_sample: int
    recall_is_live: bool
    recall_kind: str
    segments: int
    unindexed_rows: int
    bytes: int
    background_error: str | None


def status_of(shard: ShardReader, error: str | None) -> Status:
    snapshot = shard.snapshot
    settings, segments = snapshot.state.schema.settings, snapshot.segments
    main = max(segments, key=lambda segment: segment.live.count, default=None)
    unindexed = sum(segment.live.count for segment in segments if not segment.indexing)
    index, reason = "flat", "exact search is quick for so few rows"
    if main and main.indexing:
        index, reason = main.indexing.kind, main.indexing.reason
    elif settings.index == "flat" or settings.recall >= 1:
        reason = "exact search was asked for"
    elif unindexed >= least_indexed_rows(settings):
        reason = "an index is being built"
    measured = [own for s in segments if (own := s.searcher.measured(settings.recall))]
    worst = min(measured, default=_EXACT)
    stored = sum(file.size for file in shard.store.files_of(segments))
    return Status(
        rows=sum(segment.live.count for segment in segments),
        index=index,
        index_reason=reason,
        measured_recall=worst.recall,
        recall_sample=worst.sample,
        recall_is_live=worst.is_live,
        recall_kind=worst.kind,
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
