"""The oracle for narrow vectors and bits, and data that fits each type."""

import numpy as np

from tests import support

DTYPES = ["float16", "int8", "uint8"]


def fitted(points, dtype):
    """Real numbers, spread over the range of a type and rounded into it."""
    if dtype == "float16":
        return points.astype(dtype)
    limits, low = np.iinfo(dtype), points.min()
    return np.round(limits.min + (points - low) / (points.max() - low) * 255).astype(dtype)


def bit_distances(queries, rows):
    """Between rows of unpacked bits."""
    queries, rows = np.atleast_2d(queries).astype(float), np.asarray(rows, float)
    return queries @ (1 - rows).T + (1 - queries) @ rows.T


def distances(queries, rows, metric, scale=None):
    if metric == "hamming":
        return bit_distances(queries, rows)
    if scale:
        queries, rows = ((x.astype(float) - scale.mean) / scale.deviation for x in (queries, rows))
    return support.distances(queries, rows, metric)
