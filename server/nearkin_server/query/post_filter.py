"""Exclusions, groups and radii: tests on candidates, and fetching until enough of those pass."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from nearkin.core import limits
from nearkin.core.columns import ID, Column, concatenate
from nearkin.core.schema import Schema
from nearkin.errors import InvalidArgument
from nearkin_server.arrays import Ints, Mask
from nearkin_server.lazy import cached_property
from nearkin_server.predict.variety import cap_groups
from nearkin_server.segment.columns import factorise, index_in
from nearkin_server.segment.filters.memberships import Memberships
from nearkin_server.shard.protocol import Neighbors
from nearkin_server.widening import widen


class Candidates(NamedTuple):
    """Equally many rows for each of some queries, nearest first."""

    found: Neighbors
    #: Whether those are all that there are: for every query, or for each.
    is_exhausted: bool | Mask
    #: Which of them may be returned, as a row for each query. None says that all may.
    passes: Mask | None = None


#: From some of the queries and a width, to their candidates.
Fetch = Callable[[Ints, int], Candidates]


class Exclusion:
    """Ids to leave out: the same for every query, or `counts` of them for each in turn."""

    def __init__(self, ids: Column, counts: Ints | None = None) -> None:
        self.ids = ids
        self.counts = counts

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

    def for_one(self, query: int) -> "Exclusion":
        if self.counts is None:
            return self
        end = self._ends[query]
        return Exclusion(self.ids.take(slice(end - self.counts[query], end)))

    def passes(self, ids: Column, queries: Ints) -> Mask:
        """Which candidates are not excluded, as a row for each of these queries."""
        return ~self._excludes(ids, queries).reshape(len(queries), -1)

    def _excludes(self, ids: Column, queries: Ints) -> Mask:
        if not self.ids.size:
            return np.zeros(ids.size, bool)
        if self.counts is not None:
            return self._sets.has(np.repeat(queries, ids.size // len(queries)), ids)
        if ids.type == "int" and ids.size * self.ids.size < 1 << 17:
            return np.asarray((ids.values[:, None] == self.ids.values).any(axis=1))
        return index_in(ids, self.ids) >= 0

    @cached_property
    def _sets(self) -> Memberships:
        assert self.counts is not None
        return Memberships(self.ids, self.counts)

    @cached_property
    def _ends(self) -> Ints:
        assert self.counts is not None
        return self.counts.cumsum()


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
    #: For a lone query, the groups of the rows on its earlier pages, which count towards the cap.
    shown_groups: Column | None = None

    def survivors(self, candidates: Candidates, queries: Ints) -> Mask:
        """Which candidates pass the exclusions and the groups, as a row for each query."""
        found, _, keep = candidates
        if not len(found.distances):
            return np.ones((len(queries), 0), bool)
        for exclusion in self.exclusions:
            passes = exclusion.passes(found.columns[ID], queries)
            keep = passes if keep is None else keep & passes
        if keep is None:
            keep = np.ones(found.table.shape, bool)
        if self.group_by:
            keep = keep & self._within_caps(found.columns[self.group_by], keep)
        return keep

    def _within_caps(self, groups: Column, keep: Mask) -> Mask:
        width = keep.shape[1]
        if shown := self.shown_groups:
            groups = concatenate([shown, groups])
            keep = np.concatenate([np.ones((1, shown.size), bool), keep], axis=1)
        counted = keep & groups.has_value.reshape(keep.shape)
        codes = factorise(groups)[1].reshape(keep.shape)
        return cap_groups(codes, counted, self.per_group)[:, -width:]


def overfetch(fetch: Fetch, queries: int, k: int, post_filter: PostFilter, width: int) -> Neighbors:
    """The first k survivors for each query, or all of them if they are fewer."""
    parts: list[Neighbors] = []
    #: The queries that each part answers.
    answered: list[Ints] = []

    def attempt(some: Ints, width: int) -> Ints:
        found, is_exhausted, _ = candidates = fetch(some, width)
        survivors = post_filter.survivors(candidates, some)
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

    everyone = np.arange(queries)
    if not queries:
        return fetch(everyone, width).found
    widen(attempt, everyone, width)
    if len(parts[-1].counts) == queries:
        return parts[-1]
    result, order = Neighbors.join(parts), np.concatenate(answered)
    return result.take(
        result.counts[order.argsort()], np.repeat(order, result.counts).argsort(kind="stable")
    )


def first_width(k: int, post_filter: PostFilter, exact: bool, shown: int, is_mixed: bool) -> int:
    """How many candidates to ask for at first.

    Args:
        shown: How many of the excluded rows were on earlier pages, and so are surely near.
        is_mixed: Whether the candidates may include rows that a query's filter does not match.
    """
    if post_filter.radius < np.inf:
        return min(k, 1024 if exact else 64)
    excluded = sum([exclusion.most for exclusion in post_filter.exclusions])
    if not (post_filter.group_by or is_mixed) and (exact or _is_near_the_top(excluded, k)):
        return k + shown + min(excluded - shown, 4096)
    width = 4 * k + min(excluded, 4096 if exact else 2 * k)
    # An index earns its trust for each width apart, so pages keep to a few of them.
    return max(width, 1 << (2 * (k + shown) - 1).bit_length()) if shown else width


def _is_near_the_top(dropped: Any, kept: Any) -> Any:
    """Whether so few candidates were dropped that the rest have the recall of a plain search."""
    return dropped <= kept // 4 + 1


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
