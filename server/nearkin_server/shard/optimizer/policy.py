"""Which background work is due. This only reads statistics and returns a plan.

Every segment adds to the cost of a search, and every merge rewrites and reindexes its rows. So a
segment is merged only once the smaller ones together about match it: each row is rewritten a
logarithmic number of times, the segments stay as few, and no small write causes a large rebuild.
"""

from collections.abc import Sequence
from typing import NamedTuple

_SIMILAR = 0.75
_DEAD_SHARE = 0.2
# During a load that nobody searches, merging early would only be done over.
_SIMILAR_IN_BULK = 15
_MEMORY_BYTES_IN_BULK = 256 << 20
_MEMORY_BYTES = 4 << 20
_LOG_BYTES = 16 << 20

#: Seconds without a write after which a load is over, the log is saved, and autotuning may start.
LOAD_PAUSE = 0.5
SAVE_PAUSE = 5.0
AUTOTUNE_PAUSE = 30.0
#: The least seconds between two saves of what live queries have shown.
EVIDENCE_PAUSE = 60.0
#: A shard that has been searched within so many seconds is serving, and not only being loaded.
SERVING_SECONDS = 5.0


class Stats(NamedTuple):
    """What the policy knows of one segment."""

    live: int
    dead: int
    indexed: bool
    in_memory: bool
    #: Whether new rows still join it.
    is_tail: bool = False
    #: Whether its index was chosen under settings that have been altered since.
    is_outdated: bool = False


class Limits(NamedTuple):
    """The sizes that follow from a collection's settings."""

    row_bytes: int
    #: The live rows from which a segment gets an index, and up to which segments are merged.
    least_indexed: float
    most_rows: float


class MergePlan(NamedTuple):
    """Segments that are to become one."""

    #: Positions among the statistics.
    members: list[int]
    gets_index: bool


def next_merge(segments: Sequence[Stats], limits: Limits, bulk: bool) -> MergePlan | None:
    """The most pressing merge. `bulk` says that a load is under way, which nobody searches."""
    by_size = sorted(range(len(segments)), key=lambda number: segments[number].live)
    sealed = [number for number in by_size if not segments[number].is_tail]
    plain = [number for number in sealed if not segments[number].indexed]
    in_memory = [number for number in plain if segments[number].in_memory]

    def rows(numbers: Sequence[int]) -> int:
        return sum(segments[number].live for number in numbers)

    def fitting(numbers: Sequence[int]) -> list[int]:
        total, chosen = 0, list[int]()
        for number in numbers:
            total += segments[number].live
            if total > limits.most_rows and chosen:
                break
            chosen.append(number)
        return chosen

    def pile(numbers: Sequence[int], factor: float, start: int = 0) -> list[int]:
        """The longest run from the smallest whose largest is matched by the rest, with `start`."""
        total, end = start, 0
        for place, number in enumerate(numbers):
            size = segments[number].live
            if total + size > limits.most_rows:
                break
            if total and total >= factor * size:
                end = place + 1
            total += size
        return list(numbers[:end])

    def plan(members: list[int]) -> MergePlan:
        keeps_index = any(segments[number].indexed for number in members)
        return MergePlan(
            members, rows(members) >= limits.least_indexed and (keeps_index or not bulk)
        )

    worn = [
        n for n in sealed if segments[n].dead >= _DEAD_SHARE * (segments[n].live + segments[n].dead)
    ]
    memory = sum(segments[n].live + segments[n].dead for n in in_memory) * limits.row_bytes
    if bulk:
        if memory > _MEMORY_BYTES_IN_BULK:
            return plan(fitting(in_memory))
        members = (
            pile(plain, _SIMILAR_IN_BULK)
            or [n for n in worn if segments[n].dead > segments[n].live][:1]
        )
        return plan(members) if members else None

    if outdated := [number for number in by_size if segments[number].is_outdated]:
        return plan(outdated[-1:])
    indexed = [number for number in sealed if segments[number].indexed]
    waiting = fitting([number for number in reversed(by_size) if not segments[number].indexed])
    if rows(waiting) >= limits.least_indexed:
        return plan(waiting + pile(indexed, _SIMILAR, rows(waiting)))
    if members := pile(plain, _SIMILAR) or pile(indexed, _SIMILAR) or worn[:1]:
        return plan(members)
    return plan(fitting(in_memory)) if memory > _MEMORY_BYTES else None


def full_merges(segments: Sequence[Stats], limits: Limits) -> list[MergePlan]:
    """The merges that leave as few segments as can be, from segments in the order of their age."""
    runs: list[list[int]] = []
    rows: list[int] = []
    for number, segment in enumerate(segments):
        if not runs or rows[-1] + segment.live > limits.most_rows:
            runs.append([])
            rows.append(0)
        runs[-1].append(number)
        rows[-1] += segment.live
    plans = []
    for members, size in zip(runs, rows, strict=True):
        first, gets_index = segments[members[0]], size >= limits.least_indexed
        if (
            len(members) > 1
            or first.dead
            or first.is_outdated
            or (gets_index and not first.indexed)
        ):
            plans.append(MergePlan(members, gets_index))
    return plans


def needs_checkpoint(quiet_seconds: float, logged_bytes: int, unwritten_bytes: int) -> bool:
    """`unwritten_bytes` wait in memory for a merge, so a checkpoint would write them twice."""
    return quiet_seconds > SAVE_PAUSE or logged_bytes > _LOG_BYTES + 2 * unwritten_bytes


def deserves_autotuning(rows: int, rows_in_shard: int, limits: Limits) -> bool:
    """Whether a segment will last long enough, before it is merged away, to repay autotuning."""
    return 4 * rows >= rows_in_shard or 2 * rows >= limits.most_rows
