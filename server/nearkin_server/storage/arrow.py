"""Columns to Arrow and back."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nearkin.core.columns import (
    DTYPES,
    Column,
    ColumnType,
    check_cells,
    convert_column,
    nulls,
    objects,
)
from nearkin_server.storage.column_types import COLUMN_TYPES

ARROW_TYPES = {type: stored.arrow for type, stored in COLUMN_TYPES.items()}
_BY_ARROW_TYPE = {arrow: type for type, arrow in ARROW_TYPES.items()}


def type_of(array: Any) -> ColumnType:
    return _BY_ARROW_TYPE[array.type]


def to_arrow(column: Column) -> Any:
    type, values, present = column
    if type == "null":
        return pa.nulls(len(values))
    mask = None if present is None else ~present
    return pa.array(values, ARROW_TYPES[type], mask=mask, from_pandas=False)


def from_arrow(array: Any) -> Column:
    type = type_of(array)
    if type == "null":
        return nulls(len(array))
    present = array.is_valid().to_numpy(zero_copy_only=False) if array.null_count else None
    if type == "json":
        array = array.view(pa.large_string())
    elif type == "timestamp":
        array = array.view(pa.int64())
    if type in ("string", "json"):
        return Column(type, array.to_numpy(zero_copy_only=False), present)
    if DTYPES[type].kind == "O":
        return Column(type, objects(array.to_pylist()), present)
    if present is not None:
        array = array.fill_null(np.zeros((), DTYPES[type]).item())
    return Column(type, array.to_numpy(zero_copy_only=False), present)


def converted(column: Column, type: ColumnType, name: str) -> Column:
    """As `convert_column`, but Arrow reads the usual spellings of a time, many times faster."""
    is_time = (column.type, type) == ("string", "timestamp")
    if is_time and (times := _read_times(to_arrow(column))) is not None:
        return check_cells(from_arrow(times), name)
    return convert_column(column, type, name)


def _read_times(texts: Any) -> Any:
    """The times that Arrow reads, or None. It must take no text that Python refuses, or a cell
    that passed a check among some rows could fail to convert among others."""
    if pc.any(pc.starts_with(texts, "0000")).as_py():  # Python has no such year.
        return None
    for zone in (None, "UTC"):  # Arrow needs either all of them to have a zone, or none.
        with suppress(pa.ArrowInvalid):
            # It is slow to fail on many cells, so the first shows which to try.
            texts.drop_null()[:1].cast(pa.timestamp("us", zone))
            return texts.cast(pa.timestamp("us", zone)).view(ARROW_TYPES["timestamp"])
    return None


def serialise(arrays: Mapping[str, Any], note: str = "") -> Any:
    """Arrays of one length, and a note, as a buffer."""
    batch = pa.record_batch(list(arrays.values()), names=list(arrays), metadata={"note": note})
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema) as writer:
        writer.write_batch(batch)
    return sink.getvalue()


def deserialise(data: Any) -> tuple[dict[str, Any], str]:
    """The arrays, which are views of `data`, and the note."""
    batch = pa.ipc.open_stream(data).read_next_batch()
    arrays = dict(zip(batch.schema.names, batch.columns, strict=True))
    return arrays, batch.schema.metadata[b"note"].decode()
