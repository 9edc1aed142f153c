"""The values that a JSON column has at a path, as typed arrays."""

from typing import Any, NamedTuple

import orjson
import pyarrow as pa
import pyarrow.compute as pc

from nearkin.core.columns import ColumnType
from nearkin.core.expressions import Path
from nearkin_server.segment.columns import Layer
from nearkin_server.segment.filters.derived import derived
from nearkin_server.storage.arrow import ARROW_TYPES

# Parsing holds the interpreter's lock and makes Python objects, so it goes by blocks.
_ROWS_AT_ONCE = 4096
_SCALARS: dict[ColumnType, type] = {"int": int, "float": float, "bool": bool, "string": str}
_LISTS: dict[ColumnType, type] = {"list": str, "int_list": int}


class PathValues(NamedTuple):
    """What each cell of a layer has at one path. Rows may differ in its type."""

    #: True where it has nothing, or JSON's null.
    is_null: Any
    #: For each type, its values, with nulls in the other rows. A list is among those of text
    #: with its text items, and among those of integers with its integers.
    by_type: dict[ColumnType, Any]

    @property
    def numbers(self) -> Any:
        parts = [self.by_type[type] for type in ("float", "int", "bool")]
        return pc.coalesce(*(part.cast(pa.float64(), safe=False) for part in parts))


def values_at(layer: Layer, path: Path) -> PathValues:
    """The cells are parsed once for each path, and not for each filter."""
    return derived(
        layer, ("values", path), lambda: _extract(layer.array, path), grows_with_rows=True
    )


def _extract(array: Any, path: Path) -> PathValues:
    starts = range(0, max(len(array), 1), _ROWS_AT_ONCE)
    blocks = [_typed(array.slice(start, _ROWS_AT_ONCE).to_pylist(), path) for start in starts]
    return PathValues(
        pa.concat_arrays([block.is_null for block in blocks]),
        {
            type: pa.concat_arrays([block.by_type[type] for block in blocks])
            for type in _SCALARS | _LISTS
        },
    )


def _typed(texts: list[bytes | None], path: Path) -> PathValues:
    values = [None if text is None else _follow(orjson.loads(text), path) for text in texts]
    classes = set(map(type, values))
    by_type = {name: pa.nulls(len(values), ARROW_TYPES[name]) for name in _SCALARS | _LISTS}
    for name, kind in _SCALARS.items():
        if kind in classes:
            cells = [value if type(value) is kind else None for value in values]
            by_type[name] = pa.array(cells, ARROW_TYPES[name])
    for name, kind in _LISTS.items() if list in classes else ():
        lists = [
            [item for item in value if type(item) is kind] if type(value) is list else None
            for value in values
        ]
        by_type[name] = pa.array(lists, ARROW_TYPES[name])
    return PathValues(pa.array([value is None for value in values], pa.bool_()), by_type)


def _follow(value: Any, path: Path) -> Any:
    for step in path:
        if isinstance(step, str):
            value = value.get(step) if type(value) is dict else None
        else:
            is_there = type(value) is list and -len(value) <= step < len(value)
            value = value[step] if is_there else None
    return value
