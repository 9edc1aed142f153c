"""The table of commands. Running one imports and builds no other, so that it starts quickly."""

import functools
import importlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import typer
from typer.core import TyperGroup
from typer.main import get_group

from nearkin_server.cli.session import connected


class _Entry(NamedTuple):
    """Where in this package a command's function, or a group's `Typer`, is found."""

    module: str
    name: str
    #: With this, each option can also be set by a variable.
    variable_prefix: str | None = None
    #: With this, `--data` works beside a writer, and never upgrades or changes the directory.
    only_reads: bool = False


#: In the order of the help.
COMMANDS = {
    # Not plain NEARKIN_: Kubernetes sets NEARKIN_PORT itself.
    "serve": _Entry("serve", "serve", "NEARKIN_SERVE"),
    "demo": _Entry("demo", "demo"),
    "import": _Entry("files", "import_file"),
    "export": _Entry("files", "export", only_reads=True),
    "list": _Entry("collections", "list_collections", only_reads=True),
    "info": _Entry("collections", "info", only_reads=True),
    "alter": _Entry("collections", "alter"),
    "rename": _Entry("collections", "rename"),
    "alias": _Entry("collections", "alias"),
    "delete": _Entry("collections", "delete"),
    "drop": _Entry("collections", "drop"),
    "optimize": _Entry("collections", "optimize"),
    "search": _Entry("queries", "search", only_reads=True),
    "recommend": _Entry("queries", "recommend", only_reads=True),
    "classify": _Entry("queries", "classify", only_reads=True),
    "regress": _Entry("queries", "regress", only_reads=True),
    "evaluate": _Entry("reports", "evaluate"),
    "learn": _Entry("reports", "learn"),
    "audit": _Entry("reports", "audit", only_reads=True),
    "backup": _Entry("backups", "backup", only_reads=True),
    "restore": _Entry("backups", "restore"),
    "check": _Entry("backups", "check"),
    "cluster": _Entry("cluster", "app"),
}


def _load(name: str) -> Any:
    entry = COMMANDS[name]
    command = getattr(importlib.import_module(f"{__package__}.{entry.module}"), entry.name)
    app = typer.Typer(add_completion=False)
    if isinstance(command, typer.Typer):
        app.add_typer(command, name=name)
    else:
        takes_session = "session" in command.__annotations__
        settings = {"auto_envvar_prefix": entry.variable_prefix}
        app.command(name, context_settings=settings)(
            connected(command, entry.only_reads) if takes_session else command
        )
    return get_group(app).commands[name]


class _Loaded(Mapping[str, Any]):
    """Typer's commands by name, each of which is made when it is first asked for."""

    def __init__(self) -> None:
        self._load = functools.cache(_load)

    def __getitem__(self, name: str) -> Any:
        return self._load(name)

    def __iter__(self) -> Iterator[str]:
        return iter(COMMANDS)

    def __len__(self) -> int:
        return len(COMMANDS)


class Commands(TyperGroup):
    """The group that `nearkin` itself is."""

    def __init__(self, **settings: Any) -> None:
        settings["commands"] = _Loaded()
        super().__init__(**settings)
