"""SQLite as a `Database`: for the one process that writes, and for any number that read."""

from nearkin_server.storage.sqlite.read_only import ReadOnlySqlite
from nearkin_server.storage.sqlite.writable import Sqlite

__all__ = ["ReadOnlySqlite", "Sqlite"]
