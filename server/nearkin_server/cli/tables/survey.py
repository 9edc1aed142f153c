"""What each column of a file holds, judged on all of its rows."""

from collections import Counter
from collections.abc import Iterable
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nearkin.core.limits import quoted
from nearkin.errors import InvalidArgument
from nearkin_server.cli.tables.table import Page, Table

#: A "muddled" column mostly holds numbers, but not all of them can be read as such. A "code"
#: has digits that no integer keeps: leading zeros, or too many.
Kind = Literal[
    "null", "int", "float", "bool", "string", "list", "vector", "code", "muddled", "unsupported"
]

NUMBERS = {mark: rf"^[-+]?(\d+[{mark}]?\d*|[{mark}]\d+)([eE][-+]?\d+)?$" for mark in ".,"}
_GAPS = pa.array(["NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "None"])
# Each cell counts for the first of these that it matches.
PATTERNS = {
    "code": r"^[-+]?0\d+$",
    "int": r"^[-+]?\d+$",
    ".": NUMBERS["."],
    "thousands": r"^[-+]?[1-9]\d{0,2},\d{3}$",
    ",": NUMBERS[","],
    "bool": r"(?i)^(true|false)$",
    "vector": r"^\[[-+\d.eE,\s]*\d[-+\d.eE,\s]*\]$",
    "decorated": r"^['(=\"]*[-+\x{2212}]?\p{Sc}?\s?[-+]?\pN[\pN.,'\pZ]*"
    r"(%|\p{Sc}|\pL{1,3}|-)?[)\"]?$",
}


def without_gaps(texts: Any) -> Any:
    """In a column of numbers, words such as NA stand for no value."""
    return pc.if_else(pc.is_in(texts, _GAPS), None, texts)


def kind_of(type: Any) -> Kind:
    is_a = pa.types
    if is_a.is_dictionary(type):
        return kind_of(type.value_type)
    if is_a.is_list(type) or is_a.is_large_list(type) or is_a.is_fixed_size_list(type):
        lists: dict[Kind, Kind] = {"int": "vector", "float": "vector", "bool": "vector"}
        lists |= {"string": "list", "null": "list"}
        return lists.get(kind_of(type.value_type), "unsupported")
    tests: dict[Kind, list[Any]] = {
        "null": [is_a.is_null],
        "bool": [is_a.is_boolean],
        "int": [is_a.is_integer],
        "float": [is_a.is_floating, is_a.is_decimal],
        "string": [is_a.is_string, is_a.is_large_string, is_a.is_string_view, is_a.is_temporal],
    }
    return next((kind for kind, own in tests.items() if any(t(type) for t in own)), "unsupported")


class _Column:
    """A running count of the kinds of cell in one column."""

    def __init__(self) -> None:
        self.cells = Counter[str]()
        #: While it counts up in steps of one: the number that must come next.
        self.next: int | None = None
        self.counted = 0

    def see(self, array: Any, is_text: bool) -> None:
        whole = array
        if not is_text:
            self.cells[kind_of(array.type)] += len(array) - array.null_count
        else:
            array = without_gaps(array).drop_null()
            self.cells["word"] += len(whole) - whole.null_count - len(array)
            for name, pattern in PATTERNS.items():
                if len(array):
                    matches = pc.match_substring_regex(array, pattern)
                    self.cells[name] += matches.true_count
                    array = array.filter(pc.invert(matches))
            self.cells["string"] += len(array)
        if {name for name, count in self.cells.items() if count} - {"word"} == {"int"}:
            self._follow(without_gaps(whole) if is_text else whole, is_text)

    def kind(self, decimal: str) -> Kind:
        cells = +self.cells
        words = cells.pop("word", 0)
        decimals = {"float", decimal, *["thousands"] * (decimal == ",")}
        if len(cells) == 1 and not cells.keys() & {".", ",", "thousands", "decorated"}:
            only: Any = next(iter(cells))
            kind: Kind = only
            return kind
        if cells.keys() <= {"int", "code"}:
            return "code" if cells else "muddled" if words else "null"
        if cells.keys() <= {"int", "code", *decimals}:
            return "float"
        others = sum(cells[name] for name in ("string", "bool", "list", "unsupported"))
        return "muddled" if 2 * others <= cells.total() else "string"

    def _follow(self, array: Any, is_text: bool) -> None:
        try:
            numbers = pc.cast(pc.utf8_ltrim(array, "+") if is_text else array, pa.int64())
        except pa.ArrowInvalid:
            self.cells["code"] += 1
            return
        if not numbers.null_count:
            values = np.asarray(numbers)
            if self.next in (None, values[0]) and (np.diff(values) == 1).all():
                self.next, self.counted = int(values[-1]) + 1, self.counted + len(values)


class Survey:
    """What one pass over a file has found: its size, its decimal mark and each column's kind."""

    def __init__(self, table: Table, pages: Iterable[Page], decimal: str | None = None) -> None:
        columns: dict[str, _Column] = {}
        self.rows = 0
        for page in pages:
            self.rows += len(page.rows)
            for name, array in page.columns.items():
                columns.setdefault(name, _Column()).see(array, table.is_text)
        self.decimal = decimal or _decimal_mark(table, columns)
        self.kinds = {name: column.kind(self.decimal) for name, column in columns.items()}
        #: The columns that number the rows.
        self.counters = {name for name, c in columns.items() if c.counted == self.rows > 3}
        #: The columns with a decimal number.
        self.fractional = {name for name, c in columns.items() if c.cells[self.decimal]}


def _decimal_mark(table: Table, columns: dict[str, _Column]) -> str:
    total = sum((column.cells for column in columns.values()), Counter[str]())
    if total[","] + total["thousands"] <= total["."]:
        return "."
    if not total[","]:
        name = max(columns, key=lambda name: columns[name].cells["thousands"])
        raise InvalidArgument(
            f"{table.path.name}: the commas in column {quoted(name)} could mark decimals or "
            "thousands; pass --decimal , or remove the thousands separators"
        )
    return ","
