"""A shard's earlier snapshots, for reads that began before its latest write."""

import threading
from typing import NamedTuple

from cachetools import TTLCache

from nearkin_server.segment.columns import Layer
from nearkin_server.shard.snapshot import Snapshot

_RECENT_SECONDS = 5
_RECENT_BYTES = 256 << 20
# However small or large the snapshots are, between these numbers of them fit.
_LEAST_RECENT, _MOST_RECENT = 4, 128
_PINNED_SECONDS = 300
_MOST_PINNED = 16


class _Recent(NamedTuple):
    """A snapshot that is kept for a moment."""

    snapshot: Snapshot
    #: The bytes that it counts for.
    size: int


class History:
    """Snapshots by position: the recent ones, and those that long reads have pinned.

    A cluster's replica makes it, since all shards must be read at one position. Any thread may
    use it.
    """

    def __init__(self) -> None:
        self._recent: TTLCache[int, _Recent] = TTLCache(
            _RECENT_BYTES, _RECENT_SECONDS, getsizeof=lambda recent: recent.size
        )
        self._pinned: TTLCache[int, Snapshot] = TTLCache(_MOST_PINNED, _PINNED_SECONDS)
        self._lock = threading.Lock()

    def get(self, position: int) -> Snapshot | None:
        with self._lock:
            recent = self._recent.get(position)
            return recent.snapshot if recent else self._pinned.get(position)

    def add(self, snapshot: Snapshot, successor: Snapshot) -> None:
        """Keep a snapshot for a moment. It counts for the columns that its successor lacks."""
        size = sum(layer.nbytes for layer in _layers(snapshot) - _layers(successor))
        size = min(max(size, _RECENT_BYTES // _MOST_RECENT), _RECENT_BYTES // _LEAST_RECENT)
        with self._lock:
            self._recent[snapshot.state.position] = _Recent(snapshot, size)

    def pin(self, snapshot: Snapshot) -> None:
        """Keep a snapshot for some minutes from now."""
        with self._lock:
            self._pinned[snapshot.state.position] = snapshot

    def expire(self) -> None:
        """Let go of what is too old. The caches would do so only when they are next added to."""
        with self._lock:
            self._recent.expire()
            self._pinned.expire()


def _layers(snapshot: Snapshot) -> set[Layer]:
    columns = (column for segment in snapshot.segments for column in segment.columns.values())
    return {layer for column in columns for layer in column.layers}
