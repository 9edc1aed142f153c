"""`nearkin backup`, `nearkin restore` and `nearkin check`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from nearkin.errors import AlreadyExists, InvalidArgument, NotFound
from nearkin_server.cli.files import Force, check_new
from nearkin_server.cli.output import Output
from nearkin_server.cli.session import Json, Session

Collections = Annotated[
    list[str] | None, typer.Option("--collection", "-c", help="Only this one; repeat it.")
]


def backup(
    session: Session,
    file: Annotated[Path, typer.Argument(dir_okay=False, help="The file to write.")],
    collections: Collections = None,
    force: Force = False,
) -> None:
    """Copy collections and their aliases to a file, while the server goes on working."""
    from nearkin_server.service import archive

    check_new(file, force)
    parts = archive.fetch(session.db, collections or [])
    archive.write(file, session.out.track("Copying", parts, archive.rows_in))
    _report(session.out, {state.name: state.rows for state in archive.verify(file)})


def restore(
    session: Session,
    file: Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="A backup.")],
    collections: Collections = None,
    rename: Annotated[str | None, typer.Option("--as", help="A new name for the one.")] = None,
    shards: Annotated[int | None, typer.Option(min=1, help="On a cluster.")] = None,
    replicas: Annotated[int | None, typer.Option(min=1, help="On a cluster.")] = None,
) -> None:
    """Verify a backup, and load it. Its collections appear together, and replace nothing."""
    from nearkin_server.service import archive

    session.creates = True
    with session.out.working("Verifying"):
        states = {state.name: state for state in archive.verify(file)}
    for name in set(collections or ()) - states.keys():
        raise NotFound(f"{file} has no collection {name!r}; it has {sorted(states)[:20]}")
    names = {name: rename or name for name in collections or states}
    if rename and len(names) != 1:
        raise InvalidArgument("--as needs one collection; pass --collection")
    aliases = [] if rename else [alias for name in names for alias in states[name].aliases]
    taken = {*session.db.list_collections(), *session.db.list_aliases()}
    for name in taken.intersection([*names.values(), *aliases]):
        raise AlreadyExists(f"{name!r} exists; remove it first, or restore with --as")
    total = sum(state.rows for state in states.values())
    parts = session.out.track("Restoring", archive.read(file), archive.rows_in, total)
    settings: dict[str, Any] = {"shards": shards, "replicas": replicas}
    archive.load(session.db, parts, names, settings)
    with session.out.working("Indexing"):
        for name in names.values():
            session.db.collection(name).wait_until_indexed()
    _report(session.out, {new: states[old].rows for old, new in names.items()})


def _report(out: Output, rows: dict[str, int]) -> None:
    out.table(["collection", "rows"], rows.items())


def check(
    data: Annotated[Path, typer.Option(help="A data directory; a server may be using it.")] = Path(
        "nearkin-data"
    ),
    json: Json = False,
) -> None:
    """Verify every checksum in a data directory. The exit status is 1 if data is damaged."""
    from nearkin_server.collection.check import check_directory

    out = Output(json)
    with out.working("Checking"):
        verdicts = check_directory(data)
    out.table(["collection", "rows", "state"], verdicts)
    if any(verdict.rows is None for verdict in verdicts):
        raise typer.Exit(1)
