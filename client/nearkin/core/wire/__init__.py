"""Columns, vectors, filters and enums to protobuf and back, for the SDK and the server alike.

Writers fill a message that is already in place, since protobuf copies one that is assigned.
"""

from nearkin.core.wire.columns import (
    TYPE_NUMBERS,
    read_column,
    read_columns,
    read_values,
    write_array,
    write_column,
    write_columns,
)
from nearkin.core.wire.enums import (
    COLUMN_TYPE,
    DTYPE,
    INDEX,
    METRIC,
    MISSING,
    OPERATOR,
    STRATEGY,
    TASK,
    TIES,
    VOTE,
    Enum,
)
from nearkin.core.wire.expressions import read_filter, write_filter
from nearkin.core.wire.fields import optional
from nearkin.core.wire.scale import write_scale
from nearkin.core.wire.schema import (
    read_schema,
    read_settings,
    read_types,
    write_schema,
    write_settings,
)
from nearkin.core.wire.vectors import is_packed, read_batch, read_matrix, write_batch, write_matrix

__all__ = [
    "COLUMN_TYPE",
    "DTYPE",
    "INDEX",
    "METRIC",
    "MISSING",
    "OPERATOR",
    "STRATEGY",
    "TASK",
    "TIES",
    "TYPE_NUMBERS",
    "VOTE",
    "Enum",
    "is_packed",
    "optional",
    "read_batch",
    "read_column",
    "read_columns",
    "read_filter",
    "read_matrix",
    "read_schema",
    "read_settings",
    "read_types",
    "read_values",
    "write_array",
    "write_batch",
    "write_column",
    "write_columns",
    "write_filter",
    "write_matrix",
    "write_scale",
    "write_schema",
    "write_settings",
]
