"""Handlers for collections as wholes."""

from typing import Any

from nearkin.core import wire
from nearkin.core.version import __version__
from nearkin.v1 import collections_pb2 as pb
from nearkin.v1.service_pb2 import GetServerRequest, GetServerResponse
from nearkin_server.collection.altering import Alter
from nearkin_server.collection.engine import Engine
from nearkin_server.collection.naming import DRAFT
from nearkin_server.collection.routing import submit
from nearkin_server.service.tokens import read_token, request_of, token

_POLL_SECONDS = 1.0


def get_server(engine: Engine, request: GetServerRequest) -> Any:
    return GetServerResponse(version=__version__)


def create_collection(engine: Engine, request: pb.CreateCollectionRequest) -> Any:
    stated = wire.read_settings(request.settings)
    fields = wire.read_types(request.fields.types) if request.HasField("fields") else None
    uid = engine.create(request.name, stated, fields, request.exist_ok, request_of(request))
    return pb.CreateCollectionResponse(info=_describe(engine, uid))


def get_collection(engine: Engine, request: pb.GetCollectionRequest) -> Any:
    return pb.GetCollectionResponse(info=_describe(engine, request.collection))


def list_collections(engine: Engine, request: pb.ListCollectionsRequest) -> Any:
    names = engine.names()
    uids = {name: uid for name, uid in names.uids.items() if not name.startswith(DRAFT)}
    return pb.ListCollectionsResponse(names=sorted(uids), aliases=names.aliases, uids=uids)


def drop_collection(engine: Engine, request: pb.DropCollectionRequest) -> Any:
    engine.drop(request.name, request_of(request))
    return pb.DropCollectionResponse()


def alter_collection(engine: Engine, request: pb.AlterCollectionRequest) -> Any:
    write = Alter(
        add=wire.read_types(request.add),
        drop=request.drop[:],
        rename=dict(request.rename),
        retype=wire.read_types(request.retype),
        recall=wire.optional(request, "recall"),
        index=wire.INDEX.name(request.index),
    )
    submit(engine, request.collection, write, request_of(request))
    return pb.AlterCollectionResponse()


def rename_collection(engine: Engine, request: pb.RenameCollectionRequest) -> Any:
    engine.rename(request.name, request.new_name, request_of(request))
    return pb.RenameCollectionResponse()


def set_aliases(engine: Engine, request: pb.SetAliasesRequest) -> Any:
    engine.set_aliases(request.aliases, request.remove, request_of(request))
    return pb.SetAliasesResponse()


def wait_until_indexed(engine: Engine, request: pb.WaitUntilIndexedRequest) -> Any:
    uid, position = read_token(request.token, 1) if request.token else (request.collection, None)
    [collection] = engine.resolve(uid)
    position = collection.reader().state.position if position is None else position
    done = collection.wait_until_indexed(position, _POLL_SECONDS)
    return pb.WaitUntilIndexedResponse(token="" if done else token(collection.uid, position))


def optimize(engine: Engine, request: pb.OptimizeRequest) -> Any:
    [collection] = engine.resolve(
        *read_token(request.token, 0) if request.token else [request.collection]
    )
    done = collection.optimize(not request.token, _POLL_SECONDS)
    return pb.OptimizeResponse(token="" if done else token(collection.uid))


def _describe(engine: Engine, reference: str) -> pb.CollectionInfo:
    [collection] = engine.resolve(reference)
    schema, names = collection.reader().state.schema, engine.names()
    info = pb.CollectionInfo(
        name=(name := names.name(names.uid(collection.uid))),
        uid=collection.uid,
        aliases=names.aliases_of(name),
        **vars(collection.status()),
    )
    wire.write_schema(info, schema)
    return info
