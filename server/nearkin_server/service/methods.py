"""The table of unary methods. Unary calls, streams and the in-process client all run these."""

import errno
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

from google.protobuf.descriptor import ServiceDescriptor
from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessageClass

from nearkin.core.rpc import SERVICE
from nearkin.errors import InvalidArgument, NearkinError, ResourceExhausted
from nearkin_server import workers
from nearkin_server.collection.engine import Engine
from nearkin_server.service.handlers import backup, collections, evaluate, predict, rows, search
from nearkin_server.service.handlers.search import Sizes
from nearkin_server.shard.protocol import Outdated

logger = logging.getLogger(__name__)

#: The threads that a call waits for. Each pool has its own queue, so none holds up another.
Pool = Literal["read", "write", "status", "wait", "shard", "maintain"]


@dataclass(frozen=True, slots=True)
class Method:
    """One unary RPC: its handler, and how the server is to run it."""

    name: str
    handler: Callable[..., Any]
    pool: Pool
    #: It needs a read-write key, cannot travel in an exchange, and is never abandoned half-way.
    writes: bool = False
    #: It announces any long work to `workers.expect`, so it can be tried on the event loop.
    may_be_quick: bool = False
    #: Set if the handler answers several calls at once. It tells whether a request may be one of
    #: them, which it may not if it has options for each of its queries.
    may_batch: Callable[[Any], bool] | None = None
    #: It waits for background work, so it is not logged for being slow.
    waits: bool = False
    #: Whether it is run again when the state that it read turns out to be outdated. A shard's
    #: reader leaves that to the node that asked.
    repeats_if_outdated: bool = True
    service: ServiceDescriptor = SERVICE

    @property
    def request(self) -> Any:
        """The class of its request."""
        return GetMessageClass(self.service.methods_by_name[self.name].input_type)

    def run(self, engine: Engine, request: Any, sizes: Sizes = None, tries: int = 4) -> list[Any]:
        """One response for each call of a batch. Whatever goes wrong becomes a `NearkinError`."""
        try:
            if self.may_batch:
                responses: list[Any] = self.handler(engine, request, sizes)
                return responses
            return [self.handler(engine, request)]
        except Outdated:
            if tries == 1 or not self.repeats_if_outdated:
                raise
            return self.run(engine, request, sizes, tries - 1)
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


def _always(request: Any) -> bool:
    return True


def _excludes_alike(request: Any) -> bool:
    """Whether all the queries of a search exclude the same ids."""
    return not request.exclude.counts


_TABLE = [
    Method("CreateCollection", collections.create_collection, "write", writes=True),
    Method("GetCollection", collections.get_collection, "status"),
    Method("ListCollections", collections.list_collections, "status"),
    Method("DropCollection", collections.drop_collection, "write", writes=True),
    Method("SetAliases", collections.set_aliases, "write", writes=True),
    Method("WaitUntilIndexed", collections.wait_until_indexed, "wait", waits=True),
    Method("Optimize", collections.optimize, "wait", writes=True, waits=True),
    Method("Upsert", rows.upsert, "write", writes=True),
    Method("Add", rows.add, "write", writes=True),
    Method("Update", rows.update, "write", writes=True),
    Method("Delete", rows.delete, "write", writes=True),
    Method("Get", rows.get, "read", may_be_quick=True),
    Method("Scan", rows.scan, "read"),
    Method("Count", rows.count, "read", may_be_quick=True),
    Method("Search", search.search, "read", may_be_quick=True, may_batch=_excludes_alike),
    Method("Within", search.within, "read", may_be_quick=True),
    Method("Similar", search.similar, "read", may_be_quick=True),
    Method("Recommend", search.recommend, "read", may_be_quick=True),
    Method("Classify", predict.classify, "read", may_be_quick=True, may_batch=_always),
    Method("Regress", predict.regress, "read", may_be_quick=True, may_batch=_always),
    Method("Evaluate", evaluate.evaluate, "read"),
    Method("SetDefaultVote", evaluate.set_default_vote, "write", writes=True),
    Method("Audit", evaluate.audit, "read"),
    Method("Restore", backup.restore, "write", writes=True),
]
METHODS = {method.name: method for method in _TABLE}
