"""Reading vectors and ids from the command line, and laying answers out as rows."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

import nearkin
from nearkin.core.columns import ID, Column, ColumnType
from nearkin.core.limits import quoted
from nearkin.errors import InvalidArgument
from nearkin_server.cli.output import Output
from nearkin_server.cli.tables.spellings import vector_syntax

#: Columns or arrays of one length, by name.
Answers = dict[str, Any]


def read_vector(text: str) -> list[float]:
    try:
        return [float(number) for part in vector_syntax.split(text) for number in part.split()]
    except ValueError:
        raise InvalidArgument(f"{quoted(text)} is not a vector such as 1.5,2,3") from None


def read_ids(texts: list[str], type: ColumnType | None) -> list[int] | list[str]:
    if type != "int":
        return texts
    try:
        return [int(part) for text in texts for part in text.split(",")]
    except ValueError:
        raise InvalidArgument(f"the ids are integers, unlike {quoted(texts)}") from None


def flattened(queries: NDArray[Any] | None, hits: nearkin.Hits, is_boosted: bool) -> Answers:
    """One row for each neighbour."""
    columns = dict(hits._columns)
    answers: Answers = {} if queries is None else {"query": np.repeat(queries, hits.counts)}
    answers |= {ID: columns.pop(ID), "distance": hits._distances}
    if is_boosted:
        answers["score"] = hits._scores
    return answers | {f"{name}_" if name in answers else name: a for name, a in columns.items()}


def show(out: Output, pages: Iterator[Answers]) -> None:
    first = next(pages)
    columns = (map(_cells, page.values()) for page in chain([first], pages))
    out.table(list(first), chain.from_iterable(zip(*own, strict=True) for own in columns))


def _cells(cells: Column | NDArray[Any]) -> list[Any]:
    return cells.to_list() if isinstance(cells, Column) else list(cells.tolist())
