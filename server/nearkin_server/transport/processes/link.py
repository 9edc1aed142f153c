"""The connection between the writer and one worker, on which either asks and the other answers.

It is a pair of sockets that has no address, so no other process can write to it, and messages can
be pickles.
"""

import asyncio
import itertools
import pickle
import socket
import struct
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, NamedTuple

from nearkin.errors import NearkinError, Unavailable, from_status
from nearkin_server.service.access import Listener
from nearkin_server.service.methods import explained

# The size of what follows, the number of the question, and whether this is its answer.
_HEAD = struct.Struct("<QQ?")
_BUFFER_BYTES = 1 << 20


class Forward(NamedTuple):
    """A worker asks the writer to run a call. The answer is the serialised response."""

    method: str
    payload: bytes
    timeout: float | None


class Listen(NamedTuple):
    """The writer asks a worker to take calls."""

    listener: Listener


class Follow(NamedTuple):
    """The writer asks a worker to load the latest segments and indexes."""


class Gather(NamedTuple):
    """The writer asks for a worker's reports on its shards."""


class Count(NamedTuple):
    """The writer asks for a worker's metrics."""


class _Failure(NamedTuple):
    """The answer to a question that raised an error."""

    code: int
    message: str


class Link:
    """One end of the connection. Only the event loop's thread may use it."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self._numbers = itertools.count()
        self._asked: dict[int, asyncio.Future[Any]] = {}
        self._answering: set[asyncio.Task[None]] = set()

    @classmethod
    async def over(cls, end: socket.socket) -> "Link":
        return cls(*await asyncio.open_unix_connection(sock=end, limit=_BUFFER_BYTES))

    async def ask(self, question: Any) -> Any:
        """The answer. This raises the other end's error, or `Unavailable` if that end has gone."""
        if self._writer.is_closing():
            raise _gone()
        number = next(self._numbers)
        self._asked[number] = future = asyncio.get_running_loop().create_future()
        try:
            self._send(number, False, question)
            answer = await future
        finally:
            del self._asked[number]
        if isinstance(answer, _Failure):
            raise from_status(*answer)
        return answer

    async def run(self, answer: Callable[[Any], Awaitable[Any]]) -> None:
        """Take answers, and answer questions, until the other end has gone."""
        try:
            with suppress(asyncio.IncompleteReadError, ConnectionError):
                while True:
                    await self._receive(answer)
        finally:
            self._writer.close()
            for future in self._asked.values():
                if not future.done():
                    future.set_exception(_gone())

    async def _receive(self, answer: Callable[[Any], Awaitable[Any]]) -> None:
        size, number, is_answer = _HEAD.unpack(await self._reader.readexactly(_HEAD.size))
        message = pickle.loads(await self._reader.readexactly(size))
        if not is_answer:
            task = asyncio.create_task(self._answer(number, answer(message)))
            self._answering.add(task)
            task.add_done_callback(self._answering.discard)
        elif (future := self._asked.get(number)) and not future.done():
            future.set_result(message)

    async def _answer(self, number: int, work: Awaitable[Any]) -> None:
        try:
            answer = await work
        except Exception as error:
            failure = explained("A call between workers", error)
            answer = _Failure(failure.code, str(failure))
        if not self._writer.is_closing():
            self._send(number, True, answer)

    def _send(self, number: int, is_answer: bool, message: Any) -> None:
        body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        self._writer.writelines([_HEAD.pack(len(body), number, is_answer), body])


def _gone() -> NearkinError:
    return Unavailable("a process of the server has ended")
