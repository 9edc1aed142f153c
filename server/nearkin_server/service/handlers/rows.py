"""Handlers that write rows, and the fields that they share with reads."""

from typing import Any

from nearkin.core import wire
from nearkin.core.expressions import Filter
from nearkin.core.schema import Batch
from nearkin.v1 import rows_pb2 as pb
from nearkin_server.collection import writes
from nearkin_server.collection.engine import Engine
from nearkin_server.collection.routing import Route
from nearkin_server.segment.sizes import bytes_in
from nearkin_server.service.tokens import request_of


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


def _rows(engine: Engine, request: Any) -> tuple[Route, Batch]:
    batch = wire.read_batch(request.rows)
    size = bytes_in(batch.columns) + (batch.matrix.values.nbytes if batch.matrix else 0)
    return Route(engine, request.collection, size), batch
