"""Narrow rows and bits through the log, the tail, merges, indexes, files and backups."""

import shutil

import numpy as np
import pytest
from typer.testing import CliRunner

import nearkin
from nearkin_server.cli.main import app
from tests import support
from tests.index import narrow
from tests.sdk.test_narrow import DIM, as_stored, check_hits, sample


@pytest.mark.parametrize(
    ("dtype", "metric", "is_scaled", "index"),
    [
        ("float16", "cosine", False, "flat"),
        ("int8", "l2", True, "ivf"),
        ("uint8", "l1", True, "kdtree"),
        ("uint8", "hamming", False, "ivf"),
    ],
)
def test_rows_keep_their_values_and_their_size(rng, tmp_path, dtype, metric, is_scaled, index):
    size = 30_000 if metric == "hamming" else 4400  # Short codes have many copies.
    rows, _, queries, settings = sample(rng, dtype, metric, is_scaled, size)
    table = narrow.distances(queries, rows, metric, settings.get("scale"))
    data, backup = tmp_path / "data", str(tmp_path / "backup")

    def check(directory, count):
        with nearkin.open(directory) as db:
            shop = db.collection("shop")
            assert np.array_equal(shop.get(range(count)).vectors, as_stored(rows[:count]))
            check_hits(shop.search(queries, exact=True), table[:, :count])
            assert support.recall(shop.search(queries).ids, table[:, :count]) > 0.9
            return shop.info().index

    with nearkin.open(data) as db:
        shop = db.create_collection("shop", DIM, index=index, **settings)
        for part in np.split(np.arange(200), [1, 4]):  # The log has two forms, by size.
            shop.upsert(part, rows[part])
        shutil.copytree(data, tmp_path / "killed")
        for part in np.array_split(np.arange(150, size), 2):
            shop.upsert(part, rows[part])
        shop.optimize()
    check(tmp_path / "killed", 200)
    assert check(data, size) == index
    matrices = [path for name in ("*vectors", "*points") for path in data.rglob(name)]
    assert sum(path.stat().st_size for path in matrices) == as_stored(rows).nbytes

    for command, directory in (("backup", data), ("restore", tmp_path / "restored")):
        result = CliRunner().invoke(app, [command, backup, "--data", str(directory)])
        assert result.exit_code == 0, result.output
    check(tmp_path / "restored", size)
