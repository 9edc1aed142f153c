"""Giving a stored column another type."""

import numpy as np
import pyarrow as pa

from nearkin.core.columns import ColumnType
from nearkin_server.arrays import Mask
from nearkin_server.segment.columns import StoredColumn
from nearkin_server.storage.arrow import converted, to_arrow

#: Cells are converted this many at a time, so that few of them are Python objects at once.
CONVERTED_ROWS = 1 << 14


def retyped(column: StoredColumn, type: ColumnType, live: Mask | None) -> StoredColumn:
    """The column in this type. Only live rows were checked to convert, so the others get nulls."""
    if column.type == type:
        return column
    size, parts = column.layers[0].size, []
    for start in range(0, size, CONVERTED_ROWS):
        rows = np.arange(start, min(start + CONVERTED_ROWS, size))
        cells = column.take(rows)
        if live is not None:
            cells = cells._replace(present=cells.has_value & live[rows])
        parts.append(to_arrow(converted(cells, type, "a stored column")))
    return StoredColumn.of(pa.concat_arrays(parts))
