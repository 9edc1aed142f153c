"""A collection's numbered write log, and the manifests that let it be trimmed."""

import json
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple

from nearkin.errors import DataLoss, NotFound
from nearkin.scale import Scale
from nearkin_server.storage import requests, scales
from nearkin_server.storage.database import Database, Execute, checksum
from nearkin_server.storage.entries import CollectionState, Entry
from nearkin_server.storage.records import SegmentRecord
from nearkin_server.storage.requests import Reply, Request

# The table "heads" holds each collection's latest state, and its scale in a row of its own.
# Format 1 fixed these names.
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
    """One collection's writes and manifests, in a database. Any thread may use it.

    A `Directory` or a cluster's engine makes it.
    """

    def __init__(self, database: Database, collection: str, is_shared: bool = False) -> None:
        self.database = database
        #: Whether other processes write to it too, and may drop the collection.
        self.is_shared = is_shared
        self._collection = collection
        #: The state that was last read or written, with its stored form, to spare decoding it.
        self._last_state: tuple[bytes, CollectionState | None] = b"", None
        self._writes_until_forgetting = 0
        self._scale_key = f"{collection} scale"
        #: The scale, once it has been read from its row. It never changes.
        self._scale: Scale | None = None

    def create(self, execute: Execute, state: CollectionState, shards: int) -> None:
        execute("INSERT INTO heads VALUES (?, ?, ?)", self._collection, *_sealed(state.to_json()))
        self._keep_scale(execute, state)
        for shard in range(shards):
            row = (self._collection, shard, 0, state.position, *_sealed([state.to_json(), []]))
            execute("INSERT INTO manifests VALUES (?, ?, ?, ?, ?, ?)", *row)

    def remove(self, execute: Execute) -> None:
        for table in ("heads", "entries", "manifests"):
            execute(f"DELETE FROM {table} WHERE collection = ?", self._collection)
        execute("DELETE FROM heads WHERE collection = ?", self._scale_key)
        execute("DELETE FROM requests WHERE owner = ?", self._collection)

    def state(self) -> CollectionState:
        """The state after the last write."""
        return self._state(self.database.query)

    def transaction(self) -> AbstractContextManager[Execute]:
        """Take the write lock. What is appended in the block is durable when the block ends."""
        return self.database.transaction(self._collection)

    def locked_state(self, execute: Execute) -> CollectionState:
        """As `state`, inside a transaction."""
        return self._state(execute)

    def replies(self, execute: Execute, to: Sequence[Request]) -> dict[str, Reply]:
        """The replies that any of these requests have had, by request id."""
        return requests.find(execute, self._collection, to)

    def append(self, execute: Execute, entries: Sequence[Entry], replies: Sequence[Reply]) -> None:
        """Add entries, which follow on from the last, and the replies to their requests."""
        collection = self._collection
        for entry in entries:
            body = memoryview(entry.encode())
            row = (collection, entry.state.position, checksum(body), body)
            execute("INSERT INTO entries VALUES (?, ?, ?, ?)", *row)
        if entries:
            state = entries[-1].state
            self._keep_scale(execute, state)
            update = "UPDATE heads SET checksum = ?, body = ? WHERE collection = ?"
            execute(update, checksum(state.encoded), state.encoded, collection)
            self._last_state = state.encoded, state
        requests.record(execute, collection, replies)
        self._writes_until_forgetting -= len(replies)
        if self._writes_until_forgetting <= 0:
            requests.forget_old(execute, collection)
            self._writes_until_forgetting = requests.FORGET_EVERY

    def entries(self, after: int, until: int) -> Iterator[Entry]:
        """The entries above one position and up to another, which the log must have reached."""
        query = "SELECT checksum, body FROM entries WHERE collection = ? AND position = ?"
        for position in range(after + 1, until + 1):
            with self.database.transaction() as execute:
                rows = execute(query, self._collection, position)
                if not rows and self._state(execute) and position <= self._covered(execute):
                    raise Trimmed
            entry = Entry.decode(self._verified(rows, f"write {position}"), self._read_scale)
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
        return Manifest(CollectionState.from_json(state, self._read_scale), records, rows[0][2])

    def manifest_version(self, shard: int) -> int:
        query = "SELECT version FROM manifests WHERE collection = ? AND shard = ?"
        for (version,) in self.database.query(query, self._collection, shard):
            return int(version)
        raise self._damage("the manifest")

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
                self._keep_scale(execute, state)
                trim = "DELETE FROM entries WHERE collection = ? AND position <= ?"
                execute(trim, collection, self._covered(execute))
                requests.forget_old(execute, collection)
        return bool(replaced)

    def _covered(self, execute: Execute) -> int:
        query = "SELECT min(position) FROM manifests WHERE collection = ?"
        return int(execute(query, self._collection)[0][0] or 0)

    def _state(self, execute: Execute) -> CollectionState:
        rows = execute("SELECT checksum, body FROM heads WHERE collection = ?", self._collection)
        if not rows and self.is_shared:
            raise NotFound("the collection has been dropped")
        body, (known, state) = self._verified(rows, "the state of the log"), self._last_state
        if state is None or body != known:
            state = CollectionState.from_json(json.loads(body), partial(self._read_scale, execute))
            self._last_state = body, state
        return state

    def _keep_scale(self, execute: Execute, state: CollectionState) -> None:
        """A collection of format 1 gets the row with the first state that needs it."""
        if (scale := state.schema.settings.scale) and self._scale is None:
            insert = "INSERT INTO heads VALUES (?, ?, ?) ON CONFLICT DO NOTHING"
            execute(insert, self._scale_key, *_sealed(scales.to_json(scale)))

    def _read_scale(self, execute: Execute | None = None) -> Scale:
        if self._scale is None:
            query = "SELECT checksum, body FROM heads WHERE collection = ?"
            rows = (execute or self.database.query)(query, self._scale_key)
            if not rows and self.is_shared:
                raise NotFound("the collection has been dropped")
            self._scale = scales.from_json(json.loads(self._verified(rows, "the scale")))
        return self._scale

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
