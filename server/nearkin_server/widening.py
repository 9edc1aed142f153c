"""The one loop that searches ever more widely, for the queries that have not found enough."""

from collections.abc import Callable

import numpy as np

from nearkin_server.arrays import Ints

#: Each round is this many times wider than the one before.
WIDENING = 4
_CANDIDATES_AT_ONCE = 1 << 20


def widen(
    attempt: Callable[[Ints, int], Ints],
    pending: Ints,
    width: int,
    at_once: int = _CANDIDATES_AT_ONCE,
) -> None:
    """Make attempts until no query is pending.

    Args:
        attempt: Searches for some of the queries at a width, keeps what it finds, and returns
            those that need a wider search. It must return none once there is no more to find.
        pending: The numbers of the queries.
        width: The number of candidates for each query in the first round.
        at_once: The most candidates in one attempt, which bounds its memory.
    """
    while len(pending):
        step = max(at_once // width, 1)
        if len(pending) <= step:
            pending = attempt(pending, width)
        else:
            starts = range(0, len(pending), step)
            pending = np.concatenate([attempt(pending[at : at + step], width) for at in starts])
        width *= WIDENING
