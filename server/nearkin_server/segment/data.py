"""What never changes about a segment, and the index that finds its rows by id."""

import math
from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from nearkin.core.columns import ID, Column
from nearkin.core.vectors import Floats
from nearkin_server.arrays import Ints
from nearkin_server.lazy import Slot, cached_property, slots
from nearkin_server.segment.columns import StoredColumn, scrambled
from nearkin_server.segment.system_columns import CREATED_SEQ, SAMPLE_KEY, SEQ
from nearkin_server.space.vectors import Vectors
from nearkin_server.storage.files import File

MASKS_KEPT = 32
_HASH_BLOCK = 4096
_SAMPLE_ROWS = 512


class IdIndex(NamedTuple):
    """A segment's ids in order, or the hashes of those that are strings, and the row of each."""

    keys: Ints
    #: None if the ids are ascending numbers, so that their column is its own index.
    rows: Ints | None


class WantedIds:
    """Ids that one thread looks for in each of several segments."""

    def __init__(self, column: Column) -> None:
        self.column = column

    @cached_property
    def sorted_keys(self) -> tuple[Ints, Ints]:
        """Their keys in an `IdIndex`, and the place of each among the ids.

        Keys that are in order are found several times faster, as each lies near the one before.
        """
        values = self.column.values
        keys = values if self.column.type == "int" else _hashes(values.tolist())
        order = keys.argsort()
        return keys[order], order


class SegmentData:
    """What never changes about a segment: its vectors, ids and sequence numbers.

    A write, a merge or a load makes it. Any thread may read it.
    """

    def __init__(self, vectors: Floats, points: Vectors, keys: Mapping[str, StoredColumn]) -> None:
        #: As they were written.
        self.vectors = vectors
        self.points = points
        #: The columns `ID`, `SEQ` and `CREATED_SEQ`.
        self.keys = keys
        self.size = len(vectors)
        self.seqs: Ints = keys[SEQ].layers[0].numbers.values
        #: The files that it has so far, by their role.
        self.files: dict[str, File] = {}
        self.is_mapped = False
        #: The `time.monotonic` of its latest search, which tells a load from mixed work.
        self.last_search = -math.inf
        self._sorted: dict[str, tuple[Ints, Ints | None]] = {}

    @cached_property
    def matches(self) -> Callable[[Hashable], Slot]:
        """The rows, live or not, that recent filters match. Deletes leave these as they are."""
        return slots(MASKS_KEPT)

    @cached_property
    def sample(self) -> Ints:
        """Some distinct rows, in order, by which the share that a filter matches is estimated."""
        count = min(_SAMPLE_ROWS, self.size)
        return np.sort(np.random.default_rng(0).choice(self.size, count, replace=False))

    def column(self, name: str) -> StoredColumn:
        """One of its own columns. Under any other name it has only nulls."""
        if name == SAMPLE_KEY:
            return self.sample_keys
        return self.keys.get(name) or StoredColumn.of(pa.nulls(self.size))

    def sorted_by(self, name: str) -> tuple[Ints, Ints | None]:
        """One of its own columns of numbers in order, and the row of each unless it is in place."""
        if name not in self._sorted:
            keys = np.asarray(self.column(name).array)
            rows = None if (keys[:-1] <= keys[1:]).all() else keys.argsort()
            self._sorted[name] = (keys if rows is None else keys[rows]), rows
        return self._sorted[name]

    def find(self, ids: WantedIds) -> Ints:
        """The last row of each id, live or not, or -1. No earlier one can be live."""
        keys, rows = self.id_index
        wanted, owners = ids.sorted_keys
        found, places = np.full(len(wanted), -1), keys.searchsorted(wanted)
        is_match = keys.take(places, mode="clip") == wanted
        while len(owners := owners[is_match]):
            wanted, places = wanted[is_match], places[is_match]
            found[owners] = own = places if rows is None else rows[places]
            if ids.column.type == "int":
                break
            # Strings can share a hash, so the search for some may go on at the next place.
            is_other = self.keys[ID].take(own).values != ids.column.values[owners]
            found[owners[is_other]] = -1
            places += 1
            is_match = is_other & (places < len(keys)) & (keys.take(places, mode="clip") == wanted)
        return found

    def row_of(self, id: int | str) -> int:
        """As `find` for one id, in a fraction of the time."""
        keys, rows = self.id_index
        key = id if isinstance(id, int) else _hash(id)
        place = int(keys.searchsorted(key))
        while place < len(keys) and keys.item(place) == key:
            row: int = place if rows is None else rows.item(place)
            if isinstance(id, int) or self.keys[ID].array[row].as_py() == id:
                return row
            place += 1
        return -1

    def prepare(self) -> None:
        """Do now what the first lookup by id would have to."""
        _ = self.id_index

    @cached_property
    def sample_keys(self) -> StoredColumn:
        return StoredColumn.of(pa.array(scrambled(np.asarray(self.keys[CREATED_SEQ].array))))

    @cached_property
    def id_index(self) -> IdIndex:
        """It is sorted at first use, unless the store has put one from a file in its place."""
        ids = self.keys[ID]
        if ids.type == "int":
            keys = np.asarray(ids.array)
            if (keys[:-1] < keys[1:]).all():
                return IdIndex(keys, None)
        else:
            starts = range(0, self.size, _HASH_BLOCK)
            keys = np.concatenate(
                [_hashes(ids.array.slice(s, _HASH_BLOCK).to_pylist()) for s in starts]
            )
        rows = keys.argsort()
        ordered = keys[rows]
        if (ordered[1:] == ordered[:-1]).any():  # A tail has a row for each write of an id.
            rows = np.lexsort((-np.arange(self.size), keys))
        return IdIndex(ordered, rows)


# Hashes are stored, so they must be the same in every process and every release.
def _hashes(texts: list[str]) -> Ints:
    hashes = map(xxhash.xxh3_64_intdigest, map(str.encode, texts))
    return (np.fromiter(hashes, np.uint64, len(texts)) >> 1).view(np.int64)


def _hash(text: str) -> int:
    return xxhash.xxh3_64_intdigest(text.encode()) >> 1
