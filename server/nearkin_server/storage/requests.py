"""Replies kept by request id, so that a retried write is applied once."""

import json
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from nearkin.errors import InvalidArgument
from nearkin_server.storage.database import Execute

KEPT_SECONDS = 3600

# Writers wait while old replies are removed, so that is done a few at a time.
_FORGOTTEN_AT_ONCE = 256
#: Old replies are removed after so many writes, which is often enough to outpace the new ones.
FORGET_EVERY = _FORGOTTEN_AT_ONCE // 4

INDEX = "CREATE INDEX IF NOT EXISTS requests_by_time ON requests (owner, time)"
TABLES = [
    """CREATE TABLE IF NOT EXISTS requests (
        owner TEXT NOT NULL, id TEXT NOT NULL, digest TEXT NOT NULL, reply TEXT NOT NULL,
        time BIGINT NOT NULL, PRIMARY KEY (owner, id))""",
    INDEX,
]


class Request(NamedTuple):
    """What identifies a write across its attempts."""

    id: str
    #: Of its content, to tell a retry from a reused id.
    digest: str


class Reply(NamedTuple):
    """What a request was answered with. The value is anything that JSON can hold."""

    request: Request
    value: Any

    def to(self, retry: Request) -> Any:
        """The value, for a request that has the same id."""
        if retry.digest != self.request.digest:
            raise InvalidArgument(f"request_id {retry.id!r} was used for a different request")
        return self.value


def find(execute: Execute, owner: str, requests: Sequence[Request]) -> dict[str, Reply]:
    """The replies that are stored under the ids of these requests, by id."""
    if not requests:
        return {}
    marks = ", ".join("?" * len(requests))
    query = f"SELECT id, digest, reply FROM requests WHERE owner = ? AND id IN ({marks})"
    rows = execute(query, owner, *[request.id for request in requests])
    return {id: Reply(Request(id, digest), json.loads(value)) for id, digest, value in rows}


def record(execute: Execute, owner: str, replies: Sequence[Reply]) -> None:
    if not replies:
        return
    now, cells = int(time.time()), list[Any]()
    for request, value in replies:
        cells += owner, request.id, request.digest, json.dumps(value), now
    execute("INSERT INTO requests VALUES " + ", ".join(["(?, ?, ?, ?, ?)"] * len(replies)), *cells)


def listed(execute: Execute, owner: str, id: str | None = None) -> list[tuple[str, Any, int]]:
    """The id, value and time of each reply of an owner, or of the one with this id."""
    query = "SELECT id, reply, time FROM requests WHERE owner = ?"
    rows = execute(query, owner) if id is None else execute(f"{query} AND id = ?", owner, id)
    return [(own, json.loads(value), stored_at) for own, value, stored_at in rows]


def rewrite(execute: Execute, owner: str, id: str, value: Any) -> None:
    """Replace a reply, which is then kept as long as a new one."""
    update = "UPDATE requests SET reply = ?, time = ? WHERE owner = ? AND id = ?"
    execute(update, json.dumps(value), int(time.time()), owner, id)


def forget_old(execute: Execute, owner: str) -> None:
    execute(
        f"""DELETE FROM requests WHERE owner = ? AND id IN (SELECT id FROM requests
        WHERE owner = ? AND time < ? ORDER BY time LIMIT {_FORGOTTEN_AT_ONCE})""",
        *(owner, owner, int(time.time()) - KEPT_SECONDS),
    )
