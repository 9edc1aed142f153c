"""Filters and boosts, which are checked against their limits as they are read."""

import math
from collections.abc import Container
from typing import Any

from google.protobuf.message import Message

from nearkin.core import limits
from nearkin.core.columns import Column, check_cells
from nearkin.core.expressions import (
    Arithmetic,
    Comparison,
    Constant,
    Decay,
    Expression,
    Field,
    FieldTest,
    Filter,
    Junction,
    KmFrom,
    Negation,
    Path,
)
from nearkin.core.wire.columns import read_column, write_column
from nearkin.core.wire.enums import OPERATOR
from nearkin.errors import InvalidArgument
from nearkin.v1 import filter_pb2

_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_ANY_NUMBER_OF_VALUES = ("in", "contains_any", "contains_all")
#: The fields that hold a filter's values, as against its form.
VALUE_FIELDS = frozenset(
    ["values", "constant", "origin", "half_life", "from_latitude", "from_longitude"]
)


def write_filter(message: filter_pb2.Filter, where: Filter | None, depth: int = 1) -> None:
    if depth > limits.FILTER_DEPTH:
        limits.check("the depth of the filter", depth, limits.FILTER_DEPTH)
    match where:
        case None:
            pass
        case FieldTest():
            test = message.test
            _write_field(test, where.field, where.path)
            test.operator = OPERATOR.number(where.operator)
            write_column(test.values, where.values)
        case Junction():
            filters = getattr(message, where.kind).filters
            for operand in where.operands:
                write_filter(filters.add(), operand, depth + 1)
        case Negation(operand):
            write_filter(message.negated, operand, depth + 1)
        case Comparison(left, operator, right):
            message.comparison.operator = OPERATOR.number(operator)
            write_formula(message.comparison.left, left, depth + 1)
            write_formula(message.comparison.right, right, depth + 1)
        case _:
            raise InvalidArgument(
                "where must be a filter such as col('price') < 50 or col('sold') == True, "
                f"not {limits.quoted(where)}"
            )


def write_formula(message: filter_pb2.Formula, formula: Expression, depth: int = 1) -> None:
    if depth > limits.FILTER_DEPTH:
        limits.check("the depth of the formula", depth, limits.FILTER_DEPTH)
    match formula:
        case Constant():
            message.constant = formula.value
        case Field():
            _write_field(message.field, formula.name, formula.path)
        case Arithmetic(operation="log1p"):
            write_formula(message.log1p, formula.operands[0], depth + 1)
        case Arithmetic():
            formulas = getattr(message, formula.operation).formulas
            for operand in formula.operands:
                write_formula(formulas.add(), operand, depth + 1)
        case Filter():
            write_filter(message.matches, formula, depth + 1)
        case Decay():
            decay = message.decay
            write_formula(decay.operand, formula.operand, depth + 1)
            write_column(decay.origin, formula.origin)
            decay.half_life = formula.half_life
        case KmFrom(latitude, longitude, point):
            _write_field(message.km_from.latitude, latitude.name, latitude.path)
            _write_field(message.km_from.longitude, longitude.name, longitude.path)
            message.km_from.from_latitude, message.km_from.from_longitude = point
        case _:
            raise InvalidArgument(
                "boost must be a formula such as 0.05 * col('sales').log1p(), "
                f"not {limits.quoted(formula)}"
            )


def _write_field(message: Any, name: str, path: Path) -> None:
    try:
        message.field = name
        for step in path:
            message.path.add(**{"key" if isinstance(step, str) else "index": step})
    except (TypeError, ValueError):
        shown = limits.quoted(Field(name, path))
        raise InvalidArgument(f"{shown} is not the name of a field, or a path into one") from None


def clear_fields(message: Message, names: Container[str]) -> None:
    """Clear the fields that have these names, at any depth of a tree but not within a map."""
    for field, value in message.ListFields():
        if field.name in names:
            message.ClearField(field.name)
        elif field.message_type and not field.message_type.GetOptions().map_entry:
            for inner in [value] if isinstance(value, Message) else value:
                clear_fields(inner, names)


def read_filter(message: filter_pb2.Filter) -> Filter:
    return _Reader("filter").filter(message, 1)


def read_formula(message: filter_pb2.Formula) -> Expression:
    return _Reader("boost").formula(message, 1)


class _Reader:
    """Reads one tree, and counts its nodes and values against the limits."""

    def __init__(self, what: str) -> None:
        self._what = what
        self._nodes = self._values = 0

    def filter(self, node: filter_pb2.Filter, depth: int) -> Filter:
        kind = self._enter(node, depth)
        if kind == "test" and node.test.operator:
            return self._test(node.test)
        if (kind == "all" or kind == "any") and (operands := getattr(node, kind).filters):
            return Junction(kind, tuple([self.filter(operand, depth + 1) for operand in operands]))
        if kind == "negated":
            return Negation(self.filter(node.negated, depth + 1))
        if kind == "comparison":
            operator = OPERATOR.name(node.comparison.operator)
            if operator is None or operator not in _COMPARISONS:
                raise InvalidArgument(f"a comparison needs one of the operators {_COMPARISONS}")
            left = self.formula(node.comparison.left, depth + 1)
            return Comparison(left, operator, self.formula(node.comparison.right, depth + 1))
        raise InvalidArgument("a filter needs a test with an operator, or other filters")

    def formula(self, node: filter_pb2.Formula, depth: int) -> Expression:
        match kind := self._enter(node, depth):
            case "constant" if math.isfinite(node.constant):
                return Constant(node.constant)
            case "field":
                return _read_field(node.field)
            case "sum" | "product" | "quotient":
                operands = getattr(node, kind).formulas
                if not operands or (kind == "quotient" and len(operands) != 2):
                    raise InvalidArgument(f"a {kind} cannot take {len(operands)} operands")
                return Arithmetic(kind, tuple([self.formula(own, depth + 1) for own in operands]))
            case "matches":
                return self.filter(node.matches, depth + 1)
            case "log1p":
                return Arithmetic(kind, (self.formula(node.log1p, depth + 1),))
            case "decay":
                decay = node.decay
                origin = self._column(decay.origin, "the origin of a decay")
                return Decay(self.formula(decay.operand, depth + 1), origin, decay.half_life)
            case "km_from":
                own = node.km_from
                point = own.from_latitude, own.from_longitude
                return KmFrom(_read_field(own.latitude), _read_field(own.longitude), point)
        raise InvalidArgument("a formula needs a finite constant, a field or an operation")

    def _enter(self, node: Any, depth: int) -> Any:
        """Count a node, and tell its kind."""
        self._nodes += 1
        if depth > limits.FILTER_DEPTH or self._nodes > limits.FILTER_NODES:
            limits.check(f"the depth of the {self._what}", depth, limits.FILTER_DEPTH)
            what = f"the number of nodes in the {self._what}"
            limits.check(what, self._nodes, limits.FILTER_NODES)
        return node.WhichOneof("node")

    def _test(self, test: filter_pb2.FieldTest) -> FieldTest:
        field, operator = test.field, OPERATOR.name(test.operator)
        assert operator
        what = f"the filter on {limits.quoted(field)}"
        values = self._column(test.values, what)
        if values.present is not None and not values.present.all():
            raise InvalidArgument(f"{what} has a gap among its values; use is_null")
        if operator not in _ANY_NUMBER_OF_VALUES and values.size != (operator != "is_null"):
            raise InvalidArgument(f"{what} cannot take {values.size} values for {operator!r}")
        return FieldTest(field, operator, values, _read_path(test.path))

    def _column(self, message: Any, what: str) -> Column:
        column = read_column(message)
        self._values += column.size
        if self._values > limits.FILTER_VALUES:
            what = f"the number of values in the {self._what}"
            limits.check(what, self._values, limits.FILTER_VALUES)
        # A lone number is the usual case, and needs none of NumPy's reductions.
        is_plain = column.size == 1 and column.type in ("int", "float", "timestamp")
        return column if is_plain and math.isfinite(column.values[0]) else check_cells(column, what)


def _read_field(message: filter_pb2.FieldValue) -> Field:
    return Field(message.field, _read_path(message.path))


def _read_path(steps: Any) -> Path:
    if not steps:
        return ()
    limits.check("the length of a JSON path", len(steps), limits.JSON_DEPTH)
    if not all(step.WhichOneof("step") for step in steps):
        raise InvalidArgument("each step of a JSON path needs a key or an index")
    return tuple(getattr(step, step.WhichOneof("step")) for step in steps)
