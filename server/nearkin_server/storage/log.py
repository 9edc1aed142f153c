"""A collection's numbered write log, and the manifests that let it be trimmed."""

import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from nearkin.errors import DataLoss, NotFound
from nearkin_server.storage import requests
from nearkin_server.storage.database import Database, Execute, checksum
from nearkin_server.storage.entries import CollectionState, Entry
from nearkin_server.storage.records import SegmentRecord
from nearkin_server.storage.requests import Request

TABLES = [
    """CREATE TABLE IF NOT EXISTS heads (
        collection TEXT PRIMARY KEY, checksum TEXT NOT NULL, body BYTEA NOT NULL)""",
    """CREATE TABLE IF NOT EXISTS entries (
        collection TEXT NOT NULL, position BIGINT NOT NULL, checksum TEXT NOT NULL,
        body BYTEA NOT NULL, PRIMARY KEY (collection, position))""",
    """CREATE TABLE IF NOT EXISTS manifests (
        collection TEXT NOT NULL, shard INTEGER NOT NULL, version BIGINT NOT NULL,
        position BIGINT NOT NULL, checksum TEXT NOT NULL, body BYTEA NOT NULL,
        PRIMARY KEY (collection, shard))""",
    *requests.TABLES,
]


class Trimmed(Exception):
    """The entries asked for are gone, because a manifest covers them."""


class Manifest(NamedTuple):
    """The files that hold one shard as of `state`."""

    state: CollectionState
    segments: list[SegmentRecord]
    #: Counts the shard's manifests.
    version: int = 0


class Log:
    def __init__(self, database: Database, collection: str, may_vanish: bool = False) -> None:
        """`may_vanish` says that another process can drop the collection."""
        self.database = database
        self._may_vanish = may_vanish
        self._collection = collection
        self._last_state: tuple[bytes, CollectionState | None] = b"", None
        self._appends = itertools.count()

    def create(self, execute: Execute, state: CollectionState, shards: int) -> None:
        execute("INSERT INTO heads VALUES (?, ?, ?)", self._collection, *_sealed(state.to_json()))
        for shard in range(shards):
            row = (self._collection, shard, 0, state.position, *_sealed([state.to_json(), []]))
            execute("INSERT INTO manifests VALUES (?, ?, ?, ?, ?, ?)", *row)

    def remove(self, execute: Execute) -> None:
        for table in ("heads", "entries", "manifests"):
            execute(f"DELETE FROM {table} WHERE collection = ?", self._collection)
        execute("DELETE FROM requests WHERE owner = ?", self._collection)

    def state(self) -> CollectionState:
        return self._state(self.database.query)

    def append(
        self,
        request: Request | None,
        prepare: Callable[[CollectionState], tuple[Entry | None, Any]],
    ) -> tuple[Entry | None, Any, int]:
        """Durably add the entry that `prepare` makes from the latest head, with its reply.

        Returns the entry, the reply and the log's position. A request that was seen before
        gets its earlier reply, and no entry.
        """
        collection = self._collection
        with self.database.transaction(collection) as execute:
            state = self._state(execute)
            if (reply := requests.earlier_reply(execute, collection, request)) is not None:
                return None, reply, state.position
            entry, reply = prepare(state)
            if entry:
                state, body = entry.state, memoryview(entry.encode())
                row = (collection, state.position, checksum(body), body)
                execute("INSERT INTO entries VALUES (?, ?, ?, ?)", *row)
                update = "UPDATE heads SET checksum = ?, body = ? WHERE collection = ?"
                execute(update, *_sealed(state.to_json()), collection)
            requests.record(execute, collection, request, reply)
            if next(self._appends) % requests.FORGET_EVERY == 0:
                requests.forget_old(execute, collection)
        return entry, reply, state.position

    def entries(self, after: int, until: int) -> Iterator[Entry]:
        query = "SELECT checksum, body FROM entries WHERE collection = ? AND position = ?"
        for position in range(after + 1, until + 1):
            with self.database.transaction() as execute:
                rows = execute(query, self._collection, position)
                if not rows and self._state(execute) and position <= self._covered(execute):
                    raise Trimmed
            entry = Entry.decode(self._verified(rows, f"write {position}"))
            if entry.state.position != position:
                raise self._damage(f"write {position}")
            yield entry

    def manifest(self, shard: int) -> Manifest:
        query = "SELECT checksum, body, version FROM manifests WHERE collection = ? AND shard = ?"
        with self.database.transaction() as execute:
            self._state(execute)
            rows = execute(query, self._collection, shard)
        state, segments = json.loads(self._verified(rows, "the manifest"))
        records = [SegmentRecord.from_json(segment) for segment in segments]
        return Manifest(CollectionState.from_json(state), records, rows[0][2])

    def replace_manifest(self, shard: int, manifest: Manifest) -> bool:
        """Store the successor of the present manifest, and trim what all shards now cover.

        Returns False, changing nothing, if another has taken its place first.
        """
        collection, state = self._collection, manifest.state
        segments = [record.to_json() for record in manifest.segments]
        with self.database.transaction(collection) as execute:
            replaced = execute(
                """UPDATE manifests SET version = ?, position = ?, checksum = ?, body = ?
                WHERE collection = ? AND shard = ? AND version = ? AND position <= ?
                RETURNING version""",
                *(manifest.version, state.position, *_sealed([state.to_json(), segments])),
                *(collection, shard, manifest.version - 1, state.position),
            )
            if replaced:
                trim = "DELETE FROM entries WHERE collection = ? AND position <= ?"
                execute(trim, collection, self._covered(execute))
                requests.forget_old(execute, collection)
        return bool(replaced)

    def _covered(self, execute: Execute) -> int:
        query = "SELECT min(position) FROM manifests WHERE collection = ?"
        return int(execute(query, self._collection)[0][0] or 0)

    def _state(self, execute: Execute) -> CollectionState:
        rows = execute("SELECT checksum, body FROM heads WHERE collection = ?", self._collection)
        if not rows and self._may_vanish:
            raise NotFound("the collection has been dropped")
        body, (known, state) = self._verified(rows, "the head of the log"), self._last_state
        if state is None or body != known:
            state = CollectionState.from_json(json.loads(body))
            self._last_state = body, state
        return state

    def _verified(self, rows: Any, what: str) -> bytes:
        if not rows or not isinstance(body := rows[0][1], bytes) or checksum(body) != rows[0][0]:
            raise self._damage(what)
        return body

    def _damage(self, what: str) -> DataLoss:
        return DataLoss(f"{self.database.name} is damaged: {what} is missing or fails its checksum")


def latest_states(database: Database) -> Sequence[tuple[Any, ...]]:
    """For each shard: its collection, its number, its manifest's version and the log's end."""
    return database.query(
        """SELECT collection, shard, version, (SELECT coalesce(max(position), 0) FROM entries
        WHERE entries.collection = manifests.collection) FROM manifests"""
    )


def _sealed(value: Any) -> tuple[str, bytes]:
    body = json.dumps(value).encode()
    return checksum(body), body
