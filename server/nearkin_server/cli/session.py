"""What the commands that work through the SDK share: their options, and a client."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from nearkin.errors import InvalidArgument, NotFound
from nearkin.reports import Scoring
from nearkin_server.cli.output import Output
from nearkin_server.cli.tables.options import ReadOptions

if TYPE_CHECKING:
    import nearkin


def _option(help: str, *names: str, **options: Any) -> Any:
    return typer.Option(*names, help=help, rich_help_panel="Connection", **options)


CollectionOption = Annotated[
    str | None, typer.Option("--collection", "-c", help="Its name or alias, if there are several.")
]
CollectionArgument = Annotated[str | None, typer.Argument(help="In place of --collection.")]
Task = Annotated[
    Literal["classify", "regress"] | None, typer.Option(help="By default, judged by the labels.")
]
ScoringOption = Annotated[Scoring | None, typer.Option(help="By default, accuracy or r2.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Where = Annotated[
    str | None, typer.Option(help="A filter, such as \"price < 50 and brand == 'a'\".")
]


class Session:
    """The parameters of `__init__` become options of each command."""

    def __init__(
        self,
        server: Annotated[
            str | None,
            _option(
                "HOST:PORT for gRPC, or an http:// or https:// URL; several with commas.",
                show_default="localhost:7464",
                envvar="NEARKIN_SERVER",
            ),
        ] = None,
        data: Annotated[Path | None, _option("A data directory, in place of a server.")] = None,
        api_key: Annotated[str | None, _option("Its API key.", envvar="NEARKIN_API_KEY")] = None,
        tls: Annotated[bool, _option("Connect with TLS.", "--tls")] = False,
        ca_cert: Annotated[Path | None, _option("Trust this authority, with TLS.")] = None,
        client_cert: Annotated[Path | None, _option("A certificate for mutual TLS.")] = None,
        client_key: Annotated[Path | None, _option("Its private key.")] = None,
        tls_name: Annotated[str | None, _option("The name on the server's certificate.")] = None,
        allow_plaintext_key: Annotated[
            bool, _option("Send the key to a remote host without TLS.", "--allow-plaintext-key")
        ] = False,
        json: Json = False,
    ) -> None:
        self.out = Output(json)
        #: Whether the command may make a new data directory.
        self.creates = False
        #: Whether a data directory is opened read-only.
        self.only_reads = False
        self._server, self._data = server, data
        self._access: dict[str, Any] = {
            "api_key": api_key,
            "tls": tls,
            "ca_cert": ca_cert,
            "client_cert": client_cert,
            "client_key": client_key,
            "tls_name": tls_name,
            "allow_plaintext_key": allow_plaintext_key,
        }

    @functools.cached_property
    def db(self) -> "nearkin.Client":
        import nearkin

        if self._data is None:
            return nearkin.Client((self._server or "localhost:7464").split(","), **self._access)
        if not (self.creates or (self._data / "FORMAT").exists()):
            raise NotFound(f"{self._data} is not a nearkin data directory")
        return nearkin.open(self._data, read_only=self.only_reads)

    def collection(self, name: str | None) -> "nearkin.Collection":
        if name is None:
            names = self.db.list_collections()
            if len(names) != 1:
                raise InvalidArgument(f"pass --collection; there are {names[:20] or 'none'}")
            [name] = names
        return self.db.collection(name)

    def close(self) -> None:
        if "db" in vars(self):
            self.db.close()


def connected(command: Callable[..., None], only_reads: bool) -> Callable[..., None]:
    """Replace a command's session, and any `ReadOptions`, with the options that make one."""
    own = inspect.signature(command).parameters
    groups = {
        name: p.annotation for name, p in own.items() if p.annotation in (Session, ReadOptions)
    }
    shared = {name: inspect.signature(group).parameters for name, group in groups.items()}

    @functools.wraps(command)
    def run(**options: Any) -> None:
        for name, group in groups.items():
            options[name] = group(**{option: options.pop(option) for option in shared[name]})
        options["session"].only_reads = only_reads
        try:
            command(**options)
        finally:
            options["session"].close()

    parameters = [parameter for name, parameter in own.items() if name not in groups]
    parameters += [parameter for group in shared.values() for parameter in group.values()]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run
