"""Making checked queries, from what a caller sent or from stored rows."""

import numpy as np

from nearkin.core import limits
from nearkin.core.columns import Column
from nearkin.core.schema import Schema
from nearkin.core.vectors import Matrix
from nearkin_server.arrays import Mask
from nearkin_server.segment.sizes import check_points
from nearkin_server.shard.protocol import Reader, SearchParams, fetch
from nearkin_server.space.vectors import Queries, Vectors


def queries_of(schema: Schema, matrix: Matrix, what: str = "queries") -> Queries:
    if matrix.cells:
        check_points(schema, len(matrix.values))
    _, values, sizes = schema.queries(matrix, what)
    return Queries.of(values, sizes, schema.settings.metric)


def no_queries(schema: Schema) -> Queries:
    settings = schema.settings
    return Queries.of(settings.query_format.empty(0), np.empty(0), settings.metric)


def check_volume(queries: int, k: int, reader: Reader, params: SearchParams) -> None:
    if queries * k > limits.NEIGHBORS:
        size = queries * max(min(k, reader.count(params)), 1)
        limits.check("queries times k", size, limits.NEIGHBORS)


def check_vector_bytes(reader: Reader, rows: int) -> None:
    size = rows * reader.state.schema.settings.input_query_format.row_bytes
    limits.check("the bytes of the ids' vectors", size, limits.REPLY_BYTES)


def stored_vectors(reader: Reader, ids: Column, skip: bool = False) -> tuple[Mask, Matrix]:
    """Which of the ids exist, and their vectors as they were written.

    Those of a table come with its cells, since another collection may encode them otherwise.
    """
    schema = reader.state.schema
    found, rows = fetch(reader, ids, list(schema.settings.table), skip, vectors=True)
    assert rows.matrix
    cells = tuple(rows.columns[name] for name in schema.settings.table)
    return found, Matrix(rows.matrix.values, schema.feature_names, cells)


def source_vectors(
    reader: Reader, origin: Reader | None, ids: Column, skip: bool
) -> tuple[Mask, Matrix]:
    """As `stored_vectors`, from `origin` if there is one, to be searched for in `reader`."""
    found, matrix = stored_vectors(origin or reader, ids, skip)
    if origin:  # One collection's packed bits must not pass for another's small integers.
        values = origin.state.schema.settings.row_format.plain(matrix.values)
        matrix = matrix._replace(values=values)
    return found, matrix


def vectors_of(reader: Reader, ids: Column) -> Vectors:
    """These rows, in the space that is searched."""
    schema = reader.state.schema
    _, values, sizes = schema.queries(stored_vectors(reader, ids)[1], "vectors")
    return Vectors(values, sizes, schema.settings.metric)
