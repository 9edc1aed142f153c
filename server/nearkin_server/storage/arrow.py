"""Columns to Arrow and back."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import pyarrow as pa

from nearkin.core.columns import (
    DTYPES,
    Column,
    ColumnType,
    nulls,
    objects,
)
from nearkin_server.arrays import Ints, Mask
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


def to_mask(verdicts: Any) -> Mask:
    """Where an array of booleans is true, in a tenth of the time that Arrow takes to say."""
    if not len(verdicts):
        return np.zeros(0, bool)
    verdicts = verdicts.fill_null(False) if verdicts.null_count else verdicts
    bits, end = np.frombuffer(verdicts.buffers()[1], np.uint8), verdicts.offset + len(verdicts)
    return np.unpackbits(bits, count=end, bitorder="little")[verdicts.offset :].view(bool)


def from_mask(mask: Mask) -> Any:
    bits = pa.py_buffer(np.packbits(mask, bitorder="little"))
    return pa.Array.from_buffers(pa.bool_(), len(mask), [None, bits])


def offsets(array: Any) -> Ints:
    """Where each value of a text or list array starts, and where the last one ends."""
    if not len(array):
        return np.zeros(1, np.int64)
    return np.frombuffer(array.buffers()[1], np.int64, len(array) + 1, 8 * array.offset)


def serialise(arrays: Mapping[str, Any], note: str = "") -> Any:
    """Arrays of one length, and a note, as a buffer."""
    _write(sink := pa.BufferOutputStream(), arrays, note)
    return sink.getvalue()


def pieces(arrays: Mapping[str, Any]) -> list[Any]:
    """What `serialise` would give, as several buffers, so that the arrays are not copied."""
    written: list[Any] = []
    _write(SimpleNamespace(write=written.append, closed=False), arrays, "")
    return written


def _write(sink: Any, arrays: Mapping[str, Any], note: str) -> None:
    batch = pa.record_batch(list(arrays.values()), names=list(arrays), metadata={"note": note})
    with pa.ipc.new_stream(sink, batch.schema) as writer:
        writer.write_batch(batch)


def deserialise(data: Any) -> tuple[dict[str, Any], str]:
    """The arrays, which are views of `data`, and the note."""
    batch = pa.ipc.open_stream(data).read_next_batch()
    arrays = dict(zip(batch.schema.names, batch.columns, strict=True))
    return arrays, batch.schema.metadata[b"note"].decode()
