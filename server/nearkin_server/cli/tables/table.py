"""A file as a run of pages of Arrow columns."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin.core.limits import quoted
from nearkin.errors import InvalidArgument

PAGE_BYTES = 8 << 20


class Page(NamedTuple):
    """A run of rows that is small enough to hold in memory."""

    #: Each row's number in the file, from 1, as an editor or a spreadsheet shows it.
    rows: NDArray[np.int64]
    #: A column that a page lacks has no value there.
    columns: dict[str, Any]


@dataclass
class Table:
    """An opened file of any format. Its reader makes it, and each pass reads its pages anew."""

    path: Path
    #: Reads the file from its start.
    pages: Callable[[], Iterator[Page]]
    #: Whether every cell is text, whatever it stands for.
    is_text: bool = False
    #: False if we made the names of its columns up.
    is_named: bool = True
    #: What a user should know about how it was read.
    notes: list[str] = field(default_factory=list)
    #: What an export recorded: the metric, and the names of the features.
    hints: dict[str, Any] = field(default_factory=dict)


def bad_cell(path: Path, row: int, name: str, problem: str) -> InvalidArgument:
    return InvalidArgument(f"{path.name}: row {row}, column {quoted(name)}: {problem}")
