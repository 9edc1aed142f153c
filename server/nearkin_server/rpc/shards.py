"""How one node of a cluster reads a shard on another: both ends."""

import time
from collections.abc import Callable, Sequence
from dataclasses import fields
from typing import Any, cast, get_args

import numpy as np

from nearkin import _limits as limits
from nearkin import _wire as wire
from nearkin._columns import Column
from nearkin._operations.base import Rpc, split
from nearkin._operations.queries import is_small
from nearkin._schema import Batch, Schema
from nearkin._vectors import Matrix, checked_lengths, conform
from nearkin.errors import InvalidArgument
from nearkin.v1 import shard_pb2 as pb
from nearkin.v1.collections_pb2 import CollectionInfo
from nearkin_server import workers
from nearkin_server.engine.engine import Engine, check_recall
from nearkin_server.engine.lookups import check_volume
from nearkin_server.engine.source import (
    BORN,
    LAST,
    LOT,
    STAMP,
    TEXT_BYTES,
    Classes,
    Neighbors,
    Scope,
    sized_names,
)
from nearkin_server.engine.status import Status
from nearkin_server.index.tuning.router import Call
from nearkin_server.index.vectors import Mask, Queries
from nearkin_server.rpc.rows import where_of
from nearkin_server.storage.entries import Head

# A peer that stops answering is given up on when its heartbeat stops, not by this.
_TIMEOUT = 3600


def read_shard(engine: Engine, request: pb.ReadShardRequest) -> Any:
    replica, response = engine.replica(request.collection, request.shard), pb.ReadShardResponse()
    if request.position > replica.snapshot.head.position:
        limits.check("the position", request.position, replica.log.head().position)
    if request.read == pb.SHARD_READ_STATUS:
        return pb.ReadShardResponse(status=CollectionInfo(**vars(replica.status(request.position))))
    source = replica.at(request.position, request.lasting)
    schema, names, rows = source.head.schema, request.names[:], None
    recall = check_recall(request.recall) if request.HasField("recall") else None
    having, call = wire.optional(request, "having"), cast(Call, request.call)
    if call not in get_args(Call):
        raise InvalidArgument(f"no call is named {limits.quoted(call)}")
    scope = Scope(where_of(request), having, recall, call, request.dropped)
    if having is not None:
        schema.type_of(having)
    for name in set(names) - {STAMP, BORN}:
        for stored in sized_names(name) if name.startswith(TEXT_BYTES) else [name]:
            schema.type_of(stored)
    limit = min(request.limit, 2**40)
    if request.read == pb.SHARD_READ_NEIGHBORS:
        queries = _queries(schema, wire.read_matrix(request.queries))
        check_volume(queries.size, limits.check("k", limit, 2**40, 1), source, scope)
        found = source.neighbours(queries, limit, scope, names)
        wire.write_array(response.values, found.distances)
        response.plans.extend(found.plans)
        rows = Batch(found.columns)
    elif request.read == pb.SHARD_READ_GET:
        exists, rows = source.get(schema.ids(wire.read_column(request.ids)), names, request.vectors)
        wire.write_array(response.values, exists)
    elif request.read == pb.SHARD_READ_SCAN and request.column in (BORN, LOT):
        until = wire.optional(request, "until", LAST)
        rows = source.scan(
            request.column, request.after, limit, scope, names, request.vectors, until
        )
    elif request.read == pb.SHARD_READ_COUNT:
        response.count = source.count(scope)
    elif request.read == pb.SHARD_READ_CLASSES and schema.type_of(request.column) != "list":
        wire.write_column(response.values, source.classes(request.column).labels)
    else:
        raise InvalidArgument("a shard cannot be read in this way")
    for name, column in rows.columns.items() if rows else ():
        wire.write_column(response.columns[name], column)
    if rows and rows.matrix:
        wire.write_matrix(response.vectors, rows.matrix)
    return response


def tend_shard(engine: Engine, request: pb.TendShardRequest) -> Any:
    replica = engine.replica(request.collection, request.shard)
    position = min(request.position, replica.log.head().position)
    seconds = request.seconds if 0 <= request.seconds <= 1 else 1
    return pb.TendShardResponse(
        done=replica.tend(position, request.optimize, request.start, seconds)
    )


def _queries(schema: Schema, matrix: Matrix) -> Queries:
    settings = schema.settings
    values = conform(matrix, settings.dim, settings.precision, (), "queries")
    return Queries.of(values, checked_lengths(values, settings.metric, "queries"), settings.metric)


class RemoteShard:
    """A `Source` that is one replica on another node."""

    def __init__(
        self, call: Callable[[Rpc], Any], uid: str, shard: int, head: Head, lasting: bool
    ) -> None:
        self.head = head
        self._call = call
        self._place: dict[str, Any] = {"collection": uid, "shard": shard, "position": head.position}
        self._lasting = lasting

    def neighbours(self, queries: Queries, k: int, scope: Scope, names: Sequence[str]) -> Neighbors:
        request = self._request(pb.SHARD_READ_NEIGHBORS, scope, names=names, limit=k)
        wire.write_matrix(request.queries, Matrix(queries.values))
        response = self._read(request, is_small(queries.size, k))
        distances = wire.read_column(response.values).values
        counts = np.full(queries.size, len(distances) // max(queries.size, 1))
        return Neighbors(counts, distances, dict(_rows(response).columns), set(response.plans))

    def get(self, ids: Column, names: Sequence[str], vectors: bool = False) -> tuple[Mask, Batch]:
        responses = []
        for run in split(ids.cell_bytes()):
            request = self._request(pb.SHARD_READ_GET, Scope(), names=names, vectors=vectors)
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
        scope: Scope,
        names: Sequence[str],
        vectors: bool = False,
        until: int = LAST,
    ) -> Batch:
        page = {"column": order, "after": after, "limit": limit, "names": names, "vectors": vectors}
        return _rows(
            self._read(self._request(pb.SHARD_READ_SCAN, scope, until=until, **page), False)
        )

    def count(self, scope: Scope) -> int:
        return self._read(self._request(pb.SHARD_READ_COUNT, scope), True).count

    def classes(self, name: str) -> Classes:
        response = self._read(self._request(pb.SHARD_READ_CLASSES, Scope(), column=name), False)
        return Classes(wire.read_column(response.values), "")

    def status(self) -> Status:
        status = self._read(self._request(pb.SHARD_READ_STATUS, Scope()), True).status
        return Status(**{field.name: getattr(status, field.name) for field in fields(Status)})

    def tend(self, optimize: bool, start: bool, seconds: float) -> bool:
        request = pb.TendShardRequest(
            **self._place, optimize=optimize, start=start, seconds=seconds
        )
        return bool(self._call(Rpc("TendShard", request, _TIMEOUT)).done)

    def _request(self, read: Any, scope: Scope, **rest: Any) -> pb.ReadShardRequest:
        where, having, recall, call, dropped = scope
        rest |= {"having": having, "recall": recall, "call": call, "dropped": dropped}
        rest["lasting"] = self._lasting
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
