"""The table of unary methods. Unary calls, streams and the in-process client all run these."""

import errno
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, TypeVar

from google.protobuf.descriptor import ServiceDescriptor
from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessageClass

from nearkin.core.rpc import SERVICE
from nearkin.errors import InvalidArgument, NearkinError, ResourceExhausted
from nearkin_server import workers
from nearkin_server.collection.engine import Engine
from nearkin_server.service.handlers import (
    backup,
    collections,
    evaluate,
    learn,
    lookups,
    predict,
    rows,
    search,
)
from nearkin_server.service.shapes import Shape
from nearkin_server.shard.protocol import Outdated

logger = logging.getLogger(__name__)

A = TypeVar("A")
B = TypeVar("B")
T = TypeVar("T")

#: The threads that a call waits for. Each pool has its own queue, so none holds up another.
Pool = Literal["read", "probe", "write", "status", "wait", "shard", "maintain"]


@dataclass(frozen=True)
class Method:
    """One unary RPC: its handler, and how the server is to run it."""

    name: str
    #: From an engine and a request to a response; or the class of a read that is prepared.
    handler: Any
    pool: Pool
    #: It needs a read-write key, cannot travel in an exchange, and is never abandoned half-way.
    writes: bool = False
    #: It waits for background work, so it is not logged for being slow.
    waits: bool = False
    #: Whether it is run again when the state that it read turns out to be outdated. A shard's
    #: reader leaves that to the node that asked.
    repeats_if_outdated: bool = True
    service: ServiceDescriptor = SERVICE

    @cached_property
    def request(self) -> Any:
        """The class of its request."""
        return GetMessageClass(self.service.methods_by_name[self.name].input_type)

    @cached_property
    def shape(self) -> type[Shape[Any, Any]] | None:
        """The handler, if it is prepared once for each shape. No other runs on the event loop."""
        return self.handler if isinstance(self.handler, type) else None

    @cached_property
    def shares_commits(self) -> bool:
        """Whether its calls to one collection may be handled together."""
        return isinstance(self.handler, rows.RowWrite)

    def run(self, engine: Engine, request: Any) -> Any:
        """The response to a request, which is used up."""
        if self.shape:
            shape, inputs = self.shape.split(request)
            return self.guarded(shape.answer_one, engine, inputs)
        return self.guarded(self.handler, engine, request)

    def guarded(self, work: Callable[[A, B], T], first: A, second: B, tries: int = 4) -> T:
        """Do this method's work. Whatever goes wrong becomes a `NearkinError`."""
        try:
            return work(first, second)
        except Outdated:
            if tries == 1 or not self.repeats_if_outdated:
                raise
            return self.guarded(work, first, second, tries - 1)
        except (NearkinError, workers.NotQuick):
            raise
        except Exception as error:
            raise explained(self.name, error) from error


def parse(message_type: Any, payload: bytes) -> Any:
    try:
        return message_type.FromString(payload)
    except DecodeError as error:
        raise InvalidArgument(f"the request cannot be read: {error}") from None


def backup_parts(engine: Engine, request: Any) -> Iterator[Any]:
    """The one method that answers with a stream."""
    try:
        yield from backup.backup(engine, request)
    except NearkinError:
        raise
    except Exception as error:
        raise explained("Backup", error) from error


def explained(method: str, error: BaseException) -> NearkinError:
    if isinstance(error, NearkinError):
        return error
    if isinstance(error, MemoryError):
        return ResourceExhausted("the server is out of memory")
    if isinstance(error, OSError) and error.errno in (
        errno.ENOSPC,
        errno.EDQUOT,
        errno.EFBIG,
        errno.EMFILE,
    ):
        return ResourceExhausted(f"the server cannot write: {error.strerror}")
    logger.error("%s failed", method, exc_info=error)
    return NearkinError(f"{method} failed inside the server with {type(error).__name__}")


_TABLE = [
    Method("GetServer", collections.get_server, "status"),
    Method("CreateCollection", collections.create_collection, "write", writes=True),
    Method("GetCollection", collections.get_collection, "status"),
    Method("ListCollections", collections.list_collections, "status"),
    Method("DropCollection", collections.drop_collection, "write", writes=True),
    Method("AlterCollection", collections.alter_collection, "write", writes=True),
    Method("RenameCollection", collections.rename_collection, "write", writes=True),
    Method("SetAliases", collections.set_aliases, "write", writes=True),
    Method("WaitUntilIndexed", collections.wait_until_indexed, "wait", waits=True),
    Method("Optimize", collections.optimize, "wait", writes=True, waits=True),
    Method("Upsert", rows.Upsert(), "write", writes=True),
    Method("Add", rows.Add(), "write", writes=True),
    Method("Update", rows.Update(), "write", writes=True),
    Method("Delete", rows.Delete(), "write", writes=True),
    Method("Get", lookups.Get, "read"),
    Method("Scan", lookups.scan, "read"),
    Method("Count", lookups.Count, "read"),
    Method("Search", search.Search, "read"),
    Method("Within", search.Within, "read"),
    Method("Similar", search.Similar, "read"),
    Method("Recommend", search.Recommend, "read"),
    Method("Classify", predict.Classify, "read"),
    Method("Regress", predict.Regress, "read"),
    Method("Evaluate", evaluate.evaluate, "read"),
    Method("SetDefaultVote", evaluate.set_default_vote, "write", writes=True),
    Method("Audit", evaluate.audit, "read"),
    Method("Learn", learn.learn, "wait", writes=True, waits=True),
    Method("Restore", backup.restore, "write", writes=True),
]
METHODS = {method.name: method for method in _TABLE}
