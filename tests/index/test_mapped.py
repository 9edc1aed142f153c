"""A loaded index answers as the built one did, from memory that other processes can share."""

import sys

import numpy as np
import psutil
import pytest

from nearkin.core.schema import Settings
from nearkin.core.vectors import lengths
from nearkin_server import workers
from nearkin_server.index import build
from nearkin_server.index.allowed import Allowed
from nearkin_server.index.calibrated import Effort
from nearkin_server.index.graphs import Symphony
from nearkin_server.index.ivf import Ivf
from nearkin_server.index.mapped import map_arrays, save_arrays
from nearkin_server.index.tuning.autotune import _Autotuner
from nearkin_server.index.tuning.calibration import Calibrator
from nearkin_server.index.tuning.choice import kinds_for
from nearkin_server.memory import release_freed
from nearkin_server.space.vectors import Vectors
from tests import support
from tests.index import narrow


def test_arrays_are_mapped_where_they_lie(rng, tmp_path):
    arrays = {
        "a": np.array(3),
        "odd bytes": rng.integers(9, size=(7, 3), dtype=np.uint8),
        "by column": rng.random((5, 4)).T,
        "none": np.empty(0, np.int64),
        "rows": np.arange(1000),
    }
    save_arrays(path := tmp_path / "arrays", arrays)
    mapped = map_arrays(path)
    with np.load(path) as plain:
        for name, array in arrays.items():
            assert np.array_equal(plain[name], array)
    path.unlink()
    for name, array in arrays.items():
        assert np.array_equal(mapped[name], array)
        assert mapped[name].dtype == array.dtype
        assert not mapped[name].flags.owndata
        assert not mapped[name].flags.writeable


@pytest.mark.parametrize(
    ("kind", "variant", "metric", "dim"),
    [
        ("ivf", "compact", "l2", 33),  # A transform pads these.
        ("ivf", "fine", "l2", 24),
        ("ivf", "compact", "dot", 24),
        ("ivf", "fine", "l2", 6),  # These lists hold the points themselves.
        ("hnsw", "", "l2", 6),
        ("ivf", "", "hamming", 40),
        ("hnsw", "", "hamming", 40),
    ],
)
def test_a_loaded_index_answers_as_it_did_when_built(rng, tmp_path, kind, variant, metric, dim):
    rows = rng.normal(size=(1500, dim)).astype(np.float32)
    rows[:150] = rows[0]
    plain = rows > 0 if metric == "hamming" else rows
    table = narrow.distances(plain[140:300], plain, metric)
    rows = np.packbits(plain, axis=1) if metric == "hamming" else rows
    vectors = Vectors(rows, lengths(rows), metric)
    paths = tmp_path / "index", tmp_path / "tuning"
    search = vectors.as_queries(slice(140, 300)), 10, Allowed(1500), Effort(0, 30, 12, 0)
    with workers.Allowance():
        calibrator = Calibrator(vectors, 50, 1, only_k=10)
        built = calibrator.complete(calibrator.calibrate(kinds_for(metric)[kind], variant, 0.9))
        built.save(*paths)
        searcher = build.load(build.Built(kind, "", [(kind, *map(str, paths))]), vectors)
        for path in paths:
            path.unlink()
        expected, found = built.nearest(*search), searcher.indexes[0].nearest(*search)
    assert np.array_equal(found.rows, expected.rows)
    assert support.recall(found.rows, table) > 0.6


@pytest.mark.skipif(sys.platform != "linux", reason="It reads the shared pages that Linux counts.")
def test_the_lists_of_an_ivf_take_no_private_memory(rng, tmp_path):
    def private():
        release_freed()
        memory = psutil.Process().memory_info()
        return memory.rss - memory.shared

    points = rng.random((200_000, 8), np.float32)
    with workers.Allowance():
        built = Ivf.build(points[:4096], "ip", "compact", "Flat").extend(points, "ip")
        built.save(path := tmp_path / "index")
        before = private()
        copies = [Ivf.load(path) for _ in range(10)]
        for copy in copies:
            copy.search(points[:1], 10, 64)
    assert private() - before < path.stat().st_size
    assert copies[0].private_bytes == 0
    assert built.private_bytes == pytest.approx(path.stat().st_size, rel=0.05)


def test_what_cannot_be_mapped_must_fit_once_for_each_process(rng):
    rows = rng.random((200, 8), np.float32)
    settings = Settings(8, "cosine", recall=1)

    def autotuner(processes, memory):
        vectors = Vectors(rows, lengths(rows), "cosine")
        return _Autotuner(vectors, settings, 1, 200 * memory, None, processes)

    assert "budget" not in autotuner(1, 100).choose().reason
    assert "kdtree is over the memory budget" in autotuner(2, 100).choose().reason
    assert "flat is over the memory budget" in autotuner(4, 100).choose().reason
    assert autotuner(1, 1000)._fits(Symphony)
    assert not autotuner(2, 1000)._fits(Symphony)
    assert autotuner(64, 1000)._fits(Ivf)
