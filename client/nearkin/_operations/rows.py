"""Operations that write and read rows."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from nearkin._operations.base import Handle, Operation
from nearkin._operations.cells import (
    cells_of_matches,
    cells_of_rows,
    check_not_a_column,
    is_same_for_all,
)
from nearkin._operations.collections import pin
from nearkin._operations.queries import field_names
from nearkin.core import limits, wire
from nearkin.core.arguments import flag, integer
from nearkin.core.columns import ID, as_ids, concatenate
from nearkin.core.columns.reading import check_ordered, is_lone
from nearkin.core.expressions import Filter
from nearkin.core.rpc import Rpc, request_id, split
from nearkin.core.schema import Batch
from nearkin.core.vector_input import as_matrix, is_one_vector
from nearkin.errors import InvalidArgument, NearkinError
from nearkin.results import Rows
from nearkin.v1 import rows_pb2 as pb

#: A list, a NumPy array, a tensor, or a frame or series of pandas, polars or Arrow.
ArrayLike = Any
Missing = Literal["error", "skip"]
#: A frame, a dict of columns, or a list of dicts.
Metadata = Any
#: True for all of the metadata.
Fields = Iterable[str] | bool

_IDS_PER_GET = 8192
_ALL = slice(None)


def upsert(
    self: Handle,
    ids: ArrayLike,
    vectors: ArrayLike,
    *,
    labels: ArrayLike | None = None,
    metadata: Metadata | None = None,
    replace: bool = False,
) -> Operation[None]:
    """Write rows under the given integer or string ids. If an id repeats, the last wins.

    Args:
        ids: One for each row. A ``uuid.UUID`` stands for its string.
        vectors: One vector, a matrix, or a table whose columns are matched to features by name.
        labels: One for each row, or a lone one for all of them.
        metadata: A frame, a list of dicts, or a dict that has for each field either one value for
            each row or a lone value for all of them. None clears a cell.
        replace: Clear the label and the fields that are not named here. Without it, a row that
            exists keeps them.
    """
    check_ordered(ids, "ids")
    id_column, matrix = as_ids(ids), as_matrix(vectors, "vectors")
    cells = cells_of_rows(id_column, labels, metadata, len(matrix.values), is_lone(ids))
    check_not_a_column(labels, matrix, cells)
    batch, keep = Batch(cells.columns, matrix), {} if replace else cells.unnamed
    yield from _write(
        self, "Upsert", pb.UpsertRequest, batch, keep, replace=flag("replace", replace)
    )


def add(
    self: Handle,
    vectors: ArrayLike,
    *,
    labels: ArrayLike | None = None,
    metadata: Metadata | None = None,
) -> Operation[NDArray[np.int64]]:
    """Write rows under unused integer ids, and return those. See ``upsert``."""
    matrix = as_matrix(vectors, "vectors")
    size = len(matrix.values)
    cells = cells_of_rows(None, labels, metadata, size, size == 1 and is_one_vector(vectors))
    check_not_a_column(labels, matrix, cells)
    responses = yield from _write(self, "Add", pb.AddRequest, Batch(cells.columns, matrix), {})
    return concatenate([wire.read_column(response.ids) for response in responses]).values


def update(
    self: Handle,
    ids: ArrayLike | None = None,
    *,
    where: Filter | None = None,
    labels: ArrayLike | None = None,
    metadata: Metadata | None = None,
    missing: Missing = "error",
) -> Operation[int]:
    """Change labels or metadata, and return the number of rows changed. No index is rebuilt.

    With ``ids``, the values are as for ``upsert``, and an unknown id raises ``NotFound`` unless
    ``missing="skip"``. With ``where``, each field has one value, for every row that matches.
    """
    if (ids is None) == (where is None):
        raise InvalidArgument("update needs ids or a filter, and takes only one of the two")
    options = {"missing": wire.MISSING.number(missing)}
    if where is not None:
        request = pb.UpdateRequest(collection=self.name, request_id=request_id())
        wire.write_filter(request.where, where)
        wire.write_columns(request.rows, cells_of_matches(labels, metadata))
        response: pb.UpdateResponse = yield Rpc("Update", request)
        return response.count
    if not is_same_for_all(labels, metadata):
        check_ordered(ids, "ids")
    id_column = as_ids(ids)
    columns, keep = cells_of_rows(id_column, labels, metadata, id_column.size, is_lone(ids))
    responses = yield from _write(self, "Update", pb.UpdateRequest, Batch(columns), keep, **options)
    return sum(response.count for response in responses)


def delete(
    self: Handle, ids: ArrayLike | None = None, *, where: Filter | None = None
) -> Operation[int]:
    """Remove the rows that have these ids and match this filter, and return their number.

    One of the two is required. Unknown ids are ignored.
    """

    batch = None if ids is None else Batch({ID: as_ids(ids)})

    def build(collection: str, run: slice) -> pb.DeleteRequest:
        request = pb.DeleteRequest(collection=collection, request_id=request_id())
        wire.write_filter(request.where, where)
        if batch:
            wire.write_column(request.ids, batch.columns[ID].take(run))
        return request

    if batch is None:
        responses = [(yield Rpc("Delete", build(self.name, _ALL)))]
    else:
        responses = yield from _in_parts(self, "Delete", build, batch)
    return sum(response.count for response in responses)


def get(
    self: Handle,
    ids: ArrayLike,
    *,
    fields: Fields = True,
    vectors: bool = True,
    missing: Missing = "error",
    timeout: float | None = None,
) -> Operation[Rows]:
    """Read rows in the order asked for.

    ``fields`` names the metadata to read, and ``vectors=False`` leaves the vectors out.
    An unknown id raises ``NotFound``, unless ``missing="skip"``.
    """
    wanted = as_ids(ids)
    collection, start = self.name, 0
    fields = field_names(fields)
    pages: list[Batch] = []
    while start < wanted.size or not pages:
        part = wanted.take(slice(start, start + _IDS_PER_GET))
        if part.type == "string":
            part = part.take(split(part.cell_bytes())[0])
        request = pb.GetRequest(
            collection=collection, missing=wire.MISSING.number(missing), packed=True
        )
        wire.write_column(request.ids, part)
        _select(request, fields, vectors)
        response = yield Rpc("Get", request, timeout, small=part.size <= 64)
        pages.append(wire.read_batch(response.rows))
        collection, start = response.uid, start + response.ids_read
    return Rows(Batch.join(pages))


def count(
    self: Handle, where: Filter | None = None, *, timeout: float | None = None
) -> Operation[int]:
    """The number of rows, or of those that match a filter."""
    request = pb.CountRequest(collection=self.name)
    wire.write_filter(request.where, where)
    response: pb.CountResponse = yield Rpc("Count", request, timeout, small=True)
    return response.count


def scan_request(
    self: Handle, where: Filter | None, page_size: int, fields: Fields = True, vectors: bool = True
) -> pb.ScanRequest:
    page_size = integer("page_size", page_size, limits.ROWS)
    request = pb.ScanRequest(collection=self.name, page_size=page_size, packed=True)
    wire.write_filter(request.where, where)
    _select(request, field_names(fields), vectors)
    return request


def next_page(self: Handle, request: pb.ScanRequest) -> Operation[Rows]:
    """Read a page, and move the request on to the next."""
    response = yield Rpc("Scan", request)
    request.page_token = response.next_page_token
    return Rows(wire.read_batch(response.rows))


def _select(request: Any, fields: tuple[str, ...] | Literal[True], vectors: bool) -> None:
    if fields is not True:
        request.fields.CopyFrom(pb.FieldNames(names=fields))
    if not flag("vectors", vectors):
        request.vectors = False


def _write(
    handle: Handle,
    method: str,
    request_type: Any,
    batch: Batch,
    keep: Mapping[str, NDArray[np.bool_]],
    **options: Any,
) -> Operation[list[Any]]:
    def build(collection: str, run: slice) -> Any:
        request = request_type(collection=collection, request_id=request_id(), **options)
        wire.write_batch(request.rows, batch if run is _ALL else batch.take(run))
        for name, mask in keep.items():
            wire.write_array(request.keep[name], mask[run])
        return request

    return _in_parts(handle, method, build, batch)


def _in_parts(
    handle: Handle, method: str, build: Callable[[str, slice], Any], batch: Batch
) -> Operation[list[Any]]:
    # One row cannot be split, so it is not measured.
    runs = [_ALL] if batch.check_sizes().size == 1 else split(batch.row_bytes())
    if len(runs) == 1:
        return [(yield Rpc(method, build(handle.name, _ALL)))]
    uid, schema = yield from pin(handle.name)
    schema.admit(batch)
    if batch.matrix:
        schema.points(batch.matrix, "vectors")
    responses = []
    for run in runs:
        try:
            responses.append((yield Rpc(method, build(uid, run))))
        except NearkinError as error:
            error.rows_stored = run.start
            error.args = (f"{error} (the first {run.start} of {batch.size} rows were stored)",)
            raise
    return responses
