"""How one node of a cluster reads a shard on another: both ends."""

import time
from collections.abc import Callable, Sequence
from dataclasses import fields
from typing import Any, cast, get_args

import numpy as np

from nearkin.core import limits, wire
from nearkin.core.columns import Column
from nearkin.core.rpc import Rpc, is_small, split
from nearkin.core.schema import Batch, Schema
from nearkin.core.vectors import Matrix, checked_lengths, conform
from nearkin.errors import InvalidArgument
from nearkin.v1 import shard_pb2 as pb
from nearkin.v1.collections_pb2 import CollectionInfo
from nearkin_server import workers
from nearkin_server.arrays import Mask
from nearkin_server.collection.engine import Engine, check_recall
from nearkin_server.collection.status import Status
from nearkin_server.index.tuning.router import Call
from nearkin_server.query.search import check_volume
from nearkin_server.service.handlers.rows import where_of
from nearkin_server.shard.protocol import (
    CREATED_SEQ,
    LAST,
    SAMPLE_KEY,
    SEQ,
    TEXT_BYTES,
    Classes,
    Neighbors,
    SearchParams,
    sized_names,
)
from nearkin_server.space.vectors import Queries
from nearkin_server.storage.entries import CollectionState

# A peer that stops answering is given up on when its heartbeat stops, not by this.
_TIMEOUT = 3600


def read_shard(engine: Engine, request: pb.ReadShardRequest) -> Any:
    replica, response = engine.replica(request.collection, request.shard), pb.ReadShardResponse()
    if request.position > replica.snapshot.state.position:
        limits.check("the position", request.position, replica.log.state().position)
    if request.read == pb.SHARD_READ_STATUS:
        return pb.ReadShardResponse(status=CollectionInfo(**vars(replica.status(request.position))))
    reader = replica.at(request.position, request.pinned)
    schema, names, rows = reader.state.schema, request.names[:], None
    recall = check_recall(request.recall) if request.HasField("recall") else None
    having, call = wire.optional(request, "having"), cast(Call, request.call)
    if call not in get_args(Call):
        raise InvalidArgument(f"no call is named {limits.quoted(call)}")
    params = SearchParams(where_of(request), having, recall, call, request.dropped)
    if having is not None:
        schema.type_of(having)
    for name in set(names) - {SEQ, CREATED_SEQ}:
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
    elif request.read == pb.SHARD_READ_CLASSES and schema.type_of(request.column) != "list":
        wire.write_column(response.values, reader.classes(request.column).labels)
    else:
        raise InvalidArgument("a shard cannot be read in this way")
    for name, column in rows.columns.items() if rows else ():
        wire.write_column(response.columns[name], column)
    if rows and rows.matrix:
        wire.write_matrix(response.vectors, rows.matrix)
    return response


def maintain_shard(engine: Engine, request: pb.MaintainShardRequest) -> Any:
    replica = engine.replica(request.collection, request.shard)
    position = min(request.position, replica.log.state().position)
    seconds = request.seconds if 0 <= request.seconds <= 1 else 1
    return pb.MaintainShardResponse(
        done=replica.maintain(position, request.optimize, request.start, seconds)
    )


def _queries(schema: Schema, matrix: Matrix) -> Queries:
    settings = schema.settings
    values = conform(matrix, settings.dim, settings.precision, (), "queries")
    return Queries.of(values, checked_lengths(values, settings.metric, "queries"), settings.metric)


class RemoteShard:
    """A `Reader` that is one replica on another node."""

    def __init__(
        self, call: Callable[[Rpc], Any], uid: str, shard: int, state: CollectionState, pinned: bool
    ) -> None:
        self.state = state
        self._call = call
        self._place: dict[str, Any] = {
            "collection": uid,
            "shard": shard,
            "position": state.position,
        }
        self._pinned = pinned

    def neighbours(
        self, queries: Queries, k: int, params: SearchParams, names: Sequence[str]
    ) -> Neighbors:
        request = self._request(pb.SHARD_READ_NEIGHBORS, params, names=names, limit=k)
        wire.write_matrix(request.queries, Matrix(queries.values))
        response = self._read(request, is_small(queries.size, k))
        distances = wire.read_column(response.values).values
        counts = np.full(queries.size, len(distances) // max(queries.size, 1))
        return Neighbors(counts, distances, dict(_rows(response).columns), set(response.plans))

    def get(self, ids: Column, names: Sequence[str], vectors: bool = False) -> tuple[Mask, Batch]:
        responses = []
        for run in split(ids.cell_bytes()):
            request = self._request(pb.SHARD_READ_GET, SearchParams(), names=names, vectors=vectors)
            wire.write_column(request.ids, ids.take(run))
            responses.append(self._read(request, ids.size <= 64))
        exists = np.concatenate(
            [wire.read_column(response.values).values for response in responses]
        )
        return exists, Batch.join(list(map(_rows, responses)))

    def scan(
        self,
        order: str,
        after: int,
        limit: int,
        params: SearchParams,
        names: Sequence[str],
        vectors: bool = False,
        until: int = LAST,
    ) -> Batch:
        page = {"column": order, "after": after, "limit": limit, "names": names, "vectors": vectors}
        return _rows(
            self._read(self._request(pb.SHARD_READ_SCAN, params, until=until, **page), False)
        )

    def count(self, params: SearchParams) -> int:
        return self._read(self._request(pb.SHARD_READ_COUNT, params), True).count

    def classes(self, name: str) -> Classes:
        response = self._read(
            self._request(pb.SHARD_READ_CLASSES, SearchParams(), column=name), False
        )
        return Classes(wire.read_column(response.values), "")

    def status(self) -> Status:
        status = self._read(self._request(pb.SHARD_READ_STATUS, SearchParams()), True).status
        return Status(**{field.name: getattr(status, field.name) for field in fields(Status)})

    def maintain(self, optimize: bool, start: bool, seconds: float) -> bool:
        request = pb.MaintainShardRequest(
            **self._place, optimize=optimize, start=start, seconds=seconds
        )
        return bool(self._call(Rpc("MaintainShard", request, _TIMEOUT)).done)

    def _request(self, read: Any, params: SearchParams, **rest: Any) -> pb.ReadShardRequest:
        where, having, recall, call, dropped = params
        rest |= {"having": having, "recall": recall, "call": call, "dropped": dropped}
        rest["pinned"] = self._pinned
        request = pb.ReadShardRequest(read=read, **self._place, **rest)
        wire.write_filter(request.where, where)
        return request

    def _read(self, request: pb.ReadShardRequest, small: bool) -> pb.ReadShardResponse:
        timeout = min(max(workers.deadline() - time.monotonic(), 0.001), _TIMEOUT)
        response: pb.ReadShardResponse = self._call(Rpc("ReadShard", request, timeout, small))
        return response


def _rows(response: pb.ReadShardResponse) -> Batch:
    matrix = wire.read_matrix(response.vectors) if response.HasField("vectors") else None
    return Batch({name: wire.read_column(own) for name, own in response.columns.items()}, matrix)
