"""Filters: typed trees that are built with :func:`col` and combined with ``&``, ``|`` and ``~``."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal, NoReturn

from nearkin.core.columns import Column, as_column, nulls
from nearkin.errors import InvalidArgument

Operator = Literal["eq", "ne", "lt", "le", "gt", "ge", "in", "contains", "is_null"]

_NOT_A_BOOLEAN = (
    "a filter has no truth value: write (a) & (b) for 'and', (a) | (b) for 'or' and ~(a) for "
    "'not', with each comparison in parentheses; write (col('x') > 1) & (col('x') < 5) for a "
    "range, and col('x').isin([...]) for 'in'"
)


class Filter:
    """A condition on rows.

    As in SQL, a missing value matches neither a comparison nor its negation.
    """

    def __and__(self, other: "Filter") -> "Filter":
        return Junction.of("all", self, other)

    def __or__(self, other: "Filter") -> "Filter":
        return Junction.of("any", self, other)

    def __invert__(self) -> "Filter":
        return Negation(self)

    def __bool__(self) -> NoReturn:
        raise InvalidArgument(_NOT_A_BOOLEAN)


@dataclass(frozen=True, eq=False)
class FieldTest(Filter):
    """A filter that compares one field with some values."""

    field: str
    operator: Operator
    values: Column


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
            same = isinstance(operand, Junction) and operand.kind == kind
            flat += operand.operands if same and isinstance(operand, Junction) else [operand]
        return cls(kind, tuple(flat))


class Field:
    """A column to test; see :func:`col`."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __repr__(self) -> str:
        return f"col({self.name!r})"

    def __eq__(self, value: Any) -> Filter:  # type: ignore[override]
        return self._test("eq", value)

    def __ne__(self, value: Any) -> Filter:  # type: ignore[override]
        return self._test("ne", value)

    def __lt__(self, value: Any) -> Filter:
        return self._test("lt", value)

    def __le__(self, value: Any) -> Filter:
        return self._test("le", value)

    def __gt__(self, value: Any) -> Filter:
        return self._test("gt", value)

    def __ge__(self, value: Any) -> Filter:
        return self._test("ge", value)

    def isin(self, values: Iterable[Any]) -> Filter:
        """The value is one of these."""
        column = self._values(values)
        # A filter must not change when the caller's array does.
        return FieldTest(self.name, "in", column._replace(values=column.values.copy()))

    def contains(self, item: str) -> Filter:
        """The field is a list that has this item."""
        return self._test("contains", item)

    def is_null(self) -> Filter:
        """The row has no value in this field."""
        return FieldTest(self.name, "is_null", nulls(0))

    def __bool__(self, *_: object) -> NoReturn:
        raise InvalidArgument(_NOT_A_BOOLEAN)

    # `&` binds tighter than `<`, so these are reached when the parentheses are left out.
    __and__ = __rand__ = __or__ = __ror__ = __invert__ = __bool__

    def _test(self, operator: Operator, value: object) -> Filter:
        return FieldTest(self.name, operator, self._values([value]))

    def _values(self, values: Iterable[Any]) -> Column:
        column = as_column(values, f"the filter on {self.name!r}")
        if column.present is not None and not column.present.all():
            raise InvalidArgument(f"None and NaN match nothing; use col({self.name!r}).is_null()")
        return column


def col(name: str) -> Field:
    """A metadata field, ``"label"`` or ``"id"``, to build a filter from.

    ``(col("price") < 50) & col("brand").isin(["a", "b"])``
    """
    return Field(name)
