"""Building a segment's indexes into files, here or in a process of their own, and loading them."""

import json
import os
import pickle
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import faiss
import numpy as np

from nearkin.core.schema import Settings
from nearkin_server import workers
from nearkin_server.index.calibrated import CalibratedIndex
from nearkin_server.index.graphs import Symphony
from nearkin_server.index.mapped import map_arrays
from nearkin_server.index.searcher import Searcher
from nearkin_server.index.tuning.autotune import autotune
from nearkin_server.index.tuning.choice import Choice, choose_quickly, kinds_for
from nearkin_server.space.transform import transform_of
from nearkin_server.space.vectors import Vectors

# Raise this when the meaning of the files changes, as with a new effort grid or transform.
_LAYOUT = 2


class Stopped(Exception):
    """The work is no longer wanted."""


@dataclass(frozen=True)
class BuildSpec:
    """All that a build needs, in a form that another process can take."""

    #: A file of raw rows, in the settings' `point_format`.
    rows: str
    #: What the paths of the new files start with.
    prefix: str
    settings: Settings
    autotune: bool = False
    #: The bytes that one candidate may take when autotuning.
    memory: float = 0
    #: The processes that will each load the indexes. What cannot be mapped counts for each.
    processes: int = 1
    #: A file of raw queries that earlier indexes met, to calibrate on too.
    remembered: str | None = None


class Built(NamedTuple):
    """What a build chose, and the files that it wrote."""

    kind: str
    reason: str
    #: For each approximate index: its kind, and the paths of its index and its tuning.
    files: list[tuple[str, str, str]]


def library_of(kind: str) -> str:
    """What must be unchanged for an index's files to be read."""
    return f"{_LAYOUT}/{version('rabitqlib') if kind == Symphony.kind else faiss.__version__}"


def build(spec: BuildSpec, threads: int = 1) -> Built:
    settings = spec.settings
    vectors = Vectors.measured(settings.point_format.view(np.memmap(spec.rows, mode="r")), settings)
    remembered = None
    if spec.remembered:
        remembered = settings.query_format.view(Path(spec.remembered).read_bytes())
    with workers.Allowance(alone=threads == 1):
        if spec.autotune:
            choice = autotune(vectors, settings, threads, spec.memory, remembered, spec.processes)
        else:
            choice = choose_quickly(vectors, settings, threads, remembered)
    files = []
    for calibrated in choice.indexes:
        kind = calibrated.index.kind
        paths = f"{spec.prefix}{kind}.index", f"{spec.prefix}{kind}.tuning"
        calibrated.save(*map(Path, paths))
        files.append((kind, *paths))
    return Built(choice.kind, choice.reason, files)


def build_in_subprocess(spec: BuildSpec, wanted: Callable[[], bool], threads: int = 0) -> Built:
    """Build in a process of lower priority, which can be stopped and cannot take this one down.

    It uses every core, unless it is given a number of `threads`.
    """
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
        "OMP_WAIT_POLICY": "passive",  # Spinning would take the cores from searches.
        # Unlike a server's threads, a builder's allocate all at once. This is glibc's default.
        "MALLOC_ARENA_MAX": str(8 * workers.cores()),
    }
    command = [sys.executable, "-P", "-m", __name__]
    niceness = os.getpriority(os.PRIO_PROCESS, 0) + workers.BUILDER_NICENESS
    pipe = subprocess.PIPE
    # A scale can be too long for a command line, or to wait in a pipe.
    with tempfile.TemporaryFile(dir=Path(spec.prefix).parent) as arguments:
        pickle.dump((spec, threads or workers.cores(), os.getpid()), arguments)
        arguments.seek(0)
        child = subprocess.Popen(
            command, stdin=arguments, stdout=pipe, stderr=pipe, env=environment, umask=0o077
        )
    with child:
        try:
            os.setpriority(os.PRIO_PROCESS, child.pid, niceness)
            while wanted():
                try:
                    output, errors = child.communicate(timeout=0.1)
                except subprocess.TimeoutExpired:
                    continue
                if child.returncode:
                    raise _failure(child.returncode, errors.decode(errors="replace").strip())
                return Built(*json.loads(output.splitlines()[-1]))
            raise Stopped
        finally:
            child.kill()


def load(built: Built, vectors: Vectors) -> Searcher:
    """Map the files of a build. They may be removed afterwards."""
    transform, kinds, indexes = transform_of(vectors), kinds_for(vectors.metric.name), []
    for kind, index_path, tuning_path in built.files:
        index, arrays = kinds[kind].load(Path(index_path)), map_arrays(Path(tuning_path))
        indexes.append(CalibratedIndex.from_arrays(index, transform, arrays))
    return Choice(built.kind, built.reason, indexes).searcher(vectors)


def _failure(status: int, errors: str) -> RuntimeError:
    """The message has the last line of the builder's traceback, and the log gets all of it."""
    cause = errors.rpartition("\n")[2]
    failure = RuntimeError(f"the index builder ended with {status}: {cause}")
    failure.add_note(errors)
    return failure


def _main() -> None:
    spec, threads, parent = pickle.load(sys.stdin.buffer)

    def end_with_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()
    print(json.dumps(build(spec, threads)))


if __name__ == "__main__":
    _main()
