"""Spreadsheets. A sheet's cells have no one type for each column, so they are read as text."""

import re
from collections.abc import Iterator
from datetime import date, time
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa

from nearkin_server.cli.tables.formats.delimited import text_page, text_table
from nearkin_server.cli.tables.formats.dialect import SAMPLE_ROWS
from nearkin_server.cli.tables.formats.heading import Rows, is_number, read_heading
from nearkin_server.cli.tables.formats.source import Source
from nearkin_server.cli.tables.table import Page, Table, rows_per_page

_LIKE_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}\.\d{3}")


def read(source: Source) -> Table:
    calamine = source.library("python_calamine")
    try:
        with calamine.load_workbook(str(source.uncompressed())) as book:
            visible = calamine.SheetVisibleEnum.Visible
            likely = [sheet.name for sheet in book.sheets_metadata if sheet.visible == visible]
            if len(likely) > 1 and not source.options.table:
                likely = [name for name in likely if _has_numbers(_cells(book, name, SAMPLE_ROWS))]
            name = source.choose("sheets", book.sheet_names, likely)
            cells = _cells(book, name, None)
            notes = [f"Sheet {name!r} is read."] if len(book.sheet_names) > 1 else []
    except calamine.CalamineError as error:
        raise ValueError(f"it is not a workbook: {error}") from None
    heading = read_heading(source.path, _sample(cells), source.options.header, False)

    def pages() -> Iterator[Page]:
        step = rows_per_page(16 * len(heading.names))
        for start in range(heading.rows, len(cells), step):
            rows = cells[start : start + step]
            texts = ([_text(cell) or None for cell in own] for own in zip(*rows, strict=True))
            columns = [pa.array(own, pa.string()) for own in texts]
            yield text_page(start + 1, np.arange(len(rows)), heading.names, columns)

    return text_table(source, pages, heading, notes + heading.notes)


def _cells(book: Any, sheet: str, rows: int | None) -> list[list[Any]]:
    # With its empty margins, so that rows have the numbers that the user sees.
    found = book.get_sheet_by_name(sheet, load_merged_cells=False)
    return list(found.to_python(skip_empty_area=False, nrows=rows))


def _sample(cells: list[list[Any]]) -> Rows:
    rows = enumerate([_text(cell).strip() for cell in row] for row in cells)
    return list(islice(((n, row) for n, row in rows if any(row)), SAMPLE_ROWS))


def _has_numbers(cells: list[list[Any]]) -> bool:
    return any(is_number(cell) for _, row in _sample(cells) for cell in row)


def _text(cell: Any) -> str:
    if isinstance(cell, float):
        text = str(int(cell)) if cell.is_integer() and abs(cell) <= 2**53 else repr(cell)
        # The sheet knows that 1.234 has a decimal point, and a last 0 keeps that beyond doubt.
        return text + "0" if _LIKE_THOUSANDS.fullmatch(text) else text
    return cell.isoformat() if isinstance(cell, date | time) else str(cell)
