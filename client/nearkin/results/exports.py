"""A result's table in pandas, Arrow, dicts and a notebook. Each library is imported on demand."""

import html
import importlib
import json
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nearkin.core.columns import Column, convert_column, objects
from nearkin.errors import FailedPrecondition
from nearkin.results.base import Table

_SHOWN_ROWS = 20
_SHOWN_CHARACTERS = 80
_SHOWN_ITEMS = 4


def to_pandas(table: Table) -> Any:
    pd = _library("pandas")
    return pd.DataFrame({name: _pandas_values(pd, cells) for name, cells in table.items()})


def to_arrow(table: Table) -> Any:
    pa = _library("pyarrow")
    return pa.table({name: _arrow_array(pa, cells) for name, cells in table.items()})


def to_dicts(table: Table) -> list[dict[str, Any]]:
    rows = zip(*map(_json_values, table.values()), strict=True)
    return [dict(zip(table, row, strict=True)) for row in rows]


def to_html(table: Table) -> str:
    """The first rows. Names and values are escaped, so that no stored text is read as markup."""
    first = next(iter(table.values()))
    size = first.size if isinstance(first, Column) else len(first)
    head = "".join(f"<th>{_escaped(name)}</th>" for name in table)
    body = "".join(
        "<tr>" + "".join(f"<td>{_escaped(_shown(cell))}</td>" for cell in row) + "</tr>"
        for row in zip(*map(_first_cells, table.values()), strict=True)
    )
    note = f"The first {_SHOWN_ROWS} of {size:,} rows" if size > _SHOWN_ROWS else f"Rows: {size}"
    # These classes keep a notebook from typesetting what lies between two dollar signs.
    return (
        f'<div class="tex2jax_ignore mathjax_ignore"><table><thead><tr>{head}</tr></thead>'
        f"<tbody>{body}</tbody></table><p>{note}</p></div>"
    )


def _library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name != name:
            raise
        raise FailedPrecondition(f"this table needs {name}; run `pip install {name}`") from None


def _pandas_values(pd: Any, cells: Column | NDArray[Any]) -> Any:
    if not isinstance(cells, Column):
        return objects(cells) if cells.ndim == 2 else cells
    type, values, _ = cells
    gaps = ~cells.has_value
    if type == "timestamp":
        return pd.Series(cells.to_array()).dt.tz_localize("UTC")
    if type == "float":
        return np.where(gaps, np.nan, values)
    if type in ("int", "bool") and gaps.any():
        nullable = pd.arrays.IntegerArray if type == "int" else pd.arrays.BooleanArray
        return nullable(values, gaps)
    return pd.Series(cells.to_array(), dtype=object if type == "json" else None)


def _arrow_array(pa: Any, cells: Column | NDArray[Any]) -> Any:
    if not isinstance(cells, Column):
        if cells.ndim == 2:
            return pa.FixedSizeListArray.from_arrays(cells.ravel(), cells.shape[1])
        return pa.array(cells.tolist() if cells.dtype == object else cells)
    if cells.type == "null":
        return pa.nulls(cells.size)
    types = {
        "string": pa.string(),
        "json": pa.string(),
        "list": pa.list_(pa.string()),
        "int_list": pa.list_(pa.int64()),
        "timestamp": pa.timestamp("us", "UTC"),
    }
    array = pa.array(cells.values, types.get(cells.type), mask=~cells.has_value)
    return pa.json_().wrap_array(array) if cells.type == "json" else array


def _json_values(cells: Column | NDArray[Any]) -> list[Any]:
    if isinstance(cells, Column):
        is_time = cells.type == "timestamp"
        return (convert_column(cells, "string", "a time") if is_time else cells).to_list()
    if cells.dtype.kind == "f":  # JSON has no NaN, which is a gap in a vector, and no infinity.
        cells = np.where(np.isfinite(cells), cells.astype(object), np.array(None))
    return list(cells.tolist())


def _first_cells(cells: Column | NDArray[Any]) -> list[Any]:
    if isinstance(cells, Column):
        return cells.take(slice(_SHOWN_ROWS)).to_list()
    return [
        f"{cell:.6g}" if isinstance(cell, np.floating) else cell for cell in cells[:_SHOWN_ROWS]
    ]


def _shown(cell: Any) -> str:
    if isinstance(cell, np.ndarray):
        items = [
            f"{item:.4g}" if isinstance(item, float) else str(item)
            for item in cell[:_SHOWN_ITEMS].tolist()
        ]
        if len(cell) > _SHOWN_ITEMS:
            items.append("…")
        return f"[{', '.join(items)}]"
    if isinstance(cell, list | dict):
        return json.dumps(cell, ensure_ascii=False)
    return "" if cell is None else str(cell)


def _escaped(text: str) -> str:
    if len(text) > _SHOWN_CHARACTERS:
        text = text[: _SHOWN_CHARACTERS - 1] + "…"
    return html.escape(text)
