"""Checking a formula against a schema, and working out its value and its bounds.

NaN stands for a gap throughout, and for a result that is not finite.
"""

import functools
import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from nearkin.core import expressions
from nearkin.core.columns import Column, ColumnType, cast_column
from nearkin.core.expressions import Expression, Field, Filter, Path
from nearkin.core.limits import quoted
from nearkin.core.schema import Schema
from nearkin.errors import InvalidArgument
from nearkin_server.arrays import Doubles, Ints, Mask
from nearkin_server.segment.columns import Layer, StoredColumn
from nearkin_server.segment.filters.conditions import Columns, Condition, matches
from nearkin_server.segment.filters.derived import derived
from nearkin_server.segment.filters.json_paths import values_at
from nearkin_server.storage.arrow import from_arrow, to_arrow, to_mask

_EARTH_RADIUS_KM = 6371.0088
_MICROSECONDS = 1e6
# The origin of a decay is rounded to this many steps for each half-life; see `Formula.key`.
_ORIGIN_STEPS = 64


class Cells(NamedTuple):
    """The rows of a segment that a formula is evaluated for."""

    column: Columns
    #: None for all of them.
    rows: Ints | None = None
    #: Whether to round the origin of each decay.
    is_rounded: bool = False

    def numbers(self, name: str, path: Path) -> Doubles:
        stored = self.column(name)
        if self.rows is None:
            whole = stored.map(lambda layer: pa.array(_numbers_in(layer, path)))
            return np.asarray(whole)
        cells = stored.take(self.rows)
        return _numbers_in(Layer(to_arrow(cells)), path) if cells.type == "json" else _floats(cells)

    def matches(self, condition: Condition) -> Mask:
        if self.rows is None:
            return to_mask(condition.evaluate(self.column))
        cells = {name: self.column(name).take(self.rows) for name in condition.fields}
        return matches([condition], cells)


class Bounds(NamedTuple):
    """What holds for the value of a formula in every row that has one."""

    low: float
    high: float
    #: The most that rounding the origins of its decays changes it by.
    drift: float = 0

    @property
    def size(self) -> float:
        return max(-self.low, self.high)


_UNBOUNDED = Bounds(-math.inf, math.inf, math.inf)


class Formula(ABC):
    """A formula that `compile_formula` has checked against a schema. Any thread may use it."""

    #: The columns that it reads.
    fields: tuple[str, ...] = ()

    @abstractmethod
    def key(self, is_rounded: bool) -> Hashable:
        """Equal for equal formulas. A decay from the present moment differs on every call, but
        with its origin rounded it stays the same for a while."""

    @abstractmethod
    def values(self, cells: Cells) -> Any:
        """An array, or one number for all the rows. The caller silences NumPy's warnings."""

    @abstractmethod
    def bounds(self, column: Columns) -> Bounds:
        """They come from the extremes of each column, which are found only once."""


def compile_formula(
    expression: Expression,
    schema: Schema,
    compile_filter: Callable[[Filter, Schema], Condition],
    skips_gaps: bool,
) -> Formula:
    """If it `skips_gaps`, as a boost does, a term of a sum that has a gap adds 0."""

    def visit(node: Expression) -> Formula:
        match node:
            case expressions.Constant():
                return _Constant(node.value)
            case Field():
                return _field(node, schema)
            case expressions.Arithmetic():
                operands = list(map(visit, node.operands))
                if node.operation == "sum" and skips_gaps:
                    operands = list(map(without_gaps, operands))
                return _Arithmetic(node.operation, operands)
            case Filter():
                return _Matches(compile_filter(node, schema))
            case expressions.Decay():
                return _decay(node, schema, visit)
            case expressions.KmFrom():
                return _KmFrom(visit(node.latitude), visit(node.longitude), node.point)
        raise AssertionError(node)

    return visit(expression)


def without_gaps(formula: Formula) -> Formula:
    """The formula, with 0 in place of each gap."""
    is_full = isinstance(formula, _Constant | _Matches)
    return formula if is_full else _Arithmetic("fill", [formula])


def type_at(schema: Schema, name: str, path: Path) -> ColumnType:
    """The type of a field, which must be able to have this path."""
    type = schema.type_of(name)
    if path and type not in ("json", "null"):
        raise InvalidArgument(f"{quoted(name)} holds {type} values; only JSON has paths")
    return type


def _field(field: Field, schema: Schema) -> Formula:
    type = type_at(schema, field.name, field.path)
    if type not in ("null", "int", "float", "bool", "json"):
        advice = "use decay, or" if type == "timestamp" else "use"
        raise InvalidArgument(
            f"{quoted(field.name)} holds {type} values, which are not numbers; "
            f"{advice} a filter on it, which counts as 1 or 0"
        )
    return _Field(field.name, field.path)


def _decay(
    decay: expressions.Decay, schema: Schema, visit: Callable[[Expression], Formula]
) -> Formula:
    operand, origin = decay.operand, decay.origin
    type = type_at(schema, operand.name, operand.path) if isinstance(operand, Field) else "float"
    if isinstance(operand, Field) and type == "timestamp":
        if origin.type not in ("timestamp", "string"):
            raise InvalidArgument(
                f"{quoted(operand.name)} holds timestamps, so its decay needs a time as its origin"
            )
        moment = cast_column(origin, type, quoted(operand.name)).values.item()
        return _Decay(_Field(operand.name, ()), moment, decay.half_life * _MICROSECONDS)
    if type == "null":
        return visit(operand)
    numbers = visit(operand)
    if origin.type not in ("int", "float"):
        raise InvalidArgument(
            f"the decay of numbers needs a number as its origin, not a {origin.type}"
        )
    return _Decay(numbers, float(origin.values.item()), decay.half_life)


class _Constant(Formula):
    """One number for every row."""

    def __init__(self, value: float) -> None:
        self._value = value

    def key(self, is_rounded: bool) -> Hashable:
        return self._value

    def values(self, cells: Cells) -> Any:
        return np.float64(self._value)

    def bounds(self, column: Columns) -> Bounds:
        return Bounds(self._value, self._value)


class _Field(Formula):
    """The numbers in a column, or at a path of a JSON one."""

    def __init__(self, name: str, path: Path) -> None:
        self.fields, self._path = (name,), path

    def key(self, is_rounded: bool) -> Hashable:
        return "field", self.fields, self._path

    def values(self, cells: Cells) -> Any:
        return cells.numbers(self.fields[0], self._path)

    def bounds(self, column: Columns) -> Bounds:
        return _extremes(column(self.fields[0]), self._path)


class _Matches(Formula):
    """1 where a filter matches, and 0 in any other row."""

    def __init__(self, condition: Condition) -> None:
        self.fields, self._condition = condition.fields, condition

    def key(self, is_rounded: bool) -> Hashable:
        return "matches", self._condition.key

    def values(self, cells: Cells) -> Any:
        return cells.matches(self._condition).astype(np.float64)

    def bounds(self, column: Columns) -> Bounds:
        return Bounds(0, 1)


class _Arithmetic(Formula):
    """One of the `_OPERATIONS`, on other formulas."""

    def __init__(self, operation: str, operands: Sequence[Formula]) -> None:
        self.fields = fields_of(operands)
        self._operation, self._operands = operation, operands

    def key(self, is_rounded: bool) -> Hashable:
        return self._operation, *[operand.key(is_rounded) for operand in self._operands]

    def values(self, cells: Cells) -> Any:
        return _OPERATIONS[self._operation][0](*[own.values(cells) for own in self._operands])

    def bounds(self, column: Columns) -> Bounds:
        bounds = _OPERATIONS[self._operation][1](*[own.bounds(column) for own in self._operands])
        if math.isfinite(bounds.low + bounds.high + bounds.drift):
            return bounds
        if math.isfinite(bounds.drift):
            return _UNBOUNDED._replace(drift=bounds.drift)
        return _UNBOUNDED if self.key(True) != self.key(False) else _UNBOUNDED._replace(drift=0)


class _Decay(Formula):
    """1 at an origin, and half as much for each half-life away from it."""

    def __init__(self, operand: Formula, origin: float, half_life: float) -> None:
        self.fields = operand.fields
        self._operand, self._origin, self._half_life = operand, origin, half_life
        step = half_life / _ORIGIN_STEPS
        self._rounded = origin - math.remainder(origin, step) if step > 0 else origin

    def key(self, is_rounded: bool) -> Hashable:
        origin = self._rounded if is_rounded else self._origin
        return "decay", self._operand.key(is_rounded), origin, self._half_life

    def values(self, cells: Cells) -> Any:
        origin = self._rounded if cells.is_rounded else self._origin
        return np.exp2(np.abs(_finite(self._operand.values(cells)) - origin) / -self._half_life)

    def bounds(self, column: Columns) -> Bounds:
        drift = 0 if isinstance(self._operand, _Field) else self._operand.bounds(column).drift
        shift = drift + abs(self._origin - self._rounded)
        return Bounds(0, 1, shift * math.log(2) / self._half_life)


class _KmFrom(Formula):
    """The distance from a point along the surface of the Earth."""

    def __init__(self, latitude: Formula, longitude: Formula, point: tuple[float, float]) -> None:
        self.fields = fields_of([latitude, longitude])
        self._latitude, self._longitude, self._point = latitude, longitude, point

    def key(self, is_rounded: bool) -> Hashable:
        return "km_from", self._latitude.key(False), self._longitude.key(False), self._point

    def values(self, cells: Cells) -> Any:
        """By the haversine formula, which stays precise for places that are close together."""
        north, east = np.radians(self._point)
        latitudes = np.radians(self._latitude.values(cells))
        longitudes = np.radians(self._longitude.values(cells))
        across = math.cos(north) * np.cos(latitudes) * np.sin((longitudes - east) / 2) ** 2
        haversine = np.sin((latitudes - north) / 2) ** 2 + across
        return 2 * _EARTH_RADIUS_KM * np.arcsin(np.sqrt(haversine.clip(0, 1)))

    def bounds(self, column: Columns) -> Bounds:
        return Bounds(0, math.pi * _EARTH_RADIUS_KM)


def fields_of(parts: Sequence[Formula | Condition]) -> tuple[str, ...]:
    return tuple(dict.fromkeys([field for part in parts for field in part.fields]))


def _floats(cells: Column) -> Doubles:
    if cells.type == "null":
        return np.full(cells.size, np.nan)
    values = cells.values.astype(np.float64, copy=False)
    return values if cells.present is None else np.where(cells.present, values, np.nan)


def _numbers_in(layer: Layer, path: Path) -> Doubles:
    is_json = layer.type == "json"
    return _floats(from_arrow(values_at(layer, path).numbers) if is_json else layer.numbers)


def _extremes(column: StoredColumn, path: Path) -> Bounds:
    def find(layer: Layer) -> tuple[float, float]:
        numbers = _numbers_in(layer, path)
        low = np.fmin.reduce(numbers, initial=math.inf)
        return float(low), float(np.fmax.reduce(numbers, initial=-math.inf))

    low, high = math.inf, -math.inf
    for layer in [layer for layer in column.layers if layer.type != "null"]:
        least, most = derived(layer, ("extremes", path), functools.partial(find, layer))
        low, high = min(low, least), max(high, most)
    return Bounds(low, high) if low <= high else Bounds(0, 0)


def _finite(values: Any, otherwise: float = math.nan) -> Any:
    return np.where(np.isfinite(values), values, otherwise)


def _sum_bounds(*terms: Bounds) -> Bounds:
    return Bounds(*map(sum, zip(*terms, strict=True)))


def _product_bounds(left: Bounds, right: Bounds) -> Bounds:
    if math.inf in (left.size, right.size):
        return _UNBOUNDED
    corners = [a * b for a in (left.low, left.high) for b in (right.low, right.high)]
    return Bounds(min(corners), max(corners), left.size * right.drift + right.size * left.drift)


def _quotient_bounds(dividend: Bounds, divisor: Bounds) -> Bounds:
    if divisor.low <= 0 <= divisor.high:
        return _UNBOUNDED
    least = min(abs(divisor.low), abs(divisor.high))
    reciprocal = Bounds(1 / divisor.high, 1 / divisor.low, divisor.drift / least / least)
    return _product_bounds(dividend, reciprocal)


def _log1p_bounds(operand: Bounds) -> Bounds:
    low, high, drift = operand
    return Bounds(math.log1p(low), math.log1p(high), drift / (1 + low)) if low > -1 else _UNBOUNDED


#: For each operation, its values from those of its operands, and its bounds from theirs.
#: Infinities are left in wherever the next operation cannot turn them into a finite number.
_OPERATIONS: dict[str, tuple[Callable[..., Any], Callable[..., Bounds]]] = {
    "sum": (lambda *terms: functools.reduce(operator.add, terms), _sum_bounds),
    "product": (
        lambda *factors: functools.reduce(operator.mul, factors),
        lambda *factors: functools.reduce(_product_bounds, factors),
    ),
    "quotient": (lambda dividend, divisor: dividend / _finite(divisor), _quotient_bounds),
    "log1p": (np.log1p, _log1p_bounds),
    "fill": (
        lambda values: _finite(values, 0),
        lambda own: Bounds(min(own.low, 0), max(own.high, 0), own.drift),
    ),
}
