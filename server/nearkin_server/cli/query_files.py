"""Reading queries from a file, and writing answers to one."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

import nearkin
from nearkin.core.columns import ID, LABEL, ColumnType, as_column
from nearkin.core.vectors import Matrix
from nearkin.errors import InvalidArgument
from nearkin_server.cli.asking import Answers
from nearkin_server.cli.importing import as_given, in_file, schema_of
from nearkin_server.cli.output import Output
from nearkin_server.cli.tables import features, layout, writers
from nearkin_server.cli.tables.convert import Converter
from nearkin_server.cli.tables.formats.source import Source
from nearkin_server.cli.tables.options import ReadOptions
from nearkin_server.cli.tables.readers import open_table
from nearkin_server.cli.tables.survey import Survey
from nearkin_server.cli.tables.table import Page, listed


@dataclass(frozen=True)
class QueryFile:
    """A file of queries and the options for reading it. It is asked a page at a time."""

    path: Path
    reading: ReadOptions
    id: str | None
    features: list[str] | None

    def ask(
        self,
        out: Output,
        info: nearkin.CollectionInfo,
        answer: Callable[[NDArray[Any], Matrix], Answers],
    ) -> Iterator[Answers]:
        """`answer` takes what names each query, its id or its number from 1, and its vector."""
        table = open_table(Source(self.path, self.reading, True, frozenset(info.columns)))
        survey = Survey(table, table.pages(), self.reading)
        scale, names = info.scale, list[str]()
        if scale and scale.fields:
            used = zip(scale.feature_names, scale.encodings, strict=True)
            names = [name for name, encoding in used if encoding.is_used]
        options = layout.ColumnOptions(self.id, features=self.features or names)
        fields = [name for name in info.columns if name not in (ID, LABEL)]
        columns = layout.for_queries(survey, options, info.feature_names, fields, info.dim)
        columns = features.for_scale(columns, names, scale)
        converter, schema = Converter(survey, columns, {}), schema_of(info)

        def queries() -> Iterator[tuple[Page, Matrix]]:
            if names:
                return ((page, converter.table(page, names)) for page in survey.pages())
            pairs: Any = ((page, converter.vectors(page)) for page in survey.pages())
            if columns.is_upright:
                pages, parts = zip(*pairs, strict=True)
                pairs = [(pages[0].first(1), np.concatenate(parts).T)]
            return ((page, Matrix(as_given(values, schema.settings))) for page, values in pairs)

        for page, matrix in queries():  # so that no answer comes before an error
            converter.cells(page)
            try:
                schema.queries(matrix, f"the features {listed(columns.features)}")
            except InvalidArgument as error:
                raise in_file(error, table, page) from None
        first = 1
        pages = out.track("Asking", queries(), lambda own: len(own[1].values), survey.rows)
        for page, matrix in pages:
            ids, numbers = converter.cells(page).get(ID), np.arange(len(matrix.values)) + first
            yield answer(ids.values if ids else numbers, matrix)
            first += len(numbers)


def write_answers(path: Path, pages: Iterator[Answers], types: dict[str, ColumnType]) -> None:
    """`types` has the columns that may have nulls."""
    first = next(pages)
    pages = chain([first], pages)
    types = {name: types.get(name) or as_column(cells, name).type for name, cells in first.items()}
    schema = pa.schema((name, writers.arrow_type(type)) for name, type in types.items())
    batches = (
        [writers.arrow_cells(as_column(page[name], name), own, name) for name, own in types.items()]
        for page in pages
    )
    writers.write(path, schema, (pa.record_batch(batch, schema=schema) for batch in batches))
