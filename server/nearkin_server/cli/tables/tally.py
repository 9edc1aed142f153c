"""Counting the forms of cell in one column. What they add up to is for the survey to say."""

import re
from collections import Counter
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from nearkin_server.cli.tables.formats.nested import is_list
from nearkin_server.cli.tables.options import DateOrder
from nearkin_server.cli.tables.spellings import dates, numbers, vectors
from nearkin_server.cli.tables.spellings.numbers import matches
from nearkin_server.cli.tables.table import JSON, Table, is_string, unquoted

# Each cell counts for the first of these that it matches. Most are named by an example.
_NUMBERS = {
    "code": r"[-+]?0\d+",
    "int": r"[-+]?\d+",
    "1.234": r"[-+]?[1-9]\d{0,2}\.\d{3}",
    "1,234": r"[-+]?[1-9]\d{0,2},\d{3}",
    "1,234,567": numbers.GROUPED["."],
    "1.234.567": numbers.GROUPED[","],
    "1.5": numbers.ANY["."],
    "1,5": numbers.ANY[","],
}
_OTHERS = {
    "bool": r"(?i:true|false)",
    "empty": vectors.EMPTY,
    "bracketed": vectors.BRACKETED,
    "bare": vectors.BARE,
}
# A number with a unit or some other dress, or a piece of a vector that was cut at its commas.
_DECORATED = (
    r"['(=\"]*[-+\x{2212}]?\p{Sc}?\s?[-+]?\pN[\pN.,'\pZ]*(%|\p{Sc}|\pL{1,3}|-)?[)\"]?"
    r"|[\[{]+\s*[-+.\d][-+\d.eE,\s]*|[-+.\d][-+\d.eE,\s]*[\]}]+|(?i:[-+]?inf(inity)?)"
)
_NOT_PROSE = r"(?i)^([^a-z]|true$|false$|inf|nan|n(p|umpy)\.|array\(|tensor\()"
_SURE_POINT = re.compile(r"[-+]?(0?\.|\d{4,}\.|\d+\.(?!\d{3}$)|[\d.]+[eE])")
_SAMPLE = 32


class Tally:
    """A running count of the forms of cell in one column, over the pages of a file."""

    def __init__(self, table: Table, order: DateOrder | None) -> None:
        self._table, self.stated_order = table, order
        self.forms = Counter[str]()
        #: The row and the text of the first cell of each form that came as text.
        self.examples: dict[str, tuple[int, str]] = {}
        #: The lengths of its lists of numbers, or of a sample where they are text.
        self.sizes = Counter[int]()
        #: The currency signs, in the order met.
        self.currencies: dict[str, None] = {}
        #: How many of its numbers may be something else; see `numbers.DOUBTFUL`.
        self.doubtful = 0
        self.is_dressed = self.is_padded = False
        #: Whether its numbers are all what a spreadsheet stores for the years 1954 to 2091.
        self.could_be_serial_dates = True
        #: Whether each of its numbers, in lists too, is whole and safe in a float.
        self.is_whole = True
        #: Whether a format that has types gave it as text, as `JSON`, or in another type.
        self.is_declared_text = self.is_json = self.is_typed = False
        #: How many rows it has counted up in steps of one, and the number that must come next.
        self.counted = 0
        self._next: int | None = None

    def see(self, array: Any, rows: NDArray[np.int64]) -> None:
        if array.null_count == len(array):
            return
        if array.type == JSON:
            self.is_json = True
            self._see_text(unquoted(array), rows)
        elif self._table.is_text:
            self._see_text(array, rows)
        elif is_string(array.type):
            self._see_declared_text(array, rows)
        else:
            self._see_typed(array)

    def _see_typed(self, array: Any) -> None:
        self.is_typed = True
        form = _form_of(array.type)
        if form == "int":
            form = self._follow(array)
        elif form == "float" and self.is_whole:
            self._see_floats(np.asarray(array.drop_null().cast(pa.float64())))
        elif form == "vector":
            self._see_sizes(array)
            items = array.flatten()
            self.is_whole &= pa.types.is_integer(items.type) and not items.null_count
        elif form == "list" and array.flatten().null_count:
            form = "json"
        elif form == "list" and numbers.are_plain(_sample(array.flatten().cast(pa.string()))):
            self._see_sizes(array)  # Some writers put every number in quotes.
        self.forms[form] += len(array) - array.null_count

    def _see_declared_text(self, texts: Any, rows: NDArray[np.int64]) -> None:
        """It stays text, unless it holds what its format had no type for."""
        self.is_declared_text = True
        sample, rest = _sample(texts), _Cells(self, texts, rows)
        if not self._table.has_dates:
            self._take_dates(rest)
        if any(map(vectors.starts_like_one, sample)):
            self._take_lists(rest)
        if numbers.are_plain(sample) and any("." in cell for cell in sample):
            rest.take("quoted number", matches(rest.texts, numbers.PLAIN["."]))
        rest.take("string")

    def _see_text(self, texts: Any, rows: NDArray[np.int64]) -> None:
        if self._see_plain_numbers(texts):
            return
        rest = _Cells(self, texts, rows)
        has_gaps = len(rest.take("gap", pc.is_in(rest.texts, pa.array(numbers.GAPS))))
        if has_gaps and self._see_plain_numbers(rest.texts):
            return
        self._take_dates(rest)
        rest.take("string", pc.invert(pc.match_substring_regex(rest.texts, _NOT_PROSE)))
        self._take_numbers(rest)
        if len(rest.texts):
            rest.take("bool", matches(rest.texts, _OTHERS["bool"]))
            self._take_lists(rest)
            self._take_json(rest)
        if len(rest.texts):
            rest.take("decorated", matches(rest.texts, _DECORATED))
            rest.take("string")

    def _see_plain_numbers(self, texts: Any) -> bool:
        """The usual column, which needs no pattern. False if this is not one."""
        texts = texts.drop_null() if texts.null_count else texts
        if not len(texts) or (floats := numbers.plain_floats(texts)) is None:
            return False
        has_point = any(_SURE_POINT.match(cell) for cell in texts[:_SAMPLE].to_pylist())
        if has_point or (self.forms["1.5"] and b"." in texts.buffers()[2].to_pybytes()):
            if not np.isfinite(values := np.asarray(floats)).all():
                return False
            self._see_floats(values)
            self.is_padded |= numbers.has_padding(texts)
            self.forms["1.5"] += len(texts)
            return True
        digits = pc.ascii_ltrim(texts, "-")
        if pc.ascii_is_decimal(digits).false_count:
            return False
        self.is_padded |= (is_padded := numbers.has_padding(digits))
        self.forms["code" if is_padded else self._follow(texts)] += len(texts)
        return True

    def _see_range(self, values: NDArray[Any]) -> None:
        if self.could_be_serial_dates:
            self.could_be_serial_dates = bool(((values > 20_000) & (values < 70_000)).all())

    def _see_floats(self, values: NDArray[np.float64]) -> None:
        self._see_range(values)
        if self.is_whole:
            self.is_whole = bool(((np.floor(values) == values) & (abs(values) < 2**53)).all())

    def _see_sizes(self, lists: Any) -> None:
        counts = pc.value_counts(pc.list_value_length(lists).drop_null())
        self.sizes.update(dict(zip(*(own.to_pylist() for own in counts.flatten()), strict=True)))

    def _follow(self, array: Any) -> str:
        """See whether these integers go on counting the rows, and tell their form."""
        try:
            values = np.asarray(array.drop_null().cast(pa.int64()))
        except pa.ArrowInvalid:
            return "code"
        self._see_range(values)
        if self._next in (None, values[0]) and (np.diff(values) == 1).all():
            self._next, self.counted = int(values[-1]) + 1, self.counted + len(values)
        return "int"

    def _take_dates(self, rest: "_Cells") -> None:
        if not any(dates.looks_like_date(cell, self.stated_order) for cell in _sample(rest.texts)):
            return
        rest.take("date", dates.to_timestamps(rest.texts, self.stated_order).is_valid())
        if self.stated_order or not len(rest.texts):
            return
        slashed = pc.if_else(
            pc.match_substring_regex(rest.texts, dates.UNORDERED), rest.texts, None
        )
        by_day, by_month = dates.to_timestamps(slashed, "dmy"), dates.to_timestamps(slashed, "mdy")
        is_dmy, is_mdy = np.asarray(by_day.is_valid()), np.asarray(by_month.is_valid())
        is_same = np.asarray(pc.equal(by_day, by_month).fill_null(False))
        forms = {"01/01/2024": is_same, "01/02/2024": is_dmy & is_mdy, "dmy": is_dmy, "mdy": is_mdy}
        rest.take_each(np.select(list(forms.values()), list(forms), ""))

    def _take_numbers(self, rest: "_Cells") -> None:
        if not len(rest.texts):
            return
        # A vector is far longer, and the patterns that undress a number would be slow on it.
        short = pc.if_else(pc.less(pc.binary_length(rest.texts), 400), rest.texts, "")
        plain = numbers.undressed(short)
        found = [np.asarray(matches(plain, pattern)) for pattern in _NUMBERS.values()]
        forms = np.select(found, list(_NUMBERS), "")
        if (forms == "int").any():
            integers = pc.ascii_ltrim(plain.filter(forms == "int"), "+")
            forms[forms == "int"] = self._follow(integers)
        self.is_whole &= not np.isin(forms, ["1.234", "1,234", "1.5", "1,5"]).any()
        self.is_padded |= numbers.has_padding(plain.filter(forms != ""))
        self.doubtful += matches(short.filter(forms != ""), numbers.DOUBTFUL).true_count
        if len(dressed := short.filter((forms != "") & np.asarray(pc.not_equal(short, plain)))):
            self.is_dressed = True
            signs = pc.extract_regex(dressed, f"(?P<sign>{numbers.CURRENCY})").drop_null()
            self.currencies |= dict.fromkeys(signs.field("sign").unique().to_pylist())
        rest.take_each(forms)

    def _take_lists(self, rest: "_Cells") -> None:
        for form in ("empty", "bracketed", "bare"):
            lists = rest.take(form, matches(rest.texts, _OTHERS[form])) if len(rest.texts) else ()
            if form != "empty" and len(lists):
                self._see_sizes(vectors.split(lists[: 8 * _SAMPLE]))
                if self.is_whole:
                    self.is_whole = not pc.match_substring_regex(
                        lists, vectors.NOT_WHOLE
                    ).true_count

    def _take_json(self, rest: "_Cells") -> None:
        nested = pc.if_else(pc.match_substring_regex(rest.texts, r"^[\[{]"), rest.texts, None)
        if nested.null_count < len(nested):
            rest.take_each(np.array(list(map(self._json_form, nested.to_pylist()))))

    def _json_form(self, text: str | None) -> str:
        try:
            value = orjson.loads(text or "")
        except orjson.JSONDecodeError:
            return "json" if text and self.is_json else ""
        return "list" if type(value) is list and set(map(type, value)) == {str} else "json"


class _Cells:
    """The cells of a page that have not been counted yet."""

    def __init__(self, tally: Tally, texts: Any, rows: NDArray[np.int64]) -> None:
        self._tally = tally
        self.texts, self._rows = texts.drop_null(), rows[np.asarray(texts.is_valid())]

    def take(self, form: str, which: Any = None) -> Any:
        """Count some cells, or all, as being of this form, and return them."""
        mask = np.ones(len(self.texts), bool) if which is None else np.asarray(which, bool)
        if not mask.any():
            return self.texts[:0]
        taken = self.texts if mask.all() else self.texts.filter(mask)
        self._tally.forms[form] += len(taken)
        self._tally.examples.setdefault(form, (int(self._rows[mask.argmax()]), taken[0].as_py()))
        self.texts, self._rows = self.texts.filter(~mask), self._rows[~mask]
        return taken

    def take_each(self, forms: NDArray[Any]) -> None:
        """Count each cell for its own form, unless that is empty."""
        while (counted := np.flatnonzero(forms != "")).size:
            is_same = forms == forms[counted[0]]
            self.take(str(forms[counted[0]]), is_same)
            forms = forms[~is_same]


def _sample(texts: Any) -> list[str]:
    """The starts of some cells from all over a page."""
    texts = texts.drop_null()
    some = texts.take(np.arange(0, len(texts), len(texts) // _SAMPLE + 1))
    return list(pc.utf8_slice_codeunits(some, 0, 100).to_pylist())


def _form_of(type: Any) -> str:
    is_a = pa.types
    if is_list(type):
        lists = {"int": "vector", "float": "vector", "bool": "vector"}
        lists |= {"string": "list", "null": "empty", "unsupported": "unsupported"}
        return lists.get(_form_of(type.value_type), "json")
    if is_a.is_dictionary(type):
        return _form_of(type.value_type)
    if is_a.is_decimal(type):
        return "float" if type.scale > 0 else "int"
    tests = {
        "null": [is_a.is_null],
        "bool": [is_a.is_boolean],
        "int": [is_a.is_integer],
        "float": [is_a.is_floating],
        "date": [is_a.is_timestamp, is_a.is_date],
        "string": [is_string, is_a.is_string_view, is_a.is_time, is_a.is_duration],
        "json": [is_a.is_struct, is_a.is_map],
    }
    return next((form for form, own in tests.items() if any(t(type) for t in own)), "unsupported")
