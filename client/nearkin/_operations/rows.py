"""Operations that write and read rows."""

from collections.abc import Callable, Mapping
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from nearkin._operations.base import Handle, Operation
from nearkin._operations.collections import pin
from nearkin.core import limits, wire
from nearkin.core.arguments import integer, text
from nearkin.core.columns import ID, LABEL, Column, as_column, as_ids, concatenate, nulls
from nearkin.core.expressions import Filter
from nearkin.core.rpc import Rpc, request_id, split
from nearkin.core.schema import Batch, check_field_name, describe
from nearkin.core.vector_input import as_matrix
from nearkin.errors import InvalidArgument, NearkinError
from nearkin.results import Rows
from nearkin.v1 import rows_pb2 as pb

#: A list, a NumPy array, a pandas object or a PyTorch tensor.
ArrayLike = Any
Missing = Literal["error", "skip"]
Metadata = Mapping[str, ArrayLike]

_IDS_PER_GET = 8192


def upsert(
    self: Handle,
    ids: ArrayLike,
    vectors: ArrayLike,
    *,
    labels: ArrayLike | None = None,
    metadata: Metadata | None = None,
) -> Operation[None]:
    """Write rows under the given integer or string ids. If an id repeats, the last wins.

    ``metadata`` maps each field to one value for each row. A row that exists keeps the label
    and the fields that are not named here; None clears a cell.
    """
    batch = Batch({ID: as_ids(ids)} | _cells(labels, metadata), as_matrix(vectors, "vectors"))
    yield from _write(self, "Upsert", pb.UpsertRequest, batch)


def add(
    self: Handle,
    vectors: ArrayLike,
    *,
    labels: ArrayLike | None = None,
    metadata: Metadata | None = None,
) -> Operation[NDArray[np.int64]]:
    """Write rows under unused integer ids, and return those."""
    batch = Batch(_cells(labels, metadata), as_matrix(vectors, "vectors"))
    responses = yield from _write(self, "Add", pb.AddRequest, batch)
    return concatenate([wire.read_column(response.ids) for response in responses]).values


def update(
    self: Handle,
    ids: ArrayLike,
    *,
    labels: ArrayLike | None = None,
    metadata: Metadata | None = None,
    missing: Missing = "error",
) -> Operation[int]:
    """Change labels or metadata, and return the number of rows changed. No index is rebuilt.

    An unknown id raises ``NotFound``, unless ``missing="skip"``.
    """
    batch = Batch({ID: as_ids(ids)} | _cells(labels, metadata))
    options = {"missing": wire.MISSING.number(missing)}
    responses = yield from _write(self, "Update", pb.UpdateRequest, batch, **options)
    return sum(response.count for response in responses)


def delete(
    self: Handle, ids: ArrayLike | None = None, *, where: Filter | None = None
) -> Operation[int]:
    """Remove the rows that have these ids and match this filter, and return their number.

    One of the two is required. Unknown ids are ignored.
    """

    def build(collection: str, part: Batch | None) -> pb.DeleteRequest:
        request = pb.DeleteRequest(collection=collection, request_id=request_id())
        wire.write_filter(request.where, where)
        if part:
            wire.write_column(request.ids, part.columns[ID])
        return request

    if ids is None:
        responses = [(yield Rpc("Delete", build(self.name, None)))]
    else:
        responses = yield from _in_parts(self, "Delete", build, Batch({ID: as_ids(ids)}))
    return sum(response.count for response in responses)


def get(
    self: Handle, ids: ArrayLike, *, missing: Missing = "error", timeout: float | None = None
) -> Operation[Rows]:
    """Read rows in the order asked for.

    An unknown id raises ``NotFound``, unless ``missing="skip"``.
    """
    wanted = as_ids(ids)
    collection, start = self.name, 0
    pages: list[Batch] = []
    while start < wanted.size or not pages:
        part = wanted.take(slice(start, start + _IDS_PER_GET))
        if part.type == "string":
            part = part.take(split(part.cell_bytes())[0])
        request = pb.GetRequest(
            collection=collection, missing=wire.MISSING.number(missing), packed=True
        )
        wire.write_column(request.ids, part)
        response = yield Rpc("Get", request, timeout, small=part.size <= 64)
        pages.append(wire.read_batch(response.rows))
        collection, start = response.uid, start + response.ids_read
    return _rows(pages)


def count(
    self: Handle, where: Filter | None = None, *, timeout: float | None = None
) -> Operation[int]:
    """The number of rows, or of those that match a filter."""
    request = pb.CountRequest(collection=self.name)
    wire.write_filter(request.where, where)
    response: pb.CountResponse = yield Rpc("Count", request, timeout, small=True)
    return response.count


def scan_request(self: Handle, where: Filter | None, page_size: int) -> pb.ScanRequest:
    page_size = integer("page_size", page_size, limits.ROWS)
    request = pb.ScanRequest(collection=self.name, page_size=page_size, packed=True)
    wire.write_filter(request.where, where)
    return request


def next_page(self: Handle, request: pb.ScanRequest) -> Operation[Rows]:
    """Read a page, and move the request on to the next."""
    response = yield Rpc("Scan", request)
    request.page_token = response.next_page_token
    return _rows([wire.read_batch(response.rows)])


def _rows(pages: list[Batch]) -> Rows:
    rows = Batch.join(pages)
    assert rows.matrix
    columns, vectors = dict(rows.columns), rows.matrix.values
    ids = columns.pop(ID).values
    labels = (columns.pop(LABEL, None) or nulls(len(ids))).to_array()
    return Rows(ids, vectors, labels, {name: cells.to_array() for name, cells in columns.items()})


def _cells(labels: ArrayLike | None, metadata: Metadata | None) -> dict[str, Column]:
    given = {} if labels is None else {LABEL: labels}
    if metadata is not None:
        if not hasattr(metadata, "items"):
            raise InvalidArgument(
                'metadata must map each field to its values, as in {"price": [1.5, 2.5]}'
            )
        for name, cells in metadata.items():
            given[check_field_name(text("a field's name", name))] = cells
    return {name: as_column(cells, describe(name)) for name, cells in given.items()}


def _write(
    handle: Handle, method: str, request_type: Any, batch: Batch, **options: Any
) -> Operation[list[Any]]:
    def build(collection: str, part: Batch) -> Any:
        request = request_type(collection=collection, request_id=request_id(), **options)
        wire.write_batch(request.rows, part)
        return request

    return _in_parts(handle, method, build, batch)


def _in_parts(
    handle: Handle, method: str, build: Callable[[str, Batch], Any], batch: Batch
) -> Operation[list[Any]]:
    runs = split(batch.check_sizes().row_bytes())
    if len(runs) == 1:
        return [(yield Rpc(method, build(handle.name, batch)))]
    uid, schema = yield from pin(handle.name)
    schema.admit(batch)
    if batch.matrix:
        schema.points(batch.matrix, "vectors")
    responses = []
    for run in runs:
        try:
            responses.append((yield Rpc(method, build(uid, batch.take(run)))))
        except NearkinError as error:
            error.rows_stored = run.start
            error.args = (f"{error} (the first {run.start} of {batch.size} rows were stored)",)
            raise
    return responses
