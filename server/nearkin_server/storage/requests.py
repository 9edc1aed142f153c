"""Replies kept by request id, so that a retried write is applied once."""

import json
import time
from typing import Any, NamedTuple

from nearkin.errors import InvalidArgument
from nearkin_server.storage.database import Execute

KEPT_SECONDS = 3600

# Writers wait while old replies are removed, so that is done a few at a time.
_FORGOTTEN_AT_ONCE = 256
#: One write in so many removes old replies, which is often enough to outpace the new ones.
FORGET_EVERY = _FORGOTTEN_AT_ONCE // 4

INDEX = "CREATE INDEX IF NOT EXISTS requests_by_time ON requests (owner, time)"
TABLES = [
    """CREATE TABLE IF NOT EXISTS requests (
        owner TEXT NOT NULL, id TEXT NOT NULL, digest TEXT NOT NULL, reply TEXT NOT NULL,
        time BIGINT NOT NULL, PRIMARY KEY (owner, id))""",
    INDEX,
]


class Request(NamedTuple):
    id: str
    #: Of its content, to tell a retry from a reused id.
    digest: str


def earlier_reply(execute: Execute, owner: str, request: Request | None) -> Any:
    """The reply that this request has had, or None."""
    if request is None:
        return None
    query = "SELECT digest, reply FROM requests WHERE owner = ? AND id = ?"
    for digest, reply in execute(query, owner, request.id):
        if digest != request.digest:
            raise InvalidArgument(f"request_id {request.id!r} was used for a different request")
        return json.loads(reply)
    return None


def record(execute: Execute, owner: str, request: Request | None, reply: Any) -> None:
    if request is not None:
        row = (owner, request.id, request.digest, json.dumps(reply), int(time.time()))
        execute("INSERT INTO requests VALUES (?, ?, ?, ?, ?)", *row)


def forget_old(execute: Execute, owner: str) -> None:
    execute(
        f"""DELETE FROM requests WHERE owner = ? AND id IN (SELECT id FROM requests
        WHERE owner = ? AND time < ? ORDER BY time LIMIT {_FORGOTTEN_AT_ONCE})""",
        *(owner, owner, int(time.time()) - KEPT_SECONDS),
    )
