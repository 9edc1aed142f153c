"""The adapter against real servers: standbys, narrow roles and clients that stall."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress

import psycopg
import pytest
from psycopg.conninfo import make_conninfo

from nearkin import Unavailable
from nearkin_server.cluster import members
from nearkin_server.cluster.postgres import Postgres
from tests import support
from tests.cluster import rig


def write(database, number):
    """Whether the write was taken."""
    with suppress(Unavailable):
        with database.transaction("numbers") as execute:
            execute("INSERT INTO numbers VALUES (?)", number)
        return True
    return False


@pytest.mark.usefixtures("postgres")  # which marks it as a test of the cluster
def test_a_standby_is_passed_over_until_it_is_promoted():
    with closing(rig.PostgresServer()) as primary:
        dsn = primary.new_database()
        with closing(Postgres(dsn)) as database:
            database.create_tables(["CREATE TABLE numbers (number INTEGER)"])
        with closing(rig.PostgresServer(primary)) as standby:
            with pytest.raises(Unavailable, match="read-only"):
                Postgres(make_conninfo(dsn, port=standby.port))
            ports = f"{standby.port},{primary.port}"
            both = make_conninfo(dsn, host="127.0.0.1,127.0.0.1", port=ports)
            with closing(Postgres(both + " target_session_attrs=any")) as database:
                assert write(database, 1)
                assert database.query("SELECT inet_server_port()") == [(primary.port,)]
                with psycopg.connect(dsn, port=standby.port, autocommit=True) as copy:
                    support.eventually(lambda: copy.execute("TABLE nearkin.numbers").fetchall())
                primary.stop()
                try:
                    standby.promote()
                    support.eventually(lambda: write(database, 2))
                    assert database.query("TABLE numbers") == [(1,), (2,)]
                finally:
                    primary.start()


def test_a_connection_that_turns_read_only_is_replaced(postgres):
    with closing(Postgres(postgres.new_database())) as database:
        database.create_tables(["CREATE TABLE numbers (number INTEGER)"])
        with pytest.raises(Unavailable, match="read-only"), database.transaction("a") as execute:
            [(session,)] = execute("SELECT pg_backend_pid()")
            execute("SET TRANSACTION READ ONLY")
            execute("INSERT INTO numbers VALUES (1)")
        still_open = "SELECT 1 FROM pg_stat_activity WHERE pid = ?"
        support.eventually(lambda: not database.query(still_open, session))
        assert write(database, 2)


def test_a_role_needs_only_to_own_the_schema(postgres, tmp_path):
    dsn = postgres.new_database()
    with psycopg.connect(dsn) as admin:
        admin.execute("CREATE ROLE narrow LOGIN; CREATE SCHEMA nearkin AUTHORIZATION narrow")
    with closing(Postgres(make_conninfo(dsn, user="narrow"))) as database:
        for _ in range(2):
            members.prepare(database, str(tmp_path))
        assert members.read_members(database) == []


@contextmanager
def stalling_proxy(port, most):
    """Gives a port that passes on `most` bytes of each client, and an event for when one has."""
    stalled, ends = threading.Event(), []

    def forward(source, target, left):
        with suppress(OSError):
            while left and (data := source.recv(min(left, 65536))):
                target.sendall(data)
                left -= len(data)
        if not left:
            stalled.set()

    def accept():
        with suppress(OSError):
            while True:
                client, server = listener.accept()[0], socket.create_connection(("127.0.0.1", port))
                ends.extend([client, server])
                for way in (client, server, most), (server, client, 1 << 40):
                    threading.Thread(target=forward, args=way, daemon=True).start()

    ends.append(listener := socket.create_server(("127.0.0.1", 0)))
    threading.Thread(target=accept, daemon=True).start()
    try:
        yield listener.getsockname()[1], stalled
    finally:
        for end in ends:
            with suppress(OSError), end:
                end.shutdown(socket.SHUT_RDWR)


def test_a_writer_that_stalls_inside_a_long_statement_loses_the_lock(postgres, monkeypatch):
    monkeypatch.setattr("nearkin_server.cluster.postgres.IDLE_SECONDS", 1)
    dsn = postgres.new_database()

    def write_long(port):
        with closing(Postgres(make_conninfo(dsn, port=port))) as own, own.transaction("a") as run:
            run("SELECT length(?::bytea)", bytes(1 << 20))

    with (
        ThreadPoolExecutor(1) as pool,
        stalling_proxy(postgres.port, 1 << 19) as (port, stalled),
        closing(Postgres(dsn + " options=-clock_timeout=10s")) as database,
    ):
        stuck = pool.submit(write_long, port)
        assert stalled.wait(30)
        with database.transaction("a") as execute:
            assert execute("SELECT 1") == [(1,)]
    assert isinstance(stuck.exception(), Unavailable)
