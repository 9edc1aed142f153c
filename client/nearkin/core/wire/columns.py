"""Columns, alone and by name."""

from collections.abc import Mapping
from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray

from nearkin.core import limits
from nearkin.core.columns import (
    DTYPES,
    ID,
    ITEM_TYPES,
    LABEL,
    Column,
    ColumnType,
    cast_column,
    json_text,
    nulls,
    objects,
    timestamps,
    with_nulls,
)
from nearkin.core.columns.checks import map_cells
from nearkin.core.schema import check_field_name
from nearkin.core.wire.enums import COLUMN_TYPE
from nearkin.core.wire.fields import as_array, extend
from nearkin.errors import InvalidArgument
from nearkin.v1 import data_pb2

TYPE_NUMBERS: dict[ColumnType, Any] = {
    type: COLUMN_TYPE.number(None if type == "null" else type) for type in get_args(ColumnType)
}
_PACKABLE: dict[int, ColumnType] = {TYPE_NUMBERS[t]: t for t in DTYPES if DTYPES[t].kind != "O"}
_NUMBER_DTYPES = {number: DTYPES[type] for number, type in _PACKABLE.items() if type != "bool"}
_ARRAY_TYPES: dict[str, ColumnType] = {"i": "int", "f": "float", "b": "bool"}
_PLAIN_FIELDS: dict[ColumnType, str] = {type: f"{type}s" for type in DTYPES if type != "null"}
_PLAIN_FIELDS["json"] = "json_texts"


def write_column(message: data_pb2.Column, column: Column, packed: bool = True) -> None:
    type, values, present = column
    message.type = number = TYPE_NUMBERS[type]
    if present is not None and not present.all():
        extend(message.present, present)
        values = values[present]
    if packed and number in _PACKABLE:
        message.packed = values.tobytes()
    elif type == "list":
        message.lists.extend([data_pb2.StringList(items=items) for items in values])
    elif type == "int_list":
        message.int_lists.extend([data_pb2.IntList(items=items) for items in values])
    elif type == "timestamp":
        extend(message.timestamps, timestamps.to_texts(values))
    elif type != "null":
        extend(getattr(message, _PLAIN_FIELDS[type]), values)


def write_array(message: data_pb2.Column, array: NDArray[Any], packed: bool = True) -> None:
    """Write int64, float64 or boolean numbers, of any shape, as a column without nulls."""
    type = _ARRAY_TYPES[array.dtype.kind]
    if packed:
        message.type, message.packed = TYPE_NUMBERS[type], array.tobytes()
    else:
        write_column(message, Column(type, array.ravel()), packed)


def read_column(message: data_pb2.Column) -> Column:
    packed = message.packed
    if packed:
        type = _PACKABLE.get(message.type)
        if type is None or len(packed) % DTYPES[type].itemsize:
            raise InvalidArgument("a packed column needs a type that fits its number of bytes")
        values: NDArray[Any]
        if type == "bool":
            values = np.frombuffer(packed, np.uint8) != 0
        else:
            values = np.frombuffer(bytearray(packed), DTYPES[type])  # so that it is writable
    else:
        type, values = _read_plain(message)
        if message.jsons:
            return _read_json_values(message)
    if not message.present:
        return Column(type, values)
    return _with_gaps(message, type, values)


def _with_gaps(message: data_pb2.Column, type: ColumnType, values: NDArray[Any]) -> Column:
    present = as_array(message.present, np.dtype(bool))
    if present.sum() != len(values):
        raise InvalidArgument(
            f"a column marks {present.sum()} cells as present, but has {len(values)} values"
        )
    return with_nulls(type, values, present)


def read_values(message: data_pb2.Column) -> NDArray[Any]:
    """The values of a column in a response that cannot have nulls."""
    if (packed := message.packed) and (dtype := _NUMBER_DTYPES.get(message.type)) is not None:
        return np.frombuffer(bytearray(packed), dtype)
    return read_column(message).values


def _read_plain(message: data_pb2.Column) -> tuple[ColumnType, NDArray[Any]]:
    stated = COLUMN_TYPE.name(message.type)
    used = [type for type, field in _PLAIN_FIELDS.items() if getattr(message, field)]
    if message.jsons:
        used.append("json")
    type = stated or (used[0] if used else "null")
    if used and used != [type]:
        raise InvalidArgument(f"a column of {type} values also has {used[-1]} or other values")
    if not used:
        return type, nulls(0, type).values
    cells = getattr(message, _PLAIN_FIELDS[type])
    if type in ITEM_TYPES:
        return type, objects(cell.items[:] for cell in cells)
    if type == "timestamp":
        texts = Column("string", as_array(cells, DTYPES["string"]))
        return type, cast_column(texts, type, "a column").values
    return type, as_array(cells, DTYPES[type])


def _read_json_values(message: data_pb2.Column) -> Column:
    cells = objects(message.jsons)
    texts = map_cells(_json_text, cells, np.ones(len(cells), bool), "a column")
    column = _with_gaps(message, "json", texts) if message.present else Column("json", texts)
    return column._replace(present=column.has_value & (column.values != "null"))


def _json_text(message: Any) -> str:
    return json_text.write(_json_value(message))


def _json_value(message: Any) -> Any:
    """What a `google.protobuf.Value` holds. A whole number is an integer, as in JSON's text."""
    match message.WhichOneof("kind"):
        case "struct_value":
            fields = message.struct_value.fields
            return {key: _json_value(fields[key]) for key in sorted(fields)}
        case "list_value":
            return list(map(_json_value, message.list_value.values))
        case "number_value":
            number = message.number_value
            if abs(number) >= 2**53:
                raise ValueError(f"{number} may have been rounded; send it in json_texts")
            return int(number) if number.is_integer() else number
        case "null_value" | None:
            return None
        case kind:
            return getattr(message, kind)


def write_columns(message: Any, columns: Mapping[str, Column], packed: bool = True) -> None:
    """Fill the ids, labels and metadata of a `Rows` or `Neighbors` message."""
    for name, column in columns.items():
        if name == ID:
            write_column(message.ids, column, packed)
        else:
            write_column(
                message.labels if name == LABEL else message.metadata[name], column, packed
            )


def read_columns(message: Any) -> dict[str, Column]:
    columns = {}
    if message.HasField("ids"):
        columns[ID] = read_column(message.ids)
    if message.HasField("labels"):
        columns[LABEL] = read_column(message.labels)
    if metadata := message.metadata:
        limits.check("the number of fields", len(metadata), limits.FIELDS)
        for name in sorted(metadata):
            columns[check_field_name(name)] = read_column(metadata[name])
    return columns
