"""From a file's pages to checked rows. A bad cell is named by its row and column."""

from collections.abc import Mapping, Sequence
from typing import cast

import numpy as np

from nearkin.core.columns import ID, LABEL, Column, ColumnType, objects, with_nulls
from nearkin.core.limits import quoted
from nearkin.core.vectors import Floats, Matrix
from nearkin.errors import InvalidArgument
from nearkin_server.cli.tables.cells import Cells
from nearkin_server.cli.tables.layout import Layout
from nearkin_server.cli.tables.survey import Contents, Survey
from nearkin_server.cli.tables.table import Page


class Converter:
    """Turns the pages of one surveyed file into vectors and typed columns."""

    def __init__(self, survey: Survey, layout: Layout, stored: Mapping[str, ColumnType]) -> None:
        """Cells are read as the types that the collection has `stored` so far."""
        self._survey, self._layout, table = survey, layout, survey.table
        #: Whether the features were written as digits, and not as the bits of floats.
        self.is_written = table.is_written or any(
            survey.columns[own].is_text for own in layout.features
        )
        #: What a user should know about the types.
        self.notes: list[str] = []
        self.types = {
            part: self._type_of(name, part, stored.get(part, "null"))
            for part, name in layout.cells.items()
        }
        as_text = {
            layout.cells[part] for part, type in self.types.items() if type in ("string", "json")
        }
        for name in [name for name, type in layout.cell_types.items() if type == "string"]:
            as_text.add(name)
            if (remark := survey.columns[name].remark) and not stored:
                self.notes.append(f"Column {quoted(name)} is taken for categories, since {remark}.")
        for name in [*layout.features, *layout.cells.values()]:
            if (doubt := survey.columns[name].doubt) and name not in as_text:
                raise InvalidArgument(f"{table.path.name}: {doubt}")

    def vectors(self, page: Page) -> Floats:
        names, takes_gaps = self._layout.features, self._layout.takes_gaps
        parts = [Cells(self._survey, page, name).features(takes_gaps) for name in names]
        return parts[0] if len(parts) == 1 else np.concatenate([part.T for part in parts]).T

    def table(self, page: Page, names: Sequence[str]) -> Matrix:
        """Features that include text or dates, under a collection's names for them."""
        columns = []
        for name, type in self._layout.cell_types.items():
            has_fractions = type == "int" and not self._survey.columns[name].is_whole
            columns.append(
                Cells(self._survey, page, name).column("float" if has_fractions else type)
            )
        return Matrix.of_table(dict(zip(names, columns, strict=True)))

    def cells(self, page: Page) -> dict[str, Column]:
        columns = {}
        for part, name in self._layout.cells.items():
            cells = Cells(self._survey, page, name)
            columns[part] = cells.column(self.types[part])
            if part == ID:
                cells.refuse(~columns[part].has_value, "but every row needs an id")
            elif part == LABEL and self._layout.label_case == "lower":
                columns[part] = _in_lower_case(columns[part])
        return columns

    def _type_of(self, name: str, part: str, stored: ColumnType) -> ColumnType:
        contents = self._survey.columns[name]
        if stated := self._layout.types.get(name):
            return stated
        is_key = part in (ID, LABEL)
        own = _key_type(name, part, contents) if is_key else _field_type(contents)
        # The collection decides whether a field can widen: to fractions, or to lists of integers.
        if stored != "null" and (is_key or (stored, own) != ("int", "float") or contents.is_whole):
            return own if (stored, own) == ("list", "int_list") else stored
        if recorded := self._survey.table.hints.get("columns", {}).get(name):
            return cast(ColumnType, recorded)
        if contents.kind == "null":
            self.notes.append(f"Column {quoted(name)} is empty.")
        elif contents.remark and own in ("string", "json") and part != ID:
            kept = "text" if own == "string" else "JSON"
            self.notes.append(f"Column {quoted(name)} is kept as {kept}, since {contents.remark}.")
        return own


def _in_lower_case(labels: Column) -> Column:
    if labels.type != "string":
        return labels
    return with_nulls("string", objects(map(str.lower, labels.filled)), labels.has_value)


def _key_type(name: str, part: str, contents: Contents) -> ColumnType:
    """The type of the ids or the labels, which name things, and so are kept as they are written."""
    kind = contents.kind
    if kind in ("vector", "list", "json", "unsupported") and not contents.is_text:
        raise InvalidArgument(f"column {quoted(name)} must hold single numbers or texts")
    if kind == "float" and contents.is_padded:
        return "string"
    if part == ID:
        # pandas writes integers as 12.0 once their column has had a gap.
        is_integer = kind == "int" or (kind == "float" and contents.is_whole)
        return "int" if is_integer and not contents.is_dressed else "string"
    if kind == "muddled" and contents.has_fractions:
        return "float"  # so that a bad cell is named, and does not turn numbers into classes
    if kind in ("null", "int", "float", "bool"):
        return kind
    return "string"


def _field_type(contents: Contents) -> ColumnType:
    kind = contents.kind
    if contents.lists and kind == "vector":
        if contents.is_declared_text or not (contents.lists.is_pure or contents.is_mixed):
            return "string"
        if contents.is_whole and contents.lists.is_pure:
            return "int_list"
        return "string" if contents.is_text else "json"
    if kind in ("string", "muddled") and contents.is_mixed:
        return "json"
    if kind in ("code", "muddled", "vector", "unsupported"):
        return "string"
    return "string" if kind == "float" and contents.is_padded else kind
