"""Checking a filter against a schema, and evaluating it to a mask."""

import functools
import math
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nearkin.core.columns import ID, ITEM_TYPES, Column, ColumnType, cast_column, convert_numbers
from nearkin.core.expressions import Comparison, FieldTest, Filter, Junction, Negation, Operator
from nearkin.core.limits import quoted
from nearkin.core.schema import Schema
from nearkin.errors import InvalidArgument
from nearkin_server.segment.columns import Layer, digest
from nearkin_server.segment.filters.conditions import COMPARISONS, Columns, Condition, Test
from nearkin_server.segment.filters.formulas import Cells, compile_formula, fields_of, type_at
from nearkin_server.segment.filters.json_paths import values_at
from nearkin_server.storage.arrow import from_mask, to_arrow

_ARROW_COMPARISONS = {
    "eq": pc.equal,
    "ne": pc.not_equal,
    "lt": pc.less,
    "le": pc.less_equal,
    "gt": pc.greater,
    "ge": pc.greater_equal,
}
_FOR_LISTS = ("contains", "contains_any", "contains_all")
_FOR_TEXT = ("contains", "startswith")


def compile_filter(where: Filter, schema: Schema) -> Condition:
    match where:
        case FieldTest():
            type = type_at(schema, where.field, where.path)
            return _compile_path_test(where) if type == "json" else _compile_test(where, type)
        case Negation(operand):
            inner = compile_filter(operand, schema)
            return Condition(
                ("not", inner.key),
                ("not", inner.form),
                inner.fields,
                lambda column: pc.invert(inner.evaluate(column)),
                "not",
                (inner,),
            )
        case Junction(kind, operands):
            parts = tuple([compile_filter(operand, schema) for operand in operands])
            join = pc.and_kleene if kind == "all" else pc.or_kleene
            return Condition(
                (kind, *[part.key for part in parts]),
                (kind, *[part.form for part in parts]),
                fields_of(parts),
                lambda column: functools.reduce(join, (part.evaluate(column) for part in parts)),
                kind,
                parts,
            )
        case Comparison():
            return _compile_comparison(where, schema)
    raise AssertionError(where)


def _compile_test(where: FieldTest, type: ColumnType) -> Condition:
    field, test = where.field, _typed(where.field, type, where.operator, where.values)
    return Condition(
        (field, test.operator, digest(test.values)),
        (field, test.operator, test.values.type),
        (field,),
        lambda column: column(field).test(lambda layer: _evaluate(layer.array, test)),
        test=test,
    )


def _typed(field: str, type: ColumnType, operator: Operator, values: Column) -> Test:
    """The test that means the same, with values that a column of this type can hold."""
    if type == "null" or operator == "is_null":
        return Test(operator, values)
    if type in ITEM_TYPES:
        if operator not in _FOR_LISTS:
            raise InvalidArgument(f"{quoted(field)} holds {type} values; use contains")
        operator = "contains_any" if operator == "contains" else operator
    elif operator in (*_FOR_LISTS, *_FOR_TEXT) and (type != "string" or operator not in _FOR_TEXT):
        fit = [
            what for what, own in (("lists", _FOR_LISTS), ("text", _FOR_TEXT)) if operator in own
        ]
        raise InvalidArgument(
            f"{quoted(field)} holds {type} values; {operator} is for {' and '.join(fit)}"
        )
    wanted = ITEM_TYPES.get(type, type)
    if values.type == wanted:
        return Test(operator, values)
    are_numbers = {values.type, wanted} == {"int", "float"}
    if values.size and not are_numbers and (values.type, wanted) != ("string", "timestamp"):
        raise InvalidArgument(
            f"{quoted(field)} holds {type} values, but its filter has {values.type} ones"
        )
    if are_numbers and operator in ("in", "contains_any"):
        # A value that the column cannot hold equals none of its cells.
        converted, exact = convert_numbers(values.values, wanted)
        return Test(operator, Column(wanted, converted[exact]))
    if are_numbers and operator in COMPARISONS:
        return _with_bound_of(wanted, operator, values.values.item())
    return Test(operator, Column(wanted, cast_column(values, wanted, quoted(field)).values))


def _with_bound_of(type: ColumnType, operator: Operator, value: float) -> Test:
    """Compare integers with a float, or floats with an integer, and round neither."""
    upward = operator in ("lt", "ge")
    if type == "int":
        bound: float = math.ceil(value) if upward else math.floor(value)
        least: float = -(2**63)
        fits = least <= bound < 2**63
    else:
        bound, least, fits = float(value), -math.inf, True
        if bound != value and (bound < value) == upward:
            bound = math.nextafter(bound, math.inf if upward else -math.inf)
    if fits and (bound == value or operator not in ("eq", "ne")):
        return Test(operator, Column(type, np.array([bound])))
    always = operator == "ne" or operator in (("lt", "le") if value > 0 else ("gt", "ge"))
    return Test("ge" if always else "lt", Column(type, np.array([least])))


def _compile_path_test(where: FieldTest) -> Condition:
    """A row whose value is of a type that the test does not apply to counts as having none."""
    field, operator, values, path = where.field, where.operator, where.values, where.path
    tests = {type: _typed(field, type, operator, values) for type in _types_tested(where)}

    def evaluate(layer: Layer) -> Any:
        found = values_at(layer, path)
        if operator == "is_null":
            return found.is_null
        return pc.coalesce(*(_evaluate(found.by_type[type], test) for type, test in tests.items()))

    return Condition(
        (field, path, operator, digest(values)),
        (field, path, operator),
        (field,),
        lambda column: column(field).test(evaluate),
        at_path=(path, tests),
    )


def _types_tested(where: FieldTest) -> list[ColumnType]:
    """The types of the JSON values that a test applies to."""
    operator, given = where.operator, where.values.type
    if not where.values.size:
        return ["list"] if operator in _FOR_LISTS else ["int", "float", "bool", "string"]
    types: list[ColumnType] = []
    if operator in _FOR_LISTS:
        types += [list_type for list_type, item in ITEM_TYPES.items() if item == given]
    if operator in _FOR_TEXT and given == "string":
        types.append(given)
    if operator == "in" or operator in COMPARISONS:
        if given in ("int", "float"):
            types += ["int", "float"]
        elif given in ("bool", "string"):
            types.append(given)
    if not types:
        raise InvalidArgument(
            f"{quoted(where.field)} holds JSON, in which {operator!r} cannot test for {given} "
            "values; test a text, a number or a boolean, as in col('attrs')['size'] == 42"
        )
    return types


def _compile_comparison(where: Comparison, schema: Schema) -> Condition:
    left, right = sides = [
        compile_formula(side, schema, compile_filter, skips_gaps=False)
        for side in (where.left, where.right)
    ]
    fields = fields_of(sides) or (ID,)

    def evaluate(column: Columns) -> Any:
        with np.errstate(all="ignore"):
            first, second = left.values(Cells(column)), right.values(Cells(column))
        is_known = np.isfinite(first) & np.isfinite(second)
        is_known = np.broadcast_to(is_known, column(fields[0]).layers[0].size)
        holds = from_mask(COMPARISONS[where.operator](first, second) & is_known)
        return pc.if_else(from_mask(is_known), holds, None)

    key = where.operator, left.key(False), right.key(False)
    return Condition(key, ("comparison", fields), fields, evaluate)


def _evaluate(array: Any, test: Test) -> Any:
    operator, values = test
    if operator == "is_null":
        return array.is_null()
    if pa.types.is_null(array.type):
        return pa.nulls(len(array), pa.bool_())
    if operator in COMPARISONS:
        return _ARROW_COMPARISONS[operator](array, to_arrow(values)[0])
    if operator in _FOR_TEXT:
        search = pc.starts_with if operator == "startswith" else pc.match_substring
        return search(array, values.values[0])
    if operator == "in":
        if values.type == "float":  # Arrow tells -0.0 from 0.0.
            matches = pc.is_in(pc.add(array, 0.0), pc.add(to_arrow(values), 0.0))
        else:
            matches = pc.is_in(array, to_arrow(values))
    else:
        matches = pa.array(_has_items(array, pc.unique(to_arrow(values)), operator))
    return pc.if_else(array.is_valid(), matches, None) if array.null_count else matches


def _has_items(lists: Any, items: Any, operator: Operator) -> Any:
    """Whether each list has any, or all, of these distinct items."""
    lengths = np.asarray(pc.list_value_length(lists).fill_null(0))
    places = np.asarray(pc.index_in(lists.flatten(), items).fill_null(-1))
    found = np.flatnonzero(places >= 0)
    owners = lengths.cumsum().searchsorted(found, "right")
    if operator == "contains_any":
        return np.bincount(owners, minlength=len(lists)) > 0
    # An item that a list has twice counts once.
    owners = np.unique(owners * len(items) + places[found]) // max(len(items), 1)
    return np.bincount(owners, minlength=len(lists)) == len(items)
