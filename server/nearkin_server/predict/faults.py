"""Telling wrong labels, near-duplicates and outliers from each row's neighbours."""

import numpy as np

from nearkin_server.arrays import Doubles, Ints, Mask
from nearkin_server.predict.votes import tally

#: A number is suspect if it is this many typical errors from its neighbours' median.
SUSPECT_ERROR = 4.0


def challenge(classes: Ints, weights: Doubles, own: Ints) -> tuple[Ints, Doubles, Doubles]:
    """The class that wins each row's vote, its share, and the share of the row's own."""
    votes = tally(classes, weights, "nearest")
    share = np.where(classes == own[:, None], weights, 0).sum(axis=1) / weights.sum(axis=1)
    return votes.winners, votes.confidence, share


def surprise(own: Ints, winners: Ints, winning_shares: Doubles, own_shares: Doubles) -> Doubles:
    """How many times likelier the winner is than each row's own class; 0 unless it leads.

    A class gets credit for how often it is found where that winner wins. So a shirt among
    T-shirts is less of a surprise than a shoe is.
    """
    _, pairs, counts = np.unique(
        winners * (own.max() + 1) + own, return_inverse=True, return_counts=True
    )
    usual = counts[pairs] / np.bincount(winners)[winners]
    leads = (winners != own) & (winning_shares > own_shares)
    return np.where(leads, winning_shares / (own_shares + usual), 0)


def odds_against(own_shares: Doubles, own_chances: Doubles) -> Doubles:
    """The odds against each row's own class, by its share of the vote and a model's chance of it.

    A few voters cannot show that a share is truly 0, so a little is added to each.
    """
    return np.asarray(1 / np.sqrt((own_shares + 0.1) * own_chances) - 1)


def typical_errors(errors: Doubles) -> Doubles:
    """Errors in standard deviations, as estimated without regard to the worst."""
    sizes = np.abs(errors)
    typical = 1.4826 * np.median(sizes) or 1.2533 * (sizes / len(sizes)).sum() or 1.0
    return np.asarray(sizes / typical)


def is_outlier(isolation: Doubles) -> Mask:
    """Above Tukey's outer fence, and clearly above the usual. Rows among copies do not count."""
    apart = isolation[isolation > 0]
    if not len(apart):
        return np.zeros(len(isolation), bool)
    low, middle, high = np.quantile(apart, [0.25, 0.5, 0.75])
    return np.asarray(isolation > max(high + 3 * (high - low), 1.25 * middle))


def duplicate_radius(farthest: Doubles, k: int, dim: int, power: int) -> float:
    """A distance that rows seldom come within by chance, given some rows' k-th distances."""
    farthest = farthest[farthest > 0]
    share = min(0.1, (0.001 / k) ** (1 / dim))
    return float(np.median(farthest) * share**power) if len(farthest) else 0.0


def groups_of(rows: int, left: Ints, right: Ints) -> tuple[Ints, Ints]:
    """The rows that these pairs link, and the number of each one's group; the largest is 0."""
    from scipy.sparse import coo_array  # slow to import
    from scipy.sparse.csgraph import connected_components

    links = coo_array((np.ones(len(left), bool), (left, right)), shape=(rows, rows))
    component = connected_components(links, directed=False)[1]
    sizes = np.bincount(component)[component]
    members = np.flatnonzero(sizes > 1)
    members = members[np.lexsort((component[members], -sizes[members]))]
    return members, (np.diff(component[members], prepend=-1) != 0).cumsum() - 1
