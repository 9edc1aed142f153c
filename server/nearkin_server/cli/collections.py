"""Commands on collections as wholes."""

import sys
from typing import Annotated, Any

import typer

from nearkin.errors import DataLoss, FailedPrecondition, InvalidArgument
from nearkin.scale import Scale
from nearkin_server.cli.asking import read_ids
from nearkin_server.cli.session import CollectionArgument, CollectionOption, Session, Where
from nearkin_server.cli.where import parse_where

Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")]


def _repeated(metavar: str, help: str) -> Any:
    return typer.Option(metavar=metavar, help=f"{help} Repeat it for several.")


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
        session.out.result(state | {"scale": state["scale"] and _described(state["scale"])})
        return
    state = state | {
        "scale": bool(state["scale"]),
        "columns": ", ".join(f"{name}: {type}" for name, type in state["columns"].items()),
        "aliases": ", ".join(state["aliases"]),
        "feature_names": ", ".join(state["feature_names"]),
    }
    session.out.table(["setting", "value"], state.items())


def _described(scale: Scale) -> dict[str, Any]:
    return {
        "mean": scale.mean,
        "deviation": scale.deviation,
        "feature_names": scale.feature_names,
        "encodings": [encoding._asdict() for encoding in scale.encodings],
        "learned": bool(scale.map),
        "searched_dim": scale.searched_dim,
    }


def alter(
    session: Session,
    name: CollectionArgument = None,
    collection: CollectionOption = None,
    add: Annotated[list[str] | None, _repeated("FIELD=TYPE", "A new field.")] = None,
    drop: Annotated[list[str] | None, _repeated("FIELD", "Remove a field and its values.")] = None,
    rename: Annotated[list[str] | None, _repeated("OLD=NEW", "Rename a field.")] = None,
    retype: Annotated[
        list[str] | None, _repeated("FIELD=TYPE", "Convert a field's values.")
    ] = None,
    recall: Annotated[float | None, typer.Option(help="A new recall target.")] = None,
    index: Annotated[str | None, typer.Option(help="auto, flat, ivf, hnsw or kdtree.")] = None,
    yes: Yes = False,
) -> None:
    """Change a collection's fields, recall target or index, all at one moment."""
    handle = session.collection(name or collection)
    changes: dict[str, Any] = {
        "add": _split("--add", add),
        "drop": drop or [],
        "rename": _split("--rename", rename),
        "retype": _split("--retype", retype),
        "recall": recall,
        "index": index,
    }
    if drop:
        _confirm(f"dropping {', '.join(map(repr, drop))} from {handle.name!r}", yes)
    handle.alter(**changes)
    if index or recall is not None:
        with session.out.working("Indexing"):
            handle.wait_until_indexed()
    session.out.result({"altered": handle.name}, f"Altered {handle.name!r}.")


def rename(session: Session, name: str, new_name: str) -> None:
    """Give a collection another name. Its aliases follow it."""
    session.db.rename_collection(name, new_name)
    session.out.result({"renamed": name, "to": new_name}, f"Renamed {name!r} to {new_name!r}.")


def alias(
    session: Session,
    moves: Annotated[
        list[str] | None, typer.Argument(metavar="[ALIAS=COLLECTION]...", show_default=False)
    ] = None,
    remove: Annotated[list[str] | None, _repeated("ALIAS", "Remove an alias.")] = None,
) -> None:
    """Point aliases at collections, all at one moment, and list the aliases."""
    if changes := {**dict.fromkeys(remove or ()), **_split("an alias", moves)}:
        session.db.set_aliases(changes)
    session.out.table(["alias", "collection"], session.db.list_aliases().items())


def delete(
    session: Session,
    ids: Annotated[list[str] | None, typer.Argument(help="Their ids.", show_default=False)] = None,
    collection: CollectionOption = None,
    where: Where = None,
    yes: Yes = False,
) -> None:
    """Remove the rows that have these ids and match the filter."""
    handle, condition = session.collection(collection), parse_where(where)
    if not ids and condition is not None:
        _confirm(f"deleting {handle.count(condition):,} rows of {handle.name!r}", yes)
    wanted = read_ids(ids, handle.info().columns.get("id")) if ids else None
    count = handle.delete(wanted, where=condition)
    session.out.result({"deleted": count}, f"Deleted {count:,} rows.")


def drop(
    session: Session,
    name: CollectionArgument = None,
    collection: CollectionOption = None,
    yes: Yes = False,
) -> None:
    """Remove a collection and its data."""
    if not (name := name or collection):
        raise InvalidArgument("name the collection to drop")
    _confirm(f"dropping {name!r} and all of its rows", yes)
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


def _split(what: str, pairs: list[str] | None) -> dict[str, str]:
    result: dict[str, str] = {}
    for pair in pairs or ():
        name, equals, value = pair.rpartition("=")
        if not equals:
            raise InvalidArgument(f"{what} must have the form NAME=VALUE, but is {pair!r}")
        if result.setdefault(name, value) != value:
            raise InvalidArgument(f"{name!r} is given both {result[name]!r} and {value!r}")
    return result


def _confirm(action: str, yes: bool) -> None:
    if yes:
        return
    if not sys.stdin.isatty():
        raise FailedPrecondition(f"{action} cannot be undone; pass --yes")
    typer.confirm(f"Go on {action}?", abort=True, err=True)
