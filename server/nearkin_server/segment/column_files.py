"""The layers of columns to files and back."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from nearkin_server.segment.columns import Layer, StoredColumn
from nearkin_server.storage import arrow
from nearkin_server.storage.files import File, Files
from nearkin_server.storage.records import Location, SegmentRecord

# A patch is stored with the numbers of its rows, under a name that no field can have.
_ROWS = "\0rows"
_SMALL_FILE_BYTES = 256 << 10


class ColumnFiles:
    """Knows where each layer of a shard is stored. One checkpoint at a time may use it.

    A checkpoint writes the new layers of a segment into one file, and leaves the others where they
    are. A file for each column would be simpler, but wide collections would then need hundreds of
    syncs for a checkpoint, and more maps than the kernel allows.
    """

    def __init__(self, files: Files) -> None:
        self._files = files
        self._locations: dict[Layer, Location] = {}

    def save(self, columns: Mapping[str, StoredColumn], name: str) -> dict[str, list[Location]]:
        """Store the columns of one segment. `name` is for the new file, if one is needed."""
        layers = [(field, layer) for field, column in columns.items() for layer in column.layers]
        used = Counter[File | None]()
        for _, layer in layers:
            used[self._file_of(layer)] += layer.nbytes
        # A dropped field can leave a large file mostly unused, though no layer is new.
        if any(not file or file.size > 2 * size + _SMALL_FILE_BYTES for file, size in used.items()):
            kept = _worth_keeping(used)
            self._write(name, [pair for pair in layers if self._file_of(pair[1]) not in kept])
        return {
            field: [self._locations[layer] for layer in column.layers]
            for field, column in columns.items()
        }

    def load(self, records: Sequence[SegmentRecord]) -> list[dict[str, StoredColumn]]:
        """The columns of each segment. Layers that are loaded already are not read again."""
        loaded = {location: layer for layer, location in self._locations.items()}
        contents: dict[File, Any] = {}
        locations: dict[Layer, Location] = {}

        def layer_at(location: Location) -> Layer:
            layer = loaded.get(location)
            if layer is None:
                if location.file not in contents:
                    contents[location.file] = self._files.read(location.file)
                layer = _read_layer(contents[location.file], location)
            locations[layer] = location
            return layer

        tables = []
        for record in records:
            columns = record.columns
            if file := record.unlisted_columns:
                contents[file] = self._files.read(file)
                fields, _ = arrow.deserialise(contents[file])
                columns = {field: [Location(file, 0, field)] for field in fields}
            tables.append(
                {
                    field: StoredColumn([layer_at(location) for location in places])
                    for field, places in columns.items()
                }
            )
        self._locations = locations
        return tables

    def keep_only(self, tables: Sequence[Mapping[str, StoredColumn]]) -> None:
        """Forget the layers that none of these saved columns has."""
        self._locations = {
            layer: self._locations[layer]
            for columns in tables
            for column in columns.values()
            for layer in column.layers
        }

    def files(self) -> set[File]:
        return {location.file for location in self._locations.values()}

    def _file_of(self, layer: Layer) -> File | None:
        location = self._locations.get(layer)
        return location.file if location else None

    def _write(self, name: str, layers: Sequence[tuple[str, Layer]]) -> None:
        offsets = [0]

        def streams() -> Iterator[Any]:
            for field, layer in layers:
                rows = {} if layer.rows is None else {_ROWS: pa.array(layer.rows)}
                pieces = arrow.pieces({field: layer.array} | rows)
                offsets.append(offsets[-1] + sum(map(len, pieces)))
                yield from pieces

        file = self._files.write(name, streams())
        content = self._files.read(file, verify=False)
        written = {}
        for (field, layer), offset in zip(layers, offsets, strict=False):
            written[layer] = Location(file, offset, field)
            layer.move_to(_read_layer(content, written[layer]))
        self._locations = self._locations | written  # other threads read the old dictionary


def _worth_keeping(used: Counter[File | None]) -> set[File]:
    """The files whose layers stay in place, given the bytes that are in use in each.

    A file is given up if it is mostly outdated, or if moving what it holds at most doubles the
    write, so that a segment has few files.
    """
    writing, kept = used[None], set()
    for file, size in reversed(used.most_common()):
        if file is None:
            continue
        if size <= max(writing, _SMALL_FILE_BYTES) or 2 * size < file.size:
            writing += size
        else:
            kept.add(file)
    return kept


def _read_layer(content: Any, location: Location) -> Layer:
    arrays, _ = arrow.deserialise(content.slice(location.offset))
    return Layer(arrays[location.column], np.asarray(arrays[_ROWS]) if _ROWS in arrays else None)
