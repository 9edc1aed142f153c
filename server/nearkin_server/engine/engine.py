"""The collections of one server, by name."""

import logging
import threading
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from nearkin import _limits as limits
from nearkin._schema import Schema, Settings
from nearkin.errors import (
    AlreadyExists,
    DataLoss,
    FailedPrecondition,
    InvalidArgument,
    NotFound,
    ResourceExhausted,
)
from nearkin_server.engine.background import Background
from nearkin_server.engine.collection import Collection, LocalCollection
from nearkin_server.engine.memory import MemoryBudget
from nearkin_server.index.choice import check_pair
from nearkin_server.storage.catalogue import Catalogue, Names
from nearkin_server.storage.database import Execute
from nearkin_server.storage.directory import Directory
from nearkin_server.storage.entries import Head
from nearkin_server.storage.requests import Request

logger = logging.getLogger(__name__)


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
    def _lay_out(self, uid: str, head: Head, execute: Execute) -> None:
        """Make the storage of a new collection, inside the transaction that names it."""

    @abstractmethod
    def _follow(self, names: Names) -> None:
        """Serve the collections that are named, and remove the others."""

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
        limits.check("dim", settings.dim, limits.DIM, 1)
        check_recall(settings.recall)
        features = _check_scale(settings)

        def edit(names: Names, execute: Execute) -> tuple[Names, str]:
            if name in names.aliases:
                raise AlreadyExists(f"{name!r} is an alias of {names.aliases[name]!r}")
            if name in names.uids:
                if not exist_ok:
                    raise AlreadyExists(f"collection {name!r} exists; pass exist_ok=True to use it")
                return names, names.uids[name]
            if len(names.uids) >= limits.COLLECTIONS:
                raise ResourceExhausted(
                    f"the limit of {limits.COLLECTIONS:,} collections is reached"
                )
            check_pair(settings)
            uid = "@" + uuid.uuid4().hex
            self._lay_out(uid, Head(Schema(settings, feature_names=features)), execute)
            return replace(names, uids={**names.uids, name: uid}), uid

        uid: str = self._change(request, edit)
        actual = self.collection(uid).source().head.schema.settings
        for setting, value in stated.items():
            if (stored := getattr(actual, setting)) != value:
                raise AlreadyExists(
                    f"collection {name!r} exists with {setting}={limits.quoted(stored)}, "
                    f"not {limits.quoted(value)}"
                )
        return uid

    def drop(self, name: str, request: Request | None) -> None:
        def edit(names: Names, _: Execute) -> tuple[Names, bool]:
            if name in names.aliases:
                raise FailedPrecondition(f"{name!r} is an alias; set it to None to remove it")
            own = names.name(names.uid(name))
            if aliases := names.aliases_of(own):
                raise FailedPrecondition(f"alias {aliases[0]!r} points to {own!r}; move it first")
            uids = {other: uid for other, uid in names.uids.items() if other != own}
            return replace(names, uids=uids), True

        self._change(request, edit)

    def set_aliases(
        self, aliases: Mapping[str, str], remove: Sequence[str], request: Request | None
    ) -> None:
        def edit(names: Names, _: Execute) -> tuple[Names, bool]:
            result = dict(names.aliases)
            for alias in remove:
                result.pop(alias, None)
            for alias, target in aliases.items():
                if _check_name("an alias", alias) in names.uids:
                    raise AlreadyExists(f"{alias!r} is a collection, and so cannot be an alias")
                result[alias] = names.name(names.uid(target))
                limits.check("the number of aliases", len(result), limits.COLLECTIONS)
            return replace(names, aliases=result), True

        self._change(request, edit)

    def _change(
        self, request: Request | None, edit: Callable[[Names, Execute], tuple[Names, Any]]
    ) -> Any:
        with self._changing:
            names, reply = self._catalogue.change(request, edit)
            self._follow(names)
        return reply


class LocalEngine(Engine):
    """Every collection of one data directory."""

    def __init__(self, path: Path, memory: MemoryBudget | None = None) -> None:
        self._directory = Directory(path)
        super().__init__(self._directory.catalogue, memory or MemoryBudget())
        self._background = Background(self.memory.spare)
        self._names = Names()
        self._collections: dict[str, LocalCollection | DataLoss] = {}
        try:
            self._follow(self._catalogue.read())
        except BaseException:
            self.close()
            raise

    def names(self) -> Names:
        return self._names

    def collection(self, uid: str) -> Collection:
        collection = self._collections.get(uid)
        if collection is None:
            raise NotFound("the collection has been dropped")
        if isinstance(collection, DataLoss):
            raise DataLoss(*collection.args)
        return collection

    def close(self) -> None:
        with self._changing:
            for collection in self._collections.values():
                if isinstance(collection, LocalCollection):
                    collection.close()
            self._background.close()
            self._directory.close()

    def _lay_out(self, uid: str, head: Head, execute: Execute) -> None:
        self._directory.create(uid, head)

    def _follow(self, names: Names) -> None:
        for name, uid in names.uids.items():
            if uid not in self._collections:
                self._collections[uid] = self._open(name, uid)
        self._names = names
        for uid in self._collections.keys() - names.uids.values():
            if isinstance(collection := self._collections.pop(uid), LocalCollection):
                collection.close(dropped=True)
        self._directory.remove_all_but(names.uids.values())

    def _open(self, name: str, uid: str) -> LocalCollection | DataLoss:
        try:
            log, files = self._directory.open(uid)
            try:
                return LocalCollection(name, uid, log, files, self._background)
            except BaseException:
                log.database.close()
                raise
        except DataLoss as error:
            logger.error("collection %r cannot be served: %s", name, error)
            return DataLoss(f"collection {name!r} cannot be served: {error}")


def check_recall(recall: float) -> float:
    if not 0 < recall <= 1:
        raise InvalidArgument(f"recall must be above 0 and at most 1, but is {recall}")
    return recall


def _check_scale(settings: Settings) -> tuple[str, ...]:
    """The names of the features, which a scale fixes along with their order."""
    if not (scale := settings.scale):
        return ()
    if len(scale.mean) != settings.dim:
        raise InvalidArgument(
            f"the scale has {len(scale.mean)} features, but dim is {settings.dim}"
        )
    longest = max(map(len, scale.feature_names), default=0)
    limits.check("the length of a feature's name", longest, limits.NAME_LENGTH)
    return scale.feature_names


def _check_name(what: str, name: str) -> str:
    if limits.check_name(what, name).startswith("@"):
        raise InvalidArgument(f'{what} cannot start with "@", which marks a uid')
    return name
