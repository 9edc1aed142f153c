"""`nearkin serve`."""

import re
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from nearkin_server import allocators

MOST_WORKERS = 256


def _access(help: str, *names: str) -> Any:
    return typer.Option(*names, help=help, rich_help_panel="Access")


def _watching(help: str, **options: Any) -> Any:
    return typer.Option(help=help, rich_help_panel="Monitoring", **options)


def _size(text: str) -> int:
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?) ?([MGT])(i?)B?", text, re.IGNORECASE)):
        raise typer.BadParameter("write a size such as 512MiB or 8GB")
    base: int = 1024 if match[3] else 1000
    return max(int(float(match[1]) * base ** ("MGT".index(match[2].upper()) + 2)), 1)


Port = Annotated[int, typer.Option(min=0, max=65535, help="For gRPC; 0 takes a free one.")]
HttpPort = Annotated[
    int | None, typer.Option(min=0, max=65535, help="Serve HTTP here too, such as on 7465.")
]
Memory = Annotated[
    int | None,
    typer.Option(
        parser=_size,
        metavar="SIZE",
        help="Refuse writes above this, such as 8GiB.",
        show_default="80% of the cgroup's limit",
    ),
]
ApiKeys = Annotated[list[str] | None, _access("A read-write key. Best set by its variable.")]
ReadOnlyKeys = Annotated[list[str] | None, _access("A read-only key.")]
TlsCert = Annotated[Path | None, _access("The server's certificate chain, as PEM.")]
TlsKey = Annotated[Path | None, _access("Its private key.")]
TlsClientCa = Annotated[Path | None, _access("Demand client certificates from this authority.")]
AllowNoAuth = Annotated[bool, _access("Serve other machines without a key.", "--allow-no-auth")]
AllowNoTls = Annotated[bool, _access("Serve other machines without TLS.", "--allow-no-tls")]
MetricsPort = Annotated[
    int | None, _watching("Serve /metrics, /livez and /readyz here.", min=0, max=65535)
]
MetricsHost = Annotated[str, _watching("Their address. They need no key.")]


def serve(
    data: Annotated[Path, typer.Option(help="The data directory; made if it is missing.")] = Path(
        "nearkin-data"
    ),
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Port = 7464,
    http_port: HttpPort = None,
    workers: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=MOST_WORKERS,
            help="Processes that answer reads.",
            show_default="the cores less one, and at most one for each GiB of --memory",
        ),
    ] = None,
    memory: Memory = None,
    native: Annotated[
        bool, typer.Option("--native", help="Serve with pygrpc-native: faster unary calls.")
    ] = False,
    api_key: ApiKeys = None,
    read_only_key: ReadOnlyKeys = None,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
    tls_client_ca: TlsClientCa = None,
    allow_no_auth: AllowNoAuth = False,
    allow_no_tls: AllowNoTls = False,
    metrics_port: MetricsPort = None,
    metrics_host: MetricsHost = "127.0.0.1",
    log_format: Annotated[Literal["text", "json"], _watching("Of the log.")] = "text",
    slow_seconds: Annotated[float, _watching("Log calls that take longer.", min=0)] = 1.0,
) -> None:
    """Run the server."""
    allocators.share_heaps()

    import uvloop

    from nearkin_server import logs
    from nearkin_server.collection.local import LocalEngine
    from nearkin_server.memory import MemoryBudget
    from nearkin_server.service.access import Listener
    from nearkin_server.service.monitoring import Monitor
    from nearkin_server.transport.processes.pool import serving_with_workers
    from nearkin_server.transport.processes.setup import default_workers, follow_directory
    from nearkin_server.transport.server import serve_until_signalled
    from nearkin_server.workers import cores

    logs.configure(log_format == "json")
    path, budget = data.resolve(), MemoryBudget(memory)
    listener = Listener(
        host=host,
        port=port,
        http_port=http_port,
        native=native,
        workers=workers or default_workers(cores(), budget.limit),
        tls_cert=tls_cert,
        tls_key=tls_key,
        tls_client_ca=tls_client_ca,
        api_keys=api_key or (),
        read_only_keys=read_only_key or (),
        allow_no_auth=allow_no_auth,
        allow_no_tls=allow_no_tls,
    )
    listener.check()
    monitor, fields = Monitor(slow_seconds), {"workers": listener.workers}
    with ExitStack() as stack:
        if metrics_port is not None:  # first, so that a long start is seen to be alive
            fields["metrics_port"] = stack.enter_context(
                monitor.serving(metrics_host, metrics_port)
            )
        engine = stack.enter_context(closing(LocalEngine(path, budget)))
        server = serving_with_workers(engine, listener, monitor, partial(follow_directory, path))
        uvloop.run(serve_until_signalled(server, fields))
