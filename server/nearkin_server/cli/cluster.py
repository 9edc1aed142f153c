"""`nearkin cluster`."""

from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from nearkin.errors import FailedPrecondition
from nearkin_server.cli import serve
from nearkin_server.cli.output import Output
from nearkin_server.cli.session import Json

app = typer.Typer(help="Run on several machines, with Ray and PostgreSQL.", no_args_is_help=True)

Ray = Annotated[str, typer.Option(help="The address of Ray's head.", envvar="NEARKIN_CLUSTER_RAY")]
Dsn = Annotated[str, typer.Option(help="PostgreSQL's DSN.", envvar="NEARKIN_CLUSTER_DSN")]


@app.callback()
def _needs_extra() -> None:
    if not (find_spec("ray") and find_spec("psycopg_pool")):
        raise FailedPrecondition('this needs the "cluster" extra of nearkin')


@app.command(context_settings={"auto_envvar_prefix": "NEARKIN_CLUSTER"})
def up(
    dsn: Dsn,
    store: Annotated[str, typer.Option(help="A directory that all hosts share, or an s3:// URL.")],
    nodes: Annotated[int, typer.Option(min=1, help="How many to run, one on each host.")],
    ray: Ray = "auto",
    cpus: Annotated[float, typer.Option(min=0.01, help="What each reserves from Ray.")] = 1,
    port: serve.Port = 7464,
    http_port: serve.HttpPort = None,
    workers: Annotated[
        int, typer.Option(min=1, max=serve.MOST_WORKERS, help="Processes on each node.")
    ] = 1,
    cache: Annotated[Path | None, typer.Option(help="A local directory on each host.")] = None,
    memory: serve.Memory = None,
    api_key: serve.ApiKeys = None,
    read_only_key: serve.ReadOnlyKeys = None,
    tls_cert: serve.TlsCert = None,
    tls_key: serve.TlsKey = None,
    tls_client_ca: serve.TlsClientCa = None,
    tls_ca: Annotated[Path | None, typer.Option(help="The authority behind --tls-cert.")] = None,
    tls_name: Annotated[str | None, typer.Option(help="The name on --tls-cert.")] = None,
    allow_no_auth: serve.AllowNoAuth = False,
    allow_no_tls: serve.AllowNoTls = False,
    metrics_port: serve.MetricsPort = None,
    metrics_host: serve.MetricsHost = "127.0.0.1",
    json: Json = False,
) -> None:
    """Start the nodes. They serve every collection that the database and the store hold."""
    from nearkin_server.cluster import control
    from nearkin_server.cluster.node import Plan
    from nearkin_server.service.access import Listener

    cert, key, client_ca, ca, cache = (
        path and path.absolute() for path in (tls_cert, tls_key, tls_client_ca, tls_ca, cache)
    )
    listener = Listener(
        port=port,
        http_port=http_port,
        workers=workers,
        tls_cert=cert,
        tls_key=key,
        tls_client_ca=client_ca,
        api_keys=api_key or (),
        read_only_keys=read_only_key or (),
        allow_no_auth=allow_no_auth,
        allow_no_tls=allow_no_tls,
    )
    store = store if "://" in store else str(Path(store).absolute())
    plan = Plan(
        nodes, dsn, store, listener, ca, tls_name, cache, memory, metrics_port, metrics_host
    )
    out = Output(json)
    with out.working("Starting"):
        addresses = control.up(ray, plan, cpus)
    out.result({"addresses": addresses}, f"nearkin is ready on {','.join(addresses)}")


@app.command()
def status(dsn: Dsn, json: Json = False) -> None:
    """List the nodes. The exit status is 1 unless all are alive."""
    from nearkin_server.cluster import control

    members = control.status(dsn)
    Output(json).table(["node", "address", "pid", "memory", "alive", "url"], members)
    if not members or not all(member.is_alive for member in members):
        raise typer.Exit(1)


@app.command()
def down(ray: Ray = "auto", json: Json = False) -> None:
    """Drain and stop the nodes. No data is removed."""
    from nearkin_server.cluster import control

    stopped = control.down(ray)
    Output(json).result({"stopped": stopped}, f"Stopped {stopped} nodes.")
