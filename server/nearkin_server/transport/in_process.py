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
from typing import Any, NoReturn

from nearkin.core.endpoint import check_timeout
from nearkin.core.rpc import Rpc
from nearkin.errors import FailedPrecondition, InvalidArgument
from nearkin_server import workers
from nearkin_server.collection.local import LocalEngine
from nearkin_server.service.methods import METHODS, Method, backup_parts
from nearkin_server.transport import uninterrupted


class _Shared:
    """An engine, and the number of clients that have it open."""

    def __init__(self, path: Path, temporary: bool) -> None:
        self.engine = LocalEngine(path)
        self.users = 0
        self.in_parent = False
        self._path = path
        self._temporary = temporary

    def release(self, everyone: bool = False) -> None:
        if self.in_parent:
            return
        with _lock:
            self.users = 0 if everyone else self.users - 1
            if self.users == 0 and _open.get(self._path) is self:
                del _open[self._path]
                self.engine.close()
                if self._temporary:
                    shutil.rmtree(self._path)


class InProcess:
    """One client's use of an engine in its own process. A read runs on the caller's thread.

    `nearkin.open` makes it, and any thread may use it. A request is used up by its call.
    """

    def __init__(self, path: str | os.PathLike[str] | None, read_only: bool = False) -> None:
        if read_only and path is None:
            raise InvalidArgument("read_only=True needs the path of a data directory")
        self._read_only = read_only
        uninterrupted.run(lambda: self._connect(path))

    def _connect(self, path: str | os.PathLike[str] | None) -> None:
        directory = Path(tempfile.mkdtemp(prefix="nearkin-") if path is None else path)
        directory = directory.expanduser().resolve()
        with _lock:
            if directory not in _open:
                _open[directory] = _Shared(directory, temporary=path is None)
            self._shared = shared = _open[directory]
            shared.users += 1
        self.engine = shared.engine
        # The collector may run on one of the engine's own threads, which closing waits for.
        self._closer = weakref.finalize(self, _release_later, shared)
        self._closer.atexit = False

    def __reduce__(self) -> NoReturn:
        raise FailedPrecondition(_ONE_PROCESS)

    def stream(self, rpc: Rpc) -> Iterator[Any]:
        uninterrupted.finish_interrupted()
        return backup_parts(self.engine, rpc.request)

    def call(self, rpc: Rpc) -> Any:
        if self._shared.in_parent:
            raise FailedPrecondition(_ONE_PROCESS)
        if not self._closer.alive:
            raise FailedPrecondition("the client is closed")
        timeout = rpc.timeout
        deadline = math.inf if timeout is None else time.monotonic() + check_timeout(timeout)
        method = METHODS[rpc.method]
        request: Any = rpc.request
        if isinstance(request, bytes):
            request = method.request.FromString(request)
        # A wait takes the locks that writers need. A read changes nothing, and may stop anywhere.
        if method.writes or method.pool == "wait":
            if self._read_only:
                raise FailedPrecondition(
                    f"{method.name} needs the writer, and this client was opened with "
                    "read_only=True; call the server or the process that writes"
                )
            return uninterrupted.run(partial(self._run, method, request, deadline))
        uninterrupted.finish_interrupted()
        return self._run(method, request, deadline)

    def _run(self, method: Method, request: Any, deadline: float) -> Any:
        with workers.Allowance(deadline):
            return method.run(self.engine, request)

    def close(self) -> None:
        uninterrupted.run(self._disconnect)

    def _disconnect(self) -> None:
        if self._closer.detach():
            self._shared.release()


_ONE_PROCESS = (
    "a client from nearkin.open belongs to the process that opened it; to share the data between "
    "processes, run `nearkin serve` and connect with nearkin.Client"
)
_open: dict[Path, _Shared] = {}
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
    for shared in _open.values():
        shared.in_parent = True
        _inherited.append(shared)
    _open.clear()


# Collecting these would close the parent's databases and release its lock.
_inherited: list[_Shared] = []
os.register_at_fork(after_in_child=_after_fork)
