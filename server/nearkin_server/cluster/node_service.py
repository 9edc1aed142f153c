"""The handlers of the RPCs that one node of a cluster answers for another."""

from typing import Any, cast, get_args

from nearkin.core import limits, wire
from nearkin.core.columns import ITEM_TYPES
from nearkin.core.schema import Batch, Schema
from nearkin.core.vectors import Matrix, checked_lengths
from nearkin.errors import InvalidArgument
from nearkin.v1 import shard_pb2 as pb
from nearkin.v1.collections_pb2 import CollectionInfo
from nearkin_server.cluster.engine import ClusterEngine
from nearkin_server.cluster.members import NODE_SERVICE
from nearkin_server.collection.engine import check_recall
from nearkin_server.index.tuning.router import QuerySource
from nearkin_server.query.queries import check_volume
from nearkin_server.segment.system_columns import (
    CREATED_SEQ,
    DISTANCE,
    LAST,
    SAMPLE_KEY,
    SEQ,
    TEXT_BYTES,
    sized_names,
)
from nearkin_server.service.handlers.rows import where_of
from nearkin_server.service.handlers.search import boost_of
from nearkin_server.service.methods import Method
from nearkin_server.shard.protocol import SearchParams
from nearkin_server.space.vectors import Queries


def read_shard(engine: ClusterEngine, request: pb.ReadShardRequest) -> Any:
    replica, response = engine.replica(request.collection, request.shard), pb.ReadShardResponse()
    if request.position > replica.shard.snapshot.state.position:
        limits.check("the position", request.position, replica.shard.log.state().position)
    if request.read == pb.SHARD_READ_STATUS:
        return pb.ReadShardResponse(status=CollectionInfo(**vars(replica.status(request.position))))
    reader = replica.at(request.position, request.pinned)
    schema, names, rows = reader.state.schema, request.names[:], None
    recall = check_recall(request.recall) if request.HasField("recall") else None
    having, call = wire.optional(request, "having"), cast(QuerySource, request.call)
    if call not in get_args(QuerySource):
        raise InvalidArgument(f"no call is named {limits.quoted(call)}")
    weight = wire.optional(request, "weight", 1.0)
    if not 1e-100 <= weight <= 1e100:
        raise InvalidArgument("the weight must be positive and finite")
    where, boost = where_of(request), boost_of(request)
    params = SearchParams(where, having, recall, call, request.dropped, boost, weight)
    if having is not None:
        schema.type_of(having)
    for name in () if reader.is_empty else set(names) - {SEQ, CREATED_SEQ, DISTANCE}:
        for stored in sized_names(name) if name.startswith(TEXT_BYTES) else [name]:
            schema.type_of(stored)
    limit = min(request.limit, 2**40)
    if request.read == pb.SHARD_READ_NEIGHBORS:
        queries = _queries(schema, wire.read_matrix(request.queries))
        check_volume(queries.size, limits.check("k", limit, 2**40, 1), reader, params)
        found = reader.neighbours(queries, limit, params, names)
        wire.write_array(response.values, found.distances)
        response.plans.extend(found.plans)
        rows = Batch(found.columns)
    elif request.read == pb.SHARD_READ_GET:
        exists, rows = reader.get(schema.ids(wire.read_column(request.ids)), names, request.vectors)
        wire.write_array(response.values, exists)
    elif request.read == pb.SHARD_READ_SCAN and request.column in (CREATED_SEQ, SAMPLE_KEY):
        until = wire.optional(request, "until", LAST)
        rows = reader.scan(
            request.column, request.after, limit, params, names, request.vectors, until
        )
    elif request.read == pb.SHARD_READ_COUNT:
        response.count = reader.count(params)
    elif request.read == pb.SHARD_READ_CLASSES and schema.type_of(request.column) not in ITEM_TYPES:
        wire.write_column(response.values, reader.classes(request.column).labels)
    else:
        raise InvalidArgument("a shard cannot be read in this way")
    for name, column in rows.columns.items() if rows else ():
        wire.write_column(response.columns[name], column)
    if rows and rows.matrix:
        wire.write_matrix(response.vectors, rows.matrix)
    return response


def maintain_shard(engine: ClusterEngine, request: pb.MaintainShardRequest) -> Any:
    replica = engine.replica(request.collection, request.shard)
    position = min(request.position, replica.shard.log.state().position)
    seconds = request.seconds if 0 <= request.seconds <= 1 else 1
    return pb.MaintainShardResponse(
        done=replica.maintain(position, request.optimize, request.start, seconds)
    )


def _queries(schema: Schema, matrix: Matrix) -> Queries:
    settings = schema.settings
    values = settings.query_format.conform(matrix, (), "queries")
    return Queries.of(values, checked_lengths(values, settings.metric, "queries"), settings.metric)


NODE_METHODS = [
    Method("ReadShard", read_shard, "shard", repeats_if_outdated=False, service=NODE_SERVICE),
    Method(
        "MaintainShard", maintain_shard, "maintain", writes=True, waits=True, service=NODE_SERVICE
    ),
]
