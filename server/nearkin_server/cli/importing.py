"""Importing a file, in passes: to learn its columns, to measure it, to check it, to store it."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

import nearkin
from nearkin.core.columns import ID, LABEL, Column
from nearkin.core.limits import quoted
from nearkin.core.schema import Batch, Schema, Settings
from nearkin.core.vectors import Floats, Matrix
from nearkin.errors import FailedPrecondition, InvalidArgument, NearkinError, NotFound
from nearkin_server.cli.output import Output
from nearkin_server.cli.tables import layout as layouts
from nearkin_server.cli.tables.convert import Converter, needs_float64
from nearkin_server.cli.tables.layout import ColumnOptions, listed
from nearkin_server.cli.tables.survey import Survey
from nearkin_server.cli.tables.table import Page, Table, bad_cell


class Import:
    """One run of `nearkin import`: a file, and the collection that it goes into."""

    def __init__(
        self,
        out: Output,
        db: nearkin.Client,
        name: str,
        table: Table,
        options: ColumnOptions,
        decimal: str | None,
    ) -> None:
        self._out, self._db, self._name, self._table = out, db, name, table
        try:
            self._info: nearkin.CollectionInfo | None = db.collection(name).info()
        except NotFound:
            self._info = None
        stored = self._info.columns if self._info else {}
        known = self._info.feature_names if self._info else ()
        pages = out.track("Reading", table.pages(), lambda page: len(page.rows))
        self._survey = survey = Survey(table, pages, decimal)
        if not survey.rows:
            raise InvalidArgument(f"{table.path.name} has no rows")
        fields = [field for field in stored if field not in (ID, LABEL)]
        self._layout = layout = layouts.for_import(table, survey, options, known, fields)
        self._converter = Converter(table, survey, layout, stored)
        self._names: tuple[str, ...] = tuple(table.hints.get("feature_names", ()))
        if table.is_named and "vector" not in map(survey.kinds.get, layout.features):
            spelling = {layouts.plain(name): name for name in known}
            self._names = tuple(
                own if own in known else spelling.get(layouts.plain(own), own)
                for own in layout.features
            )

    def run(self, stated: dict[str, Any], scale: bool, append: bool) -> None:
        info, cells = self._info, self._layout.cells
        if info and info.rows and not append and ID not in cells:
            raise FailedPrecondition(
                f"collection {quoted(self._name)} has {info.rows:,} rows; pass --append to add to "
                "them, or --id to replace rows by id"
            )
        if info and scale and not info.scale:
            raise FailedPrecondition("--scale is fixed at creation; import into a new collection")
        if info:
            schema, stated = schema_of(info), stated | {"dim": info.dim}
        else:
            stated = self._new_settings(stated, scale)
            schema = Schema(Settings(**stated))
        self._check(schema)
        collection = self._db.create_collection(
            info.name if info else self._name,
            **stated,
            exist_ok=bool(info),
        )
        self._store(self._db.collection(collection.info().uid))
        with self._out.working("Indexing"):
            collection.wait_until_indexed()
        self._report(schema.settings)

    def _pages(self, what: str) -> Iterator[Page]:
        pages = self._table.pages()
        return self._out.track(what, pages, lambda page: len(page.rows), self._survey.rows)

    def _new_settings(self, stated: dict[str, Any], scale: bool) -> dict[str, Any]:
        found: dict[str, Any] = {
            "metric": self._table.hints.get("metric", "l2"),
            "dtype": "float32",
        }

        def vectors() -> Iterator[Floats]:
            for page in self._pages("Measuring"):
                values = self._converter.vectors(page)
                found["dim"] = values.shape[1]
                if found["dtype"] == "float32" and needs_float64(values, self._table.is_text):
                    found["dtype"] = "float64"
                yield values

        if scale:
            found["scale"] = nearkin.Scale.fit_pages(vectors(), self._names)
        for _ in () if scale else vectors():
            if found["dtype"] == "float64" or "dtype" in stated:
                break
        if self._table.hints.get("dtype") == "float64":
            found["dtype"] = "float64"
        return found | stated

    def _batch(self, page: Page) -> Batch:
        return Batch(
            self._converter.cells(page), Matrix(self._converter.vectors(page), self._names)
        )

    def _check(self, schema: Schema) -> None:
        """Find whatever the server would refuse, and ids that repeat."""
        if ID not in self._layout.cells and schema.type_of(ID) == "string":
            raise InvalidArgument("the collection has text ids, so the import needs --id")
        keys, rows = [], []
        for page in self._pages("Checking"):
            batch = self._batch(page)
            assert batch.matrix
            try:
                schema = schema.admit(batch)[0]
                schema.points(batch.matrix, "the features")
            except InvalidArgument as error:
                raise in_file(error, self._table, page) from None
            if ids := batch.columns.get(ID):
                keys.append(_keys(ids))
                rows.append(page.rows)
        if keys:
            every = np.concatenate(keys)
            order = every.argsort(kind="stable")
            for place in np.flatnonzero(every[order[1:]] == every[order[:-1]])[:1]:
                first, second = np.concatenate(rows)[order[place : place + 2]]
                problem = f"it repeats the id of row {first}"
                raise bad_cell(self._table.path, second, self._layout.cells[ID], problem)

    def _store(self, collection: nearkin.Collection) -> None:
        stored = 0
        for page in self._pages("Storing"):
            batch = self._batch(page)
            assert batch.matrix
            cells: dict[str, Any] = dict(batch.columns)
            ids, labels = cells.pop(ID, None), cells.pop(LABEL, None)
            try:
                if ids is None:
                    collection.add(batch.matrix, labels=labels, metadata=cells)
                else:
                    collection.upsert(ids, batch.matrix, labels=labels, metadata=cells)
            except NearkinError as error:
                raise type(error)(f"{error}; {stored:,} rows of the file were stored") from None
            stored += batch.size

    def _report(self, settings: Settings) -> None:
        layout, rows = self._layout, self._survey.rows
        fields = [name for part, name in layout.cells.items() if part not in (ID, LABEL)]
        parts = {
            "features": layout.features,
            "label": [layout.cells[LABEL]] if LABEL in layout.cells else [],
            "id": [layout.cells[ID]] if ID in layout.cells else [],
            "metadata": fields,
            "ignored": layout.ignored,
        }
        notes = self._table.notes + ["Commas mark decimals."] * (self._survey.decimal == ",")
        scaled = ", scaled" if settings.scale else ""
        self._out.result(
            {"collection": self._name, "rows": rows, "dim": settings.dim, "dtype": settings.dtype}
            | {"columns": parts, "notes": notes},
            *notes,
            *(f"{part}: {listed(names)}" for part, names in parts.items() if names),
            f"Imported {rows:,} rows into {quoted(self._name)} "
            f"({settings.dim} dimensions, {settings.metric}, {settings.dtype}{scaled}).",
        )


def schema_of(info: nearkin.CollectionInfo) -> Schema:
    settings = Settings(info.dim, info.metric, dtype=info.dtype, scale=info.scale)
    return Schema(settings, info.columns, info.feature_names)


def in_file(error: InvalidArgument, table: Table, page: Page) -> InvalidArgument:
    """The error with the file's row number, in place of the page's."""
    message = re.sub(r"\brow (\d+)", lambda m: f"row {page.rows[int(m[1])]}", str(error), count=1)
    return InvalidArgument(f"{table.path.name}: {message}")


def _keys(ids: Column) -> NDArray[Any]:
    return ids.values if ids.type == "int" else np.fromiter(map(hash, ids.values), np.int64)
