"""Read leases, which spare most reads their question to PostgreSQL.

A subject is the catalogue, or the state of one collection's log. It changes only under the
advisory lock of its name. The table `leases` may have a row for it, with a token that never recurs.

- Opening. A process that reads a quiet subject often makes the row, or opens the one that is there,
  under the lock. It then reads the subject.
- Renewal. If a query that was sent at time t finds that token open, reads that begin before
  t + LEASE_SECONDS use what was read. This writes nothing, so any number of processes can do it.
- Revoking. A writer that holds the lock and finds a row closes it, in a transaction of its own. It
  waits for `LAPSE_SECONDS`, and then deletes the row in the transaction that makes its change.

No read under a lease can miss a change that was committed before it began. Every change deletes the
row, so a renewal that finds the token shows that none has come since the subject was read. That
renewal was sent before the row was closed, and nobody can open it while the writer has the lock. So
the lease has lapsed by the end of the wait, before the change is committed. A writer that dies
leaves the row, and the next one waits in its turn. Nothing is asked of the holder of a lease, so it
may be frozen or cut off. A crash or a failover empties the table, and `postgres` keeps each new
connection idle for `LAPSE_SECONDS`, by when the leases of the server before have lapsed.

No two clocks are compared. Each must only run at the rate of the others, to within a tenth.

The first write to a leased subject takes `LAPSE_SECONDS` longer. Those that follow within
`_QUIET_SECONDS` of each other find no row, and pay one statement to learn that.
"""

import math
import sys
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from nearkin.errors import NearkinError
from nearkin_server import workers
from nearkin_server.cluster.postgres import LAPSE_SECONDS, LEASE_SECONDS, TRY_LOCK
from nearkin_server.storage import catalogue
from nearkin_server.storage.catalogue import Catalogue, Names, NamesTransaction
from nearkin_server.storage.database import Database, Execute
from nearkin_server.storage.entries import CollectionState, Entry
from nearkin_server.storage.log import Log
from nearkin_server.storage.requests import Reply

T = TypeVar("T")

# It is unlogged, so that a read which opens a lease waits for no disk and no standby.
TABLES = [
    """CREATE UNLOGGED TABLE IF NOT EXISTS leases (
        subject TEXT PRIMARY KEY, token TEXT NOT NULL, is_open BOOLEAN NOT NULL)"""
]
# This is one statement, and does not wait for the lock. So a frozen writer holds up no reader, and
# a frozen reader no writer.
_OPEN = f"""INSERT INTO leases SELECT ?, ?, true WHERE {TRY_LOCK}
    ON CONFLICT (subject) DO UPDATE SET is_open = true RETURNING token"""

# A lease is worth a writer's wait once a subject has been the same for this long, and this many
# reads of one process have asked for it.
_QUIET_SECONDS = 1
_QUIET_READS = 50
# A lease that no read has used for this long is no longer renewed.
_UNUSED_SECONDS = 60


def _now() -> float:
    if sys.platform == "linux":  # There, `time.monotonic` stops while the machine is suspended.
        return time.clock_gettime(time.CLOCK_BOOTTIME)
    return time.monotonic()


@dataclass
class _Lease:
    token: str
    value: Any
    last_used: float
    until: float = -math.inf


class Leases:
    """The leases of one process. The engine makes it, and any thread may use it.

    It needs no lock, since each time that a thread stores has been granted by PostgreSQL.
    """

    def __init__(self, database: Database) -> None:
        self._database = database
        self._held: dict[str, _Lease] = {}

    def value(self, subject: str) -> Any:
        """What the subject is now, or None if this process has no lease on it."""
        if (lease := self._held.get(subject)) is None:
            return None
        lease.last_used = began = _now()
        if began >= lease.until:
            workers.leave_event_loop()
            self._renew()
        return lease.value if began < lease.until else None

    def open(self, subject: str, read: Callable[[], Any]) -> None:
        """Take a lease, unless a writer has the lock. It is first granted by a renewal."""
        for (token,) in self._database.query(_OPEN, subject, uuid.uuid4().hex, subject):
            self._held[subject] = _Lease(token, read(), _now())

    def revoke(self, subject: str, execute: Execute) -> None:
        """End every process's lease. `execute` holds the subject's lock, and is changing it."""
        if execute("SELECT 1 FROM leases WHERE subject = ?", subject):
            self._database.query("UPDATE leases SET is_open = false WHERE subject = ?", subject)
            time.sleep(LAPSE_SECONDS)
            execute("DELETE FROM leases WHERE subject = ?", subject)

    def _renew(self) -> None:
        """All are renewed together, so a read asks once for both its name and its collection."""
        held, sent = self._held.copy(), _now()
        query = "SELECT token FROM leases WHERE is_open AND subject = ANY(?)"
        tokens = {token for (token,) in self._database.query(query, list(held))}
        for subject, lease in held.items():
            if lease.token in tokens and sent < lease.last_used + _UNUSED_SECONDS:
                lease.until = sent + LEASE_SECONDS
            else:
                self._held.pop(subject, None)


class _Subject(Generic[T]):
    """Reads one subject, and takes a lease when it has been quiet. Any thread may use it."""

    def __init__(self, leases: Leases, name: str, read: Callable[[], T]) -> None:
        self._leases, self._name, self._read = leases, name, read
        self._last: T | None = None
        self._quiet_since, self._quiet_reads = 0.0, 0

    def current(self) -> T:
        value: T | None = self._leases.value(self._name)
        if value is not None:
            return value
        workers.leave_event_loop()
        value, now = self._read(), _now()
        if value != self._last:
            self._last, self._quiet_since, self._quiet_reads = value, now, 0
        self._quiet_reads += 1
        if self._quiet_reads >= _QUIET_READS and now >= self._quiet_since + _QUIET_SECONDS:
            self._last = None  # Whether or not it gets the lease, the count starts again.
            with suppress(NearkinError):  # This read has its answer either way.
                self._leases.open(self._name, self._read)
        return value


class LeasedCatalogue(Catalogue):
    """A cluster's catalogue, whose `current` names may come from a lease."""

    def __init__(self, database: Database, leases: Leases) -> None:
        super().__init__(database, is_shared=True)
        self._leases = leases
        self._names = _Subject(leases, catalogue.LOCK, self.read)

    def current(self) -> Names:
        return self._names.current()

    @contextmanager
    def transaction(self) -> Iterator[NamesTransaction]:
        with super().transaction() as transaction:
            yield transaction
            self._leases.revoke(catalogue.LOCK, transaction.execute)


class LeasedLog(Log):
    """A log of a cluster, whose `state` may come from a lease."""

    def __init__(self, database: Database, collection: str, leases: Leases) -> None:
        super().__init__(database, collection, is_shared=True)
        self._leases = leases
        self._head = _Subject(leases, collection, super().state)

    def state(self) -> CollectionState:
        return self._head.current()

    def append(self, execute: Execute, entries: Sequence[Entry], replies: Sequence[Reply]) -> None:
        super().append(execute, entries, replies)
        if entries:
            self._leases.revoke(self._collection, execute)

    def remove(self, execute: Execute) -> None:
        super().remove(execute)
        self._leases.revoke(self._collection, execute)
