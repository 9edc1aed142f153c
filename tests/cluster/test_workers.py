"""Nodes of several processes."""

from types import SimpleNamespace

import psutil

from tests import support
from tests.cluster import rig
from tests.workers.connections import client_of_each, processes_of


def test_every_worker_of_every_node_sees_each_write_and_shares_the_files(postgres, tmp_path, rng):
    rows, _, queries = support.clustered(rng, 20_000, 32)
    with rig.running(postgres, tmp_path / "store", hosts=2) as cluster:
        cluster.up(2, "--workers", 2)
        nodes = [SimpleNamespace(process=own, address=own.address) for own in cluster.members()]
        clients = [db for node in nodes for db in client_of_each(node, node.address).values()]
        shop = clients[1].create_collection("shop", 32, index="ivf", shards=2)
        shop.add(rows)
        shop.wait_until_indexed()
        for number, db in enumerate(clients):
            hits = db.collection("shop").search(queries)
            assert "ivf" in hits.plan
            assert support.recall(hits.ids, support.fast_distances(queries, rows)) > 0.9
            db.collection("shop").upsert([-1], [queries[number] + 100], labels=[number])
            for other in clients:
                assert other.collection("shop").get([-1]).labels.tolist() == [number]
            assert db.collection("shop").info().rows == len(rows) + 1

        def largest_vectors(process):
            maps = [own for own in process.memory_maps() if own.path.endswith("-vectors")]
            return max(maps, key=lambda own: own.size).path

        for node in nodes:
            first, worker = processes_of(node)
            assert largest_vectors(first) == largest_vectors(worker)
        cluster.down()
        support.eventually(
            lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE
        )
