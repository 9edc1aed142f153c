"""Nodes, PostgreSQL and Ray fail under load."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import psutil
import psycopg
import pytest
import trustme

import nearkin
from nearkin_server.cluster.postgres import TAKE_LOCK
from tests import support
from tests.cluster import rig
from tests.ledger import DIM, Ledger

WHOLE = np.arange(60) + 10**6


def create(db, name):
    shop = db.create_collection(name, DIM, index="ivf", shards=3, replicas=2)
    ledger = Ledger(0, 15_000)
    ledger.write(shop, "upsert", 15_000)
    shop.upsert(WHOLE, np.full((60, DIM), 9), labels=[0] * 60)
    shop.wait_until_indexed()
    return shop, ledger


@contextmanager
def traffic(addresses, name, ledger):
    """Reads and writes that must all succeed. The rows in WHOLE always share one label."""
    done = threading.Event()

    def read(shop):
        hits = shop.search([9] * DIM, 60, exact=True)
        assert (sorted(hits.ids[0]), len(set(hits.labels[0]))) == (WHOLE.tolist(), 1)

    def write(shop):
        ledger.write(shop, size=200)
        shop.update(WHOLE, labels=[time.monotonic_ns()] * 60)

    def repeat(call):
        with nearkin.Client(addresses) as db:
            while not done.wait(0.01):
                call(db.collection(name))

    with ThreadPoolExecutor() as pool:
        futures = [pool.submit(repeat, call) for call in (read, read, read, write)]
        try:
            time.sleep(0.5)
            yield
            time.sleep(1)
        finally:
            done.set()
    for future in futures:
        future.result()


def check_everywhere(cluster, name, ledger, **options):
    for address in cluster.addresses():
        with nearkin.Client(address, **options) as db:
            ledger.check(db.collection(name))
            assert db.collection(name).count() == ledger.rows + 60


def test_a_lost_host_fails_no_call_and_is_replaced(cluster):
    with cluster.client() as db:
        _, ledger = create(db, "lost")
    victim = cluster.members()[1]
    with traffic(cluster.addresses(), "lost", ledger):
        cluster.lose_host(victim)
        cluster.wait_for_replacement(victim)
    check_everywhere(cluster, "lost", ledger)


def test_a_frozen_node_holds_no_write_up_with_its_leases_and_then_sees_all(cluster):
    victim, other, _ = cluster.members()
    with (
        nearkin.Client(victim.url) as frozen,
        nearkin.Client(other.url, timeout=15) as db,
        psycopg.connect(cluster.dsn, autocommit=True) as database,
        ThreadPoolExecutor(1) as pool,
    ):
        for name in "leased", "next":  # The victim holds them whole, and so asks no other node.
            db.create_collection(name, 1, shards=2, replicas=3).upsert([0], [[0]], labels=[name])
        spread = db.create_collection("spread", 1, shards=3, replicas=2)
        spread.add(np.arange(30)[:, None])
        db.set_aliases({"moving": "leased"})
        shop, uid = frozen.collection("moving"), db.collection("leased").info().uid

        def label():
            return shop.search([0], 1).labels.item()

        def has_leases():
            for _ in range(20):
                label()
            query = "SELECT count(*) FROM nearkin.leases WHERE subject IN ('catalogue', %s)"
            return database.execute(query, [uid]).fetchone() == (2,)

        def write():
            db.collection("leased").upsert([0], [[0]], labels=["written"])

        def move_while_searching():
            db.set_aliases({"moving": "next"})
            # These first wait for the victim, and turn to another replica when it has gone silent.
            for _ in range(20):
                assert spread.search([3.2], 3).ids.tolist() == [[3, 4, 2]]
            support.eventually(lambda: not cluster.members()[0].is_alive)

        for change, expected in (write, "written"), (move_while_searching, "next"):
            support.eventually(has_leases)
            os.kill(victim.pid, signal.SIGSTOP)
            try:
                change()
                waiting = pool.submit(label)
            finally:
                os.kill(victim.pid, signal.SIGCONT)
            assert waiting.result() == expected
    support.eventually(lambda: cluster.members()[0].is_alive)


def test_a_frozen_node_that_is_overtaken_corrupts_nothing(cluster):
    victim, *others = cluster.members()
    addresses = [member.address for member in others]
    with nearkin.Client(addresses) as db:
        shop, ledger = create(db, "frozen")
        with traffic(addresses, "frozen", ledger):
            with suppress(nearkin.DeadlineExceeded):
                shop.optimize(timeout=0.001)
            os.kill(victim.pid, signal.SIGSTOP)
            try:
                support.eventually(lambda: not cluster.members()[0].is_alive)
                time.sleep(1)
                shop.optimize()
            finally:
                os.kill(victim.pid, signal.SIGCONT)
            support.eventually(lambda: cluster.members()[0].is_alive)
        shop.optimize()
    check_everywhere(cluster, "frozen", ledger)
    cluster.down()
    cluster.up(3)  # so that all comes from the shared store
    check_everywhere(cluster, "frozen", ledger)


def test_a_node_frozen_with_writers_waiting_holds_others_up_only_once(cluster):
    victim, other, _ = cluster.members()
    waiting = "SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND NOT granted"
    with (
        nearkin.Client(victim.address) as frozen,
        nearkin.Client(other.address, timeout=15) as db,
        psycopg.connect(cluster.dsn) as holder,
        ThreadPoolExecutor(4) as pool,
    ):
        shop = db.create_collection("queued", 1, shards=3, replicas=2)
        holder.execute(TAKE_LOCK.replace("?", "%s"), [shop.info().uid])
        writes = [pool.submit(frozen.collection("queued").add, [[n]]) for n in range(4)]
        support.eventually(lambda: holder.execute(waiting).fetchone() == (1,))  # the rest queue
        os.kill(victim.pid, signal.SIGSTOP)
        try:
            holder.commit()
            shop.add([[4]])  # its deadline is the 15 s that docs/cluster.md promises
        finally:
            os.kill(victim.pid, signal.SIGCONT)
        for write in writes:
            write.result()
        assert sorted(next(shop.scan()).vectors[:, 0]) == [0, 1, 2, 3, 4]
    support.eventually(lambda: cluster.members()[0].is_alive)


def test_nodes_keep_the_priority_that_ray_was_started_with(cluster):
    assert {psutil.Process(member.pid).nice() for member in cluster.members()} == {os.nice(0)}


def test_writes_fail_clearly_without_postgresql_and_then_resume(cluster, postgres):
    with cluster.client() as db:
        shop, ledger = create(db, "paused")
        postgres.stop()
        try:
            with pytest.raises(nearkin.Unavailable, match="PostgreSQL cannot be reached"):
                ledger.write(shop)
        finally:
            postgres.start()
        ledger.check(shop)
        ledger.write(shop, "upsert")
    support.eventually(lambda: all(member.is_alive for member in cluster.members()))
    check_everywhere(cluster, "paused", ledger)


def test_everything_returns_after_ray_is_lost(cluster):
    with cluster.client() as db:
        shop, ledger = create(db, "kept")
        db.set_aliases({"live": "kept"})
        counts = {name: db.collection(name).count() for name in db.list_collections()}
        uid, indexes = shop.info().uid[1:], set(Path(cluster.store).rglob("*.index"))
        ledger.write(shop, "update", 30)
    cluster.lose_ray()
    cluster.start_ray()
    cluster.up(2)
    check_everywhere(cluster, "live", ledger)
    with cluster.client() as db:
        assert {name: db.collection(name).count() for name in db.list_collections()} == counts
        assert db.collection("kept").info().unindexed_rows == 0
        assert {path for path in indexes if uid in path.parts} == set(
            Path(cluster.store, uid).rglob("*.index")
        )
        db.set_aliases({"live": None})
        db.drop_collection("kept")
    support.eventually(lambda: not Path(cluster.store, uid).exists())


def test_a_node_serves_http(cluster, postgres, tmp_path):
    cluster.down()
    cluster.dsn, cluster.store = postgres.new_database(), tmp_path
    cluster.up(1, "--http-port", port := rig.free_port())
    try:
        [address] = cluster.addresses()
        with nearkin.Client(f"http://{address.rpartition(':')[0]}:{port}") as db:
            shop = db.create_collection("over-http", 1, shards=2)
            shop.upsert(range(10), np.arange(10)[:, None])
            assert shop.search([3.2], k=2).ids.tolist() == [[3, 4]]
    finally:
        cluster.down()


def test_on_s3_with_a_key_and_mutual_tls(cluster, postgres, tmp_path):
    from moto.server import ThreadedMotoServer

    s3, key = ThreadedMotoServer("127.0.0.1", port := rig.free_port(), verbose=False), "k" * 20
    s3.start()
    HTTPConnection("127.0.0.1", port).request("PUT", "/bucket")
    authority, own, ca = trustme.CA(), tmp_path / "own.pem", tmp_path / "ca.pem"
    authority.issue_cert("nearkin.test").private_key_and_cert_chain_pem.write_to_path(own)
    authority.cert_pem.write_to_path(ca)
    flags = ["--api-key", key, "--tls-cert", own, "--tls-key", own, "--tls-client-ca", ca]
    flags += ["--tls-ca", ca, "--tls-name", "nearkin.test"]
    options = {"api_key": key, "ca_cert": ca, "client_cert": own, "client_key": own}
    options["tls_name"] = "nearkin.test"
    cluster.down()
    cluster.dsn = postgres.new_database()
    cluster.store = (
        f"s3://a:b@bucket/x?region=us-east-1&scheme=http&endpoint_override=127.0.0.1:{port}"
    )
    try:
        cluster.up(2, *flags)
        with cluster.client(**options) as db:
            _, ledger = create(db, "remote")
        cluster.down()
        cluster.up(3, *flags, "--http-port", 0)
        check_everywhere(cluster, "remote", ledger, **options)
        with cluster.client(**options) as db:
            assert db.collection("remote").info().unindexed_rows == 0
        first, *others = cluster.members()
        with nearkin.Client(first.address, **options) as db:
            assert set(db.collection("remote").search([9] * DIM, 60, exact=True).ids[0]) == {*WHOLE}
        # A small search reaches other nodes over HTTP, and keeps the connection if that worked.
        peers = {own.raddr.port for own in psutil.Process(first.pid).net_connections() if own.raddr}
        assert peers & {urlsplit(other.url).port for other in others}
    finally:
        cluster.down()
        s3.stop()
