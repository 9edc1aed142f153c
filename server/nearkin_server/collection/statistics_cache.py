"""Statistics of a collection that are dear to compute, and that drift slowly."""

import threading
from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast

from cachetools import LRUCache

from nearkin_server import workers
from nearkin_server.shard.protocol import Reader, SearchParams

T = TypeVar("T")

_KEPT = 32


class StatisticsCache:
    """The statistics of one collection that were used last. Any thread may use it."""

    def __init__(self) -> None:
        #: Each value, with the count of changes up to which it is good.
        self._values = LRUCache[Hashable, tuple[float, Any]](_KEPT)
        self._lock = threading.Lock()
        self._computing = threading.RLock()

    def get(
        self,
        key: Hashable,
        reader: Reader,
        params: SearchParams,
        drift: float,
        compute: Callable[[], T],
    ) -> T:
        """It is computed again once writes have named the share `drift` of the rows considered."""
        changes = reader.state.changes
        good_until, value = self._lookup(key)
        if changes > good_until:
            workers.leave_event_loop()
            with self._computing:  # Callers that come together compute it once.
                good_until, value = self._lookup(key)
                if changes > good_until:
                    good_until, value = changes + drift * reader.count(params), compute()
                    with self._lock:
                        self._values[key] = good_until, value
        return cast(T, value)

    def _lookup(self, key: Hashable) -> tuple[float, Any]:
        with self._lock:
            return self._values.get(key, (-1, None))
