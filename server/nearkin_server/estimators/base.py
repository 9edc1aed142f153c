"""What puts nearkin's search into one of scikit-learn's estimators."""

from numbers import Integral, Real
from typing import Any, Self

import numpy as np
from scipy import sparse
from sklearn.utils import check_scalar
from sklearn.utils.validation import check_is_fitted, validate_data

from nearkin.core.schema import MetricName
from nearkin.core.vectors import Floats, lengths
from nearkin_server.estimators.finder import Finder
from nearkin_server.predict.left_out import Voters, first_of
from nearkin_server.space.metrics import METRICS

_METRICS: dict[str, MetricName] = {
    **dict.fromkeys(["euclidean", "l2"], "l2"),
    **dict.fromkeys(["manhattan", "cityblock", "l1"], "l1"),
    "cosine": "cosine",
}


class OwnSearch:
    """A mixin that goes before a class of `sklearn.neighbors`, and takes over its `kneighbors`.

    That class still checks the parameters and the input, so they mean what they mean there. It
    also searches whatever nearkin has no index for: sparse rows, other metrics, a tree as input.
    """

    # These are scikit-learn's parameters and attributes, apart from `recall`.
    algorithm: str
    metric: Any
    metric_params: dict[str, Any] | None
    n_neighbors: Any
    p: float | None
    recall: float | None
    effective_metric_: Any
    n_samples_fit_: int
    _fit_X: Any
    _tree: Any

    def fit(self, X: Any, y: Any = None) -> Self:
        if self.recall is not None:
            check_scalar(
                self.recall, "recall", Real, min_val=0, max_val=1, include_boundaries="right"
            )
        changes = self._parameters_for_base(X)
        asked = {name: getattr(self, name) for name in changes}
        vars(self).update(changes)
        try:
            super().fit(X, y)  # type: ignore[misc]
        finally:
            vars(self).update(asked)
        self._finder: Finder | None = None
        metric = self._own_metric(self._fit_X)
        if metric and self._tree is None:
            rows = _as_floats(self._fit_X)
            if not METRICS[metric].ignores_length or lengths(rows).all():
                self._finder = Finder(rows, metric, self.recall or 1)
        return self

    def kneighbors(
        self, X: Any = None, n_neighbors: int | None = None, return_distance: bool = True
    ) -> Any:
        """Distances and row numbers, nearest first. Without X: each fitted row's, but itself."""
        check_is_fitted(self)
        k = self._default_k() if n_neighbors is None else n_neighbors
        is_own = X is None
        is_valid = isinstance(k, Integral) and 0 < int(k) <= self.n_samples_fit_ - is_own
        if self._finder is None or not is_valid:  # scikit-learn words the error
            return super().kneighbors(X, k, return_distance)  # type: ignore[misc]
        X = self._fit_X if is_own else self._checked_queries(X)
        queries = _as_floats(X.toarray() if sparse.issparse(X) else X)
        distances, rows = self._finder.kneighbors(queries, int(k) + is_own)
        if is_own:
            is_other = rows != np.arange(len(rows))[:, None]
            # A row with more than k copies may not find itself. scikit-learn then drops the first.
            is_other[is_other.all(axis=1), 0] = False
            distances, rows = first_of(Voters(distances, rows), is_other, int(k))[0]
        if not return_distance:
            return rows
        # Of these metrics, scikit-learn gives only the cosine at the precision of its input.
        if self.metric == "cosine" and X.dtype == self._fit_X.dtype == np.float32:
            return distances.astype(np.float32), rows
        return distances, rows

    def _checked_queries(self, X: Any) -> Any:
        return validate_data(self, X, accept_sparse="csr", reset=False)

    def _default_k(self) -> Any:
        return self.n_neighbors

    def _parameters_for_base(self, X: Any) -> dict[str, Any]:
        """The parameters that scikit-learn's `fit` sees in place of the user's."""
        builds_a_tree = self.algorithm in ("auto", "ball_tree", "kd_tree")
        return {"algorithm": "brute"} if builds_a_tree and self._own_metric(X) else {}

    def _own_metric(self, X: Any) -> MetricName | None:
        if sparse.issparse(X) or self.metric_params or not isinstance(self.metric, str):
            return None
        if self.metric == "minkowski":
            return "l1" if self.p == 1 else "l2" if self.p == 2 else None
        return _METRICS.get(self.metric)


def _as_floats(X: Any) -> Floats:
    X = np.asarray(X)
    is_small = X.dtype == np.float32 or X.dtype.itemsize <= 2
    return np.ascontiguousarray(X, np.float32 if is_small else np.float64)
