"""Text tables. Every cell is read as text, so that no guess can change or drop one.

The readers that detect a file's layout by themselves skip rows that they do not understand. Arrow's
also lets a stray quote swallow rows, so the file is first cut into blocks whose quotes are sound.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import reduce
from itertools import islice
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from nearkin.core.limits import quoted
from nearkin.errors import InvalidArgument
from nearkin_server.cli.tables import table
from nearkin_server.cli.tables.formats import words
from nearkin_server.cli.tables.formats.dialect import (
    LONGEST,
    SAMPLE_ROWS,
    SPACE,
    Dialect,
    dialects,
)
from nearkin_server.cli.tables.formats.heading import Heading, is_number, read_heading
from nearkin_server.cli.tables.formats.source import Source
from nearkin_server.cli.tables.table import Page, Table, bad_cell

_SAMPLE_CHARACTERS = 1 << 17
# Arrow is a third quicker if what it parses at a time stays in the cache.
_STEP = 1 << 20


class _StrayQuote(InvalidArgument):
    """The file is not of the dialect that was tried."""


def read(source: Source) -> Table:
    with source.text() as file:
        lines = list(islice(file, SAMPLE_ROWS))
        text = "".join(lines + file.readlines(_SAMPLE_CHARACTERS))
    if "\0" in text[:2] or text.count("\0") > len(text) // 4:
        raise UnicodeError
    if words.are_word_vectors(source, lines):
        return words.read(source, lines)
    *others, last = dialects(text, source.options)
    for dialect in others:
        try:
            return _read(source, text, dialect)
        except _StrayQuote:
            continue
    return _read(source, text, last)


def text_table(
    source: Source, pages: Callable[[], Iterator[Page]], heading: Heading, notes: list[str]
) -> Table:
    """A table in which every cell is text, its dates too."""
    return Table(
        source.path, pages, is_text=True, is_named=heading.is_named, has_dates=False, notes=notes
    )


def text_page(first: int, rows: Any, names: list[str], columns: list[Any]) -> Page:
    """A page without padding or blank rows. `rows` counts from `first`, and "" must be null."""
    columns = list(map(_trimmed, columns))
    if all(column.null_count for column in columns):
        kept = np.flatnonzero(reduce(pc.or_, (column.is_valid() for column in columns)))
        rows, columns = rows[kept], [column.take(kept) for column in columns]
    return Page(first + rows, dict(zip(names, columns, strict=True)))


def _trimmed(texts: Any) -> Any:
    # As signed bytes, every kind of space is 32 or less, and a column of numbers seldom has one.
    if _lowest_byte(texts, np.int8) > 32:
        return texts
    texts = pc.utf8_trim_whitespace(texts)
    return pc.if_else(pc.equal(texts, ""), None, texts)


def _lowest_byte(texts: Any, type: Any) -> int:
    return int(np.frombuffer(texts.buffers()[2] or b"", type).min(initial=127))


def _read(source: Source, text: str, dialect: Dialect) -> Table:
    options = source.options
    has_row_names = dialect.separator in ("\t", SPACE)
    heading = read_heading(source.path, dialect.sample(text), options.header, has_row_names)
    ends = [lines for _, lines in islice(dialect.rows(text), heading.rows)]
    reader = _Reader(source, dialect, heading, ends[-1] if ends else 0)
    sizes = reader.block_sizes()
    notes = heading.notes
    if not dialect.quote and not options.quote:
        notes.append("Quotes are taken for part of the text, since some do not enclose a cell.")
    return text_table(source, lambda: reader.pages(sizes), heading, notes)


@dataclass
class _Reader:
    """Reads the rows below the heading, in one dialect."""

    source: Source
    dialect: Dialect
    heading: Heading
    heading_lines: int

    def block_sizes(self) -> list[int]:
        """The lengths of runs of whole rows, each about a page long."""
        sizes: list[int] = []
        quote = self.dialect.quote
        with self._open() as file:
            while block := file.read(table.PAGE_BYTES) + file.readline():
                parts, size, ending = [block], len(block), self.dialect.ending(block)
                while ending == "open" and size < len(block) + LONGEST:
                    if not (line := file.readline()):
                        break
                    parts.append(line)
                    size += len(line)
                    ending = self.dialect.ending(quote + line) if quote in line else ending
                if ending != "closed":
                    raise self._stray_quote(sizes, "".join(parts))
                sizes.append(size)
        return sizes

    def pages(self, sizes: list[int]) -> Iterator[Page]:
        first = self.heading.rows + 1
        with self._open() as file:
            for size in sizes:
                data = self.dialect.tidied(file.read(size))
                cells, blank = self._parse(data, first, _STEP)
                count = len(cells) + len(blank)
                rows = np.delete(np.arange(count), blank)
                columns = [column.combine_chunks() for column in cells.columns]
                page = text_page(first, rows, self.heading.names, columns)
                if self.dialect.quote and not self.source.options.quote:
                    self._check_swallowed(page)
                yield page
                first += count

    def _open(self) -> IO[str]:
        file = self.source.text()
        for _ in range(self.heading_lines):
            file.readline()
        return file

    def _parse(self, data: bytes, first: int, step: int) -> tuple[Any, list[int]]:
        """The rows of a block, and the places of the blank ones that are not among them."""
        names, delimiter = self.heading.names, self.dialect.delimiter
        blank: list[int] = []
        uneven: list[Any] = []

        def on_uneven(row: Any) -> str:
            if row.text.replace(delimiter, "").strip():
                uneven.append(row)
                return "error"
            blank.append(row.number - 1)
            return "skip"

        try:
            return pyarrow.csv.read_csv(
                pa.BufferReader(data),
                pyarrow.csv.ReadOptions(use_threads=False, block_size=step, column_names=names),
                pyarrow.csv.ParseOptions(
                    delimiter=delimiter,
                    quote_char=self.dialect.quote or False,
                    newlines_in_values=True,
                    ignore_empty_lines=False,
                    invalid_row_handler=on_uneven,
                ),
                pyarrow.csv.ConvertOptions(
                    check_utf8=False,
                    column_types=dict.fromkeys(names, pa.string()),
                    null_values=[""],
                    strings_can_be_null=True,
                ),
            ), blank
        except pa.ArrowInvalid:
            if not uneven and step <= len(data):  # A row may be longer than a step.
                return self._parse(data, first, len(data) + 1)
            if not uneven:
                raise
        row = uneven[0]
        text = row.text.replace(delimiter, self.dialect.separator)
        raise InvalidArgument(
            f"{self.source.path.name}: row {first + row.number - 1} has {row.actual_columns} "
            f"cells, not {len(names)}: {quoted(text)}"
        )

    def _stray_quote(self, sizes: list[int], block: str) -> _StrayQuote:
        line = self.heading_lines + self.dialect.lines_before_stray(block) + 1
        with self._open() as file:
            for size in sizes:
                line += len(file.read(size).encode().splitlines())
        return _StrayQuote(
            f"{self.source.path.name}: in line {line}, a cell starts with {self.dialect.quote} and "
            "does not end with one; correct it, or pass --quote none if quotes are part of the text"
        )

    def _check_swallowed(self, page: Page) -> None:
        """Refuse a cell that runs from one stray quote to another, over what look like rows."""
        separator = None if self.dialect.separator == SPACE else self.dialect.separator
        width = len(page.columns)
        for name, column in page.columns.items() if width > 1 else ():
            if _lowest_byte(column, np.uint8) > ord("\r"):
                continue
            has_lines = pc.match_substring_regex(column, "[\r\n]")
            separators = pc.count_substring(column, self.dialect.separator)
            suspects = pc.and_(has_lines, pc.greater_equal(separators, width - 1))
            for place in np.flatnonzero(suspects.fill_null(False)):
                cells = (own[place].as_py() or "" for own in page.columns.values())
                lines = self.dialect.separator.join(cells).splitlines()
                rows = [line.split(separator) for line in lines if line.strip()]
                if any(len(row) != width for row in rows):
                    continue
                has_numbers = [[is_number(cell.strip()) for cell in row] for row in rows]
                if np.all(has_numbers, axis=0).any():
                    stated = "double" if self.dialect.quote == '"' else "single"
                    problem = (
                        f"its quotes enclose what look like {len(rows)} rows; pass --quote none if "
                        f"they are rows, or --quote {stated} if it is one cell"
                    )
                    raise bad_cell(self.source.path, page.rows[place], name, problem)
