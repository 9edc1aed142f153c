"""The stages that every search goes through.

Prepare, once for each shape of request and snapshot; then candidates in the order of their exact
distances, less any boost, which the reader gives; exclusions and groups; diversity; and columns.
"""

import copy
import math
from collections.abc import Sequence
from typing import NamedTuple

from nearkin.core import limits
from nearkin.core.columns import ID, ITEM_TYPES, LABEL, Column, ColumnType
from nearkin.core.expressions import Expression, Filter
from nearkin.core.schema import Schema
from nearkin.errors import InvalidArgument
from nearkin_server.arrays import Ints, Mask
from nearkin_server.query.diversity import diversified
from nearkin_server.query.post_filter import (
    Candidates,
    Exclusion,
    Fetch,
    PostFilter,
    first_width,
    overfetch,
)
from nearkin_server.query.queries import check_volume
from nearkin_server.query.query_filters import FilteredFetch, QueryFilters
from nearkin_server.segment.system_columns import DISTANCE
from nearkin_server.shard.protocol import Neighbors, Reader, SearchParams
from nearkin_server.space.vectors import Queries

_LEAST_POOL = 50


class SearchOptions(NamedTuple):
    """What a search asks for, apart from its queries and its `Restrictions`."""

    k: int
    params: SearchParams
    #: None asks for all of them.
    fields: Sequence[str] | None = ()
    diversity: float = 0
    group_by: str | None = None
    per_group: int = 1
    radius: float = math.inf


class Restrictions(NamedTuple):
    """What one call leaves out, beyond the rows that its shape does."""

    exclusions: Sequence[Exclusion] = ()
    filters: QueryFilters | None = None
    #: The ids on the earlier pages of a lone query, if the call asks for a page.
    shown: Column | None = None

    def checked(self, schema: Schema, queries: int) -> "Restrictions":
        for exclusion in self.exclusions:
            exclusion.checked(schema, queries)
        if self.filters:
            self.filters.checked(queries)
        if self.shown:
            schema.ids(self.shown, "the ids in the cursor")
            if queries != 1:
                raise InvalidArgument(f"after pages through one query, but there are {queries}")
        return self

    def excluding(self, *exclusions: Exclusion) -> "Restrictions":
        return Restrictions([*self.exclusions, *exclusions], self.filters, self.shown)

    def for_some(self, queries: Mask) -> "Restrictions":
        exclusions = [exclusion.for_some(queries) for exclusion in self.exclusions]
        return Restrictions(exclusions, self.filters and self.filters.for_some(queries), self.shown)


UNRESTRICTED = Restrictions()


class Pipeline:
    """A search whose options have been checked and planned against one reader.

    It is kept with that reader, so it holds no reference to it and is given it for each run.
    Any thread may use it.
    """

    def __init__(self, reader: Reader, options: SearchOptions) -> None:
        self.options = options
        self.schema = schema = reader.state.schema
        #: The columns of the result, and those together with any that only a stage needs.
        self.names = self.working_names = result_names(schema, options.fields, reader)
        if group_by := options.group_by:
            if (type := _type_of(schema, group_by, reader)) in (*ITEM_TYPES, "json"):
                holds = "JSON" if type == "json" else "lists"
                raise InvalidArgument(f"group_by cannot use {group_by!r}, which holds {holds}")
            self.working_names = list(dict.fromkeys([*self.names, group_by]))
        if not 0 <= options.diversity <= 1:
            raise InvalidArgument(f"diversity must be from 0 to 1, but is {options.diversity}")
        #: How many rows of each query must pass the post-filter.
        self._pool = options.k
        if options.diversity:
            limits.check("k, with diversity,", options.k, limits.DIVERSE_K)
            self._pool = max(4 * options.k, _LEAST_POOL)
        self._drops_rows = bool(options.diversity or group_by or options.radius < math.inf)
        self._nearest = reader.prepare_search(options.params, self.working_names)

    def under(self, reader: Reader, where: Filter | None, boost: Expression | None) -> "Pipeline":
        """The same search with this filter and boost. The rest is not checked or planned again."""
        own, params = copy.copy(self), self.options.params._replace(where=where, boost=boost)
        own.options = self.options._replace(params=params)
        if boost is not None and DISTANCE not in self.names:
            own.names, own.working_names = [*self.names, DISTANCE], [*self.working_names, DISTANCE]
        own._nearest = reader.prepare_search(params, own.working_names)
        return own

    def run(self, reader: Reader, queries: Queries, restrictions: Restrictions) -> Neighbors:
        """The neighbours of each query. The restrictions must have been checked."""
        count, k = len(queries.values), self.options.k
        if restrictions is UNRESTRICTED and not self._drops_rows:
            check_volume(count, k, reader, self.options.params)
            return self._nearest(queries, k, 0)
        if filters := restrictions.filters:
            each = FilteredFetch(reader, self.options.params, self.working_names, queries, filters)
            return self.select(reader, each, count, restrictions, each.is_mixed)

        def fetch(some: Ints, width: int) -> Candidates:
            chosen = queries if len(some) == count else queries.take(some)
            # A far wider search is made so that the rows kept lie where its recall is highest.
            found = self._nearest(chosen, width, width - k if k < width <= 2 * k else 0)
            return Candidates(found, len(found.distances) < len(some) * width)

        return self.select(reader, fetch, count, restrictions)

    def select(
        self,
        reader: Reader,
        fetch: Fetch,
        queries: int,
        restrictions: Restrictions,
        is_mixed: bool = False,
    ) -> Neighbors:
        """Run the stages that follow the candidates, on those that `fetch` gives."""
        k, params, _, diversity, group_by, per_group, radius = self.options
        check_volume(queries, self._pool, reader, params)
        exclusions, _, shown = restrictions
        groups, depth = None, shown.size if shown else 0
        if shown and depth:
            limits.check("the number of rows on a search's pages", depth + k, limits.PAGE_DEPTH)
            exclusions = [*exclusions, Exclusion(shown)]
            groups = reader.get(shown, [group_by])[1].columns[group_by] if group_by else None
        post_filter = PostFilter(exclusions, group_by, per_group, radius, groups)
        width = first_width(self._pool, post_filter, params.recall == 1, depth, is_mixed)
        found = overfetch(fetch, queries, self._pool, post_filter, width)
        if diversity and len(found.distances):
            found = diversified(reader, found, k, diversity)
        if len(found.columns) > len(self.names):
            found = found._replace(columns={name: found.columns[name] for name in self.names})
        return found


def result_names(
    schema: Schema, fields: Sequence[str] | None, reader: Reader | None = None
) -> list[str]:
    """The columns that a search returns when it is asked for these fields, or for all."""
    fields = schema.fields if fields is None else fields
    limits.check("the number of fields", len(fields), limits.FIELDS)
    for name in fields:
        _type_of(schema, name, reader)
    names = [ID, LABEL] if LABEL in schema.types else [ID]
    return names + [name for name in dict.fromkeys(fields) if name not in (ID, LABEL)]


def _type_of(schema: Schema, name: str, reader: Reader | None) -> ColumnType:
    """A collection that has no rows may not know a field yet, and there is nothing to read."""
    if name not in schema.types and name != LABEL and reader and not reader.count(SearchParams()):
        limits.check_name("a field's name", name)
        return "null"
    return schema.type_of(name)
