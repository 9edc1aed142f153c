"""The handlers of the RPCs that one node of a cluster answers for another."""

from collections.abc import Sequence
from typing import Any, NamedTuple, cast, get_args

from nearkin.core import limits, wire
from nearkin.core.columns import ITEM_TYPES, Column
from nearkin.core.schema import Batch, Schema
from nearkin.core.vectors import Matrix, checked_lengths
from nearkin.errors import InvalidArgument
from nearkin.v1 import shard_pb2 as pb
from nearkin.v1.collections_pb2 import CollectionInfo
from nearkin_server import workers
from nearkin_server.cluster.collection import ClusterCollection
from nearkin_server.cluster.engine import ClusterEngine
from nearkin_server.cluster.peer import NODE_SERVICE
from nearkin_server.collection.engine import Engine, check_recall
from nearkin_server.index.tuning.router import QuerySource
from nearkin_server.lazy import Slot, cached_property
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
from nearkin_server.service.shapes import Shape, Target
from nearkin_server.shard.protocol import Nearest, SearchParams
from nearkin_server.shard.snapshot import Snapshot
from nearkin_server.space.vectors import Queries

_QUICK_READS = (pb.SHARD_READ_NEIGHBORS, pb.SHARD_READ_GET, pb.SHARD_READ_COUNT)


class _Inputs(NamedTuple):
    """What differs between the calls of one shape of `ReadShard`."""

    size: int
    position: int
    queries: Matrix | None
    ids: Column | None
    after: int
    until: int
    #: The node that asks has already batched what it could.
    batch_key: None = None


class _Plan:
    """One shape of read on one snapshot, to which it does not refer."""

    def __init__(self) -> None:
        self.is_checked = False
        self.nearest: Nearest | None = None


class ReadShard(Shape[_Inputs, _Plan]):
    """One read of one replica. It is prepared on the latest snapshot, which most calls ask for."""

    @staticmethod
    def take_inputs(request: pb.ReadShardRequest) -> _Inputs:
        queries, ids, size = None, None, 1
        if request.read == pb.SHARD_READ_NEIGHBORS:
            queries = wire.read_matrix(request.queries)
            size = len(queries.values)
        elif request.read == pb.SHARD_READ_GET:
            ids = wire.read_column(request.ids)
            size = ids.size
        until = wire.optional(request, "until", LAST)
        inputs = _Inputs(size, request.position, queries, ids, request.after, until)
        for name in ("position", "queries", "ids", "after", "until"):
            request.ClearField(name)
        return inputs

    @cached_property
    def _params(self) -> SearchParams:
        request = self.request
        recall = check_recall(request.recall) if request.HasField("recall") else None
        having, call = wire.optional(request, "having"), cast(QuerySource, request.call)
        if call not in get_args(QuerySource):
            raise InvalidArgument(f"no call is named {limits.quoted(call)}")
        weight = wire.optional(request, "weight", 1.0)
        if not 1e-100 <= weight <= 1e100:
            raise InvalidArgument("the weight must be positive and finite")
        where, boost = where_of(request), boost_of(request)
        return SearchParams(where, having, recall, call, request.dropped, boost, weight)

    def resolve(self, engine: Engine) -> Target:
        assert isinstance(engine, ClusterEngine)
        request = self.request
        if request.read not in _QUICK_READS:
            workers.leave_event_loop()
        snapshot = engine.replica(request.collection, request.shard).shard.snapshot
        plan = snapshot.prepared(self, self.plain is not None) if self._is_kept else Slot()
        return Target(engine.collection(request.collection), snapshot, None, plan)

    def prepare(self, target: Target) -> _Plan:
        """The plan is filled in later, since the call may be for a snapshot of another schema."""
        return _Plan()

    def respond(self, plan: _Plan, target: Target, calls: Sequence[_Inputs]) -> list[Any]:
        [call], request = calls, self.request
        replica = cast(ClusterCollection, target.collection).replica(request.shard)
        if call.position > target.reader.state.position:
            limits.check("the position", call.position, replica.shard.log.state().position)
        if request.read == pb.SHARD_READ_STATUS:
            status = CollectionInfo(**vars(replica.status(call.position)))
            return [pb.ReadShardResponse(status=status)]
        reader = replica.at(call.position, request.pinned)
        return [self._read(plan if reader is target.reader else _Plan(), reader, call)]

    def _check(self, reader: Snapshot) -> None:
        schema, names = reader.state.schema, set(self.request.names)
        if self._params.having is not None:
            schema.type_of(self._params.having)
        for name in () if reader.is_empty else names - {SEQ, CREATED_SEQ, DISTANCE}:
            for stored in sized_names(name) if name.startswith(TEXT_BYTES) else [name]:
                schema.type_of(stored)

    def _read(self, plan: _Plan, reader: Snapshot, call: _Inputs) -> pb.ReadShardResponse:
        if not plan.is_checked:
            self._check(reader)
            plan.is_checked = True
        request, params, schema = self.request, self._params, reader.state.schema
        read, names, limit = request.read, request.names[:], min(request.limit, 2**40)
        response, rows = pb.ReadShardResponse(), None
        if call.queries is not None:
            queries = _queries(schema, call.queries)
            check_volume(queries.size, limits.check("k", limit, 2**40, 1), reader, params)
            plan.nearest = plan.nearest or reader.prepare_search(params, names)
            found = plan.nearest(queries, limit, params.dropped)
            wire.write_array(response.values, found.distances)
            response.plans.extend(found.plans)
            rows = Batch(found.columns)
        elif call.ids is not None:
            exists, rows = reader.get(schema.ids(call.ids), names, request.vectors)
            wire.write_array(response.values, exists)
        elif read == pb.SHARD_READ_SCAN and request.column in (CREATED_SEQ, SAMPLE_KEY):
            order, vectors = request.column, request.vectors
            rows = reader.scan(order, call.after, limit, params, names, vectors, call.until)
        elif read == pb.SHARD_READ_COUNT:
            response.count = reader.count(params)
        elif read == pb.SHARD_READ_CLASSES and schema.type_of(request.column) not in ITEM_TYPES:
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
    Method("ReadShard", ReadShard, "shard", repeats_if_outdated=False, service=NODE_SERVICE),
    Method(
        "MaintainShard", maintain_shard, "maintain", writes=True, waits=True, service=NODE_SERVICE
    ),
]
