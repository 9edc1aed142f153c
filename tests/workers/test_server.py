"""What holds for a server as a whole, however many processes it has."""

import asyncio
import json
import signal
import socket
import sys
from contextlib import ExitStack, closing
from functools import partial
from urllib.parse import urlsplit

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

import nearkin
from nearkin import FailedPrecondition, ResourceExhausted
from nearkin.core import limits
from nearkin.core.rpc import path
from nearkin.v1.collections_pb2 import CreateCollectionRequest
from nearkin_server.cli.launch import ServerProcess
from nearkin_server.collection.local import LocalEngine
from nearkin_server.memory import MemoryBudget, Reservation
from nearkin_server.service.access import Listener
from nearkin_server.service.monitoring import Monitor
from nearkin_server.transport.processes.board import Board
from nearkin_server.transport.processes.pool import serving_with_workers
from nearkin_server.transport.processes.setup import default_workers, follow_directory
from tests import support
from tests.transport.test_operations import fetch
from tests.workers.connections import client_of_each, processes_of

# The server, but with little patience for a worker that is silent.
IMPATIENT = """if True:
    from nearkin_server.cli.main import main
    from nearkin_server.transport.processes import pool
    pool._SILENT_SECONDS = 2
    main()"""


class Served:
    """A server of two processes, with a client of the writer and one of the worker."""

    def __init__(self, server, stack):
        self.server, self.ready = server, json.loads(server.lines[-1])
        clients = client_of_each(server, server.url).values()
        self.writer, self.worker = map(stack.enter_context, clients)

    def metrics(self):
        text = fetch(self.ready["metrics_port"], "/metrics")[1]
        return {
            (sample.name.removeprefix("nearkin_"), *sample.labels.values()): sample.value
            for family in text_string_to_metric_families(text)
            for sample in family.samples
        }


def serving(directory):
    flags = ["--workers", "2", "--http-port", "0", "--metrics-port", "0", "--log-format", "json"]
    command = [sys.executable, "-c", IMPATIENT]
    with ExitStack() as stack:
        server = ServerProcess(directory, *flags, command=command)
        yield Served(stack.enter_context(server), stack)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    yield from serving(tmp_path_factory.mktemp("workers"))


@pytest.fixture
def doomed(tmp_path):
    """A server for a test that ends some of its processes."""
    yield from serving(tmp_path)


def test_an_index_serves_on_a_worker_and_its_evidence_reaches_the_writer(served, rng):
    rows, _, queries = support.clustered(rng, 20_000, 32)
    shop = served.worker.create_collection("shop", 32, index="ivf")
    shop.add(rows)
    shop.wait_until_indexed()
    hits = shop.search(queries)
    assert "ivf" in hits.plan
    assert support.recall(hits.ids, support.fast_distances(queries, rows)) > 0.9

    def is_live():
        shop.search(queries)
        return served.writer.collection("shop").info().recall_is_live

    support.eventually(is_live, 20)


def test_metrics_and_the_budget_count_every_process(served):
    served.worker.create_collection("counted", 1)
    for db in (served.writer, served.worker):
        db.collection("counted").add([1])
        db.collection("counted").count()
        with pytest.raises(nearkin.NotFound):
            db.collection("absent").count()
    metrics = served.metrics()
    assert (
        metrics["calls_total", "OK", "Count"] == metrics["calls_total", "NOT_FOUND", "Count"] == 2
    )
    assert metrics["call_seconds_count", "Count"] == 4
    assert metrics["workers",] == 2

    def is_memory_of_both():
        sizes = [process.memory_info() for process in processes_of(served.server)]
        private = sum(size.rss - size.shared for size in sizes)
        return served.metrics()["memory_bytes",] == pytest.approx(private, rel=0.05)

    support.eventually(is_memory_of_both, 10)


def test_a_write_through_a_worker_is_counted_once_and_keeps_its_error(served):
    shop = served.worker.create_collection("once", 1)
    shop.upsert([1], [[1]])
    with pytest.raises(nearkin.InvalidArgument, match="dim"):
        shop.upsert([1], [[1, 2]])
    metrics = served.metrics()
    assert metrics["calls_total", "OK", "Upsert"] == 1


@pytest.mark.parametrize(("workers", "taken"), [(1, "grpc"), (1, "http"), (2, "grpc"), (2, "http")])
def test_a_second_server_cannot_take_either_port(served, tmp_path, workers, taken):
    port = served.server.port if taken == "grpc" else 0
    http_port = urlsplit(served.server.url).port if taken == "http" else 0
    listener = Listener(port=port, http_port=http_port, workers=workers)

    async def serve(engine):
        follower = partial(follow_directory, tmp_path)
        async with serving_with_workers(engine, listener, Monitor(), follower):
            pass

    with (
        closing(LocalEngine(tmp_path)) as engine,
        pytest.raises(FailedPrecondition, match="in use"),
    ):
        asyncio.run(serve(engine))


def test_a_worker_that_hangs_is_replaced_and_no_counter_falls(doomed):
    doomed.worker.list_collections()
    with pytest.raises(nearkin.NotFound):
        doomed.worker.collection("absent").get([1])
    assert doomed.metrics()["calls_total", "NOT_FOUND", "Get"] == 1
    _, worker = processes_of(doomed.server)
    worker.send_signal(signal.SIGSTOP)
    support.eventually(lambda: "takes calls again" in "".join(doomed.server.lines))
    assert not worker.is_running()
    metrics = doomed.metrics()
    assert (metrics["workers",], metrics["worker_restarts_total",]) == (2, 1)
    assert metrics["calls_total", "NOT_FOUND", "Get"] == 1


def test_sigterm_lets_a_write_that_has_reached_a_worker_end(doomed):
    server, url = doomed.server, urlsplit(doomed.server.url)
    _, worker = processes_of(server)
    body = CreateCollectionRequest(name="last", settings={"dim": 1}).SerializeToString()
    head = f"POST {path('CreateCollection')} HTTP/1.1\r\nHost: {url.netloc}\r\n"
    head += f"Content-Type: application/proto\r\nContent-Length: {len(body)}\r\n"

    def ports(status):
        sockets = worker.net_connections("tcp")
        return {(own.raddr or own.laddr).port for own in sockets if own.status == status}

    with ExitStack() as stack:
        for _ in range(50):
            caller = stack.enter_context(socket.create_connection((url.hostname, url.port), 30))
            caller.sendall(f"{head}Expect: 100-continue\r\n\r\n".encode())
            assert b" 100 " in caller.recv(1000)
            if caller.getsockname()[1] in ports(psutil.CONN_ESTABLISHED):
                break
            caller.close()
        server.process.terminate()
        support.eventually(lambda: url.port not in ports(psutil.CONN_LISTEN))
        caller.sendall(body)
        assert b" 200 " in caller.recv(1000)
    assert server.process.wait() == 0
    assert not worker.is_running()


def test_queue_limits_and_reserved_memory_are_shared_until_a_worker_ends():
    first = Board.create(2)
    with open(first.descriptor):  # noqa: PTH123
        second = Board(first.descriptor, 1)
    second.add("read", limits.QUEUED_CALLS - 1, limits.QUEUED_BYTES - 10)
    assert isinstance(first.admit("write", 11), ResourceExhausted)
    assert first.admit("read", 10) is None
    assert isinstance(second.admit("read", 0), ResourceExhausted)

    budgets = [MemoryBudget(2 * MemoryBudget().used() + (6 << 30)) for _ in range(2)]
    budgets[0].peers, budgets[1].peers = first, second
    budgets[1].reserve(held := Reservation(), 1 << 30)
    with pytest.raises(ResourceExhausted, match="memory budget"):
        budgets[0].reserve(Reservation(), 1 << 30)

    first.clear(1)
    budgets[0].reserve(held, 1 << 30)
    assert first.room("read") == limits.QUEUED_CALLS - 1


@pytest.mark.parametrize(
    ("cores", "gibibytes", "workers"), [(1, 64, 1), (2, 64, 1), (32, 64, 31), (32, 4, 4), (8, 0, 1)]
)
def test_the_default_suits_the_cores_and_the_memory(cores, gibibytes, workers):
    assert default_workers(cores, gibibytes << 30) == workers
