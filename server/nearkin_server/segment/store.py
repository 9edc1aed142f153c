"""Segments to files and back."""

import logging
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from nearkin.core.schema import Settings
from nearkin.core.vectors import Floats
from nearkin.errors import DataLoss
from nearkin_server.index import build
from nearkin_server.segment.column_files import ColumnFiles
from nearkin_server.segment.columns import StoredColumn
from nearkin_server.segment.data import IdIndex, SegmentData
from nearkin_server.segment.live import LiveRows
from nearkin_server.segment.merging import Merge
from nearkin_server.segment.segment import Segment
from nearkin_server.space.vectors import Vectors
from nearkin_server.storage import arrow
from nearkin_server.storage.files import File, Files, new_prefix
from nearkin_server.storage.records import IndexFiles, Indexing, SegmentRecord, index_files

logger = logging.getLogger(__name__)

_LENGTH = "length"
# Fewer ids are sorted sooner than a file is synced, and take little memory in each process.
_LEAST_STORED_IDS = 4096


class SegmentStore:
    """Writes and loads the segments of one shard, whose reader makes it.

    A segment has files for its vectors, its keys, its id index, its columns and its live rows.
    Only the last two have versions, and a checkpoint writes just what has changed. `save` and
    `load` run under the shard's manifest lock, and any thread may use the rest.
    """

    def __init__(self, files: Files, settings: Settings) -> None:
        self.files = files
        self._settings = settings
        self._columns = ColumnFiles(files)
        #: The file of each stored mask of live rows, by the identity of the mask.
        self._live_files: dict[LiveRows, File] = {}
        self._in_use: set[str] = set()
        self._lock = threading.Lock()

    @contextmanager
    def workspace(self) -> Iterator[str]:
        """A prefix for new files, which are safe from `sweep` until the block ends."""
        prefix = new_prefix()
        with self._lock:
            self._in_use.add(prefix)
        try:
            yield prefix
        finally:
            with self._lock:
                self._in_use.remove(prefix)

    def write_merge(self, merge: Merge, prefix: str) -> SegmentData:
        """Write the vectors of a merge, and map them."""
        roles = [_matrices(source.data) for source in merge.sources]
        files = {
            role: self.files.write(prefix + role, merge.blocks([own[role] for own in roles]))
            for role in roles[0]
        }
        data = merge.data(*self._read_matrices(files, verify=False))
        data.files, data.is_mapped = files, True
        return data

    def adopt(self, built: build.Built, autotuned: bool) -> Indexing:
        adopt = self.files.adopt
        files = [
            IndexFiles(kind, build.library_of(kind), adopt(Path(index)), adopt(Path(tuning)))
            for kind, index, tuning in built.files
        ]
        return Indexing(built.kind, built.reason, autotuned, files)

    def save(self, segments: Sequence[Segment], prefix: str) -> list[SegmentRecord]:
        """Write what has no file yet, and return the segments' records for a manifest."""
        live_files: dict[LiveRows, File] = {}
        records = []
        for number, segment in enumerate(segments):
            name, data, live = f"{prefix}{number}-", segment.data, segment.live
            for role, matrix in _matrices(data).items():
                if role not in data.files:
                    data.files[role] = self.files.write(name + role, [matrix])
            if "keys" not in data.files:
                keys = _arrays(data.keys) | {_LENGTH: pa.array(data.points.lengths)}
                data.files["keys"] = self.files.write(name + "keys", arrow.pieces(keys))
            if "ids" not in data.files and data.size >= _LEAST_STORED_IDS:
                self._save_ids(data, name + "ids")
            if live.mask is not None:
                live_files[live] = self._live_files.get(live) or self.files.write(
                    name + "live", [np.packbits(live.mask)]
                )
            columns = self._columns.save(segment.columns, name + "columns")
            records.append(
                SegmentRecord(dict(data.files), columns, live_files.get(live), segment.indexing)
            )
        self._live_files = live_files
        self._columns.keep_only([segment.columns for segment in segments])
        return records

    def load(self, records: Sequence[SegmentRecord], held: Sequence[Segment] = ()) -> list[Segment]:
        """The segments of a manifest. They share the vectors and indexes of those `held`."""
        self._live_files = {}
        by_keys = {segment.data.files.get("keys"): segment for segment in held}
        return [
            self._load(record, columns, by_keys.get(record.data["keys"]))
            for record, columns in zip(records, self._columns.load(records), strict=True)
        ]

    def _load(
        self, record: SegmentRecord, columns: dict[str, StoredColumn], held: Segment | None
    ) -> Segment:
        files = dict(record.data)
        if held:
            data = held.data
        else:
            keys = self._read_columns(files["keys"])
            vectors, values = self._read_matrices(files, verify=True)
            points = Vectors.of(values, np.asarray(keys.pop(_LENGTH).array), self._settings)
            data = SegmentData(vectors, points, keys)
        if "ids" in files and files["ids"] != data.files.get("ids"):
            try:
                data.id_index = self._read_ids(files["ids"], verify=True)
            except DataLoss as error:
                logger.warning("an id index will be rebuilt: %s", error)
                del files["ids"]
        live = None
        if record.live:
            bits = np.frombuffer(self.files.read(record.live), np.uint8)
            live = LiveRows(data.size, np.unpackbits(bits, count=data.size).view(bool))
            self._live_files = self._live_files | {live: record.live}
        data.files, data.is_mapped = files, True
        segment = Segment.of(data, columns, live)
        if not (indexing := record.indexing):
            return segment
        known = held.indexing if held else None
        if held and known and known._replace(evidence=indexing.evidence) == indexing:
            segment = replace(segment, searcher=held.searcher, indexing=indexing)
        else:
            try:
                segment = self.with_index(segment, indexing)
            except (DataLoss, ValueError, RuntimeError, ImportError) as error:
                logger.warning("an index will be rebuilt: %s", error)
                return segment
        if indexing.evidence and known != indexing:
            try:
                segment.searcher.experience.restore(self.files.read(indexing.evidence))
            except DataLoss as error:
                logger.warning("an index's evidence will be gathered again: %s", error)
                return replace(segment, indexing=indexing._replace(evidence=None))
        return segment

    def with_index(self, segment: Segment, indexing: Indexing) -> Segment:
        paths = []
        for kind, library, *files in indexing.files:
            if library != build.library_of(kind):
                raise ValueError(f"{files[0].name} was built by another version of its library")
            for file in files:
                self.files.read(file)
            paths.append((kind, str(self.files.path(files[0])), str(self.files.path(files[1]))))
        searcher = build.load(
            build.Built(indexing.kind, indexing.reason, paths), segment.data.points
        )
        return replace(segment, searcher=searcher, indexing=indexing)

    def sweepable(self) -> set[str]:
        """The names of the files that no running job is making."""
        names = self.files.names()
        with self._lock:
            return {name for name in names if not name.startswith(tuple(self._in_use))}

    def files_of(self, segments: Sequence[Segment]) -> set[File]:
        """Every file that these segments, or the last ones saved, may still be named by."""
        files = self._columns.files() | set(self._live_files.values())
        for segment in segments:
            files.update(segment.data.files.values(), index_files(segment.indexing))
        return files

    def _read_columns(self, file: File) -> dict[str, StoredColumn]:
        arrays, _ = arrow.deserialise(self.files.read(file))
        return {name: StoredColumn.of(array) for name, array in arrays.items()}

    def _save_ids(self, data: SegmentData, name: str) -> None:
        if data.id_index.rows is not None:
            data.files["ids"] = file = self.files.write(name, data.id_index)
            data.id_index = self._read_ids(file, verify=False)

    def _read_ids(self, file: File, verify: bool) -> IdIndex:
        return IdIndex(*np.frombuffer(self.files.read(file, verify), np.int64).reshape(2, -1))

    def _read_matrices(self, files: dict[str, File], verify: bool) -> tuple[Floats, Floats]:
        formats = {"vectors": self._settings.row_format, "points": self._settings.point_format}
        matrices = {
            role: formats[role].view(self.files.read(file, verify))
            for role, file in files.items()
            if role in formats
        }
        return matrices["vectors"], matrices.get("points", matrices["vectors"])


def _arrays(columns: Any) -> dict[str, Any]:
    return {name: column.array for name, column in columns.items()}


def _matrices(data: SegmentData) -> dict[str, Floats]:
    """Points have a file of their own only where they differ from the vectors."""
    points = data.points.values
    return {"vectors": data.vectors} | ({} if points is data.vectors else {"points": points})
