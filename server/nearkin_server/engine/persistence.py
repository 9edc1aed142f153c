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

from nearkin._schema import Settings
from nearkin._vectors import Floats
from nearkin.errors import DataLoss
from nearkin_server.engine.cells import Cells
from nearkin_server.engine.merging import Merge
from nearkin_server.engine.segment import Body, Indexing, Segment
from nearkin_server.index import build
from nearkin_server.index.vectors import Allowed, Vectors
from nearkin_server.storage import arrow
from nearkin_server.storage.files import File, Files, new_prefix

logger = logging.getLogger(__name__)

_LENGTH = "length"


class SegmentStore:
    """A segment has files for its vectors, its keys, its columns and its live rows. Only the
    last two have versions, and a version is written once."""

    def __init__(self, files: Files, settings: Settings) -> None:
        self.files = files
        self._settings = settings
        #: The file of each stored version, by the identity of the object, which this keeps alive.
        self._versions: dict[int, tuple[object, File]] = {}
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

    def write_merge(self, merge: Merge, sources: Sequence[Segment], prefix: str) -> Body:
        """Write the vectors of a merge, and map them."""
        roles = [_matrices(source.body) for source in sources]
        files = {
            role: self.files.write(prefix + role, merge.blocks([own[role] for own in roles]))
            for role in roles[0]
        }
        body = merge.body(*self._read_matrices(files, verify=False))
        body.files, body.is_mapped = files, True
        return body

    def adopt(self, built: build.Built, contested: bool) -> Indexing:
        adopt = self.files.adopt
        files = [
            (kind, build.library_of(kind), adopt(Path(index)), adopt(Path(tuning)))
            for kind, index, tuning in built.files
        ]
        return Indexing(built.kind, built.reason, contested, files)

    def save(self, segments: Sequence[Segment], prefix: str) -> list[dict[str, Any]]:
        """Write what has no file yet, and return the segments' records for a manifest."""
        versions: dict[int, tuple[object, File]] = {}
        records = []
        for number, segment in enumerate(segments):
            name, body, live = f"{prefix}{number}-", segment.body, segment.live
            for role, matrix in _matrices(body).items():
                if role not in body.files:
                    body.files[role] = self.files.write(name + role, [matrix])
            if "keys" not in body.files:
                keys = _arrays(body.keys) | {_LENGTH: pa.array(body.points.lengths)}
                body.files["keys"] = self.files.write(name + "keys", [arrow.serialise(keys)])
            files = dict(body.files)
            changeable: dict[str, Any] = {"columns": segment.columns} if segment.columns else {}
            if live.mask is not None:
                changeable["live"] = live
            for role, version in changeable.items():
                saved = self._versions.get(id(version))
                if saved is None:
                    data = (
                        np.packbits(version.mask)
                        if role == "live"
                        else arrow.serialise(_arrays(version))
                    )
                    saved = version, self.files.write(name + role, [data])
                versions[id(version)] = saved
                files[role] = saved[1]
            records.append({"files": files, "indexing": segment.indexing})
        self._versions = versions
        return records

    def load(
        self, records: Sequence[dict[str, Any]], held: Sequence[Segment] = ()
    ) -> list[Segment]:
        """The segments of a manifest. They share the vectors and indexes of those `held`."""
        self._versions = {}
        by_keys = {segment.body.files.get("keys"): segment for segment in held}
        return [
            self._load(record, by_keys.get(File(*record["files"]["keys"]))) for record in records
        ]

    def _load(self, record: dict[str, Any], held: Segment | None) -> Segment:
        files = {role: File(*file) for role, file in record["files"].items()}
        if held:
            body = held.body
        else:
            keys = self._read_cells(files["keys"])
            vectors, values = self._read_matrices(files, verify=True)
            points = Vectors(values, np.asarray(keys.pop(_LENGTH).array), self._settings.metric)
            body = Body(vectors, points, keys)
        columns, live = {}, None
        if file := files.pop("columns", None):
            columns = self._read_cells(file)
            self._versions[id(columns)] = columns, file
        if file := files.pop("live", None):
            bits = np.frombuffer(self.files.read(file), np.uint8)
            live = Allowed(body.size, np.unpackbits(bits, count=body.size).view(bool))
            self._versions[id(live)] = live, file
        body.files, body.is_mapped = files, True
        segment = Segment.of(body, columns, live)
        if held and held.indexing == (record["indexing"] and _indexing(record["indexing"])):
            return replace(segment, searcher=held.searcher, indexing=held.indexing)
        if record["indexing"]:
            try:
                return self.with_index(segment, _indexing(record["indexing"]))
            except (DataLoss, ValueError, RuntimeError, ImportError) as error:
                logger.warning("an index will be rebuilt: %s", error)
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
            build.Built(indexing.kind, indexing.reason, paths), segment.body.points
        )
        return replace(segment, searcher=searcher, indexing=indexing)

    def sweepable(self) -> set[str]:
        """The names of the files that no running job is making."""
        names = self.files.names()
        with self._lock:
            return {name for name in names if not name.startswith(tuple(self._in_use))}

    def files_of(self, segments: Sequence[Segment]) -> set[File]:
        """Every file that these segments, or the last ones saved, may still be named by."""
        files = {file for _, file in self._versions.values()}
        for segment in segments:
            files.update(segment.body.files.values())
            for _, _, *own in segment.indexing.files if segment.indexing else ():
                files.update(own)
        return files

    def _read_cells(self, file: File) -> dict[str, Cells]:
        arrays, _ = arrow.deserialise(self.files.read(file))
        return {name: Cells(array) for name, array in arrays.items()}

    def _read_matrices(self, files: dict[str, File], verify: bool) -> tuple[Floats, Floats]:
        settings = self._settings
        matrices = {
            role: np.frombuffer(self.files.read(file, verify), settings.precision).reshape(
                -1, settings.dim
            )
            for role, file in files.items()
            if role in ("vectors", "points")
        }
        return matrices["vectors"], matrices.get("points", matrices["vectors"])


def files_in(records: Sequence[dict[str, Any]]) -> set[File]:
    files = {File(*file) for record in records for file in record["files"].values()}
    for record in records:
        for _, _, *own in _indexing(record["indexing"]).files if record["indexing"] else ():
            files.update(own)
    return files


def _indexing(saved: Sequence[Any]) -> Indexing:
    kind, reason, contested, files = saved
    return Indexing(kind, reason, contested, [(k, v, File(*i), File(*t)) for k, v, i, t in files])


def _arrays(columns: Any) -> dict[str, Any]:
    return {name: cells.array for name, cells in columns.items()}


def _matrices(body: Body) -> dict[str, Floats]:
    """Points have a file of their own only where they differ from the vectors."""
    points = body.points.values
    return {"vectors": body.vectors} | ({} if points is body.vectors else {"points": points})
