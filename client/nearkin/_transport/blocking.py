"""RPCs from threads: the retries, over a link of either protocol to each address."""

import threading
import time
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, Protocol

from nearkin._transport import common
from nearkin._transport.retries import Attempts, Failover, under_way
from nearkin.core.endpoint import Endpoint, is_url
from nearkin.core.http_link import HttpLink
from nearkin.core.rpc import Rpc
from nearkin.errors import NearkinError
from nearkin.v1.collections_pb2 import ListCollectionsRequest


class Link(Protocol):
    """A connection to one address, by gRPC or HTTP."""

    def call(self, rpc: Rpc, deadline: float) -> Any: ...

    def stream(self, rpc: Rpc) -> Iterator[bytes]: ...

    def close(self) -> None: ...


class Transport(Protocol):
    """What a `Client` sends its RPCs through: a network, or an engine in this process."""

    def call(self, rpc: Rpc) -> Any: ...

    def stream(self, rpc: Rpc) -> Iterator[Any]:
        """The responses of an RPC that has many. It is not retried."""

    def close(self) -> None: ...


class Network:
    """The transport of a `Client`: a link to each address. Any thread may use it."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._failover = Failover(endpoint)
        self._links = {address: _new_link(endpoint, address) for address in endpoint.addresses}
        self._uses_grpc = not all(map(is_url, endpoint.addresses))
        self._closer = weakref.finalize(self, _close, self._failover, self._links.values())

    def __reduce__(self) -> tuple[Any, ...]:
        return Network, (self._endpoint,)

    def call(self, rpc: Rpc) -> Any:
        attempts = Attempts(self._failover, rpc)
        try:
            if self._uses_grpc:  # A fork would cut the call off, so it has to wait.
                under_way[threading.get_ident()] = attempts
            while True:
                link = self._links[attempts.address()]
                try:
                    return link.call(rpc, attempts.deadline)
                except NearkinError as error:
                    time.sleep(attempts.pause_after(error))
        finally:
            if self._uses_grpc:
                under_way.pop(threading.get_ident(), None)

    def stream(self, rpc: Rpc) -> Iterator[Any]:
        self.call(Rpc("ListCollections", ListCollectionsRequest()))  # It finds a live address.
        link = self._links[Attempts(self._failover, rpc).address()]
        return map(common.RESPONSES[rpc.method].FromString, link.stream(rpc))

    def close(self) -> None:
        self._closer()


def _new_link(endpoint: Endpoint, address: str) -> Link:
    if is_url(address):
        return HttpLink(endpoint, address)
    from nearkin._transport.grpc_blocking import GrpcLink  # grpcio is slow to import.

    return GrpcLink(endpoint, address)


def _close(failover: Failover, links: Iterable[Link]) -> None:
    failover.closed = True
    for link in links:
        link.close()
