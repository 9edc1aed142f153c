"""The calls that wait or run in the dispatcher's pools, and the limits on them."""

from collections import Counter

from nearkin.core import limits
from nearkin.errors import ResourceExhausted
from nearkin_server.service.methods import Pool


class Backlog:
    """Counts them for one process. Only the event loop's thread may change it."""

    def __init__(self) -> None:
        #: This process's calls in each pool, and the bytes of them all.
        self.calls = Counter[Pool]()
        self.bytes = 0

    def add(self, pool: Pool, calls: int, size: int) -> None:
        """Negative numbers take calls away."""
        self.calls[pool] += calls
        self.bytes += size

    def server_calls(self, pool: Pool) -> int:
        """The limits are on these two, which count every process of the server."""
        return self.calls[pool]

    def server_bytes(self) -> int:
        return self.bytes

    def room(self, pool: Pool) -> int:
        """How many more calls a pool takes. Probes use the room of reads, but not the reverse."""
        load = self.server_calls(pool) + (self.server_calls("probe") if pool == "read" else 0)
        return max(limits.QUEUED_CALLS - load, 0)

    def admit(self, pool: Pool, size: int) -> ResourceExhausted | None:
        """Count one more call, or return the error to refuse it with."""
        is_too_large = pool != "probe" and self.server_bytes() + size > limits.QUEUED_BYTES
        if is_too_large or not self.room(pool):
            return ResourceExhausted(
                f"the server is overloaded: its queue is at the limit of "
                f"{limits.QUEUED_CALLS} calls or {limits.QUEUED_BYTES >> 20:,} MiB; try later"
            )
        self.add(pool, 1, size)
        return None
