"""Building a segment's indexes into files, here or in a process of their own, and loading them."""

import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import faiss
import numpy as np

from nearkin._schema import Settings
from nearkin._vectors import Floats, lengths
from nearkin_server import workers
from nearkin_server.index.choice import KINDS, Choice, choose_quickly, hold_contest
from nearkin_server.index.frame import Frame
from nearkin_server.index.graphs import Symphony
from nearkin_server.index.searcher import Searcher
from nearkin_server.index.tuned import Tuned
from nearkin_server.index.vectors import Queries, Vectors

# Raise this when the meaning of the files changes, as with a new ladder or frame.
_LAYOUT = 1


class Stopped(Exception):
    """The work is no longer wanted."""


@dataclass(frozen=True)
class Order:
    #: A file of raw rows, in the space that is searched.
    rows: str
    #: What the paths of the new files start with.
    prefix: str
    settings: Settings
    contest: bool = False
    #: The bytes that one candidate of a contest may take.
    memory: float = 0
    #: A file of raw queries to judge a contest on.
    live: str | None = None


class Built(NamedTuple):
    kind: str
    reason: str
    #: For each approximate index: its kind, and the paths of its index and its tuning.
    files: list[tuple[str, str, str]]


def library_of(kind: str) -> str:
    """What must be unchanged for an index's files to be read."""
    return f"{_LAYOUT}/{version('rabitqlib') if kind == Symphony.kind else faiss.__version__}"


def build(order: Order, threads: int = 1) -> Built:
    settings = order.settings

    def read(path: str) -> tuple[Floats, Any]:
        values = np.asarray(np.memmap(path, settings.precision, "r")).reshape(-1, settings.dim)
        return values, lengths(values)

    vectors = Vectors(*read(order.rows), settings.metric)
    with workers.Allowance(alone=threads == 1):
        if order.contest:
            live = Queries.of(*read(order.live), settings.metric) if order.live else None
            choice = hold_contest(vectors, settings, threads, order.memory, live)
        else:
            choice = choose_quickly(vectors, settings, threads)
    files = []
    for tuned in choice.tuned:
        kind = tuned.index.kind
        paths = f"{order.prefix}{kind}.index", f"{order.prefix}{kind}.tuning"
        tuned.save(*map(Path, paths))
        files.append((kind, *paths))
    return Built(choice.kind, choice.reason, files)


def build_apart(order: Order, wanted: Callable[[], bool]) -> Built:
    """Build in a low-priority process, which can be stopped and cannot take this one down."""
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
        "OMP_WAIT_POLICY": "passive",  # spinning would take the cores from searches
    }
    arguments = json.dumps([asdict(order), workers.cores(), os.getpid()])
    command = [sys.executable, "-P", "-m", __name__, arguments]
    pipe = subprocess.PIPE
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe, env=environment, umask=0o077
    ) as child:
        try:
            os.setpriority(os.PRIO_PROCESS, child.pid, 19)
            while wanted():
                try:
                    output, errors = child.communicate(timeout=0.1)
                except subprocess.TimeoutExpired:
                    continue
                if child.returncode:
                    cause = errors.decode(errors="replace").strip().rpartition("\n")[2]
                    raise RuntimeError(f"the index builder ended with {child.returncode}: {cause}")
                return Built(*json.loads(output.splitlines()[-1]))
            raise Stopped
        finally:
            child.kill()


def load(built: Built, vectors: Vectors) -> Searcher:
    frame = Frame(vectors)
    tuned = [
        Tuned.load(KINDS[kind].load(Path(index)), frame, Path(tuning))
        for kind, index, tuning in built.files
    ]
    return Choice(built.kind, built.reason, tuned).searcher(vectors)


def _main() -> None:
    fields, threads, parent = json.loads(sys.argv[1])

    def end_with_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()
    order = Order(**fields | {"settings": Settings(**fields["settings"])})
    print(json.dumps(build(order, threads)))


if __name__ == "__main__":
    _main()
