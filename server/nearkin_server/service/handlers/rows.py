"""Handlers that write rows, and the fields that they share with reads."""

from typing import Any

from nearkin.core import wire
from nearkin.core.expressions import Filter
from nearkin.v1 import rows_pb2 as pb
from nearkin_server.collection import writes
from nearkin_server.collection.engine import Engine
from nearkin_server.collection.routing import submit
from nearkin_server.segment.sizes import batch_bytes
from nearkin_server.service.tokens import request_of


def where_of(request: Any) -> Filter | None:
    return wire.read_filter(request.where) if request.HasField("where") else None


def skips(request: Any) -> bool:
    return wire.MISSING.name(request.missing) == "skip"


def upsert(engine: Engine, request: pb.UpsertRequest) -> Any:
    batch = wire.read_batch(request.rows)
    return pb.UpsertResponse(count=_write_rows(engine, request, writes.Upsert(batch)))


def add(engine: Engine, request: pb.AddRequest) -> Any:
    write, response = writes.Add(wire.read_batch(request.rows)), pb.AddResponse()
    ids = write.ids_from(_write_rows(engine, request, write))
    wire.write_column(response.ids, ids, wire.is_packed(request.rows.vectors))
    return response


def update(engine: Engine, request: pb.UpdateRequest) -> Any:
    write = writes.Update(wire.read_batch(request.rows), skips(request))
    return pb.UpdateResponse(count=_write_rows(engine, request, write))


def delete(engine: Engine, request: pb.DeleteRequest) -> Any:
    ids = wire.read_column(request.ids) if request.HasField("ids") else None
    write = writes.Delete(ids, where_of(request))
    return pb.DeleteResponse(count=submit(engine, request.collection, write, request_of(request)))


def _write_rows(
    engine: Engine, request: Any, write: writes.Upsert | writes.Add | writes.Update
) -> Any:
    return submit(engine, request.collection, write, request_of(request), batch_bytes(write.batch))
