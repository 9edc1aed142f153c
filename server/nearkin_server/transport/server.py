"""Starting and stopping a server: gRPC, and HTTP beside it."""

import asyncio
import gc
import logging
import resource
import signal
import sys
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, closing, suppress
from typing import Any, NamedTuple

import grpc
import psutil
import pyarrow
from grpc_health.v1 import health, health_pb2_grpc
from grpc_reflection.v1alpha import reflection, reflection_pb2_grpc

from nearkin.core import limits
from nearkin.core.rpc import SERVICE
from nearkin.errors import FailedPrecondition, NearkinError
from nearkin_server.collection.engine import Engine
from nearkin_server.service.access import Keys, Listener
from nearkin_server.service.dispatch import Dispatcher
from nearkin_server.service.methods import Method
from nearkin_server.service.monitoring import Monitor
from nearkin_server.transport.grpc_service import FLUSH_SECONDS, Service, check_key, fail
from nearkin_server.transport.http_server import HttpServer

logger = logging.getLogger(__name__)

DRAIN_SECONDS = 20
_NO_LIMIT = 1 << 30

_OPTIONS = [
    ("grpc.max_receive_message_length", limits.MESSAGE_BYTES),
    ("grpc.keepalive_time_ms", 60_000),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.min_ping_interval_without_data_ms", 5000),
    # Calls wait inside grpcio until the event loop takes them. Past 1,000 calls or 30 s it would
    # turn them away as CANCELLED, which callers take for a broken connection and send again. Only
    # the dispatcher is to refuse calls, so these limits are put out of reach.
    ("grpc.server.max_pending_requests", _NO_LIMIT),
    ("grpc.server.max_pending_requests_hard_limit", _NO_LIMIT),
    ("grpc.server_max_unrequested_time_in_server", _NO_LIMIT),
    # What bounds that wait instead is HTTP/2's limit on the calls of one connection. The rest of a
    # flood stays with its sender, where it holds up nobody else. grpcio's "protection" would
    # reset some calls that keep to the limit.
    ("grpc.max_concurrent_streams", 2 * limits.QUEUED_CALLS),
    ("grpc.http.overload_protection", 0),
]


class Addresses(NamedTuple):
    """Where a running server can be called, in the forms that the SDK takes."""

    grpc: str
    http: str | None

    def __str__(self) -> str:
        return f"{self.grpc} and {self.http}" if self.http else self.grpc


@asynccontextmanager
async def serving(
    engine: Engine, listener: Listener, monitor: Monitor, node_methods: Sequence[Method] = ()
) -> AsyncIterator[Addresses]:
    """Serve inside the block, at the addresses that it is given, and drain at its end.

    A node of a cluster adds the methods that other nodes call.
    """
    listener.check()
    with closing(Dispatcher(engine, monitor)) as dispatcher:
        async with listening(dispatcher, listener, monitor, node_methods) as addresses:
            yield addresses


@asynccontextmanager
async def listening(
    dispatcher: Dispatcher, listener: Listener, monitor: Monitor, node_methods: Sequence[Method]
) -> AsyncIterator[Addresses]:
    """The ports of one process, which give their calls to a dispatcher until they are drained."""
    keys = Keys(listener)
    monitor.watch(node_methods)
    grpc_server = _GrpcServer(listener, Service(dispatcher, keys, monitor, node_methods), keys)
    http_server = HttpServer(listener, dispatcher, keys, monitor, node_methods)
    try:
        http_address = None if listener.http_port is None else http_server.start(listener.http_port)
        addresses = Addresses(await grpc_server.start(), http_address)
        monitor.engine = dispatcher.engine
        yield addresses
    finally:
        monitor.engine = None
        await asyncio.gather(grpc_server.stop(), http_server.stop(DRAIN_SECONDS, FLUSH_SECONDS))


async def serve_until_signalled(
    server: AbstractAsyncContextManager[Addresses], fields: dict[str, int]
) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with server as addresses:
        tune_process()
        logger.info("nearkin is ready on %s", addresses, extra={"fields": fields})
        await stop.wait()


def tune_process() -> None:
    """Settings that suit a process which does nothing but serve."""
    # By default a background thread may keep the interpreter from the event loop for 5 ms.
    sys.setswitchinterval(0.00005)
    pyarrow.array([0])  # It imports more at first use, which would stall a call.
    gc.freeze()  # a full collection would walk every imported module, and stall calls
    with suppress(ValueError):  # each collection holds three descriptors
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


class _GrpcServer:
    """The gRPC port, with the standard health and reflection services beside ours."""

    def __init__(self, listener: Listener, service: Service, keys: Keys) -> None:
        self._listener = listener
        self._service = service
        self._server = server = _new_server(listener)
        self._port: int | None = None
        if listener.native:
            server.add_registered_method_handlers(SERVICE.full_name, service.handlers)
        else:
            server.add_generic_rpc_handlers([service])
        self._health = health.aio.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        names = [SERVICE.full_name, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection_pb2_grpc.add_ServerReflectionServicer_to_server(_Reflection(names, keys), server)

    async def start(self) -> str:
        """Listen, and return the address."""
        listener, server = self._listener, self._server
        wanted, credentials = listener.address(listener.port), listener.credentials()
        await self._health.set(SERVICE.full_name, "SERVING")
        try:
            port = (
                server.add_secure_port(wanted, credentials)
                if credentials
                else server.add_insecure_port(wanted)
            )
            await server.start()
        except (RuntimeError, OSError):
            raise listener.in_use(listener.port) from None
        self._port = port
        return listener.address(port)

    async def stop(self) -> None:
        if self._port is None:
            return
        deadline = time.monotonic() + DRAIN_SECONDS
        await self._health.enter_graceful_shutdown()
        if self._listener.native and self._may_hold_a_backup():
            while self._has_clients() and time.monotonic() < deadline:
                await asyncio.sleep(0.05)
        grace = max(deadline - time.monotonic(), FLUSH_SECONDS)
        stopping = asyncio.create_task(self._server.stop(grace))
        with suppress(TimeoutError):
            await asyncio.wait_for(self._service.drain(), grace)
        # Left alone, grpcio waits for idle clients to acknowledge its goodbye.
        await self._server.stop(FLUSH_SECONDS)
        await stopping

    def _may_hold_a_backup(self) -> bool:
        """pygrpc-native buffers several parts for a slow reader, and drops them when it stops. It
        does not tell when they have been read, so only the reader's leaving shows that."""
        return time.monotonic() < self._service.backup_sent_at + DRAIN_SECONDS

    def _has_clients(self) -> bool:
        return any(
            own.status == psutil.CONN_ESTABLISHED and own.laddr.port == self._port
            for own in psutil.Process().net_connections("tcp")
        )


class _Reflection:
    """The standard reflection service, for callers that have a key."""

    def __init__(self, names: list[str], keys: Keys) -> None:
        self._open, self._keys = reflection.aio.ReflectionServicer(names), keys

    async def ServerReflectionInfo(self, requests: Any, context: Any) -> AsyncIterator[Any]:
        try:
            check_key(self._keys, context)
        except NearkinError as error:
            await fail(context, error)
        async for response in self._open.ServerReflectionInfo(requests, context):
            yield response


def _new_server(listener: Listener) -> Any:
    # By default grpcio shares its port, with a second server too.
    options = [*_OPTIONS, ("grpc.so_reuseport", int(listener.workers > 1))]
    if not listener.native:
        return grpc.aio.server(options=options)
    try:
        import pygrpc_native.aio
    except ImportError:
        raise FailedPrecondition('--native needs the "native" extra of nearkin') from None
    return pygrpc_native.aio.server(options=options)
