"""Taking a write to its collection, exactly once even if an alias moves between two attempts."""

from typing import Any

from nearkin.errors import DataLoss, NotFound
from nearkin_server.collection.collection import Prepare
from nearkin_server.collection.engine import Engine
from nearkin_server.shard.protocol import Reader
from nearkin_server.storage.catalogue import Names
from nearkin_server.storage.entries import Entry
from nearkin_server.storage.requests import Request


class _Unseen(Exception):
    """The collection has no reply for the request."""


class _Moved(Exception):
    """The alias has moved since it was resolved."""


class Route:
    """A `Writer` for whichever collection a name, an alias or a uid stands for.

    A reply is stored in the collection that was written, so a retry first asks those that the
    alias has left. The first attempt may still be running. But it checks the alias under its
    collection's write lock, and the retry asks under that lock. So either the retry finds its
    reply, or the first attempt finds that the alias has moved, and follows it.
    """

    def __init__(self, engine: Engine, reference: str, write_bytes: int | None = None) -> None:
        """A write that states its size must fit in the memory budget."""
        self._engine = engine
        self._reference = reference
        self._write_bytes = write_bytes

    def write(self, request: Request | None, prepare: Prepare) -> Any:
        while True:
            names = self._engine.names()
            try:
                return self._attempt(names, request, prepare)
            except _Moved:
                continue
            except NotFound:
                # An alias can move on, and its old target be dropped, during an attempt.
                if not self._has_moved(names):
                    raise

    def _attempt(self, names: Names, request: Request | None, prepare: Prepare) -> Any:
        engine = self._engine
        for uid in names.recent_targets(self._reference) if request else ():
            try:
                return engine.collection(uid).write(request, _refuse)
            except (_Unseen, NotFound, DataLoss):  # an alias must be able to leave a damaged one
                continue

        def checked(reader: Reader) -> tuple[Entry | None, Any]:
            # A retry that has a stored reply never comes here, and so is never refused.
            if self._reference in names.aliases and self._has_moved(names):
                raise _Moved
            if self._write_bytes is not None:
                engine.memory.admit(self._write_bytes)
            return prepare(reader)

        return engine.collection(names.uid(self._reference)).write(request, checked)

    def _has_moved(self, before: Names) -> bool:
        """A move is noticed even if the alias has come back since."""
        now, alias = self._engine.names(), self._reference
        has_new_target = now.aliases.get(alias) != before.aliases.get(alias)
        return has_new_target or now.former_targets.get(alias) != before.former_targets.get(alias)


def _refuse(reader: Reader) -> tuple[Entry | None, Any]:
    raise _Unseen
