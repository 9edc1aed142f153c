"""The nodes of a cluster, and the connections to them. Each says in PostgreSQL that it lives."""

import logging
import os
import threading
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from random import random
from typing import Any, NamedTuple

from nearkin.core.endpoint import Endpoint
from nearkin.core.rpc import Rpc
from nearkin.errors import FailedPrecondition, Unavailable
from nearkin_server.cluster import leases
from nearkin_server.cluster.peer import Peer
from nearkin_server.cluster.postgres import Postgres
from nearkin_server.cluster.shared_store import Store
from nearkin_server.storage import log
from nearkin_server.storage.catalogue import Catalogue
from nearkin_server.storage.database import Database
from nearkin_server.storage.directory import FORMAT

logger = logging.getLogger(__name__)

#: A node that has been silent for this long is passed over.
SILENT_SECONDS = 4
#: After this long, the other nodes end its writes, which hold up theirs.
_EVICTED_SECONDS = 10
_BEAT_SECONDS = 0.5
_SHUNNED_SECONDS = 2
_TABLES = [
    "CREATE TABLE IF NOT EXISTS format (one INTEGER PRIMARY KEY, version INTEGER, cluster TEXT)",
    """CREATE TABLE IF NOT EXISTS nodes (
        number INTEGER PRIMARY KEY, life TEXT NOT NULL, address TEXT NOT NULL,
        pid INTEGER NOT NULL, memory BIGINT NOT NULL, seen TIMESTAMPTZ NOT NULL)""",
    "ALTER TABLE nodes ADD COLUMN IF NOT EXISTS url TEXT",  # Format 1 lacks it.
]
# PostgreSQL's own timeout would let each waiting writer of a frozen node take the lock in turn.
# Young transactions are spared, since every node looks silent just after PostgreSQL's restart.
_END_WRITES_OF_SILENT_NODES = f"""SELECT pg_terminate_backend(pid) FROM pg_stat_activity
    WHERE datname = current_database() AND usename = session_user
    AND application_name ~ '^nearkin-[0-9a-f]{{32}}$'
    AND xact_start < now() - interval '{_EVICTED_SECONDS} s'
    AND application_name NOT IN (
        SELECT life FROM nodes WHERE seen > now() - interval '{_EVICTED_SECONDS} s')
    AND pid IN (SELECT pid FROM pg_locks WHERE locktype = 'advisory')"""


class Member(NamedTuple):
    """One node, as its last heartbeat left it."""

    number: int
    address: str
    pid: int
    memory: int
    is_alive: bool
    #: Where it serves HTTP, if it does.
    url: str | None


def prepare(database: Database, store_url: str) -> None:
    """Make or upgrade the tables, mark a new store, and end any nodes left of a lost cluster."""
    database.create_tables(_TABLES[:1])
    if not database.query("SELECT 1 FROM format"):
        Store(store_url, cluster := uuid.uuid4().hex).mark()
        database.query(
            "INSERT INTO format VALUES (1, ?, ?) ON CONFLICT DO NOTHING", FORMAT, cluster
        )
    Store(store_url, _read_format(database)[1]).check()
    # Vectors do not compress, and trying to takes longer than writing them.
    uncompressed = "ALTER TABLE entries ALTER body SET STORAGE EXTERNAL"
    database.create_tables([*_TABLES, *leases.TABLES, *log.TABLES, uncompressed])
    Catalogue(database).create()
    # Older records are read as they are, so an upgrade only has to shut older nodes out. A node
    # ends when its row is gone, and then finds the new format when Ray restarts it.
    with database.transaction("tables") as execute:
        execute("UPDATE format SET version = ? WHERE version < ?", FORMAT, FORMAT)
        execute("DELETE FROM nodes")


def open_store(database: Database, url: str) -> Store:
    """The store for a node, which must not write its format beside nodes of an older one."""
    version, cluster = _read_format(database)
    if version < FORMAT:
        raise FailedPrecondition(
            f"the database has format {version}, and this node writes {FORMAT}; "
            "run `nearkin cluster down` and then `up`, with this release"
        )
    store = Store(url, cluster)
    store.check()
    return store


def _read_format(database: Database) -> tuple[int, str]:
    """The database's format, unless it is too new, and the name of its cluster."""
    [(version, cluster)] = database.query("SELECT version, cluster FROM format")
    if version > FORMAT:
        raise FailedPrecondition(f"the database has format {version}; upgrade nearkin")
    return version, cluster


def read_members(database: Database) -> list[Member]:
    # `cluster status` may read a table that has not been upgraded, and so has no column `url`.
    query = f"""SELECT number, address, pid, memory, seen > now() - interval '{SILENT_SECONDS} s',
        to_jsonb(nodes) ->> 'url' FROM nodes ORDER BY number"""
    return [Member(*row) for row in database.query(query)]


class Members:
    """One node's view of the cluster: which nodes live, which hold a shard, and how to call them.

    The node makes it, and its heartbeat thread keeps it fresh. Any thread may use it.
    """

    def __init__(self, database: Postgres, own: int, size: int, access: Endpoint) -> None:
        """`access` has the key and the certificates to call other nodes with."""
        self.own, self.size = own, size
        self._database, self._access = database, access
        self._life = database.application_name
        self._members: dict[int, Member] = {}
        self._peers: dict[tuple[str, str | None], Peer] = {}
        self._shunned: dict[int, float] = {}
        self._busy = Counter[int]()
        self._lock = threading.Lock()

    def join(self, address: str, url: str | None) -> None:
        """Take this node's number over from any process that had it."""
        self._database.query(
            """INSERT INTO nodes VALUES (?, ?, ?, ?, 0, now(), ?) ON CONFLICT (number) DO UPDATE SET
            life = excluded.life, address = excluded.address, pid = excluded.pid, seen = now(),
            url = excluded.url""",
            *(self.own, self._life, address, os.getpid(), url),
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
                if ended := self._database.query(_END_WRITES_OF_SILENT_NODES):
                    logger.warning("ended %d writes of nodes that are silent", len(ended))
            except Exception as error:
                logger.warning("the heartbeat failed: %s", error)
            time.sleep(_BEAT_SECONDS)

    def refresh(self) -> None:
        self._members = {member.number: member for member in read_members(self._database)}
        living = {(own.address, own.url) for own in self._members.values() if own.is_alive}
        with self._lock:
            silent = [self._peers.pop(place) for place in self._peers.keys() - living]
        for peer in silent:
            peer.close()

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

    def is_busy(self, number: int) -> bool:
        return self._busy[number] > 0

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
        return self.start(number, rpc)()

    def start(self, number: int, rpc: Rpc) -> Callable[[], Any]:
        """Send a call, and return a function that waits for its response."""
        member = self._members[number]
        place = member.address, member.url
        with self._lock:
            if place not in self._peers:
                self._peers[place] = Peer(self._access, *place)
            peer = self._peers[place]
        return partial(self._or_shun, number, self._or_shun(number, partial(peer.start, rpc)))

    def _or_shun(self, number: int, step: Callable[[], Any]) -> Any:
        try:
            return step()
        except Unavailable:
            self._shunned[number] = time.monotonic() + _SHUNNED_SECONDS
            raise
