"""From a file's pages to checked rows. A bad cell is named by its row and column."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from nearkin.core import limits
from nearkin.core.columns import ID, LABEL, Column, ColumnType
from nearkin.core.limits import quoted
from nearkin.core.vectors import FLOAT32, FLOAT64, Floats, rounded_in_float32
from nearkin.errors import InvalidArgument
from nearkin_server.cli.tables.layout import Layout
from nearkin_server.cli.tables.survey import NUMBERS, PATTERNS, Survey, kind_of, without_gaps
from nearkin_server.cli.tables.table import Page, Table, bad_cell
from nearkin_server.storage.arrow import ARROW_TYPES, from_arrow

_ADVICE = "; correct it, or pass the column to --metadata or --ignore"


class Converter:
    """Turns the pages of one surveyed file into vectors and typed columns."""

    def __init__(
        self, table: Table, survey: Survey, layout: Layout, stored: Mapping[str, ColumnType]
    ) -> None:
        """Text is read as the types that the collection has `stored` so far."""
        self._table, self._survey, self._layout = table, survey, layout
        self._dim: int | None = None
        self.types = {
            part: self._type_of(name, part, stored.get(part, "null"))
            for part, name in layout.cells.items()
        }

    def vectors(self, page: Page) -> Floats:
        parts = [self._feature(page, name) for name in self._layout.features]
        return parts[0] if len(parts) == 1 else np.concatenate([part.T for part in parts]).T

    def cells(self, page: Page) -> dict[str, Column]:
        columns = {}
        for part, name in self._layout.cells.items():
            array = self._typed(page, name, self.types[part])
            if part == ID:
                self._refuse(page, name, array.is_null(), "but every row needs an id")
            if self.types[part] == "string":
                too_long = pc.greater(pc.utf8_length(array), limits.TEXT_LENGTH)
                self._refuse(page, name, too_long, f"which is over {limits.TEXT_LENGTH:,} long")
            columns[part] = from_arrow(array)
        return columns

    def _type_of(self, name: str, part: str, stored: ColumnType) -> ColumnType:
        kind = self._survey.kinds[name]
        if kind in ("vector", "unsupported") or (kind == "list" and part in (ID, LABEL)):
            raise InvalidArgument(f"column {quoted(name)} must hold single numbers or texts")
        if not self._table.is_text and kind == "muddled":
            raise InvalidArgument(f"column {quoted(name)} mixes values of different types")
        if self._table.is_text and stored not in ("null", "list"):
            return stored
        if kind == "muddled" and part == LABEL and name in self._survey.fractional:
            return "float"  # so that a bad cell is named, and does not turn numbers into classes
        if kind in ("code", "muddled") or (part == ID and kind != "int"):
            return "string"
        return kind

    def _feature(self, page: Page, name: str) -> Floats:
        """Shape (rows, 1), or more for a column of vectors."""
        if self._survey.kinds[name] == "vector":
            values = self._vector_column(page, name)
        else:
            kind = self._survey.kinds[name]
            numbers = self._typed(page, name, kind if kind in ("int", "bool") else "float", _ADVICE)
            values = self._floats(name, numbers)[:, None]
        self._refuse(
            page, name, ~np.isfinite(values).all(axis=1), "but a feature must be finite" + _ADVICE
        )
        return values

    def _vector_column(self, page: Page, name: str) -> Floats:
        lists = self._column(page, name)
        self._refuse(page, name, lists.is_null(), "but every row needs a vector")
        if self._table.is_text:
            lists = pc.split_pattern_regex(pc.utf8_trim(lists, "[] \r\n"), r"\s*,\s*|\s+")
            numbers = pc.match_substring_regex(lists.flatten(), NUMBERS["."])
            owners = pc.list_parent_indices(lists).filter(pc.invert(numbers))
            self._refuse(page, name, np.bincount(owners, minlength=len(lists)) > 0, "not a vector")
        sizes = np.asarray(pc.list_value_length(lists))
        self._dim = self._dim or int(sizes[0])
        self._refuse(
            page, name, sizes != self._dim, f"but the first vector has {self._dim} numbers"
        )
        return self._floats(name, lists.flatten()).reshape(len(lists), -1)

    def _floats(self, name: str, numbers: Any) -> Floats:
        try:
            if numbers.type != pa.float32():
                numbers = numbers.cast(pa.float64())
        except pa.ArrowInvalid:
            raise InvalidArgument(f"column {quoted(name)} has integers that floats round") from None
        return np.asarray(numbers.to_numpy(zero_copy_only=False))

    def _column(self, page: Page, name: str) -> Any:
        array = page.columns.get(name)
        return pa.nulls(len(page.rows)) if array is None else array

    def _typed(self, page: Page, name: str, type: ColumnType, advice: str = "") -> Any:
        array = self._column(page, name)
        if self._table.is_text and type in ("int", "float", "bool"):
            array, decimal = without_gaps(array), self._survey.decimal
            if self._survey.kinds[name] != type:
                pattern, what = {
                    "int": (r"^[-+]?\d{1,18}$", "an integer"),
                    "float": (NUMBERS[decimal], f"a number such as 1{decimal}5"),
                    "bool": (PATTERNS["bool"], "true or false"),
                }[type]
                fails = pc.invert(pc.match_substring_regex(array, pattern))
                self._refuse(page, name, fails, f"not {what}{advice}")
            array = pc.utf8_ltrim(array, "+")
            array = pc.replace_substring(array, ",", ".") if decimal == "," else array
        elif kind_of(array.type) == "string" and type not in ("string", "null"):
            self._refuse(page, name, array.is_valid(), f"which is text{advice}")
        if type == "null":
            return pa.nulls(len(array))
        try:
            array = array.cast(ARROW_TYPES[type])
        except pa.ArrowException as error:
            raise InvalidArgument(f"column {quoted(name)} cannot be read: {error}") from None
        if type == "float":
            self._refuse(page, name, pc.is_inf(array), f"not a finite number{advice}")
            array = pc.if_else(pc.is_nan(array), None, array)
        return array

    def _refuse(self, page: Page, name: str, fails: Any, problem: str) -> None:
        if isinstance(fails, pa.Array):
            fails = fails.fill_null(False)
        for place in np.flatnonzero(fails)[:1]:
            value = self._column(page, name)[place].as_py()
            found = "it is empty" if value is None else f"it holds {quoted(value)}"
            raise bad_cell(self._table.path, page.rows[place], name, f"{found}, {problem}")


def needs_float64(values: Floats, is_text: bool) -> bool:
    """Whether float32 would lose a bit of any value or, in a text, one of the digits written."""
    if values.dtype == FLOAT32:
        return False
    with np.errstate(all="ignore"):
        single: NDArray[Any] = values.astype(FLOAT32).astype(FLOAT64)
        changed = single != values
        values, single = values[changed], single[changed]
        if not is_text or rounded_in_float32(values).any():
            return bool(len(values))
        unit = 10 ** np.floor(np.log10(np.abs(values)))
        for decimals in (5, 6, 7, 8):
            lost = ~np.isclose((single / unit).round(decimals), values / unit, 4e-15, 0)
            values, single, unit = values[lost], single[lost], unit[lost]
    return bool(len(values))
