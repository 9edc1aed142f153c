"""Importing a file, in passes: to learn its columns, to check it, and to store it."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray

import nearkin
from nearkin.core.columns import ID, LABEL, Column
from nearkin.core.limits import quoted
from nearkin.core.schema import Batch, MetricName, Schema, Settings
from nearkin.core.vectors import UINT8, Floats, Matrix, Numbers, default_dtype
from nearkin.encoding import Encoding
from nearkin.errors import (
    AlreadyExists,
    FailedPrecondition,
    InvalidArgument,
    NearkinError,
    NotFound,
)
from nearkin_server.cli.output import Output
from nearkin_server.cli.reports import learned
from nearkin_server.cli.tables import features
from nearkin_server.cli.tables import layout as layouts
from nearkin_server.cli.tables.convert import Converter
from nearkin_server.cli.tables.formats.source import Source
from nearkin_server.cli.tables.layout import ColumnOptions
from nearkin_server.cli.tables.options import ReadOptions
from nearkin_server.cli.tables.precision import needs_float64
from nearkin_server.cli.tables.readers import open_table
from nearkin_server.cli.tables.survey import Survey
from nearkin_server.cli.tables.table import Page, Table, bad_cell, listed

# A column with more distinct labels holds names, and keeping them all would take much memory.
_CLASSES_COMPARED = 100_000


class Import:
    """One run of `nearkin import`: a file, and the collection that it goes into."""

    def __init__(
        self,
        out: Output,
        db: nearkin.Client,
        name: str,
        path: Path,
        reading: ReadOptions,
        options: ColumnOptions,
        scales: bool,
    ) -> None:
        self._out, self._db, self._name = out, db, name
        try:
            self._info: nearkin.CollectionInfo | None = db.collection(name).info()
        except NotFound:
            self._info = None
        stored = self._info.columns if self._info else {}
        known = self._info.feature_names if self._info else ()
        if self._info and options.learns:
            raise AlreadyExists(f"{quoted(name)} exists, and --learn makes a new collection")
        scale = self._info.scale if self._info else None
        if scale and scale.fields and not options.features:
            options = replace(options, features=known)
        whole = frozenset({*stored, *options.names()})
        self._table = table = open_table(Source(path, reading, whole=whole))
        pages = out.track("Reading", table.pages(), lambda page: len(page.rows))
        self._survey = survey = Survey(table, pages, reading)
        fields = [field for field in stored if field not in (ID, LABEL)]
        layout = layouts.for_import(survey, options, known, fields)
        self._names = names = layouts.feature_names(survey, layout, known)
        if self._info:
            layout = features.for_scale(layout, names or known, scale)
        else:
            layout = features.for_new_scale(survey, layout, scales, options.learns)
        if layout.cell_types:
            self._names = names or known or tuple(layout.features)
        if options.learns and LABEL not in layout.cells:
            raise InvalidArgument("--learn needs labels; name their column with --label")
        self._layout, self._scales, self._learns = layout, scales, options.learns
        self._converter = Converter(survey, layout, stored)
        self._notes = survey.notes + self._converter.notes

    def run(self, stated: dict[str, Any], append: bool, learning: dict[str, Any]) -> None:
        """`learning` has the options of `Collection.learn`."""
        info, cells = self._info, self._layout.cells
        if info and info.rows and not append and ID not in cells:
            raise FailedPrecondition(
                f"collection {quoted(self._name)} has {info.rows:,} rows; pass --append to add to "
                "them, or --id to replace rows by id"
            )
        if info and self._scales and not info.scale:
            raise FailedPrecondition("--scale is fixed at creation; import into a new collection")
        pages = self._pages("Checking")
        if info:
            settings = self._check(schema_of(info), pages, may_widen=False)
            stated = stated | {"dim": info.dim}
        else:
            first, may_widen = next(pages), "dtype" not in stated
            stated = self._new_settings(stated, first)
            settings = self._check(Schema(Settings(**stated)), chain([first], pages), may_widen)
            stated["dtype"] = settings.dtype
        if self._learns:
            self._learn(stated, settings, learning)
            return
        collection = self._db.create_collection(
            info.name if info else self._name,
            **stated,
            exist_ok=bool(info),
        )
        self._store(self._db.collection(collection.info().uid), settings)
        with self._out.working("Indexing"):
            collection.wait_until_indexed()
        self._report(settings, {})

    def _learn(self, stated: dict[str, Any], settings: Settings, options: dict[str, Any]) -> None:
        """The rows pass through a collection of their own, which replaces one that a kill left."""
        db, interim = self._db, f"{self._name[:200]} (being imported)"
        with suppress(NotFound):
            db.drop_collection(interim)
        source = db.create_collection(interim, **stated)
        try:
            self._store(source, settings)
            result, lines = learned(self._out, source, self._name, options)
        finally:
            with suppress(NearkinError):
                db.drop_collection(interim)
        self._report(settings, {"learning": result}, *lines)

    def _pages(self, what: str) -> Iterator[Page]:
        pages = self._survey.pages()
        return self._out.track(what, pages, lambda page: len(page.rows), self._survey.rows)

    def _new_settings(self, stated: dict[str, Any], first: Page) -> dict[str, Any]:
        hints = self._table.hints
        metric = stated.get("metric") or hints.get("metric", "l2")
        if metric not in get_args(MetricName):
            raise InvalidArgument(
                f"{self._table.path.name} is meant for the metric {quoted(metric)}, which nearkin "
                "lacks; choose another with --metric"
            )
        if self._layout.cell_types:
            tables = (self._converter.table(page, self._names) for page in self._survey.pages())
            scale = nearkin.Scale.fit_pages(tables)
            pairs = zip(self._names, scale.encodings, strict=True)
            if unused := [name for name, own in pairs if not own.is_used]:
                self._notes.append(f"No distance depends on {listed(unused)}: few values repeat.")
            found = {"dim": len(self._names), "metric": metric, "dtype": "float64", "scale": scale}
            return found | stated
        values = self._converter.vectors(first)
        found = {"dim": values.shape[1], "metric": metric, "dtype": default_dtype(metric)}
        if metric != "hamming":
            found["dtype"] = hints.get("dtype", found["dtype"])
        elif len(self._layout.features) == 1 and (values > 1).mean() > 0.5:
            self._notes.append("Each number of a vector is taken for a byte of eight bits.")
            found["dim"] = 8 * values.shape[1]
        if self._layout.takes_gaps:
            vectors = map(self._converter.vectors, self._survey.pages())
            scale = nearkin.Scale.fit_pages(vectors, self._names)
            if self._learns and scale.is_plain:  # Queries may have gaps where this file has none.
                floats = [Encoding("float")] * len(scale.mean)
                scale = nearkin.Scale(scale.mean, scale.deviation, self._names, floats)
            found["scale"] = scale
        return found | stated

    def _batch(self, page: Page, settings: Settings) -> Batch:
        if self._layout.cell_types:
            return Batch(self._converter.cells(page), self._converter.table(page, self._names))
        values = as_given(self._converter.vectors(page), settings)
        return Batch(self._converter.cells(page), Matrix(values, self._names))

    def _check(self, schema: Schema, pages: Iterator[Page], may_widen: bool) -> Settings:
        """Find whatever the server would refuse, and ids that repeat.

        If `may_widen`, the settings come back with float64 where float32 would lose something.
        """
        if ID not in self._layout.cells and schema.type_of(ID) == "string":
            raise InvalidArgument("the collection has text ids, so the import needs --id")
        keys, rows, classes = [], [], set[str]()
        for page in pages:
            batch = self._batch(page, schema.settings)
            assert batch.matrix
            is_narrow = may_widen and schema.settings.dtype == "float32"
            if is_narrow and needs_float64(batch.matrix.values, self._converter.is_written):
                schema = replace(schema, settings=replace(schema.settings, dtype="float64"))
            try:
                schema = schema.admit(schema.with_table(batch))[0]
                schema.points(batch.matrix, "the features")
            except InvalidArgument as error:
                raise in_file(error, self._table, page) from None
            if ids := batch.columns.get(ID):
                keys.append(_keys(ids))
                rows.append(page.rows)
            labels = batch.columns.get(LABEL)
            if labels and labels.type == "string" and len(classes) < _CLASSES_COMPARED:
                classes.update(labels.filled)
        if not self._layout.label_case:
            self._check_case(classes)
        if keys:
            every = np.concatenate(keys)
            order = every.argsort(kind="stable")
            for place in np.flatnonzero(every[order[1:]] == every[order[:-1]])[:1]:
                first, second = np.concatenate(rows)[order[place : place + 2]]
                problem = f"it repeats the id of row {first}"
                raise bad_cell(self._table.path, second, self._layout.cells[ID], problem)
        return schema.settings

    def _check_case(self, classes: set[str]) -> None:
        """Yes and yes are mostly one class, but A and a may well be two."""
        spellings: dict[str, list[str]] = {}
        for label in sorted(classes):
            spellings.setdefault(label.lower(), []).append(label)
        if alike := next((own for own in spellings.values() if len(own) > 1), None):
            doubt = (
                f"labels {listed(alike)} differ only in case; pass --label-case lower to make "
                "them one class, or --label-case keep"
            )
            if self._learns:  # A space that is fitted to the wrong classes is of no use.
                raise InvalidArgument(f"{self._table.path.name}: the {doubt}")
            self._notes.append(f"The {doubt}.")

    def _store(self, collection: nearkin.Collection, settings: Settings) -> None:
        stored = 0
        for page in self._pages("Storing"):
            batch = self._batch(page, settings)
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

    def _report(self, settings: Settings, more: dict[str, Any], *more_lines: str) -> None:
        layout, rows, types = self._layout, self._survey.rows, self._converter.types
        fields = {
            name: types[part] for part, name in layout.cells.items() if part not in (ID, LABEL)
        }
        parts = {
            "features": layout.features,
            "label": [layout.cells[LABEL]] if LABEL in layout.cells else [],
            "id": [layout.cells[ID]] if ID in layout.cells else [],
            "metadata": list(fields),
            "ignored": layout.ignored,
        }
        lines = {part: listed(names) for part, names in parts.items() if names}
        if fields:
            lines["metadata"] = ", ".join(f"{quoted(name)} ({own})" for name, own in fields.items())
        scaled = ", scaled" if settings.scale else ""
        self._out.result(
            {"collection": self._name, "rows": rows, "dim": settings.dim, "dtype": settings.dtype}
            | {"columns": parts, "types": fields, "notes": self._notes}
            | more,
            *self._notes,
            *(f"{part}: {line}" for part, line in lines.items()),
            f"Imported {rows:,} rows into {quoted(self._name)} "
            f"({settings.dim} dimensions, {settings.metric}, {settings.dtype}{scaled}).",
            *more_lines,
        )


def schema_of(info: nearkin.CollectionInfo) -> Schema:
    settings = Settings(info.dim, info.metric, dtype=info.dtype, scale=info.scale)
    return Schema(settings, info.columns, info.feature_names, info.fields_declared)


def as_given(values: Floats, settings: Settings) -> Numbers:
    """A file's numbers as the SDK takes them, which for packed bits is as uint8."""
    if settings.metric != "hamming" or values.shape[1] == settings.dim or values.max() <= 1:
        return values
    packed = values.clip(0, 255).astype(UINT8)
    return packed if np.array_equal(packed, values) else values


def in_file(error: InvalidArgument, table: Table, page: Page) -> InvalidArgument:
    """The error with the file's row number, in place of the page's."""

    def renumbered(found: re.Match[str]) -> str:
        place = int(found[1])
        return f"row {page.rows[place]}" if place < len(page.rows) else found[0]

    message = re.sub(r"\brow (\d{1,9})\b", renumbered, str(error), count=1)
    return InvalidArgument(f"{table.path.name}: {message}")


def _keys(ids: Column) -> NDArray[Any]:
    return ids.values if ids.type == "int" else np.fromiter(map(hash, ids.values), np.int64)
