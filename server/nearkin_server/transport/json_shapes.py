"""The short forms of a JSON request, and errors that say which shape a field must have.

Protobuf's mapping wraps each list in an object that names its type, which nobody writes by hand.
So a request may also give columns, vectors and enums as the SDK takes them. `spell_out` rewrites
those in the standard mapping, and no standard request changes its meaning.
"""

import functools
from collections.abc import MutableSequence
from typing import Any

from google.protobuf import json_format
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.internal.enum_type_wrapper import EnumTypeWrapper
from google.protobuf.message_factory import GetMessageClass

from nearkin.core import wire
from nearkin.core.columns import as_column
from nearkin.core.limits import quoted
from nearkin.core.vector_input import as_matrix
from nearkin.core.wire.enums import Enum
from nearkin.errors import InvalidArgument
from nearkin.v1 import data_pb2

COLUMN, VECTORS = data_pb2.Column.DESCRIPTOR, data_pb2.Vectors.DESCRIPTOR
_FREE_FORM = "google.protobuf.Value"


def field_of(message_type: Any, key: str) -> Any:
    """The field that a key names in either spelling, or None."""
    return message_type.fields_by_name.get(key) or message_type.fields_by_camelcase_name.get(key)


def spell_out(value: Any, message_type: Any, place: str = "") -> Any:
    """One message in the standard mapping. `place` is the way to it from the top of the request."""
    if message_type.full_name == _FREE_FORM:
        return value
    if isinstance(value, dict):
        fields = {key: _field(own, message_type, key, place) for key, own in value.items()}
        # A null is the same as no value, but json_format crashes on one for a list of JSON values.
        return {key: own for key, own in fields.items() if own is not None}
    if message_type is COLUMN:
        return _column(value, place)
    if isinstance(value, list):
        if message_type is VECTORS:
            return _vectors(value, place)
        fields = message_type.fields
        if len(fields) == 1 and _holds_a_list(fields[0]):
            return spell_out({fields[0].name: value}, message_type, place)
    forms = "a list, or an object" if message_type is VECTORS else "an object"
    raise _misshapen(place, f"{forms} with some of {_keys(message_type)}", value)


def _field(value: Any, message_type: Any, key: str, parent: str) -> Any:
    field = field_of(message_type, key)
    if field is None:
        raise InvalidArgument(
            f'{parent or "it"} has no field named "{key[:80]}"; it has {_keys(message_type)}'
        )
    if value is None:
        return None
    place = f"{parent}.{key}" if parent else key
    if _is_map(field):
        if not isinstance(value, dict):
            raise _misshapen(place, "an object with a value for each name", value)
        entry = field.message_type.fields_by_name["value"]
        return {name: _item(own, entry, f"{place}[{quoted(name)}]") for name, own in value.items()}
    if not _holds_a_list(field):
        return _item(value, field, place)
    if not isinstance(value, list):
        raise _misshapen(place, "a list", value)
    if field.message_type or field.enum_type or not _misfits(field).isdisjoint(map(type, value)):
        return [_item(own, field, f"{place}[{number}]") for number, own in enumerate(value)]
    return value


def _item(value: Any, field: Any, place: str) -> Any:
    if field.message_type:
        return spell_out(value, field.message_type, place)
    if type(value) in _misfits(field):
        raise _misshapen(place, _noun(field), value)
    enum = field.enum_type
    if enum and isinstance(value, str) and value not in enum.values_by_name:
        return Enum[str](place, EnumTypeWrapper(enum)).number(value.lower())
    return value


def _column(cells: Any, place: str) -> dict[str, Any]:
    message = data_pb2.Column()
    wire.write_column(message, as_column(cells, place))
    return json_format.MessageToDict(message)


def _vectors(rows: list[Any], place: str) -> dict[str, Any]:
    """They are left unpacked, since packed vectors get a packed answer."""
    matrix = as_matrix(rows, place)
    if matrix.cells:
        message = data_pb2.Vectors()
        wire.write_matrix(message, matrix, packed=False)
        return json_format.MessageToDict(message)
    numbers = matrix.values.ravel().astype(float).tolist()
    count, dim = matrix.values.shape
    return {"doubles": numbers, "rows": count, "dim": dim, "feature_names": list(matrix.names)}


@functools.cache
def _is_map(field: Any) -> bool:
    return bool(field.message_type and field.message_type.GetOptions().map_entry)


@functools.cache
def _holds_a_list(field: Any) -> bool:
    # The supported releases of protobuf share no attribute of a field that says so.
    blank = GetMessageClass(field.containing_type)()
    return isinstance(getattr(blank, field.name), MutableSequence)


@functools.cache
def _misfits(field: Any) -> set[type]:
    """The types that a plain field cannot have. json_format would take true for the number 1, and
    round a fraction down to the number of an enum's value."""
    misfits: set[type] = {list, dict, type(None)}
    if field.type != FieldDescriptor.TYPE_BOOL:
        misfits.add(bool)
    if field.enum_type:
        misfits.add(float)
    return misfits


def _noun(field: Any) -> str:
    if field.enum_type or field.type in (FieldDescriptor.TYPE_STRING, FieldDescriptor.TYPE_BYTES):
        return "text"
    return "true or false" if field.type == FieldDescriptor.TYPE_BOOL else "a number"


def _keys(message_type: Any) -> str:
    return ", ".join(field.name for field in message_type.fields)


def _misshapen(place: str, shape: str, value: Any) -> InvalidArgument:
    found = "null" if value is None else quoted(value)
    return InvalidArgument(f"{place} must be {shape}, not {found}")
