"""Weka's ARFF files, which SciPy reads whole."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from scipy.io import arff

from nearkin_server.cli.tables.formats.source import Source
from nearkin_server.cli.tables.table import Table, numbered, rows_per_page

# Quoted text, a comment and a row's weight, in which a comma separates no cells.
_NO_CELLS = re.compile(r"""'[^']*'|"[^"]*"|%.*|,\s*\{[^}]*\}$""")
_LONG = re.compile(r"[-+]?\d{16,300}")


def read(source: Source) -> Table:
    try:
        with source.text() as file:
            rows, _ = arff.loadarff(file)
    except (NotImplementedError, UnicodeEncodeError):
        raise ValueError(
            "ARFF's string attributes, and classes that are not ASCII, are not read; save it as CSV"
        ) from None
    except (StopIteration, IndexError):
        raise ValueError("it has no @data line, or a row is sparse or lacks some cells") from None
    _refuse_lost_cells(source, [rows.dtype[name].kind for name in rows.dtype.names])

    def columns() -> Iterator[dict[str, Any]]:
        step = rows_per_page(rows.itemsize)
        for start in range(0, len(rows), step):
            yield {name: _column(rows[name][start : start + step]) for name in rows.dtype.names}

    return Table(source.path, lambda: numbered(columns()), is_written=True)


def _refuse_lost_cells(source: Source, kinds: list[str]) -> None:
    """SciPy drops the cells beyond a row's last attribute, though a stray one shifts the others.
    And it reads every number as a float, which rounds a long integer."""
    with source.text() as file:
        lines = enumerate(map(str.strip, file), 1)
        next(number for number, line in lines if line.lower().startswith("@data"))
        for number, line in lines:
            cells = _NO_CELLS.sub("", line).rstrip(", \t").split(",")
            if len(cells) > len(kinds):
                raise ValueError(
                    f"line {number} has {len(cells)} cells, but there are {len(kinds)} attributes"
                )
            for cell, kind in zip(cells, kinds, strict=False) if _LONG.search(line) else ():
                if kind == "f" and _LONG.fullmatch(cell.strip()) and float(cell) != int(cell):
                    raise ValueError(
                        f"line {number} has an integer that ARFF's numbers cannot hold; "
                        "save it as CSV"
                    )


def _column(cells: Any) -> Any:
    if cells.dtype.kind == "S":
        return pa.array(cells.astype(str), mask=cells == b"?")
    if cells.dtype.kind not in "fM":
        raise ValueError("ARFF's relational attributes are not read")
    cells = cells.astype("M8[us]" if cells.dtype.kind == "M" else float)
    return pa.array(cells, mask=np.isnan(cells))
