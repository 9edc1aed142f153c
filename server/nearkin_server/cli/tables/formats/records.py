"""JSON Lines and JSON. Arrow's own reader refuses mixed types, and rounds long integers."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, repeat
from typing import IO, Any

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc

from nearkin.core.columns import json_text
from nearkin.core.limits import quoted
from nearkin.errors import InvalidArgument
from nearkin_server.cli.tables import table
from nearkin_server.cli.tables.formats import nested
from nearkin_server.cli.tables.formats.source import Source
from nearkin_server.cli.tables.table import JSON, Page, Table, numbered, rows_per_page

# Unlike orjson, Python's decoder keeps every digit, and reads the NaN that its encoder writes.
_DECODER = json.JSONDecoder(parse_constant=lambda word: None if word == "NaN" else float(word))
_SPACE = re.compile(r"[ \t\r\n]*")
_NUMBER_LIST = re.compile(r"\[\s*[-\d]")
_LONGEST_ITEM = 64 << 20


def read(source: Source) -> Table:
    with source.text() as file:
        start = file.read(1 << 22).lstrip()
    line, _, rest = start.replace("\r", "\n").partition("\n")
    is_line = _is_json(line)
    # In JSON Lines, a lone list of numbers is one vector. In JSON it is a row for each number.
    is_vector = source.suffix != ".json" and _NUMBER_LIST.match(line)
    if is_line and (rest.strip() or is_vector):
        pages = _lines
    elif start.startswith("["):
        pages = _array
    elif source.suffix == ".json" and not (line.endswith("}") and rest.lstrip().startswith("{")):
        pages = _document
    else:
        pages = _lines
    return Table(source.path, lambda: pages(source), has_dates=False)


def _is_json(text: str) -> bool:
    with suppress(ValueError, RecursionError):
        _DECODER.decode(text)
        return True
    return False


def _not_json(source: Source, place: str, error: Exception) -> InvalidArgument:
    cause = error.msg if isinstance(error, json.JSONDecodeError) else "it is too long or too deep"
    return InvalidArgument(f"{source.path.name}: {place} is not JSON: {cause}")


def _lines(source: Source) -> Iterator[Page]:
    with source.text() as file:
        first, columns = 1, _Columns(source)
        while lines := file.readlines(table.PAGE_BYTES // 2):
            # orjson is several times quicker, but makes a float of an integer beyond 64 bits.
            has_long = pc.match_substring_regex(pa.array(lines), r"[:,\[\s-]\d{19}").true_count
            rows, records = [], []
            for row, line in enumerate(lines, first):
                if not line.isspace():
                    rows.append(row)
                    try:
                        records.append(_DECODER.decode(line) if has_long else _loads(line))
                    except (ValueError, RecursionError) as error:
                        raise _not_json(source, f"row {row}", error) from None
            yield Page(np.array(rows, np.int64), columns.of(records))
            first += len(lines)


def _loads(text: str) -> Any:
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError:
        return _DECODER.decode(text)


def _array(source: Source) -> Iterator[Page]:
    with source.text() as file:
        yield from numbered(map(_Columns(source).of, _items(source, file)))


def _items(source: Source, file: IO[str]) -> Iterator[list[Any]]:
    """The items of a JSON array, a page at a time, so that the array need not fit in memory."""
    text, place, count = file.read(table.PAGE_BYTES // 2), 0, 0
    while text.isspace():
        text = file.read(table.PAGE_BYTES)
    text = text.lstrip()[1:]
    while True:
        items = []
        try:
            while True:
                start = _after_space(text, place)
                if text.startswith("]", start) and not count:
                    end = start
                    break
                item, end = _DECODER.raw_decode(text, start)
                end = _after_space(text, end)
                # An item counts only with what follows it, since a number may be cut in two.
                if not text.startswith((",", "]"), end):
                    raise json.JSONDecodeError("a comma or a closing ] must follow it", text, end)
                items.append(item)
                place, count = end + 1, count + 1
                if text[end] == "]":
                    break
        except (ValueError, RecursionError) as error:
            more = file.read(max(table.PAGE_BYTES // 2, len(text) - place))
            if not more or len(text) - place > _LONGEST_ITEM:
                raise _not_json(source, f"row {count + 1}", error) from None
            yield items
            text, place = text[place:] + more, 0
        else:
            if (text[end + 1 :] + file.read(table.PAGE_BYTES)).strip():
                raise ValueError("more follows the end of its JSON array")
            yield items
            return


def _after_space(text: str, place: int) -> int:
    found = _SPACE.match(text, place)
    return found.end() if found else place


def _document(source: Source) -> Iterator[Page]:
    with source.text() as file:
        text = file.read()
    try:
        records = _records_in(_DECODER.decode(text)) if text.strip() else []
    except (ValueError, RecursionError) as error:
        raise _not_json(source, f"line {getattr(error, 'lineno', 1)}", error) from None
    step = rows_per_page(len(text) / max(len(records), 1))
    parts = (records[start : start + step] for start in range(0, len(records), step))
    return numbered(map(_Columns(source).of, parts))


def _records_in(value: Any) -> list[Any]:
    """The rows of one object: its list of objects, as in a reply, or its columns, or itself."""
    if not isinstance(value, dict):
        return [value]
    parts = list(value.values())
    if {"columns", "data"} <= value.keys() <= {"columns", "data", "index"}:  # pandas' "split"
        with suppress(TypeError):
            return [dict(zip(value["columns"], row, strict=True)) for row in value["data"]]
    if len(parts) > 1 and all(isinstance(part, dict) for part in parts):
        keys = parts[0].keys()
        if all(key.isdecimal() for key in keys) and all(part.keys() == keys for part in parts):
            return [{name: part[key] for name, part in value.items()} for key in keys]
    are_alike = all(isinstance(part, list) for part in parts) and len(set(map(len, parts))) == 1
    if are_alike and (len(parts) > 1 or (parts[0] and isinstance(parts[0][0], list))):
        return [dict(zip(value, row, strict=True)) for row in zip(*parts, strict=True)]
    is_row = any(isinstance(part, list) and part and type(part[0]) is float for part in parts)
    lists = [] if is_row else list(_lists_of_objects(value))
    return lists[0] if len(lists) == 1 else [value]


def _lists_of_objects(value: Any) -> Iterator[list[Any]]:
    if isinstance(value, dict):
        for part in value.values():
            yield from _lists_of_objects(part)
    elif isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
        yield value


class _Columns:
    """Turns the records of one pass over a file into columns, a page at a time.

    Each key of a payload gets a column of its own, which is the same in every record.
    """

    def __init__(self, source: Source) -> None:
        self._payloads = [name for name in nested.PAYLOADS if name not in source.whole]
        #: The names of all the columns so far.
        self._taken: set[str] = set()
        #: The column of each payload's key, by the payload and the key.
        self._inner: dict[tuple[str, str], str] = {}

    def of(self, values: list[Any]) -> dict[str, Any]:
        records = [value if type(value) is dict else {"vector": value} for value in values]
        names = dict.fromkeys(chain.from_iterable(records))
        for (payload, _), column in self._inner.items():
            if column in names:
                raise ValueError(
                    f"{quoted(column)} is a key of {payload!r}, and of later records too; pass "
                    f"--metadata {payload} to keep that whole"
                )
        self._taken.update(names)
        if payloads := [name for name in self._payloads if name in names]:
            for record in records:
                self._spread(record, payloads)
            names = dict.fromkeys(chain.from_iterable(records))
        columns = {name: _array_of(list(map(dict.get, records, repeat(name)))) for name in names}
        return columns or {"vector": pa.nulls(len(records))}

    def _spread(self, record: dict[str, Any], payloads: list[str]) -> None:
        for name in payloads:
            payload = record.get(name)
            if payload is None:
                record.pop(name, None)
            elif type(payload) is dict and not _is_spark(payload):
                for key, value in record.pop(name).items():
                    record[self._inner.get((name, key)) or self._new_column(name, key)] = value

    def _new_column(self, payload: str, key: str) -> str:
        self._inner[payload, key] = column = nested.field_name(payload, key, self._taken)
        self._taken.add(column)
        return column


def _is_spark(cell: dict[str, Any]) -> bool:
    return {"type", "values"} <= cell.keys() <= nested.SPARK and cell["type"] in (0, 1)


def _array_of(cells: list[Any]) -> Any:
    """The cells in their own type if they have one, and otherwise each as its JSON text."""
    classes = set(map(type, cells)) - {type(None)}
    if classes == {list}:
        # Arrow would make numbers of any booleans among them.
        items = set(map(type, chain.from_iterable(filter(None, cells))))
        is_typed = items in ({str}, {bool}) or items <= {int, float, type(None)}
        is_typed |= items == {list} and all(cell and len(cell) == 1 for cell in cells)
    elif classes == {dict}:
        is_typed = all(cell is None or _is_spark(cell) for cell in cells)
    else:
        is_typed = len(classes) < 2 or classes == {int, float}
    if is_typed:
        with suppress(pa.ArrowException, OverflowError, UnicodeError):
            return nested.unwrapped(pa.array(cells))
    texts = [None if cell is None else _dumps(cell) for cell in cells]
    return pa.ExtensionArray.from_storage(JSON, pa.array(texts, pa.string()))


def _dumps(value: Any) -> str:
    # A lone surrogate is escaped again, so that the check of its cell can name it.
    return json_text.write(value).encode(errors="backslashreplace").decode()
