"""RPCs from an event loop: the retries, over a link of either protocol to each address."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

from nearkin._transport.http_asynchronous import AsyncHttpLink
from nearkin._transport.retries import Attempts, Failover
from nearkin.core.endpoint import Endpoint, is_url
from nearkin.core.http_messages import Target
from nearkin.core.rpc import Rpc
from nearkin.errors import NearkinError


class Link(Protocol):
    """A connection to one address, by gRPC or HTTP, for one event loop."""

    async def call(self, rpc: Rpc, deadline: float) -> Any: ...

    async def close(self) -> None: ...


class AsyncNetwork:
    """The transport of an `AsyncClient`: for each event loop, a link to each address."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._failover = Failover(endpoint)
        self._makers = {address: _link_maker(endpoint, address) for address in endpoint.addresses}
        self._links: dict[asyncio.AbstractEventLoop, dict[str, Link]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return AsyncNetwork, (self._endpoint,)

    async def call(self, rpc: Rpc) -> Any:
        attempts = Attempts(self._failover, rpc)
        while True:
            address = attempts.address()
            links = self._links.get(asyncio.get_running_loop()) or self._connect()
            try:
                return await links[address].call(rpc, attempts.deadline)
            except NearkinError as error:
                await asyncio.sleep(attempts.pause_after(error))

    async def close(self) -> None:
        self._failover.closed = True
        for link in self._links.pop(asyncio.get_running_loop(), {}).values():
            await link.close()
        self._links.clear()

    def _connect(self) -> dict[str, Link]:
        # In a forked child, a new gRPC link raises. That must come first, since freeing the
        # parent's channels there would hang.
        links = {address: make() for address, make in self._makers.items()}
        self._links = {loop: own for loop, own in self._links.items() if not loop.is_closed()}
        self._links[asyncio.get_running_loop()] = links
        return links


def _link_maker(endpoint: Endpoint, address: str) -> Callable[[], Link]:
    if is_url(address):
        return partial(AsyncHttpLink, Target(endpoint, address))
    from nearkin._transport.grpc_asynchronous import AsyncGrpcLink  # grpcio is slow to import.

    return partial(AsyncGrpcLink, endpoint, address)
