"""Handlers that write rows, and the fields that they share with reads."""

from abc import ABC, abstractmethod
from typing import Any

from nearkin.core import wire
from nearkin.core.expressions import Filter
from nearkin.errors import InvalidArgument
from nearkin.v1 import rows_pb2 as pb
from nearkin_server.collection import writes
from nearkin_server.collection.engine import Engine
from nearkin_server.collection.keeping import Keeping
from nearkin_server.collection.routing import Submission, submit_all
from nearkin_server.segment.sizes import batch_bytes
from nearkin_server.service.tokens import request_of


def where_of(request: Any) -> Filter | None:
    return wire.read_filter(request.where) if request.HasField("where") else None


def skips(request: Any) -> bool:
    return wire.MISSING.name(request.missing) == "skip"


def _keeping(write: writes.Upsert | writes.Update, request: Any) -> writes.Write:
    if not request.keep:
        return write
    return Keeping(write, {name: wire.read_column(mask) for name, mask in request.keep.items()})


class RowWrite(ABC):
    """The handler of an RPC that writes rows. It can take several calls at once, so that they
    share a commit without a thread for each. Any thread may use it."""

    def __call__(self, engine: Engine, request: Any) -> Any:
        submission = self.read(request)
        submit_all(engine, request.collection, [submission])
        return self.respond(request, submission)

    @abstractmethod
    def read(self, request: Any) -> Submission: ...

    @abstractmethod
    def respond(self, request: Any, submission: Submission) -> Any:
        """The response to a submission that has its outcome. This raises its error, if any."""


class Upsert(RowWrite):
    """Writes rows under given ids."""

    def read(self, request: pb.UpsertRequest) -> Submission:
        batch = wire.read_batch(request.rows)
        write = _keeping(writes.Upsert(batch, request.replace), request)
        return Submission(write, request_of(request), batch_bytes(batch))

    def respond(self, request: pb.UpsertRequest, submission: Submission) -> Any:
        return pb.UpsertResponse(count=submission.result())


class Add(RowWrite):
    """Writes rows under new ids, and answers with those."""

    def read(self, request: pb.AddRequest) -> Submission:
        batch = wire.read_batch(request.rows)
        return Submission(writes.Add(batch), request_of(request), batch_bytes(batch))

    def respond(self, request: pb.AddRequest, submission: Submission) -> Any:
        assert isinstance(submission.write, writes.Add)
        ids, response = submission.write.ids_from(submission.result()), pb.AddResponse()
        wire.write_column(response.ids, ids, wire.is_packed(request.rows.vectors))
        return response


class Update(RowWrite):
    """Changes labels or metadata, by ids or by a filter."""

    def read(self, request: pb.UpdateRequest) -> Submission:
        batch = wire.read_batch(request.rows)
        write: writes.Write
        if (where := where_of(request)) is None:
            write = _keeping(writes.Update(batch, skips(request)), request)
        elif batch.matrix or request.keep:
            raise InvalidArgument("update by a filter takes neither vectors nor keep")
        else:
            write = writes.UpdateWhere(where, batch.columns)
        return Submission(write, request_of(request), batch_bytes(batch))

    def respond(self, request: pb.UpdateRequest, submission: Submission) -> Any:
        return pb.UpdateResponse(count=submission.result())


class Delete(RowWrite):
    """Removes rows. It needs no room in the memory budget."""

    def read(self, request: pb.DeleteRequest) -> Submission:
        ids = wire.read_column(request.ids) if request.HasField("ids") else None
        return Submission(writes.Delete(ids, where_of(request)), request_of(request))

    def respond(self, request: pb.DeleteRequest, submission: Submission) -> Any:
        return pb.DeleteResponse(count=submission.result())
