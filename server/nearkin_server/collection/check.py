"""Verifying a data directory, without repairing or removing anything."""

from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from nearkin.errors import DataLoss
from nearkin_server.shard.protocol import SearchParams
from nearkin_server.shard.reader import ShardReader
from nearkin_server.storage.database import Database
from nearkin_server.storage.directory import ReadOnlyDirectory


class Verdict(NamedTuple):
    """What `nearkin check` found in one collection."""

    collection: str
    #: None if its data is damaged.
    rows: int | None
    state: str


def check_directory(path: Path) -> list[Verdict]:
    with closing(ReadOnlyDirectory(path)) as directory:
        _verify(directory.catalogue.database)
        uids = directory.catalogue.read().uids
        return [_check(directory, name, uid) for name, uid in sorted(uids.items())]


def _check(directory: ReadOnlyDirectory, name: str, uid: str) -> Verdict:
    try:
        log, files = directory.open(uid)
        with closing(log.database):
            _verify(log.database)
            shard = ShardReader(log, files)
    except DataLoss as error:
        return Verdict(name, None, str(error))
    named = sum(bool(record.indexing) for record in shard.manifest.segments)
    is_whole = named == sum(bool(segment.indexing) for segment in shard.saved.segments)
    state = "sound" if is_whole else "sound, but an index will be rebuilt"
    return Verdict(name, shard.snapshot.count(SearchParams()), state)


def _verify(database: Database) -> None:
    if (verdict := database.query("PRAGMA integrity_check(1)")[0][0]) != "ok":
        raise DataLoss(f"{database.name} is damaged: {verdict}")
