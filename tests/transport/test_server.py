"""The server process, and plain gRPC callers."""

import os
import subprocess
import sys

import grpc
import numpy as np
import pytest
from google.protobuf import json_format
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

import nearkin
from nearkin._transport.common import RESPONSES
from nearkin.core.rpc import SERVICE, path
from nearkin_server.cli.launch import ServerProcess
from nearkin_server.service.methods import METHODS


def plain(address, method, **fields):
    """A unary call written as JSON, as grpcurl would make it."""
    request = json_format.ParseDict(fields, METHODS[method].request())
    with grpc.insecure_channel(address) as channel:
        response = channel.unary_unary(path(method))(request.SerializeToString(), timeout=30)
    return json_format.MessageToDict(RESPONSES[method].FromString(response))


def test_health_and_reflection(any_server):
    with grpc.insecure_channel(any_server.address) as channel:
        for service in ("", SERVICE.full_name):
            request = health_pb2.HealthCheckRequest(service=service)
            assert health_pb2_grpc.HealthStub(channel).Check(request).status == 1
        reflected = ProtoReflectionDescriptorDatabase(channel)
        assert SERVICE.full_name in reflected.get_services()
        assert reflected.FindFileContainingSymbol("nearkin.v1.Vectors").name.endswith("data.proto")


def test_plain_fields_in_and_out(any_server, remote):
    address, name = any_server.address, remote().name
    rows = {"vectors": {"values": [1, 1, 5, 5], "dim": 2}, "labels": {"strings": ["a", "b"]}}
    assert plain(address, "Add", collection=name, rows=rows)["ids"]["ints"] == ["0", "1"]
    vote = plain(address, "Classify", collection=name, queries={"values": [4, 4]}, k=1)
    assert (vote["labels"]["strings"], vote["confidence"]["floats"]) == (["b"], [1])
    found = plain(address, "Search", collection=name, queries={"doubles": [1, 1]})["neighbors"]
    assert found["distances"]["floats"] == pytest.approx([0, 32**0.5])
    assert plain(address, "Get", collection=name, ids={"ints": [1]})["rows"]["vectors"][
        "values"
    ] == [5, 5]


@pytest.mark.parametrize(
    ("method", "fields", "message"),
    [
        ("Delete", {}, "ids or a filter"),
        ("Delete", {"where": {}}, "a filter needs"),
        ("Delete", {"where": {"all": {}}}, "a filter needs"),
        ("Search", {"queries": {"values": [1, 1]}, "k": 0}, "k is 0"),
        ("Search", {"queries": {"packed": "AAAA", "rows": 9, "dim": 2}}, "said to be 9 rows"),
        ("Search", {"queries": {"values": [1, 2, 3], "dim": 2}}, "there are 3 numbers"),
        ("Upsert", {"rows": {"vectors": {"values": [1, 1]}}}, "needs ids"),
        ("Scan", {"page_token": "nonsense"}, "not a token"),
    ],
)
def test_plain_mistakes(any_server, remote, method, fields, message):
    shop = remote()
    shop.add([1, 1])
    with pytest.raises(grpc.RpcError, match=message) as caught:
        plain(any_server.address, method, collection=shop.name, **fields)
    assert (caught.value.code(), shop.count()) == (grpc.StatusCode.INVALID_ARGUMENT, 1)


def test_a_repeated_request_is_applied_once_across_a_restart(tmp_path):
    create = {"name": "shop", "settings": {"dim": 1}, "request_id": "c"}
    add = {"collection": "shop", "rows": {"vectors": {"values": [1]}}, "request_id": "a"}
    delete = {"collection": "shop", "ids": {"ints": [7]}, "request_id": "d"}
    replies = []
    for _ in range(2):
        server = ServerProcess(tmp_path)
        try:
            plain(server.address, "CreateCollection", **create)
            replies.append(
                [plain(server.address, "Add", **add), plain(server.address, "Delete", **delete)]
            )
            with nearkin.Client(server.address) as db:
                assert db.collection("shop").count() == len(replies)
                db.collection("shop").upsert([7], [7])
            with pytest.raises(grpc.RpcError, match="a different request"):
                plain(server.address, "Delete", **delete | {"request_id": "a"})
        finally:
            server.stop(kill=True)
    assert replies[0] == replies[1]


def test_a_port_or_a_directory_in_use_is_refused(any_server, tmp_path):
    with pytest.raises(nearkin.Unavailable, match=f"cannot listen on {any_server.address}"):
        ServerProcess(tmp_path, port=any_server.port)
    with nearkin.open(tmp_path), pytest.raises(nearkin.Unavailable, match="in use by another"):
        ServerProcess(tmp_path)


def test_flags_come_from_the_environment(tmp_path):
    env = os.environ | {"NEARKIN_SERVE_HOST": "127.0.0.2", "NEARKIN_PORT": "tcp://127.0.0.1:1"}
    with ServerProcess(tmp_path, env=env) as server:
        assert server.address.startswith("127.0.0.2:")


@pytest.mark.parametrize("flags", [[], ["--native"]])
def test_a_client_carries_on_across_a_clean_restart(tmp_path, flags):
    first = ServerProcess(tmp_path, *flags)
    with nearkin.Client(first.address) as db:
        shop = db.create_collection("shop", 1)
        shop.add(np.arange(5)[:, None])
        assert shop.search([3], k=1).ids.tolist() == [[3]]
        assert first.stop() == 0
        assert len(first.lines) == 1
        with ServerProcess(tmp_path, *flags, port=first.port):
            assert shop.search([4], k=1).ids.tolist() == [[4]]


def test_importing_the_sdk_loads_nothing_heavy():
    script = "import nearkin, sys; print({'faiss', 'pyarrow', 'nearkin_server'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
