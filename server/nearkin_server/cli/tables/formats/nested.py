"""The nested values of typed formats: vectors in their wrappings, and payloads of fields."""

import uuid
from collections.abc import Container
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nearkin.core import limits
from nearkin_server.cli.tables.table import JSON

#: Where the exports of vector stores keep a row's fields, or its several vectors.
PAYLOADS = ("payload", "metadata", "properties", "_source", "vector", "vectors")
#: The parts of one of Spark's vectors.
SPARK = frozenset(["type", "size", "indices", "values"])


def field_name(payload: str, key: str, taken: Container[str]) -> str:
    """The column for one key of a payload."""
    is_apart = key in taken or key in ("id", "") or payload.startswith("vector")
    return f"{payload}.{key}" if is_apart else key


def spread(columns: dict[str, Any], whole: Container[str]) -> dict[str, Any]:
    """Columns in plain types, with one for each field of a payload."""
    result: dict[str, Any] = {}
    for name, array in columns.items():
        array = unwrapped(array)
        if name in PAYLOADS and name not in whole and pa.types.is_struct(array.type):
            for field, part in zip(array.type, array.flatten(), strict=True):
                result[field_name(name, field.name, {*columns, *result})] = unwrapped(part)
        else:
            result[name] = array
    return result


def unwrapped(array: Any) -> Any:
    type = array.type
    if isinstance(type, pa.UuidType):
        cells = array.storage.to_pylist()
        return pa.array([cell and str(uuid.UUID(bytes=cell)) for cell in cells], pa.string())
    if isinstance(type, pa.JsonType):
        return pa.ExtensionArray.from_storage(JSON, array.storage.cast(pa.string()))
    if isinstance(type, pa.Bool8Type):
        return array.storage.cast(pa.bool_())
    if isinstance(type, pa.BaseExtensionType):  # A tensor is stored as a flat list.
        return unwrapped(array.storage)
    if pa.types.is_dictionary(type):
        return unwrapped(array.dictionary_decode())
    if pa.types.is_run_end_encoded(type):
        return unwrapped(pc.run_end_decode(array))
    if pa.types.is_string_view(type):
        return array.cast(pa.large_string())
    if pa.types.is_struct(type) and {"type", "values"} <= set(type.names) <= SPARK:
        parts = dict(zip(type.names, array.flatten(), strict=True))
        if pa.types.is_integer(parts["type"].type) and is_list(parts["values"].type):
            return _spark_vectors(parts)
    if is_list(type) and is_list(type.value_type):
        inner = type.value_type.value_type
        is_single = not pc.not_equal(pc.list_value_length(array), 1).true_count
        if is_single and pa.types.is_floating(inner) and not array.null_count:
            return array.flatten()  # A model gives one text's embedding as a batch of one.
    return without_nanoseconds(array) if pa.types.is_nested(type) else array


def without_nanoseconds(array: Any) -> Any:
    """For cells that are to become Python's values, whose times go down to microseconds."""
    type = _in_microseconds(array.type)
    return array if type == array.type else array.cast(type, safe=False)


def _in_microseconds(type: Any) -> Any:
    def inner(field: Any) -> Any:
        return field.with_type(_in_microseconds(field.type))

    if getattr(type, "unit", None) == "ns":
        if pa.types.is_timestamp(type):
            return pa.timestamp("us", type.tz)
        return pa.duration("us") if pa.types.is_duration(type) else pa.time64("us")
    if pa.types.is_struct(type):
        return pa.struct(map(inner, type))
    if pa.types.is_map(type):
        return pa.map_(inner(type.key_field), inner(type.item_field), type.keys_sorted)
    if is_list(type) and (item := inner(type.value_field)) != type.value_field:
        return pa.large_list(item)
    return type


def is_list(type: Any) -> bool:
    is_a = pa.types
    return bool(is_a.is_list(type) or is_a.is_large_list(type) or is_a.is_fixed_size_list(type))


def _spark_vectors(parts: dict[str, Any]) -> Any:
    """Spark keeps each row dense or sparse, whichever is smaller. Type 0 is sparse."""
    values, is_sparse = parts["values"], pc.equal(parts["type"], 0).fill_null(False)
    if not is_sparse.true_count:
        return values
    if not {"size", "indices"} <= parts.keys() or not is_list(parts["indices"].type):
        raise ValueError("it has sparse vectors without their sizes or indices")
    sizes = pc.min_max(parts["size"].filter(is_sparse)).as_py()
    if sizes["min"] != sizes["max"]:
        raise ValueError(f"its sparse vectors have from {sizes['min']} to {sizes['max']} numbers")
    dim = limits.check("a sparse vector's size", sizes["max"] or 0, limits.DIM, 1)
    indices, numbers = parts["indices"].filter(is_sparse), values.filter(is_sparse)
    places = np.asarray(indices.flatten())
    is_paired = pc.list_value_length(indices).equals(pc.list_value_length(numbers))
    if not is_paired or places.dtype.kind != "i" or ((places < 0) | (places >= dim)).any():
        raise ValueError("the indices of a sparse vector do not fit its values or its size")
    dense = np.zeros((len(indices), dim))
    dense[np.asarray(pc.list_parent_indices(indices)), places] = np.asarray(numbers.flatten())
    type = pa.list_(pa.float64())
    filled = pa.FixedSizeListArray.from_arrays(dense.ravel(), dim).cast(type)
    sparse = np.asarray(is_sparse)
    order = np.where(sparse, len(values) + sparse.cumsum() - 1, np.arange(len(values)))
    return pa.concat_arrays([values.cast(type), filled]).take(order)
