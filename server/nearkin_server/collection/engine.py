"""The collections of one server, by name."""

import threading
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from nearkin.core import limits
from nearkin.core.schema import Schema, Settings
from nearkin.errors import (
    AlreadyExists,
    FailedPrecondition,
    InvalidArgument,
    NotFound,
    ResourceExhausted,
)
from nearkin_server.collection.collection import Collection
from nearkin_server.index.tuning.choice import check_pair
from nearkin_server.memory import MemoryBudget
from nearkin_server.storage.catalogue import Catalogue, Names
from nearkin_server.storage.database import Execute
from nearkin_server.storage.entries import CollectionState
from nearkin_server.storage.requests import Request

#: What the name of a collection starts with until its restore is complete.
STAGED = "@restoring "


class Engine(ABC):
    def __init__(self, catalogue: Catalogue, memory: MemoryBudget) -> None:
        self.memory = memory
        self._catalogue = catalogue
        self._changing = threading.RLock()

    @abstractmethod
    def names(self) -> Names:
        """The catalogue now. Names that belong together must be resolved in one reading."""

    @abstractmethod
    def collection(self, uid: str) -> Collection: ...

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def _lay_out(self, name: str, uid: str, state: CollectionState, execute: Execute) -> None:
        """Make the storage of a new collection, inside the transaction that names it."""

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
        self, name: str, stated: Mapping[str, Any], exist_ok: bool, request: Request | None
    ) -> str:
        """Create a collection with the stated settings, and return its uid."""
        _check_name("a collection's name", name)
        settings = Settings(**stated)
        state = CollectionState(Schema(settings, feature_names=self._check_settings(settings)))

        def edit(names: Names, execute: Execute) -> tuple[Names, str]:
            if name in names.aliases:
                raise AlreadyExists(f"{name!r} is an alias of {names.aliases[name]!r}")
            if name in names.uids:
                if not exist_ok:
                    raise AlreadyExists(f"collection {name!r} exists; pass exist_ok=True to use it")
                return names, names.uids[name]
            return self._add(names, name, state, execute)

        uid: str = self._change(request, edit)
        actual = self.collection(uid).reader().state.schema.settings
        for setting, value in stated.items():
            if (stored := getattr(actual, setting)) != value:
                raise AlreadyExists(
                    f"collection {name!r} exists with {setting}={limits.quoted(stored)}, "
                    f"not {limits.quoted(value)}"
                )
        return uid

    def drop(self, name: str, request: Request | None) -> None:
        def edit(names: Names, execute: Execute) -> tuple[Names, bool]:
            if name in names.aliases:
                raise FailedPrecondition(f"{name!r} is an alias; set it to None to remove it")
            own = names.name(names.uid(name))
            if aliases := names.aliases_of(own):
                raise FailedPrecondition(f"alias {aliases[0]!r} points to {own!r}; move it first")
            return self._remove(names, own, execute), True

        self._change(request, edit)

    def set_aliases(
        self, aliases: Mapping[str, str], remove: Sequence[str], request: Request | None
    ) -> None:
        self._change(request, lambda names, _: (_with_aliases(names, aliases, remove), True))

    def stage(self, name: str, state: CollectionState, request: Request | None) -> str:
        """Start to restore a collection under a name of its own, and return its uid."""
        staged = STAGED + _check_name("a collection's name", name)
        self._check_settings(state.schema.settings)

        def edit(names: Names, execute: Execute) -> tuple[Names, str]:
            _check_free(names, name)
            names = self._remove(names, staged, execute) if staged in names.uids else names
            return self._add(names, staged, state, execute)

        return str(self._change(request, edit))

    def publish(
        self, uids: Sequence[str], aliases: Mapping[str, str], request: Request | None
    ) -> None:
        """Give restored collections their names and aliases."""

        def edit(names: Names, _: Execute) -> tuple[Names, bool]:
            for uid in uids:
                staged = staged_name(names, uid)
                name = _check_free(names, staged.removeprefix(STAGED))
                rest = {other: own for other, own in names.uids.items() if other != staged}
                names = replace(names, uids=rest | {name: names.uids[staged]})
            for alias in aliases:
                _check_free(names, alias)
            return _with_aliases(names, aliases, ()), True

        self._change(request, edit)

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
        longest = max(map(len, scale.feature_names), default=0)
        limits.check("the length of a feature's name", longest, limits.NAME_LENGTH)
        return scale.feature_names

    def _add(
        self, names: Names, name: str, state: CollectionState, execute: Execute
    ) -> tuple[Names, str]:
        if len(names.uids) >= limits.COLLECTIONS:
            raise ResourceExhausted(f"the limit of {limits.COLLECTIONS:,} collections is reached")
        check_pair(state.schema.settings)
        self.memory.admit(0)
        uid = "@" + uuid.uuid4().hex
        self._lay_out(name, uid, state, execute)
        return replace(names, uids={**names.uids, name: uid}), uid

    def _remove(self, names: Names, name: str, execute: Execute) -> Names:
        return replace(names, uids={other: u for other, u in names.uids.items() if other != name})

    def _change(
        self, request: Request | None, edit: Callable[[Names, Execute], tuple[Names, Any]]
    ) -> Any:
        with self._changing:
            try:
                names, reply = self._catalogue.change(request, edit)
            except BaseException:
                self._recover()
                raise
            self._follow(names)
        return reply


def check_recall(recall: float) -> float:
    if not 0 < recall <= 1:
        raise InvalidArgument(f"recall must be above 0 and at most 1, but is {recall}")
    return recall


def staged_name(names: Names, uid: str) -> str:
    if not (name := names.name(names.uid(uid))).startswith(STAGED):
        raise FailedPrecondition(f"collection {name!r} is not being restored")
    return name


def _with_aliases(names: Names, aliases: Mapping[str, str], remove: Sequence[str]) -> Names:
    result = dict(names.aliases)
    for alias in remove:
        result.pop(alias, None)
    for alias, target in aliases.items():
        if _check_name("an alias", alias) in names.uids:
            raise AlreadyExists(f"{alias!r} is a collection, and so cannot be an alias")
        result[alias] = _check_name("an alias's target", names.name(names.uid(target)))
        limits.check("the number of aliases", len(result), limits.COLLECTIONS)
    return replace(names, aliases=result)


def _check_free(names: Names, name: str) -> str:
    if name in names.uids or name in names.aliases:
        raise AlreadyExists(f"{name!r} exists, and a restore replaces nothing")
    return name


def _check_name(what: str, name: str) -> str:
    if limits.check_name(what, name).startswith("@"):
        raise InvalidArgument(f'{what} cannot start with "@", which marks a uid')
    return name
