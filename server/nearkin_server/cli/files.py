"""`nearkin import` and `nearkin export`."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from nearkin.core.schema import IndexKind, MetricName
from nearkin.core.vectors import Dtype
from nearkin.errors import AlreadyExists, NotFound
from nearkin_server.cli.session import CollectionOption, Session, Where

InputFile = Annotated[
    Path,
    typer.Argument(
        exists=True,
        dir_okay=False,
        help="A .csv, .tsv, .parquet, .jsonl, .npy, .npz or .fvecs file.",
    ),
]
Header = Annotated[bool | None, typer.Option(help="Whether a CSV file's first row holds names.")]
Decimal = Annotated[Literal[".", ","] | None, typer.Option(help="A CSV file's decimal mark.")]
Force = Annotated[bool, typer.Option("--force", help="Replace the file if it exists.")]


def _columns(help: str) -> Any:
    return typer.Option(help=f"{help} Repeat it, or use commas.")


def check_new(path: Path | None, force: bool) -> None:
    if path and path.exists() and not force:
        raise AlreadyExists(f"{path} exists; pass --force to replace it")
    if path and not path.parent.is_dir():
        raise NotFound(f"{path.parent} is not a directory")


def import_file(
    session: Session,
    file: InputFile,
    collection: Annotated[str, typer.Option("--collection", "-c", help="Made if it is missing.")],
    label: Annotated[str | None, typer.Option(help="The column of labels.")] = None,
    id: Annotated[str | None, typer.Option(help="The column of ids; they replace rows.")] = None,
    features: Annotated[list[str] | None, _columns("In place of all numeric columns.")] = None,
    metadata: Annotated[list[str] | None, _columns("Numeric columns to keep as fields.")] = None,
    ignore: Annotated[list[str] | None, _columns("Columns to leave out.")] = None,
    append: Annotated[bool, typer.Option("--append", help="Add to existing rows.")] = False,
    scale: Annotated[bool, typer.Option("--scale", help="Standardise the features.")] = False,
    metric: MetricName | None = None,
    index: IndexKind | None = None,
    recall: Annotated[float | None, typer.Option(help="The recall target.")] = None,
    dtype: Dtype | None = None,
    header: Header = None,
    decimal: Decimal = None,
) -> None:
    """Load a file into a collection. All of it is checked before any of it is stored."""
    from nearkin_server.cli.importing import Import
    from nearkin_server.cli.tables.layout import ColumnOptions
    from nearkin_server.cli.tables.readers import open_table

    session.creates = True
    table = open_table(file, header)
    options = ColumnOptions(id, label, features or (), metadata or (), ignore or ())
    settings = {"metric": metric, "index": index, "recall": recall, "dtype": dtype}
    stated = {name: value for name, value in settings.items() if value is not None}
    Import(session.out, session.db, collection, table, options, decimal).run(stated, scale, append)


def export(
    session: Session,
    file: Annotated[Path, typer.Argument(dir_okay=False, help="Its suffix sets the format.")],
    collection: CollectionOption = None,
    where: Where = None,
    force: Force = False,
) -> None:
    """Write a collection's rows to a file. Parquet and JSON Lines keep every value."""
    from nearkin_server.cli.exporting import export_rows
    from nearkin_server.cli.where import parse_where

    check_new(file, force)
    info = session.collection(collection).info()
    export_rows(session.out, session.db.collection(info.uid), info, file, parse_where(where))
