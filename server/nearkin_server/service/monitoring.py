"""Prometheus metrics and the probes beside them, and the line that a slow call logs."""

import logging
import socket
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple
from wsgiref.simple_server import WSGIRequestHandler, make_server

import grpc
import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.exposition import ThreadingWSGIServer

from nearkin.errors import FailedPrecondition, NearkinError
from nearkin_server.collection.engine import Engine
from nearkin_server.service.methods import METHODS, Method

logger = logging.getLogger(__name__)

_CODES = {status.value[0]: status.name for status in grpc.StatusCode}
_SECONDS = [factor * 10.0**power for power in range(-4, 2) for factor in (1, 2.5, 5)]
_GAUGES = {
    "rows": "Live rows.",
    "bytes": "The size of the files.",
    "segments": "Segments that a search visits.",
    "unindexed_rows": "Rows that no index covers.",
    "measured_recall": "Recall against exact search, of the worst kind of query.",
    "recall_sample": "The queries that it was measured on.",
    "background_error": "1 while background work fails.",
}


#: The values of counters and histograms: by metric, and by the name and labels of the sample.
Counts = Counter[tuple[str, str, tuple[tuple[str, str], ...]]]


class WorkerMetrics(NamedTuple):
    """What the further processes of a server add to the metrics of the first."""

    counts: Counts
    #: The processes that take calls, with the first.
    serving: int
    restarts: int


class Monitor:
    """Counts and times calls, and answers the scrapes and probes of one server."""

    def __init__(self, slow_seconds: float = 1) -> None:
        #: Set while the server takes calls.
        self.engine: Engine | None = None
        #: Set while it has several processes.
        self.workers: Callable[[], WorkerMetrics] | None = None
        self.slow_seconds = slow_seconds
        #: Calls are counted only if something will ask for the metrics.
        self.is_watched = False
        self._own = registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=registry)
        named: dict[str, Any] = {"namespace": "nearkin", "registry": registry}
        self._calls = prometheus.Counter("calls", "Calls by outcome.", ["method", "code"], **named)
        self._successes: dict[str, prometheus.Counter] = {}
        self._histogram = prometheus.Histogram(
            "call_seconds", "From arrival to answer.", ["method"], buckets=_SECONDS, **named
        )
        self._seconds: dict[str, prometheus.Histogram] = {}
        sizes = [2**power for power in range(9)]
        self._batches = prometheus.Histogram(
            "batch_calls", "Calls that one index call answers.", buckets=sizes, **named
        )
        self.queued = prometheus.Gauge("queued_calls", "Calls that wait or run.", **named)
        self.watch(METHODS.values())

    def watch(self, methods: Iterable[Method]) -> None:
        """Give each of these methods its series, which start at zero."""
        for method in methods:
            self._successes[method.name] = self._calls.labels(method.name, "OK")
            self._seconds[method.name] = self._histogram.labels(method.name)

    def answered(self, method: Method, request: Any, result: object, seconds: float) -> None:
        code = result.code if isinstance(result, NearkinError) else 0
        if self.is_watched:
            self._seconds[method.name].observe(seconds)
            if code:
                self.failed(method.name, code)
            else:
                self._successes[method.name].inc()
        if seconds > self.slow_seconds and not method.waits:
            collection = getattr(request, "collection", "")[:255]
            fields = {"method": method.name, "collection": collection, "code": _CODES[code]}
            logger.warning("slow call", extra={"fields": fields | {"seconds": round(seconds, 3)}})

    def failed(self, method: str, code: int) -> None:
        self._calls.labels(method, _CODES[code]).inc()

    def batched(self, calls: int) -> None:
        if self.is_watched:
            self._batches.observe(calls)

    def counts(self) -> Counts:
        """This process's, which add up with those of others."""
        return Counter(
            {
                (family.name, sample.name, tuple(sample.labels.items())): sample.value
                for family in self._own.collect()
                if family.type in ("counter", "histogram")
                for sample in family.samples
                if not sample.name.endswith("_created")
            }
        )

    def collect(self) -> Iterable[Any]:
        """What Prometheus asks of a collector."""
        ask_workers = self.workers
        workers = ask_workers() if ask_workers else WorkerMetrics(Counter(), bool(self.engine), 0)
        families = {family.name: family for family in self._own.collect()}
        counts = workers.counts.copy()
        for name, family in families.items():
            for place, sample in enumerate(family.samples):
                more = counts.pop((name, sample.name, tuple(sample.labels.items())), 0)
                family.samples[place] = sample._replace(value=sample.value + more)
        for (name, sample_name, labels), value in counts.items():
            families[name].add_sample(sample_name, dict(labels), value)
        return [
            *families.values(),
            GaugeMetricFamily("nearkin_workers", "Processes that take calls.", workers.serving),
            CounterMetricFamily("nearkin_worker_restarts", "Workers replaced.", workers.restarts),
            *self._engine_metrics(),
        ]

    def _engine_metrics(self) -> list[Any]:
        if not (engine := self.engine):
            return []
        gauges = {
            name: GaugeMetricFamily(f"nearkin_collection_{name}", help, labels=["collection"])
            for name, help in (_GAUGES | {"up": "0 if it cannot be served."}).items()
        }
        uids: Mapping[str, str] = {}
        with suppress(NearkinError):  # the other metrics matter most when this fails
            uids = engine.names().uids
        for name, uid in uids.items():
            try:
                status = vars(engine.collection(uid).status()) | {"up": 1}
                status["background_error"] = bool(status["background_error"])
            except NearkinError:
                status = {"up": 0}
            for gauge in gauges.keys() & status.keys():
                gauges[gauge].add_metric([name], status[gauge])
        memory = engine.memory
        return [
            *gauges.values(),
            GaugeMetricFamily("nearkin_memory_bytes", "Memory that counts.", memory.used()),
            GaugeMetricFamily("nearkin_memory_budget_bytes", "Writes stop here.", memory.limit),
        ]

    @contextmanager
    def serving(self, host: str, port: int) -> Iterator[int]:
        """Answer /metrics, /livez and /readyz over HTTP, on the port that this gives."""
        registry = prometheus.CollectorRegistry()
        registry.register(self)
        metrics = prometheus.make_wsgi_app(registry)

        def application(environment: Any, respond: Any) -> Any:
            path = environment["PATH_INFO"]
            if path == "/metrics":
                return metrics(environment, respond)
            readiness = "200 OK" if self.engine else "503 Service Unavailable"
            status = {"/livez": "200 OK", "/readyz": readiness}.get(path, "404 Not Found")
            respond(status, [("Content-Type", "text/plain")])
            return [status[4:].encode() + b"\n"]

        class Server(ThreadingWSGIServer):
            address_family = socket.AF_INET6 if ":" in host else socket.AF_INET

        try:
            server = make_server(host, port, application, Server, _Quiet)
        except OSError as error:
            raise FailedPrecondition(f"cannot serve metrics on {host}:{port}: {error}") from None
        self.is_watched = True
        threading.Thread(target=server.serve_forever, name="nearkin-metrics", daemon=True).start()
        with server:
            try:
                yield server.server_port
            finally:
                server.shutdown()


class _Quiet(WSGIRequestHandler):
    """Answers a scrape or a probe without logging it."""

    timeout = 10

    def log_message(self, *_: Any) -> None:
        pass
