"""Replies kept by request id, so that a retried write is applied once."""

import json
import time
from typing import Any, NamedTuple

from nearkin.errors import InvalidArgument
from nearkin_server.storage.database import Execute

KEPT_SECONDS = 3600

TABLE = """CREATE TABLE IF NOT EXISTS requests (
    owner TEXT NOT NULL, id TEXT NOT NULL, digest TEXT NOT NULL, reply TEXT NOT NULL,
    time BIGINT NOT NULL, PRIMARY KEY (owner, id))"""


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
    limit = int(time.time()) - KEPT_SECONDS
    execute("DELETE FROM requests WHERE owner = ? AND time < ?", owner, limit)
