"""How a process that may write nothing tells the writer that it searches a collection.

The writer puts indexing off during a load that nobody searches. So a reader holds a shared lock on
the collection's directory while it has searches, which needs no right to write, and goes with it.
"""

import fcntl
import os
import weakref
from contextlib import suppress

from nearkin_server.storage.files import Files


class SearchedMark:
    """The mark is there for as long as this object is."""

    def __init__(self, files: Files) -> None:
        descriptor = os.open(files.directory.parent, os.O_RDONLY)
        weakref.finalize(self, os.close, descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)


def is_searched_elsewhere(files: Files) -> bool:
    with suppress(OSError):
        descriptor = os.open(files.directory.parent, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # A fork may have copied the descriptor.
        except BlockingIOError:
            return True
        finally:
            os.close(descriptor)
    return False
