"""The transport behind `nearkin.open`: the server's handlers, called directly."""

import atexit
import math
import os
import shutil
import tempfile
import threading
import time
import weakref
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from nearkin.core.endpoint import check_timeout
from nearkin.core.rpc import Rpc
from nearkin.errors import FailedPrecondition, InvalidArgument
from nearkin_server import workers
from nearkin_server.collection.engine import Engine
from nearkin_server.collection.local import LocalEngine
from nearkin_server.collection.read_only import ReadOnlyEngine, refuse
from nearkin_server.service.methods import METHODS, Method, backup_parts
from nearkin_server.transport import uninterrupted


class _Shared:
    """An engine, and the number of clients that have it open."""

    def __init__(self, path: Path, read_only: bool, temporary: bool) -> None:
        self.engine = ReadOnlyEngine(path) if read_only else LocalEngine(path)
        self.users = 0
        #: Whether the engine was made by a process that this one was forked from.
        self.in_parent = False
        self.path, self.read_only = path, read_only
        self._temporary = temporary

    def take_over(self) -> None:
        """Make the engine this process's own, after a fork."""
        with _lock:
            if not isinstance(self.engine, ReadOnlyEngine):
                raise FailedPrecondition(_ONE_PROCESS)
            if self.in_parent:
                self.engine, self.in_parent = self.engine.after_fork(), False

    def release(self, everyone: bool = False) -> None:
        with _lock:
            self.users = 0 if everyone else self.users - 1
            key = self.path, self.read_only
            if self.users == 0 and _open.get(key) is self:
                del _open[key]
                if not self.in_parent:
                    self.engine.close()
                if self._temporary:
                    shutil.rmtree(self.path)


class InProcess:
    """One client's use of an engine in its own process. A read runs on the caller's thread.

    `nearkin.open` makes it, and any thread may use it. A request is used up by its call.
    """

    def __init__(self, path: str | os.PathLike[str] | None, read_only: bool = False) -> None:
        if read_only and path is None:
            raise InvalidArgument("read_only=True needs the path of a data directory")
        uninterrupted.run(lambda: self._connect(path, read_only))

    @property
    def engine(self) -> Engine:
        return self._shared.engine

    def _connect(self, path: str | os.PathLike[str] | None, read_only: bool) -> None:
        directory = Path(tempfile.mkdtemp(prefix="nearkin-") if path is None else path)
        key = directory.expanduser().resolve(), read_only
        with _lock:
            if key not in _open:
                _open[key] = _Shared(*key, temporary=path is None)
            self._shared = shared = _open[key]
            shared.users += 1
        # The collector may run on one of the engine's own threads, which closing waits for.
        self._closer = weakref.finalize(self, _release_later, shared)
        self._closer.atexit = False

    def __reduce__(self) -> tuple[Any, ...]:
        if not self._shared.read_only:
            raise FailedPrecondition(_ONE_PROCESS)
        return InProcess, (self._shared.path, True)

    def stream(self, rpc: Rpc) -> Iterator[Any]:
        self._check_open()
        uninterrupted.finish_interrupted()
        return backup_parts(self.engine, rpc.request)

    def call(self, rpc: Rpc) -> Any:
        if self._shared.in_parent or not self._closer.alive:
            self._check_open()
        timeout = rpc.timeout
        deadline = math.inf if timeout is None else time.monotonic() + check_timeout(timeout)
        method = METHODS[rpc.method]
        request: Any = rpc.request
        if isinstance(request, bytes):
            request = method.request.FromString(request)
        # A wait takes the locks that writers need. A read changes nothing, and may stop anywhere.
        if method.writes or method.pool == "wait":
            if self._shared.read_only:
                refuse(method.name)
            return uninterrupted.run(partial(self._run, method, request, deadline))
        uninterrupted.finish_interrupted()
        return self._run(method, request, deadline)

    def _check_open(self) -> None:
        if not self._closer.alive:
            raise FailedPrecondition("the client is closed")
        if self._shared.in_parent:
            uninterrupted.run(self._shared.take_over)

    def _run(self, method: Method, request: Any, deadline: float) -> Any:
        with workers.Allowance(deadline):
            return method.run(self._shared.engine, request)

    def close(self) -> None:
        uninterrupted.run(self._disconnect)

    def _disconnect(self) -> None:
        if self._closer.detach():
            self._shared.release()


_ONE_PROCESS = (
    "a client from nearkin.open belongs to the process that opened it, unless it is read-only; "
    "other processes can pass read_only=True, or call `nearkin serve` with nearkin.Client"
)
#: By directory, and by whether it is open only for reading.
_open: dict[tuple[Path, bool], _Shared] = {}
_lock = threading.RLock()


def _release_later(shared: _Shared) -> None:
    threading.Thread(target=shared.release, name="nearkin-close", daemon=True).start()


@atexit.register
def _close_all() -> None:
    uninterrupted.finish_interrupted()
    with _lock:
        for shared in list(_open.values()):
            shared.release(everyone=True)


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()
    for key, shared in list(_open.items()):
        shared.in_parent = True
        if not shared.read_only:
            _inherited.append(_open.pop(key))


# Collecting these would release the parent's lock.
_inherited: list[_Shared] = []
os.register_at_fork(after_in_child=_after_fork)
