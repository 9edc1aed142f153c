"""One node: the ordinary server, on a thread of a Ray actor."""

import asyncio
import logging
import os
import shutil
import tempfile
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import filelock
import ray
import uvloop

from nearkin.core.endpoint import Endpoint
from nearkin.errors import InvalidArgument
from nearkin_server import logs
from nearkin_server.cluster.engine import ClusterEngine
from nearkin_server.cluster.members import Members, open_store
from nearkin_server.cluster.node_service import NODE_METHODS
from nearkin_server.cluster.postgres import Postgres
from nearkin_server.memory import MemoryBudget
from nearkin_server.service.access import Listener
from nearkin_server.service.methods import Method
from nearkin_server.service.monitoring import Monitor
from nearkin_server.storage.files import make_directory
from nearkin_server.transport.processes.pool import serving_with_workers
from nearkin_server.transport.server import tune_process

logger = logging.getLogger(__name__)

# A worker only reads, and so holds a connection for no longer than one statement or two.
_WORKER_CONNECTIONS = 8


@dataclass(frozen=True)
class Plan:
    """How a cluster is set up. `nearkin cluster up` makes it, and Ray hands it to each node."""

    nodes: int
    dsn: str = field(repr=False)
    store: str = field(repr=False)
    #: Each node puts its own address in place of the host.
    listener: Listener
    #: The authority and the name that nodes check each other's certificates against.
    tls_ca: Path | None = None
    tls_name: str | None = None
    cache: Path | None = None
    memory: int | None = None
    metrics_port: int | None = None
    metrics_host: str = "127.0.0.1"

    def access(self) -> Endpoint:
        """How nodes call each other."""
        listener = self.listener
        if listener.read_only_keys and not listener.api_keys:
            raise InvalidArgument("nodes call each other with the first --api-key, so give one")
        return Endpoint.of(
            "localhost:0",
            api_key=next(iter(listener.api_keys), None),
            tls=bool(listener.tls_cert),
            ca_cert=self.tls_ca,
            client_cert=listener.tls_client_ca and listener.tls_cert,
            client_key=listener.tls_client_ca and listener.tls_key,
            tls_name=self.tls_name,
            use_proxy=False,
        )


def _open_follower(
    number: int, plan: Plan, cache: Path, stack: ExitStack, memory: MemoryBudget
) -> tuple[ClusterEngine, Sequence[Method]]:
    """The engine of one of a node's further workers."""
    database = stack.enter_context(closing(Postgres(plan.dsn, _WORKER_CONNECTIONS)))
    members, store = (
        Members(database, number, plan.nodes, plan.access()),
        open_store(database, plan.store),
    )
    engine = ClusterEngine(database, store, cache, members, memory, is_worker=True)
    return stack.enter_context(closing(engine)), NODE_METHODS


class Node:
    """The Ray actor. Its thread "nearkin-node" serves, and "nearkin-beat" says that it lives."""

    def __init__(self, number: int, plan: Plan) -> None:
        """It starts here, so that it serves again when Ray restarts it."""
        logs.configure(as_json=True)
        self._number, self._plan = number, plan
        self._address = Future[str]()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="nearkin-node", daemon=True)
        self._thread.start()

    def address(self) -> str:
        return self._address.result()

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join()

    def _run(self) -> None:
        while not self._stopping.is_set():
            try:
                with ExitStack() as stack:
                    self._serve(stack)
            except Exception as error:  # Ray may restart it while PostgreSQL is down
                logger.exception("the node cannot start, and will try again")
                if not self._address.done():
                    self._address.set_exception(error)
                self._stopping.wait(2)

    def _serve(self, stack: ExitStack) -> None:
        plan, monitor = self._plan, Monitor()
        host = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
        listener = replace(plan.listener, host=host)
        listener.check()
        if plan.metrics_port is not None:
            stack.enter_context(monitor.serving(plan.metrics_host, plan.metrics_port))
        database = stack.enter_context(closing(Postgres(plan.dsn)))
        members = Members(database, self._number, plan.nodes, plan.access())
        memory, cache = MemoryBudget(plan.memory, members.most_memory), self._new_cache(stack)
        engine = ClusterEngine(database, open_store(database, plan.store), cache, members, memory)
        stack.callback(engine.close)

        def beat() -> None:
            members.beat(memory.used)
            if not self._stopping.is_set():
                logger.error("another process has become node %d, so this one ends", self._number)
                os._exit(1)

        async def serve() -> None:
            follower = partial(_open_follower, self._number, plan, cache)
            server = serving_with_workers(engine, listener, monitor, follower, NODE_METHODS)
            async with server as addresses:
                tune_process()
                members.join(addresses.grpc, addresses.http)
                threading.Thread(target=beat, name="nearkin-beat", daemon=True).start()
                if not self._address.done():
                    self._address.set_result(addresses.grpc)
                await asyncio.to_thread(self._stopping.wait)

        uvloop.run(serve())

    def _new_cache(self, stack: ExitStack) -> Path:
        """A directory of this process's own. Those of dead processes are removed."""
        root = self._plan.cache or Path.home() / ".cache" / "nearkin" / "nodes"
        make_directory(root)
        with filelock.FileLock(root / "LOCK"):
            for other in root.glob("node-*"):
                with suppress(filelock.Timeout), filelock.FileLock(other / "LOCK", blocking=False):
                    shutil.rmtree(other)
            cache = Path(tempfile.mkdtemp(prefix="node-", dir=root))
            stack.callback(shutil.rmtree, cache, ignore_errors=True)
            stack.enter_context(filelock.FileLock(cache / "LOCK"))
        return cache
