"""Checking a filter against a schema, and evaluating it to a mask."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nearkin.core.columns import Column, ColumnType, cast_column, check_cells, convert_numbers
from nearkin.core.expressions import FieldTest, Filter, Junction, Negation
from nearkin.core.limits import quoted
from nearkin.core.schema import Schema
from nearkin.errors import InvalidArgument
from nearkin_server.segment.columns import Layer, StoredColumn, digest
from nearkin_server.storage.arrow import ARROW_TYPES, to_arrow

_COMPARISONS = {
    "eq": pc.equal,
    "ne": pc.not_equal,
    "lt": pc.less,
    "le": pc.less_equal,
    "gt": pc.greater,
    "ge": pc.greater_equal,
}


class Condition(NamedTuple):
    """A filter that `compile_filter` has checked against a schema. Any thread may use it."""

    #: Equal for equal filters.
    key: Any
    #: The columns that it reads.
    fields: tuple[str, ...]
    #: From a segment's columns to true, false or null for each row.
    evaluate: Callable[[Callable[[str], StoredColumn]], Any]


def compile_filter(where: Filter, schema: Schema) -> Condition:
    match where:
        case FieldTest():
            return _compile_test(where, schema.type_of(where.field))
        case Negation(operand):
            inner = compile_filter(operand, schema)
            return inner._replace(
                key=("not", inner.key), evaluate=lambda column: pc.invert(inner.evaluate(column))
            )
        case Junction(kind, operands):
            parts = [compile_filter(operand, schema) for operand in operands]
            join = pc.and_kleene if kind == "all" else pc.or_kleene
            return Condition(
                (kind, *(part.key for part in parts)),
                tuple(dict.fromkeys(field for part in parts for field in part.fields)),
                lambda column: functools.reduce(join, (part.evaluate(column) for part in parts)),
            )
    raise AssertionError(where)


def _compile_test(test: FieldTest, type: ColumnType) -> Condition:
    field, operator, values = test.field, test.operator, test.values
    what = f"the filter on {quoted(field)}"
    if values.present is not None and not values.present.all():
        raise InvalidArgument(f"{what} has a gap among its values; use is_null")
    if operator != "in" and values.size != (operator != "is_null"):
        raise InvalidArgument(f"{what} cannot take {values.size} values for {operator!r}")
    if type != "null" and operator != "is_null":
        if (type == "list") != (operator == "contains"):
            advice = "use contains" if type == "list" else "contains is for lists"
            raise InvalidArgument(f"{quoted(field)} holds {type} values; {advice}")
        wanted = "string" if type == "list" else type
        if values.size and values.type != wanted and {values.type, wanted} != {"int", "float"}:
            raise InvalidArgument(
                f"{quoted(field)} holds {type} values, but its filter has {values.type} ones"
            )
    check_cells(values, what)
    return Condition(
        (field, operator, digest(values)),
        (field,),
        lambda column: column(field).map(lambda layer: _evaluate(layer, operator, values, what)),
    )


def _evaluate(layer: Layer, operator: str, values: Column, what: str) -> Any:
    array = layer.array
    if operator == "is_null":
        return array.is_null()
    if layer.type == "null":
        return pa.nulls(len(array), pa.bool_())
    if operator == "contains":
        owners = pc.list_parent_indices(array).filter(pc.equal(array.flatten(), values.values[0]))
        matches = pa.array(np.bincount(np.asarray(owners), minlength=len(array)) > 0)
    elif operator == "in":
        if layer.type == "float":
            array = pc.add(array, 0.0)  # Arrow tells -0.0 from 0.0
        matches = pc.is_in(array, _representable(values, layer.type))
    elif layer.type == "int" and values.type == "float":
        return _compare_integers(array, operator, float(values.values[0]))
    else:
        value = to_arrow(cast_column(values, layer.type, what))[0]
        return _COMPARISONS[operator](array, value)
    return matches if layer.is_full else pc.if_else(layer.array.is_valid(), matches, None)


def _representable(values: Column, type: ColumnType) -> Any:
    """The values that a column of this type can hold; the others equal none of its cells."""
    if not values.size:
        return pa.array([], ARROW_TYPES[type])
    if values.type != type:
        converted, exact = convert_numbers(values.values, type)
        values = Column(type, converted[exact])
    return to_arrow(values._replace(values=values.values + 0.0) if type == "float" else values)


def _compare_integers(array: Any, operator: str, value: float) -> Any:
    """Compare without turning the integers into floats, which would round the large ones."""
    bound = math.ceil(value) if operator in ("lt", "ge") else math.floor(value)
    if -(2**63) <= bound < 2**63 and (bound == value or operator not in ("eq", "ne")):
        return _COMPARISONS[operator](array, bound)
    always = operator == "ne" or operator in (("lt", "le") if value > 0 else ("gt", "ge"))
    return (pc.equal if always else pc.not_equal)(array, array)
