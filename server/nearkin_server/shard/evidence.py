"""Bringing what a server's workers learn from their searches to the process that writes.

That process reports recall, saves the evidence for all to load, and paces its merges by whether
a shard is being searched.
"""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from nearkin_server.index.tuning.experience import Findings
from nearkin_server.segment.segment import Segment
from nearkin_server.shard.reader import ShardKey, ShardReader


class Report(NamedTuple):
    """What one process has learned about one shard since its last report."""

    shard: ShardKey
    #: As `time.monotonic` tells it, which is one clock for all the processes of a host.
    last_search: float
    #: By the name of the index's file.
    findings: dict[str, Findings]


def gather(shards: Mapping[ShardKey, ShardReader], since: float) -> list[Report]:
    """The reports on the shards that have been searched since some time, or checked."""
    reports = []
    for key, shard in shards.items():
        segments = shard.snapshot.segments
        last_search = max((own.data.last_search for own in segments), default=-math.inf)
        findings = {
            name: found
            for name, segment in _indexed(segments).items()
            if (found := segment.searcher.experience.report())
        }
        if findings or last_search >= since:
            reports.append(Report(key, last_search, findings))
    return reports


def absorb(shards: Mapping[ShardKey, ShardReader], reports: Iterable[Report]) -> None:
    """What concerns a shard or an index that is gone is passed over."""
    for report in reports:
        segments = shards[report.shard].snapshot.segments if report.shard in shards else ()
        for segment in segments:
            segment.data.last_search = max(segment.data.last_search, report.last_search)
        for name, segment in _indexed(segments).items():
            if findings := report.findings.get(name):
                segment.searcher.experience.absorb(findings, segment.searcher.plan)


def _indexed(segments: Iterable[Segment]) -> dict[str, Segment]:
    return {
        segment.indexing.files[0].index_file.name: segment
        for segment in segments
        if segment.indexing and segment.indexing.files
    }
