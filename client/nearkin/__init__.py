"""nearkin: a nearest-neighbour service that searches, recommends and predicts."""

import importlib
from typing import TYPE_CHECKING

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

if TYPE_CHECKING:
    from nearkin.async_client import AsyncClient, AsyncCollection
else:
    # These are loaded on first use, so that a program that only blocks never imports asyncio.
    def __getattr__(name):
        if name in ("AsyncClient", "AsyncCollection"):
            return getattr(importlib.import_module("nearkin.async_client"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__():
        return sorted({*globals(), *__all__})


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
