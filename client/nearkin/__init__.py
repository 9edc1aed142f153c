"""nearkin: a nearest-neighbour service that searches, recommends and predicts."""

from nearkin.async_client import AsyncClient, AsyncCollection
from nearkin.client import Client, Collection, open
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
from nearkin.filters import Filter, col
from nearkin.results import Classification, CollectionInfo, Hits, Neighbor, Regression, Rows

__version__ = "0.1.0"

__all__ = [
    "AlreadyExists",
    "AsyncClient",
    "AsyncCollection",
    "Classification",
    "Client",
    "Collection",
    "CollectionInfo",
    "DataLoss",
    "DeadlineExceeded",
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
    "Unauthenticated",
    "Unavailable",
    "col",
    "open",
]
