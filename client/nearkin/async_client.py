"""The asyncio client. Its methods are those of the blocking one, awaited."""

import asyncio
import functools
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Sequence
from typing import Any, Concatenate, ParamSpec, Self, TypeVar, Unpack, cast

from nearkin._operations import collections, evaluate, learn, predict, recommending, rows, search
from nearkin._operations.base import PARTS_AT_ONCE, Handle, KnownClasses, Operation, Parts
from nearkin._transport.asynchronous import AsyncNetwork
from nearkin.core.endpoint import DEFAULT_ADDRESS, Endpoint, Options
from nearkin.core.expressions import Filter
from nearkin.core.rpc import Rpc
from nearkin.errors import NearkinError
from nearkin.results import Rows

P = ParamSpec("P")
R = TypeVar("R")


def _awaited(
    operation: Callable[Concatenate[Any, P], Operation[R]],
) -> Callable[Concatenate[Any, P], Coroutine[Any, Any, R]]:
    @functools.wraps(operation)
    async def method(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> R:
        steps = operation(self, *args, **kwargs)
        try:
            rpc = next(steps)
            while True:
                try:
                    call = self._transport.call
                    response = await (_in_parts(call, rpc) if isinstance(rpc, list) else call(rpc))
                except NearkinError as error:
                    rpc = steps.throw(error)
                else:
                    rpc = steps.send(response)
        except StopIteration as done:
            return cast(R, done.value)

    return method


async def _in_parts(call: Callable[[Rpc], Awaitable[Any]], parts: Parts) -> list[Any]:
    turns = asyncio.Semaphore(PARTS_AT_ONCE)

    async def send(part: Callable[[], Rpc]) -> Any:
        async with turns:
            return await call(part())

    tasks = [asyncio.create_task(send(part)) for part in parts]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


def _returns_handle(
    method: Callable[Concatenate[Any, P], Any],
) -> Callable[Concatenate[Any, P], Coroutine[Any, Any, "AsyncCollection"]]:
    return method


class AsyncCollection(Handle):
    """A handle on one collection, by name or alias."""

    def __init__(self, name: str, client: "AsyncClient") -> None:
        super().__init__(name, client._known_classes)
        self._transport = client._transport

    upsert = _awaited(rows.upsert)
    add = _awaited(rows.add)
    update = _awaited(rows.update)
    delete = _awaited(rows.delete)
    get = _awaited(rows.get)
    count = _awaited(rows.count)
    info = _awaited(collections.info)
    alter = _awaited(collections.alter)
    wait_until_indexed = _awaited(collections.wait_until_indexed)
    optimize = _awaited(collections.optimize)
    within = _awaited(search.within)
    similar = _awaited(search.similar)
    recommend = _awaited(recommending.recommend)
    recommend_batch = _awaited(recommending.recommend_batch)
    search = _awaited(search.search)
    classify = _awaited(predict.classify)
    regress = _awaited(predict.regress)
    audit = _awaited(evaluate.audit)
    evaluate = _awaited(evaluate.evaluate)
    learn = _awaited(learn.learn)
    _next_page = _awaited(rows.next_page)

    async def scan(
        self,
        where: Filter | None = None,
        *,
        fields: rows.Fields = True,
        vectors: bool = True,
        page_size: int = 10_000,
    ) -> AsyncIterator[Rows]:
        """Yield pages of rows, for ``async for``; see ``Collection.scan``."""
        request = rows.scan_request(self, where, page_size, fields, vectors)
        while page := await self._next_page(request):
            yield page
            if not request.page_token:
                return


class AsyncClient:
    """A client of a nearkin server, for asyncio; see ``Client`` for the arguments."""

    def __init__(
        self,
        address: str | Sequence[str] = DEFAULT_ADDRESS,
        **options: Unpack[Options],
    ) -> None:
        self._transport = AsyncNetwork(Endpoint.of(address, **options))
        self._known_classes: KnownClasses = {}

    create_collection = _returns_handle(_awaited(collections.create_collection))
    list_collections = _awaited(collections.list_collections)
    drop_collection = _awaited(collections.drop_collection)
    rename_collection = _awaited(collections.rename_collection)
    set_aliases = _awaited(collections.set_aliases)
    list_aliases = _awaited(collections.list_aliases)
    server_version = _awaited(collections.server_version)

    def collection(self, name: str) -> AsyncCollection:
        """A handle on a collection or alias. No call is made."""
        return AsyncCollection(name, self)

    async def close(self) -> None:
        """Close the connections. A later call raises ``FailedPrecondition``."""
        await self._transport.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
