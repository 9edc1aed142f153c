"""Handlers that copy collections out and in."""

import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from nearkin.core import limits, wire
from nearkin.core.columns import ID, LABEL, wider_type
from nearkin.core.schema import check_label_type
from nearkin.core.wire.votes import write_choice
from nearkin.errors import InvalidArgument
from nearkin.v1 import backup_pb2 as pb
from nearkin_server.collection import writes
from nearkin_server.collection.engine import Engine
from nearkin_server.collection.naming import staged_name
from nearkin_server.collection.routing import submit
from nearkin_server.collection.vote_options import with_default_vote
from nearkin_server.query import paging
from nearkin_server.segment.system_columns import CREATED_SEQ, SEQ
from nearkin_server.service.handlers.evaluate import read_default_vote
from nearkin_server.service.tokens import request_of
from nearkin_server.shard.protocol import Reader, SearchParams
from nearkin_server.storage.entries import CollectionState

_RENEWAL_SECONDS = 10


def backup(engine: Engine, request: pb.BackupRequest) -> Iterator[pb.BackupResponse]:
    names = engine.names()
    wanted = request.names or [name for name in names.uids if not name.startswith("@")]
    uids = {names.name(uid): uid for uid in map(names.uid, wanted)}
    readers = {name: engine.collection(uid).reader(pinned=True) for name, uid in uids.items()}
    rows = {name: reader.count(SearchParams()) for name, reader in readers.items()}
    renewed = time.monotonic()
    for name in sorted(readers):
        reader, response = readers.pop(name), pb.BackupResponse()
        response.state.name, response.state.rows = name, rows[name]
        response.state.aliases.extend(names.aliases_of(name))
        _write_state(response.state, reader.state)
        yield response
        for response in _pages(reader) if rows[name] else ():
            yield response
            if time.monotonic() > renewed + _RENEWAL_SECONDS:
                for waiting in readers.values():  # Nodes keep a snapshot only while it is read.
                    waiting.count(SearchParams())
                renewed = time.monotonic()


def restore(engine: Engine, request: pb.RestoreRequest) -> Any:
    step, once = request.WhichOneof("step"), request_of(request)
    if step == "begin":
        stored = _read_state(request.begin)
        return pb.RestoreResponse(uid=engine.stage(request.begin.name, stored, once))
    if step == "rows":
        name, part = staged_name(engine.names(), request.uid), request.rows
        seqs, created_seqs = wire.read_column(part.stamps), wire.read_column(part.born)
        write = writes.Restore(wire.read_batch(part.rows), seqs, created_seqs)
        submit(engine, name, write, once, request.ByteSize())
    elif step == "publish":
        engine.publish(request.publish.uids, request.publish.aliases, once)
    else:
        raise InvalidArgument("a restore needs a step")
    return pb.RestoreResponse()


def _pages(reader: Reader) -> Iterator[pb.BackupResponse]:
    for rows in paging.every_page(reader):
        columns, response = dict(rows.columns), pb.BackupResponse()
        wire.write_column(response.rows.stamps, columns.pop(SEQ))
        wire.write_column(response.rows.born, columns.pop(CREATED_SEQ))
        wire.write_batch(response.rows.rows, rows._replace(columns=columns))
        yield response


def _write_state(state: pb.CollectionState, stored: CollectionState) -> None:
    wire.write_schema(state, stored.schema)
    state.position, state.next_id = stored.position, stored.next_id
    for key, vote in stored.votes.items():
        task, target = key.split(" ", 1)
        message = state.default_votes.add(task=wire.TASK.number(task), target=target)
        write_choice(message.choice, *vote)


def _read_state(state: pb.CollectionState) -> CollectionState:
    schema = wire.read_schema(state)
    limits.check("the number of fields", len(schema.fields), limits.FIELDS)
    for name in schema.fields:
        limits.check_name("a field's name", name)
    if schema.type_of(ID) not in ("null", "int", "string"):
        raise InvalidArgument("the ids have a type that they cannot have")
    check_label_type(schema.type_of(LABEL))
    features, scale = schema.feature_names, schema.settings.scale
    fixed = scale.feature_names if scale else ()
    if (
        features and not len(features) == len(set(features)) == schema.settings.dim
    ) or fixed not in ((), features):
        raise InvalidArgument("the names of the features do not fit the settings")
    for name, type in schema.settings.table.items():
        if schema.type_of(name) not in (type, wider_type(type, "float", tentative=False)):
            raise InvalidArgument("the fields do not fit the columns of the table")
    position = limits.check("the position", state.position, 2**40)
    stored = CollectionState(
        schema, position, limits.check("next_id", state.next_id, 2**62 + 2**60)
    )
    for message in state.default_votes:
        # One may have been stored before its target got a type that does not suit it.
        with suppress(InvalidArgument):
            stored = with_default_vote(stored, *read_default_vote(message))
    return stored
