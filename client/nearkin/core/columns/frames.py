"""The frames and series of pandas, polars and Arrow, which are all read through narwhals.

Narwhals takes longer to import than the rest of the SDK, so that waits for the first frame.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nearkin.core.columns.casts import cast_column
from nearkin.core.columns.cells import from_array, from_objects
from nearkin.core.columns.checks import check_cells
from nearkin.core.columns.column import Column, ColumnType
from nearkin.errors import InvalidArgument

_LIBRARIES = frozenset(["pandas", "polars", "pyarrow", "modin", "cudf", "narwhals"])


def wrap(value: Any, what: str) -> Any:
    """The value as a narwhals `DataFrame` or `Series`, or None if it is neither."""
    kind = type(value)
    if not hasattr(kind, "to_numpy") and not hasattr(kind, "schema"):
        return None
    if _LIBRARIES.isdisjoint(base.__module__.partition(".")[0] for base in kind.__mro__):
        return None
    import narwhals as nw

    with reading(what):
        wrapped = nw.from_native(_whole(value), allow_series=True, pass_through=True)
    if isinstance(wrapped, nw.LazyFrame):
        raise InvalidArgument(f"{what} is a lazy frame; run it first, with .collect()")
    return wrapped if isinstance(wrapped, nw.DataFrame | nw.Series) else None


def is_frame(wrapped: Any) -> bool:
    return hasattr(wrapped, "columns")


@contextmanager
def reading(what: str) -> Iterator[None]:
    """Name the input when its own library cannot convert it."""
    try:
        yield
    except InvalidArgument:
        raise
    except (TypeError, ValueError, OverflowError, NotImplementedError) as error:
        raise InvalidArgument(f"{what} cannot be read: {' '.join(str(error).split())}") from None


def from_series(series: Any, name: str) -> Column:
    """The column that a narwhals `Series` holds."""
    import narwhals as nw

    native = series.to_native()
    if hasattr(getattr(native, "dtype", None), "pyarrow_dtype"):  # pandas, with Arrow inside
        series = wrap(native.array.__arrow_array__(), name)
    with reading(name):
        dtype = series.dtype
        if dtype.is_nested() or dtype == nw.Unknown:
            return _from_nested(series, name)
        if dtype in (nw.String, nw.Object, nw.Binary):
            return from_array(series.to_numpy(), name)
        if dtype == nw.Duration:
            return from_objects(series.to_list(), name)
        present = ~series.is_null().to_numpy()
        # With their nulls, integers would come as floats, and lose digits.
        filled = series if present.all() else series.drop_nulls()
        values = _decimals(filled) if dtype == nw.Decimal else filled.to_numpy()
    if len(values) == len(present):
        return from_array(values, name)
    spread = np.zeros(len(present), values.dtype)
    spread[present] = values
    return from_array(spread, name, present)


def _whole(value: Any) -> Any:
    """Narwhals takes only whole frames and series, and not the arrays that they are made of."""
    if arrow := sys.modules.get("pyarrow"):
        if isinstance(value, arrow.Array):
            return arrow.chunked_array([value])
        if isinstance(value, arrow.RecordBatch | arrow.RecordBatchReader):
            return arrow.table(value)
    pandas = sys.modules.get("pandas")
    if pandas and isinstance(value, pandas.Index | pandas.api.extensions.ExtensionArray):
        return pandas.Series(value.to_flat_index() if hasattr(value, "levels") else value)
    return value


def _decimals(series: Any) -> NDArray[Any]:
    import narwhals as nw

    # A direct cast divides two floats, and so can miss the nearest one.
    floats: NDArray[Any] = series.cast(nw.String).cast(nw.Float64).to_numpy()
    if np.abs(floats).max(initial=0) >= 2**53:  # Each must then keep its digits or be refused.
        return np.array(series.to_list(), object)
    return floats if series.dtype.scale > 0 else floats.astype(np.int64)


def _from_nested(series: Any, name: str) -> Column:
    import narwhals as nw

    dtype, native = series.dtype, series.to_native()
    arrow_type = str(native.type) if series.implementation.is_pyarrow() else ""
    has_maps = "map<" in arrow_type
    cells = native.to_pylist(maps_as_pydicts="lossy") if has_maps else series.to_list()
    if "Float32" in repr(dtype) or "Float16" in repr(dtype):
        cells = [_with_narrow_floats(cell, dtype) for cell in cells]
    if arrow_type == "extension<arrow.json>":
        texts = from_objects([None if text == "null" else text for text in cells], name)
        return check_cells(texts._replace(type="json"), name) if texts.type != "null" else texts
    column = from_objects(cells, name)
    if column.type == "list" and dtype in (nw.List, nw.Array) and not any(column.filled):
        # Empty lists say nothing of their items, but the series' own type does.
        inner = dtype.inner
        type: ColumnType = "json" if inner.is_nested() or inner.is_float() else "list"
        return cast_column(column, "int_list" if inner.is_integer() else type, name)
    return column


def _with_narrow_floats(cell: Any, dtype: Any) -> Any:
    """A nested cell with its narrow floats as they were, before their library widened them."""
    if isinstance(cell, float):
        narrow = {"Float32": np.float32, "Float16": np.float16}.get(repr(dtype))
        return narrow(cell) if narrow else cell
    if isinstance(cell, list) and hasattr(dtype, "inner"):
        return [_with_narrow_floats(item, dtype.inner) for item in cell]
    if isinstance(cell, dict) and hasattr(dtype, "fields"):
        return {own.name: _with_narrow_floats(cell[own.name], own.dtype) for own in dtype.fields}
    if isinstance(cell, dict) and hasattr(dtype, "value"):
        return {key: _with_narrow_floats(item, dtype.value) for key, item in cell.items()}
    return cell
