"""Turning rows into points: standardising, encoding a table, and a learned map."""

import re
import warnings
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from nearkin.core import limits
from nearkin.core.columns import ID, LABEL, Column, ColumnType, cast_column, nulls
from nearkin.core.limits import quoted
from nearkin.core.vector_input import NUMBER_TYPES, as_matrix, as_numbers, cells_of
from nearkin.core.vectors import (
    FLOAT32,
    FLOAT64,
    Floats,
    Matrix,
    checked_lengths,
    conform,
    feature_order,
    lengths,
    widened,
)
from nearkin.encoding import ColumnSurvey, Doubles, Encoding, Expansion, codes_of
from nearkin.errors import InvalidArgument

# Rows are mapped a block of this many numbers at a time, so that float64 copies stay small.
_BLOCK = 1 << 18
# ISO 8601 also allows a date without its dashes, but such text is more often a code.
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d")
# An amount or a date, as in 1.219,99 €, 8%, 34 or 31/01/2026. Longer runs of digits are codes.
_QUANTITY = re.compile(r"[-+$€£ ]*(\d+([.,/]\d+)+|\d+(?= ?[%$€£])|[1-9]\d{0,2}) ?[%$€£]?")
_SAMPLED_TEXTS = 500
# Fewer distinct values serve well enough as categories.
_MANY_VALUES = 20


class LearnedMap:
    """What ``learn`` fits: ``(x - centre) @ matrix``, or with a 1-D matrix a weight for each x."""

    def __init__(self, centre: ArrayLike, matrix: ArrayLike, metric: str, held_out: float) -> None:
        self.centre: Doubles = np.array(centre, FLOAT64)
        # In float32 a row's place would depend on its batch, so it would not find itself at 0.
        self.matrix: Doubles = np.array(matrix, FLOAT64, order="C")
        #: That of the space which it was learned from. Under "cosine", x first gets length 1.
        self.metric = metric
        #: The share of rows that the fit left aside. Scores and coverage come from those.
        self.held_out = held_out
        shape = self.matrix.shape
        if shape[:1] != self.centre.shape or len(shape) > 2 or not 0 < shape[-1] <= shape[0]:
            raise InvalidArgument("a learned map needs a row for each feature, and no more columns")
        if not (np.isfinite(self.centre).all() and np.isfinite(self.matrix).all()):
            raise InvalidArgument("a learned map needs finite numbers")
        if metric not in ("l2", "l1", "cosine", "dot"):
            raise InvalidArgument(f"a map cannot have been learned from {quoted(metric)}")
        if not 0 < held_out <= 1:
            raise InvalidArgument(f"held_out must be above 0 and at most 1, but is {held_out}")
        self.centre.flags.writeable = self.matrix.flags.writeable = False

    def apply(self, features: Floats) -> Doubles:
        """The points of these standardised features."""
        if self.metric == "cosine":
            features = features / lengths(features).clip(1e-300)[:, None]
        centred = features - self.centre
        return centred * self.matrix if self.matrix.ndim == 1 else centred @ self.matrix


class Scale:
    """Maps each feature ``x`` to ``(x - mean) / deviation``, so that all count alike.

    Give one to ``create_collection``. Distances are then measured between standardised rows and
    queries, while ``get`` still returns what was written. If it was fitted on a table with gaps,
    text or dates, it also has the ``encodings`` of the columns; after ``learn``, a ``map``.
    """

    def __init__(
        self,
        mean: ArrayLike,
        deviation: ArrayLike,
        feature_names: Sequence[str] = (),
        encodings: Sequence[Encoding] = (),
        map: LearnedMap | None = None,
    ) -> None:
        self.mean: NDArray[np.float64] = np.array(mean, FLOAT64)
        self.deviation: NDArray[np.float64] = np.array(deviation, FLOAT64)
        self.feature_names = tuple(feature_names)
        self.encodings = tuple(encodings)
        self.map = map
        size = self.mean.size
        if {self.mean.shape, self.deviation.shape} != {(size,)}:
            raise InvalidArgument("a scale needs one mean and one deviation for each feature")
        if self.feature_names and not size == len(feature_names) == len(set(feature_names)):
            raise InvalidArgument(f"a scale of {size} features needs as many distinct names")
        if not (np.isfinite([self.mean, self.deviation]).all() and (self.deviation > 0).all()):
            raise InvalidArgument("a scale needs finite means, and finite deviations above 0")
        self.mean.flags.writeable = self.deviation.flags.writeable = False
        #: The columns of a table with text or dates, which are stored as fields too; or none.
        self.fields = self._checked_fields()
        self._expansion = Expansion(self.encodings) if encodings else None
        #: The column that each feature comes from, before any map.
        self.sources = self._expansion.sources if self._expansion else np.arange(size)
        if encodings and not len(self.sources):
            raise InvalidArgument("no column can be a feature: each holds names or ids")
        if map and len(map.centre) != len(self.sources):
            raise InvalidArgument(f"the learned map does not have {len(self.sources)} features")
        #: The number of dimensions that are searched.
        self.searched_dim: int = map.matrix.shape[-1] if map else len(self.sources)
        #: Whether it only standardises, so that points have the size and precision of rows.
        self.is_plain = not (encodings or map)
        self._changes_nothing = not self.mean.any() and bool((self.deviation == 1).all())

    @classmethod
    def fit(cls, vectors: Any) -> "Scale":
        """The mean and standard deviation of each column. A constant column gets deviation 1.

        It takes a matrix, or a table as it is: with gaps, text, booleans and dates. A column of
        text that holds only ISO 8601 dates, as ``pandas.read_csv`` leaves them, counts as dates.
        """
        matrix = as_matrix(vectors, "vectors")
        matrix = matrix._replace(cells=tuple(map(_with_dates_read, matrix.cells)))
        for name, column in zip(matrix.names, matrix.cells, strict=False):
            if example := _unparsed_quantity(column):
                warnings.warn(
                    f"column {quoted(name)} is text, such as {quoted(example)}, so near values do "
                    "not count as alike; convert it to numbers or dates first",
                    stacklevel=2,
                )
        return cls.fit_pages([matrix])

    @classmethod
    def fit_pages(cls, pages: Iterable[Any], feature_names: Sequence[str] = ()) -> "Scale":
        """As ``fit``, for data that comes a few rows at a time. Here text is always text."""
        moments, surveys, rows = _Moments(), list[ColumnSurvey](), 0
        for page in pages:
            values, names, cells = matrix = as_matrix(page, "vectors")
            if not len(values):
                continue
            feature_names = feature_names or names
            width = len(cells) or values.shape[1]
            if rows and (width != len(moments.counts) or names not in ((), tuple(feature_names))):
                raise InvalidArgument("every page must have the same columns, in the same order")
            if cells:
                surveys = surveys or [ColumnSurvey(name, rows) for name in names]
                values = np.stack(list(map(codes_of, cells)), axis=1)
            if surveys:
                for survey, column in zip(surveys, cells_of(matrix), strict=True):
                    survey.add(column)
            moments.add(widened(values))
            rows += len(values)
        if not rows:
            raise InvalidArgument("a scale cannot be fitted on no rows")
        encodings = [survey.encoding(rows) for survey in surveys]
        if not surveys and (has_gaps := moments.counts < rows).any():
            encodings = [Encoding("float", gaps) for gaps in has_gaps.tolist()]
        return cls(*moments.result(), feature_names, encodings)

    @classmethod
    def identity(cls, dim: int, feature_names: Sequence[str] = ()) -> "Scale":
        """One that leaves rows as they are, to which a map can be added."""
        return cls(np.zeros(dim), np.ones(dim), feature_names)

    def with_map(self, map: LearnedMap | None) -> "Scale":
        """A copy that has this learned map, or none."""
        return Scale(self.mean, self.deviation, self.feature_names, self.encodings, map)

    def transform(self, rows: Any) -> Floats:
        """The points of any rows that a collection with this scale would take."""
        matrix = self.codes(as_matrix(rows, "rows"), "rows")
        dtype = widened(matrix.values[:0]).dtype
        return self.apply(conform(matrix, len(self.mean), dtype, self.feature_names, "rows"))

    def apply(self, vectors: Floats) -> Floats:
        """The points of stored vectors: at their own precision if it is plain, else in float32."""
        with np.errstate(over="ignore", invalid="ignore"):
            if self.is_plain:
                return self._standardised(vectors).astype(vectors.dtype, copy=False)
            points = np.empty((len(vectors), self.searched_dim), FLOAT32)
            step = max(_BLOCK // max(len(self.sources), len(self.mean)), 1)
            for start in range(0, len(vectors), step):
                block = vectors[start : start + step]
                features = block if self._changes_nothing else self._standardised(block)
                if self._expansion:
                    features = self._expansion.features(block, features)
                points[start : start + step] = self.map.apply(features) if self.map else features
            return points

    def cells(self, matrix: Matrix, what: str) -> dict[str, Column]:
        """The named columns of a table's rows, checked. One that gives no feature may be absent."""
        given = dict(zip(matrix.names, cells_of(matrix), strict=True))
        pairs = list(zip(self.feature_names, self.encodings, strict=True))
        feature_order(matrix.names, [n for n, own in pairs if own.is_used or n in given], what)
        cells = {}
        for name, encoding in pairs:
            column = given.get(name) or nulls(len(matrix.values))
            if column.type not in NUMBER_TYPES or encoding.type not in NUMBER_TYPES:
                column = cast_column(column, encoding.type, f"{what}[{quoted(name)}]")
            cells[name] = column
        return cells

    def codes(self, matrix: Matrix, what: str) -> Matrix:
        """Rows as numbers. Those without names are taken to be stored vectors already."""
        if not (self.fields and matrix.names):
            return as_numbers(matrix, bool(self.encodings), what)
        pairs = zip(self.cells(matrix, what).values(), self.encodings, strict=True)
        return Matrix(np.stack([codes_of(cells, own.categories) for cells, own in pairs], axis=1))

    def _standardised(self, vectors: Floats) -> Doubles:
        scaled: Doubles = vectors - self.mean
        scaled /= self.deviation
        return scaled

    def _checked_fields(self) -> dict[str, ColumnType]:
        if len(self.encodings) not in (0, len(self.mean)):
            raise InvalidArgument("a scale needs an encoding for each column, or none")
        for encoding in self.encodings:
            encoding.check()
        if all(encoding.type in NUMBER_TYPES for encoding in self.encodings):
            return {}
        if not self.feature_names:
            raise InvalidArgument("a table with text or dates needs names for its columns")
        limits.check("the number of columns beside text or dates", len(self.mean), limits.FIELDS)
        for name in {ID, LABEL} & {*self.feature_names}:
            raise InvalidArgument(f"a table cannot have a column {name!r}; pass that as {name}s")
        return {n: own.type for n, own in zip(self.feature_names, self.encodings, strict=True)}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Scale) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def __repr__(self) -> str:
        rest = "" if self.is_plain else f", searched_dim={self.searched_dim}"
        return f"Scale(mean={self.mean!r}, deviation={self.deviation!r}{rest})"

    def _identity(self) -> tuple[object, ...]:
        own = self.map
        map = own and (own.centre.tobytes(), own.matrix.tobytes(), own.metric, own.held_out)
        return (
            self.mean.tobytes(),
            self.deviation.tobytes(),
            self.feature_names,
            self.encodings,
            map,
        )


def _with_dates_read(column: Column) -> Column:
    if column.type == "string" and all(map(_ISO_DATE.match, column.filled)):
        with suppress(InvalidArgument):
            return cast_column(column, "timestamp", "a column")
    return column


def _unparsed_quantity(column: Column) -> str | None:
    """One of its cells, if it is text that mostly spells amounts or dates."""
    if column.type != "string":
        return None
    texts = column.filled
    sample = set(texts[:: len(texts) // _SAMPLED_TEXTS + 1])
    quantities = list(filter(_QUANTITY.fullmatch, sample))
    return min(quantities) if len(quantities) > max(_MANY_VALUES, len(sample) // 2) else None


class _Moments:
    """The mean and spread of each column over some pages, apart from its gaps."""

    def __init__(self) -> None:
        self.counts: Any = 0
        self._origin: Any = np.nan
        self._mean: Any = 0.0
        self._squares: Any = 0.0

    def add(self, values: Floats) -> None:
        is_gap = np.isnan(values)
        checked_lengths(np.where(is_gap, 0, values), "l2", "vectors")
        # Measured from its first value, a constant column is exactly 0.
        first = values[is_gap.argmin(axis=0), np.arange(values.shape[1])].astype(FLOAT64)
        self._origin = np.where(np.isnan(self._origin), first, self._origin)
        moved, counts = values - self._origin, len(values) - is_gap.sum(axis=0)
        moved[is_gap] = 0
        mean = moved.sum(axis=0) / counts.clip(1)
        moved -= mean
        moved[is_gap] = 0
        shift, share = mean - self._mean, counts / (self.counts + counts).clip(1)
        self._squares += np.einsum("ij,ij->j", moved, moved) + shift**2 * self.counts * share
        self._mean += shift * share
        self.counts += counts

    def result(self) -> tuple[Doubles, Doubles]:
        deviation = np.sqrt(self._squares / self.counts.clip(1))
        return np.nan_to_num(self._origin) + self._mean, np.where(deviation > 0, deviation, 1)
