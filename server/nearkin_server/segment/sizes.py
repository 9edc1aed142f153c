"""The size of a reply: its text in UTF-8, and a few bytes for each cell and each item of a list."""

from collections.abc import Iterable, Mapping
from itertools import chain

from nearkin.core import limits
from nearkin.core.columns import Column, ColumnType
from nearkin.core.schema import Batch, Schema
from nearkin.errors import ResourceExhausted
from nearkin_server.storage.column_types import COLUMN_TYPES

CELL_BYTES = 8


def text_names(names: Iterable[str], types: Mapping[str, ColumnType]) -> list[str]:
    return [name for name in names if COLUMN_TYPES[types.get(name, "null")].is_text]


def bytes_in(columns: Mapping[str, Column]) -> int:
    """The size of columns that have been read."""
    size = 0
    for column in columns.values():
        size += CELL_BYTES * column.size
        if (stored := COLUMN_TYPES[column.type]).is_text:
            texts = column.filled.tolist()
            if stored.is_list:
                texts = list(chain.from_iterable(texts))
                size += CELL_BYTES * len(texts)
            if column.type != "int_list":
                size += sum(map(len, map(str.encode, texts)))
    return size


def batch_bytes(batch: Batch) -> int:
    size, matrix = bytes_in(batch.columns), batch.matrix
    if matrix and matrix.cells:
        size += int(matrix.row_bytes().sum())
    return size + (matrix.values.nbytes if matrix else 0)


def check_points(schema: Schema, rows: int) -> None:
    """A few bytes of a table's cells can become many features, so a request's size is no bound."""
    size = rows * schema.settings.point_format.row_bytes
    limits.check("the number of bytes that the rows are encoded to", size, limits.REPLY_BYTES)


def check_reply(size: int, shards: int = 1) -> None:
    """Refuse a reply that is too large. Each of several shards may send one as large as this."""
    # Even with very many shards, each may send as much as a request can hold.
    most = max(limits.REPLY_BYTES // shards, min(limits.MESSAGE_BYTES, limits.REPLY_BYTES))
    if size > most:
        each = f" for each of {shards} shards" if shards > 1 else ""
        raise ResourceExhausted(
            f"the reply would have {size:,} bytes, above the limit of {most:,}{each}; "
            "ask for fewer rows or fields"
        )
