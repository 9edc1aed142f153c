"""The text files of GloVe, fastText and word2vec: on each line a word, a space and its vector.

Any token can be a word, such as a quote, a number or NA, so these are not read as a table.
"""

import re
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from nearkin_server.cli.tables import table
from nearkin_server.cli.tables.formats.source import Source
from nearkin_server.cli.tables.spellings.numbers import are_plain
from nearkin_server.cli.tables.table import Page, Table


def are_word_vectors(source: Source, lines: list[str]) -> bool:
    options = source.options
    if source.suffix in (".csv", ".tsv") or options.header or options.separator:
        return False
    counts = _counts(lines)
    rows = [line.split(" ") for line in _word_lines(lines)]
    if not rows or not all(len(row) > 2 and are_plain(row[1:]) for row in rows):
        return False
    if counts:
        return len(rows[0]) - 1 == counts[1]
    # Whole numbers may be a header, and a separator in most words means a table after all.
    words = [row[0] for row in rows if not are_plain(row[:1]) and not re.search("[\t,;|]", row[0])]
    return 2 * len(words) > len(rows) and "." in "".join(rows[0][1:])


def read(source: Source, lines: list[str]) -> Table:
    counts = _counts(lines)
    dim = _word_lines(lines)[0].count(" ")

    def pages() -> Iterator[Page]:
        first, total = (2 if counts else 1), 0
        with source.text() as file:
            if counts:
                file.readline()
            while block := file.readlines(table.PAGE_BYTES):
                rows = [row for row, line in enumerate(block) if not line.isspace()]
                pairs = [_split(block[row].rstrip(), dim) for row in rows]
                words, vectors = (pa.array([p[n] for p in pairs], pa.string()) for n in (0, 1))
                yield Page(first + np.array(rows, np.int64), {"word": words, "vector": vectors})
                first, total = first + len(block), total + len(rows)
        if counts and total != counts[0]:
            raise ValueError(
                f"its first line counts {counts[0]:,} words, but it has {total:,}; if it was cut "
                "short on purpose, remove that line"
            )

    return Table(source.path, pages, hints={"columns": {"word": "string"}})


def _counts(lines: list[str]) -> tuple[int, int] | None:
    """The words and the dimensions, if the first line gives them."""
    found = re.fullmatch(r"([0-9]{1,12}) ([0-9]{1,6})\s*", lines[0]) if lines else None
    return found and (int(found[1]), int(found[2]))


def _word_lines(lines: list[str]) -> list[str]:
    return [line.rstrip() for line in (lines[1:] if _counts(lines) else lines) if line.strip()]


def _split(line: str, dim: int) -> tuple[str, str]:
    word, _, vector = line.partition(" ")
    # A few of GloVe's words have spaces in them.
    while vector.count(" ") >= dim and not are_plain([(parts := vector.partition(" "))[0]]):
        word, vector = f"{word} {parts[0]}", parts[2]
    return word, vector
