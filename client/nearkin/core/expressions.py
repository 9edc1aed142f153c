"""Filters and boosts: one typed tree, which is built with :func:`col` and Python's operators."""

import math
import operator
from collections.abc import Iterable, Set
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any, Literal, NoReturn

import numpy as np

from nearkin.core.columns import DTYPES, Column, as_column, nulls, timestamps
from nearkin.core.limits import quoted
from nearkin.errors import InvalidArgument

Operator = Literal[
    "eq", "ne", "lt", "le", "gt", "ge", "in", "is_null",
    "contains", "contains_any", "contains_all", "startswith",
]  # fmt: skip
Operation = Literal["sum", "product", "quotient", "log1p"]
#: The keys and the places in lists that lead to a part of a JSON value.
Path = tuple[str | int, ...]

_NOT_A_BOOLEAN = (
    "a filter has no truth value: write (a) & (b) for 'and', (a) | (b) for 'or' and ~(a) for "
    "'not', with each comparison in parentheses; write (col('x') > 1) & (col('x') < 5) for a "
    "range, and col('x').isin([...]) or col('x').contains(...) for 'in'"
)


class Expression:
    """A number for each row, which ``boost=`` takes. A filter counts as 1 or 0."""

    # A NumPy number on the left of an operator then leaves the work to this class.
    __array_ufunc__ = None

    def __add__(self, other: "Expression | float") -> "Formula":
        return Arithmetic.of("sum", self, other)

    def __radd__(self, other: float) -> "Formula":
        return Arithmetic.of("sum", other, self)

    def __sub__(self, other: "Expression | float") -> "Formula":
        return self + -as_expression(other)

    def __rsub__(self, other: float) -> "Formula":
        return other + -self

    def __mul__(self, other: "Expression | float") -> "Formula":
        return Arithmetic.of("product", self, other)

    def __rmul__(self, other: float) -> "Formula":
        return Arithmetic.of("product", other, self)

    def __truediv__(self, other: "Expression | float") -> "Formula":
        return Arithmetic("quotient", (self, as_expression(other)))

    def __rtruediv__(self, other: float) -> "Formula":
        return Arithmetic("quotient", (as_expression(other), self))

    def __neg__(self) -> "Formula":
        return -1 * self

    def __bool__(self, *_: object) -> NoReturn:
        raise InvalidArgument(_NOT_A_BOOLEAN)


class Filter(Expression):
    """A condition on rows.

    As in SQL, a missing value matches neither a comparison nor its negation.
    """

    def __and__(self, other: "Filter") -> "Filter":
        return Junction.of("all", self, other)

    def __or__(self, other: "Filter") -> "Filter":
        return Junction.of("any", self, other)

    def __invert__(self) -> "Filter":
        return Negation(self)


class Formula(Expression):
    """An expression that is not a filter. Comparing it makes one."""

    __hash__ = object.__hash__

    def __eq__(self, value: Any) -> Filter:  # type: ignore[override]
        return self._compare("eq", value)

    def __ne__(self, value: Any) -> Filter:  # type: ignore[override]
        return self._compare("ne", value)

    def __lt__(self, value: Any) -> Filter:
        return self._compare("lt", value)

    def __le__(self, value: Any) -> Filter:
        return self._compare("le", value)

    def __gt__(self, value: Any) -> Filter:
        return self._compare("gt", value)

    def __ge__(self, value: Any) -> Filter:
        return self._compare("ge", value)

    def log1p(self) -> "Formula":
        """The natural logarithm of 1 plus this, which tames counts such as sales."""
        return Arithmetic("log1p", (self,))

    def decay(self, origin: Any, half_life: timedelta | np.timedelta64 | float) -> "Formula":
        """1 at ``origin``, and half as much for each ``half_life`` away from it, on either side.

        For a timestamp field they are a time, and a ``timedelta`` or a number of seconds.
        """
        if isinstance(half_life, timedelta):
            half_life = half_life.total_seconds()
        elif isinstance(half_life, np.timedelta64):
            half_life = _seconds(half_life)
        column = _plain_cell(origin) or as_column([origin], "the origin of a decay")
        return Decay(self, column, _finite(half_life, "half_life"))

    def _compare(self, operator: Operator, value: object) -> Filter:
        return Comparison(self, operator, as_expression(value))

    # `&` binds tighter than `<`, so these are reached when the parentheses are left out.
    __and__ = __rand__ = __or__ = __ror__ = __invert__ = Expression.__bool__


class Field(Formula):
    """A column, or a part of a JSON one; see :func:`col`."""

    def __init__(self, name: str, path: Path = ()) -> None:
        self.name = name
        self.path = path

    def __repr__(self) -> str:
        return f"col({self.name!r})" + "".join(f"[{step!r}]" for step in self.path)

    def __getitem__(self, step: str | int) -> "Field":
        """The value under a key of a JSON object, or at a place in a JSON list."""
        if not isinstance(step, str | int | np.integer):
            raise InvalidArgument(f"{self!r} takes a key or a place in a list, not {quoted(step)}")
        return Field(
            self.name, (*self.path, step if isinstance(step, str) else operator.index(step))
        )

    # With `__getitem__` alone, Python would take a field for a sequence that never ends.
    __iter__ = None
    __contains__ = Expression.__bool__

    def isin(self, values: Iterable[Any]) -> Filter:
        """The value is one of these."""
        return self._test("in", values)

    def contains(self, item: str | int) -> Filter:
        """The field is a list that has this item, or a text that has it as a part."""
        return self._test("contains", [item])

    def contains_any(self, items: Iterable[str | int]) -> Filter:
        """The field is a list that has at least one of these items."""
        return self._test("contains_any", items)

    def contains_all(self, items: Iterable[str | int]) -> Filter:
        """The field is a list that has each of these items."""
        return self._test("contains_all", items)

    def startswith(self, prefix: str) -> Filter:
        """The field is a text that begins with this."""
        return self._test("startswith", [prefix])

    def is_null(self) -> Filter:
        """The row has no value in this field."""
        return FieldTest(self.name, "is_null", nulls(0), self.path)

    def _compare(self, operator: Operator, value: object) -> Filter:
        if isinstance(value, Expression):
            return Comparison(self, operator, value)
        return self._test(operator, [value])

    def _test(self, operator: Operator, values: Iterable[Any]) -> Filter:
        if type(values) is list and len(values) == 1 and (column := _plain_cell(values[0])):
            return FieldTest(self.name, operator, column, self.path)
        if type(values) is np.ndarray and (values.dtype, values.ndim) == (DTYPES["int"], 1):
            return FieldTest(self.name, operator, Column("int", values.copy()), self.path)
        cells = list(values) if isinstance(values, Set) else values
        column = as_column(cells, f"the filter on {self.name!r}")
        if column.present is not None and not column.present.all():
            raise InvalidArgument(f"None and NaN match nothing; use {self!r}.is_null()")
        # A filter must not change when the caller's array does.
        return FieldTest(self.name, operator, Column(column.type, column.values.copy()), self.path)


@dataclass(frozen=True, eq=False)
class FieldTest(Filter):
    """A filter that compares one field with some values."""

    field: str
    operator: Operator
    values: Column
    path: Path = ()


@dataclass(frozen=True, eq=False)
class Comparison(Filter):
    """A filter that compares two numbers which are worked out for each row."""

    left: Expression
    operator: Operator
    right: Expression


@dataclass(frozen=True, eq=False)
class Negation(Filter):
    """The result of ``~``."""

    operand: Filter


@dataclass(frozen=True, eq=False)
class Junction(Filter):
    """The result of ``&`` or ``|``."""

    kind: Literal["all", "any"]
    operands: tuple[Filter, ...]

    @classmethod
    def of(cls, kind: Literal["all", "any"], *operands: object) -> "Junction":
        # Flattened, so that a long chain of `&` stays shallow.
        flat: list[Filter] = []
        for operand in operands:
            if not isinstance(operand, Filter):
                raise InvalidArgument(_NOT_A_BOOLEAN)
            if isinstance(operand, Junction) and operand.kind == kind:
                flat += operand.operands
            else:
                flat.append(operand)
        return cls(kind, tuple(flat))


@dataclass(frozen=True, eq=False)
class Constant(Formula):
    """The same number for every row."""

    value: float


@dataclass(frozen=True, eq=False)
class Arithmetic(Formula):
    """The result of an arithmetic operator, or of ``log1p``."""

    operation: Operation
    operands: tuple[Expression, ...]

    @classmethod
    def of(cls, operation: Literal["sum", "product"], *operands: object) -> "Arithmetic":
        flat: list[Expression] = []
        for operand in map(as_expression, operands):
            if isinstance(operand, Arithmetic) and operand.operation == operation:
                flat += operand.operands
            else:
                flat.append(operand)
        return cls(operation, tuple(flat))


@dataclass(frozen=True, eq=False)
class Decay(Formula):
    """The result of ``decay``."""

    operand: Expression
    #: One time or number.
    origin: Column
    half_life: float

    def __post_init__(self) -> None:
        origin = self.origin
        if origin.size != 1 or not (origin.present is None or origin.present.all()):
            raise InvalidArgument("the origin of a decay must be one time or number")
        if not 0 < self.half_life < math.inf:
            raise InvalidArgument(f"half_life must be above 0 and finite, but is {self.half_life}")


@dataclass(frozen=True, eq=False)
class KmFrom(Formula):
    """The result of :func:`km_from`."""

    latitude: Field
    longitude: Field
    point: tuple[float, float]

    def __post_init__(self) -> None:
        latitude, longitude = self.point
        if not (abs(latitude) <= 90 and abs(longitude) <= 360):
            raise InvalidArgument(f"{self.point} is not a latitude and a longitude, in degrees")


def col(name: str) -> Field:
    """A metadata field, ``"label"`` or ``"id"``, to build a filter or a boost from.

    ``(col("price") < 50) & col("brand").isin(["a", "b"])``
    """
    return Field(name)


def km_from(latitude: str | Field, longitude: str | Field, point: Iterable[float]) -> Formula:
    """Each row's distance in kilometres from a point, along the surface of the Earth.

    ``km_from("lat", "lon", (48.85, 2.35)) < 5``

    Args:
        latitude: The field that holds the rows' latitudes, in degrees.
        longitude: Likewise.
        point: A latitude and a longitude.
    """
    try:
        north, east = point
    except (TypeError, ValueError):
        raise InvalidArgument(f"{quoted(point)} is not a latitude and a longitude") from None
    first, second = (own if isinstance(own, Field) else Field(own) for own in (latitude, longitude))
    return KmFrom(first, second, (_finite(north, "a latitude"), _finite(east, "a longitude")))


def as_expression(operand: object) -> Expression:
    if isinstance(operand, Expression):
        return operand
    return Constant(_finite(operand, "a constant in a formula"))


def _finite(value: object, what: str) -> float:
    """A number, read as a cell is, so that a `Decimal` or a float32 keeps its digits."""
    if isinstance(value, float) and math.isfinite(value):
        return float(value)
    column = _plain_cell(value) or as_column([value], what)
    if column.type not in ("int", "float", "bool"):
        raise InvalidArgument(f"{what} must be a finite number, not {quoted(value)}")
    return float(column.values[0])


def _plain_cell(value: object) -> Column | None:
    """The commonest values as a column, in a fraction of the time that `as_column` takes."""
    if isinstance(value, float) and math.isfinite(value):
        return Column("float", np.array([value]))
    if type(value) in (int, np.int64) and -(2**63) <= value < 2**63:  # type: ignore[operator]
        return Column("int", np.array([value], DTYPES["int"]))
    if type(value) is str and len(value) < 256 and value.isascii():
        return Column("string", np.array([value], object))
    if type(value) is datetime:
        return Column("timestamp", np.array([timestamps.from_date(value)], DTYPES["timestamp"]))
    return None


def _seconds(duration: np.timedelta64) -> float:
    if np.datetime_data(duration.dtype)[0] in ("Y", "M", "generic"):
        raise InvalidArgument(f"half_life has no fixed length: {quoted(duration)}; give it in days")
    return float(duration / np.timedelta64(1, "s"))
