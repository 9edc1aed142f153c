"""Parsing `--where` into a filter, and `--boost` into a formula. The text is never run."""

import ast
import operator
from collections.abc import Callable
from functools import reduce
from typing import Any, TypeVar, cast

from nearkin.core import limits
from nearkin.core.expressions import Expression, Field, Filter, Formula, as_expression, col, km_from
from nearkin.errors import InvalidArgument

T = TypeVar("T")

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
_ARITHMETIC: dict[type, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}
# The methods of a field that take values, and how many.
_METHODS = {
    "isin": 1,
    "contains": 1,
    "contains_any": 1,
    "contains_all": 1,
    "startswith": 1,
    "is_null": 0,
    "log1p": 0,
    "decay": 2,
}
_WORDS = {"true": True, "false": False, "null": None}
_HELP = {
    "--where": "write tests such as price < 50, brand in ['a', 'b'], title.startswith('Star'), "
    "attrs['size'] == 42, km_from(lat, lon, (48.85, 2.35)) < 5 or col('unit price') is None",
    "--boost": "write a formula such as 0.05 * sales.log1p() + 0.1 * (stock > 0)",
}


class _Misfit(Exception):
    """A part of the text that has no meaning here."""


def parse_where(text: str | None) -> Filter | None:
    return None if text is None else _parse("--where", text, _filter)


def parse_boost(text: str | None) -> Expression | None:
    return None if text is None else _parse("--boost", text, _expression)


def _parse(option: str, text: str, read: Callable[[ast.expr], T]) -> T:
    limits.check(f"the length of {option}", len(text), limits.TEXT_LENGTH)
    try:
        return read(ast.parse(text.strip(), mode="eval").body)
    except SyntaxError as error:
        raise InvalidArgument(f"{option} cannot be read: {error.msg}; {_HELP[option]}") from None
    except UnicodeError:
        raise InvalidArgument(f"{option} cannot be read: it is not UTF-8 text") from None
    except (RecursionError, MemoryError):
        raise InvalidArgument(f"{option} is nested too deeply") from None
    except _Misfit as error:
        raise InvalidArgument(f"{option} cannot use {error}; {_HELP[option]}") from None


def _filter(node: ast.expr) -> Filter:
    match expression := _expression(node):
        case Filter():
            return expression
        case Field():
            return expression == True  # noqa: E712
    raise _misfit(node)


def _expression(node: ast.expr) -> Expression:
    match node:
        case ast.BoolOp(op, values):
            join = operator.and_ if isinstance(op, ast.And) else operator.or_
            return reduce(join, map(_filter, values))
        case ast.UnaryOp(ast.Not(), operand):
            return ~_filter(operand)
        case ast.UnaryOp(ast.USub(), operand):
            return -_expression(operand)
        case ast.Compare(left, tests, rights):
            return reduce(operator.and_, map(_test, [left, *rights], tests, rights))
        case ast.BinOp(left, op, right) if type(op) in _ARITHMETIC:
            return cast(Expression, _ARITHMETIC[type(op)](_expression(left), _expression(right)))
        case ast.Constant(int(number) | float(number)):
            return as_expression(number)
        case ast.Call(ast.Name("km_from"), [latitude, longitude, point], []):
            return km_from(_coordinate(latitude), _coordinate(longitude), _value(point))
        case ast.Call(ast.Attribute(owner, name), values, []) if _METHODS.get(name) == len(values):
            if not (method := getattr(_expression(owner), name, None)):
                raise _misfit(node)
            return cast(Expression, method(*map(_value, values)))
    return _field(node)


def _test(left: ast.expr, test: ast.cmpop, right: ast.expr) -> Filter:
    if isinstance(test, ast.NotIn | ast.IsNot):
        return ~_test(left, ast.In() if isinstance(test, ast.NotIn) else ast.Is(), right)
    is_turned = _is_value(left)
    subject, other = (right, left) if is_turned else (left, right)
    formula = None if _is_value(subject) else _expression(subject)
    # A bare name beside a field is far more often a text that lacks its quotes than a field.
    is_value = _is_value(other) or (isinstance(other, ast.Name) and isinstance(formula, Field))
    value = _value(other) if is_value else _expression(other)
    needs_field = value is None or isinstance(test, ast.In)
    if not isinstance(formula, Field if needs_field else Formula):
        raise _misfit(ast.Compare(left, [test], [right]))
    if isinstance(formula, Field) and value is None and type(test) in (ast.Is, ast.Eq, ast.NotEq):
        return ~formula.is_null() if isinstance(test, ast.NotEq) else formula.is_null()
    result: Filter = _COMPARISONS.get(type(test), _COMPARISONS[ast.Eq])[is_turned](formula, value)
    return result


def _field(node: ast.expr) -> Field:
    match node:
        case ast.Name(name) if name.lower() not in _WORDS:
            return col(name)
        case ast.Call(ast.Name("col"), [ast.Constant(str(name))], []):
            return col(name)
        case ast.Subscript(owner, step):
            return _field(owner)[_value(step)]
    raise _misfit(node)


def _coordinate(node: ast.expr) -> Field:
    match node:
        case ast.Constant(str(name)):
            return col(name)
    return _field(node)


def _is_value(node: ast.expr) -> bool:
    match node:
        case ast.Name(name):
            return name.lower() in _WORDS
        case ast.UnaryOp(ast.USub(), ast.Constant()):
            return True
    return isinstance(node, ast.Constant | ast.List | ast.Tuple | ast.Set)


def _value(node: ast.expr) -> Any:
    match node:
        case ast.Name(name) if name.lower() in _WORDS:
            return _WORDS[name.lower()]
        case ast.Name(name):
            raise _Misfit(f"the bare name {name}; for a text, write '{name}'")
        case ast.Constant(value):
            return value
        case ast.UnaryOp(ast.USub(), ast.Constant(int(number) | float(number))):
            return -number
        case ast.List(items) | ast.Tuple(items) | ast.Set(items):
            return list(map(_value, items))
    raise _misfit(node)


def _misfit(node: ast.expr) -> _Misfit:
    return _Misfit(limits.quoted(ast.unparse(node)))
