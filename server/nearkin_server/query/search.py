"""Finding neighbours by vector, by radius and by stored id."""

import math

import numpy as np

from nearkin.core.columns import Column
from nearkin.core.vectors import Matrix
from nearkin.errors import InvalidArgument
from nearkin_server.arrays import Mask
from nearkin_server.query.pipeline import UNRESTRICTED, Pipeline, Restrictions, SearchOptions
from nearkin_server.query.post_filter import OwnIds
from nearkin_server.query.queries import (
    check_vector_bytes,
    check_volume,
    queries_of,
    source_vectors,
)
from nearkin_server.shard.protocol import Neighbors, Reader
from nearkin_server.space.metrics import METRICS


def search(
    pipeline: Pipeline, reader: Reader, matrix: Matrix, restrictions: Restrictions
) -> Neighbors:
    queries = queries_of(pipeline.schema, matrix)
    if restrictions is not UNRESTRICTED:
        restrictions.checked(pipeline.schema, queries.size)
    return pipeline.run(reader, queries, restrictions)


def prepare_within(reader: Reader, options: SearchOptions) -> Pipeline:
    """It looks for one row more than k, which tells whether a query has more in range."""
    metric, radius = METRICS[reader.state.schema.settings.metric], options.radius
    if not math.isfinite(radius) or (radius < 0 and metric.is_distance):
        raise InvalidArgument(f"radius must be a finite distance, but is {radius}")
    return Pipeline(reader, options._replace(k=options.k + 1))


def within(
    pipeline: Pipeline, reader: Reader, matrix: Matrix, restrictions: Restrictions
) -> tuple[Neighbors, Mask]:
    """The nearest rows in range, up to the limit, and whether each query has more."""
    found = search(pipeline, reader, matrix, restrictions)
    truncated = found.counts == pipeline.options.k
    keep = np.ones(len(found.distances), bool)
    keep[found.counts.cumsum()[truncated] - 1] = False
    return found.take(found.counts - truncated, keep), truncated


def similar(
    pipeline: Pipeline,
    reader: Reader,
    origin: Reader | None,
    ids: Column,
    skip: bool,
    restrictions: Restrictions,
) -> tuple[Neighbors, Mask]:
    """Search with the vectors that these ids have in `origin`, or here and without themselves.

    It also tells which of the ids were found.
    """
    count = ids.size
    check_vector_bytes(origin or reader, count)
    check_volume(count, pipeline.options.k, reader, pipeline.options.params)
    found, matrix = source_vectors(reader, origin, ids, skip)
    queries = queries_of(pipeline.schema, matrix, "the source's vectors")
    if restrictions is not UNRESTRICTED:
        restrictions = restrictions.checked(pipeline.schema, count).for_some(found)
    if not origin:
        restrictions = restrictions.excluding(OwnIds(ids.take(found) if skip else ids))
    return pipeline.run(reader, queries, restrictions), found
