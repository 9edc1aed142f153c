"""Estimators with the interface, ties and errors of scikit-learn's."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from numbers import Integral, Real
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from sklearn.base import BaseEstimator, ClassifierMixin, MultiOutputMixin, RegressorMixin
from sklearn.neighbors import NearestNeighbors
from sklearn.utils import check_scalar
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data

from nearkin.core.schema import MetricName
from nearkin.core.vectors import lengths
from nearkin_server.arrays import Doubles, Ints
from nearkin_server.estimators.finder import Finder
from nearkin_server.predict import evaluation, votes
from nearkin_server.predict.left_out import Candidates, Voters, first_of, leave_out
from nearkin_server.predict.votes import Vote
from nearkin_server.space.metrics import METRICS

_METRICS: dict[Any, MetricName] = {
    ("minkowski", 1): "l1",
    ("minkowski", 2): "l2",
    **dict.fromkeys(["euclidean", "l2"], "l2"),
    **dict.fromkeys(["manhattan", "cityblock", "l1"], "l1"),
    "cosine": "cosine",
}
_VOTES: dict[Any, Vote] = {None: "majority", "uniform": "majority", "distance": "weighted"}
_AUTO_SAMPLE = 10_000


class _KNeighbors(MultiOutputMixin, BaseEstimator, ABC):  # type: ignore[misc]
    """What the classifier and the regressor share: their parameters, and finding the voters."""

    def __init__(
        self,
        n_neighbors: int | str = 5,
        *,
        weights: str | Callable[[Doubles], Doubles] | None = "uniform",
        algorithm: str = "auto",
        leaf_size: int = 30,
        p: float = 2,
        metric: Any = "minkowski",
        metric_params: dict[str, Any] | None = None,
        n_jobs: int | None = None,
        recall: float | None = None,
    ) -> None:
        """The parameters are scikit-learn's, and two more things can be asked for.

        Args:
            n_neighbors: ``"auto"`` picks the best up to 64 by leave-one-out, as ``n_neighbors_``.
            recall: Search approximately, finding this share of the true neighbours.

        Euclidean, Manhattan and cosine distances on dense data use nearkin's index and every
        core. Anything else is searched by scikit-learn, and only then do ``algorithm``,
        ``leaf_size`` and ``n_jobs`` matter.
        """
        self.n_neighbors = n_neighbors
        self.weights = weights
        self.algorithm = algorithm
        self.leaf_size = leaf_size
        self.p = p
        self.metric = metric
        self.metric_params = metric_params
        self.n_jobs = n_jobs
        self.recall = recall

    def fit(self, X: Any, y: Any) -> Self:
        self._check_parameters()
        X, y = validate_data(self, X, y, accept_sparse="csr", multi_output=True, order="C")
        self._y = self._read_targets(y.toarray() if sparse.issparse(y) else y)
        self.n_samples_fit_ = X.shape[0]
        metric = self._own_metric(X)
        if metric:
            small = X.dtype == np.float32 or X.dtype.itemsize <= 2
            self._fit_X: Any = np.ascontiguousarray(X, np.float32 if small else np.float64)
            self._finder: Any = Finder(self._fit_X, metric, self.recall or 1)
            name = {"l2": "euclidean", "l1": "manhattan"}.get(metric, metric)
            self.effective_metric_ = name if self.metric == "minkowski" else self.metric
            self.effective_metric_params_ = {}
        else:
            names = ("algorithm", "leaf_size", "p", "metric", "metric_params", "n_jobs")
            self._fit_X = X
            self._finder = NearestNeighbors(**{name: getattr(self, name) for name in names}).fit(X)
            self.effective_metric_ = self._finder.effective_metric_
            self.effective_metric_params_ = self._finder.effective_metric_params_
        self.n_neighbors_ = self._best_k(metric) if self.n_neighbors == "auto" else self.n_neighbors
        return self

    def kneighbors(
        self, X: Any = None, n_neighbors: int | None = None, return_distance: bool = True
    ) -> Any:
        """Distances and row numbers, nearest first. Without X: each fitted row's, but itself."""
        check_is_fitted(self)
        k: Any = n_neighbors
        if k is None:
            k = self.n_neighbors_ if self.n_neighbors == "auto" else self.n_neighbors
        if not isinstance(k, Integral):
            raise TypeError(f"n_neighbors does not take {type(k)} value, enter integer value")
        if (k := int(k)) <= 0:
            raise ValueError(f"Expected n_neighbors > 0. Got {k}")
        is_own = X is None
        X = self._fit_X if is_own else validate_data(self, X, accept_sparse="csr", reset=False)
        if k + is_own > self.n_samples_fit_:
            raise ValueError(
                f"Expected n_neighbors {'<' if is_own else '<='} n_samples_fit, but n_neighbors = "
                f"{k}, n_samples_fit = {self.n_samples_fit_}, n_samples = {X.shape[0]}"
            )
        if sparse.issparse(X) and isinstance(self._finder, Finder):
            X = X.toarray()
        distances, rows = self._finder.kneighbors(X, k + is_own)
        if is_own:
            is_other = rows != np.arange(len(rows))[:, None]
            distances, rows = first_of(Voters(distances, rows), is_other, k)[0]
        return (distances, rows) if return_distance else rows

    def kneighbors_graph(
        self, X: Any = None, n_neighbors: int | None = None, mode: str = "connectivity"
    ) -> Any:
        if mode not in ("connectivity", "distance"):
            raise ValueError(f'mode must be "connectivity" or "distance", not {mode!r}')
        distances, rows = self.kneighbors(X, n_neighbors)
        cells = distances.ravel() if mode == "distance" else np.ones(rows.size)
        starts = np.arange(0, rows.size + 1, rows.shape[1])
        return sparse.csr_matrix((cells, rows.ravel(), starts), (len(rows), self.n_samples_fit_))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.input_tags.pairwise = tags.input_tags.positive_only = self.metric == "precomputed"
        tags.input_tags.allow_nan = False
        return tags

    @abstractmethod
    def _read_targets(self, y: NDArray[Any]) -> NDArray[Any]:
        """The targets, with one column for each output."""

    @abstractmethod
    def _losses(self, values: NDArray[Any], weights: Doubles, truth: NDArray[Any]) -> Any:
        """Each row's loss on one output, at each k."""

    def _check_parameters(self) -> None:
        if self.n_neighbors not in ("auto", None):
            check_scalar(self.n_neighbors, "n_neighbors", Integral, min_val=1)
        if self.recall is not None:
            check_scalar(
                self.recall, "recall", Real, min_val=0, max_val=1, include_boundaries="right"
            )
        if not callable(self.weights) and self.weights not in _VOTES:
            raise ValueError(f"weights must be 'uniform', 'distance' or callable: {self.weights!r}")
        if self.algorithm not in ("auto", "ball_tree", "kd_tree", "brute"):
            raise ValueError(f"algorithm {self.algorithm!r} is not one of scikit-learn's")

    def _own_metric(self, X: Any) -> MetricName | None:
        if sparse.issparse(X) or self.metric_params or not isinstance(self.metric, str):
            return None
        metric = _METRICS.get(("minkowski", self.p) if self.metric == "minkowski" else self.metric)
        has_zeros = metric and METRICS[metric].ignores_length and not lengths(X / 1).all()
        return None if has_zeros else metric

    def _weigh(self, distances: Doubles) -> Doubles:
        if callable(self.weights):
            return np.asarray(self.weights(distances), np.float64)
        return votes.weights(distances, _VOTES[self.weights])

    def _voters(self, X: Any) -> tuple[Doubles, list[NDArray[Any]]]:
        """The weights of each query's voters, and their values for each output."""
        distances, rows = self.kneighbors(X)
        return self._weigh(distances), [output[rows] for output in self._y.T]

    def _best_k(self, metric: MetricName | None) -> int:
        if metric is None:
            raise ValueError('n_neighbors="auto" needs dense data, and l2, l1 or cosine distance')
        sample = np.random.default_rng(0).permutation(self.n_samples_fit_)[:_AUTO_SAMPLE]
        queries = self._fit_X[sample]

        def search(some: Ints, width: int) -> Candidates:
            found = Voters(*self._finder.kneighbors(queries[some], min(width, self.n_samples_fit_)))
            is_self = found.values == sample[some, None]
            return Candidates(found, is_self, is_self | (found.distances <= METRICS[metric].zero))

        distances, rows = leave_out(search, queries, evaluation.LARGEST_K).non_duplicates
        if not rows.size:
            return 1
        weights = self._weigh(distances)
        weights = weights / weights.max(axis=1, keepdims=True)
        losses = sum(self._losses(y[rows], weights, y[sample, None]) for y in self._y.T)
        return evaluation.select(np.asarray(losses)[None]).k


class KNeighborsClassifier(ClassifierMixin, _KNeighbors):  # type: ignore[misc]
    """Classifies by a vote of the nearest rows. The smallest label wins a tie."""

    def predict(self, X: Any) -> NDArray[Any]:
        pairs = self._tallies(X)
        outputs = [classes.take(tally.winners) for classes, tally in pairs]
        return np.stack(outputs, axis=1) if self.outputs_2d_ else outputs[0]

    def predict_proba(self, X: Any) -> Any:
        tables = []
        for classes, tally in self._tallies(X):
            tables.append(table := np.zeros((len(tally.counts), len(classes))))
            table[np.repeat(np.arange(len(table)), tally.counts), tally.classes] = tally.shares
        return tables if self.outputs_2d_ else tables[0]

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def _tallies(self, X: Any) -> list[tuple[NDArray[Any], votes.Tally]]:
        weights, outputs = self._voters(X)
        if not weights.any(axis=1).all():
            raise ValueError("All neighbors of some sample is getting zero weights.")
        classes = self.classes_ if self.outputs_2d_ else [self.classes_]
        tallies = [votes.tally(output, weights, "smallest") for output in outputs]
        return list(zip(classes, tallies, strict=True))

    def _read_targets(self, y: NDArray[Any]) -> NDArray[Any]:
        self.outputs_2d_ = y.ndim == 2 and y.shape[1] > 1
        y = y if self.outputs_2d_ else column_or_1d(y, warn=True)
        check_classification_targets(y)
        outputs = [np.unique(output, return_inverse=True) for output in y.reshape(len(y), -1).T]
        self.classes_: Any = [own for own, _ in outputs] if self.outputs_2d_ else outputs[0][0]
        return np.stack([codes for _, codes in outputs], axis=1)

    def _losses(self, values: NDArray[Any], weights: Doubles, truth: NDArray[Any]) -> Any:
        return evaluation.running_winners(values, "smallest")(weights) != truth


class KNeighborsRegressor(RegressorMixin, _KNeighbors):  # type: ignore[misc]
    """Predicts the mean of the nearest rows' targets."""

    def predict(self, X: Any) -> Doubles:
        weights, outputs = self._voters(X)
        means = [votes.average(output, weights)[0] for output in outputs]
        return np.stack(means, axis=1) if self._outputs_2d else means[0]

    def _read_targets(self, y: NDArray[Any]) -> NDArray[Any]:
        self._outputs_2d = y.ndim == 2
        return y.reshape(len(y), -1).astype(np.float64)

    def _losses(self, values: NDArray[Any], weights: Doubles, truth: NDArray[Any]) -> Any:
        return np.square(evaluation.running_means(values)(weights) - truth)
