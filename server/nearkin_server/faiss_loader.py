"""The place where Faiss is first loaded, which corrects two faults of its Linux wheel.

Both come from the OpenBLAS that the wheel bundles. The `index` package imports this module before
any of its own, and all other code takes `faiss` from here.
"""

import importlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

# NumPy is loaded by now, so its own OpenBLAS, which knows newer CPUs, has made its own choice.
from numpy._core._multiarray_umath import __cpu_features__  # type: ignore[import-not-found]
from threadpoolctl import OpenBLASController  # type: ignore[import-untyped]

_CORE_TYPE = "OPENBLAS_CORETYPE"


def core_type_for(features: Mapping[str, bool]) -> str | None:
    """The fastest OpenBLAS kernels that a CPU can run, or None to let OpenBLAS choose.

    OpenBLAS 0.3.15 goes by a CPU's model number, and gives models that it does not know the
    kernels of twenty years ago. `features` has NumPy's names, as Faiss itself reads them.
    """
    if features.get("AVX512_SKX"):
        return "SkylakeX"
    if features.get("AVX2") and features.get("FMA3"):
        return "Haswell"
    return None


def _import_with_fast_kernels() -> Any:
    """OpenBLAS reads the variable once, as it loads. Libraries loaded later must not see it."""
    core_type = core_type_for(__cpu_features__)
    if core_type is None or _CORE_TYPE in os.environ:
        return importlib.import_module("faiss")
    os.environ[_CORE_TYPE] = core_type
    try:
        return importlib.import_module("faiss")
    finally:
        del os.environ[_CORE_TYPE]


def _keep_blas_limits_off_openmp() -> None:
    """Make threadpoolctl pass over Faiss's OpenBLAS when it limits BLAS threads.

    scikit-learn limits every BLAS to one thread, and then spreads its search over as many threads
    as OpenMP allows. Faiss's OpenBLAS has no count of its own: limiting it sets that of OpenMP,
    which the two wheels share, and so would leave scikit-learn with one core. A limit on OpenMP,
    or on all thread pools, still holds for Faiss. threadpoolctl has no setting for this.
    """
    set_num_threads = OpenBLASController.set_num_threads

    def set_unless_bundled_with_faiss(library: Any, num_threads: int) -> None:
        if Path(library.filepath).parent.name != "faiss_cpu.libs":
            set_num_threads(library, num_threads)

    OpenBLASController.set_num_threads = set_unless_bundled_with_faiss


faiss = _import_with_fast_kernels()
_keep_blas_limits_off_openmp()
