"""Taking a write to its collection, exactly once even if an alias moves between two attempts.

A reply is stored in the collection that was written, so a retry first asks those that the alias
has left. The first attempt may still be running. But its alias is checked under its collection's
write lock, and the retry asks under that lock. So either the retry finds its reply, or the first
attempt finds that the alias has moved, and follows it.
"""

from contextlib import suppress
from typing import Any

from nearkin.errors import DataLoss, NotFound, ResourceExhausted
from nearkin_server.collection.commits import Attempt
from nearkin_server.collection.engine import Engine
from nearkin_server.collection.writes import Write
from nearkin_server.storage.catalogue import Names
from nearkin_server.storage.requests import Request


def submit(
    engine: Engine, reference: str, write: Write, request: Request | None, size: int | None = None
) -> Any:
    """Write to the collection that a name, an alias or a uid stands for, and return the reply.

    A write that states its size must fit in the memory budget.
    """
    while True:
        names = engine.names()
        try:
            reply = _reply_of_former_target(engine, names, reference, request)
            if reply is None:
                reply = _attempt(engine, names, reference, write, request, size)
            if reply is not None:
                return reply
        except NotFound:
            # An alias can move on, and its old target be dropped, during an attempt.
            if not engine.names().has_moved(reference, names):
                raise


def _reply_of_former_target(
    engine: Engine, names: Names, alias: str, request: Request | None
) -> Any:
    if request is None or alias not in names.former_targets:
        return None
    for uid in names.recent_targets(alias):
        with suppress(NotFound, DataLoss):  # An alias must be able to leave a damaged collection.
            if (reply := engine.collection(uid).write(Attempt(None, request))) is not None:
                return reply
    return None


def _attempt(
    engine: Engine,
    names: Names,
    reference: str,
    write: Write,
    request: Request | None,
    size: int | None,
) -> Any:
    """The write's reply, or None if its alias has moved since `names`."""
    collection = engine.collection(names.uid(reference))
    try:
        if size is not None:
            engine.memory.admit(size)
    except ResourceExhausted:
        # A retry of a write that has been made needs no memory, and must not seem to fail.
        if (reply := collection.write(Attempt(None, request))) is None:
            raise
        return reply
    alias = (reference, names) if reference in names.aliases else None
    return collection.write(Attempt(write, request, size or 0, alias))
