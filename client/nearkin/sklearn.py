"""Stand-ins for scikit-learn's k-nearest-neighbour estimators, which run in this process."""

try:
    from nearkin_server.estimators.neighbors import KNeighborsClassifier, KNeighborsRegressor
    from nearkin_server.estimators.unsupervised import KNeighborsTransformer, NearestNeighbors
except ModuleNotFoundError as error:
    raise ImportError(
        "nearkin.sklearn needs the full nearkin package, not nearkin-client"
    ) from error

__all__ = [
    "KNeighborsClassifier",
    "KNeighborsRegressor",
    "KNeighborsTransformer",
    "NearestNeighbors",
]
