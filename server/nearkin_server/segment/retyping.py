"""Giving a stored column another type.

`convert_column` says what each value becomes, one Python object at a time. Arrow does the common
cases many times faster. A shortcut must give what `convert_column` would, or else decline: a cell
that has passed the check among some rows must not fail to convert among others.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc

from nearkin.core import limits
from nearkin.core.columns import ColumnType, check_cells, convert_column, json_text
from nearkin_server.arrays import Mask
from nearkin_server.segment.columns import StoredColumn
from nearkin_server.storage.arrow import ARROW_TYPES, from_arrow, to_arrow, type_of

#: Cells are converted this many at a time, so that few of them are Python objects at once.
CONVERTED_ROWS = 1 << 14
# A number as JSON spells it, with too few digits to overflow or to be a rounded integer.
_PLAIN_NUMBER = r"^-?(0|[1-9]\d{0,14})(\.\d{1,20})?$"
_LONG_NUMBER_OR_MANY_BRACKETS = r"\d{19}|^(?:[^\[{]*[\[{])" + f"{{{limits.JSON_DEPTH}}}"


def retyped(column: StoredColumn, type: ColumnType, live: Mask | None) -> StoredColumn:
    """The column in this type. Only live rows were checked to convert, so the others get nulls."""
    if column.type == type:
        return column
    array, parts = column.array, []
    for start in range(0, len(array), CONVERTED_ROWS):
        cells = array.slice(start, CONVERTED_ROWS)
        if live is not None:
            cells = cells.take(pa.array(np.arange(len(cells)), mask=~live[start:][: len(cells)]))
        parts.append(converted(cells, type, "a stored column"))
    return StoredColumn.of(pa.concat_arrays(parts))


def converted(array: Any, type: ColumnType, name: str) -> Any:
    """As `convert_column`, for an Arrow array."""
    if shortcut := _SHORTCUTS.get((type_of(array), type)):
        with suppress(pa.ArrowInvalid):
            if (result := shortcut(array, ARROW_TYPES[type])) is not None:
                return result
    return to_arrow(convert_column(from_arrow(array), type, name))


def _cast(array: Any, arrow_type: Any) -> Any:
    return array.cast(arrow_type)


def _read_integers(texts: Any, arrow_type: Any) -> Any:
    numbers = _cast_if_first_can_be(texts, arrow_type)
    # Arrow also reads "007" and "0x7".
    return numbers if numbers.cast(texts.type).equals(texts) else None


def _read_floats(texts: Any, arrow_type: Any) -> Any:
    is_plain = pc.all(pc.match_substring_regex(texts, _PLAIN_NUMBER)).as_py()
    return texts.cast(arrow_type) if is_plain else None


def _read_times(texts: Any, arrow_type: Any) -> Any:
    if pc.any(pc.starts_with(texts, "0000")).as_py():  # Python has no such year.
        return None
    try:  # Arrow needs either all of them to have a zone, or none.
        times = _cast_if_first_can_be(texts, pa.timestamp("us")).view(arrow_type)
    except pa.ArrowInvalid:
        times = _cast_if_first_can_be(texts, arrow_type)
    check_cells(from_arrow(times), "a time")
    return times


def _write_times(times: Any, arrow_type: Any) -> Any:
    texts = times.view(pa.timestamp("us")).cast(arrow_type)  # 2026-05-01 12:00:00.000000
    texts = pc.binary_replace_slice(texts, 10, 11, "T")
    return pc.binary_replace_slice(texts, 26, 26, "Z")


def _read_json(texts: Any, arrow_type: Any) -> Any:
    """orjson checks the syntax. Only a cell that may be beyond a limit gets the full check."""
    cells = texts.drop_null()
    is_near_limit = pc.or_(
        pc.greater(pc.binary_length(cells), limits.JSON_LENGTH),
        pc.match_substring_regex(cells, _LONG_NUMBER_OR_MANY_BRACKETS),
    )
    try:
        for text in cells.filter(is_near_limit).to_pylist():
            json_text.check(text)
        has_null = None in map(orjson.loads, cells.to_numpy(zero_copy_only=False))
    except ValueError:
        return None
    return None if has_null else texts.view(arrow_type)


def _listed(items: Any, arrow_type: Any) -> Any:
    offsets = np.concatenate([[0], np.asarray(items.is_valid()).cumsum()])
    return pa.LargeListArray.from_arrays(
        offsets, items.drop_null(), arrow_type, mask=items.is_null()
    )


def _cast_if_first_can_be(texts: Any, arrow_type: Any) -> Any:
    """Arrow is slow to fail on many cells."""
    texts.drop_null()[:1].cast(arrow_type)
    return texts.cast(arrow_type)


_SHORTCUTS: dict[tuple[ColumnType, ColumnType], Callable[[Any, Any], Any]] = {
    ("bool", "string"): _cast,
    ("int", "string"): _cast,
    ("int", "int_list"): _listed,
    ("string", "float"): _read_floats,
    ("string", "int"): _read_integers,
    ("string", "json"): _read_json,
    ("string", "list"): _listed,
    ("string", "timestamp"): _read_times,
    ("timestamp", "string"): _write_times,
}
