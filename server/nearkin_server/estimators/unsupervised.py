"""The estimators that only find neighbours."""

from functools import cached_property
from typing import Any, Self

from sklearn.neighbors import KNeighborsTransformer as BaseTransformer
from sklearn.neighbors import NearestNeighbors as BaseNeighbors
from sklearn.utils.validation import check_is_fitted

from nearkin_server.estimators.base import OwnSearch


class NearestNeighbors(OwnSearch, BaseNeighbors):  # type: ignore[misc]
    """Finds the nearest fitted rows. Searches by radius are exact, and are scikit-learn's."""

    def __init__(
        self,
        *,
        n_neighbors: int = 5,
        radius: float = 1.0,
        algorithm: str = "auto",
        leaf_size: int = 30,
        metric: Any = "minkowski",
        p: float = 2,
        metric_params: dict[str, Any] | None = None,
        n_jobs: int | None = None,
        recall: float | None = None,
    ) -> None:
        """The parameters are scikit-learn's, and ``recall`` makes the search approximate."""
        self.n_neighbors = n_neighbors
        self.radius = radius
        self.algorithm = algorithm
        self.leaf_size = leaf_size
        self.metric = metric
        self.p = p
        self.metric_params = metric_params
        self.n_jobs = n_jobs
        self.recall = recall

    def fit(self, X: Any, y: Any = None) -> Self:
        self.__dict__.pop("_by_radius", None)
        return super().fit(X, y)

    def radius_neighbors(
        self,
        X: Any = None,
        radius: float | None = None,
        return_distance: bool = True,
        sort_results: bool = False,
    ) -> Any:
        check_is_fitted(self)
        searcher: Any = super() if self._finder is None else self._by_radius
        radius = self.radius if radius is None else radius
        return searcher.radius_neighbors(X, radius, return_distance, sort_results)

    @cached_property
    def _by_radius(self) -> Any:
        """scikit-learn's own, with the tree that `fit` spared those who never search by radius."""
        parameters = self.get_params()
        del parameters["recall"]
        peer = BaseNeighbors(**parameters).fit(self._fit_X)
        if hasattr(self, "feature_names_in_"):
            peer.feature_names_in_ = self.feature_names_in_
        return peer


class KNeighborsTransformer(OwnSearch, BaseTransformer):  # type: ignore[misc]
    """Turns rows into their sparse graph of neighbours, for a step with metric="precomputed"."""

    def __init__(
        self,
        *,
        mode: str = "distance",
        n_neighbors: int = 5,
        algorithm: str = "auto",
        leaf_size: int = 30,
        metric: Any = "minkowski",
        p: float = 2,
        metric_params: dict[str, Any] | None = None,
        n_jobs: int | None = None,
        recall: float | None = None,
    ) -> None:
        """The parameters are scikit-learn's, and ``recall`` makes the search approximate."""
        self.mode = mode
        self.n_neighbors = n_neighbors
        self.algorithm = algorithm
        self.leaf_size = leaf_size
        self.metric = metric
        self.p = p
        self.metric_params = metric_params
        self.n_jobs = n_jobs
        self.recall = recall
