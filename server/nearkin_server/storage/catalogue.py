"""The names of collections and aliases."""

import json
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from nearkin.core.limits import quoted
from nearkin.errors import DataLoss, NotFound
from nearkin_server.storage import requests
from nearkin_server.storage.database import Database, Execute, checksum
from nearkin_server.storage.requests import Reply, Request

TABLES = [
    """CREATE TABLE IF NOT EXISTS catalogue (
        one INTEGER PRIMARY KEY, checksum TEXT NOT NULL, body TEXT NOT NULL)""",
    *requests.TABLES,
]
#: The name of its write lock, which is also the owner of its requests.
LOCK = "catalogue"


@dataclass(frozen=True)
class Names:
    """The catalogue at one moment."""

    #: The uid of each collection.
    uids: Mapping[str, str] = field(default_factory=dict)
    #: The name of each alias's collection.
    aliases: Mapping[str, str] = field(default_factory=dict)
    version: int = 0
    #: For each alias or name, the uids that it has lately stopped standing for, and since when.
    former_targets: Mapping[str, Mapping[str, float]] = field(default_factory=dict)

    def uid(self, reference: str) -> str:
        """The uid that a name, an alias or a uid stands for."""
        if uid := self.uids.get(self.aliases.get(reference, reference)):
            return uid
        if reference in self.uids.values():
            return reference
        if reference.startswith("@"):
            raise NotFound("the collection has been dropped")
        raise NotFound(f"no collection is named {quoted(reference)}")

    def name(self, uid: str) -> str:
        return next(name for name, candidate in self.uids.items() if candidate == uid)

    def recent_targets(self, alias: str) -> dict[str, float]:
        """The former targets that may still hold the reply to a write through the alias."""
        oldest = time.time() - requests.KEPT_SECONDS
        former = self.former_targets.get(alias, {})
        return {uid: left for uid, left in former.items() if left >= oldest}

    def has_moved(self, alias: str, since: "Names") -> bool:
        """Whether an alias has moved, even if it has come back."""
        has_new_target = self.aliases.get(alias) != since.aliases.get(alias)
        return has_new_target or self.former_targets.get(alias) != since.former_targets.get(alias)

    def aliases_of(self, name: str) -> list[str]:
        return sorted(alias for alias, target in self.aliases.items() if target == name)


class Catalogue:
    """The names of one directory or cluster, in a database. Any thread may use it."""

    def __init__(self, database: Database, is_shared: bool = False) -> None:
        """`is_shared` says that other processes change it too."""
        self.database = database
        self._is_shared = is_shared
        self._last: Names | None = None

    def create(self) -> None:
        """Make it empty, unless it exists."""
        self.database.create_tables(TABLES)
        with self.database.transaction(LOCK) as execute:
            insert = "INSERT INTO catalogue VALUES (1, ?, ?) ON CONFLICT DO NOTHING"
            execute(insert, *_sealed(Names()))

    def read(self) -> Names:
        """The names as they are stored. Unless it is shared, no change may run meanwhile."""
        self._last = names = self._read(self.database.query)
        return names

    def current(self) -> Names:
        """As `read`, but without asking the database where only this process changes it."""
        return self.read() if self._is_shared or self._last is None else self._last

    @contextmanager
    def transaction(self) -> Iterator["NamesTransaction"]:
        """Take the write lock. What is stored in the block is durable when the block ends."""
        with self.database.transaction(LOCK) as execute:
            transaction = NamesTransaction(execute, self._read(execute))
            yield transaction
        self._last = transaction.names

    def _read(self, execute: Execute) -> Names:
        for stored, body in execute("SELECT checksum, body FROM catalogue"):
            if checksum(str(body).encode()) == stored:
                saved = json.loads(body)
                return Names(
                    uids=saved["uids"],
                    aliases=saved["aliases"],
                    version=saved["version"],
                    former_targets=saved.get("former_targets", {}),  # format 1 has none
                )
        raise DataLoss(f"{self.database.name} is damaged: the catalogue fails its checksum")


class NamesTransaction:
    """The catalogue while one thread holds its write lock. `Catalogue.transaction` makes it."""

    def __init__(self, execute: Execute, names: Names) -> None:
        self.execute = execute
        self.names = names

    def earlier_reply(self, request: Request | None) -> Any:
        """The reply that this request has had, or None."""
        if request is None:
            return None
        reply = requests.find(self.execute, LOCK, [request]).get(request.id)
        return reply.to(request) if reply else None

    def store(self, names: Names, request: Request | None, reply: Any) -> None:
        """Replace the collections and aliases with those of `names`."""
        former_targets = _former_targets(self.names, names)
        self.names = Names(names.uids, names.aliases, self.names.version + 1, former_targets)
        self.execute("UPDATE catalogue SET checksum = ?, body = ?", *_sealed(self.names))
        requests.forget_old(self.execute, LOCK)
        requests.record(self.execute, LOCK, [Reply(request, reply)] if request else [])


def _former_targets(before: Names, after: Names) -> dict[str, dict[str, float]]:
    former = {reference: before.recent_targets(reference) for reference in before.former_targets}
    for reference in (*before.aliases, *before.uids):
        uid = before.uid(reference)
        has_left = after.uids.get(after.aliases.get(reference, reference)) != uid
        if has_left and not reference.startswith("@"):
            former.setdefault(reference, {})[uid] = time.time()
    existing = set(after.uids.values())
    return {
        reference: kept
        for reference, targets in former.items()
        if (kept := {uid: left for uid, left in targets.items() if uid in existing})
    }


def _sealed(names: Names) -> tuple[str, str]:
    body = json.dumps(
        {
            "uids": names.uids,
            "aliases": names.aliases,
            "version": names.version,
            "former_targets": names.former_targets,
        }
    )
    return checksum(body.encode()), body
