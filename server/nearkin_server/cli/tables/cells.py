"""One column of one page, read as features or as a type. A bad cell is named by its place."""

from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nearkin.core import limits
from nearkin.core.columns import (
    CellRefused,
    Column,
    ColumnType,
    as_column,
    cast_column,
    convert_column,
    nulls,
)
from nearkin.core.limits import quoted
from nearkin.core.vectors import Floats
from nearkin.errors import InvalidArgument
from nearkin_server.cli.tables.formats.nested import is_list, without_nanoseconds
from nearkin_server.cli.tables.spellings import dates, numbers, vectors
from nearkin_server.cli.tables.survey import Survey
from nearkin_server.cli.tables.table import JSON, Page, bad_cell, is_string, unquoted
from nearkin_server.storage.arrow import ARROW_TYPES, from_arrow

_NOUNS: dict[ColumnType, str] = {
    "int": "an integer of 64 bits",
    "float": "a number that a float can hold",
    "bool": "true or false",
    "timestamp": "a date such as 2026-05-01",
    "list": "a list of texts",
    "int_list": "a list of integers",
    "json": "JSON that a field can hold",
    "string": "text",
}


class Cells:
    """The cells of one column in one page. Each is read exactly, or is refused."""

    def __init__(self, survey: Survey, page: Page, name: str) -> None:
        self._survey, self._rows, self._name = survey, page.rows, name
        self._contents = survey.columns[name]
        array = page.columns.get(name)
        self._array = pa.nulls(len(page.rows)) if array is None else array
        #: The cells, if they came as text.
        self._texts: Any = self._array if is_string(self._array.type) else None
        if self._array.type == JSON:
            self._texts = unquoted(array)
        # A format that has numbers of its own says nothing on how those in its text are written.
        self._mark = None if self._contents.is_declared_text else survey.decimal
        self._advice = ""

    def features(self, takes_gaps: bool) -> Floats:
        """Shape (rows, 1), or more for a column of vectors."""
        self._advice = "; correct it, or pass the column to --metadata or --ignore"
        if lists := self._contents.lists:
            values = self._vectors(lists.size)
        elif self._texts is not None and self._contents.kind != "bool":
            values = self._floats(self._numbers_in_text())[:, None]
        elif self._texts is not None:
            values = self._floats(self._from_text("bool"))[:, None]
        elif pa.types.is_temporal(self._array.type) or pa.types.is_nested(self._array.type):
            self.refuse(self._array.is_valid(), "not a number")
            values = np.full((len(self._rows), 1), np.nan)
        else:
            values = self._floats(self._array)[:, None]
        if not (is_finite := ~np.isinf(values) if takes_gaps else np.isfinite(values)).all():
            need = "a vector needs finite numbers" if lists else "a feature needs a finite number"
            if not lists and not takes_gaps:
                self._advice += "; a new collection takes gaps with --scale or --learn"
            self.refuse(~is_finite.all(axis=1), f"but {need}")
        return values

    def column(self, type: ColumnType) -> Column:
        array = self._array
        if array.null_count == len(array):
            return nulls(len(array), type)
        try:
            if type == "json" and (array.type == JSON or self._survey.table.is_text):
                texts = array.storage if array.type == JSON else numbers.without_gaps(array)
                texts = pc.if_else(pc.equal(texts, "null"), None, texts)
                return convert_column(_strings(texts), type, "")
            if type == "string" and not pa.types.is_nested(array.type):
                return self._as_text()
            if self._texts is None or type == "json":
                return self._from_typed(type)
            if type == "list":
                texts = numbers.without_gaps(self._texts)
                texts = pc.if_else(numbers.matches(texts, vectors.EMPTY), "[]", texts)
                return convert_column(convert_column(_strings(texts), "json", ""), type, "")
            return from_arrow(self._from_text(type))
        except CellRefused as error:
            self.refuse(np.arange(len(array)) == error.row, f"not {_NOUNS[type]}")
            raise

    def refuse(self, fails: Any, problem: str) -> None:
        """Raise for the first cell that fails, if any does."""
        if isinstance(fails, pa.Array):
            fails = fails.fill_null(False)
        for place in np.flatnonzero(fails)[:1]:
            cells = self._array if self._texts is None else self._texts
            value = without_nanoseconds(cells.slice(place, 1))[0].as_py()
            found = "it is empty" if value is None else f"it holds {quoted(value)}"
            problem = f"{found}, {problem}{self._advice}"
            raise bad_cell(self._survey.table.path, self._rows[place], self._name, problem)

    def _as_text(self) -> Column:
        texts = self._array.cast(pa.large_string()) if self._texts is None else self._texts
        if pa.types.is_floating(self._array.type):
            is_rounded = pc.greater_equal(pc.abs(self._array.cast(pa.float64())), 2.0**53)
            self.refuse(is_rounded, "a float so large that it has lost some digits")
            texts = pc.if_else(self._array.is_null(nan_is_null=True), None, texts)
        too_long = pc.greater(pc.utf8_length(texts), limits.TEXT_LENGTH)
        self.refuse(too_long, f"which is over {limits.TEXT_LENGTH:,} long")
        return _strings(texts)

    def _from_typed(self, type: ColumnType) -> Column:
        array = self._array
        if pa.types.is_floating(array.type):
            self.refuse(pc.is_inf(array.cast(pa.float64())), "not a finite number")
        elif pa.types.is_duration(array.type):
            array = without_nanoseconds(array)
        return cast_column(as_column(array, f"column {quoted(self._name)}"), type, "")

    def _from_text(self, type: ColumnType) -> Any:
        texts = self._texts
        if type == "float":
            floats = self._numbers_in_text()
            self.refuse(pc.is_inf(floats), "not a finite number")
            return pc.if_else(pc.is_nan(floats), None, floats)
        texts = numbers.without_gaps(texts)
        if type == "int":
            array = numbers.to_integers(texts, self._mark)
        elif type == "timestamp":
            array = dates.to_timestamps(texts, self._contents.date_order)
        elif type == "bool":
            array = pc.if_else(numbers.matches(texts, "(?i:true|false)"), texts, None).cast("bool")
        else:
            array = self._integer_lists(texts)
        self._refuse_unread(texts, array, _NOUNS[type])
        return array

    def _refuse_unread(self, texts: Any, read: Any, noun: str) -> None:
        if read.null_count > texts.null_count:
            self.refuse(pc.and_(texts.is_valid(), read.is_null()), f"not {noun}")

    def _numbers_in_text(self) -> Any:
        texts, mark = self._texts, self._mark
        floats = None if mark == "," else numbers.plain_floats(texts)
        if floats is None:
            texts = numbers.without_gaps(texts)
            floats = numbers.to_floats(texts, mark)
            self._refuse_unread(texts, floats, f"a number such as 1{mark or '.'}5")
        if len(signs := self._contents.currencies) > 1:
            has_other = pc.match_substring_regex(texts, f"[{''.join(signs[1:])}]")
            self.refuse(has_other, f"but other cells are in {signs[0]}")
        if (is_large := pc.greater_equal(pc.abs(floats), 2.0**53)).true_count:
            places = np.flatnonzero(is_large.fill_null(False))
            written = numbers.respelled(texts.take(places), mark).to_pylist()
            is_rounded = np.zeros(len(texts), bool)
            is_rounded[places] = [_is_rounded(text or "") for text in written]
            self.refuse(is_rounded, "whose digits a float would change")
        return floats

    def _floats(self, array: Any) -> Floats:
        """NaN for a gap. The numbers may be the items of this column's lists."""
        type = array.type
        if pa.types.is_decimal(type):
            array = pa.array(as_column(array, f"column {quoted(self._name)}").to_array())
        elif type != pa.float32() and not pa.types.is_null(type):
            # float32 holds each bool, float16 and short integer.
            with suppress(ValueError):
                array = array.cast(pa.float32()) if type.bit_width <= 16 else array
        if pa.types.is_integer(array.type):
            exact = np.asarray(array.fill_null(0))
            with np.errstate(invalid="ignore"):
                is_rounded = exact.astype(np.float64).astype(exact.dtype) != exact
            self.refuse(is_rounded.reshape(len(self._rows), -1).any(axis=1), "which a float rounds")
        try:
            array = array if array.type == pa.float32() else array.cast(pa.float64(), safe=False)
        except pa.ArrowException:
            raise InvalidArgument(f"column {quoted(self._name)} does not hold numbers") from None
        return np.asarray(array.to_numpy(zero_copy_only=False))

    def _vectors(self, size: int) -> Floats:
        texts = self._texts
        lists = self._array if texts is None else vectors.split(texts)
        self.refuse(lists.is_null(), "but every row needs a vector")
        if not is_list(lists.type):
            self.refuse(lists.is_valid(), "not a vector")
        items = lists.flatten()
        if is_string(items.type):
            items = numbers.to_floats(items, None)
            if items.null_count:
                self.refuse(_owners(lists, items.is_null()), "not a vector of numbers")
        sizes = np.asarray(pc.list_value_length(lists))
        if not size or (sizes != size).any():
            usual = (
                f"but most vectors have {size} numbers" if size else "but a vector needs numbers"
            )
            self.refuse((sizes != size) | (sizes == 0), usual)
        return self._floats(items).reshape(len(lists), size)

    def _integer_lists(self, texts: Any) -> Any:
        """Null for a cell that is not one."""
        is_empty = numbers.matches(texts, vectors.EMPTY).fill_null(False)
        lists = vectors.split(pc.if_else(is_empty, None, texts))
        items = numbers.to_integers(lists.flatten(), None)
        ends = np.asarray(pc.list_value_length(lists).fill_null(0)).cumsum()
        is_unread = _owners(lists, items.is_null()) | np.asarray(texts.is_null())
        return pa.LargeListArray.from_arrays(np.r_[0, ends], items, mask=pa.array(is_unread))


def _strings(texts: Any) -> Column:
    return from_arrow(texts.cast(ARROW_TYPES["string"]))


def _owners(lists: Any, is_chosen: Any) -> Any:
    """Which lists have one of the chosen items."""
    owners = np.asarray(pc.list_parent_indices(lists).filter(is_chosen))
    return np.bincount(owners, minlength=len(lists)) > 0


def _is_rounded(text: str) -> bool:
    """Whether it is a whole number, written out, that a float does not hold."""
    digits = text.lstrip("-").partition(".")[0]
    is_whole = digits.isdecimal() and not text.partition(".")[2].strip("0")
    return is_whole and (len(digits) > 300 or int(digits) != float(digits))
