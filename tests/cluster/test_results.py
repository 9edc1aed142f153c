"""A cluster answers as one node does."""

from contextlib import closing

import numpy as np
import pytest

import nearkin
from nearkin import col
from nearkin_server.cluster import members
from nearkin_server.cluster.postgres import Postgres
from tests import support


@pytest.fixture
def nodes(cluster):
    clients = list(map(nearkin.Client, cluster.addresses()))
    yield clients
    for client in clients:
        client.close()


@pytest.mark.parametrize("metric", support.METRICS)
def test_exact_results_equal_one_nodes(create, local, rng, metric):
    rows = rng.integers(1, 5, size=(900, 4))  # with many ties
    ids, queries = np.char.add("é", np.arange(900).astype(str)), rows[:50]
    results = []
    for shop in (create(4, metric=metric), local.create_collection("shop", 4, metric=metric)):
        shop.upsert(
            ids, rows, labels=rows[:, 0] + ids.argsort() % 2, metadata={"n": np.arange(900)}
        )
        shop.upsert(ids[::-7], rows[::7])
        shop.delete(where=col("n") < 30)
        report = shop.evaluate(apply=True)
        results.append(
            [
                list(shop.search(queries, 40, where=col("n") < 700, fields=["n"])),
                list(shop.recommend(ids[40:50], ids[60:62], group_by="label", diversity=0.5)),
                shop.classify(queries, 9, vote="softmax").probabilities.tolist(),
                shop.regress(queries, coverage=0.9).intervals.tolist(),
                [page.ids.tolist() for page in shop.scan(page_size=99)],
                (report.k, report.score, shop.audit().suspect_labels.ids.tolist()),
            ]
        )
    assert results[0] == results[1]


def test_the_recall_target_holds_across_shards(create, rng):
    rows, labels, queries = support.clustered(rng, 45_000, 64)
    shop, table = create(64, index="ivf"), support.distances(queries, rows)
    shop.add(rows, labels=labels)
    shop.wait_until_indexed()
    assert (shop.info().index, shop.info().unindexed_rows) == ("ivf", 0)
    for k in (1, 10, 100):
        assert support.recall(shop.search(queries, k).ids, table) >= 0.94
    hits = shop.search(queries, where=col("label") < 10)
    assert support.recall(hits.ids, table, labels < 10) >= 0.94
    shop.optimize()
    assert (shop.info().segments, "ivf" in shop.search(queries).plan) == (3, True)


def test_a_write_is_read_whole_and_at_once_through_any_node(create, nodes):
    name, ids = create(1).name, np.arange(30)
    for version in range(90):
        nodes[version % 3].collection(name).upsert(ids, ids[:, None], labels=[version] * 30)
        for node in nodes:
            assert set(node.collection(name).search([0], 30).labels[0]) == {version}


@pytest.mark.parametrize(("shards", "replicas"), [(1, 1), (1, 3), (4, 3), (4, 1)])
def test_lone_reads_are_right_wherever_the_shards_are(create, nodes, rng, shards, replicas):
    """Only a read that has been timed runs on a node's event loop, from a plan that it has kept."""
    rows, shop = rng.normal(size=(300, 4)).astype("f"), create(4, shards=shards, replicas=replicas)
    shop.upsert(range(300), rows, metadata={"n": np.arange(300)})
    for gone in 0, 100:
        shop.delete(where=col("n") < gone)
        for number, query in enumerate(rows[:30]):
            own = nodes[number % 3].collection(shop.name)
            order = support.distances(query[None], rows)[0].argsort()
            assert own.search(query, 5).ids[0].tolist() == order[order >= gone][:5].tolist()
            hits = own.search(query, 5, where=col("n") >= 100 + number, fields=["n"])
            assert hits.metadata["n"][0].tolist() == order[order >= 100 + number][:5].tolist()
            assert own.get([number, 299], missing="skip").ids.size == 1 + (number >= gone)
            assert own.count() == 300 - gone


def test_a_backup_moves_between_one_node_and_any_number_of_shards(cluster, nodes, rng, tmp_path):
    rows, server = rng.integers(3, size=(500, 2)), ["--server", cluster.addresses()[0]]
    with nearkin.open(tmp_path / "one") as db:
        db.create_collection("moved", 2).add(rows, labels=rows[:, 0])
        expected = list(db.collection("moved").search(rows[:9], 200))
    cluster.command("backup", tmp_path / "a", "--data", tmp_path / "one")
    cluster.command("restore", tmp_path / "a", *server, "--shards", 2, "--replicas", 2)
    cluster.command("backup", tmp_path / "b", *server, "-c", "moved")
    cluster.command("restore", tmp_path / "b", *server, "--as", "five", "--shards", 5)
    cluster.command("restore", tmp_path / "b", "--data", tmp_path / "back")
    with nearkin.open(tmp_path / "back") as db:
        for client, name, shards in (
            (nodes[1], "moved", 2),
            (nodes[2], "five", 5),
            (db, "moved", 1),
        ):
            assert client.collection(name).info().shards == shards
            assert list(client.collection(name).search(rows[:9], 200)) == expected


def test_another_store_is_refused(cluster, tmp_path):
    with (
        closing(Postgres(cluster.dsn)) as database,
        pytest.raises(nearkin.FailedPrecondition, match="shared"),
    ):
        members.prepare(database, str(tmp_path))
