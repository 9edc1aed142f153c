"""A collection as the features see it."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Protocol

from nearkin_server.collection.statistics_cache import StatisticsCache
from nearkin_server.collection.status import Status
from nearkin_server.shard.protocol import Reader
from nearkin_server.storage.entries import Entry
from nearkin_server.storage.requests import Request

#: From the collection as it is under the write lock, to the entry to log and the reply to keep.
Prepare = Callable[[Reader], tuple[Entry | None, Any]]


class Writer(Protocol):
    def write(self, request: Request | None, prepare: Prepare) -> Any:
        """Log and apply one write, once, and return its reply."""


class Collection(ABC):
    def __init__(self, name: str, uid: str) -> None:
        self.name = name
        self.uid = uid
        self.statistics = StatisticsCache()

    @abstractmethod
    def reader(self, pinned: bool = False) -> Reader:
        """The collection as it is now. One that is read for over a moment must be `pinned`."""

    @abstractmethod
    def write(self, request: Request | None, prepare: Prepare) -> Any:
        """Log and apply one write, once, and return its reply."""

    @abstractmethod
    def status(self) -> Status: ...

    @abstractmethod
    def wait_until_indexed(self, position: int, seconds: float) -> bool: ...

    @abstractmethod
    def optimize(self, start: bool, seconds: float) -> bool: ...
