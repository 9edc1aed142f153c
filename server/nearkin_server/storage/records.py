"""What a manifest says of each segment. The stored names are spelled out here, so that they do
not depend on those of any class."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from nearkin_server.storage.files import File


class IndexFiles(NamedTuple):
    """One approximate index of a segment."""

    kind: str
    #: The version of the library that built it.
    library: str
    index_file: File
    tuning_file: File


class Indexing(NamedTuple):
    """What was decided about a segment's indexes."""

    kind: str
    reason: str
    #: Whether the candidates were measured to decide it.
    autotuned: bool
    files: list[IndexFiles]
    #: What live queries have shown about the indexes, if that has been saved.
    evidence: File | None = None
    #: The collection's `index_version` when this was decided.
    version: int = 0


class Location(NamedTuple):
    """Where one layer of a column is: in an Arrow stream inside a file, under the name that it
    had when it was written."""

    file: File
    offset: int
    column: str


class SegmentRecord(NamedTuple):
    """The files of one version of a segment."""

    #: By role: "vectors", "keys", and "points" where those differ from the vectors.
    data: Mapping[str, File]
    #: For each column: its base, and then its patches from the oldest.
    columns: Mapping[str, Sequence[Location]]
    #: None if no row is deleted.
    live: File | None
    indexing: Indexing | None
    #: Format 1 kept all columns in one stream, and did not list their names.
    unlisted_columns: File | None = None

    def files(self) -> set[File]:
        files = {*self.data.values(), *index_files(self.indexing)}
        files.update(place.file for places in self.columns.values() for place in places)
        return files | {file for file in (self.live, self.unlisted_columns) if file}

    def to_json(self) -> dict[str, Any]:
        column_files = sorted({place.file for places in self.columns.values() for place in places})
        numbers = {file: number for number, file in enumerate(column_files)}
        return {
            "body": {role: _file_to_json(file) for role, file in self.data.items()},
            "column_files": [_file_to_json(file) for file in column_files],
            "columns": {
                name: [
                    {"file": numbers[place.file], "offset": place.offset, "column": place.column}
                    for place in places
                ]
                for name, places in self.columns.items()
            },
            "live": self.live and _file_to_json(self.live),
            "indexing": self.indexing and _indexing_to_json(self.indexing),
        }

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "SegmentRecord":
        if "body" not in saved:
            return _from_format_1(saved)
        column_files = [_file_from_json(file) for file in saved["column_files"]]
        return cls(
            data={role: _file_from_json(file) for role, file in saved["body"].items()},
            columns={
                name: [
                    Location(
                        column_files[place["file"]], place["offset"], place.get("column", name)
                    )
                    for place in places
                ]
                for name, places in saved["columns"].items()
            },
            live=saved["live"] and _file_from_json(saved["live"]),
            indexing=saved["indexing"] and _indexing_from_json(saved["indexing"]),
        )


def files_in(records: Sequence[SegmentRecord]) -> set[File]:
    return {file for record in records for file in record.files()}


def index_files(indexing: Indexing | None) -> list[File]:
    if indexing is None:
        return []
    files = [file for index in indexing.files for file in (index.index_file, index.tuning_file)]
    return [*files, indexing.evidence] if indexing.evidence else files


def _file_to_json(file: File) -> list[Any]:
    return [file.name, file.size, file.checksum]


def _file_from_json(saved: Sequence[Any]) -> File:
    name, size, checksum = saved
    return File(name=name, size=size, checksum=checksum)


def _indexing_to_json(indexing: Indexing) -> dict[str, Any]:
    return {
        "kind": indexing.kind,
        "reason": indexing.reason,
        "autotuned": indexing.autotuned,
        "evidence": indexing.evidence and _file_to_json(indexing.evidence),
        "version": indexing.version,
        "indexes": [
            {
                "kind": index.kind,
                "library": index.library,
                "index": _file_to_json(index.index_file),
                "tuning": _file_to_json(index.tuning_file),
            }
            for index in indexing.files
        ],
    }


def _indexing_from_json(saved: dict[str, Any]) -> Indexing:
    files = [
        IndexFiles(
            kind=index["kind"],
            library=index["library"],
            index_file=_file_from_json(index["index"]),
            tuning_file=_file_from_json(index["tuning"]),
        )
        for index in saved["indexes"]
    ]
    return Indexing(
        kind=saved["kind"],
        reason=saved["reason"],
        autotuned=saved["autotuned"],
        files=files,
        evidence=saved["evidence"] and _file_from_json(saved["evidence"]),
        version=saved.get("version", 0),
    )


def _from_format_1(saved: dict[str, Any]) -> SegmentRecord:
    files = {role: _file_from_json(file) for role, file in saved["files"].items()}
    columns, live, indexing = files.pop("columns", None), files.pop("live", None), None
    if saved["indexing"]:
        kind, reason, autotuned, rows = saved["indexing"]
        keys = ("kind", "library", "index", "tuning")
        indexes = [dict(zip(keys, row, strict=True)) for row in rows]
        indexing = _indexing_from_json(
            {
                "kind": kind,
                "reason": reason,
                "autotuned": autotuned,
                "indexes": indexes,
                "evidence": None,
            }
        )
    return SegmentRecord(
        data=files, columns={}, live=live, indexing=indexing, unlisted_columns=columns
    )
