"""The command's entry point."""

import gc
import sys
import warnings
from io import TextIOWrapper
from typing import Annotated, cast

import typer

from nearkin.core.version import __version__
from nearkin.errors import NearkinError
from nearkin_server import without_pandas
from nearkin_server.cli.commands import Commands
from nearkin_server.cli.output import printable

app = typer.Typer(
    cls=Commands,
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


def main() -> None:
    cast(TextIOWrapper, sys.stdout).reconfigure(errors="backslashreplace")
    warnings.formatwarning = lambda message, *_, **__: f"warning: {printable(str(message))}\n"
    without_pandas.hide()
    gc.freeze()  # Each collection would otherwise walk all that has been imported.
    try:
        app(prog_name="nearkin")
    except (NearkinError, OSError) as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        sys.exit(1)
    finally:
        gc.freeze()  # So would those that Python makes as it exits.


if __name__ == "__main__":
    main()
