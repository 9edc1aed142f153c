"""What calls return: NumPy arrays, with row objects and tables on demand.

A column that has nulls comes as an array of objects, with None for each. Timestamps always come
as `datetime64` in UTC, with NaT for a null.
"""

from nearkin.results.hits import Hits, Neighbor
from nearkin.results.info import CollectionInfo
from nearkin.results.predictions import Classification, Prediction, Regression
from nearkin.results.rows import Row, Rows

__all__ = [
    "Classification",
    "CollectionInfo",
    "Hits",
    "Neighbor",
    "Prediction",
    "Regression",
    "Row",
    "Rows",
]
