"""Reading the segments of one snapshot: their nearest rows, and the columns of any rows."""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from nearkin.core.columns import Column, concatenate, nulls
from nearkin.core.schema import Schema
from nearkin_server import workers
from nearkin_server.arrays import Ints
from nearkin_server.index.allowed import Allowed
from nearkin_server.index.searcher import Goal
from nearkin_server.index.top_k import Found, merge_sources, smallest
from nearkin_server.lazy import cached_property
from nearkin_server.memory import within_budget
from nearkin_server.segment.segment import Segment
from nearkin_server.segment.sizes import CELL_BYTES, check_reply, text_names
from nearkin_server.shard.protocol import Neighbors
from nearkin_server.space.vectors import Queries

# A read that cannot be larger than this is not worth sizing, and is fit for the event loop.
_SMALL_READ_BYTES = 64 << 10
# Making Python strings holds the interpreter's lock, so it is done for this many rows at a time.
_TEXT_ROWS_AT_ONCE = 4096
# So few rows are measured against a lone query in less time than it takes to choose how to search.
_FEW_ROWS = 512


class Places(NamedTuple):
    """Where some rows are: in which segment, and at which of its rows."""

    #: An int means that every row is in that segment.
    segments: Ints | int
    rows: Ints

    def take(self, some: slice) -> "Places":
        segments, rows = self
        return Places(segments if isinstance(segments, int) else segments[some], rows[some])

    def by_segment(self) -> tuple[list[tuple[int, Ints]], Ints | None]:
        """Each segment's rows, and the order that puts them back if there are several."""
        segments, rows = self
        if isinstance(segments, int):
            return [(segments, rows)], None
        numbers = np.bincount(segments).nonzero()[0].tolist()
        if len(numbers) == 1:
            return [(numbers[0], rows)], None
        groups = [(number, rows[segments == number]) for number in numbers]
        back = np.empty(len(rows), np.int64)
        back[segments.argsort(kind="stable")] = np.arange(len(rows))
        return groups, back


class ColumnReader:
    """Reads the same columns for any rows. A `Snapshot` makes it, and any thread may use it."""

    def __init__(self, schema: Schema, segments: Sequence[Segment], names: Sequence[str]) -> None:
        self._schema = schema
        self._segments = segments
        self._names = names
        #: By segment, from its first read on. A write or a `get` of one row reads only one.
        self._readers: dict[int, dict[str, Callable[[Ints], Column]]] = {}

    def read(self, places: Places) -> dict[str, Column]:
        """Read the columns, however large."""
        segments, rows = places
        if not len(rows):
            types = self._schema.types
            return {
                name: nulls(0, "int" if name[0] == "\0" else types.get(name, "null"))
                for name in self._names
            }
        if len(rows) > _TEXT_ROWS_AT_ONCE and text_names(self._names, self._schema.types):
            starts = range(0, len(rows), _TEXT_ROWS_AT_ONCE)
            parts = [self.read(places.take(slice(at, at + _TEXT_ROWS_AT_ONCE))) for at in starts]
            return {name: concatenate([part[name] for part in parts]) for name in self._names}
        if not isinstance(segments, int):
            groups, back = places.by_segment()
            if back is not None:
                readers = [(self._readers_of(number), own) for number, own in groups]
                return {
                    name: concatenate([read[name](own) for read, own in readers]).take(back)
                    for name in self._names
                }
            segments = groups[0][0]
        return {name: read(rows) for name, read in self._readers_of(segments).items()}

    def _readers_of(self, number: int) -> dict[str, Callable[[Ints], Column]]:
        if number not in self._readers:
            segment, types = self._segments[number], self._schema.types
            self._readers[number] = {
                name: segment.column_reader(name, types) for name in self._names
            }
        return self._readers[number]

    def read_if_room(self, places: Places, is_reply: bool) -> dict[str, Column]:
        """A few long cells that are asked for many times over can come to far more than the
        collection holds, so they are sized before they are read."""
        count = len(places.rows)
        if count * self._longest_row <= _SMALL_READ_BYTES:
            return self.read(places)
        size = CELL_BYTES * count * len(self._names)
        if texts := text_names(self._names, self._schema.types):
            for number, rows in places.by_segment()[0]:
                size += int(self._segments[number].text_bytes(texts, rows).sum())
        if size > _SMALL_READ_BYTES:
            workers.leave_event_loop()
        if is_reply:
            check_reply(size, self._schema.settings.shards)
        return within_budget(size, lambda: self.read(places))

    @cached_property
    def _longest_row(self) -> int:
        """A bound on the bytes that one row has in these columns."""
        size = CELL_BYTES * len(self._names)
        for name in text_names(self._names, self._schema.types):
            layers = [layer for segment in self._segments for layer in segment.column(name).layers]
            size += max((layer.longest_text for layer in layers), default=0)
        return size


class SegmentSearch:
    """A search of every segment, with its masks and its columns chosen beforehand.

    A `Snapshot` makes it, and any thread may use it.
    """

    def __init__(
        self,
        segments: Sequence[Segment],
        masks: Sequence[Allowed],
        goal: Goal,
        columns: ColumnReader,
    ) -> None:
        self._segments = segments
        self._goal = goal
        self._columns = columns
        sources = [source for source in enumerate(masks) if source[1].count]
        #: Each segment's number and allowed rows. The largest is first, to set a bound for others.
        self._sources = sorted(sources, key=lambda source: -source[1].count)
        self._has_few = sum([allowed.count for _, allowed in sources]) <= _FEW_ROWS

    def nearest(self, queries: Queries, k: int, dropped: int) -> Neighbors:
        count, plans = len(queries.values), set[str]()
        goal = Goal(self._goal.recall, self._goal.call, dropped) if dropped else self._goal
        numbers: list[int] = []
        parts: list[Found] = []
        for number, allowed in self._sources if count else ():
            segment = self._segments[number]
            segment.data.last_search = time.monotonic()
            if count == 1 and self._has_few:  # One ranking of them all beats one for each segment.
                plans.add("exact")
                distances = segment.data.points.table(queries, allowed.rows)
                found: Found | None = Found(allowed.rows[None], distances)
            elif parts and count == 1 and _is_quicker_to_scan(segment, parts[0], k):
                plans.add("exact")
                found = _no_farther_than(segment, allowed, queries, parts[0].distances[0, -1])
            else:
                counted = allowed.counted(up_to=k)
                own_k = min(k, counted.count)
                found = segment.searcher.nearest(queries, own_k, counted, goal, plans)
            if found is not None:
                numbers.append(number)
                parts.append(found)
        if len(parts) == 1:
            if count == 1 and self._has_few:
                parts[0] = smallest(*parts[0], min(k, parts[0].rows.size))
            places, distances = Places(numbers[0], parts[0].rows.ravel()), parts[0].distances
        elif parts:
            places, best = self._merge(numbers, parts, k)
            distances = np.concatenate([part.distances for part in parts], axis=None).take(best)
        else:
            plans.add("exact")
            places, distances = Places(0, np.empty(0, np.int64)), np.empty((count, 0))
        counts = np.empty(count, np.int64)
        counts.fill(distances.shape[1])
        return Neighbors(counts, distances.ravel(), self._columns.read_if_room(places, True), plans)

    def _merge(self, numbers: list[int], parts: list[Found], k: int) -> tuple[Places, Ints]:
        """The k nearest of the segments' rows, and their positions among all of those."""
        seqs = [
            self._segments[number].data.seqs.take(part.rows)
            for number, part in zip(numbers, parts, strict=True)
        ]
        rows, distances = zip(*parts, strict=True)
        best = merge_sources(seqs, distances, k)
        flat = best.ravel()
        segments = np.array(numbers).repeat([part.size for part in rows])
        places = Places(segments.take(flat), np.concatenate(rows, axis=None).take(flat))
        return places, best


def _is_quicker_to_scan(segment: Segment, first: Found, k: int) -> bool:
    """Whether to measure all its rows against the k-th of another segment, and not rank them."""
    return first.rows.shape[1] == k and segment.is_small and not segment.indexing


def _no_farther_than(
    segment: Segment, allowed: Allowed, query: Queries, bound: float
) -> Found | None:
    """The rows within a distance of a lone query, in any order. A tail mostly has none."""
    distances = segment.data.points.table(query, allowed.rows)[0]
    near = (distances <= bound).nonzero()[0]
    return Found(allowed.rows.take(near)[None], distances.take(near)[None]) if len(near) else None
