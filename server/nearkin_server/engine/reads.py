"""Reading rows by id and by page."""

from collections.abc import Sequence

import numpy as np

from nearkin import _limits as limits
from nearkin._columns import ID, Column
from nearkin._schema import Batch, Schema
from nearkin.errors import NotFound
from nearkin.filters import Filter
from nearkin_server.engine.source import BORN, PLACE_BITS, Scope, Source
from nearkin_server.index.vectors import Mask

#: Under gRPC's default limit, so that any client can read a page.
PAGE_BYTES = 3 << 20


def fetch(
    source: Source, ids: Column, names: Sequence[str], skip: bool, vectors: bool = False
) -> tuple[Mask, Batch]:
    """As `Source.get`, but checks the ids, and refuses unknown ones unless told to skip them."""
    found, rows = source.get(source.head.schema.ids(ids), names, vectors)
    if not skip and not found.all():
        unknown = ids.values[~found]
        others = f", nor {len(unknown) - 1} more of those given" if len(unknown) > 1 else ""
        raise NotFound(f"no row has id {limits.quoted(unknown[:1].tolist()[0])}{others}")
    return found, rows


def get(source: Source, ids: Column, skip: bool) -> tuple[Batch, int]:
    """A page of the rows with these ids, and the number of ids that it answers."""
    schema = source.head.schema
    ids = ids.take(slice(_rows_per_page(schema)))
    found, rows = fetch(source, ids, _all_names(schema), skip, vectors=True)
    size = _fitting(rows)
    if size == rows.size:
        return rows, ids.size
    return rows.take(slice(size)), int(np.flatnonzero(found)[size])


def scan(
    source: Source,
    where: Filter | None,
    limit: int,
    after: int,
    position: int,
    extra: Sequence[str] = (),
) -> tuple[Batch, int | None]:
    """A page of the rows that existed at a log position, and what the next one comes after."""
    schema = source.head.schema
    limit = min(limit, _rows_per_page(schema))
    names = [*_all_names(schema), *extra]
    rows = source.scan(BORN, after, limit + 1, Scope(where), names, vectors=True)
    born = rows.columns[BORN].values
    existed = int(born.searchsorted((position + 1) << PLACE_BITS))
    rows = rows._replace(columns={name: rows.columns[name] for name in names})
    size = min(existed, limit, _fitting(rows))
    return rows.take(slice(size)), int(born[size - 1]) if size < existed else None


def _all_names(schema: Schema) -> list[str]:
    return list({ID: None, **schema.types})


def _rows_per_page(schema: Schema) -> int:
    settings = schema.settings
    row_bytes = settings.dim * settings.precision.itemsize + 12 * len(schema.types)
    # Text is sized only once it is read, so the rows read at once must fit even at their longest.
    has_text = not {"string", "list"}.isdisjoint(schema.types.values())
    return max(min(PAGE_BYTES // row_bytes, 8000 if has_text else limits.ROWS), 1)


def _fitting(rows: Batch) -> int:
    return min(max(int(rows.row_bytes().cumsum().searchsorted(PAGE_BYTES, "right")), 1), rows.size)
