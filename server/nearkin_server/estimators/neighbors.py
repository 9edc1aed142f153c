"""The estimators that predict, with the interface, ties and errors of scikit-learn's."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from sklearn import neighbors
from sklearn.base import is_classifier
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import (
    check_array,
    check_consistent_length,
    check_is_fitted,
    column_or_1d,
    validate_data,
)

from nearkin.core.columns import is_table
from nearkin.core.schema import MetricName
from nearkin_server.arrays import Doubles, Ints
from nearkin_server.estimators.base import OwnSearch
from nearkin_server.estimators.learned import LearnedSpace, learn_space
from nearkin_server.predict import evaluation, votes
from nearkin_server.predict.left_out import Candidates, Voters, leave_out
from nearkin_server.predict.votes import Vote

_VOTES: dict[Any, Vote] = {None: "majority", "uniform": "majority", "distance": "weighted"}
_AUTO_SAMPLE = 10_000


class _Predictor(OwnSearch, ABC):
    """What the classifier and the regressor share: their parameters, and the choice of k."""

    #: scikit-learn's: the targets, with each class as its number.
    _y: NDArray[Any]
    _space: LearnedSpace | None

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
        learn: bool = False,
    ) -> None:
        """The parameters are scikit-learn's, and three more things can be asked for.

        Args:
            n_neighbors: ``"auto"`` picks the best up to 64 by leave-one-out, as ``n_neighbors_``.
            recall: Search approximately, finding this share of the true neighbours.
            learn: Search a space that is learned from the targets, as ``Collection.learn`` does.
                ``X`` may then be a table with gaps, text and dates. ``learning_`` is the report.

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
        self.learn = learn

    def fit(self, X: Any, y: Any) -> Self:  # type: ignore[override]
        y = y.toarray() if sparse.issparse(y) else y
        self._space = None
        if self.learn:
            self._fit_learned(X, y)
        else:
            super().fit(X, y)
        self.n_neighbors_ = self._best_k() if self.n_neighbors == "auto" else self.n_neighbors
        return self

    def kneighbors_graph(
        self, X: Any = None, n_neighbors: int | None = None, mode: str = "connectivity"
    ) -> Any:
        check_is_fitted(self)
        k = self._default_k() if n_neighbors is None else n_neighbors
        return super().kneighbors_graph(X, k, mode)  # type: ignore[misc]

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()  # type: ignore[misc]
        if self.learn:
            tags.input_tags.allow_nan, tags.input_tags.sparse = True, False
            tags.target_tags.multi_output = False
            if tags.classifier_tags:
                tags.classifier_tags.multi_label = False
        return tags

    def _fit_learned(self, X: Any, y: Any) -> None:
        if (metric := self._own_metric(X)) is None:
            raise ValueError("learn=True needs l2, l1 or cosine distance, and takes no sparse data")
        X = _table_or_array(X)
        y = check_array(column_or_1d(y, warn=True), ensure_2d=False, dtype=None, input_name="y")
        check_consistent_length(X, y)
        if is_classifier(self):
            check_classification_targets(y)
        self._space = learn_space(X, y, "classify" if is_classifier(self) else "regress", metric)
        super().fit(self._space.scale.transform(X), y)
        validate_data(self, X, skip_check_array=True)  # The features are those of X, not the map's.
        self.scale_, self.learning_ = self._space.scale, self._space.report

    def _checked_queries(self, X: Any) -> Any:
        if self._space is None:
            return super()._checked_queries(X)
        X = validate_data(self, _table_or_array(X), reset=False, skip_check_array=True)
        return self._space.scale.transform(X)

    def _own_metric(self, X: Any) -> MetricName | None:
        return "l2" if self._space and self._space.scale.map else super()._own_metric(X)

    @abstractmethod
    def _losses(self, values: NDArray[Any], weights: Doubles, truth: NDArray[Any]) -> Any:
        """Each row's loss on one output, at each k."""

    def _default_k(self) -> Any:
        return self.n_neighbors_ if self.n_neighbors == "auto" else self.n_neighbors

    def _parameters_for_base(self, X: Any) -> dict[str, Any]:
        changes = super()._parameters_for_base(X)
        if self._space and self._space.scale.map:
            changes["metric"] = "euclidean"
        return changes | {"n_neighbors": 1} if self.n_neighbors == "auto" else changes

    def _outputs(self) -> NDArray[Any]:
        """The targets, with one row for each output."""
        return np.reshape(self._y, (len(self._y), -1)).T

    def _weigh(self, distances: Doubles) -> Doubles:
        if callable(self.weights):
            return np.asarray(self.weights(distances), np.float64)
        return votes.weights(distances, _VOTES[self.weights])

    def _best_k(self) -> int:
        if (finder := self._finder) is None:
            raise ValueError('n_neighbors="auto" needs dense data, and l2, l1 or cosine distance')
        sample = np.random.default_rng(0).permutation(self.n_samples_fit_)
        if self._space:  # A map flatters the rows that it was fitted on.
            sample = self._space.unseen
        sample = sample[:_AUTO_SAMPLE]
        queries = finder.rows[sample]

        def search(some: Ints, width: int) -> Candidates:
            found = Voters(*finder.kneighbors(queries[some], min(width, self.n_samples_fit_)))
            is_self = found.values == sample[some, None]
            return Candidates(found, is_self, is_self | (found.distances <= finder.zero))

        distances, rows = leave_out(search, queries, evaluation.LARGEST_K).non_duplicates
        if not rows.size:
            return 1
        weights = self._weigh(distances)
        weights = weights / weights.max(axis=1, keepdims=True)
        losses = sum(self._losses(y[rows], weights, y[sample, None]) for y in self._outputs())
        return evaluation.select(np.asarray(losses)[None]).k


class KNeighborsClassifier(_Predictor, neighbors.KNeighborsClassifier):  # type: ignore[misc]
    """Classifies by a vote of the nearest rows. The smallest label wins a tie."""

    def predict(self, X: Any) -> NDArray[Any]:
        pairs = self._tallies(X)
        outputs = [classes.take(tally.winners) for classes, tally in pairs]
        return np.stack(outputs, axis=1) if self.outputs_2d_ else outputs[0]

    def predict_proba(self, X: Any) -> Any:
        tables = []
        for classes, tally in self._tallies(X):
            tables.append(table := np.zeros((len(tally.counts), len(classes))))
            table[tally.queries, tally.classes] = tally.shares
        return tables if self.outputs_2d_ else tables[0]

    def _tallies(self, X: Any) -> list[tuple[NDArray[Any], votes.Tally]]:
        distances, rows = self.kneighbors(X)
        weights = self._weigh(distances)
        if not weights.any(axis=1).all():
            raise ValueError(
                "All neighbors of some sample is getting zero weights. Please modify 'weights' "
                "to avoid this case if you are using a user-defined function."
            )
        classes = self.classes_ if self.outputs_2d_ else [self.classes_]
        tallies = [votes.tally(output[rows], weights, "smallest") for output in self._outputs()]
        return list(zip(classes, tallies, strict=True))

    def _losses(self, values: NDArray[Any], weights: Doubles, truth: NDArray[Any]) -> Any:
        return evaluation.running_winners(values, "smallest")(weights) != truth


class KNeighborsRegressor(_Predictor, neighbors.KNeighborsRegressor):  # type: ignore[misc]
    """Predicts the mean of the nearest rows' targets."""

    def _losses(self, values: NDArray[Any], weights: Doubles, truth: NDArray[Any]) -> Any:
        means = evaluation.running_means(values.astype(np.float64))(weights)
        return np.square(means - truth.astype(np.float64))


def _table_or_array(X: Any) -> Any:
    return X if is_table(X) else check_array(X, ensure_all_finite="allow-nan")
