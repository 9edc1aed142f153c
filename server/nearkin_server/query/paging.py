"""Reading rows by id and by page."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from nearkin.core import limits
from nearkin.core.columns import ID, Column, timestamps
from nearkin.core.expressions import Filter
from nearkin.core.schema import Batch, Schema
from nearkin_server.arrays import Ints, Mask
from nearkin_server.query.pipeline import result_names
from nearkin_server.segment.sizes import text_names
from nearkin_server.segment.system_columns import CREATED_SEQ, PLACE_BITS, SEQ, text_bytes_of
from nearkin_server.shard.protocol import Reader, SearchParams, fetch

#: Under gRPC's default limit, so that any client can read a page.
PAGE_BYTES = 3 << 20
# Rows with text are sized before they are read, this many at a time.
_SIZED_ROWS = 8000
# So few ids are read at once, as sizing them would take as long, and on a cluster twice as long.
_FEW_IDS = 16


class Projection(NamedTuple):
    """What to read of each row."""

    names: list[str]
    vectors: bool

    @classmethod
    def of(
        cls, reader: Reader, fields: Sequence[str] | None = None, vectors: bool = True
    ) -> "Projection":
        """The ids, the labels and these fields; all of them for None."""
        schema = reader.state.schema
        if fields is None:
            return cls(list({ID: None, **schema.types}), vectors)
        names = result_names(schema, fields, reader)
        return cls([name for name in names if name == ID or name in schema.types], vectors)


def get(reader: Reader, ids: Column, skip: bool, wanted: Projection) -> tuple[Batch, int]:
    """A page of the rows with these ids, and the number of ids that it answers."""
    schema = reader.state.schema
    names, vectors = wanted
    ids = ids.take(slice(_rows_per_page(schema, wanted)))
    if ids.size > _FEW_IDS and (texts := text_names(names, schema.types)):
        sizes = text_bytes_of(texts)
        found, rows = fetch(reader, ids, [sizes], skip)
        fitting = _fitting(rows.columns[sizes].values + _bytes_beside_text(schema, wanted))
        ids = ids.take(slice(_ids_answered(found, fitting)))
        return fetch(reader, ids, names, skip, vectors)[1], ids.size
    found, rows = fetch(reader, ids, names, skip, vectors)
    fitting = _fitting(rows.row_bytes())
    page = rows if fitting == rows.size else rows.take(slice(fitting))
    return page, _ids_answered(found, fitting)


def scan(
    reader: Reader,
    where: Filter | None,
    limit: int,
    after: int,
    position: int,
    extra: Sequence[str] = (),
    wanted: Projection | None = None,
) -> tuple[Batch, int | None]:
    """A page of the rows that existed at a log position, and what the next one comes after."""
    schema, wanted = reader.state.schema, wanted or Projection.of(reader)
    limit = min(limit, _rows_per_page(schema, wanted))
    names, params = [*wanted.names, *extra], SearchParams(where)
    sizes = text_bytes_of(text_names(names, schema.types))
    # One row more than a page holds tells whether there is another page.
    until = ((position + 1) << PLACE_BITS) - 1
    ahead = reader.scan(CREATED_SEQ, after, limit + 1, params, [sizes], until=until).columns
    created = ahead[CREATED_SEQ].values
    size = min(limit, _fitting(ahead[sizes].values + _bytes_beside_text(schema, wanted)))
    last = int(created[size - 1]) if size else after
    rows = reader.scan(CREATED_SEQ, after, size, params, names, wanted.vectors, until=last)
    rows = rows._replace(columns={name: rows.columns[name] for name in names})
    return rows, last if size < len(created) else None


def every_page(reader: Reader) -> Iterator[Batch]:
    """All rows with their sequence numbers, which is what a copy of a collection needs."""
    after: int | None = -1
    position = reader.state.position
    while after is not None:
        rows, after = scan(reader, None, limits.ROWS, after, position, [SEQ, CREATED_SEQ])
        yield rows


def _bytes_beside_text(schema: Schema, wanted: Projection) -> int:
    """The most that a row takes in a message, apart from its text."""
    size = schema.settings.row_format.row_bytes if wanted.vectors else 0
    times = sum(schema.types.get(name) == "timestamp" for name in wanted.names)
    return size + 12 * len(wanted.names) + timestamps.TEXT_LENGTH * times


def _rows_per_page(schema: Schema, wanted: Projection) -> int:
    most = _SIZED_ROWS if text_names(wanted.names, schema.types) else limits.ROWS
    return max(min(PAGE_BYTES // _bytes_beside_text(schema, wanted), most), 1)


def _fitting(row_bytes: Ints) -> int:
    """How many of these rows make a page. It has at least one, however large."""
    return min(max(int(row_bytes.cumsum().searchsorted(PAGE_BYTES, "right")), 1), len(row_bytes))


def _ids_answered(found: Mask, rows: int) -> int:
    """How many of the ids are answered by the first rows that were found."""
    places = np.flatnonzero(found)
    return int(places[rows]) if rows < len(places) else len(found)
