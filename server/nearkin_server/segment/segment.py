"""Immutable runs of rows, in the order of their stamps."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa

from nearkin.core.columns import ID, Column, ColumnType, nulls
from nearkin.core.vectors import Floats
from nearkin_server import workers
from nearkin_server.arrays import Ints
from nearkin_server.index.allowed import Allowed
from nearkin_server.index.searcher import Searcher
from nearkin_server.lazy import cached_property
from nearkin_server.segment.columns import StoredColumn, scrambled, sorted_distinct
from nearkin_server.segment.filters import Condition
from nearkin_server.segment.system_columns import (
    CREATED_SEQ,
    SAMPLE_KEY,
    SEQ,
    TEXT_BYTES,
    sized_names,
)
from nearkin_server.space.vectors import Vectors
from nearkin_server.storage.files import File
from nearkin_server.storage.records import Indexing

_MASKS_KEPT = 32
_HASH_BLOCK = 16_384


class SegmentData:
    """What never changes about a segment: its vectors, ids and stamps."""

    def __init__(self, vectors: Floats, points: Vectors, keys: Mapping[str, StoredColumn]) -> None:
        #: As they were written.
        self.vectors = vectors
        self.points = points
        #: The columns `ID`, `SEQ` and `CREATED_SEQ`.
        self.keys = keys
        self.size = len(vectors)
        self.stamps: Ints = np.asarray(keys[SEQ].array)
        #: The files that it has so far, by their role.
        self.files: dict[str, File] = {}
        self.is_mapped = False
        #: The `time.monotonic` of its latest search, which tells a load from mixed work.
        self.last_search = -math.inf

    def find(self, ids: Column) -> Ints:
        """The row of each id, live or not, or -1."""
        keys, rows = self._sorted_keys
        wanted = ids.values if ids.type == "int" else _hashes(ids.values.tolist())
        places = keys.searchsorted(wanted)
        found = np.where(
            keys.take(places, mode="clip") == wanted, rows.take(places, mode="clip"), -1
        )
        pending = (found >= 0).nonzero()[0] if ids.type == "string" else ()
        while len(pending):  # strings can share a hash
            pending = pending[self.keys[ID].take(found[pending]).values != ids.values[pending]]
            found[pending] = -1
            places[pending] += 1
            pending = pending[places[pending] < len(keys)]
            pending = pending[keys[places[pending]] == wanted[pending]]
            found[pending] = rows[places[pending]]
        return found

    def prepare(self) -> None:
        """Do now what the first lookup by id would have to."""
        _ = self._sorted_keys

    @cached_property
    def sample_keys(self) -> StoredColumn:
        workers.expect(self.size * 1e-8)
        return StoredColumn.of(pa.array(scrambled(np.asarray(self.keys[CREATED_SEQ].array))))

    @cached_property
    def _sorted_keys(self) -> tuple[Ints, Ints]:
        ids = self.keys[ID]
        workers.expect(self.size * (5e-8 if ids.type == "int" else 3e-7))
        if ids.type == "int":
            keys = np.asarray(ids.array)
        else:
            starts = range(0, self.size, _HASH_BLOCK)
            keys = np.concatenate(
                [_hashes(ids.array.slice(s, _HASH_BLOCK).to_pylist()) for s in starts]
            )
        rows = keys.argsort()
        return keys[rows], rows


def _hashes(texts: list[str]) -> Ints:
    return np.fromiter(map(hash, texts), np.int64, len(texts))


@dataclass(frozen=True, eq=False)
class Segment:
    """A body, with one version of its labels, metadata and deletions."""

    data: SegmentData
    #: A column that is not here has no value in any row.
    columns: Mapping[str, StoredColumn]
    live: Allowed
    searcher: Searcher
    indexing: Indexing | None = None
    _masks: dict[Any, Allowed] = field(default_factory=dict, init=False)
    _distinct: dict[str, Any] = field(default_factory=dict, init=False)

    @classmethod
    def of(
        cls, data: SegmentData, columns: Mapping[str, StoredColumn], live: Allowed | None = None
    ) -> "Segment":
        return cls(data, columns, live or Allowed(data.size), Searcher.plain(data.points))

    def cells(self, name: str) -> StoredColumn:
        cells = self.columns.get(name) or self.data.keys.get(name)
        if cells:
            return cells
        return (
            self.data.sample_keys
            if name == SAMPLE_KEY
            else StoredColumn.of(pa.nulls(self.data.size))
        )

    def take(self, name: str, types: Mapping[str, ColumnType], rows: Ints) -> Column:
        if name.startswith(TEXT_BYTES):
            return Column("int", self.text_bytes(sized_names(name), rows))
        cells = (
            self.data.sample_keys
            if name == SAMPLE_KEY
            else self.data.keys.get(name) or self.columns.get(name)
        )
        return cells.take(rows) if cells else nulls(len(rows), types.get(name, "null"))

    def text_bytes(self, names: Sequence[str], rows: Ints) -> Ints:
        """The size of the text that each of these rows has in the named columns."""
        sizes = np.zeros(len(rows), np.int64)
        for name in names:
            sizes += self.cells(name).text_bytes(rows)
        return sizes

    def find(self, ids: Column) -> Ints:
        """The live row of each id, or -1."""
        rows, live = self.data.find(ids), self.live.mask
        return rows if live is None else np.where(live.take(rows), rows, -1)

    def allowed(self, condition: Condition | None, having: str | None) -> Allowed:
        """The live rows that meet a condition and have a value in a column."""
        if having is not None and self.cells(having).is_full:
            having = None
        if condition is None and having is None:
            return self.live
        key, masks, size = (condition and condition.key, having), self._masks, self.data.size
        allowed = masks.pop(key, None)
        if allowed is None:
            mask = np.ones(size, bool) if self.live.mask is None else self.live.mask
            if condition:
                workers.expect(condition.setup_seconds + size * condition.row_seconds)
                mask = mask & np.asarray(condition.evaluate(self.cells).fill_null(False))
            if having is not None:
                workers.expect(size * 2e-9)
                mask = mask & np.asarray(self.cells(having).map(lambda own: own.array.is_valid()))
            allowed = Allowed(size, mask)
            for oldest in list(masks)[:-_MASKS_KEPT]:
                masks.pop(oldest, None)
        masks[key] = allowed
        return allowed

    def in_order(self, order: str, allowed: Allowed) -> tuple[Ints, Ints]:
        """The sorted values of a column in the allowed rows, and those rows."""
        if order not in allowed.derived:
            workers.expect(allowed.count * 5e-8)
            keys = self.cells(order).take(allowed.rows).values
            places = keys.argsort()
            allowed.derived[order] = keys[places], allowed.rows[places]
        result: tuple[Ints, Ints] = allowed.derived[order]
        return result

    def distinct(self, name: str) -> Any:
        """The sorted values of a column among live rows, as an Arrow array."""
        if name not in self._distinct:
            workers.expect(self.data.size * 3e-8)
            array, live = self.cells(name).array, self.live.mask
            self._distinct[name] = sorted_distinct(array if live is None else array.filter(live))
        return self._distinct[name]

    def without(self, rows: Ints) -> "Segment":
        live = np.ones(self.data.size, bool) if self.live.mask is None else self.live.mask.copy()
        live[rows] = False
        return replace(self, live=Allowed(self.data.size, live))

    def changed(self, rows: Ints, columns: Mapping[str, Column]) -> "Segment":
        cells = {
            name: self.cells(name).changed(rows, column)
            for name, column in columns.items()
            if column.type != "null"
        }
        return replace(self, columns={**self.columns, **cells})
