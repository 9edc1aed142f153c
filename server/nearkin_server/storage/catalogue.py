"""The names of collections and aliases."""

import json
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from nearkin.core.limits import quoted
from nearkin.errors import DataLoss, NotFound
from nearkin_server.storage import requests
from nearkin_server.storage.database import Database, Execute, checksum
from nearkin_server.storage.requests import Request

TABLES = [
    """CREATE TABLE IF NOT EXISTS catalogue (
        one INTEGER PRIMARY KEY, checksum TEXT NOT NULL, body TEXT NOT NULL)""",
    *requests.TABLES,
]
_OWNER = "catalogue"


@dataclass(frozen=True)
class Names:
    """The catalogue at one moment."""

    #: The uid of each collection.
    uids: Mapping[str, str] = field(default_factory=dict)
    #: The name of each alias's collection.
    aliases: Mapping[str, str] = field(default_factory=dict)
    version: int = 0
    #: For each alias, the uids that it has lately stopped pointing to, and the time of that.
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

    def aliases_of(self, name: str) -> list[str]:
        return sorted(alias for alias, target in self.aliases.items() if target == name)


class Catalogue:
    def __init__(self, database: Database) -> None:
        self.database = database

    def create(self) -> None:
        """Make it empty, unless it exists."""
        self.database.create_tables(TABLES)
        with self.database.transaction(_OWNER) as execute:
            insert = "INSERT INTO catalogue VALUES (1, ?, ?) ON CONFLICT DO NOTHING"
            execute(insert, *_sealed(Names()))

    def read(self) -> Names:
        return self._read(self.database.query)

    def change(
        self, request: Request | None, edit: Callable[[Names, Execute], tuple[Names, Any]]
    ) -> tuple[Names, Any]:
        """Durably replace the names with what `edit` makes of them; return those and its reply."""
        with self.database.transaction(_OWNER) as execute:
            before = self._read(execute)
            if (reply := requests.earlier_reply(execute, _OWNER, request)) is not None:
                return before, reply
            edited, reply = edit(before, execute)
            after = Names(
                edited.uids, edited.aliases, before.version + 1, _former_targets(before, edited)
            )
            execute("UPDATE catalogue SET checksum = ?, body = ?", *_sealed(after))
            requests.forget_old(execute, _OWNER)
            requests.record(execute, _OWNER, request, reply)
        return after, reply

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


def _former_targets(before: Names, after: Names) -> dict[str, dict[str, float]]:
    former = {alias: before.recent_targets(alias) for alias in before.former_targets}
    for alias, target in before.aliases.items():
        if after.aliases.get(alias) != target:
            former.setdefault(alias, {})[before.uids[target]] = time.time()
    existing = set(after.uids.values())
    return {
        alias: kept
        for alias, targets in former.items()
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
