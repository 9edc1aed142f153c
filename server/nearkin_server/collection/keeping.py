"""Writes in which some rows keep their stored cells, as when records name different fields."""

from collections.abc import Mapping, Set
from dataclasses import dataclass
from typing import Any

import numpy as np

from nearkin.core.columns import ID, Column, concatenate, convert_column
from nearkin.core.limits import quoted
from nearkin.errors import InvalidArgument
from nearkin_server.collection.writes import Checked, Update, Upsert, Write
from nearkin_server.segment.columns import index_in
from nearkin_server.shard.protocol import Reader
from nearkin_server.storage.entries import CollectionState


@dataclass
class Keeping(Write):
    """An upsert or an update, whose entry gets the stored values of the cells that are kept."""

    write: Upsert | Update
    #: For each field, whether each row of the write keeps its cell.
    keep: Mapping[str, Column]

    def __post_init__(self) -> None:
        batch = self.write.batch
        for name, mask in self.keep.items():
            is_mask = mask.type == "bool" and mask.present is None and mask.size == batch.size
            if name == ID or name not in batch.columns or not is_mask:
                raise InvalidArgument(
                    f"keep[{quoted(name)}] must have a boolean for each row of a field that is sent"
                )

    def check(self, state: CollectionState, reader: Reader) -> Checked:
        entry, reply = self.write.check(state, reader)
        if entry is None:
            return Checked(entry, reply)
        columns, backwards = dict(entry.batch.columns), slice(None, None, -1)
        ids = columns[ID]
        # Of rows that repeat an id, the entry has the last.
        sources = index_in(ids, self.write.batch.columns[ID].take(backwards))
        for name, mask in self.keep.items():
            if reader.state.schema.types.get(name, "null") == "null":
                continue
            rows = np.flatnonzero(mask.values[backwards][sources])
            found, stored = reader.get(ids.take(rows), [name])
            kept = convert_column(stored.columns[name], columns[name].type, name)  # It may widen.
            picks = np.arange(ids.size)
            picks[rows[found]] = ids.size + np.arange(kept.size)
            columns[name] = concatenate([columns[name], kept]).take(picks)
        return Checked(entry._replace(batch=entry.batch._replace(columns=columns)), reply)

    def reads_any(self, state: CollectionState, ids: Set[Any]) -> bool:
        return True
