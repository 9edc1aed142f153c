"""Backup files: the parts that the server streams, each after its length and a running checksum.

An empty part ends the file. As the checksum covers all parts so far, none can be lost or moved.
"""

import struct
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any, Protocol

import xxhash
from google.protobuf.message import DecodeError

from nearkin.core.rpc import Rpc, request_id
from nearkin.errors import (
    AlreadyExists,
    DataLoss,
    FailedPrecondition,
    InvalidArgument,
    NearkinError,
)
from nearkin.v1 import backup_pb2 as pb
from nearkin.v1.collections_pb2 import DropCollectionRequest
from nearkin_server.storage.files import replacing

_MAGIC = b"nearkin backup "
_FIRST_LINE = _MAGIC + b"2\n"
# Format 2 only adds to the messages, which an older release would silently leave out.
_READABLE = (_MAGIC + b"1\n", _FIRST_LINE)
# Protobuf can encode no more. Updates can make one row larger than any request.
_PART_BYTES = 2 << 30
_FRAME = struct.Struct("<IQ")


class Caller(Protocol):
    """What a backup needs of a client. `nearkin.Client` is one."""

    def call(self, rpc: Rpc) -> Any: ...

    def stream(self, rpc: Rpc) -> Iterator[Any]: ...


def rows_in(part: pb.BackupResponse) -> int:
    return part.rows.rows.vectors.rows


def fetch(db: Caller, collections: list[str]) -> Iterator[pb.BackupResponse]:
    return db.stream(Rpc("Backup", pb.BackupRequest(names=collections)))


def write(path: Path, parts: Iterable[pb.BackupResponse]) -> None:
    digest = xxhash.xxh3_64()
    with replacing(path) as file:
        file.write(_FIRST_LINE)
        for part in chain(parts, [pb.BackupResponse()]):
            data = part.SerializeToString()
            digest.update(data)
            file.writelines([_FRAME.pack(len(data), digest.intdigest()), data])


def read(path: Path) -> Iterator[pb.BackupResponse]:
    digest = xxhash.xxh3_64()
    with path.open("rb") as file:
        if (line := file.readline(64)) not in _READABLE:
            if line.startswith(_MAGIC):
                raise FailedPrecondition(f"{path} is a backup of a newer format; upgrade nearkin")
            raise InvalidArgument(f"{path} is not a nearkin backup")
        while len(frame := file.read(_FRAME.size)) == _FRAME.size:
            size, checksum = _FRAME.unpack(frame)
            data = file.read(min(size, _PART_BYTES))
            digest.update(data)
            if len(data) != size or digest.intdigest() != checksum or (not size and file.read(1)):
                break
            if not size:
                return
            try:
                yield pb.BackupResponse.FromString(data)
            except DecodeError:
                break
        raise DataLoss(f"{path} is damaged or cut short before byte {file.tell():,}")


def verify(path: Path) -> list[pb.CollectionState]:
    """Read all of a backup, and return its collections."""
    states: list[pb.CollectionState] = []
    rows: list[int] = []
    for part in read(path):
        if part.HasField("state"):
            states.append(part.state)
            rows.append(0)
        elif rows:
            rows[-1] += rows_in(part)
        else:
            raise DataLoss(f"{path} is damaged: it has rows before a collection")
    if rows != [state.rows for state in states]:
        raise DataLoss(f"{path} is damaged: a collection lacks some of its rows")
    return states


def load(
    db: Caller,
    parts: Iterable[pb.BackupResponse],
    names: dict[str, str],
    settings: dict[str, Any],
) -> None:
    """Restore the collections in `names`, as the names given there. All appear, or none."""
    publication, uid, may_exist = pb.Publication(), "", False

    def send(**step: Any) -> Any:
        return db.call(Rpc("Restore", pb.RestoreRequest(request_id=request_id(), **step)))

    try:
        for part in parts:
            if not part.HasField("state"):
                if uid:
                    send(uid=uid, rows=part.rows)
            elif name := names.get(part.state.name):
                state = part.state
                if name == state.name:
                    publication.aliases.update(dict.fromkeys(state.aliases, name))
                state.name = name
                state.settings.MergeFrom(type(state.settings)(**settings))
                publication.uids.append(uid := send(begin=state).uid)
            else:
                uid = ""
        may_exist = True
        send(publish=publication)
    except BaseException as error:
        if not may_exist or isinstance(error, AlreadyExists):
            with suppress(NearkinError):
                for uid in publication.uids:
                    drop = DropCollectionRequest(name=uid, request_id=request_id())
                    db.call(Rpc("DropCollection", drop))
        raise
