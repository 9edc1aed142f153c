"""Fitting a linear map under which near rows have like labels: neighbourhood components analysis.

Each row of a random batch is predicted by a softmax vote of the others, over Euclidean distance.
Adam lowers the loss of those votes. The work is bounded whatever the size of the rows.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from nearkin_server.arrays import Doubles, Ints, Singles
from nearkin_server.predict.adam import Progress, descend
from nearkin_server.predict.hashing import Keys

#: A full map gives this many dimensions at most, and fewer where it would have more numbers.
_MAPPED_DIM = 96
_MAP_NUMBERS = 96 * 4096
_LEAST_MAPPED_DIM = 12
_WEIGHT_STEPS = 150
# Each holds its parameters near their start, with a force that falls as the rows grow many.
_WEIGHT_DECAY = 2
_MATRIX_DECAY = 5
# This keeps one hopeless row, such as a mislabelled one, from ruling the loss of a batch.
_LEAST_SHARE = 0.01
# A batch gets this many more rows of each small class that it is to predict.
_MATES = 3
# A row and its copies are put this far apart, so that they do not vote on one another.
_FAR = np.float32(1e4)
# Batches are drawn by where the rows lie, which is worked out anew after this many steps.
_REMAPPED_EVERY = 100


class Examples:
    """The rows that a map is fitted on. One thread uses it."""

    def __init__(
        self, points: Singles, truth: NDArray[Any], keys: Keys, class_weights: Doubles | None
    ) -> None:
        """All arrays have one entry for each row, apart from the last.

        Args:
            points: Centred, and of a mean length near 1.
            truth: Class numbers, or floats of a variance near 1.
            keys: Equal for copies of a row, which do not vote on one another.
            class_weights: How much a row of each class counts, if they do not count alike.
        """
        self.points = points
        self._emphasis = np.ones(len(truth)) if class_weights is None else class_weights[truth]
        self._are_classes = truth.dtype.kind == "i"
        self._truth: NDArray[Any] = truth.astype(np.int32 if self._are_classes else np.float32)
        self._groups = np.unique(keys, return_inverse=True)[1].astype(np.int32)
        self._rng = np.random.default_rng(0)
        if self._are_classes:
            self._by_class = truth.argsort(kind="stable")
            self._sizes = np.bincount(truth)
            self._starts = self._sizes.cumsum() - self._sizes

    def batch(self, size: int, mapped: Singles | None = None) -> tuple[Ints, int]:
        """Random rows, and how many of the first are to be predicted.

        Given where all rows lie, it draws from the tenth that is nearest to one of them. Those
        are more like the voters of a real query than a thin sample of the whole is.
        """
        total = len(self.points)
        if mapped is None:
            rows = self._rng.choice(total, min(size, total), replace=False)
        else:
            centre = mapped[self._rng.integers(total)]
            distances = np.einsum("ij,ij->i", mapped, mapped) - 2 * (mapped @ centre)
            near = distances.argpartition(total // 10)[: total // 10]
            rows = self._rng.choice(near, size, replace=False)
        queries = min(size // 4, total)
        if self._are_classes and size < total:
            # A row learns nothing without its class among the voters, so small ones are brought in.
            own = self._truth[rows[:queries]]
            own = np.repeat(own[self._sizes[own] * size < _MATES * total], _MATES)
            mates = self._by_class[self._starts[own] + self._rng.integers(self._sizes[own])]
            rows[size - len(mates) :] = mates
        return rows, queries

    def loss(self, mapped: Singles, rows: Ints, queries: int) -> tuple[float, Singles]:
        """The mean loss of a batch whose rows lie at `mapped`, and its gradient by those."""
        own, squares = mapped[:queries], np.einsum("ij,ij->i", mapped, mapped)
        distances = (-2 * own) @ mapped.T
        distances += squares
        distances += squares[:queries, None]
        np.sqrt(np.maximum(distances, 1e-3, out=distances), out=distances)
        groups, truth = self._groups[rows], self._truth[rows]
        distances[groups[:queries, None] == groups] = _FAR
        votes = distances.min(axis=1, keepdims=True) - distances
        # Smaller weights would be subnormal further on, and those are slow.
        np.exp(np.maximum(votes, -40, out=votes), out=votes)
        totals = votes.sum(axis=1)

        values = (truth[:queries, None] == truth).astype(np.float32) if self._are_classes else truth
        guesses = np.einsum("ij,ij->i", votes, np.broadcast_to(values, votes.shape)) / totals
        if self._are_classes:
            losses, slopes = -np.log(guesses + _LEAST_SHARE), -1 / (guesses + _LEAST_SHARE)
        else:
            losses, slopes = np.square(guesses - truth[:queries]), 2 * (guesses - truth[:queries])
        shares = self._emphasis[rows[:queries]]
        shares /= shares.sum()

        # The slope of the loss by each distance, over that distance.
        pulls = votes
        pulls *= guesses[:, None] - values
        pulls /= distances
        pulls *= (shares * slopes / totals).astype(np.float32)[:, None]
        gradient = pulls.sum(axis=0)[:, None] * mapped - pulls.T @ own
        gradient[:queries] += pulls.sum(axis=1)[:, None] * own - pulls @ mapped
        return float(shares @ losses), gradient


def fit_weights(examples: Examples, progress: Progress) -> Singles:
    """A factor for each feature."""
    points, (count, dim) = examples.points, examples.points.shape
    size = int(np.clip(np.sqrt(2e8 / dim), 128, 1024))
    start = _best_start(examples, size)

    def gradient(logs: Singles, step: int) -> Singles:
        rows, queries = examples.batch(size)
        mapped = points[rows] * (start * np.exp(logs))
        slopes = examples.loss(mapped, rows, queries)[1]
        return np.asarray(np.einsum("ij,ij->j", slopes, mapped) + _WEIGHT_DECAY / count * logs)

    logs = descend(np.zeros(dim, np.float32), gradient, _WEIGHT_STEPS, 0.1, progress)
    return np.asarray(start * np.exp(logs))


def fit_matrix(examples: Examples, weights: Singles, progress: Progress) -> Singles:
    """A map of shape (features, dimensions). It starts from the principal axes of the weighted
    rows, and moves each feature's row of the map in proportion to that feature's weight."""
    points, (count, dim) = examples.points, examples.points.shape
    is_large = count > 10_000
    size = int(np.clip(4e6 / dim, 128, 2048 if is_large else 768))
    factors = weights[:, None]
    sample = points[examples.batch(size)[0]] * weights
    start = _principal_axes(
        sample, int(np.clip(_MAP_NUMBERS // dim, _LEAST_MAPPED_DIM, _MAPPED_DIM))
    )
    mapped = points[:0]

    def gradient(matrix: Singles, step: int) -> Singles:
        nonlocal mapped
        if count > 10 * size and step % _REMAPPED_EVERY == 0:
            mapped = points @ (matrix * factors)
        rows, queries = examples.batch(size, mapped if len(mapped) and step % 2 else None)
        batch = points[rows]
        slopes = batch.T @ examples.loss(batch @ (matrix * factors), rows, queries)[1]
        return np.asarray(slopes * factors + _MATRIX_DECAY / count * (matrix - start))

    steps = int(np.clip(count / 70, 150, 600))
    rate = (0.3 if is_large else 0.2) / np.sqrt(dim)
    return descend(start, gradient, steps, rate, progress) * factors


def _best_start(examples: Examples, size: int) -> Singles:
    """The features as they are or standardised, at the sharpness that predicts a batch best."""
    rows, queries = examples.batch(size)
    batch, dim = examples.points[rows], examples.points.shape[1]
    spread = examples.points[: (1 << 22) // dim].std(axis=0, dtype=np.float64)
    evened = np.divide(1 / np.sqrt(dim), spread, out=np.ones(dim), where=spread > 1e-30)
    starts = [
        (shape * sharpness).astype(np.float32)
        for shape in (np.ones(dim), evened)
        for sharpness in (4, 8, 16, 32)
    ]
    return min(starts, key=lambda start: examples.loss(batch * start, rows, queries)[0])


def _principal_axes(points: Singles, most: int) -> Singles:
    """Orthonormal columns that span the leading principal components, by subspace iteration."""
    dim = points.shape[1]
    if dim <= most:
        return np.eye(dim, dtype=np.float32)
    axes = np.random.default_rng(0).standard_normal((dim, most), np.float32)
    for _ in range(4):
        axes = np.linalg.qr(points.T @ (points @ axes))[0]
    return axes
