"""The options that settle how a file is read. Each command that reads one has them all."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

import typer

Mark = Literal[".", ","]
DateOrder = Literal["dmy", "mdy"]
LabelCase = Literal["lower", "keep"]


def _option(help: str) -> Any:
    return typer.Option(help=help, rich_help_panel="Reading the file")


@dataclass(frozen=True)
class ReadOptions:
    """What the user has said about a file. None leaves a matter to the file itself."""

    header: Annotated[bool | None, _option("Whether the first row holds names.")] = None
    totals: Annotated[bool | None, _option("Whether the last row holds totals, to skip.")] = None
    decimal: Annotated[Mark | None, _option("The decimal mark.")] = None
    dates: Annotated[DateOrder | None, _option("Whether the day or the month is first.")] = None
    separator: Annotated[str | None, _option("One character, tab or space.")] = None
    quote: Annotated[
        Literal["double", "single", "none"] | None, _option("The quotes around cells.")
    ] = None
    encoding: Annotated[str, _option("Of a text file, such as cp1252 or utf-16.")] = "utf-8"
    table: Annotated[
        str | None, _option("The sheet, the member of a .zip, or the arrays, with commas.")
    ] = None
