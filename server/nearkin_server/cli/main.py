"""The command's entry point."""

import sys

import typer

from nearkin.errors import NearkinError
from nearkin_server.cli import demo, serve

app = typer.Typer(
    help="A nearest-neighbour service.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
# Not plain NEARKIN_: Kubernetes sets NEARKIN_PORT itself.
app.command(context_settings={"auto_envvar_prefix": "NEARKIN_SERVE"})(serve.serve)
app.command()(demo.demo)


def main() -> None:
    try:
        app(prog_name="nearkin")
    except NearkinError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(1)


if __name__ == "__main__":
    main()
