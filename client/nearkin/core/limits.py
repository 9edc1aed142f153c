"""The limits on one request. docs/operations.md has the table that users read."""

from nearkin.errors import InvalidArgument

DIM = 65_536
K = 100_000
NEIGHBORS = 4_000_000
ROWS = 4_000_000
MESSAGE_BYTES = 64 << 20
REPLY_BYTES = 512 << 20
FILTER_DEPTH = 32
FILTER_NODES = 1_024
FILTER_VALUES = 1_000_000
NAME_LENGTH = 255
TEXT_LENGTH = 65_536
LIST_ITEMS = 4_096
#: Of one JSON cell: the characters of its text, and the lists and objects within one another.
JSON_LENGTH = 65_536
JSON_DEPTH = 16
FIELDS = 256
EXAMPLES = 1_024
DIVERSE_K = 1_000
#: The rows that the pages of one search may show in all.
PAGE_DEPTH = 10_000
SAMPLE = 50_000
AUDIT_K = 1_000
STREAM_CALLS = 1_024
COLLECTIONS = 1_000
SHARDS = 1_024
#: Over HTTP.
HEAD_BYTES = 16 << 10
CONNECTIONS = 4_096
QUEUED_CALLS = 512
QUEUED_BYTES = 1 << 30


def check(what: str, value: int, most: int, least: int = 0) -> int:
    if value < least:
        raise InvalidArgument(f"{what} is {value:,}, but must be at least {least:,}")
    if value > most:
        raise InvalidArgument(f"{what} is {value:,}, above the limit of {most:,}")
    return value


def check_name(what: str, name: str) -> str:
    check(f"the length of {what}", len(name), NAME_LENGTH, 1)
    if not name.isprintable():
        raise InvalidArgument(f"{what} must be printable, but is {name!r}")
    return name


def quoted(value: object) -> str:
    """A user's value for a message: escaped, and short enough for a gRPC status."""
    text = repr(value)
    return text if len(text) <= 80 else text[:77] + "..."
