"""Requests for reads, put together from serialised pieces.

Protobuf reads messages that follow one another as one. So a read's options are checked and
serialised once for each shape of call, its filter once for each filter, and a call only appends
its own queries or ids. A large batch is copied just once on its way into the request.
"""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec

import numpy as np
from google.protobuf.message import Message

from nearkin.core import wire
from nearkin.core.columns import Column
from nearkin.core.expressions import Expression, Filter
from nearkin.core.rpc import SERVICE
from nearkin.core.vectors import Matrix
from nearkin.core.wire.expressions import write_formula
from nearkin.core.wire.fields import field_prefix
from nearkin.v1 import data_pb2, filter_pb2

P = ParamSpec("P")

_SHAPES_KEPT = 256


def prepared(build: Callable[P, Message]) -> Callable[P, bytes]:
    """Serialise the message that a function builds, and remember it by the arguments."""

    def serialise(*options: Any) -> bytes:
        return build(*options).SerializeToString()  # type: ignore[call-arg]

    # By type too, or k=2.0 would pass for the k=2 that was checked before it.
    remembered = functools.lru_cache(_SHAPES_KEPT, typed=True)(serialise)

    def serialised(*options: Any) -> bytes:
        try:
            return remembered(*options)
        except TypeError:  # An option cannot be hashed. Its check will say what is wrong with it.
            return serialise(*options)

    return serialised  # type: ignore[return-value]


def field(method: str, name: str, content: bytes) -> bytes:
    """A field of a method's request that holds this text or serialised message."""
    return _field_start(method, name, len(content)) + content


def where_field(method: str, where: Filter | None) -> bytes:
    if where is None:
        return b""
    return field(method, "where", serialised_filter(where))


def boost_field(method: str, boost: Expression) -> bytes:
    return field(method, "boost", _serialised(boost, filter_pb2.Formula, write_formula))


def serialised_filter(where: Filter) -> bytes:
    return _serialised(where, filter_pb2.Filter, wire.write_filter)


def _serialised(expression: Any, kind: type[Message], write: Callable[[Any, Any], None]) -> bytes:
    # An expression never changes, so it keeps its serialised form, for no longer than it lives.
    kept = vars(expression) if isinstance(expression, Expression) else {}
    if kind.__name__ not in kept:
        write(message := kind(), expression)
        kept[kind.__name__] = message.SerializeToString()
    serialised: bytes = kept[kind.__name__]
    return serialised


def ids_field(method: str, ids: Column) -> bytes:
    wire.write_column(message := data_pb2.Column(), ids)
    return field(method, "ids", message.SerializeToString())


def with_queries(method: str, options: bytes, queries: Matrix) -> bytes:
    values, names, cells = queries
    if cells:
        wire.write_matrix(message := data_pb2.Vectors(), queries)
        return options + field(method, "queries", message.SerializeToString())
    start = _queries_start(method, values.shape, values.dtype, names)
    return b"".join((options, start, np.ascontiguousarray(values)))  # type: ignore[arg-type]


@functools.lru_cache(_SHAPES_KEPT)
def _queries_start(
    method: str, shape: tuple[int, int], dtype: np.dtype[Any], names: tuple[str, ...]
) -> bytes:
    """All of a request's `queries` but the numbers, which come last."""
    rows, dim = shape
    size = rows * dim * dtype.itemsize
    vectors = data_pb2.Vectors(
        rows=rows, dim=dim, dtype=wire.DTYPE.number(dtype.name), feature_names=names
    )
    start = vectors.SerializeToString() + field_prefix(vectors.PACKED_FIELD_NUMBER, size)
    return _field_start(method, "queries", len(start) + size) + start


@functools.lru_cache(_SHAPES_KEPT)
def _field_start(method: str, name: str, size: int) -> bytes:
    fields = SERVICE.methods_by_name[method].input_type.fields_by_name
    return field_prefix(fields[name].number, size)
