"""Commands on collections as wholes."""

import sys
from typing import Annotated

import typer

from nearkin.errors import DataLoss, FailedPrecondition, InvalidArgument
from nearkin_server.cli.session import CollectionArgument, CollectionOption, Session


def list_collections(session: Session) -> None:
    """List the collections."""
    rows: list[list[object]] = []
    for name in session.db.list_collections():
        try:
            info = session.db.collection(name).info()
        except DataLoss:
            rows.append([name, None, None, None, "damaged", None])
        else:
            aliases = list(info.aliases) if session.out.json else ", ".join(info.aliases)
            rows.append([name, info.rows, info.dim, info.metric, info.index, aliases])
    session.out.table(["name", "rows", "dim", "metric", "index", "aliases"], rows)


def info(
    session: Session, name: CollectionArgument = None, collection: CollectionOption = None
) -> None:
    """Show a collection's settings and state."""
    state = vars(session.collection(name or collection).info())
    if session.out.json:
        session.out.result(state | {"scale": state["scale"] and vars(state["scale"])})
        return
    state = state | {
        "scale": bool(state["scale"]),
        "columns": ", ".join(f"{name}: {type}" for name, type in state["columns"].items()),
        "aliases": ", ".join(state["aliases"]),
        "feature_names": ", ".join(state["feature_names"]),
    }
    session.out.table(["setting", "value"], state.items())


def drop(
    session: Session,
    name: CollectionArgument = None,
    collection: CollectionOption = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")] = False,
) -> None:
    """Remove a collection and its data."""
    if not (name := name or collection):
        raise InvalidArgument("name the collection to drop")
    if not yes and not sys.stdin.isatty():
        raise FailedPrecondition(f"dropping {name!r} cannot be undone; pass --yes")
    if not yes:
        typer.confirm(f"Drop {name!r} and all of its rows?", abort=True, err=True)
    session.db.drop_collection(name)
    session.out.result({"dropped": name}, f"Dropped {name!r}.")


def optimize(
    session: Session, name: CollectionArgument = None, collection: CollectionOption = None
) -> None:
    """Merge a collection, and keep the fastest index that meets its recall target."""
    handle = session.collection(name or collection)
    with session.out.working("Optimizing"):
        handle.optimize()
    state = handle.info()
    result = {"index": state.index, "index_reason": state.index_reason}
    session.out.result(result, f"The index is {state.index}: {state.index_reason}.")
