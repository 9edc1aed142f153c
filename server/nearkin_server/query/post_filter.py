"""Searching ever more widely, until enough of what is found survives a test."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from nearkin.core import limits
from nearkin.core.columns import ID, Column
from nearkin.core.schema import Schema
from nearkin.errors import InvalidArgument
from nearkin_server import workers
from nearkin_server.arrays import Ints, Mask
from nearkin_server.predict.variety import cap_groups
from nearkin_server.segment.columns import factorise, index_in
from nearkin_server.shard.protocol import Neighbors

WIDENING = 4
_CANDIDATES_AT_ONCE = 1 << 20

#: From some of the queries and a width, to equally many candidates for each, nearest first, and
#: whether those are all that there are.
Fetch = Callable[[Ints, int], tuple[Neighbors, bool]]


class Exclusion:
    """Ids to leave out: the same for every query, or `counts` of them for each in turn."""

    def __init__(self, ids: Column, counts: Ints | None = None) -> None:
        self.ids = ids
        self.counts = counts
        self._pairs: Ints | None = None

    @property
    def most(self) -> int:
        return self.ids.size if self.counts is None else int(self.counts.max(initial=0))

    def checked(self, schema: Schema, queries: int) -> "Exclusion":
        limits.check("the number of excluded ids", self.ids.size, limits.ROWS)
        schema.ids(self.ids, "excluded ids")
        counts = self.counts
        if counts is not None and (len(counts) != queries or counts.sum() != self.ids.size):
            raise InvalidArgument(
                f"exclude has {len(counts)} counts that add up to {counts.sum()}, "
                f"for {queries} queries and {self.ids.size} ids"
            )
        return self

    def for_some(self, queries: Mask) -> "Exclusion":
        if self.counts is None:
            return self
        return Exclusion(self.ids.take(np.repeat(queries, self.counts)), self.counts[queries])

    def hits(self, ids: Column, queries: Ints) -> Mask:
        """Which candidates are excluded, given equally many for each of these queries."""
        workers.expect((self.ids.size + ids.size) * 1e-7)
        if self.counts is None:
            if ids.type == "int" and ids.size * self.ids.size < 1 << 17:
                return np.asarray((ids.values[:, None] == self.ids.values).any(axis=1))
            return index_in(ids, self.ids) >= 0
        if self._pairs is None:
            self._distinct, codes = factorise(self.ids)
            owners = np.repeat(np.arange(len(self.counts)), self.counts)
            self._pairs = np.sort(np.append(owners * self._distinct.size + codes, -1))
        codes = index_in(ids, self._distinct)
        pairs = np.repeat(queries, ids.size // len(queries)) * self._distinct.size + codes
        listed = self._pairs.take(self._pairs.searchsorted(pairs), mode="clip") == pairs
        return np.asarray(listed & (codes >= 0))


class PostFilter(NamedTuple):
    exclusions: list[Exclusion]
    group_by: str | None = None
    per_group: int = 1
    radius: float = np.inf

    def survivors(self, found: Neighbors, queries: Ints) -> Mask:
        shape = found.table.shape
        keep = np.ones(shape, bool)
        if not keep.size:
            return keep
        for exclusion in self.exclusions:
            keep &= ~exclusion.hits(found.columns[ID], queries).reshape(shape)
        if self.group_by:
            groups = found.columns[self.group_by]
            counted = keep & groups.has_value.reshape(shape)
            keep &= cap_groups(factorise(groups)[1].reshape(shape), counted, self.per_group)
        return keep


def overfetch(
    fetch: Fetch, queries: int, k: int, post_filter: PostFilter, exact: bool
) -> Neighbors:
    """The first k survivors for each query, or all of them if they are fewer."""
    width = _first_width(k, post_filter, exact)
    pending, order, parts = np.arange(queries), [], []
    if not queries:
        return fetch(pending, width)[0]
    while len(pending):
        step, unsettled = max(_CANDIDATES_AT_ONCE // width, 1), []
        for start in range(0, len(pending), step):
            some = pending[start : start + step]
            found, exhausted = fetch(some, width)
            workers.expect(1e-4 + len(found.distances) * 2e-7)
            keep, settled = _settle(
                found, post_filter.survivors(found, some), k, post_filter.radius
            )
            settled |= exhausted
            keep &= settled[:, None]
            parts.append(found.take(keep.sum(axis=1)[settled], keep.ravel()))
            order.append(some[settled])
            unsettled.append(some[~settled])
        pending, width = np.concatenate(unsettled), width * WIDENING
    if len(parts[-1].counts) == queries:
        return parts[-1]
    result, turn = Neighbors.join(parts), np.concatenate(order)
    return result.take(
        result.counts[turn.argsort()], np.repeat(turn, result.counts).argsort(kind="stable")
    )


def _first_width(k: int, post_filter: PostFilter, exact: bool) -> int:
    if post_filter.radius < np.inf:
        return min(k, 1024 if exact else 64)
    excluded = sum(exclusion.most for exclusion in post_filter.exclusions)
    if not post_filter.group_by and (exact or excluded <= k // 4 + 1):
        return k + min(excluded, 4096)
    return 4 * k + min(excluded, 4096 if exact else 2 * k)


def _settle(found: Neighbors, keep: Mask, k: int, radius: float) -> tuple[Mask, Mask]:
    """The candidates to return, and the queries for which those can be relied on."""
    in_range = found.table <= radius
    rank = keep.cumsum(axis=1)
    wanted = in_range & (rank - keep < k)  # up to the k-th survivor
    depth, keep = wanted.sum(axis=1), keep & wanted
    kept, width = keep.sum(axis=1), keep.shape[1]
    complete = (kept == k) | (depth < width)
    # An index's recall is a mean over its results, and is lowest at their far end.
    trusted = (found.plans == {"exact"}) | (2 * depth <= width) | (depth - kept <= kept // 4 + 1)
    return keep, complete & trusted
