"""The kinds of write, as data. Each checks itself against a collection, and says what to log.

A write goes down once: `routing` finds its collection, `commits` checks and logs it, and each
shard's reader applies and publishes it.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Set
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from nearkin.core import limits
from nearkin.core.columns import ID, SCALAR_TYPES, CellRefused, Column, ColumnType, nulls
from nearkin.core.expressions import Filter
from nearkin.core.limits import quoted
from nearkin.core.schema import Batch, describe
from nearkin.core.vectors import Matrix
from nearkin.errors import InvalidArgument
from nearkin_server.collection.vote_options import with_default_vote
from nearkin_server.predict.votes import Task
from nearkin_server.segment.columns import index_in
from nearkin_server.segment.retyping import CONVERTED_ROWS, converted
from nearkin_server.segment.sizes import bytes_in, check_points
from nearkin_server.segment.system_columns import CREATED_SEQ, PLACE_BITS, SEQ
from nearkin_server.shard.protocol import Reader, SearchParams, fetch
from nearkin_server.storage.arrow import to_arrow
from nearkin_server.storage.entries import Action, CollectionState, DefaultVote, Entry

# Ids above this leave `add` where it is, or one huge id would leave it no room.
_FOLLOWED_IDS = 2**62
# A field that has more values than this was not misread, so a list for it is a stray one.
_TENTATIVE_ROWS = 100
_UPDATED = "be updated alone; upsert the whole row"


class Checked(NamedTuple):
    """A write that has passed its checks."""

    #: None if it changes nothing.
    entry: Entry | None
    #: It is stored as JSON, for retries, and is never None.
    reply: Any


class Write(ABC):
    """One atomic change to a collection. A handler makes it, and a commit's leader checks it."""

    @abstractmethod
    def check(self, state: CollectionState, reader: Reader) -> Checked:
        """`state` includes the earlier writes of the same commit, and `reader` does not."""

    @abstractmethod
    def reads_any(self, state: CollectionState, ids: Set[Any]) -> bool:
        """Whether `check` may read one of these rows, and so must wait until they are visible."""


@dataclass
class Upsert(Write):
    """Writes rows under their ids. Its reply is their number."""

    batch: Batch
    #: Whether a row that exists loses the cells that the batch does not name.
    replace: bool = False

    def __post_init__(self) -> None:
        if ID not in self.batch.columns or not self.batch.matrix:
            raise InvalidArgument("upsert needs ids and vectors")

    def check(self, state: CollectionState, reader: Reader) -> Checked:
        entry = _put(self.batch, state, reader)
        if entry and self.replace:
            cleared = dict.fromkeys(state.schema.types, nulls(entry.batch.size))
            rows = entry.batch._replace(columns={**cleared, **entry.batch.columns})
            entry = entry._replace(batch=rows)
        return Checked(entry, entry.batch.size if entry else 0)

    def reads_any(self, state: CollectionState, ids: Set[Any]) -> bool:
        return _may_widen(self.batch, state)


@dataclass
class Add(Write):
    """Writes rows under unused ids. Its reply is the first of those."""

    batch: Batch

    def __post_init__(self) -> None:
        if ID in self.batch.columns or not self.batch.matrix:
            raise InvalidArgument("add needs vectors, and takes no ids")
        limits.check("the number of rows", self.batch.size, limits.ROWS)

    def ids_from(self, first: int) -> Column:
        return Column("int", np.arange(first, first + self.batch.size))

    def check(self, state: CollectionState, reader: Reader) -> Checked:
        if state.schema.type_of(ID) == "string":
            raise InvalidArgument("add picks integer ids, but this collection's are strings")
        first = state.next_id
        while (
            self._may_be_taken(first) and (taken := reader.get(self.ids_from(first), [])[0]).any()
        ):
            first += int(np.flatnonzero(taken)[-1]) + 1
        columns = {ID: self.ids_from(first), **self.batch.columns}
        entry = _put(Batch(columns, self.batch.matrix), state, reader, first + self.batch.size)
        return Checked(entry, first)

    def reads_any(self, state: CollectionState, ids: Set[Any]) -> bool:
        return self._may_be_taken(state.next_id) or _may_widen(self.batch, state)

    def _may_be_taken(self, first: int) -> bool:
        return first + self.batch.size > _FOLLOWED_IDS


@dataclass
class Update(Write):
    """Changes cells of existing rows. Its reply is the number of those rows."""

    batch: Batch
    skips_missing: bool

    def __post_init__(self) -> None:
        if ID not in self.batch.columns or self.batch.matrix:
            raise InvalidArgument("update needs ids, and takes no vectors; use upsert for those")
        if len(self.batch.columns) == 1:
            raise InvalidArgument("update needs labels or metadata; to clear a cell, pass [None]")

    def check(self, state: CollectionState, reader: Reader) -> Checked:
        limits.check("the number of rows", self.batch.size, limits.ROWS)
        state.schema.check_not_features(self.batch.columns, _UPDATED)
        state, columns = _admit(self.batch, state, reader)
        exists, _ = fetch(reader, columns[ID], [], self.skips_missing)
        return _change("update", last_of_each(Batch(columns).take(exists)), state)

    def reads_any(self, state: CollectionState, ids: Set[Any]) -> bool:
        return _names_any(self.batch.columns[ID], ids) or _may_widen(self.batch, state)


@dataclass
class UpdateWhere(Write):
    """Gives the same cells to every row that matches a filter. Its reply is their number."""

    where: Filter
    #: Each has one cell.
    cells: Mapping[str, Column]

    def __post_init__(self) -> None:
        if not self.cells:
            raise InvalidArgument("update needs labels or metadata; to clear a cell, pass None")
        if ID in self.cells or any(column.size != 1 for column in self.cells.values()):
            raise InvalidArgument("update by a filter takes no ids, and one value for each field")

    def check(self, state: CollectionState, reader: Reader) -> Checked:
        state.schema.check_not_features(self.cells, _UPDATED)
        ids = _matching_ids(reader, self.where)
        # Each row's cells are logged, so one long text can come to a great deal.
        size = ids.size * bytes_in(self.cells)
        limits.check("the number of bytes that the update writes", size, limits.REPLY_BYTES)
        if not ids.size:
            return Checked(None, 0)
        state, cells = _admit(Batch({ID: ids.take(slice(1)), **self.cells}), state, reader)
        repeated = Batch(cells).take(np.zeros(ids.size, np.int64)).columns
        return _change("update", Batch({**repeated, ID: ids}), state)

    def reads_any(self, state: CollectionState, ids: Set[Any]) -> bool:
        return True


@dataclass
class Delete(Write):
    """Removes the rows that have the ids and match the filter. Its reply is their number."""

    ids: Column | None
    where: Filter | None

    def __post_init__(self) -> None:
        if self.ids is None and self.where is None:
            raise InvalidArgument("delete needs ids or a filter")

    def check(self, state: CollectionState, reader: Reader) -> Checked:
        doomed = None if self.ids is None else state.schema.ids(self.ids)
        if self.where is not None:
            matches = _matching_ids(reader, self.where)
            doomed = matches if doomed is None else matches.take(index_in(matches, doomed) >= 0)
        assert doomed is not None
        rows = last_of_each(fetch(reader, doomed, [ID], skip=True)[1])
        return _change("delete", rows, state)

    def reads_any(self, state: CollectionState, ids: Set[Any]) -> bool:
        return self.ids is None or self.where is not None or _names_any(self.ids, ids)


@dataclass
class Restore(Write):
    """Writes the next rows of a backup, under the sequence numbers that they had."""

    batch: Batch
    seqs: Column
    created_seqs: Column

    def __post_init__(self) -> None:
        numbers = (self.seqs, self.created_seqs)
        is_whole = all(column.type == "int" and column.present is None for column in numbers)
        if ID not in self.batch.columns or not self.batch.matrix or not is_whole:
            raise InvalidArgument("restored rows need ids, vectors and integer stamps")

    def check(self, state: CollectionState, reader: Reader) -> Checked:
        numbers = {SEQ: self.seqs, CREATED_SEQ: self.created_seqs}
        Batch({**self.batch.columns, **numbers}, self.batch.matrix).check_sizes()
        first, last = self.created_seqs.values, self.seqs.values
        in_order = (first[:-1] < first[1:]).all() and (first >= 0).all() and (first <= last).all()
        if (
            not (in_order and self.batch.size)
            or last.max() >> PLACE_BITS > state.position
            or reader.scan(CREATED_SEQ, int(first[0]) - 1, 1, SearchParams(), [ID]).size
        ):
            raise InvalidArgument("the stamps of the restored rows are out of order")
        order = last.argsort()
        entry = _put(self.batch.take(order), state, reader)
        if entry is None or entry.batch.size < self.batch.size:
            raise InvalidArgument("an id comes twice among the restored rows")
        columns = {**entry.batch.columns, **Batch(numbers).take(order).columns}
        # How the rows of a backup are grouped says nothing about how they were first written.
        schema = replace(entry.state.schema, tentative=state.schema.tentative)
        after = replace(entry.state, schema=schema)
        return Checked(Entry("put", Batch(columns, entry.batch.matrix), after, entry.points), True)

    def reads_any(self, state: CollectionState, ids: Set[Any]) -> bool:
        return True


@dataclass
class SetDefaultVote(Write):
    """Stores the vote that predictions of a target use by default."""

    task: Task | None
    target: str
    vote: DefaultVote

    def check(self, state: CollectionState, reader: Reader) -> Checked:
        after = with_default_vote(state, self.task, self.target, self.vote)
        after = replace(after, position=state.position + 1)
        return Checked(Entry("update", Batch({ID: nulls(0)}), after), True)

    def reads_any(self, state: CollectionState, ids: Set[Any]) -> bool:
        return False


def last_of_each(batch: Batch) -> Batch:
    """Of rows that have the same id, only the last."""
    ids = batch.columns[ID]
    if ids.size < 2 or (ids.type == "int" and (ids.values[:-1] < ids.values[1:]).all()):
        return batch
    is_last = index_in(ids, ids.take(slice(None, None, -1))) == np.arange(ids.size)[::-1]
    return batch if is_last.all() else batch.take(is_last)


def _names_any(column: Column, ids: Set[Any]) -> bool:
    # A column of another type is refused by the check, and its cells may not be hashable.
    return column.type in ("int", "string") and not ids.isdisjoint(column.values.tolist())


def _matching_ids(reader: Reader, where: Filter) -> Column:
    params = SearchParams(where)
    return reader.scan(CREATED_SEQ, -1, reader.count(params), params, [ID]).columns[ID]


def _may_widen(batch: Batch, state: CollectionState) -> bool:
    columns = batch.columns
    if batch.matrix and batch.matrix.cells:
        columns = {**columns, **dict(zip(batch.matrix.names, batch.matrix.cells, strict=True))}
    return any(state.schema.may_widen(name, own.type) for name, own in columns.items())


def _admit(
    batch: Batch, state: CollectionState, reader: Reader
) -> tuple[CollectionState, dict[str, Column]]:
    """As `Schema.admit`, but it also sees that each column which widens keeps its values."""
    schema, columns = state.schema.admit(batch)
    if schema is state.schema:
        return state, columns
    widened = [
        name
        for name, type in state.schema.types.items()
        if type not in ("null", schema.types[name])
    ]
    listed = [
        name
        for name in widened
        if state.schema.types[name] in SCALAR_TYPES and schema.types[name] != "float"
    ]
    for name in listed:
        if reader.count(SearchParams(having=name)) > _TENTATIVE_ROWS:
            raise InvalidArgument(
                f"{describe(name)} holds {state.schema.types[name]} values, and cannot take a "
                f"list; to make every value a list, use alter(retype=...)"
            )
    for name in widened:
        check_retype(reader, name, schema.types[name])
    changes = state.changes + (reader.count(SearchParams()) if widened else 0)
    votes = moved_votes(state.votes, dict.fromkeys(listed))
    return replace(state, schema=schema, changes=changes, votes=votes), columns


def moved_votes(
    votes: Mapping[str, DefaultVote], moves: Mapping[str, str | None]
) -> dict[str, DefaultVote]:
    """The default votes, once their targets have these new names. For None, a vote goes."""
    moved = {}
    for key, vote in votes.items():
        task, target = key.split(" ", 1)
        if new_target := moves.get(target, target):
            moved[f"{task} {new_target}"] = vote
    return moved


def check_retype(reader: Reader, name: str, type: ColumnType) -> None:
    """Refuse a new type for a column unless every stored value can be converted."""
    if type == "string" and reader.state.schema.type_of(name) in SCALAR_TYPES:
        return  # Any number or boolean has a short text.
    params, after = SearchParams(having=name), -1
    while True:
        page = reader.scan(CREATED_SEQ, after, CONVERTED_ROWS, params, [name]).columns
        cells, created = page[name], page[CREATED_SEQ].values
        if not cells.size:
            return
        try:
            converted(to_arrow(cells), type, name)
        except CellRefused as error:
            row = reader.scan(CREATED_SEQ, int(created[error.row]) - 1, 1, params, [ID])
            raise InvalidArgument(
                f"{describe(name)} cannot change from {cells.type} to {type} values: the row with "
                f"id {quoted(row.columns[ID].values.item())} has {quoted(error.value)}"
            ) from None
        after = int(created[-1])


def _put(
    batch: Batch, state: CollectionState, reader: Reader, least_next_id: int = 0
) -> Entry | None:
    """Check rows that have ids and vectors, and make the entry that writes them."""
    limits.check("the number of rows", batch.size, limits.ROWS)
    batch = state.schema.with_table(batch)
    assert batch.matrix
    check_points(state.schema, batch.size)
    points = state.schema.points(batch.matrix, "vectors")
    state, columns = _admit(batch, state, reader)
    rows = last_of_each(Batch(columns, Matrix(points.vectors)))
    if not rows.size:
        return None
    ids, next_id = rows.columns[ID], max(state.next_id, least_next_id)
    if ids.type == "int":
        highest = ids.values.item(ids.values.argmax())
        if highest >= _FOLLOWED_IDS:
            highest = int(ids.values.max(initial=-1, where=ids.values < _FOLLOWED_IDS))
        next_id = max(next_id, highest + 1)
    after = state.after(rows.size, next_id)
    return Entry("put", rows, after, points if rows.size == batch.size else None)


def _change(action: Action, rows: Batch, state: CollectionState) -> Checked:
    """An update or a delete of rows that exist."""
    after = state.after(rows.size, state.next_id)
    return Checked(Entry(action, rows, after) if rows.size else None, rows.size)
