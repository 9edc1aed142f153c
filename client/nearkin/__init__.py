"""nearkin: a nearest-neighbour service that searches, recommends and predicts."""

from nearkin.async_client import AsyncClient, AsyncCollection
from nearkin.client import Client, Collection, open
from nearkin.core.expressions import Expression, Filter, col, km_from
from nearkin.core.version import __version__
from nearkin.errors import (
    AlreadyExists,
    DataLoss,
    DeadlineExceeded,
    FailedPrecondition,
    InvalidArgument,
    NearkinError,
    NotFound,
    PermissionDenied,
    ResourceExhausted,
    Unauthenticated,
    Unavailable,
)
from nearkin.reports import Audit, Evaluation, Learning
from nearkin.results import Classification, CollectionInfo, Hits, Neighbor, Regression, Row, Rows
from nearkin.scale import Scale

__all__ = [
    "AlreadyExists",
    "AsyncClient",
    "AsyncCollection",
    "Audit",
    "Classification",
    "Client",
    "Collection",
    "CollectionInfo",
    "DataLoss",
    "DeadlineExceeded",
    "Evaluation",
    "Expression",
    "FailedPrecondition",
    "Filter",
    "Hits",
    "InvalidArgument",
    "Learning",
    "NearkinError",
    "Neighbor",
    "NotFound",
    "PermissionDenied",
    "Regression",
    "ResourceExhausted",
    "Row",
    "Rows",
    "Scale",
    "Unauthenticated",
    "Unavailable",
    "__version__",
    "col",
    "km_from",
    "open",
]
