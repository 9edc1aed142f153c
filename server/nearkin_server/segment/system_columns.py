"""The columns that every row has, under names that no field can take.

The names are stored in segment files and log entries, so they must never change.
"""

from collections.abc import Sequence

#: The sequence number of the row's last write: its position in the log, and below that the row's
#: place in the write. It breaks ties between distances.
SEQ = "\0stamp"
#: The sequence number at which its id first came. A rewrite keeps it, so a scan meets a row once.
CREATED_SEQ = "\0born"
#: A hash of that, which orders the rows at random.
SAMPLE_KEY = "\0lot"
#: Not stored: the distances of the rows that a boosted search has ranked by their scores.
DISTANCE = "\0distance"
#: The low bits of a sequence number, which hold the row's place in its write.
PLACE_BITS = 22
#: No sequence number or sample key is above this.
LAST = 2**63 - 1
#: Starts the name of a column of sizes; see `text_bytes_of`.
TEXT_BYTES = "\0bytes"


def text_bytes_of(names: Sequence[str]) -> str:
    """The name of a column that tells how much text each row has in these, without reading it."""
    return "\0".join([TEXT_BYTES, *names])


def sized_names(name: str) -> list[str]:
    """The reverse of `text_bytes_of`."""
    return name.split("\0")[2:]
