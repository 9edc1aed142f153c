"""The nodes of a cluster, and the connections to them. Each says in PostgreSQL that it lives."""

import logging
import os
import threading
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from random import random
from typing import Any, NamedTuple

from nearkin._operations.base import Rpc
from nearkin._transport.blocking import Link
from nearkin._transport.endpoint import Endpoint
from nearkin.errors import FailedPrecondition, Unavailable
from nearkin_server.storage import log
from nearkin_server.storage.catalogue import Catalogue
from nearkin_server.storage.database import Database
from nearkin_server.storage.directory import FORMAT
from nearkin_server.storage.shared import Store

logger = logging.getLogger(__name__)

#: A node that has been silent for this long is passed over.
SILENT_SECONDS = 4
_BEAT_SECONDS = 0.5
_SHUNNED_SECONDS = 2
_TABLES = [
    "CREATE TABLE IF NOT EXISTS format (one INTEGER PRIMARY KEY, version INTEGER, cluster TEXT)",
    """CREATE TABLE IF NOT EXISTS nodes (
        number INTEGER PRIMARY KEY, life TEXT NOT NULL, address TEXT NOT NULL,
        pid INTEGER NOT NULL, memory BIGINT NOT NULL, seen TIMESTAMPTZ NOT NULL)""",
]


class Member(NamedTuple):
    number: int
    address: str
    pid: int
    memory: int
    is_alive: bool


def prepare(database: Database, store_url: str) -> None:
    """Make the tables and mark the store, unless that is done; refuse a newer format."""
    database.create_tables(_TABLES[:1])
    if not database.query("SELECT 1 FROM format"):
        Store(store_url, cluster := uuid.uuid4().hex).mark()
        database.query(
            "INSERT INTO format VALUES (1, ?, ?) ON CONFLICT DO NOTHING", FORMAT, cluster
        )
    open_store(database, store_url)
    # Vectors do not compress, and trying to takes longer than writing them.
    database.create_tables(
        [*_TABLES, *log.TABLES, "ALTER TABLE entries ALTER body SET STORAGE EXTERNAL"]
    )
    Catalogue(database).create()


def open_store(database: Database, url: str) -> Store:
    [(version, cluster)] = database.query("SELECT version, cluster FROM format")
    if version > FORMAT:
        raise FailedPrecondition(f"the database has format {version}; upgrade nearkin")
    store = Store(url, cluster)
    store.check()
    return store


def read_members(database: Database) -> list[Member]:
    query = f"""SELECT number, address, pid, memory, seen > now() - interval '{SILENT_SECONDS} s'
        FROM nodes ORDER BY number"""
    return [Member(*row) for row in database.query(query)]


class Members:
    def __init__(self, database: Database, own: int, size: int, access: Endpoint) -> None:
        """`access` has the key and the certificates to call other nodes with."""
        self.own, self.size = own, size
        self._database, self._access = database, access
        self._life = uuid.uuid4().hex
        self._members: dict[int, Member] = {}
        self._links: dict[str, Link] = {}
        self._shunned: dict[int, float] = {}
        self._busy = Counter[int]()
        self._lock = threading.Lock()

    def join(self, address: str) -> None:
        """Take this node's number over from any process that had it."""
        self._database.query(
            """INSERT INTO nodes VALUES (?, ?, ?, ?, 0, now()) ON CONFLICT (number) DO UPDATE SET
            life = excluded.life, address = excluded.address, pid = excluded.pid, seen = now()""",
            *(self.own, self._life, address, os.getpid()),
        )
        self.refresh()

    def beat(self, memory: Callable[[], int]) -> None:
        """Keep saying that this node lives. It returns if another has taken its number."""
        update = "UPDATE nodes SET seen = now(), memory = ? WHERE life = ? RETURNING number"
        while True:
            try:
                if not self._database.query(update, memory(), self._life):
                    return
                self.refresh()
            except Exception as error:
                logger.warning("the heartbeat failed: %s", error)
            time.sleep(_BEAT_SECONDS)

    def refresh(self) -> None:
        self._members = {member.number: member for member in read_members(self._database)}
        living = {member.address for member in self._members.values() if member.is_alive}
        with self._lock:
            silent = [self._links.pop(address) for address in self._links.keys() - living]
        for link in silent:  # this ends the calls that wait for a frozen node
            link.close()

    def most_memory(self) -> int:
        return max((m.memory for m in self._members.values() if m.is_alive), default=0)

    def holders(self, uid: str, shard: int, replicas: int) -> list[int]:
        """The nodes that hold a shard. The first that lives leads it."""
        first = int(uid[1:9], 16) + shard
        return [(first + replica) % self.size for replica in range(min(replicas, self.size))]

    def living(self, numbers: list[int]) -> list[int]:
        members = self._members
        return [number for number in numbers if number in members and members[number].is_alive]

    def by_preference(self, numbers: list[int]) -> list[int]:
        """The least busy with our calls first, and among those this node."""
        now, living = time.monotonic(), self.living(numbers)
        return sorted(
            (number for number in numbers if number in living or number == self.own),
            key=lambda n: (self._shunned.get(n, 0) > now, self._busy[n], n != self.own, random()),
        )

    @contextmanager
    def using(self, number: int) -> Iterator[None]:
        with self._lock:
            self._busy[number] += 1
        try:
            yield
        finally:
            with self._lock:
                self._busy[number] -= 1

    def call(self, number: int, rpc: Rpc) -> Any:
        address = self._members[number].address
        with self._lock:
            if address not in self._links:
                self._links[address] = Link(self._access, address)
            link = self._links[address]
        try:
            return link.call(rpc, self._access.deadline(rpc))
        except Unavailable:
            self._shunned[number] = time.monotonic() + _SHUNNED_SECONDS
            raise
