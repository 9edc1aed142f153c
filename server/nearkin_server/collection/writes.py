"""Checking writes and turning them into log entries."""

from dataclasses import replace
from typing import Any

import numpy as np

from nearkin.core import limits
from nearkin.core.columns import ID, Column, nulls
from nearkin.core.expressions import Filter
from nearkin.core.schema import Batch, Schema
from nearkin.core.vectors import Matrix
from nearkin.errors import InvalidArgument
from nearkin_server.collection.collection import Writer
from nearkin_server.collection.vote_options import Task, with_default_vote
from nearkin_server.segment.columns import index_in
from nearkin_server.segment.system_columns import CREATED_SEQ, PLACE_BITS, SEQ
from nearkin_server.shard.protocol import Reader, SearchParams, fetch
from nearkin_server.storage.entries import Action, CollectionState, DefaultVote, Entry
from nearkin_server.storage.requests import Request

# Ids above this leave `add` where it is, or one huge id would leave it no room.
_FOLLOWED_IDS = 2**62

Prepared = tuple[Entry | None, Any]


def upsert(writer: Writer, batch: Batch, request: Request | None) -> int:
    if ID not in batch.columns or not batch.matrix:
        raise InvalidArgument("upsert needs ids and vectors")

    def prepare(reader: Reader) -> Prepared:
        schema, rows = _checked(reader.state.schema, batch)
        rows = _last_of_each(rows)
        return _entry("put", rows, reader.state, schema), rows.size

    return int(writer.write(request, prepare))


def add(writer: Writer, batch: Batch, request: Request | None) -> Column:
    if ID in batch.columns or not batch.matrix:
        raise InvalidArgument("add needs vectors, and takes no ids")

    def ids_from(first: int) -> Column:
        return Column("int", np.arange(first, first + batch.size))

    def prepare(reader: Reader) -> Prepared:
        state, first = reader.state, reader.state.next_id
        if state.schema.type_of(ID) == "string":
            raise InvalidArgument("add picks integer ids, but this collection's are strings")
        while (
            first + batch.size > _FOLLOWED_IDS
            and (taken := reader.get(ids_from(first), [])[0]).any()
        ):
            first += int(np.flatnonzero(taken)[-1]) + 1
        columns = {ID: ids_from(first), **batch.columns}
        schema, rows = _checked(state.schema, batch._replace(columns=columns))
        return _entry("put", rows, replace(state, next_id=first + rows.size), schema), first

    limits.check("the number of rows", batch.size, limits.ROWS)
    return ids_from(writer.write(request, prepare))


def update(writer: Writer, batch: Batch, skip: bool, request: Request | None) -> int:
    if ID not in batch.columns or batch.matrix:
        raise InvalidArgument("update needs ids, and takes no vectors; use upsert for those")
    if len(batch.columns) == 1:
        raise InvalidArgument("update needs labels or metadata; to clear a cell, pass [None]")

    def prepare(reader: Reader) -> Prepared:
        schema, rows = _checked(reader.state.schema, batch)
        rows = _last_of_each(rows.take(fetch(reader, rows.columns[ID], [], skip)[0]))
        return _entry("update", rows, reader.state, schema), rows.size

    return int(writer.write(request, prepare))


def delete(
    writer: Writer, ids: Column | None, where: Filter | None, request: Request | None
) -> int:
    if ids is None and where is None:
        raise InvalidArgument("delete needs ids or a filter")

    def prepare(reader: Reader) -> Prepared:
        doomed = ids
        if where is not None:
            params = SearchParams(where)
            doomed = reader.scan(CREATED_SEQ, -1, reader.count(params), params, [ID]).columns[ID]
            if ids is not None:
                doomed = doomed.take(index_in(doomed, reader.state.schema.ids(ids)) >= 0)
        assert doomed is not None
        rows = _last_of_each(fetch(reader, doomed, [ID], skip=True)[1])
        return _entry("delete", rows, reader.state, reader.state.schema), rows.size

    return int(writer.write(request, prepare))


def restore(
    writer: Writer, batch: Batch, stamps: Column, born: Column, request: Request | None
) -> None:
    """Write the next rows of a backup, under the stamps that they had."""
    is_whole = all(c.type == "int" and c.present is None for c in (stamps, born))
    if ID not in batch.columns or not batch.matrix or not is_whole:
        raise InvalidArgument("restored rows need ids, vectors and integer stamps")

    def prepare(reader: Reader) -> Prepared:
        schema, rows = _checked(reader.state.schema, batch)
        rows = rows._replace(columns={**rows.columns, SEQ: stamps, CREATED_SEQ: born}).check_sizes()
        first, last = born.values, stamps.values
        in_order = (first[:-1] < first[1:]).all() and (first >= 0).all() and (first <= last).all()
        if (
            not (in_order and rows.size)
            or last.max() >> PLACE_BITS > reader.state.position
            or reader.scan(CREATED_SEQ, int(first[0]) - 1, 1, SearchParams(), [ID]).size
        ):
            raise InvalidArgument("the stamps of the restored rows are out of order")
        return _entry("put", _last_of_each(rows.take(last.argsort())), reader.state, schema), True

    writer.write(request, prepare)


def set_default_vote(
    writer: Writer,
    task: Task | None,
    target: str,
    vote: DefaultVote,
    request: Request | None,
) -> None:
    def prepare(reader: Reader) -> Prepared:
        state = with_default_vote(reader.state, task, target, vote)
        after = replace(state, position=state.position + 1)
        return Entry("update", Batch({ID: nulls(0)}), after), True

    writer.write(request, prepare)


def _checked(schema: Schema, batch: Batch) -> tuple[Schema, Batch]:
    limits.check("the number of rows", batch.size, limits.ROWS)
    matrix = batch.matrix and Matrix(schema.points(batch.matrix, "vectors").vectors)
    schema, columns = schema.admit(batch)
    return schema, Batch(columns, matrix)


def _last_of_each(batch: Batch) -> Batch:
    ids = batch.columns[ID]
    if ids.size < 2 or (ids.type == "int" and (ids.values[:-1] < ids.values[1:]).all()):
        return batch
    is_last = index_in(ids, ids.take(slice(None, None, -1))) == np.arange(ids.size)[::-1]
    return batch if is_last.all() else batch.take(is_last)


def _entry(action: Action, rows: Batch, state: CollectionState, schema: Schema) -> Entry | None:
    if not rows.size:
        return None
    ids, next_id = rows.columns[ID], state.next_id
    if action == "put" and ids.type == "int":
        next_id = max(
            next_id, int(ids.values.max(initial=-1, where=ids.values < _FOLLOWED_IDS)) + 1
        )
    after = CollectionState(
        schema, state.position + 1, next_id, state.changes + rows.size, state.votes
    )
    return Entry(action, rows, after)
