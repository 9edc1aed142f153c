"""The collections of one server, by name."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from nearkin.core import limits
from nearkin.core.columns import ColumnType, wider_type
from nearkin.core.schema import Schema, Settings, with_fields
from nearkin.core.vectors import default_dtype
from nearkin.errors import (
    AlreadyExists,
    InvalidArgument,
    NearkinError,
    NotFound,
)
from nearkin_server.collection import naming
from nearkin_server.collection.collection import Collection
from nearkin_server.collection.jobs import Jobs
from nearkin_server.index.tuning.choice import check_pair
from nearkin_server.memory import MemoryBudget
from nearkin_server.shard.reader import ShardKey, ShardReader
from nearkin_server.storage.catalogue import Catalogue, Names
from nearkin_server.storage.database import Execute
from nearkin_server.storage.entries import CollectionState
from nearkin_server.storage.requests import Request


class Engine(ABC):
    """What handlers work on: `LocalEngine` on one directory, or a node's `ClusterEngine`.

    Any thread may use it. Changes to the catalogue take turns under `_changing`.
    """

    def __init__(self, catalogue: Catalogue, memory: MemoryBudget) -> None:
        self.memory = memory
        self.jobs = Jobs(catalogue.database)
        self._catalogue = catalogue
        self._changing = threading.RLock()

    def names(self) -> Names:
        """The catalogue now. Names that belong together must be resolved in one reading."""
        return self._catalogue.current()

    @abstractmethod
    def collection(self, uid: str) -> Collection: ...

    @abstractmethod
    def shards(self) -> Mapping[ShardKey, ShardReader]:
        """The shards that this process holds."""

    def follow(self) -> None:  # noqa: B027
        """Load the latest segments and indexes now, if another process makes them."""

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def _lay_out(self, new: naming.NewCollection, execute: Execute) -> None:
        """Make the storage of a new collection, inside the transaction that names it."""

    @abstractmethod
    def _remove(self, uid: str, execute: Execute) -> None:
        """Remove what the catalogue's database holds of a collection, as its name is removed."""

    @abstractmethod
    def _follow(self, names: Names) -> None:
        """Serve the collections that are named, and remove the others."""

    @abstractmethod
    def _recover(self) -> None:
        """Come back in step with the catalogue, after a change that may or may not have failed."""

    def resolve(self, *references: str) -> list[Collection]:
        """The collections that these names, aliases or uids stand for at one moment."""
        names = self.names()
        try:
            return [self.collection(names.uid(reference)) for reference in references]
        except NotFound:
            # An alias can move on, and its old target be dropped, between the two steps.
            if self.names().version == names.version:
                raise
            return self.resolve(*references)

    def create(
        self,
        name: str,
        stated: Mapping[str, Any],
        fields: Mapping[str, ColumnType] | None,
        exist_ok: bool,
        request: Request | None,
    ) -> str:
        """Create a collection with the stated settings and any declared fields. Returns its uid."""
        naming.check_name("a collection's name", name)
        is_table = "scale" in stated and stated["scale"].fields
        dtype = "float64" if is_table else default_dtype(stated.get("metric"))
        settings = Settings(**{"dtype": dtype, **stated})
        features = self._check_settings(settings)
        others = {
            own: type for own, type in (fields or {}).items() if settings.table.get(own) != type
        }
        types = with_fields(with_fields({}, settings.table), others)
        state = CollectionState(Schema(settings, types, features, fields is not None))
        uid: str = self._change(naming.Create(name, state, exist_ok), request)
        actual = self.collection(uid).reader().state.schema
        for field, type in (fields or {}).items():
            has = actual.types.get(field, "null")
            if has != type and not wider_type(type, has, tentative=False):
                raise AlreadyExists(
                    f"collection {name!r} exists, without a {type} field {field!r}; use alter"
                )
        for setting, value in stated.items():
            if (stored := getattr(actual.settings, setting)) != value:
                raise AlreadyExists(
                    f"collection {name!r} exists with {setting}={limits.quoted(stored)}, "
                    f"not {limits.quoted(value)}"
                )
        return uid

    def drop(self, name: str, request: Request | None) -> None:
        self._change(naming.Drop(name), request)

    def rename(self, name: str, new_name: str, request: Request | None) -> None:
        for own in name, new_name:
            naming.check_name("a collection's name", own)
        self._change(naming.Rename(name, new_name), request)

    def set_aliases(
        self, aliases: Mapping[str, str], remove: Sequence[str], request: Request | None
    ) -> None:
        self._change(naming.SetAliases(aliases, remove), request)

    def stage(self, name: str, state: CollectionState, request: Request | None) -> str:
        """Start to restore a collection under a name of its own, and return its uid."""
        naming.check_name("a collection's name", name)
        self._check_settings(state.schema.settings)
        return str(self._change(naming.Stage(name, state), request))

    def publish(
        self, uids: Sequence[str], aliases: Mapping[str, str], request: Request | None
    ) -> None:
        """Give restored collections their names and aliases."""
        self._change(naming.Publish(uids, aliases), request)

    @contextmanager
    def draft(self, job: str, name: str, state: CollectionState) -> Iterator[str]:
        """The uid of a hidden collection for a job to fill. It gets its name as the block ends."""
        self._check_settings(state.schema.settings)
        hidden = naming.DRAFT + job
        try:
            yield self._change(naming.Create(hidden, state, exist_ok=False), None)
            self._change(naming.Rename(hidden, name), None)
        except BaseException:
            with suppress(NearkinError):  # It is then left to `drop_abandoned_drafts`.
                self.drop(hidden, None)
            raise

    def drop_abandoned_drafts(self) -> None:
        """Remove what jobs have left behind because their servers were killed."""
        for name in self.names().uids:
            job = name.removeprefix(naming.DRAFT)
            if job != name and not self.jobs.is_running(job):
                with suppress(NotFound):  # It has just been given its name, or dropped.
                    self.drop(name, None)

    def _check_settings(self, settings: Settings) -> tuple[str, ...]:
        """Returns the names of the features, which a scale fixes along with their order."""
        limits.check("dim", settings.dim, limits.DIM, 1)
        limits.check("shards", settings.shards, limits.SHARDS, 1)
        limits.check("replicas", settings.replicas, limits.SHARDS, 1)
        check_recall(settings.recall)
        if not (scale := settings.scale):
            return ()
        if (features := len(scale.mean)) != settings.dim:
            raise InvalidArgument(f"the scale has {features} features, but dim is {settings.dim}")
        limits.check("the number of features", len(scale.sources), limits.DIM)
        if scale.fields and settings.dtype != "float64":
            raise InvalidArgument('a table with text or dates is stored as "float64"; omit dtype')
        longest = max(map(len, scale.feature_names), default=0)
        limits.check("the length of a feature's name", longest, limits.NAME_LENGTH)
        return scale.feature_names

    def _change(self, change: naming.Change, request: Request | None) -> Any:
        """Make a change once, and return its reply."""
        with self._changing:
            try:
                with self._catalogue.transaction() as transaction:
                    if (reply := transaction.earlier_reply(request)) is None:
                        edit = change.apply(transaction.names)
                        self._change_storage(edit, transaction.execute)
                        transaction.store(edit.names, request, reply := edit.reply)
            except BaseException:
                self._recover()
                raise
            self._follow(transaction.names)
        return reply

    def _change_storage(self, edit: naming.Edit, execute: Execute) -> None:
        if edit.removed_uid:
            self._remove(edit.removed_uid, execute)
        if edit.added:
            check_pair(edit.added.state.schema.settings)
            self.memory.admit(0)
            self._lay_out(edit.added, execute)


def check_recall(recall: float) -> float:
    if not 0 < recall <= 1:
        raise InvalidArgument(f"recall must be above 0 and at most 1, but is {recall}")
    return recall
