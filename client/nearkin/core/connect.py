"""The Connect protocol's errors and envelopes, for the SDK and the server alike."""

import json
import struct
from typing import Any

from nearkin.errors import NearkinError, from_status

UNIMPLEMENTED = 12
#: By gRPC status code: its name in Connect, and the HTTP status of a unary call that ends in it.
CODES = {
    1: ("canceled", 499),
    2: ("unknown", 500),
    3: ("invalid_argument", 400),
    4: ("deadline_exceeded", 504),
    5: ("not_found", 404),
    6: ("already_exists", 409),
    7: ("permission_denied", 403),
    8: ("resource_exhausted", 429),
    9: ("failed_precondition", 400),
    10: ("aborted", 409),
    11: ("out_of_range", 400),
    UNIMPLEMENTED: ("unimplemented", 501),
    13: ("internal", 500),
    14: ("unavailable", 503),
    15: ("data_loss", 500),
    16: ("unauthenticated", 401),
}
_NUMBERS = {name: code for code, (name, _) in CODES.items()}

#: What comes before each message of a stream: its flags, and its length.
ENVELOPE = struct.Struct(">BI")
COMPRESSED, END_OF_STREAM = 1, 2


def enveloped(message: bytes, flags: int = 0) -> bytes:
    return ENVELOPE.pack(flags, len(message)) + message


def write_error(code: int, message: str) -> bytes:
    """The body of a failed unary call."""
    return json.dumps({"code": CODES[code][0], "message": message}).encode()


def end_of_stream(error: bytes | None = None) -> bytes:
    """The last envelope of a stream, with an error from `write_error` if it has failed."""
    return enveloped(b'{"error": %b}' % error if error else b"{}", END_OF_STREAM)


def read_error(error: Any) -> NearkinError | None:
    """The error that this parsed JSON describes, or None if it is not one of Connect's."""
    if isinstance(error, dict) and (code := _NUMBERS.get(str(error.get("code")))):
        return from_status(code, str(error.get("message") or error["code"]))
    return None
