"""CSV and TSV files. Every cell is read as text, so that no guess can change or drop one.

The readers that detect a file's layout by themselves skip rows that they do not understand.
"""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from functools import reduce
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from nearkin.core.limits import quoted
from nearkin.errors import InvalidArgument
from nearkin_server.cli.tables.survey import PATTERNS
from nearkin_server.cli.tables.table import PAGE_BYTES, Page, Table

_SEPARATORS = "\t;|,"  # the comma is last, since it may be a decimal one
_NUMBER = re.compile("|".join(PATTERNS[name] for name in (".", ",", "vector")))
_LINES = 50

Rows = list[tuple[int, list[str]]]


def read(path: Path, header: bool | None) -> Table:
    with path.open(encoding="utf-8-sig", newline="") as file:
        lines = list(islice(file, _LINES))
    csv.field_size_limit(PAGE_BYTES)
    separator, rows = max(((s, _split(lines, s)) for s in _SEPARATORS), key=lambda x: _fit(x[1]))
    if not rows:
        raise InvalidArgument(f"{path.name} has no rows")
    width = _usual_width(rows)
    start = next((n for n, (_, row) in enumerate(rows) if not _is_title(row, width)), 0)
    notes = [f"Row {n + 1} is taken for a title: {quoted(row[0])}." for n, row in rows[:start]]
    skipped, first = rows[start]
    if header is None:
        header = _is_header(path, first, [row for _, row in rows[start + 1 :]])
    names = [name if header and name else f"column {n + 1}" for n, name in enumerate(first)]
    if header and not first[0]:
        names[0] = "Unnamed: 0"  # as pandas calls the index that it wrote
    if not header:
        notes.append(f"Row {skipped + 1} is taken for data; if it is a header, pass --header.")
    for name, count in Counter(names).most_common(1):
        if count > 1:
            raise InvalidArgument(f"{path.name} has {count} columns named {quoted(name)}")
    return Table(
        path, lambda: _pages(path, separator, names, skipped + header), True, header, notes
    )


def _split(lines: list[str], separator: str) -> Rows:
    rows = enumerate(csv.reader(lines, delimiter=separator))
    return [(n, [cell.strip() for cell in row]) for n, row in rows if "".join(row).strip()]


def _usual_width(rows: Rows) -> int:
    widths = Counter(len(row) for _, row in rows)
    return max(widths, key=lambda width: (widths[width], width), default=0)


def _fit(rows: Rows) -> tuple[bool, int]:
    """Whether a separator splits the rows at all, and how many of them alike."""
    width = _usual_width(rows)
    return width > 1, sum(len(row) == width for _, row in rows)


def _is_title(row: list[str], width: int) -> bool:
    filled = sum(map(bool, row))
    has_numbers = any(map(_NUMBER.fullmatch, row))
    return width > 1 and not has_numbers and 2 * filled < width + (len(row) < width)


def _is_header(path: Path, first: list[str], rest: list[list[str]]) -> bool:
    numbers = [cell for cell in first if _NUMBER.fullmatch(cell)]
    if not numbers or (len(numbers) > 2 and numbers == list(map(str, range(len(numbers))))):
        return True
    if not rest or len(numbers) == max(sum(map(bool, map(_NUMBER.fullmatch, r))) for r in rest):
        return False
    raise InvalidArgument(
        f"{path.name}: the first row has both names and numbers, such as {numbers[0]}; "
        "pass --header or --no-header"
    )


def _pages(path: Path, separator: str, names: list[str], skipped: int) -> Iterator[Page]:
    uneven: list[Any] = []

    def on_uneven(row: Any) -> str:
        if not row.text.replace(separator, "").strip():
            return "skip"
        uneven.append(row)
        return "error"

    try:
        # Arrow's own `skip_rows` counts lines, and a quoted cell can have several.
        with path.open(encoding="utf-8", newline="") as file:
            lines = csv.reader(file, delimiter=separator)
            list(islice(lines, skipped))
        reader = pyarrow.csv.open_csv(
            path,
            pyarrow.csv.ReadOptions(
                use_threads=False,
                block_size=PAGE_BYTES,
                skip_rows=lines.line_num,
                column_names=names,
            ),
            pyarrow.csv.ParseOptions(
                delimiter=separator,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=on_uneven,
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )
        first = skipped + 1
        for batch in reader:
            cells = [pc.utf8_trim_whitespace(column) for column in batch.columns]
            filled = [pc.not_equal(column, "") for column in cells]
            kept = np.flatnonzero(reduce(pc.or_, filled))
            cells = [pc.if_else(*pair, None) for pair in zip(filled, cells, strict=True)]
            if len(kept) < len(batch):
                cells = [column.take(kept) for column in cells]
            yield Page(first + kept, dict(zip(names, cells, strict=True)))
            first += len(batch)
    except pa.ArrowInvalid as error:
        if uneven:
            row = uneven[0]
            raise InvalidArgument(
                f"{path.name}: row {row.number} has {row.actual_columns} cells, not "
                f"{row.expected_columns}: {quoted(row.text)}"
            ) from None
        if "Empty CSV" not in str(error):
            raise
