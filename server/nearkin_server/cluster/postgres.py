"""The database of a cluster."""

import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import psycopg
from psycopg_pool import ConnectionPool

from nearkin.errors import FailedPrecondition, InvalidArgument, ResourceExhausted, Unavailable
from nearkin_server.storage.database import Execute

#: PostgreSQL ends a transaction that has waited this long for its next statement.
IDLE_SECONDS = 15
_CONNECTIONS = 24
TAKE_LOCK = "SELECT pg_advisory_xact_lock(hashtextextended(?, 0))"
TRY_LOCK = "pg_try_advisory_xact_lock(hashtextextended(?, 0))"
#: How long a read lease lasts, and how long it takes to lapse by another host's clock.
LEASE_SECONDS = 0.02
LAPSE_SECONDS = 1.1 * LEASE_SECONDS
_OPTIONS = {
    "autocommit": True,
    # A standby lags, so reads from it would miss acknowledged writes.
    "target_session_attrs": "read-write",
    # Without these, a connection to a host that is gone would wait for many minutes.
    "connect_timeout": 3,
    "tcp_user_timeout": 10_000,
    "keepalives_idle": 5,
    "keepalives_interval": 1,
}


class Postgres:
    """A pool of connections to the primary server, which any thread may use."""

    name = "PostgreSQL"

    def __init__(self, dsn: str, connections: int = _CONNECTIONS) -> None:
        try:
            psycopg.conninfo.conninfo_to_dict(dsn)
        except psycopg.Error:  # the message would quote the password
            raise InvalidArgument("the DSN is not a PostgreSQL connection string") from None
        #: Tells this pool's sessions from all others, in `pg_stat_activity`.
        self.application_name = f"nearkin-{uuid.uuid4().hex}"
        options: dict[str, Any] = _OPTIONS | {"application_name": self.application_name}
        with self._translated():
            psycopg.connect(dsn, **options).close()  # the pool would not tell the cause
        self._pool = ConnectionPool(
            dsn,
            min_size=1,
            max_size=connections,
            kwargs=options,
            configure=_configure,
            timeout=3,
            reconnect_timeout=2,  # else the pauses between its attempts grow to minutes
            open=True,
        )

    @contextmanager
    def transaction(self, lock: str | None = None) -> Iterator[Execute]:
        with self._translated(), self._pool.connection() as connection, connection.transaction():
            if lock:  # later statements see all that the lock's last holder committed
                _execute(connection, TAKE_LOCK, lock)
            else:
                connection.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
            yield partial(_execute, connection)

    def query(self, statement: str, /, *parameters: Any) -> Sequence[tuple[Any, ...]]:
        with self._translated(), self._pool.connection() as connection:
            return _execute(connection, statement, *parameters)

    def create_tables(self, statements: Sequence[str]) -> None:
        with self.transaction("tables") as execute:
            # Even with IF NOT EXISTS, this is refused to a role that only owns the schema.
            if not execute("SELECT 1 FROM pg_namespace WHERE nspname = 'nearkin'"):
                execute("CREATE SCHEMA nearkin")
            for statement in statements:
                execute(statement)

    def reclaim(self) -> None:
        """Its autovacuum does this."""

    def close(self) -> None:
        self._pool.close()

    @contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except psycopg.errors.DiskFull as error:
            raise ResourceExhausted("PostgreSQL's disk is full") from error
        except psycopg.errors.ReadOnlySqlTransaction:
            self._pool.drain()  # new connections look for the server that takes writes now
            raise Unavailable("PostgreSQL has become read-only, as in a failover") from None
        except (psycopg.OperationalError, psycopg.errors.IdleInTransactionSessionTimeout) as error:
            if hasattr(self, "_pool"):
                self._pool.drain()  # after a restart, its other connections are dead too
            raise Unavailable(f"PostgreSQL cannot be reached: {error}".splitlines()[0]) from None
        except psycopg.Error as error:
            raise FailedPrecondition(f"PostgreSQL refused: {error}".splitlines()[0]) from error


def _configure(connection: Any) -> None:
    """The TCP settings make the server, too, give up on a host that is gone."""
    connection.execute(
        f"""SET search_path = nearkin;
        SET default_transaction_isolation = 'read committed';
        SET idle_in_transaction_session_timeout = '{IDLE_SECONDS}s';
        SET tcp_user_timeout = '10s';
        SET tcp_keepalives_idle = '5s';
        SET tcp_keepalives_interval = '1s';
        SELECT set_config('synchronous_commit', 'on', false)
        WHERE current_setting('synchronous_commit') = 'off'"""
    )
    # This server may have just taken over from one whose read leases it knows nothing of.
    time.sleep(LAPSE_SECONDS)


def _execute(connection: Any, statement: str, /, *parameters: Any) -> Sequence[tuple[Any, ...]]:
    # The idle timeout stops at a statement's first whole message. Once the statement is prepared,
    # that is the message with the parameters, so a client that stalls in a long one is timed out.
    cursor = connection.execute(statement.replace("?", "%s"), parameters, binary=True, prepare=True)
    rows: Sequence[tuple[Any, ...]] = cursor.fetchall() if cursor.pgresult.nfields else []
    return rows
