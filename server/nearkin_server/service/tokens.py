"""What ties one call to another: request ids, and the tokens that continue a call."""

from typing import Any

from nearkin.core import limits
from nearkin.errors import InvalidArgument
from nearkin_server.storage.database import checksum
from nearkin_server.storage.requests import Request


def request_of(message: Any) -> Request | None:
    if not message.request_id:
        return None
    # The digest is stored, so it has the message's name in the contract, not that of a class.
    digest = message.DESCRIPTOR.name + checksum(message.SerializeToString(deterministic=True))
    return Request(limits.check_name("request_id", message.request_id), digest)


def token(uid: str, *numbers: int) -> str:
    """Lets a later call go on in the same collection, wherever its alias has moved."""
    return ":".join([uid, *map(str, numbers)])


def read_token(text: str, numbers: int) -> tuple[Any, ...]:
    uid, *parts = text.split(":", numbers)
    if len(parts) != numbers or not all(
        p.isascii() and p.isdecimal() and len(p) < 19 for p in parts
    ):
        raise InvalidArgument(f"{limits.quoted(text)} is not a token from an earlier response")
    return uid, *map(int, parts)
