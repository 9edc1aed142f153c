"""Reads under a lease ask PostgreSQL nothing, and still see every change."""

import threading
from contextlib import ExitStack, closing, suppress
from types import SimpleNamespace

import pytest
from psycopg.conninfo import make_conninfo

import nearkin
from nearkin.core.endpoint import Endpoint
from nearkin_server.cluster import leases, members
from nearkin_server.cluster import postgres as adapter
from nearkin_server.cluster.engine import ClusterEngine
from nearkin_server.memory import MemoryBudget
from nearkin_server.service.methods import METHODS, parse
from tests import support
from tests.cluster import rig


class Counted(adapter.Postgres):
    """Notes the statements of the test's own thread, and none of the background's."""

    def __init__(self, dsn):
        self.statements = []
        super().__init__(dsn)

    def query(self, statement, /, *parameters):
        if threading.current_thread() is threading.main_thread():
            self.statements.append(statement)
        return super().query(statement, *parameters)


@pytest.fixture
def start(postgres, tmp_path):
    """Starts a node in this process that holds every shard, and gives a client and its database."""
    with ExitStack() as stack:

        def start(dsn):
            database, store = stack.enter_context(closing(Counted(dsn))), str(tmp_path / "store")
            members.prepare(database, store)
            engine = ClusterEngine(
                database,
                members.open_store(database, store),
                tmp_path / database.application_name,
                members.Members(database, 0, 1, Endpoint.of("localhost:0")),
                MemoryBudget(),
            )
            stack.callback(engine.close)

            def call(rpc):
                method = METHODS[rpc.method]
                return method.run(engine, parse(method.request, rpc.serialised()))

            client = nearkin.Client.__new__(nearkin.Client)
            client._use(SimpleNamespace(call=call))
            return client, database

        yield start


@pytest.fixture
def long_leases(monkeypatch):
    """They outlast any call, so a writer that did not wait for them would be found out."""
    monkeypatch.setattr(leases, "LEASE_SECONDS", 1)
    monkeypatch.setattr(leases, "_QUIET_SECONDS", 0)
    for module in leases, adapter:
        monkeypatch.setattr(module, "LAPSE_SECONDS", 1.1)


def fill(db):
    for name, label in ("old", 1), ("new", 2):
        db.create_collection(name, 1, shards=2).upsert([0], [[0]], labels=[label])
    db.set_aliases({"live": "old"})


def label(shop):
    return shop.search([0], 1).labels.item()


def take_leases(shop, database):
    """Read until a renewal has just granted leases on both the name and the collection."""

    def last_read_only_renewed():
        for _ in range(100):
            database.statements.clear()
            label(shop)
            if [own.split(" WHERE")[0] for own in database.statements] == [
                "SELECT token FROM leases"
            ]:
                return True
        return False

    support.eventually(last_read_only_renewed)


def test_quiet_reads_share_one_statement_for_each_lease(start, postgres, monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(leases, "_now", lambda: clock.now)
    db, database = start(postgres.new_database())
    fill(db)
    shop = db.collection("live")

    def statements(reads):
        database.statements.clear()
        for _ in range(reads):
            label(shop)
        return len(database.statements)

    statements(1)
    assert statements(100) == 200  # Neither the names nor the log have been quiet yet.
    clock.now += 1
    statements(2)
    assert statements(100) == 0
    clock.now += adapter.LEASE_SECONDS
    assert statements(100) == 1

    shop.upsert([0], [[0]], labels=[3])
    clock.now += adapter.LEASE_SECONDS
    assert label(shop) == 3
    assert statements(100) == 100
    assert database.query("SELECT subject FROM leases") == [("catalogue",)]


def test_no_change_is_acknowledged_while_a_lease_lasts(start, postgres, long_leases):
    dsn = postgres.new_database()
    (reader, database), (writer, _) = start(dsn), start(dsn)
    fill(writer)
    live, old = reader.collection("live"), reader.collection("old")

    take_leases(live, database)
    writer.collection("old").upsert([0], [[0]], labels=[3])
    assert label(live) == 3

    take_leases(live, database)
    writer.set_aliases({"live": "new"})
    assert label(live) == 2

    take_leases(old, database)
    writer.rename_collection("old", "older")
    writer.rename_collection("new", "old")
    assert label(old) == 2

    take_leases(older := reader.collection("older"), database)
    writer.drop_collection("older")
    with pytest.raises(nearkin.NotFound):
        label(older)


def test_a_writer_waits_for_leases_that_a_dead_one_had_closed(start, postgres, long_leases):
    dsn = postgres.new_database()
    (reader, database), (writer, _) = start(dsn), start(dsn)
    fill(writer)
    take_leases(shop := reader.collection("old"), database)
    database.query("UPDATE leases SET is_open = false")
    writer.collection("old").upsert([0], [[0]], labels=[3])
    assert label(shop) == 3


def test_a_read_does_not_wait_for_the_lock_to_open_a_lease(start, postgres, monkeypatch):
    monkeypatch.setattr(leases, "_QUIET_SECONDS", 0)
    db, database = start(postgres.new_database())
    fill(db)
    shop = db.collection("old")
    with database.transaction(shop.info().uid):
        assert {label(shop) for _ in range(200)} == {1}
        assert database.query("SELECT subject FROM leases") == [("catalogue",)]


def test_a_promoted_standby_outwaits_the_leases_of_the_old_primary(start, long_leases, monkeypatch):
    with closing(rig.PostgresServer()) as primary:
        dsn = primary.new_database()
        reader, database = start(dsn)
        fill(reader)
        with closing(rig.PostgresServer(primary)) as standby:
            # This must be longer than a failover, and shorter than the pool waits for a connection.
            monkeypatch.setattr(leases, "LEASE_SECONDS", 2)
            monkeypatch.setattr(adapter, "LAPSE_SECONDS", 2.2)
            take_leases(shop := reader.collection("old"), database)
            primary.stop()
            try:
                standby.promote()
                with closing(adapter.Postgres(make_conninfo(dsn, port=standby.port))) as promoted:

                    def is_connected():
                        with suppress(nearkin.Unavailable):
                            return promoted.query("SELECT count(*) FROM leases") == [(0,)]

                    support.eventually(is_connected)
                    with pytest.raises(nearkin.Unavailable):  # A write could be made by now.
                        label(shop)
            finally:
                primary.start()
