"""What all operations share."""

import operator
import uuid
from collections.abc import Callable, Generator
from typing import Any, NamedTuple, TypeVar

import numpy as np
from google.protobuf.message import Message
from numpy.typing import NDArray

from nearkin import _limits as limits
from nearkin.errors import InvalidArgument

#: The size that large calls are split to.
REQUEST_BYTES = 16 << 20


class Rpc(NamedTuple):
    method: str
    request: Message
    #: In place of the client's timeout.
    timeout: float | None = None
    #: Whether it is a read with a small response, which may share a message with others.
    small: bool = False


#: The parts of a large read, each built when its turn comes. A few are under way at once, so
#: that the server searches one while another is encoded and sent.
Parts = list[Callable[[], Rpc]]
PARTS_AT_ONCE = 3

Result = TypeVar("Result")
Operation = Generator[Rpc | Parts, Any, Result]
#: A digest and the classes that it stands for, by collection and target.
KnownClasses = dict[tuple[str, str], tuple[str, NDArray[Any]]]


class Handle:
    """The part of a collection's handle that does no I/O."""

    def __init__(self, name: str, known_classes: KnownClasses) -> None:
        self.name = text("a collection's name", name)
        self._known_classes = known_classes

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"


def request_id() -> str:
    return uuid.uuid4().hex


def text(what: str, value: object) -> str:
    if not isinstance(value, str):
        raise InvalidArgument(f"{what} must be a string, not {limits.quoted(value)}")
    return limits.check_name(what, value)


def integer(what: str, value: Any, most: int) -> int:
    try:
        return limits.check(what, operator.index(value), most, 1)
    except TypeError:
        raise InvalidArgument(f"{what} must be an integer, not {limits.quoted(value)}") from None


def number(what: str, value: object) -> float:
    if not isinstance(value, int | float | np.integer | np.floating):
        raise InvalidArgument(f"{what} must be a number, not {limits.quoted(value)}")
    return float(value)


def split(sizes: NDArray[np.int64], most_rows: int = limits.ROWS) -> list[slice]:
    """Cut rows of these sizes into runs that each fit a request. There is always one run."""
    ends = np.cumsum(sizes)
    runs: list[slice] = []
    start = 0
    while start < len(sizes) or not runs:
        room = REQUEST_BYTES + (ends[start - 1] if start else 0)
        end = min(max(int(np.searchsorted(ends, room, "right")), start + 1), start + most_rows)
        runs.append(slice(start, end))
        start = end
    return runs
