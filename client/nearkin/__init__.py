"""nearkin: a nearest-neighbour service that searches, recommends and predicts."""

from nearkin.async_client import AsyncClient, AsyncCollection
from nearkin.client import Client, Collection, open
from nearkin.core.expressions import Filter, col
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
from nearkin.reports import Audit, Evaluation
from nearkin.results import Classification, CollectionInfo, Hits, Neighbor, Regression, Rows
from nearkin.scale import Scale

__version__ = "0.1.0"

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
    "FailedPrecondition",
    "Filter",
    "Hits",
    "InvalidArgument",
    "NearkinError",
    "Neighbor",
    "NotFound",
    "PermissionDenied",
    "Regression",
    "ResourceExhausted",
    "Rows",
    "Scale",
    "Unauthenticated",
    "Unavailable",
    "col",
    "open",
]
