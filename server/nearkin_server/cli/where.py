"""Parsing `--where` into a filter. The text is never run."""

import ast
import operator
from functools import reduce
from typing import Any

from nearkin.core import limits
from nearkin.core.expressions import Field, Filter, col
from nearkin.errors import InvalidArgument

# Each comparison, and the one to use if the field is on its right.
_COMPARISONS: dict[type, tuple[Any, Any]] = {
    ast.Eq: (operator.eq, operator.eq),
    ast.NotEq: (operator.ne, operator.ne),
    ast.Lt: (operator.lt, operator.gt),
    ast.LtE: (operator.le, operator.ge),
    ast.Gt: (operator.gt, operator.lt),
    ast.GtE: (operator.ge, operator.le),
    ast.In: (Field.isin, Field.contains),
}
_WORDS = {"true": True, "false": False, "null": None}
_HELP = "write tests such as price < 50, brand in ['a', 'b'] or col('unit price') is None"


def parse_where(text: str | None) -> Filter | None:
    if text is None:
        return None
    limits.check("the length of --where", len(text), limits.TEXT_LENGTH)
    try:
        return _filter(ast.parse(text.strip(), mode="eval").body)
    except SyntaxError as error:
        raise InvalidArgument(f"--where cannot be read: {error.msg}; {_HELP}") from None
    except (RecursionError, MemoryError):
        raise InvalidArgument("--where is nested too deeply") from None


def _filter(node: ast.expr) -> Filter:
    match node:
        case ast.BoolOp(op, values):
            join = operator.and_ if isinstance(op, ast.And) else operator.or_
            return reduce(join, map(_filter, values))
        case ast.UnaryOp(ast.Not(), operand):
            return ~_filter(operand)
        case ast.Compare(left, tests, rights):
            return reduce(operator.and_, map(_test, [left, *rights], tests, rights))
    if (field := _field(node)) is not None:
        return field == True  # noqa: E712
    raise _misfit(node)


def _test(left: ast.expr, test: ast.cmpop, right: ast.expr) -> Filter:
    if isinstance(test, ast.NotIn | ast.IsNot):
        return ~_test(left, ast.In() if isinstance(test, ast.NotIn) else ast.Is(), right)
    field, is_turned = _field(left), _field(left) is None
    if is_turned:
        field = _field(right)
    if field is None:
        raise _misfit(ast.Compare(left, [test], [right]))
    value = _value(left if is_turned else right)
    if value is None and isinstance(test, ast.Is | ast.Eq | ast.NotEq):
        return ~field.is_null() if isinstance(test, ast.NotEq) else field.is_null()
    result: Filter = _COMPARISONS.get(type(test), _COMPARISONS[ast.Eq])[is_turned](field, value)
    return result


def _field(node: ast.expr) -> Field | None:
    match node:
        case ast.Name(name) if name.lower() not in _WORDS:
            return col(name)
        case ast.Call(ast.Name("col"), [ast.Constant(str(name))], []):
            return col(name)
    return None


def _value(node: ast.expr) -> Any:
    match node:
        case ast.Name(name) if name.lower() in _WORDS:
            return _WORDS[name.lower()]
        case ast.Name(name):
            raise InvalidArgument(f"--where compares two fields; for a text, write '{name}'")
        case ast.Constant(value):
            return value
        case ast.UnaryOp(ast.USub(), ast.Constant(int(number) | float(number))):
            return -number
        case ast.List(items) | ast.Tuple(items) | ast.Set(items):
            return list(map(_value, items))
    raise _misfit(node)


def _misfit(node: ast.expr) -> InvalidArgument:
    return InvalidArgument(f"--where cannot use {limits.quoted(ast.unparse(node))}; {_HELP}")
