"""Columns of ids, labels and metadata, as the SDK and the server both hold them in flight."""

from nearkin.core.columns.casts import (
    cast_column,
    convert_column,
    convert_numbers,
    leaves_type_open,
    wider_type,
)
from nearkin.core.columns.checks import CellRefused, check_cells, check_ids
from nearkin.core.columns.column import (
    DTYPES,
    ID,
    ITEM_TYPES,
    LABEL,
    SCALAR_TYPES,
    Column,
    ColumnType,
    concatenate,
    join_columns,
    nulls,
    objects,
    with_nulls,
)
from nearkin.core.columns.reading import as_column, as_ids
from nearkin.core.columns.tables import as_columns, is_table

__all__ = [
    "DTYPES",
    "ID",
    "ITEM_TYPES",
    "LABEL",
    "SCALAR_TYPES",
    "CellRefused",
    "Column",
    "ColumnType",
    "as_column",
    "as_columns",
    "as_ids",
    "cast_column",
    "check_cells",
    "check_ids",
    "concatenate",
    "convert_column",
    "convert_numbers",
    "is_table",
    "join_columns",
    "leaves_type_open",
    "nulls",
    "objects",
    "wider_type",
    "with_nulls",
]
