"""Hashes of rows, which tell their copies and decide which rows a fit leaves aside."""

import numpy as np
from numpy.typing import NDArray

from nearkin.core.vectors import Floats, Numbers, widened
from nearkin_server.arrays import Mask

Keys = NDArray[np.uint64]


def fingerprints(vectors: Floats) -> Keys:
    """A hash of each row."""
    words = (widened(vectors) + 0).view(np.uint32)  # adding 0 turns -0.0 into 0.0
    words ^= words >> 16  # round numbers differ only in their high bits
    keys = _mixed(np.arange(1, words.shape[1] + 1, dtype=np.uint64)) | np.uint64(1)
    return _mixed(np.einsum("ij,j->i", words, keys, dtype=np.uint64))


def row_keys(vectors: Numbers) -> Keys:
    """As `fingerprints`, for rows as they were written, which may have gaps."""
    return fingerprints(
        np.nan_to_num(vectors.astype(np.float64, order="C"), copy=False, nan=np.inf)
    )


def is_held_out(keys: Keys, share: float) -> Mask:
    """Which rows the fit of a learned space leaves aside, by their `row_keys`.

    A row's own values decide, so its copies fall on the same side, and no list of rows has to be
    kept. Stored collections rely on this never changing.
    """
    return keys / 2.0**64 <= share


def _mixed(numbers: Keys) -> Keys:
    """The finaliser of SplitMix64."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        numbers = (numbers ^ (numbers >> np.uint64(shift))) * np.uint64(factor)
    return numbers ^ (numbers >> np.uint64(31))
