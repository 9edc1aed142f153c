"""Putting the queries of a file or of the command line to a collection, and giving the answers."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

import nearkin
from nearkin.core.columns import ID, ColumnType
from nearkin.core.limits import quoted
from nearkin.core.vectors import Floats, Matrix
from nearkin.errors import InvalidArgument
from nearkin_server.cli.importing import in_file, schema_of
from nearkin_server.cli.output import Output
from nearkin_server.cli.tables import layout, writers
from nearkin_server.cli.tables.convert import Converter
from nearkin_server.cli.tables.readers import open_table
from nearkin_server.cli.tables.survey import Survey
from nearkin_server.storage.arrow import ARROW_TYPES

#: Columns of one length, by name.
Answers = dict[str, Any]


@dataclass(frozen=True)
class QueryFile:
    """A file of queries and the options for reading it. It is asked a page at a time."""

    path: Path
    id: str | None
    header: bool | None
    decimal: str | None

    def ask(
        self,
        out: Output,
        info: nearkin.CollectionInfo,
        answer: Callable[[NDArray[Any], Floats], Answers],
    ) -> Iterator[Answers]:
        """`answer` takes what names each query, its id or its number from 1, and its vector."""
        table = open_table(self.path, self.header)
        survey = Survey(table, table.pages(), self.decimal)
        if not survey.rows:
            raise InvalidArgument(f"{self.path.name} has no rows")
        columns = layout.for_queries(table, survey, self.id, info.feature_names, info.dim)
        converter = Converter(table, survey, columns, {})
        schema = schema_of(info)
        for page in table.pages():  # so that no answer comes before an error
            converter.cells(page)
            vectors = converter.vectors(page)
            try:
                schema.points(Matrix(vectors), f"the features {layout.listed(columns.features)}")
            except InvalidArgument as error:
                raise in_file(error, table, page) from None
        first = 1
        for page in out.track("Asking", table.pages(), lambda page: len(page.rows), survey.rows):
            ids, numbers = converter.cells(page).get(ID), np.arange(len(page.rows)) + first
            yield answer(ids.values if ids else numbers, converter.vectors(page))
            first += len(page.rows)


def read_vector(text: str) -> list[float]:
    try:
        return [float(part) for part in text.strip("[] ").replace(",", " ").split()]
    except ValueError:
        raise InvalidArgument(f"{quoted(text)} is not a vector such as 1.5,2,3") from None


def read_ids(texts: list[str], type: ColumnType | None) -> list[int] | list[str]:
    if type != "int":
        return texts
    try:
        return [int(part) for text in texts for part in text.split(",")]
    except ValueError:
        raise InvalidArgument(f"the ids are integers, unlike {quoted(texts)}") from None


def flattened(queries: NDArray[Any] | None, hits: nearkin.Hits) -> Answers:
    """One row for each neighbour."""
    columns = {name: column.to_array() for name, column in hits._columns.items()}
    answers = {} if queries is None else {"query": np.repeat(queries, hits.counts)}
    answers |= {ID: columns.pop(ID), "distance": hits._distances}
    return answers | {f"{name}_" if name in answers else name: a for name, a in columns.items()}


def deliver(
    out: Output, pages: Iterator[Answers], path: Path | None, types: dict[str, ColumnType]
) -> None:
    """Print the answers, or write them to a file; `types` has the columns that may have nulls."""
    first = next(pages)
    pages = chain([first], pages)
    if path is None:
        columns = ([array.tolist() for array in page.values()] for page in pages)
        out.table(list(first), chain.from_iterable(zip(*own, strict=True) for own in columns))
        return
    schema = pa.schema(
        (name, ARROW_TYPES[types[name]] if name in types else pa.array(array).type)
        for name, array in first.items()
    )
    writers.write(path, schema, (pa.record_batch(page, schema=schema) for page in pages))
    out.result({"file": str(path)}, f"Wrote {path}.")
