"""How a text table separates and quotes its cells."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import islice
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from nearkin.core.limits import quoted
from nearkin.errors import InvalidArgument
from nearkin_server.cli.tables.formats.heading import Rows, is_number, usual_width
from nearkin_server.cli.tables.options import ReadOptions
from nearkin_server.cli.tables.spellings import vectors

#: As a separator, any run of spaces and tabs.
SPACE = " "
SAMPLE_ROWS = 50
#: The longest cell, in characters.
LONGEST = 16 << 20

# It takes the place of each run of spaces, and "separates" a table of one column.
_UNIT = "\x1f"
_SEPARATORS = "\t;|,"  # the comma is last, since it may be a decimal one
_LONE_LIST = re.compile(r"[\[{]+[^\[\]{}]*[\]}]+")
_QUOTES = {"double": '"', "single": "'", "none": ""}


class Dialect(NamedTuple):
    """A separator, and the quote that lets a cell hold one. A quote in a cell is doubled."""

    separator: str
    #: Empty if quotes are ordinary characters.
    quote: str

    @property
    def delimiter(self) -> str:
        """The one character between the cells of `tidied` text."""
        return _UNIT if self.separator == SPACE else self.separator

    def tidied(self, text: str) -> bytes:
        """The same cells, without the padding that a CSV parser would take for part of them."""
        data, quote = text.encode(), self.quote
        has_quotes = quote and quote in text
        if self.separator == SPACE and not has_quotes:
            unit = _UNIT.encode()
            return b"".join([unit.join(line.split()) + b"\n" for line in data.splitlines()])
        if self.separator == SPACE:
            data = _replace(data, rf"[ \t]*({self._quoted}|[^ \t\r\n]+)[ \t]*", rf"\1{_UNIT}")
            return _replace(data, rf"{_UNIT}([\r\n]|$)", r"\1")
        if has_quotes and self._may_be_padded(data) and _has(data, rf"(^|[{self._ends}]) +{quote}"):
            return _replace(data, rf" *({self._quoted}) *|([^{self._ends}]+)", r"\1\2")
        return data

    def rows(self, text: str) -> Iterator[tuple[list[str], int]]:
        """Each row's cells, and the number of lines up to its end."""
        csv.field_size_limit(LONGEST)
        reader = csv.reader(
            io.StringIO(self.tidied(text).decode(), newline=""),
            delimiter=self.delimiter,
            quotechar=self.quote or None,
            quoting=csv.QUOTE_MINIMAL if self.quote else csv.QUOTE_NONE,
        )
        return (([cell.strip() for cell in row], reader.line_num) for row in reader)

    def sample(self, text: str) -> Rows:
        rows = enumerate(row for row, _ in self.rows(text))
        return list(islice(((n, row) for n, row in rows if any(row)), SAMPLE_ROWS))

    def ending(self, text: str) -> Literal["closed", "open", "stray"]:
        """Whether text that starts at a cell ends outside quotes or inside, or misplaces one."""
        if not self.quote or self.quote not in text:
            return "closed"
        data, cells = text.encode(), f"^(?:{self._cell}[{self._ends}])*"
        if self._is_plainly_closed(data) or _has(data, f"{cells}{self._cell}$"):
            return "closed"
        return "open" if _has(data, f"{cells} *{self._quoted[:-1]}$") else "stray"

    def lines_before_stray(self, text: str) -> int:
        """The number of lines before the first quoted cell that is not closed as it should be."""
        good = re.match(f"(?:{self._cell}[{self._ends}])*+", text)
        return len(re.findall(r"\r\n?|\n", good[0])) if good else 0

    # These two look only beside the quotes, which is far quicker than a pattern over every byte.
    def _may_be_padded(self, data: bytes) -> bool:
        return bool((self._beside_quotes(data)[0] == ord(" ")).any())

    def _is_plainly_closed(self, data: bytes) -> bool:
        before, after = self._beside_quotes(data)
        edges = list(f"{self.separator}{self.quote}\r\n".encode())
        opens, closes = np.isin(before[::2], edges), np.isin(after[1::2], edges)
        return len(opens) == len(closes) and bool(opens.all() and closes.all())

    def _beside_quotes(self, data: bytes) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
        """The byte before each quote and the one after, with a line end beyond the data."""
        codes = np.frombuffer(data, np.uint8)
        places = np.flatnonzero(codes == ord(self.quote))
        before = np.where(places > 0, codes[places - 1], ord("\n"))
        after = np.where(places + 1 < len(codes), codes.take(places + 1, mode="clip"), ord("\n"))
        return before, after

    @property
    def _ends(self) -> str:
        return r" \t\r\n" if self.separator == SPACE else rf"\x{ord(self.separator):02x}\r\n"

    @property
    def _quoted(self) -> str:
        quote = self.quote
        return f"{quote}[^{quote}]*(?:{quote}{quote}[^{quote}]*)*{quote}"

    @property
    def _cell(self) -> str:
        padding = "" if self.separator == SPACE else " *"
        plain = f"[^ {self.quote}{self._ends}][^{self._ends}]*"
        return f"{padding}(?:{self._quoted}{padding}|{plain})?"


def dialects(text: str, options: ReadOptions) -> list[Dialect]:
    """The dialects that a file which starts with this text may have, the likeliest first."""
    separator = _stated(options.separator) or _separator(text, options)
    if options.quote:
        return [Dialect(separator, _QUOTES[options.quote])]
    quotes = ["'", '"'] if _is_single_quoted(text) else ['"']
    # Much that writes tabs or spaces never quotes, so there a stray quote is just a character.
    if separator in ("\t", SPACE):
        quotes.append("")
    return [Dialect(separator, quote) for quote in quotes]


def _stated(separator: str | None) -> str | None:
    separator = {"tab": "\t", r"\t": "\t", "space": SPACE}.get(separator or "", separator)
    if separator and (len(separator) > 1 or not separator.isascii() or separator in "\"'\r\n"):
        raise InvalidArgument(f"--separator takes one character, tab or space: {quoted(separator)}")
    return separator


def _separator(text: str, options: ReadOptions) -> str:
    if hint := re.match(r"sep=([\t,;|: ])[\r\n]", text):  # Excel's
        return hint[1]
    lines = [line.strip() for line in text.split("\n", 3)[1:3] if line.strip()] or [text.strip()]
    if all(_LONE_LIST.fullmatch(line) and vectors.starts_like_one(line) for line in lines):
        return _UNIT
    quote = _QUOTES[options.quote or ("single" if _is_single_quoted(text) else "double")]
    samples = {own: Dialect(own, quote).sample(text) for own in _SEPARATORS}
    best = max(samples, key=lambda own: _fit(samples[own]))
    spaced = Dialect(SPACE, quote).sample(text)
    if usual_width(spaced) < 2:
        return best
    endings = [Dialect(own, quote).ending(text) for own in (best, SPACE)]
    if endings == ["stray", "closed"] and f"{quote} {quote}" in text:
        return SPACE  # Only with spaces do the quotes enclose the cells.
    if _fit(spaced) <= _fit(samples[best]):
        return best
    cells = [cell for _, row in spaced for cell in row]
    share = sum(map(is_number, cells)) / len(cells)
    if usual_width(samples[best]) > 1:
        return SPACE if share > 0.5 and "," not in "".join(cells) else best
    # In LIBSVM's 3:0.5 the numbers are the features, and must not be taken for text.
    return SPACE if share and not any(re.match(r"\d+:\d*\.\d", cell) for cell in cells) else best


def _fit(rows: Rows) -> tuple[bool, int]:
    """Whether a separator splits the rows at all, and how many of them alike."""
    width = usual_width(rows)
    return width > 1, sum(len(row) == width for _, row in rows)


def _is_single_quoted(text: str) -> bool:
    """Whether some cell is in single quotes, and none starts with a double one."""
    data, start = text.encode(), r"(?m)(^|[\t\r,;|]) *"
    if _has(data, f'{start}"') or (_has(data, ' "') and not _has(data, f"{start}'")):
        return False
    separator = r"[\t\r,;|]" if _has(data, r"[\t,;|]") else r"[ \r]"
    return _has(data, rf"(?m)(^|{separator}) *'([^'\r\n]|'')*' *({separator}|$)")


# Arrow's patterns take linear time, and are many times quicker than Python's over a page.
def _has(data: bytes, pattern: str) -> bool:
    return bool(pc.match_substring_regex(pa.scalar(data), pattern).as_py())


def _replace(data: bytes, pattern: str, replacement: str) -> bytes:
    return bytes(pc.replace_substring_regex(pa.scalar(data), pattern, replacement).as_py())
