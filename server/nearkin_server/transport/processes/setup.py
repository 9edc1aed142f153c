"""How many workers a server has, and what each is told as it starts."""

import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NamedTuple

from nearkin_server.collection.engine import Engine
from nearkin_server.collection.read_only import ReadOnlyEngine
from nearkin_server.memory import MemoryBudget
from nearkin_server.service.methods import Method

# A worker without data takes about a tenth of this.
_BUDGET_FOR_EACH = 1 << 30

#: Opens a worker's engine, to be closed by the stack, and gives it with the methods that other
#: nodes call. It is pickled.
OpenFollower = Callable[[ExitStack, MemoryBudget], tuple[Engine, Sequence[Method]]]


class Setup(NamedTuple):
    """It reaches a worker on its standard input, since a command line would show its secrets."""

    open_follower: OpenFollower
    memory_limit: int
    slow_seconds: float
    is_watched: bool
    logs_json: bool


def default_workers(cores: int, memory_limit: int) -> int:
    """One core is left for merges, index builds and large searches."""
    if sys.platform != "linux":
        return 1
    return max(min(cores - 1, memory_limit // _BUDGET_FOR_EACH), 1)


def follow_directory(
    path: Path, stack: ExitStack, memory: MemoryBudget
) -> tuple[Engine, Sequence[Method]]:
    """Given its path, the `OpenFollower` of a server on one directory."""
    return stack.enter_context(closing(ReadOnlyEngine(path, memory))), ()
