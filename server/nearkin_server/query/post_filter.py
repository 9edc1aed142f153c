"""Exclusions, groups and radii: tests on candidates, and fetching until enough of those pass."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from nearkin.core import limits
from nearkin.core.columns import ID, Column
from nearkin.core.schema import Schema
from nearkin.errors import InvalidArgument
from nearkin_server.arrays import Ints, Mask
from nearkin_server.predict.variety import cap_groups
from nearkin_server.segment.columns import factorise, index_in
from nearkin_server.shard.protocol import Neighbors
from nearkin_server.widening import widen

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

    def passes(self, ids: Column, queries: Ints) -> Mask:
        """Which candidates are not excluded, as a row for each of these queries."""
        return ~self._excludes(ids, queries).reshape(len(queries), -1)

    def _excludes(self, ids: Column, queries: Ints) -> Mask:
        if not self.ids.size:
            return np.zeros(ids.size, bool)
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


class OwnIds(Exclusion):
    """One id for each query: that of the stored row which it was made from."""

    @property
    def most(self) -> int:
        return 1

    def passes(self, ids: Column, queries: Ints) -> Mask:
        own = self.ids.values.take(queries)[:, None]
        return np.asarray(ids.values.reshape(len(queries), -1) != own)


class PostFilter(NamedTuple):
    """The tests that can only be made on a query's candidates, and not on rows beforehand."""

    exclusions: Sequence[Exclusion]
    group_by: str | None = None
    per_group: int = 1
    radius: float = np.inf

    def survivors(self, found: Neighbors, queries: Ints) -> Mask:
        """Which candidates pass the exclusions and the groups, as a row for each query."""
        if not len(found.distances):
            return np.ones((len(queries), 0), bool)
        keep = None
        for exclusion in self.exclusions:
            passes = exclusion.passes(found.columns[ID], queries)
            keep = passes if keep is None else keep & passes
        if keep is None:
            keep = np.ones(found.table.shape, bool)
        if self.group_by:
            groups = found.columns[self.group_by]
            counted = keep & groups.has_value.reshape(keep.shape)
            keep &= cap_groups(factorise(groups)[1].reshape(keep.shape), counted, self.per_group)
        return keep


def overfetch(
    fetch: Fetch, queries: int, k: int, post_filter: PostFilter, exact: bool
) -> Neighbors:
    """The first k survivors for each query, or all of them if they are fewer."""
    parts: list[Neighbors] = []
    #: The queries that each part answers.
    answered: list[Ints] = []

    def attempt(some: Ints, width: int) -> Ints:
        found, is_exhausted = fetch(some, width)
        survivors = post_filter.survivors(found, some)
        if post_filter.radius == np.inf and _is_near_the_top(width - k, k):
            # Any k survivors can be relied on here, and most often every query has that many.
            keep = (survivors & (survivors.cumsum(axis=1) <= k)).ravel()
            if np.count_nonzero(keep) == len(some) * k:
                parts.append(found.take(found.counts - (survivors.shape[1] - k), keep))
                answered.append(some)
                return some[:0]
        keep, is_settled = _settle(found, survivors, k, post_filter.radius)
        is_settled |= is_exhausted
        keep &= is_settled[:, None]
        parts.append(found.take(keep.sum(axis=1)[is_settled], keep.ravel()))
        answered.append(some[is_settled])
        return some[~is_settled]

    everyone, width = np.arange(queries), _first_width(k, post_filter, exact)
    if not queries:
        return fetch(everyone, width)[0]
    widen(attempt, everyone, width)
    if len(parts[-1].counts) == queries:
        return parts[-1]
    result, order = Neighbors.join(parts), np.concatenate(answered)
    return result.take(
        result.counts[order.argsort()], np.repeat(order, result.counts).argsort(kind="stable")
    )


def _is_near_the_top(dropped: Any, kept: Any) -> Any:
    """Whether so few candidates were dropped that the rest have the recall of a plain search."""
    return dropped <= kept // 4 + 1


def _first_width(k: int, post_filter: PostFilter, exact: bool) -> int:
    if post_filter.radius < np.inf:
        return min(k, 1024 if exact else 64)
    excluded = sum([exclusion.most for exclusion in post_filter.exclusions])
    if not post_filter.group_by and (exact or _is_near_the_top(excluded, k)):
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
    is_exact = found.plans == {"exact"}
    trusted = is_exact | (2 * depth <= width) | _is_near_the_top(depth - kept, kept)
    return keep, complete & trusted
