"""The transactional store that the catalogue and the log are written against."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import xxhash


class Execute(Protocol):
    """Runs the statements of one transaction."""

    def __call__(self, statement: str, /, *parameters: Any) -> Sequence[tuple[Any, ...]]:
        """Run a statement with `?` placeholders, and return its rows."""


class Database(Protocol):
    """SQLite on one node, and PostgreSQL on a cluster. Any thread may use it."""

    #: Names it in errors.
    name: str

    def transaction(self, lock: str | None = None) -> AbstractContextManager[Execute]:
        """A consistent read; or, given a lock, a write that is durable when the block ends.

        Writers with the same lock take turns.
        """

    def query(self, statement: str, /, *parameters: Any) -> Sequence[tuple[Any, ...]]:
        """Run one statement on its own."""

    def create_tables(self, statements: Sequence[str]) -> None: ...

    def reclaim(self) -> None:
        """Give the space of deleted rows back."""

    def close(self) -> None: ...


def checksum(data: Any) -> str:
    return xxhash.xxh3_64_hexdigest(data)
