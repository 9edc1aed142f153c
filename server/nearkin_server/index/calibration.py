"""From measurements on held-out rows to the least effort that meets a recall target."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin_server.index.kinds import LADDER
from nearkin_server.index.vectors import Doubles

Rungs = NDArray[np.uint8]

# Standard errors of margin: the true recall is below the target about one time in a hundred.
_MARGIN = 2.33


class Effort(NamedTuple):
    depth: int
    width: int
    #: What it reached on the sample, and that sample's size.
    recall: float
    sample: int


def to_rungs(widths: Doubles, depths: Doubles) -> Rungs:
    """Needs, as places on the ladder; a neighbour that is never found is above the top."""
    return np.searchsorted(LADDER, np.stack([widths, depths])).astype(np.uint8)


def least_effort(
    samples: list[Rungs], k: int, target: float, seconds: Callable[[Any, Any], Any]
) -> Effort | None:
    """The cheapest effort whose recall at k is above the target by a margin, if any is.

    Each sample has shape (2, queries, neighbours): the width and the depth that each true
    neighbour needs. So recall can be read off for any k and effort without searching again.
    """
    sample = next((sample for sample in samples if sample.shape[2] >= k), None)
    if sample is None:
        return None
    widths, depths = sample[:, :, :k].astype(np.int64)
    rungs = len(LADDER)
    counts = np.bincount((widths * (rungs + 1) + depths).ravel(), minlength=(rungs + 1) ** 2)
    recall = counts.reshape(rungs + 1, -1)[:rungs, :rungs].cumsum(0).cumsum(1) / widths.size
    cost = np.where(k <= LADDER, seconds(np.maximum(LADDER, k), LADDER[:, None]), np.inf)
    wanted = target
    while (feasible := np.where(recall >= wanted, cost, np.inf)).min() < np.inf:
        # Of equal costs take the last, which is at least as wide and as deep.
        width, depth = divmod(feasible.size - 1 - int(feasible.ravel()[::-1].argmin()), rungs)
        each = ((widths <= width) & (depths <= depth)).mean(axis=1)
        shortfall = target - lower_bound(each, k)
        if shortfall <= 0:
            return Effort(int(LADDER[depth]), int(LADDER[width]), float(each.mean()), len(each))
        wanted = max(wanted, target) + max(shortfall / 3, 2e-4)
    return None


def lower_bound(recalls: Doubles, k: int) -> float:
    """A mean that the queries' population is unlikely to be below, in the manner of Wilson."""
    unseen = _MARGIN / (2 * len(recalls) * math.sqrt(k))  # a sample may hold no miss by luck
    error = math.sqrt(recalls.var() / len(recalls) + unseen**2)
    return float(recalls.mean() - _MARGIN * (error + unseen))
