"""Statistics of a collection that are dear to compute, and that drift slowly."""

import threading
from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast

from nearkin_server import workers
from nearkin_server.shard.protocol import Reader, SearchParams

T = TypeVar("T")

_KEPT = 32


class StatisticsCache:
    def __init__(self) -> None:
        self._values: dict[Hashable, tuple[float, Any]] = {}
        self._lock = threading.RLock()

    def get(
        self,
        key: Hashable,
        reader: Reader,
        params: SearchParams,
        drift: float,
        compute: Callable[[], T],
    ) -> T:
        """It is computed again once writes have named the share `drift` of the rows in scope."""
        changes = reader.state.changes
        good_until, value = self._values.get(key, (-1, None))
        if changes > good_until:
            workers.leave_event_loop()
            with self._lock:  # callers that come together compute it once
                good_until, value = self._values.get(key, (-1, None))
                if changes > good_until:
                    good_until, value = changes + drift * reader.count(params), compute()
                    kept = dict(list(self._values.items())[-_KEPT:])
                    self._values = kept | {key: (good_until, value)}
        return cast(T, value)
