"""What ties one call to another: request ids, and the tokens that continue a call."""

from collections.abc import Sequence
from typing import Any

import xxhash

from nearkin.core import limits
from nearkin.core.wire.fields import field_prefix
from nearkin.errors import InvalidArgument
from nearkin_server.storage.requests import Request

# A write with more numbers than this is not serialised again whole to be hashed.
_MANY_NUMBERS = 1 << 18


def request_of(message: Any) -> Request | None:
    """The id of a write, and a digest of its deterministic serialisation."""
    if not message.request_id:
        return None
    vectors = getattr(getattr(message, "rows", None), "vectors", None)
    is_large = vectors is not None and vectors.rows * vectors.dim > _MANY_NUMBERS
    hasher = xxhash.xxh3_64()
    for piece in _serialised(message, ["rows", "vectors", "packed"] if is_large else []):
        hasher.update(piece)
    # The digest is stored, so it has the message's name in the contract, not that of a class.
    digest = message.DESCRIPTOR.name + hasher.hexdigest()
    return Request(limits.check_name("request_id", message.request_id), digest)


def _serialised(value: Any, path: Sequence[str]) -> list[bytes]:
    """A message's deterministic serialisation, with the field at `path` as a piece of its own.

    Protobuf would copy that field several times over, and hold the interpreter's lock throughout.
    """
    if isinstance(value, bytes):
        return [value]
    fields = {field.number: (field.name, own) for field, own in value.ListFields()} if path else {}
    number = next((number for number in fields if fields[number][0] == path[0]), None)
    if number is None:
        return [value.SerializeToString(deterministic=True)]
    before = type(value)(**dict(fields[other] for other in fields if other < number))
    after = type(value)(**dict(fields[other] for other in fields if other > number))
    inner = _serialised(fields[number][1], path[1:])
    header = field_prefix(number, sum(map(len, inner)))
    return [*_serialised(before, []), header, *inner, *_serialised(after, [])]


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
