"""Operations on collections as wholes."""

import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike

from nearkin._operations.base import Handle, Operation
from nearkin.core import limits, wire
from nearkin.core.arguments import integer, number, text
from nearkin.core.rpc import Rpc, request_id
from nearkin.core.schema import IndexKind, MetricName, Schema
from nearkin.errors import DeadlineExceeded, InvalidArgument
from nearkin.results import CollectionInfo
from nearkin.scale import Scale
from nearkin.v1 import collections_pb2 as pb
from nearkin.v1.service_pb2 import GetServerRequest, GetServerResponse

FieldType = Literal["int", "float", "string", "bool", "list", "int_list", "timestamp", "json"]

_SYNONYMS = {"euclidean": "l2", "manhattan": "l1"}


def create_collection(
    client: Any,
    name: str,
    dim: int | None = None,
    *,
    metric: MetricName | Literal["euclidean", "manhattan"] | None = None,
    index: IndexKind | None = None,
    recall: float | None = None,
    dtype: DTypeLike | None = None,
    fields: Mapping[str, FieldType] | None = None,
    scale: Scale | None = None,
    shards: int | None = None,
    replicas: int | None = None,
    exist_ok: bool = False,
) -> Operation[Any]:
    """Create a collection of vectors of length ``dim``, and return its handle.

    Args:
        metric: ``"l2"`` (the default), ``"l1"``, ``"cosine"``, ``"dot"``, or ``"hamming"``,
            whose vectors are ``dim`` bits.
        index: ``"auto"`` (the default), ``"flat"``, ``"ivf"``, ``"hnsw"`` or ``"kdtree"``.
        recall: The share of true neighbours that searches must find; 0.95 by default.
        dtype: ``"float32"`` (the default), ``"float64"``, ``"float16"``, ``"int8"`` or
            ``"uint8"``. Bits are always packed into ``"uint8"``.
        fields: The type of each metadata field, as in ``{"price": "float"}``. Writes can then
            name no other field. Without it, each write adds the fields that it names.
        scale: Standardise the features of rows and queries, as ``Scale.fit(X)`` measured them.
            It gives ``dim``. If it was fitted on a table, rows may have its gaps, text and dates.
        shards: On a cluster, the number of parts that the rows are split into; 1 by default.
        replicas: On a cluster, the number of nodes that serve each part; 1 by default.
        exist_ok: Return an existing collection, unless a setting stated here differs.
    """
    if dim is None and scale is None:
        raise InvalidArgument("a collection needs dim, or a scale that gives it")
    settings = pb.Settings(
        dim=0 if dim is None else integer("dim", dim, limits.DIM),
        metric=wire.METRIC.number(_SYNONYMS.get(str(metric), metric)),
        index=wire.INDEX.number(index),
        recall=None if recall is None else number("recall", recall),
        shards=None if shards is None else integer("shards", shards, limits.SHARDS),
        replicas=None if replicas is None else integer("replicas", replicas, limits.SHARDS),
        dtype=wire.DTYPE.number(
            dtype if dtype is None or isinstance(dtype, str) else np.dtype(dtype).name
        ),
    )
    if not isinstance(scale, Scale | None):
        raise InvalidArgument("scale must be a Scale, such as nearkin.Scale.fit(X)")
    wire.write_scale(settings.scale, scale)
    handle = client.collection(name)
    request = pb.CreateCollectionRequest(
        name=name,
        settings=settings,
        fields=None if fields is None else pb.Fields(types=_types("fields", fields)),
        exist_ok=exist_ok,
        request_id=request_id(),
    )
    yield Rpc("CreateCollection", request)
    return handle


def list_collections(client: Any) -> Operation[list[str]]:
    """The names of the collections, sorted."""
    return list((yield from catalogue()).names)


def list_aliases(client: Any) -> Operation[dict[str, str]]:
    """The collection that each alias points to."""
    return dict(sorted((yield from catalogue()).aliases.items()))


def drop_collection(client: Any, name: str) -> Operation[None]:
    """Remove a collection and its data. No alias may point to it."""
    name = text("a collection's name", name)
    yield Rpc("DropCollection", pb.DropCollectionRequest(name=name, request_id=request_id()))


def rename_collection(client: Any, name: str, new_name: str) -> Operation[None]:
    """Give a collection another name. Its aliases follow it, and handles by name do not."""
    request = pb.RenameCollectionRequest(
        name=text("a collection's name", name),
        new_name=text("a collection's name", new_name),
        request_id=request_id(),
    )
    yield Rpc("RenameCollection", request)


def server_version(client: Any) -> Operation[str]:
    """The release of nearkin that the server runs."""
    response: GetServerResponse = yield Rpc("GetServer", GetServerRequest())
    return response.version


def set_aliases(client: Any, aliases: Mapping[str, str | None]) -> Operation[None]:
    """Point several aliases at collections, at one moment. None removes an alias."""
    request = pb.SetAliasesRequest(request_id=request_id())
    for alias, name in aliases.items():
        if name is None:
            request.remove.append(text("an alias", alias))
        else:
            request.aliases[text("an alias", alias)] = text("a collection's name", name)
    yield Rpc("SetAliases", request)


def info(self: Handle) -> Operation[CollectionInfo]:
    """The settings and state: rows, the index in use, measured recall and bytes."""
    state = yield from _state(self.name)
    schema = wire.read_schema(state)
    settings = schema.settings
    return CollectionInfo(
        name=state.name,
        uid=state.uid,
        aliases=tuple(state.aliases),
        dim=settings.dim,
        metric=settings.metric,
        dtype=settings.dtype,
        scale=settings.scale,
        shards=settings.shards,
        replicas=settings.replicas,
        recall=settings.recall,
        requested_index=settings.index,
        rows=state.rows,
        columns=dict(schema.types),
        fields_declared=schema.is_declared,
        feature_names=schema.feature_names,
        index=state.index,
        index_reason=state.index_reason,
        measured_recall=state.measured_recall,
        recall_sample=state.recall_sample,
        recall_is_live=state.recall_is_live,
        recall_kind=state.recall_kind,
        segments=state.segments,
        unindexed_rows=state.unindexed_rows,
        bytes=state.bytes,
        background_error=state.background_error or None,
    )


def alter(
    self: Handle,
    *,
    add: Mapping[str, FieldType] | None = None,
    drop: str | Iterable[str] = (),
    rename: Mapping[str, str] | None = None,
    retype: Mapping[str, FieldType] | None = None,
    recall: float | None = None,
    index: IndexKind | None = None,
) -> Operation[None]:
    """Change fields or search settings. All of it happens at one moment, or none of it does.

    ``drop``, ``rename`` and ``retype`` name fields as they are called before the change.

    Args:
        add: The type of each new field.
        drop: Fields to remove, with their values.
        rename: The new name of each of these fields.
        retype: The new type of each of these fields, or of ``"label"``. If a value cannot be
            converted without loss, the error names it.
        recall: A new target, which holds from the next search.
        index: Another index. The old one serves until ``wait_until_indexed`` would return.
    """
    lone = isinstance(drop, str) or not isinstance(drop, Iterable)
    request = pb.AlterCollectionRequest(
        collection=self.name,
        add=_types("add", add),
        drop=[text("a field's name", name) for name in ([drop] if lone else drop)],
        rename={old: text("a field's name", new) for old, new in _by_field("rename", rename)},
        retype=_types("retype", retype),
        recall=None if recall is None else number("recall", recall),
        index=wire.INDEX.number(index),
        request_id=request_id(),
    )
    yield Rpc("AlterCollection", request)


def wait_until_indexed(self: Handle, *, timeout: float = 3600) -> Operation[None]:
    """Wait until an index covers the rows written so far, or they are too few to need one.

    Searches are right without this; it only makes them fast. After ``timeout`` seconds it raises
    ``DeadlineExceeded``, and the server goes on working.
    """
    yield from poll("WaitUntilIndexed", pb.WaitUntilIndexedRequest(collection=self.name), timeout)


def optimize(self: Handle, *, timeout: float = 86400) -> Operation[None]:
    """Merge the collection and keep the fastest index that meets the recall target.

    It returns when that is done. Reads and writes go on meanwhile. ``timeout`` is as for
    ``wait_until_indexed``.
    """
    yield from poll("Optimize", pb.OptimizeRequest(collection=self.name), timeout)


def catalogue() -> Operation[pb.ListCollectionsResponse]:
    response: pb.ListCollectionsResponse = yield Rpc("ListCollections", pb.ListCollectionsRequest())
    return response


def pin(name: str) -> Operation[tuple[str, Schema]]:
    """The uid that keeps a split call on one collection, and the schema to check it against."""
    state = yield from _state(name)
    return state.uid, wire.read_schema(state)


def _by_field(what: str, mapping: Mapping[str, Any] | None) -> list[tuple[str, Any]]:
    if not isinstance(mapping, Mapping | None):
        raise InvalidArgument(f"{what} must be a dict by field name, not {limits.quoted(mapping)}")
    return [(text("a field's name", name), value) for name, value in (mapping or {}).items()]


def _types(what: str, types: Mapping[str, FieldType] | None) -> dict[str, Any]:
    return {name: wire.COLUMN_TYPE.number(type) for name, type in _by_field(what, types)}


def _state(name: str) -> Operation[pb.CollectionInfo]:
    request = pb.GetCollectionRequest(collection=name)
    response: pb.GetCollectionResponse = yield Rpc("GetCollection", request)
    return response.info


def poll(
    method: str, request: Any, timeout: float, tell: Callable[[Any], None] = lambda response: None
) -> Operation[Any]:
    """Repeat a request with each token that it gets, and return the response that has none."""
    if not number("timeout", timeout) > 0:
        raise InvalidArgument(f"timeout must be above 0, but is {timeout}")
    deadline = time.monotonic() + timeout
    while (response := (yield Rpc(method, request))).token:
        tell(response)
        if time.monotonic() > deadline:
            raise DeadlineExceeded(f"not done after {timeout:g} s; the server goes on working")
        request.token = response.token
    return response
