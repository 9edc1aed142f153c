"""A cluster of every released format opens whole. The files under format-N must never change."""

import shutil
from contextlib import closing
from pathlib import Path

import numpy as np
import psycopg
import pytest

from nearkin import FailedPrecondition
from nearkin_server.cluster import members
from nearkin_server.cluster.postgres import Postgres
from nearkin_server.storage.directory import FORMAT


def stored(format, postgres, tmp_path):
    """The DSN and store of a killed cluster, with segments, indexes, and writes only in its log."""
    shutil.unpack_archive(Path(__file__).parent / f"format-{format}/cluster.tar.gz", tmp_path)
    dsn = postgres.new_database()
    with psycopg.connect(dsn) as connection:
        connection.execute((tmp_path / "database.sql").read_text())
    return dsn, str(tmp_path / "store")


def test_only_a_checked_upgrade_changes_the_format(postgres, tmp_path):
    dsn, store = stored(1, postgres, tmp_path)
    with closing(Postgres(dsn)) as database:
        with pytest.raises(FailedPrecondition, match="has format 1, and this node writes"):
            members.open_store(database, store)
        with pytest.raises(FailedPrecondition, match="not this cluster's store"):
            members.prepare(database, str(tmp_path))
        assert database.query("SELECT version FROM format") == [(1,)]
        assert len(members.read_members(database)) == 2

        members.prepare(database, store)
        assert database.query("SELECT version FROM format") == [(FORMAT,)]
        assert members.read_members(database) == []

        database.query("UPDATE format SET version = version + 1")
        for call in members.prepare, members.open_store:
            with pytest.raises(FailedPrecondition, match="upgrade nearkin"):
                call(database, store)


@pytest.mark.parametrize("format", [1, 2])
def test_a_stored_cluster_opens_whole(cluster, postgres, tmp_path, format):
    """Both hold the same rows. The second has float16 vectors, a rename and an alter behind it."""
    cluster.down()
    cluster.dsn, cluster.store = stored(format, postgres, tmp_path)
    cluster.up(2)
    with cluster.client() as db:
        assert (db.list_collections(), db.list_aliases()) == (["grid", "shop"], {"live": "shop"})
        grid, numbers = db.collection("grid"), np.arange(3, 9000)
        for _ in "as it was stored", "after it is rewritten":
            rows = grid.get(range(9002), missing="skip")
            assert rows.ids.tolist() == [1, *numbers, 9000]
            assert np.array_equal(rows.vectors[1:-1], np.c_[numbers // 90, numbers % 90])
            assert rows.labels.tolist() == [9, *(numbers // 3000), 7]
            assert rows.metadata["even"].tolist() == [False, *(numbers % 2 == 0), None]
            assert grid.search([3.1, 3.2], k=3, exact=True).ids.tolist() == [[273, 274, 363]]
            grid.optimize()
        rows = db.collection("live").get(["é", "b"])
        assert (rows.vectors.tolist(), rows.labels.tolist()) == (
            [[0.1, 0.2], [3, 5]],
            ["tea", None],
        )
        assert rows.metadata["tags"].tolist() == [["a", "b"], []]
