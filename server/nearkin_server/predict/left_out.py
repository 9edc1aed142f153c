"""The voters of stored rows, with each row left out of its own vote."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin.core.vectors import Floats
from nearkin.errors import FailedPrecondition
from nearkin_server.arrays import Doubles, Ints, Mask
from nearkin_server.predict.hashing import fingerprints
from nearkin_server.widening import WIDENING, widen


class Voters(NamedTuple):
    """Arrays of shape (rows, voters), nearest first."""

    distances: Doubles
    #: What each votes for.
    values: NDArray[Any]


class Candidates(NamedTuple):
    """The nearest rows to some stored rows, before any is left out."""

    voters: Voters
    #: Which is the row itself, known by its identity: a copy can come before it.
    is_self: Mask
    #: Which have the row's vector. It is among them.
    is_copy: Mask


class LeftOut(NamedTuple):
    """The voters of each stored row, counted in two ways."""

    #: Without the row itself.
    others: Voters
    #: Without its copies too. There are fewer if some row has no more.
    non_duplicates: Voters
    has_copy: Mask


def leave_out(search: Callable[[Ints, int], Candidates], vectors: Floats, k: int) -> LeftOut:
    """Up to k voters for each vector. `search` gives the nearest rows to some of them."""
    first = search(np.arange(len(vectors)), k + 1)
    k = first.is_self.shape[1] - 1
    non_duplicates, counts = first_of(first.voters, ~first.is_copy, k)
    short = np.flatnonzero(counts < k)
    # Equal rows have the same non-duplicates, so only one of each is searched more widely.
    _, chosen, alike = np.unique(
        fingerprints(vectors[short]), return_index=True, return_inverse=True
    )

    def attempt(some: Ints, width: int) -> Ints:
        wider = search(some, width)
        voters, counts[some] = first_of(wider.voters, ~wider.is_copy, k)
        non_duplicates.distances[some], non_duplicates.values[some] = voters
        has_more = wider.is_copy.shape[1] == width
        return some[counts[some] < k] if has_more else some[:0]

    widen(attempt, short[chosen], WIDENING * (k + 1))
    for array in (*non_duplicates, counts):
        array[short] = array[short[chosen][alike]]
    return LeftOut(
        first_of(first.voters, ~first.is_self, k)[0],
        Voters(*(array[:, : counts.min()] for array in non_duplicates)),
        np.asarray((first.is_copy & ~first.is_self).any(axis=1)),
    )


def checked_voters(voters: LeftOut) -> LeftOut:
    if not voters.non_duplicates.distances.size:
        raise FailedPrecondition("it takes labelled rows with two or more distinct vectors")
    return voters


def first_of(voters: Voters, eligible: Mask, k: int) -> tuple[Voters, Ints]:
    """The first k that are eligible, padded with others, and how many they are."""
    places = np.argsort(~eligible, axis=1, kind="stable")[:, :k]
    chosen = Voters(*(np.take_along_axis(array, places, axis=1) for array in voters))
    return chosen, np.minimum(eligible.sum(axis=1), k)
