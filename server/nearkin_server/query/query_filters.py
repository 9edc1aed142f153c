"""The candidates of a batch in which each query has a filter of its own.

A search under one filter has a fixed cost, and perhaps a pass over its columns, which thousands of
filters cannot each pay. So the queries are searched together without them, and every filter is
tested on its own query's candidates at once. Only a filter that many queries share, or that turns
out to match too few candidates, gets a search of its own.
"""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from nearkin.core.expressions import Filter
from nearkin.errors import InvalidArgument, ResourceExhausted
from nearkin_server.arrays import Ints, Mask
from nearkin_server.query.post_filter import Candidates
from nearkin_server.segment.filters import Condition, compile_filter
from nearkin_server.segment.filters.conditions import matches
from nearkin_server.segment.filters.formulas import fields_of
from nearkin_server.shard.protocol import Neighbors, Reader, SearchParams
from nearkin_server.space.vectors import Queries

# A filter that has this many queries is worth a search of its own, and so is each of so few.
_MANY_QUERIES = 32
_FEW_FILTERS = 2
# So is one that matches less than this share of its candidates for each query that it has, up to
# the share that a field's index serves; and one whose query needs more candidates than the widest.
_LEAST_SHARE = 0.02
_INDEXED_SHARE = 1 / 8
_WIDEST = 4096
_TRIAL_QUERIES = 16
_TRIAL_WIDTH = 60


class QueryFilters(NamedTuple):
    """A filter, or none, for each query of a batch."""

    filters: Sequence[Filter | None]
    #: For each query, the place of its filter among those.
    picks: Ints

    def checked(self, queries: int) -> "QueryFilters":
        if len(self.picks) != queries:
            raise InvalidArgument(f"where has {len(self.picks)} filters for {queries} queries")
        if queries and self.picks.max() >= len(self.filters):
            raise InvalidArgument(f"where picks a filter beyond the {len(self.filters)} it has")
        return self

    def for_some(self, queries: Mask) -> "QueryFilters":
        return self._replace(picks=self.picks[queries])


class FilteredFetch:
    """The `Fetch` of one such batch. It learns, from round to round, which filters are narrow."""

    def __init__(
        self,
        reader: Reader,
        params: SearchParams,
        names: Sequence[str],
        queries: Queries,
        filters: QueryFilters,
    ) -> None:
        self._reader, self._params, self._names, self._queries = reader, params, names, queries
        self._filters, self._picks = filters
        count = len(self._filters)
        uses = np.bincount(self._picks, minlength=count)
        self._least_shares = np.minimum(_LEAST_SHARE * uses, _INDEXED_SHARE)
        #: Whether each filter gets a search of its own.
        self._is_apart = uses >= _MANY_QUERIES
        self._conditions: dict[int, Condition] = {}
        #: For each filter, a number that those of its form share.
        self._forms = np.zeros(count, np.int64)
        if count > _FEW_FILTERS and reader.count(SearchParams()):
            forms: dict[Hashable, int] = {}
            for number, where in enumerate(self._filters):
                if where is not None:
                    condition = self._conditions[number] = compile_filter(
                        where, reader.state.schema
                    )
                    self._forms[number] = forms.setdefault(condition.form, len(forms) + 1)
        self._is_apart |= self._forms == 0
        if queries.size >= 4 * _TRIAL_QUERIES:
            self._try_forms()

    def _try_forms(self) -> None:
        """Where most of a few filters of one form are narrow, as tenants' are, the search without
        them would be wasted on the rest too."""
        undecided = np.flatnonzero(~self._is_apart.take(self._picks))
        for own in _groups(self._forms[self._picks[undecided]]):
            if len(own) >= 4 * _TRIAL_QUERIES:
                tried = undecided[own[:: len(own) // _TRIAL_QUERIES]]
                self._together(tried, _TRIAL_WIDTH)
                if self._is_apart[self._picks[tried]].mean() > 0.5:
                    self._is_apart[self._picks[undecided[own]]] = True

    @property
    def is_mixed(self) -> bool:
        """Whether any candidates will be found without their query's filter."""
        return not self._is_apart.take(self._picks).all()

    def __call__(self, some: Ints, width: int) -> Candidates:
        if width > _WIDEST:
            self._is_apart[:] = True
        is_apart = self._is_apart.take(self._picks.take(some))
        parts: list[tuple[Ints, Candidates]] = []
        if not is_apart.all():
            if together := self._together(some[~is_apart], width):
                parts.append((np.flatnonzero(~is_apart), together))
            else:
                is_apart[:] = True
        if is_apart.any() or not parts:
            places = np.flatnonzero(is_apart)
            parts += [(places[own], part) for own, part in self._apart(some[places], width)]
        return parts[0][1] if len(parts) == 1 else _padded(parts, len(some))

    def _together(self, some: Ints, width: int) -> Candidates | None:
        """None if the fields that the filters read are too long to bring for every candidate."""
        picks = self._picks.take(some)
        groups = _groups(self._forms.take(picks))
        fields = fields_of([self._conditions[picks.item(own[0])] for own in groups])
        names = list(dict.fromkeys([*self._names, *fields]))
        try:
            found = self._reader.neighbours(self._queries.take(some), width, self._params, names)
        except ResourceExhausted:
            self._is_apart[picks] = True
            return None
        places = np.arange(len(found.distances)).reshape(len(some), -1)
        passes = np.empty(places.shape, bool)
        for own in groups:
            conditions = [self._conditions[pick] for pick in picks.take(own).tolist()]
            rows = places[own].ravel() if len(groups) > 1 else slice(None)
            cells = {name: found.columns[name].take(rows) for name in conditions[0].fields}
            passes[own] = matches(conditions, cells).reshape(len(own), -1)
        self._is_apart[picks[passes.mean(axis=1) < self._least_shares[picks]]] = True
        found = found._replace(columns={name: found.columns[name] for name in self._names})
        return Candidates(found, places.size < len(some) * width, passes)

    def _apart(self, some: Ints, width: int) -> list[tuple[Ints, Candidates]]:
        picks = self._picks.take(some)
        parts = []
        # Small searches are mostly Python, so a second thread would gain nothing.
        for own in _groups(picks):
            params = self._params._replace(where=self._filters[picks[own[0]]] if len(own) else None)
            queries = self._queries.take(some.take(own))
            found = self._reader.neighbours(queries, width, params, self._names)
            parts.append((own, Candidates(found, len(found.distances) < len(own) * width)))
        return parts


def _groups(keys: Ints) -> list[Ints]:
    """The places of each distinct key."""
    order = keys.argsort(kind="stable")
    return np.split(order, np.flatnonzero(np.diff(keys.take(order))) + 1)


def _padded(parts: Sequence[tuple[Ints, Candidates]], count: int) -> Candidates:
    """The candidates of some queries each, as one table. Its padding does not pass."""
    found = Neighbors.join([candidates.found for _, candidates in parts])
    order = np.concatenate([own for own, _ in parts]).argsort()
    counts, starts = found.counts[order], (found.counts.cumsum() - found.counts)[order]
    steps = np.arange(counts.max())
    passes = steps < counts[:, None]
    places = np.where(passes, starts[:, None] + steps, 0)
    table = found.take(np.full(count, len(steps)), places.ravel())
    table.distances[~passes.ravel()] = np.inf
    is_exhausted = np.empty(count, bool)
    for own, candidates in parts:
        is_exhausted[own] = candidates.is_exhausted
        if candidates.passes is not None:
            passes[own, : candidates.passes.shape[1]] = candidates.passes
    return Candidates(table, is_exhausted, passes)
