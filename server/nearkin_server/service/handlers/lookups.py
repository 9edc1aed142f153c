"""Handlers that read rows by id or by page, or count them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from nearkin.core import limits, wire
from nearkin.v1 import rows_pb2 as pb
from nearkin_server.collection.engine import Engine
from nearkin_server.lazy import cached_property
from nearkin_server.query import paging
from nearkin_server.service.handlers.rows import skips, where_of
from nearkin_server.service.handlers.search import IdInputs
from nearkin_server.service.shapes import Shape, Target
from nearkin_server.service.tokens import read_token, token
from nearkin_server.shard.protocol import Reader, SearchParams

_PAGE_ROWS = 10_000


class NoInputs(NamedTuple):
    """The inputs of a call that is all shape."""

    size: int = 1
    batch_key: None = None


class Get(Shape[IdInputs, paging.Projection]):
    """The rows with some ids. Its plan is what to read of each."""

    @staticmethod
    def take_inputs(request: pb.GetRequest) -> IdInputs:
        ids = wire.read_column(request.ids)
        request.ClearField("ids")
        return IdInputs(ids.size, None, ids)

    def prepare(self, target: Target) -> paging.Projection:
        return _projection(self.request, target.reader)

    def respond(
        self, plan: paging.Projection, target: Target, calls: Sequence[IdInputs]
    ) -> list[Any]:
        rows, ids_read = paging.get(target.reader, calls[0].ids, skips(self.request), plan)
        response = pb.GetResponse(ids_read=ids_read, uid=target.collection.uid)
        wire.write_batch(response.rows, rows, self.request.packed)
        return [response]


class Count(Shape[NoInputs, int]):
    """The number of rows that match a filter, which is also its plan."""

    @staticmethod
    def take_inputs(request: pb.CountRequest) -> NoInputs:
        return NoInputs()

    @cached_property
    def _params(self) -> SearchParams:
        return SearchParams(where_of(self.request))

    def prepare(self, target: Target) -> int:
        return target.reader.count(self._params)

    def respond(self, plan: int, target: Target, calls: Sequence[NoInputs]) -> list[Any]:
        return [pb.CountResponse(count=plan)]


def scan(engine: Engine, request: pb.ScanRequest) -> Any:
    limit = limits.check("page_size", wire.optional(request, "page_size", _PAGE_ROWS), 2**32, 1)
    start = request.page_token
    uid, after, position = read_token(start, 2) if start else (request.collection, -1, None)
    [collection] = engine.resolve(uid)
    reader = collection.reader()
    position = reader.state.position if position is None else min(position, reader.state.position)
    wanted = _projection(request, reader)
    rows, last = paging.scan(reader, where_of(request), limit, after, position, wanted=wanted)
    response = pb.ScanResponse()
    if last is not None:
        response.next_page_token = token(collection.uid, last, position)
    wire.write_batch(response.rows, rows, request.packed)
    return response


def _projection(request: pb.GetRequest | pb.ScanRequest, reader: Reader) -> paging.Projection:
    fields = request.fields.names if request.HasField("fields") else None
    return paging.Projection.of(reader, fields, wire.optional(request, "vectors", True))
