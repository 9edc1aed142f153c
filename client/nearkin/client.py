"""The blocking client."""

import functools
import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Concatenate, ParamSpec, Self, TypeVar, Unpack, cast

from nearkin._operations import collections, evaluate, learn, predict, recommending, rows, search
from nearkin._operations.base import PARTS_AT_ONCE, Handle, KnownClasses, Operation, Parts
from nearkin._transport.blocking import Network, Transport
from nearkin.core.endpoint import DEFAULT_ADDRESS, Endpoint, Options
from nearkin.core.expressions import Filter
from nearkin.core.rpc import Rpc
from nearkin.core.threads import DaemonPool
from nearkin.errors import FailedPrecondition, InvalidArgument, NearkinError
from nearkin.results import Rows

P = ParamSpec("P")
R = TypeVar("R")


def _blocking(
    operation: Callable[Concatenate[Any, P], Operation[R]],
) -> Callable[Concatenate[Any, P], R]:
    @functools.wraps(operation)
    def method(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> R:
        steps = operation(self, *args, **kwargs)
        try:
            rpc = next(steps)
            while True:
                try:
                    call = self._transport.call
                    response = _in_parts(call, rpc) if isinstance(rpc, list) else call(rpc)
                except NearkinError as error:
                    rpc = steps.throw(error)
                else:
                    rpc = steps.send(response)
        except StopIteration as done:
            return cast(R, done.value)

    return method


def _in_parts(call: Callable[[Rpc], Any], parts: Parts) -> list[Any]:
    with DaemonPool(PARTS_AT_ONCE, "nearkin-part") as pool:
        return list(pool.map(lambda part: call(part()), parts))


def _returns_handle(
    method: Callable[Concatenate[Any, P], Any],
) -> Callable[Concatenate[Any, P], "Collection"]:
    return method


class Collection(Handle):
    """A handle on one collection, by name or alias."""

    def __init__(self, name: str, client: "Client") -> None:
        super().__init__(name, client._known_classes)
        self._transport = client._transport

    upsert = _blocking(rows.upsert)
    add = _blocking(rows.add)
    update = _blocking(rows.update)
    delete = _blocking(rows.delete)
    get = _blocking(rows.get)
    count = _blocking(rows.count)
    info = _blocking(collections.info)
    alter = _blocking(collections.alter)
    wait_until_indexed = _blocking(collections.wait_until_indexed)
    optimize = _blocking(collections.optimize)
    within = _blocking(search.within)
    similar = _blocking(search.similar)
    recommend = _blocking(recommending.recommend)
    recommend_batch = _blocking(recommending.recommend_batch)
    search = _blocking(search.search)
    classify = _blocking(predict.classify)
    regress = _blocking(predict.regress)
    audit = _blocking(evaluate.audit)
    evaluate = _blocking(evaluate.evaluate)
    learn = _blocking(learn.learn)
    _next_page = _blocking(rows.next_page)

    def scan(
        self,
        where: Filter | None = None,
        *,
        fields: rows.Fields = True,
        vectors: bool = True,
        page_size: int = 10_000,
    ) -> Iterator[Rows]:
        """Yield pages of rows, in the order that their ids were first written.

        A row that exists throughout the scan comes exactly once, even if it is rewritten.
        ``fields`` and ``vectors`` are as for ``get``.
        """
        request = rows.scan_request(self, where, page_size, fields, vectors)
        while page := self._next_page(request):
            yield page
            if not request.page_token:
                return


class Client:
    """A client of a nearkin server. It connects lazily, and is safe across threads and forks.

    Args:
        address: ``HOST:PORT`` for gRPC, or an ``http://`` or ``https://`` URL; or several of them
            to fail over between.
        timeout: Seconds that a request may take, with its retries; 120 by default.
        api_key: Sent only with TLS or to this machine, unless ``allow_plaintext_key=True``.
        tls: Connect with TLS. Each of the next options implies it.
        ca_cert: An authority to trust in place of the usual ones: a PEM file's path or content.
        client_cert: A certificate for mutual TLS, with its ``client_key``.
        tls_name: The name on the server's certificate, if that is not the address.
    """

    def __init__(
        self,
        address: str | Sequence[str] = DEFAULT_ADDRESS,
        **options: Unpack[Options],
    ) -> None:
        self._use(Network(Endpoint.of(address, **options)))

    def _use(self, transport: Transport) -> None:
        self._transport = transport
        self._known_classes: KnownClasses = {}

    create_collection = _returns_handle(_blocking(collections.create_collection))
    list_collections = _blocking(collections.list_collections)
    drop_collection = _blocking(collections.drop_collection)
    rename_collection = _blocking(collections.rename_collection)
    set_aliases = _blocking(collections.set_aliases)
    list_aliases = _blocking(collections.list_aliases)
    server_version = _blocking(collections.server_version)

    def collection(self, name: str) -> Collection:
        """A handle on a collection or alias. No call is made."""
        return Collection(name, self)

    def call(self, rpc: Rpc) -> Any:
        """Send a request of the gRPC contract as it is, with retries, and return the response."""
        return self._transport.call(rpc)

    def stream(self, rpc: Rpc) -> Iterator[Any]:
        """As `call`, for an RPC that has many responses. It is not retried."""
        return self._transport.stream(rpc)

    def close(self) -> None:
        """Close the connections, or the directory. A later call raises ``FailedPrecondition``."""
        self._transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def open(path: str | os.PathLike[str] | None = None, *, read_only: bool = False) -> Client:
    """A client of an engine in this process, on a data directory or else a temporary one.

    Opening a directory twice in one process shares the engine.

    With ``read_only=True``, any number of processes may open the directory, beside a server or a
    writer or with none. Each read sees every write that was acknowledged before it. Such a client
    survives a fork, and writes nothing.
    """
    if isinstance(path, str) and re.fullmatch(r"https?://.*|(localhost|[\d.]{7,}):\d+", path):
        raise InvalidArgument(
            f"nearkin.open takes a directory; for a server, use nearkin.Client({path!r})"
        )
    try:
        from nearkin_server.transport.in_process import InProcess
    except ModuleNotFoundError as error:
        if error.name != "nearkin_server":
            raise
        raise FailedPrecondition(
            "nearkin.open needs the full nearkin package, not nearkin-client"
        ) from None
    client = Client.__new__(Client)  # Its `__init__` would make a network transport.
    client._use(InProcess(path, read_only))
    return client
