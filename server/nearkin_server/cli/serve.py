"""`nearkin serve`."""

import logging
from pathlib import Path
from typing import Annotated

import typer


def serve(
    data: Annotated[Path, typer.Option(help="The data directory; made if it is missing.")] = Path(
        "nearkin-data"
    ),
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 7464,
    native: Annotated[
        bool, typer.Option(help="Serve with pygrpc-native: faster unary calls.")
    ] = False,
) -> None:
    """Run the server."""
    import uvloop

    from nearkin_server.engine.engine import LocalEngine
    from nearkin_server.rpc.server import Listener, serve_until_signalled

    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("nearkin_server").setLevel(logging.INFO)
    engine = LocalEngine(data.resolve())
    try:
        uvloop.run(serve_until_signalled(engine, Listener(host, port, native)))
    finally:
        engine.close()
