"""`nearkin import` and `nearkin export`."""

from pathlib import Path
from typing import Annotated, Any, get_args

import typer

from nearkin.core.columns import ColumnType
from nearkin.core.limits import quoted
from nearkin.core.schema import IndexKind, MetricName
from nearkin.core.vectors import Dtype
from nearkin.errors import AlreadyExists, InvalidArgument, NotFound
from nearkin_server.cli.session import CollectionOption, ScoringOption, Session, Task, Where
from nearkin_server.cli.tables.options import LabelCase, ReadOptions

InputFile = Annotated[
    Path,
    typer.Argument(
        exists=True,
        help="A text table, JSON, Parquet (or a directory of it), Arrow, NumPy, HDF5, a "
        "spreadsheet, ARFF, .fvecs, word vectors or a Faiss index.",
    ),
]
Force = Annotated[bool, typer.Option("--force", help="Replace the file if it exists.")]


def _columns(help: str) -> Any:
    return typer.Option(help=f"{help} Repeat it, or use commas.")


def _types(pairs: list[str]) -> dict[str, Any]:
    known = [type for type in get_args(ColumnType) if type != "null"]
    for pair in pairs:
        if "=" not in pair or pair.rpartition("=")[2] not in known:
            raise InvalidArgument(
                f"--type takes COLUMN=TYPE, unlike {quoted(pair)}; the types are {', '.join(known)}"
            )
    return dict(pair.rsplit("=", 1) for pair in pairs)


def check_new(path: Path | None, force: bool) -> None:
    if path and path.exists() and not force:
        raise AlreadyExists(f"{path} exists; pass --force to replace it")
    if path and not path.parent.is_dir():
        raise NotFound(f"{path.parent} is not a directory")


def import_file(
    session: Session,
    reading: ReadOptions,
    file: InputFile,
    collection: Annotated[str, typer.Option("--collection", "-c", help="Made if it is missing.")],
    label: Annotated[str | None, typer.Option(help="The column of labels.")] = None,
    label_case: Annotated[
        LabelCase | None, typer.Option(help="Whether labels such as Yes and yes become one.")
    ] = None,
    id: Annotated[str | None, typer.Option(help="The column of ids; they replace rows.")] = None,
    features: Annotated[list[str] | None, _columns("In place of all numeric columns.")] = None,
    metadata: Annotated[list[str] | None, _columns("Numeric columns to keep as fields.")] = None,
    ignore: Annotated[list[str] | None, _columns("Columns to leave out.")] = None,
    types: Annotated[
        list[str] | None,
        typer.Option("--type", help="COLUMN=TYPE makes a column a field of that type; repeat it."),
    ] = None,
    append: Annotated[bool, typer.Option("--append", help="Add to existing rows.")] = False,
    scale: Annotated[bool, typer.Option("--scale", help="Standardise the features.")] = False,
    learn: Annotated[
        bool, typer.Option("--learn", help="Learn a space from the labels, and use every column.")
    ] = False,
    task: Task = None,
    scoring: ScoringOption = None,
    metric: MetricName | None = None,
    index: IndexKind | None = None,
    recall: Annotated[float | None, typer.Option(help="The recall target.")] = None,
    dtype: Dtype | None = None,
) -> None:
    """Load a file into a collection. All of it is checked before any of it is stored."""
    from nearkin_server.cli.importing import Import
    from nearkin_server.cli.tables.layout import ColumnOptions

    if (task or scoring) and not learn:
        raise InvalidArgument("--task and --scoring are for --learn")
    session.creates = True
    lists = features or (), metadata or (), ignore or ()
    options = ColumnOptions(id, label, *lists, _types(types or []), learn, label_case)
    settings = {"metric": metric, "index": index, "recall": recall, "dtype": dtype}
    stated = {name: value for name, value in settings.items() if value is not None}
    importing = Import(session.out, session.db, collection, file, reading, options, scale)
    importing.run(stated, append, {"task": task, "scoring": scoring})


def export(
    session: Session,
    file: Annotated[Path, typer.Argument(dir_okay=False, help="Its suffix sets the format.")],
    collection: CollectionOption = None,
    where: Where = None,
    force: Force = False,
) -> None:
    """Write a collection's rows to a file. Parquet and Arrow keep every value and type."""
    from nearkin_server.cli.exporting import export_rows
    from nearkin_server.cli.where import parse_where

    check_new(file, force)
    info = session.collection(collection).info()
    export_rows(session.out, session.db.collection(info.uid), info, file, parse_where(where))
