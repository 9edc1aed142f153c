"""The write that changes a collection's fields or search settings."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, replace
from typing import Any

from nearkin.core.columns import ID, LABEL, ColumnType, nulls
from nearkin.core.limits import quoted
from nearkin.core.schema import (
    Batch,
    IndexKind,
    Schema,
    Settings,
    check_field_name,
    check_label_type,
    with_fields,
)
from nearkin.errors import InvalidArgument
from nearkin_server.collection.engine import check_recall
from nearkin_server.collection.writes import Checked, Write, check_retype, moved_votes
from nearkin_server.index.tuning.choice import check_pair
from nearkin_server.shard.protocol import Reader, SearchParams
from nearkin_server.storage.entries import CollectionState, Entry


@dataclass
class Alter(Write):
    """One log entry without rows. Each shard renames and converts its own columns as it applies
    that, and rebuilds its indexes in the background.

    `drop`, `rename` and `retype` name fields as they are called before the change.
    """

    add: Mapping[str, ColumnType]
    drop: Sequence[str]
    rename: Mapping[str, str]
    retype: Mapping[str, ColumnType]
    recall: float | None
    index: IndexKind | None

    def __post_init__(self) -> None:
        changes_fields = self.add or self.drop or self.rename or self.retype
        if not (changes_fields or self.index or self.recall is not None):
            raise InvalidArgument("alter needs add, drop, rename, retype, recall or index")
        for name in (*self.drop, *self.rename):
            if name in (ID, LABEL):
                raise InvalidArgument(f"the {name}s cannot be dropped or renamed")
        for name in self.drop:
            if name in self.rename or name in self.retype:
                raise InvalidArgument(f"{quoted(name)} cannot be both dropped and changed")
        for name, type in self.retype.items():
            if name == ID:
                raise InvalidArgument("the ids cannot change their type")
            if type == "null":
                raise InvalidArgument(f"the field {quoted(name)} needs a type")
        check_label_type(self.retype.get(LABEL, "null"))

    def check(self, state: CollectionState, reader: Reader) -> Checked:
        before, moves = state.schema, {**dict.fromkeys(self.drop), **self.rename}
        for name in moves:
            before.type_of(name)
        before.check_not_features([*moves, *self.retype], "be dropped, renamed or retyped")
        retyped = {name for name, type in self.retype.items() if before.type_of(name) != type}
        unsettled = before.tentative - {*self.drop, *self.retype}
        schema = replace(
            before,
            settings=self._settings(before),
            types=self._types(before),
            tentative=frozenset(self.rename.get(name, name) for name in unsettled),
        )
        for name in sorted(retyped):
            check_retype(reader, name, self.retype[name])
        # Counting every row as changed makes the statistics of the old columns expire.
        rows = reader.count(SearchParams()) + 1 if moves or retyped else 0
        after = replace(
            state.after(rows, state.next_id),
            schema=schema,
            votes=moved_votes(state.votes, moves | dict.fromkeys(retyped)),
            index_version=state.index_version + (schema.settings != before.settings),
        )
        return Checked(Entry("alter", Batch({ID: nulls(0)}), after, moves=moves), True)

    def reads_any(self, state: CollectionState, ids: Set[Any]) -> bool:
        return True

    def _settings(self, schema: Schema) -> Settings:
        settings = replace(schema.settings, index=self.index or schema.settings.index)
        if self.recall is not None:
            settings = replace(settings, recall=check_recall(self.recall))
        check_pair(settings)
        return settings

    def _types(self, schema: Schema) -> dict[str, ColumnType]:
        types: dict[str, ColumnType] = {}
        for name, type in {**schema.types, **self.retype}.items():
            if name in self.drop:
                continue
            new_name = check_field_name(self.rename[name]) if name in self.rename else name
            if new_name in types:
                raise InvalidArgument(f"two fields would be named {new_name!r}")
            types[new_name] = type
        return with_fields(types, self.add)
