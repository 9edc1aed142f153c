"""The cursors of searches, which both ends can make.

A cursor names the rows that the pages so far have shown. A place in the ranking would not do: an
index can find on page two a nearer row that it missed on page one, and a write can move a row.
The server makes a cursor only when it is asked to page. The SDK makes the same one when it is
read, so that a search which is never continued pays nothing.
"""

import base64
import hashlib
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError

from nearkin.core import limits
from nearkin.core.columns import Column, check_ids, concatenate, nulls
from nearkin.core.rpc import Rpc
from nearkin.core.wire.columns import read_column, write_column
from nearkin.core.wire.expressions import clear_fields
from nearkin.errors import FailedPrecondition, InvalidArgument
from nearkin.v1 import search_pb2

# These make a query what it is. The other fields of a request may change from page to page.
_QUERY_FIELDS = (
    "queries", "ids", "positive", "negative", "strategy", "source",
    "where", "where_each", "boost", "variety",
)  # fmt: skip
_DIGEST_BYTES = 12


class Page(NamedTuple):
    """What a request says of the page that it asks for."""

    #: A digest of its query.
    query: bytes
    #: The cursor of the page before, or empty for the first.
    after: str

    @classmethod
    def of(cls, request: Any) -> "Page":
        fields = {field.name: value for field, value in request.ListFields()}
        query = type(request)(**{name: fields[name] for name in _QUERY_FIELDS if name in fields})
        # The origin of a decay is mostly the present moment, which has moved on by the next page.
        clear_fields(query.boost, ["origin"])
        serialised = query.SerializeToString(deterministic=True)
        return cls(_digest(request.DESCRIPTOR.name.encode() + serialised), request.after)

    def shown(self, uid: str) -> Column:
        """The ids on the pages before, if those were of this query on this collection."""
        if not self.after:
            return nulls(0)
        try:
            cursor = search_pb2.Cursor.FromString(base64.urlsafe_b64decode(self.after + "=="))
            ids = check_ids(read_column(cursor.shown))
        except (ValueError, DecodeError, InvalidArgument):
            cursor = search_pb2.Cursor()
        if len(cursor.query) != _DIGEST_BYTES or not cursor.HasField("shown"):
            raise InvalidArgument(f"after is not a cursor: {limits.quoted(self.after)}")
        if cursor.query != self._on(uid):
            raise InvalidArgument(
                "the cursor is from another query or collection; keep the query, the filter, the "
                "boost and the variety as they were on the first page, or start again without it"
            )
        return ids

    def cursor(self, uid: str, ids: Column) -> str:
        """The cursor of this page, which has these ids."""
        cursor = search_pb2.Cursor(query=self._on(uid))
        cursor.shown.SetInParent()
        write_column(cursor.shown, concatenate([self.shown(uid), ids]), packed=False)
        return base64.urlsafe_b64encode(cursor.SerializeToString()).decode().rstrip("=")

    def _on(self, uid: str) -> bytes:
        return _digest(self.query + uid.encode())


def cursor_of(asked: Rpc | None, answer: search_pb2.Neighbors) -> str:
    """The cursor of a result. `asked` is its call, if that was one which can have pages."""
    if asked is None:
        raise FailedPrecondition(
            "only the whole result of search, similar or recommend for one query has a cursor"
        )
    request = getattr(search_pb2, f"{asked.method}Request").FromString(asked.serialised())
    return answer.cursor or Page.of(request).cursor(answer.uid, read_column(answer.ids))


def _digest(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=_DIGEST_BYTES).digest()
