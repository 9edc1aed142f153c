"""The table of unary methods. Unary calls, streams and the in-process client all run these."""

import errno
import logging
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from google.protobuf.descriptor_pb2 import MethodOptions
from google.protobuf.message_factory import GetMessageClass

from nearkin._transport.common import SERVICE
from nearkin.errors import NearkinError, ResourceExhausted
from nearkin_server import workers
from nearkin_server.engine.engine import Engine
from nearkin_server.rpc import collections, evaluate, predict, rows, search
from nearkin_server.rpc.search import Sizes

logger = logging.getLogger(__name__)

_HANDLERS = (collections, rows, search, predict, evaluate)
# Their handlers answer several calls at once.
_MERGED = {"Search", "Classify", "Regress"}
# They announce any long work to `workers.expect`, so they can be tried on the event loop.
_MAY_BE_QUICK = _MERGED | {"Within", "Similar", "Recommend", "Get", "Count"}
# They mostly sleep.
_WAITING = {"WaitUntilIndexed", "Optimize"}


class Method(NamedTuple):
    name: str
    request: Any
    handler: Callable[..., Any]
    writes: bool
    merges: bool
    may_be_quick: bool
    waits: bool

    def run(self, engine: Engine, request: Any, sizes: Sizes = None) -> list[Any]:
        """One response for each merged call. Whatever goes wrong becomes a `NearkinError`."""
        try:
            if self.merges:
                responses: list[Any] = self.handler(engine, request, sizes)
                return responses
            return [self.handler(engine, request)]
        except (NearkinError, workers.NotQuick):
            raise
        except Exception as error:
            raise explained(self.name, error) from error


def explained(method: str, error: Exception) -> NearkinError:
    if isinstance(error, MemoryError):
        return ResourceExhausted("the server is out of memory")
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EMFILE):
        return ResourceExhausted(f"the server cannot write: {error.strerror}")
    logger.error("%s failed", method, exc_info=error)
    return NearkinError(f"{method} failed inside the server with {type(error).__name__}")


def _method(descriptor: Any) -> Method:
    name = descriptor.name
    function = re.sub("(?<=.)(?=[A-Z])", "_", name).lower()
    [module] = [m for m in _HANDLERS if callable(vars(m).get(function))]
    return Method(
        name=name,
        request=GetMessageClass(descriptor.input_type),
        handler=getattr(module, function),
        writes=descriptor.GetOptions().idempotency_level != MethodOptions.NO_SIDE_EFFECTS,
        merges=name in _MERGED,
        may_be_quick=name in _MAY_BE_QUICK,
        waits=name in _WAITING,
    )


METHODS = {
    method.name: _method(method)
    for method in SERVICE.methods
    if not (method.client_streaming or method.server_streaming)
}
