"""The table of unary methods. Unary calls, streams and the in-process client all run these."""

import errno
import logging
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from google.protobuf.descriptor_pb2 import MethodOptions
from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessageClass

from nearkin._transport.common import SERVICE
from nearkin.errors import InvalidArgument, NearkinError, ResourceExhausted
from nearkin_server import workers
from nearkin_server.engine.engine import Engine
from nearkin_server.engine.source import Outdated
from nearkin_server.rpc import backup, collections, evaluate, predict, rows, search, shards
from nearkin_server.rpc.search import Sizes

logger = logging.getLogger(__name__)

_HANDLERS = (collections, rows, search, predict, evaluate, backup, shards)
# Their handlers answer several calls at once.
_MERGED = {"Search", "Classify", "Regress"}
# They announce any long work to `workers.expect`, so they can be tried on the event loop.
_MAY_BE_QUICK = _MERGED | {"Within", "Similar", "Recommend", "Get", "Count"}
# The pools of the calls that are not plain reads or writes. Waiting and tending mostly sleep.
_POOLS = {"WaitUntilIndexed": "wait", "Optimize": "wait", "ReadShard": "shard", "TendShard": "tend"}


class Method(NamedTuple):
    name: str
    request: Any
    handler: Callable[..., Any]
    writes: bool
    merges: bool
    may_be_quick: bool
    pool: str

    def run(self, engine: Engine, request: Any, sizes: Sizes = None, tries: int = 4) -> list[Any]:
        """One response for each merged call. Whatever goes wrong becomes a `NearkinError`."""
        try:
            if self.merges:
                responses: list[Any] = self.handler(engine, request, sizes)
                return responses
            return [self.handler(engine, request)]
        except Outdated:
            if tries == 1 or self.pool == "shard":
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


def explained(method: str, error: Exception) -> NearkinError:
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


def _method(descriptor: Any) -> Method:
    name = descriptor.name
    function = re.sub("(?<=.)(?=[A-Z])", "_", name).lower()
    [module] = [m for m in _HANDLERS if callable(vars(m).get(function))]
    writes = descriptor.GetOptions().idempotency_level != MethodOptions.NO_SIDE_EFFECTS
    return Method(
        name=name,
        request=GetMessageClass(descriptor.input_type),
        handler=getattr(module, function),
        writes=writes,
        merges=name in _MERGED,
        may_be_quick=name in _MAY_BE_QUICK,
        pool=_POOLS.get(name, "write" if writes else "read"),
    )


METHODS = {
    method.name: _method(method)
    for method in SERVICE.methods
    if not (method.client_streaming or method.server_streaming)
}
