"""What a collection is: its settings, and the schema that writes add to."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin.core import limits
from nearkin.core.columns import (
    ID,
    LABEL,
    SCALAR_TYPES,
    Column,
    ColumnType,
    cast_column,
    check_cells,
    check_ids,
    join_columns,
    leaves_type_open,
    wider_type,
)
from nearkin.core.vector_input import as_numbers
from nearkin.core.vectors import (
    FLOAT32,
    Dtype,
    Matrix,
    Numbers,
    RowFormat,
    checked_lengths,
    feature_order,
    widened,
)
from nearkin.errors import InvalidArgument
from nearkin.scale import Scale

MetricName = Literal["l2", "l1", "cosine", "dot", "hamming"]
IndexKind = Literal["auto", "flat", "ivf", "hnsw", "kdtree"]


@dataclass(frozen=True)
class Settings:
    """How a collection stores and searches vectors. `alter` can replace `index` and `recall`."""

    dim: int
    metric: MetricName = "l2"
    index: IndexKind = "auto"
    recall: float = 0.95
    dtype: Dtype = "float32"
    scale: Scale | None = None
    shards: int = 1
    replicas: int = 1

    @cached_property
    def row_format(self) -> RowFormat:
        """That of the vectors as they were written."""
        return RowFormat.of(self.dim, self.dtype, self.metric)

    @cached_property
    def point_format(self) -> RowFormat:
        """That of the rows which are searched, `Points.values`."""
        if self.scale and not self.scale.is_plain:
            return RowFormat(self.scale.searched_dim, FLOAT32)
        return self.row_format

    @cached_property
    def widest_dim(self) -> int:
        """The larger of a row's dimensions and its point's, by which blocks of work are sized."""
        return max(self.dim, self.point_format.dim)

    @cached_property
    def table(self) -> Mapping[str, ColumnType]:
        """The fields that rows are encoded from, if they are a table with text or dates."""
        return self.scale.fields if self.scale else {}

    @cached_property
    def input_query_format(self) -> RowFormat:
        """That of queries before any scale."""
        return self.row_format.for_queries()

    @cached_property
    def query_format(self) -> RowFormat:
        """That of queries in the space that is searched."""
        return self.point_format.for_queries()


class Points(NamedTuple):
    """Checked vectors."""

    #: As written, at the collection's precision.
    vectors: Numbers
    #: In the space that is searched; but narrow rows get their scale only as they are read.
    values: Numbers
    #: The length of each in that space.
    lengths: NDArray[np.float64]


class Batch(NamedTuple):
    """Rows, as columns. The ids and the labels are among them, under their own names."""

    columns: Mapping[str, Column]
    matrix: Matrix | None = None

    @classmethod
    def join(cls, parts: Sequence["Batch"]) -> "Batch":
        matrices = [part.matrix.values for part in parts if part.matrix]
        matrix = Matrix(np.concatenate(matrices)) if matrices else None
        return cls(join_columns([part.columns for part in parts]), matrix)

    @property
    def size(self) -> int:
        return self.columns[ID].size if self.matrix is None else len(self.matrix.values)

    def take(self, rows: slice | NDArray[Any]) -> "Batch":
        matrix = self.matrix and self.matrix.take(rows)
        return Batch({name: column.take(rows) for name, column in self.columns.items()}, matrix)

    def row_bytes(self) -> NDArray[np.int64]:
        """An upper bound on each row's size in a message."""
        sizes = self.matrix.row_bytes() if self.matrix else np.zeros(self.size, np.int64)
        for column in self.columns.values():
            sizes += column.cell_bytes()
        return sizes

    def check_sizes(self) -> "Batch":
        basis = "ids" if self.matrix is None else "vectors"
        for name, column in self.columns.items():
            if column.size != self.size:
                raise InvalidArgument(
                    f"{describe(name)} has {column.size} rows, but {basis} has {self.size}"
                )
        return self


def describe(name: str) -> str:
    return {ID: "ids", LABEL: "labels"}.get(name) or f"metadata[{limits.quoted(name)}]"


def check_field_name(name: str) -> str:
    if name in (ID, LABEL):
        raise InvalidArgument(f"a metadata field cannot be named {name!r}; use {name}s=")
    return limits.check_name("a field's name", name)


def with_fields(
    types: Mapping[str, ColumnType], fields: Mapping[str, ColumnType]
) -> dict[str, ColumnType]:
    """The types of a collection's columns, once some new fields are declared."""
    limits.check("the number of fields", len({*types, *fields} - {ID, LABEL}), limits.FIELDS)
    for name, type in fields.items():
        if check_field_name(name) in types:
            raise InvalidArgument(f"there is a field named {name!r} already")
        if type == "null":
            raise InvalidArgument(f"the field {name!r} needs a type")
    return {**types, **fields}


def check_label_type(type: ColumnType) -> None:
    if type not in SCALAR_TYPES:
        raise InvalidArgument(f"labels must be numbers, text or booleans, not {type}s")


@dataclass(frozen=True)
class Schema:
    """A collection's settings and columns. A write that adds a column makes a new one."""

    settings: Settings
    #: A column that was not declared gets its type from the first value written to it.
    types: Mapping[str, ColumnType] = field(default_factory=dict)
    feature_names: tuple[str, ...] = ()
    #: Whether the fields were declared, so that only `alter` can add one.
    is_declared: bool = False
    #: The fields whose values have all come one row at a time. There ``["sale"]`` was read as a
    #: column of one text, though it may have been meant as a list, so they can still become lists.
    #: A field that has had only empty lists is among them.
    tentative: frozenset[str] = frozenset()

    @property
    def fields(self) -> list[str]:
        return [name for name in self.types if name not in (ID, LABEL)]

    def type_of(self, name: str) -> ColumnType:
        if name not in self.types and name not in (ID, LABEL):
            known = ", ".join(map(limits.quoted, [ID, LABEL, *sorted(self.fields)]))
            raise InvalidArgument(f"no field is named {limits.quoted(name)}; there are {known}")
        return self.types.get(name, "null")

    def points(self, matrix: Matrix, what: str) -> Points:
        """Check rows, and map them into the space that is searched."""
        points = self._mapped(matrix, self.settings.row_format, what)
        is_narrow = self.settings.point_format.is_narrow
        return points._replace(values=points.vectors) if is_narrow else points

    def queries(self, matrix: Matrix, what: str) -> Points:
        """As `points`, for queries, which keep float32 where rows are narrow."""
        return self._mapped(matrix, self.settings.input_query_format, what)

    def _mapped(self, matrix: Matrix, format: RowFormat, what: str) -> Points:
        settings, scale = self.settings, self.settings.scale
        if matrix.cells or (matrix.names and settings.table):
            matrix = scale.codes(matrix, what) if scale else as_numbers(matrix, False, what)
        vectors = format.conform(matrix, self.feature_names, what)
        if not scale:
            return Points(vectors, vectors, checked_lengths(vectors, settings.metric, what))
        values = scale.apply(widened(vectors))
        try:
            sizes = checked_lengths(values, settings.metric, f"{what}, once scaled")
        except InvalidArgument:
            # A fault in the vectors as they were given is named by its own column.
            given = np.where(np.isnan(vectors), 0, vectors) if scale.encodings else vectors
            checked_lengths(given, "l2", what)
            raise
        return Points(vectors, values, sizes)

    def with_table(self, batch: Batch) -> Batch:
        """The rows of a write, with a table's cells both among the columns and as the matrix.

        Vectors without names, as `get` and a backup give them, are made anew from the columns.
        """
        scale, matrix, fields = self.settings.scale, batch.matrix, self.settings.table
        if not (scale and matrix and fields and batch.size):
            return batch
        if not matrix.names:
            if not fields.keys() <= batch.check_sizes().columns.keys():
                raise InvalidArgument(
                    f"the collection is a table, so its rows need the named columns "
                    f"{limits.quoted(list(fields))}"
                )
            return batch._replace(matrix=Matrix.of_table({n: batch.columns[n] for n in fields}))
        self.check_not_features(batch.columns, "be metadata too")
        feature_order(matrix.names, self.feature_names, "vectors")
        return Batch({**batch.columns, **scale.cells(matrix, "vectors")}, matrix)

    def check_not_features(self, names: Iterable[str], deed: str) -> None:
        for name in self.settings.table.keys() & names:
            raise InvalidArgument(
                f"{limits.quoted(name)} is one of the table's features, so it cannot {deed}"
            )

    def ids(self, ids: Column, what: str = "ids") -> Column:
        """Check ids that are to be looked up."""
        stored = self.types.get(ID, "null")
        if check_ids(ids, what).size and stored not in ("null", ids.type):
            raise InvalidArgument(f"{what} are {ids.type}s, but this collection has {stored} ids")
        return ids

    def admit(self, batch: Batch) -> tuple["Schema", dict[str, Column]]:
        """Check the columns of a write: the schema after it, and the columns in their types.

        If a column has become wider, the server must still check that its stored values fit.
        """
        types, columns, tentative = dict(self.types), {}, self.tentative
        for name, column in batch.check_sizes().columns.items():
            if name == ID:
                self.ids(column)
            elif self.is_declared and name != LABEL and name not in types:
                raise InvalidArgument(
                    f"no field is named {limits.quoted(name)}, and the collection was created "
                    f"with fields=; add it with alter(add=...)"
                )
            columns[name] = column = self._fitted(name, column)
            stored, types[name] = types.get(name, "null"), column.type
            if name == LABEL:
                check_label_type(column.type)
            elif stored == "null" and leaves_type_open(column):
                tentative |= {name} - {ID}
            elif name in tentative and (stored != column.type or not leaves_type_open(column)):
                tentative -= {name}
        names = self.feature_names or (batch.matrix.names if batch.matrix else ())
        for name in () if self.feature_names else names:
            limits.check("the length of a feature's name", len(name), limits.NAME_LENGTH)
        if (types, names, tentative) == (self.types, self.feature_names, self.tentative):
            return self, columns
        schema = replace(self, types=types, feature_names=names, tentative=tentative)
        limits.check("the number of fields", len(schema.fields), limits.FIELDS)
        return schema, columns

    def may_widen(self, name: str, incoming: ColumnType) -> bool:
        """Whether a field can take this type, if values come that its own cannot hold.

        Labels never widen, since one stray fraction would turn every class into a number.
        """
        wider = wider_type(self.types.get(name, "null"), incoming, name in self.tentative)
        return wider is not None and name != LABEL

    def _fitted(self, name: str, column: Column) -> Column:
        """A column of a write, in the type that it will be stored in."""
        stored, what = self.types.get(name, "null"), describe(name)
        check_cells(column, what)
        if stored == "null" and column.has_value.any():
            return column
        try:
            return cast_column(column, stored, what)
        except InvalidArgument:
            if self.may_widen(name, column.type):
                wider = wider_type(stored, column.type, name in self.tentative)
                with suppress(InvalidArgument):  # The first error says more.
                    return cast_column(column, wider or stored, what)
            raise
