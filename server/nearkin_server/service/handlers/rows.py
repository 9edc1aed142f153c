"""Handlers that write and read rows."""

from typing import Any

from nearkin.core import limits, wire
from nearkin.core.expressions import Filter
from nearkin.core.schema import Batch
from nearkin.v1 import rows_pb2 as pb
from nearkin_server.collection import writes
from nearkin_server.collection.engine import Engine
from nearkin_server.collection.routing import Route
from nearkin_server.query import paging
from nearkin_server.segment.sizes import bytes_in
from nearkin_server.service.tokens import read_token, request_of, token
from nearkin_server.shard.protocol import SearchParams

_PAGE_ROWS = 10_000


def where_of(request: Any) -> Filter | None:
    return wire.read_filter(request.where) if request.HasField("where") else None


def skips(request: Any) -> bool:
    return wire.MISSING.name(request.missing) == "skip"


def upsert(engine: Engine, request: pb.UpsertRequest) -> Any:
    return pb.UpsertResponse(count=writes.upsert(*_rows(engine, request), request_of(request)))


def add(engine: Engine, request: pb.AddRequest) -> Any:
    ids = writes.add(*_rows(engine, request), request_of(request))
    response = pb.AddResponse()
    wire.write_column(response.ids, ids, wire.is_packed(request.rows.vectors))
    return response


def update(engine: Engine, request: pb.UpdateRequest) -> Any:
    count = writes.update(*_rows(engine, request), skips(request), request_of(request))
    return pb.UpdateResponse(count=count)


def delete(engine: Engine, request: pb.DeleteRequest) -> Any:
    route = Route(engine, request.collection)
    ids = wire.read_column(request.ids) if request.HasField("ids") else None
    return pb.DeleteResponse(
        count=writes.delete(route, ids, where_of(request), request_of(request))
    )


def get(engine: Engine, request: pb.GetRequest) -> Any:
    [collection] = engine.resolve(request.collection)
    rows, ids_read = paging.get(collection.reader(), wire.read_column(request.ids), skips(request))
    response = pb.GetResponse(ids_read=ids_read, uid=collection.uid)
    wire.write_batch(response.rows, rows, request.packed)
    return response


def scan(engine: Engine, request: pb.ScanRequest) -> Any:
    limit = limits.check("page_size", wire.optional(request, "page_size", _PAGE_ROWS), 2**32, 1)
    start = request.page_token
    uid, after, position = read_token(start, 2) if start else (request.collection, -1, None)
    [collection] = engine.resolve(uid)
    reader = collection.reader()
    position = reader.state.position if position is None else min(position, reader.state.position)
    rows, last = paging.scan(reader, where_of(request), limit, after, position)
    response = pb.ScanResponse()
    if last is not None:
        response.next_page_token = token(collection.uid, last, position)
    wire.write_batch(response.rows, rows, request.packed)
    return response


def count(engine: Engine, request: pb.CountRequest) -> Any:
    [collection] = engine.resolve(request.collection)
    return pb.CountResponse(count=collection.reader().count(SearchParams(where_of(request))))


def _rows(engine: Engine, request: Any) -> tuple[Route, Batch]:
    batch = wire.read_batch(request.rows)
    size = bytes_in(batch.columns) + (batch.matrix.values.nbytes if batch.matrix else 0)
    return Route(engine, request.collection, size), batch
