"""How one node of a cluster reads a shard on another. `node_service` is the other end."""

import time
from collections.abc import Callable, Sequence
from dataclasses import fields
from typing import Any

import numpy as np

from nearkin.core import wire
from nearkin.core.columns import Column
from nearkin.core.rpc import Rpc, is_small, split
from nearkin.core.schema import Batch
from nearkin.core.vectors import Matrix
from nearkin.core.wire.expressions import write_formula
from nearkin.v1 import shard_pb2 as pb
from nearkin_server import workers
from nearkin_server.arrays import Mask
from nearkin_server.collection.status import Status
from nearkin_server.lazy import cached_property
from nearkin_server.segment.system_columns import LAST
from nearkin_server.shard.protocol import Classes, Neighbors, Reader, SearchParams
from nearkin_server.space.vectors import Queries
from nearkin_server.storage.entries import CollectionState

# A peer that stops answering is given up on when its heartbeat stops, not by this.
_TIMEOUT = 3600


class RemoteShard(Reader):
    """A `Reader` that is one replica on another node."""

    def __init__(
        self, call: Callable[[Rpc], Any], uid: str, shard: int, state: CollectionState, pinned: bool
    ) -> None:
        self.state = state
        self._call, self._uid, self._shard = call, uid, shard
        self._place: dict[str, Any] = {
            "collection": uid,
            "shard": shard,
            "position": state.position,
        }
        self._pinned = pinned

    def neighbours(
        self, queries: Queries, k: int, params: SearchParams, names: Sequence[str]
    ) -> Neighbors:
        search = RemoteSearch(self._uid, self.state, params, names, self._pinned)
        response = self._call(search.request(self._shard, queries, k, params.dropped))
        return search.neighbors(response, queries)

    def get(self, ids: Column, names: Sequence[str], vectors: bool = False) -> tuple[Mask, Batch]:
        responses = []
        for run in split(ids.cell_bytes()):
            request = self._request(pb.SHARD_READ_GET, SearchParams(), names=names, vectors=vectors)
            wire.write_column(request.ids, ids.take(run))
            responses.append(self._read(request))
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
        return _rows(self._read(self._request(pb.SHARD_READ_SCAN, params, until=until, **page)))

    def count(self, params: SearchParams) -> int:
        return self._read(self._request(pb.SHARD_READ_COUNT, params)).count

    def classes(self, name: str) -> Classes:
        response = self._read(self._request(pb.SHARD_READ_CLASSES, SearchParams(), column=name))
        return Classes(wire.read_column(response.values), "")

    def status(self) -> Status:
        status = self._read(self._request(pb.SHARD_READ_STATUS, SearchParams())).status
        return Status(**{field.name: getattr(status, field.name) for field in fields(Status)})

    def maintain(self, optimize: bool, start: bool, seconds: float) -> bool:
        request = pb.MaintainShardRequest(
            **self._place, optimize=optimize, start=start, seconds=seconds
        )
        return bool(self._call(Rpc("MaintainShard", request, _TIMEOUT)).done)

    def _request(self, read: Any, params: SearchParams, **rest: Any) -> pb.ReadShardRequest:
        return _request(read, params, pinned=self._pinned, **self._place, **rest)

    def _read(self, request: pb.ReadShardRequest) -> pb.ReadShardResponse:
        response: pb.ReadShardResponse = self._call(_rpc(request.SerializeToString()))
        return response


class RemoteSearch:
    """The messages of one search, for any shard and any queries. Any thread may use it."""

    def __init__(
        self,
        uid: str,
        state: CollectionState,
        params: SearchParams,
        names: Sequence[str],
        pinned: bool = False,
    ) -> None:
        self._params = params
        self._fields = {"collection": uid, "position": state.position, "names": names}
        self._pinned = pinned

    @cached_property
    def _options(self) -> bytes:
        read = pb.SHARD_READ_NEIGHBORS
        return _request(read, self._params, pinned=self._pinned, **self._fields).SerializeToString()

    def request(self, shard: int, queries: Queries, k: int, dropped: int) -> Rpc:
        rest = pb.ReadShardRequest(shard=shard, limit=k, dropped=dropped)
        wire.write_matrix(rest.queries, Matrix(queries.values))
        both = self._options + rest.SerializeToString()  # Protobuf merges the two.
        return _rpc(both, is_small(queries.size, k))

    @staticmethod
    def neighbors(response: pb.ReadShardResponse, queries: Queries) -> Neighbors:
        distances = wire.read_column(response.values).values
        counts = np.full(queries.size, len(distances) // max(queries.size, 1))
        return Neighbors(counts, distances, _columns(response), set(response.plans))


def _request(read: Any, params: SearchParams, **rest: Any) -> pb.ReadShardRequest:
    where, having, recall, call, _, boost, weight = params
    request = pb.ReadShardRequest(read=read, having=having, recall=recall, call=call, **rest)
    wire.write_filter(request.where, where)
    if boost is not None:
        write_formula(request.boost, boost)
        request.weight = weight
    return request


def _rpc(request: bytes, small: bool = False) -> Rpc:
    timeout = min(max(workers.deadline() - time.monotonic(), 0.001), _TIMEOUT)
    return Rpc("ReadShard", request, timeout, small)


def _columns(response: pb.ReadShardResponse) -> dict[str, Column]:
    columns = response.columns
    return {name: wire.read_column(columns[name]) for name in columns}


def _rows(response: pb.ReadShardResponse) -> Batch:
    matrix = wire.read_matrix(response.vectors) if response.HasField("vectors") else None
    return Batch(_columns(response), matrix)
