"""The changes to the catalogue, as data. Each says what it makes of the names, with no I/O."""

import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

from nearkin.core import limits
from nearkin.errors import AlreadyExists, FailedPrecondition, InvalidArgument, ResourceExhausted
from nearkin_server.storage.catalogue import Names
from nearkin_server.storage.entries import CollectionState

#: What the name of a collection starts with until its restore is complete.
STAGED = "@restoring "
#: The name of a collection that a job is filling is this, and then the id of that job.
DRAFT = "@draft "


class NewCollection(NamedTuple):
    """A collection whose storage is still to be made."""

    name: str
    uid: str
    state: CollectionState


class Edit(NamedTuple):
    """The names after a change, and what must happen to storage along with it."""

    names: Names
    #: It is stored as JSON, for retries, and is never None.
    reply: Any = True
    added: NewCollection | None = None
    removed_uid: str | None = None


class Change(Protocol):
    """One atomic change to the catalogue, which the engine carries out under its write lock."""

    def apply(self, names: Names) -> Edit: ...


@dataclass
class Create:
    """Makes a collection. Its reply is the uid."""

    name: str
    state: CollectionState
    exist_ok: bool

    def apply(self, names: Names) -> Edit:
        name = self.name
        if name in names.aliases:
            raise AlreadyExists(f"{name!r} is an alias of {names.aliases[name]!r}")
        if name not in names.uids:
            return _adding(names, name, self.state)
        if not self.exist_ok:
            raise AlreadyExists(f"collection {name!r} exists; pass exist_ok=True to use it")
        return Edit(names, names.uids[name])


@dataclass
class Drop:
    """Removes the collection that has this name or uid."""

    reference: str

    def apply(self, names: Names) -> Edit:
        if self.reference in names.aliases:
            raise FailedPrecondition(f"{self.reference!r} is an alias; set it to None to remove it")
        name = names.name(names.uid(self.reference))
        if aliases := names.aliases_of(name):
            raise FailedPrecondition(f"alias {aliases[0]!r} points to {name!r}; move it first")
        return Edit(_without(names, name), removed_uid=names.uids[name])


@dataclass
class Rename:
    """Gives a collection another name. Its aliases go on pointing to it."""

    name: str
    new_name: str

    def apply(self, names: Names) -> Edit:
        name, new_name = self.name, self.new_name
        if name in names.aliases:
            raise FailedPrecondition(f"{name!r} is an alias, of {names.aliases[name]!r}")
        uid = names.uid(name)
        if new_name in names.uids or new_name in names.aliases:
            raise AlreadyExists(f"{new_name!r} exists, and renaming replaces nothing")
        aliases = {**names.aliases, **dict.fromkeys(names.aliases_of(name), new_name)}
        uids = {**_without(names, name).uids, new_name: uid}
        return Edit(replace(names, uids=uids, aliases=aliases))


@dataclass
class SetAliases:
    """Removes some aliases, and points others at collections."""

    aliases: Mapping[str, str]
    remove: Sequence[str]

    def apply(self, names: Names) -> Edit:
        return Edit(_with_aliases(names, self.aliases, self.remove))


@dataclass
class Stage:
    """Starts a restore under a hidden name, in place of an earlier try. Its reply is the uid."""

    name: str
    state: CollectionState

    def apply(self, names: Names) -> Edit:
        staged = STAGED + _check_free(names, self.name)
        edit = _adding(_without(names, staged), staged, self.state)
        return edit._replace(removed_uid=names.uids.get(staged))


@dataclass
class Publish:
    """Gives restored collections their names and aliases."""

    uids: Sequence[str]
    aliases: Mapping[str, str]

    def apply(self, names: Names) -> Edit:
        for uid in self.uids:
            staged = staged_name(names, uid)
            name = _check_free(names, staged.removeprefix(STAGED))
            names = replace(names, uids={**_without(names, staged).uids, name: names.uids[staged]})
        for alias in self.aliases:
            _check_free(names, alias)
        return Edit(_with_aliases(names, self.aliases, ()))


def _adding(names: Names, name: str, state: CollectionState) -> Edit:
    if len(names.uids) >= limits.COLLECTIONS:
        raise ResourceExhausted(f"the limit of {limits.COLLECTIONS:,} collections is reached")
    uid = "@" + uuid.uuid4().hex
    names = replace(names, uids={**names.uids, name: uid})
    return Edit(names, uid, added=NewCollection(name, uid, state))


def _without(names: Names, name: str) -> Names:
    return replace(names, uids={other: uid for other, uid in names.uids.items() if other != name})


def staged_name(names: Names, uid: str) -> str:
    if not (name := names.name(names.uid(uid))).startswith(STAGED):
        raise FailedPrecondition(f"collection {name!r} is not being restored")
    return name


def _with_aliases(names: Names, aliases: Mapping[str, str], remove: Sequence[str]) -> Names:
    result = dict(names.aliases)
    for alias in remove:
        result.pop(alias, None)
    for alias, target in aliases.items():
        if check_name("an alias", alias) in names.uids:
            raise AlreadyExists(f"{alias!r} is a collection, and so cannot be an alias")
        result[alias] = check_name("an alias's target", names.name(names.uid(target)))
        limits.check("the number of aliases", len(result), limits.COLLECTIONS)
    return replace(names, aliases=result)


def _check_free(names: Names, name: str) -> str:
    if name in names.uids or name in names.aliases:
        raise AlreadyExists(f"{name!r} exists, and a restore replaces nothing")
    return name


def check_name(what: str, name: str) -> str:
    if limits.check_name(what, name).startswith("@"):
        raise InvalidArgument(f'{what} cannot start with "@", which marks a uid')
    return name
