"""How the server holds each type of column. A new type is a new row of `COLUMN_TYPES`."""

from typing import Any, NamedTuple

import pyarrow as pa

from nearkin.core.columns import ColumnType


class StoredType(NamedTuple):
    """What storage and segments need to know of one type of column."""

    #: Its type in segment files and in the log. No two types may have the same.
    arrow: Any
    #: Whether its cells vary in size, as text does, and so must be sized before they are read.
    is_text: bool = False
    #: Whether each cell has any number of items.
    is_list: bool = False

    @property
    def is_plain_text(self) -> bool:
        """Whether each cell is one run of bytes."""
        return self.is_text and not self.is_list


COLUMN_TYPES: dict[ColumnType, StoredType] = {
    "null": StoredType(pa.null()),
    "int": StoredType(pa.int64()),
    "float": StoredType(pa.float64()),
    "bool": StoredType(pa.bool_()),
    "string": StoredType(pa.large_string(), is_text=True),
    "list": StoredType(pa.large_list(pa.large_string()), is_text=True, is_list=True),
    "int_list": StoredType(pa.large_list(pa.int64()), is_text=True, is_list=True),
    "timestamp": StoredType(pa.timestamp("us", "UTC")),
    # Its text in UTF-8. Arrow's own JSON type is an extension, which few of its kernels take.
    "json": StoredType(pa.large_binary(), is_text=True),
}
