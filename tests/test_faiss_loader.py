"""Faiss is loaded with fast kernels, and leaves the rest of the process as it was."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy._core._multiarray_umath import __cpu_features__
from threadpoolctl import ThreadpoolController, threadpool_limits

import nearkin_server
from nearkin_server.faiss_loader import core_type_for, faiss

linux_wheel = pytest.mark.skipif(
    not (Path(faiss.__file__).parents[1] / "faiss_cpu.libs").exists(),
    reason="only the Linux wheel bundles OpenBLAS",
)


def output_of(script):
    return json.loads(subprocess.check_output([sys.executable, "-c", script], timeout=120))


@pytest.mark.parametrize(
    ("features", "expected"),
    [
        ({"AVX512_SKX": True, "AVX512F": True, "AVX2": True, "FMA3": True}, "SkylakeX"),
        ({"AVX512_SKX": False, "AVX512F": True, "AVX2": True, "FMA3": True}, "Haswell"),
        ({"AVX2": True, "FMA3": False}, None),
        ({"ASIMD": True}, None),
    ],
)
def test_kernels_need_no_instruction_that_the_cpu_lacks(features, expected):
    assert core_type_for(features) == expected


@pytest.mark.parametrize("module", ["transport.in_process", "transport.server", "index.build"])
def test_each_kind_of_process_loads_faiss_here_and_without_scikit_learn(module):
    seen, after, has_sklearn = output_of(f"""if True:
        import json, os, sys, traceback
        seen = []
        def watch(event, arguments):
            if event == "import" and arguments[0] == "faiss.loader":
                files = [os.path.basename(frame.filename) for frame in traceback.extract_stack()]
                seen.append(["faiss_loader.py" in files, os.getenv("OPENBLAS_CORETYPE")])
        sys.addaudithook(watch)
        import nearkin_server.{module}
        print(json.dumps([seen, os.getenv("OPENBLAS_CORETYPE"), "sklearn" in sys.modules]))""")
    users_choice = os.getenv("OPENBLAS_CORETYPE")
    assert seen == [[True, users_choice or core_type_for(__cpu_features__)]]
    assert after == users_choice
    assert not has_sklearn


def test_no_other_module_can_load_faiss_first():
    root = Path(nearkin_server.__file__).parent
    importers = {
        path.relative_to(root).as_posix()
        for path in root.rglob("*.py")
        if re.search(r"^\s*(import|from) faiss\b", path.read_text(), re.MULTILINE)
    }
    # The dispatcher is only reached through the entry points of the test above.
    assert {name for name in importers if not name.startswith("index/")} == set()
    assert "faiss_loader" in (root / "index/__init__.py").read_text()


def test_the_kernels_in_use_multiply_correctly(rng):
    queries, rows = rng.normal(size=(301, 77)), rng.normal(size=(1003, 77))
    products = faiss.pairwise_distances(queries, rows, faiss.METRIC_L2)
    assert np.allclose(products, ((queries[:, None] - rows) ** 2).sum(axis=2), rtol=1e-4)


@linux_wheel
@pytest.mark.parametrize("first", ["nearkin_server.index", "sklearn.neighbors"])
def test_scikit_learn_keeps_its_threads(first):
    threads = output_of(f"""if True:
        import {first}, nearkin_server.index, sklearn.neighbors
        from sklearn.utils.parallel import _get_threadpool_controller
        controller = _get_threadpool_controller()
        openmp = controller.select(user_api="openmp")
        # Its neighbour search counts its threads inside this limit on BLAS.
        with openmp.limit(limits=3), controller.limit(limits=1, user_api="blas"):
            print([library["num_threads"] for library in openmp.info()])""")
    assert set(threads) == {3}


@linux_wheel
def test_a_users_own_limits_still_hold():
    libraries = ThreadpoolController()
    with threadpool_limits(3):
        assert faiss.omp_get_max_threads() == 3
        with threadpool_limits(1, "blas"):
            [numpys] = [own for own in libraries.info() if "numpy" in own["filepath"]]
            assert numpys["num_threads"] == 1
