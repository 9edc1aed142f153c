"""The stages that every search goes through.

Prepare, once for each shape of request and snapshot; then candidates and their exact distances,
which the reader gives; exclusions and groups; diversity; and columns.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from nearkin.core import limits
from nearkin.core.columns import ID, ITEM_TYPES, LABEL, ColumnType
from nearkin.core.schema import Schema
from nearkin.errors import InvalidArgument
from nearkin_server.arrays import Ints
from nearkin_server.query.diversity import diversified
from nearkin_server.query.post_filter import Exclusion, Fetch, PostFilter, overfetch
from nearkin_server.query.queries import check_volume
from nearkin_server.shard.protocol import Neighbors, Reader, SearchParams
from nearkin_server.space.vectors import Queries

_LEAST_POOL = 50


class SearchOptions(NamedTuple):
    """What a search asks for, apart from its queries and its excluded ids."""

    k: int
    params: SearchParams
    fields: Sequence[str] = ()
    diversity: float = 0
    group_by: str | None = None
    per_group: int = 1
    radius: float = math.inf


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

    def run(self, reader: Reader, queries: Queries, exclusions: Sequence[Exclusion]) -> Neighbors:
        """The neighbours of each query. The exclusions must have been checked."""
        count, k = len(queries.values), self.options.k
        if not (exclusions or self._drops_rows):
            check_volume(count, k, reader, self.options.params)
            return self._nearest(queries, k, 0)

        def fetch(some: Ints, width: int) -> tuple[Neighbors, bool]:
            chosen = queries if len(some) == count else queries.take(some)
            # A far wider search is made so that the rows kept lie where its recall is highest.
            found = self._nearest(chosen, width, width - k if k < width <= 2 * k else 0)
            return found, len(found.distances) < len(some) * width

        return self.select(reader, fetch, count, exclusions)

    def select(
        self, reader: Reader, fetch: Fetch, queries: int, exclusions: Sequence[Exclusion]
    ) -> Neighbors:
        """Run the stages that follow the candidates, on those that `fetch` gives."""
        k, params, _, diversity, group_by, per_group, radius = self.options
        check_volume(queries, self._pool, reader, params)
        post_filter = PostFilter(exclusions, group_by, per_group, radius)
        found = overfetch(fetch, queries, self._pool, post_filter, params.recall == 1)
        if diversity and len(found.distances):
            found = diversified(reader, found, k, diversity)
        if len(found.columns) > len(self.names):
            found = found._replace(columns={name: found.columns[name] for name in self.names})
        return found


def result_names(schema: Schema, fields: Sequence[str], reader: Reader | None = None) -> list[str]:
    """The columns that a search returns when it is asked for these fields."""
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
