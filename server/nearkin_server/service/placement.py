"""Where a read runs, decided from how long reads of its shape were measured to take.

A thread hop costs more than a small search, so quick reads run on the event loop. A shape whose
time is not known is first tried in a pool. `workers` catches the rare call that is far slower than
others of its shape.
"""

from collections.abc import Hashable

from nearkin_server import workers

#: The longest that one batch is expected to hold the event loop.
QUICK_SECONDS = 0.003
#: The longest that it may, before it starts again in a pool or its shape is timed anew.
LONGEST_SECONDS = 0.004


class Unmeasured(workers.NotQuick):
    """No call like this one has been timed on the segments that it would read."""


class Timing:
    """How many queries of one shape fit in `QUICK_SECONDS`.

    Its shape makes it. Any thread may record a time; a race can lose one, which the next makes up.
    """

    def __init__(self) -> None:
        #: What the times hold for. Other segments cost otherwise, and have caches to fill.
        self._layout: Hashable = None
        #: By whether the plan was prepared already, which the first call after a write lacks.
        self._capacities: dict[bool, float] = {}

    @property
    def capacity(self) -> float:
        """For a call that finds its plan prepared."""
        return self._capacities.get(True, 0)

    def admit(self, layout: Hashable, is_prepared: bool, size: int) -> None:
        """Raise `NotQuick` unless this many queries may run on the event loop."""
        capacity = self._capacities.get(is_prepared) if layout == self._layout else None
        if capacity is None:
            raise Unmeasured
        if size > capacity:
            raise workers.NotQuick

    def record(self, layout: Hashable, is_prepared: bool, size: int, seconds: float) -> None:
        """Learn from a call in a pool, which took this much of the processor's time."""
        capacities = self._capacities if layout == self._layout else {}
        capacity = size * QUICK_SECONDS / max(seconds, 1e-6)
        if capacity < size:
            capacities[is_prepared] = capacity
        else:
            # Part of a call's time is fixed, so a small one understates what a large one can be.
            # And what was quick with its preparation is quick without.
            for state in (is_prepared, True):
                capacities[state] = max(capacities.get(state, 0), capacity)
        self._capacities, self._layout = capacities, layout

    def forget(self) -> None:
        """After a call has held the loop for too long. It may have been a rare one, so a probe
        decides."""
        self._capacities = {}
