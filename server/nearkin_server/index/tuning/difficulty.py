"""Sorting queries into cells by how hard they look.

Two cheap signals tell most of it: how far the k-th row of a first search is, and how far the query
is from the centre of the rows. A query far from every row has many near ties, and a mean of many
rows lies near the centre, where no index has structure. A very small k-th distance is hard too,
since compressed codes cannot tell the rows of a tight group apart.
"""

from bisect import bisect_left

import numpy as np

from nearkin_server.arrays import Doubles, Ints

# The edges of the bins, in interquartile ranges from the median of held-out rows. They are
# narrow where most queries lie and grow outwards, so that few bins cover every scale.
_DISTANCE_EDGES = np.sinh(np.arange(-12, 13) / 3)
_OFFSET_EDGES = np.sinh(np.arange(-8, 9) / 2)
_LEAST_SPREAD = 0.01
# So few queries have rows this near that the second signal would only scatter their evidence.
_NEAR_ROWS = 9

SHAPE = (len(_DISTANCE_EDGES) + 1, len(_OFFSET_EDGES) + 1)
CELLS = SHAPE[0] * SHAPE[1]


class DifficultyGrid:
    """The bins of both signals, placed around the values that held-out rows have."""

    def __init__(self, distances: Doubles, offsets: Doubles) -> None:
        self._distance_edges = _edges(distances, _DISTANCE_EDGES)
        self._offset_edges = _edges(offsets, _OFFSET_EDGES)
        self._lists = self._distance_edges.tolist(), self._offset_edges.tolist()

    def cells(self, distances: Doubles, offsets: Doubles) -> Ints:
        rows = self._distance_edges.searchsorted(distances)
        return rows * SHAPE[1] + self._offset_edges.searchsorted(offsets) * (rows >= _NEAR_ROWS)

    def cell(self, distance: float, offset: float) -> int:
        """As `cells`, for a lone query, where NumPy takes longer to start than Python to finish."""
        distances, offsets = self._lists
        row = bisect_left(distances, distance)
        return row * SHAPE[1] + (bisect_left(offsets, offset) if row >= _NEAR_ROWS else 0)


def with_neighbours(values: Doubles) -> Doubles:
    """For each cell, the sum of its values and those of the eight cells around it."""
    rows, columns = SHAPE
    padded = np.pad(values.reshape(rows, columns, -1), ((1, 1), (1, 1), (0, 0)))
    across = padded[:, :-2] + padded[:, 1:-1] + padded[:, 2:]
    return np.asarray(across[:-2] + across[1:-1] + across[2:]).reshape(values.shape)


def _edges(values: Doubles, steps: Doubles) -> Doubles:
    low, middle, high = np.quantile(values, [0.25, 0.5, 0.75])
    if low > 0:  # Lengths are compared by their ratios.
        spread = min(max(np.log(high / low), _LEAST_SPREAD), 1)
        return np.asarray(middle * np.exp(spread * steps))
    return np.asarray(middle + max(high - low, _LEAST_SPREAD * abs(middle)) * steps)
