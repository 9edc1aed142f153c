"""The enums of the protos, by the names that the SDK uses."""

from typing import Any, Generic, TypeVar, cast

from nearkin.core.columns import ColumnType
from nearkin.core.expressions import Operator
from nearkin.core.schema import (
    IndexKind,
    MetricName,
)
from nearkin.core.vectors import Dtype
from nearkin.errors import InvalidArgument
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
