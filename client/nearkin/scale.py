"""Standardising features."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from nearkin.core.vector_input import as_matrix
from nearkin.core.vectors import FLOAT64, Floats, checked_lengths
from nearkin.errors import InvalidArgument


class Scale:
    """Maps each feature ``x`` to ``(x - mean) / deviation``, so that all count alike.

    Give one to ``create_collection``. Distances are then measured between standardised rows and
    queries, while ``get`` still returns what was written.
    """

    def __init__(
        self, mean: ArrayLike, deviation: ArrayLike, feature_names: Sequence[str] = ()
    ) -> None:
        self.mean: NDArray[np.float64] = np.array(mean, FLOAT64)
        self.deviation: NDArray[np.float64] = np.array(deviation, FLOAT64)
        self.feature_names = tuple(feature_names)
        size = self.mean.size
        if {self.mean.shape, self.deviation.shape} != {(size,)}:
            raise InvalidArgument("a scale needs one mean and one deviation for each feature")
        if self.feature_names and not size == len(feature_names) == len(set(feature_names)):
            raise InvalidArgument(f"a scale of {size} features needs as many distinct names")
        if not (np.isfinite([self.mean, self.deviation]).all() and (self.deviation > 0).all()):
            raise InvalidArgument("a scale needs finite means, and finite deviations above 0")
        self.mean.flags.writeable = self.deviation.flags.writeable = False

    @classmethod
    def fit(cls, vectors: Any) -> "Scale":
        """The mean and standard deviation of each column. A constant column gets deviation 1."""
        return cls.fit_pages([vectors])

    @classmethod
    def fit_pages(cls, pages: Iterable[Any], feature_names: Sequence[str] = ()) -> "Scale":
        """As ``fit``, for data that comes a few rows at a time."""
        count, origin = 0, None
        mean: Any = 0.0
        squares: Any = 0.0
        for page in pages:
            values, names = as_matrix(page, "vectors")
            if not len(values):
                continue
            checked_lengths(values, "l2", "vectors")
            feature_names = feature_names or names
            # Measured from the first row, a constant column is exactly 0.
            origin = values[0].astype(FLOAT64) if origin is None else origin
            moved = values - origin
            shift, before, count = moved.mean(axis=0) - mean, count, count + len(values)
            squares = squares + len(values) * (moved.var(axis=0) + shift**2 * before / count)
            mean = mean + shift * len(values) / count
        if origin is None:
            raise InvalidArgument("a scale cannot be fitted on no rows")
        deviation = np.sqrt(squares / count)
        return cls(origin + mean, np.where(deviation > 0, deviation, 1), feature_names)

    def apply(self, vectors: Floats) -> Floats:
        """The standardised rows, at their own precision."""
        with np.errstate(over="ignore"):
            scaled = vectors - self.mean
            scaled /= self.deviation
            return scaled.astype(vectors.dtype, copy=False)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Scale) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def __repr__(self) -> str:
        return f"Scale(mean={self.mean!r}, deviation={self.deviation!r})"

    def _identity(self) -> tuple[object, ...]:
        return self.mean.tobytes(), self.deviation.tobytes(), self.feature_names
