"""The command's entry point. Commands import what they need as they run, so that help is quick."""

import sys
import warnings
from io import TextIOWrapper
from typing import Annotated, cast

import typer

from nearkin.core.version import __version__
from nearkin.errors import NearkinError
from nearkin_server.cli import backups, cluster, collections, demo, files, queries, reports, serve
from nearkin_server.cli.output import printable
from nearkin_server.cli.session import connected

app = typer.Typer(
    help="A nearest-neighbour service.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"nearkin {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    pass


# Not plain NEARKIN_: Kubernetes sets NEARKIN_PORT itself.
app.command(context_settings={"auto_envvar_prefix": "NEARKIN_SERVE"})(serve.serve)
app.command()(demo.demo)
for name, command in {
    "import": files.import_file,
    "export": files.export,
    "list": collections.list_collections,
    "info": collections.info,
    "alter": collections.alter,
    "rename": collections.rename,
    "alias": collections.alias,
    "delete": collections.delete,
    "drop": collections.drop,
    "optimize": collections.optimize,
    "search": queries.search,
    "recommend": queries.recommend,
    "classify": queries.predictor("classify"),
    "regress": queries.predictor("regress"),
    "evaluate": reports.evaluate,
    "learn": reports.learn,
    "audit": reports.audit,
    "backup": backups.backup,
    "restore": backups.restore,
}.items():
    app.command(name)(connected(command))
app.command()(backups.check)
app.add_typer(cluster.app, name="cluster")


def main() -> None:
    cast(TextIOWrapper, sys.stdout).reconfigure(errors="backslashreplace")
    warnings.formatwarning = lambda message, *_, **__: f"warning: {printable(str(message))}\n"
    try:
        app(prog_name="nearkin")
    except (NearkinError, OSError) as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        sys.exit(1)


if __name__ == "__main__":
    main()
