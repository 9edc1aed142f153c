"""The errors that nearkin raises. They are the same in-process and over the network."""

from typing import ClassVar


class NearkinError(Exception):
    """The root of the tree. Raised itself only for a fault inside the server."""

    #: The gRPC status code that carries this error.
    code: ClassVar[int] = 13
    #: If a write was split into several requests: the rows that earlier ones had stored.
    rows_stored: int = 0


class InvalidArgument(NearkinError, ValueError):
    """The input is wrong, whatever the state of the server."""

    code = 3


class DeadlineExceeded(NearkinError):
    """The timeout passed. A write may or may not have been applied."""

    code = 4


class NotFound(NearkinError):
    """No such collection or id."""

    code = 5


class AlreadyExists(NearkinError):
    """The name is taken."""

    code = 6


class PermissionDenied(NearkinError):
    """The API key is read-only."""

    code = 7


class ResourceExhausted(NearkinError):
    """The server is out of memory, disk or queue space, or a message is too large."""

    code = 8


class FailedPrecondition(NearkinError):
    """The call cannot work in the present state, such as a vote with no labelled rows."""

    code = 9


class Unavailable(NearkinError):
    """The server could not be reached, even after retries."""

    code = 14


class DataLoss(NearkinError):
    """Stored data is damaged."""

    code = 15


class Unauthenticated(NearkinError):
    """The API key is missing or unknown."""

    code = 16


_CANCELLED = 1
# The SDK sees CANCELLED only when a connection is closed under a call.
_BY_CODE = {kind.code: kind for kind in NearkinError.__subclasses__()} | {_CANCELLED: Unavailable}


def from_status(code: int, message: str) -> NearkinError:
    """The error for a gRPC status."""
    return _BY_CODE.get(code, NearkinError)(message)
