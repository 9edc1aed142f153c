"""Telling whether whole-number labels name classes, or are quantities such as prices."""

import numpy as np

from nearkin_server.arrays import Doubles, Ints
from nearkin_server.predict.votes import Task

#: Up to this many distinct values are classes, whatever they are.
FEW_VALUES = 10
# So many are too, if they repeat as ratings do.
_GRADES = 20
# The agreement beyond chance, or the correlation, that counts as evidence.
_CLEAR = 0.25


def are_few(labels: Ints) -> bool:
    distinct = len(np.unique(labels))
    return distinct <= FEW_VALUES or distinct <= min(_GRADES, len(labels) / 2)


def task_of(labels: Ints, own: Ints, nearest: Ints) -> Task | None:
    """Judge many labels by those of some rows and their nearest neighbours. None if unclear.

    Neighbours often have the very same class, and otherwise one with any number. They seldom
    have the very same quantity, but one that is close.
    """
    values, counts = np.unique(labels, return_counts=True)
    chance = np.square(counts / len(labels)).sum()
    differs = own != nearest
    if 1 - differs.mean() - chance >= _CLEAR * (1 - chance):
        return "classify"
    ranks = values.searchsorted([own[differs], nearest[differs]]) / len(values)
    are_ordered = _correlation(*ranks) >= max(_CLEAR, 3 / np.sqrt(differs.sum()))
    # Classes are numbered from 0 or 1, with few numbers left out.
    are_numbered = values[0] in (0, 1) and len(values) >= 0.9 * values[-1]
    if are_ordered == are_numbered:
        return None
    return "regress" if are_ordered else "classify"


def _correlation(left: Doubles, right: Doubles) -> float:
    spread = left.std() * right.std()
    return float(((left - left.mean()) * right).mean() / spread) if spread else 0.0
