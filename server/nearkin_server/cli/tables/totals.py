"""A spreadsheet's closing row of totals, which is not data."""

import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from nearkin.errors import InvalidArgument
from nearkin_server.cli.tables.options import Mark
from nearkin_server.cli.tables.spellings import numbers
from nearkin_server.cli.tables.table import Page, Table

_WORD = re.compile(
    r"(?i)((grand|sub)[ -]?)?(totals?|totale|totaal|sum|summe|gesamt|average|mean"
    r"|合計|合计|итого):?"
)
# Each cell may have been rounded after the sum was taken.
_TOLERANCE = 1e-4


def ends_with_totals(table: Table, last: Page, rows_before: int, stated: bool | None) -> bool:
    """It does if the last row says so and adds up. If only one holds, the user must say."""
    if stated is not None or not table.is_text:
        return bool(stated)
    row = {name: column[-1].as_py() for name, column in last.columns.items()}
    has_word = any(
        _WORD.fullmatch(cell or "") and last.columns[name].index(cell).as_py() == len(last.rows) - 1
        for name, cell in row.items()
    )
    filled = [name for name, cell in row.items() if cell and re.search(r"^\W*\d", cell)]
    if not filled or rows_before + len(last.rows) < (3 if has_word else 4):
        return False
    # Without the word, one sum can be chance, unless other cells of the row are left empty.
    has_blank = any(column.null_count == 1 and not row[n] for n, column in last.columns.items())
    needed = 1 if has_word else max(len(filled) // 2, 1 if has_blank else 2)
    marks: list[Mark] = [".", ","] if any("," in row[name] for name in filled) else ["."]
    adds_up = False
    for mark in marks:
        # The whole file is read again only for a row that is large enough for this page's sums.
        large = [name for name in filled if has_word or _is_large(last.columns[name], mark)]
        if len(large) >= needed:
            pages = table.pages() if rows_before else [last]
            adds_up |= _sums_that_match(pages, last, large, mark, has_word) >= needed
    if has_word == adds_up:
        return has_word
    sign = "is named like a row of totals" if has_word else "holds the sums of the rows above it"
    raise InvalidArgument(
        f"{table.path.name}: its last row, {last.rows[-1]}, {sign}; pass --totals to leave it "
        "out, or --no-totals to keep it"
    )


def _values(texts: Any, mark: Mark) -> Any:
    values = np.asarray(numbers.to_floats(texts, mark).fill_null(0))
    return np.where(np.abs(values) < 1e300, values, 0)


def _is_large(texts: Any, mark: Mark) -> bool:
    values = _values(texts, mark)
    return bool(values[-1] and abs(values[-1]) >= abs(values[:-1].sum()) * (1 - _TOLERANCE))


def _sums_that_match(
    pages: Iterable[Page], last: Page, names: list[str], mark: Mark, has_word: bool
) -> int:
    sums, terms = np.zeros(len(names)), np.zeros(len(names))
    for page in pages:
        for place, name in enumerate(names):
            values = _values(page.columns[name], mark)
            sums[place] += values.sum()
            terms[place] += np.count_nonzero(values)
    totals = np.array([_values(last.columns[name][-1:], mark)[0] for name in names])
    # A column of a few ones and many zeros matches by chance.
    is_telling = (totals != 0) & (terms > (1 if has_word else 3))
    return int((np.isclose(sums - totals, totals, _TOLERANCE, 0) & is_telling).sum())
