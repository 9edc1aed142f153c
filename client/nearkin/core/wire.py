"""Columns, vectors, filters and enums to protobuf and back, for the SDK and the server alike.

Writers fill a message that is already in place, since protobuf copies one that is assigned.
"""

from collections.abc import Mapping
from typing import Any, Generic, TypeVar, cast, get_args

import numpy as np
from numpy.typing import NDArray

from nearkin.core import limits
from nearkin.core.columns import DTYPES, ID, LABEL, Column, ColumnType, nulls, objects, with_nulls
from nearkin.core.expressions import FieldTest, Filter, Junction, Negation, Operator
from nearkin.core.schema import (
    Batch,
    IndexKind,
    MetricName,
    Schema,
    Settings,
    check_field_name,
)
from nearkin.core.vectors import FLOAT64, STORED_DTYPES, Dtype, Floats, Matrix
from nearkin.errors import InvalidArgument
from nearkin.scale import Scale
from nearkin.v1 import collections_pb2, data_pb2, evaluate_pb2, filter_pb2, predict_pb2, search_pb2

Name = TypeVar("Name", bound=str)


class Enum(Generic[Name]):
    """A proto enum, by the lower-case names that the SDK uses."""

    def __init__(self, what: str, proto: Any) -> None:
        self._what = what
        prefix = len(proto.Name(0)) - len("UNSPECIFIED")
        self._numbers = {name[prefix:].lower(): number for name, number in proto.items() if number}
        self._names = {number: cast(Name, name) for name, number in self._numbers.items()}

    def number(self, name: str | None) -> Any:
        if name is None:
            return 0
        if not isinstance(name, str) or name not in self._numbers:
            choices = ", ".join(map(repr, self._numbers))
            raise InvalidArgument(f"{self._what} must be one of {choices}, not {name!r}")
        return self._numbers[name]

    def name(self, number: int) -> Name | None:
        """None for the unspecified value."""
        if number and number not in self._names:
            raise InvalidArgument(f"{self._what} has the unknown value {number}")
        return self._names.get(number)


COLUMN_TYPE = Enum[ColumnType]("a column's type", data_pb2.ColumnType)
DTYPE = Enum[Dtype]("dtype", data_pb2.Dtype)
INDEX = Enum[IndexKind]("index", collections_pb2.IndexKind)
METRIC = Enum[MetricName]("metric", collections_pb2.Metric)
MISSING = Enum[str]("missing", data_pb2.Missing)
OPERATOR = Enum[Operator]("the filter's operator", filter_pb2.Operator)
STRATEGY = Enum[Any]("strategy", search_pb2.Strategy)
TASK = Enum[Any]("task", evaluate_pb2.Task)
TIES = Enum[Any]("ties", predict_pb2.Ties)
VOTE = Enum[Any]("vote", predict_pb2.Vote)

TYPE_NUMBERS: dict[ColumnType, Any] = {
    type: COLUMN_TYPE.number(None if type == "null" else type) for type in get_args(ColumnType)
}
_PACKABLE: dict[int, ColumnType] = {TYPE_NUMBERS[t]: t for t in DTYPES if DTYPES[t].kind != "O"}
_NUMBER_DTYPES = {number: DTYPES[type] for number, type in _PACKABLE.items() if type != "bool"}
_DTYPE_NUMBERS = {dtype: DTYPE.number(name) for name, dtype in STORED_DTYPES.items()}
# Protobuf keeps the interpreter's lock while it converts values, and would stall a server's loop.
_VALUES_AT_ONCE = 8192
_ARRAY_TYPES: dict[str, ColumnType] = {"i": "int", "f": "float", "b": "bool"}
_PLAIN_FIELDS: dict[ColumnType, str] = {type: f"{type}s" for type in DTYPES if type != "null"}


def _extend(repeated: Any, values: NDArray[Any]) -> None:
    for start in range(0, len(values), _VALUES_AT_ONCE):
        repeated.extend(values[start : start + _VALUES_AT_ONCE].tolist())


def _as_array(repeated: Any, dtype: np.dtype[Any]) -> NDArray[Any]:
    array = np.empty(len(repeated), dtype)
    for start in range(0, len(array), _VALUES_AT_ONCE):
        array[start : start + _VALUES_AT_ONCE] = repeated[start : start + _VALUES_AT_ONCE]
    return array


def write_column(message: data_pb2.Column, column: Column, packed: bool = True) -> None:
    type, values, present = column
    message.type = number = TYPE_NUMBERS[type]
    if present is not None and not present.all():
        _extend(message.present, present)
        values = values[present]
    if packed and number in _PACKABLE:
        message.packed = values.tobytes()
    elif type == "list":
        message.lists.extend([data_pb2.StringList(items=items) for items in values])
    elif type != "null":
        _extend(getattr(message, _PLAIN_FIELDS[type]), values)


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
    if not message.present:
        return Column(type, values)
    present = _as_array(message.present, np.dtype(bool))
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
    type = stated or (used[0] if used else "null")
    if used and used != [type]:
        raise InvalidArgument(f"a column of {type} values also has {used[-1]} or other values")
    if not used:
        return type, nulls(0, type).values
    if type == "list":
        return type, objects(cell.items[:] for cell in message.lists)
    return type, _as_array(getattr(message, _PLAIN_FIELDS[type]), DTYPES[type])


def write_matrix(message: data_pb2.Vectors, matrix: Matrix, packed: bool = True) -> None:
    values, names = matrix
    message.rows, message.dim = values.shape
    message.dtype = _DTYPE_NUMBERS[values.dtype]
    if names:
        message.feature_names.extend(names)
    if packed:
        message.packed = values.tobytes()
    else:
        plain = message.doubles if values.dtype == FLOAT64 else message.values
        _extend(plain, values.ravel())


def read_matrix(message: data_pb2.Vectors) -> Matrix:
    packed, rows, dim = message.packed, message.rows, message.dim
    singles, doubles = message.values, message.doubles
    dtype = STORED_DTYPES[DTYPE.name(message.dtype) or "float32"]
    data: Any = packed
    if singles or doubles:
        if packed or (singles and doubles):
            raise InvalidArgument("vectors must have only one of packed, values and doubles")
        dtype, numbers = FLOAT64 if doubles else dtype, singles or doubles
        dim = dim or len(numbers)
        rows = rows or len(numbers) // dim
        data = _as_array(numbers, dtype).view(np.uint8)
    if len(data) != rows * dim * dtype.itemsize or (rows and not dim):
        raise InvalidArgument(
            f"vectors are said to be {rows} rows of {dim} {dtype.name} numbers, "
            f"but there are {len(data) / dtype.itemsize:g} numbers"
        )
    values: Floats = np.ndarray((rows, dim), dtype, data)
    if not (names := message.feature_names):
        return Matrix(values)
    if len(names) != dim:
        raise InvalidArgument(f"there are {len(names)} feature names for {dim} dimensions")
    return Matrix(values, tuple(names))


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


def write_batch(message: data_pb2.Rows, batch: Batch, packed: bool = True) -> None:
    write_columns(message, batch.columns, packed)
    if batch.matrix:
        write_matrix(message.vectors, batch.matrix, packed)


def read_batch(message: data_pb2.Rows) -> Batch:
    matrix = read_matrix(message.vectors) if message.HasField("vectors") else None
    return Batch(read_columns(message), matrix)


def write_filter(message: filter_pb2.Filter, where: Filter | None, depth: int = 1) -> None:
    limits.check("the depth of the filter", depth, limits.FILTER_DEPTH)
    match where:
        case None:
            pass
        case FieldTest(str(field), operator, values):
            message.test.field = field
            message.test.operator = OPERATOR.number(operator)
            write_column(message.test.values, values)
        case Negation(operand):
            write_filter(message.negated, operand, depth + 1)
        case Junction(kind, operands):
            for operand in operands:
                write_filter(getattr(message, kind).filters.add(), operand, depth + 1)
        case _:
            raise InvalidArgument(
                "where must be a filter such as col('price') < 50 or col('sold') == True, "
                f"not {limits.quoted(where)}"
            )


def read_filter(message: filter_pb2.Filter) -> Filter:
    nodes = values = 0

    def read(node: filter_pb2.Filter, depth: int) -> Filter:
        nonlocal nodes, values
        limits.check("the depth of the filter", depth, limits.FILTER_DEPTH)
        nodes = limits.check("the number of nodes in the filter", nodes + 1, limits.FILTER_NODES)
        kind = node.WhichOneof("node")
        if kind == "negated":
            return Negation(read(node.negated, depth + 1))
        if (kind == "all" or kind == "any") and (operands := getattr(node, kind).filters):
            return Junction(kind, tuple(read(operand, depth + 1) for operand in operands))
        operator = OPERATOR.name(node.test.operator)
        if operator is None:
            raise InvalidArgument("a filter needs a test with an operator, or other filters")
        column = read_column(node.test.values)
        values += column.size
        limits.check("the number of values in the filter", values, limits.FILTER_VALUES)
        return FieldTest(node.test.field, operator, column)

    return read(message, 1)


def write_settings(message: collections_pb2.Settings, settings: Settings) -> None:
    message.dim = settings.dim
    message.metric = METRIC.number(settings.metric)
    message.index = INDEX.number(settings.index)
    message.recall = settings.recall
    message.dtype = DTYPE.number(settings.dtype)
    message.shards, message.replicas = settings.shards, settings.replicas
    write_scale(message.scale, settings.scale)


def write_scale(message: collections_pb2.Scale, scale: Scale | None) -> None:
    if scale is not None:
        message.mean.extend(scale.mean.tolist())
        message.deviation.extend(scale.deviation.tolist())
        message.feature_names.extend(scale.feature_names)


def read_settings(message: collections_pb2.Settings) -> dict[str, Any]:
    """The settings that are stated, by name."""
    scale = optional(message, "scale")
    settings = {
        "dim": message.dim,
        "metric": METRIC.name(message.metric),
        "index": INDEX.name(message.index),
        "recall": optional(message, "recall"),
        "dtype": DTYPE.name(message.dtype),
        "shards": optional(message, "shards"),
        "replicas": optional(message, "replicas"),
        "scale": scale and Scale(scale.mean[:], scale.deviation[:], scale.feature_names),
    }
    return {name: value for name, value in settings.items() if value is not None}


def write_schema(message: Any, schema: Schema) -> None:
    """Fill a `CollectionInfo` or a `CollectionState`."""
    write_settings(message.settings, schema.settings)
    message.columns.update({name: TYPE_NUMBERS[type] for name, type in schema.types.items()})
    message.feature_names.extend(schema.feature_names)


def read_schema(message: Any) -> Schema:
    types = {name: COLUMN_TYPE.name(type) or "null" for name, type in message.columns.items()}
    settings = Settings(**read_settings(message.settings))
    return Schema(settings, dict(sorted(types.items())), tuple(message.feature_names))


def optional(message: Any, field: str, default: Any = None) -> Any:
    return getattr(message, field) if message.HasField(field) else default


def is_packed(vectors: data_pb2.Vectors) -> bool:
    """Whether the request that holds these vectors is to be answered with packed columns."""
    return not (vectors.values or vectors.doubles)
