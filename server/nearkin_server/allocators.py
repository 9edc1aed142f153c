"""Keeping a server's memory close to what it uses.

glibc and Arrow's own allocator both keep freed memory for the thread that had it, and another
thread cannot make them give it back. A server has dozens of threads, each of which does a large
job now and then, so it would grow for many minutes under a steady load. They mostly allocate under
the interpreter's lock, and lose little by sharing two heaps.
"""

import ctypes
import os

#: For a process that is yet to start.
ENVIRONMENT = {"MALLOC_ARENA_MAX": "2", "ARROW_DEFAULT_MEMORY_POOL": "system"}
_M_ARENA_MAX = -8


def share_heaps() -> None:
    """Apply `ENVIRONMENT` to this process and its children, unless the user has chosen otherwise.

    It must come before pyarrow is imported, and before any thread starts.
    """
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)  # Only glibc has it.
    if mallopt and "MALLOC_ARENA_MAX" not in os.environ:
        mallopt(_M_ARENA_MAX, int(ENVIRONMENT["MALLOC_ARENA_MAX"]))
    for name, value in ENVIRONMENT.items():
        os.environ.setdefault(name, value)
