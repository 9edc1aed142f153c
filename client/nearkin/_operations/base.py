"""What all operations share."""

from collections.abc import Callable, Generator
from typing import Any, TypeVar

from numpy.typing import NDArray

from nearkin.core.arguments import text
from nearkin.core.rpc import Rpc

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
