"""A file as a run of pages of Arrow columns."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from nearkin.core.limits import quoted
from nearkin.errors import InvalidArgument

PAGE_BYTES = 8 << 20
#: The type of a column of nested or mixed values. Its `storage` holds their JSON texts.
JSON = pa.json_()


class Page(NamedTuple):
    """A run of rows that is small enough to hold in memory."""

    #: Each row's number in the file, from 1, as an editor or a spreadsheet shows it.
    rows: NDArray[np.int64]
    #: A column that a page lacks has no value there.
    columns: dict[str, Any]

    def first(self, count: int) -> "Page":
        return Page(self.rows[:count], {name: c[:count] for name, c in self.columns.items()})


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
    #: False if the format has no type for dates, so that they come as text.
    has_dates: bool = True
    #: What a user should know about how it was read.
    notes: list[str] = field(default_factory=list)
    #: Whether its floats were read from digits, though their cells are not text.
    is_written: bool = False
    #: What the file records: "metric", "dtype", "feature_names", "id" and the types of "columns".
    hints: dict[str, Any] = field(default_factory=dict)


def numbered(parts: Iterable[dict[str, Any]]) -> Iterator[Page]:
    """The pages of a format in which every row is data."""
    first = 1
    for columns in parts:
        size = len(next(iter(columns.values()), ()))
        yield Page(np.arange(first, first + size), columns)
        first += size


def rows_per_page(row_bytes: float) -> int:
    # Each cell of a short row may become a Python object, which is far larger.
    return max(int(PAGE_BYTES // max(row_bytes, 64)), 1)


def bad_cell(path: Path, row: int, name: str, problem: str) -> InvalidArgument:
    return InvalidArgument(f"{path.name}: row {row}, column {quoted(name)}: {problem}")


def listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - 20} more" if len(names) > 20 else ""
    return ", ".join(map(quoted, names[:20])) + more


def is_string(type: Any) -> bool:
    return bool(pa.types.is_string(type) or pa.types.is_large_string(type))


def unquoted(array: Any) -> Any:
    """A column of `JSON` as a text table would have it: its strings without their quotes."""
    texts = array.storage
    if not pc.starts_with(texts, '"').true_count:
        return texts
    cells = [json.loads(c) if c and c[0] == '"' else c for c in texts.to_pylist()]
    return pa.array(cells, pa.string())
