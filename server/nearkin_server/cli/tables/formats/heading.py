"""The top of a text table or a sheet: its titles, and whether it has a header."""

import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from nearkin.core.limits import quoted
from nearkin.errors import InvalidArgument
from nearkin_server.cli.tables.spellings import numbers, vectors

#: The first rows that are not blank, each with its number from 0.
Rows = list[tuple[int, list[str]]]

_NUMBER = re.compile(rf"{numbers.CURRENCY}?(?:{numbers.ANY['.']}|{numbers.ANY[',']})")
_LIST = re.compile(r"(?s)([\w.]+\()?[\[{].*|\(.*,.*|[-+\d.eE,;|\s]+")
_USUAL_NAMES = frozenset(["label", "class", "target", "id", "name", "word", "text"])


class Heading(NamedTuple):
    """What the first rows say about the rest."""

    names: list[str]
    #: How many rows come before the data.
    rows: int
    is_named: bool
    notes: list[str]


def is_number(cell: str) -> bool:
    """Whether it is a number or a vector, which the name of a column seldom is."""
    return bool(
        _NUMBER.fullmatch(cell) or (vectors.starts_like_one(cell) and _LIST.fullmatch(cell))
    )


def usual_width(rows: Rows) -> int:
    plain = [row for _, row in rows if not row[0].startswith("#")]
    widths = Counter(map(len, plain or [row for _, row in rows]))
    return max(widths, key=lambda width: (widths[width], width), default=0)


def read_heading(path: Path, rows: Rows, header: bool | None, has_row_names: bool) -> Heading:
    """`has_row_names` says that a header may lack its first cell, as R writes it."""
    if not rows:
        raise InvalidArgument(f"{path.name} has no rows")
    width = usual_width(rows)
    start = next((n for n, (_, row) in enumerate(rows) if not _is_title(row, width)), 0)
    # A comment may happen to have as many cells as the header below it.
    while rows[start][1][0].startswith("# ") and start + 2 < len(rows):
        if any(map(is_number, rows[start][1] + rows[start + 1][1])):
            break
        start += 1
    skipped, first = rows[start]
    rest = [row for _, row in rows[start + 1 :] if len(row) == width]
    if start and header is not False and _is_commented_header(rows[start - 1][1], first):
        start, header = start - 1, True
        skipped, first = rows[start][0], rows[start][1][1:]
    notes = [
        f"Row {n + 1} is taken for a title: {quoted(' '.join(filter(None, row)))}."
        for n, row in rows[:start]
    ]
    if header is None:
        header = _is_header(path, first, rest)
    if not header:
        notes.append(f"Row {skipped + 1} is taken for data; if it is a header, pass --header.")
        return Heading([f"column {n + 1}" for n in range(len(first))], skipped, False, notes)
    if rest and not any(cell for row in (first, *rest) for cell in row[min(width, len(first)) :]):
        first = (first + [""] * width)[:width]  # Separators end the header, or all rows but it.
    elif has_row_names and len(first) == width - 1:
        first = ["", *first]
    names = [name or f"column {n + 1}" for n, name in enumerate(first)]
    if not first[0]:
        names[0] = "Unnamed: 0"  # as pandas calls the index that it wrote
    for name, count in Counter(names).most_common(1):
        if count > 1:
            raise InvalidArgument(f"{path.name} has {count} columns named {quoted(name)}")
    if len(rest) > 2 and rows[start + 1][1] is rest[0] and _holds_units(rest[0], rest[1:]):
        skipped = rows[start + 1][0]
        notes.append(
            f"Row {skipped + 1} is taken for units: {quoted(' '.join(filter(None, rest[0])))}."
        )
    return Heading(names, skipped + 1, True, notes)


def _holds_units(row: list[str], below: list[list[str]]) -> bool:
    """Whether it has a short word above several columns of numbers, and nothing else."""
    words = {n: cell for n, cell in enumerate(row) if cell}
    return len(words) > 1 and all(
        re.fullmatch(r"\D.{0,9}", cell)
        and not (is_number(cell) or cell in numbers.GAPS)
        and all(is_number(own[n]) for own in below)
        for n, cell in words.items()
    )


def _is_title(row: list[str], width: int) -> bool:
    if row[0].startswith(("#", "sep=")) and (len(row) != width or row[0] == "sep="):
        return True
    filled = sum(map(bool, row))
    has_numbers = any(map(is_number, row))
    # A row that also has too few cells is a title even if it fills exactly half of them.
    is_sparse = 2 * filled <= width if len(row) < width else 2 * filled < width
    return width > 1 and not has_numbers and is_sparse


def _is_commented_header(comment: list[str], below: list[str]) -> bool:
    """NumPy's `savetxt` writes its header after a #."""
    return comment[0] == "#" and len(comment) == len(below) + 1 and any(map(is_number, below))


def _is_header(path: Path, first: list[str], rest: list[list[str]]) -> bool:
    places = [n for n, cell in enumerate(first) if is_number(cell)]
    if not places:
        return True
    if rest and len(places) != max(sum(map(is_number, row)) for row in rest):
        # Only gaps can leave a row of data with fewer numbers than the rows below it.
        above_numbers = {
            cell
            for row in rest
            for cell, below in zip(first, row, strict=False)
            if is_number(below)
        }
        if (
            all(not cell or cell in numbers.GAPS or is_number(cell) for cell in above_numbers)
            and first[0]
        ):
            verdict: bool | None = False
        else:
            verdict = _numbers_columns(first, places, rest) or None
    else:
        verdict = _numbers_columns(first, places, rest)
    if verdict is None:
        raise InvalidArgument(
            f"{path.name}: the first row could be names or data, with cells such as "
            f"{quoted(first[places[0]])}; pass --header or --no-header"
        )
    return verdict


def _numbers_columns(first: list[str], places: list[int], rest: list[list[str]]) -> bool | None:
    """Whether a first row that has numbers is a header, such as 0,1,label. None if it may be."""
    cells = [first[n] for n in places]
    start = int(cells[0]) if re.fullmatch(r"[0-9]{1,4}", cells[0]) else -1
    if not rest or start < 0 or cells != [str(start + n) for n in range(len(cells))]:
        return False
    if start == 0 and len(cells) > 2:
        return True
    texts = {n: cell for n, cell in enumerate(first) if cell and n not in places}
    if any(row[n : n + 1] == [cell] for n, cell in texts.items() for row in rest):
        return False  # A name does not come again among its column's values.
    if any(cell.lower() in _USUAL_NAMES for cell in texts.values()):
        return True
    below = [cell for row in rest for n in places for cell in row[n : n + 1]]
    stands_out = 2 * sum(cell.lstrip("-").isdecimal() for cell in below) < len(below)
    if start == 0 and stands_out:
        return True
    could_name = (start == 0 and bool(texts)) or 1900 <= start <= 2100 or stands_out
    return None if len(cells) > 1 and could_name and (texts or len(cells) > 2) else False
