"""Malformed requests get clear refusals. Set NEARKIN_FUZZ_REQUESTS for a longer run."""

import gzip
import json
import os
import random
import resource
import socket
from collections import Counter
from contextlib import suppress

import grpc
import numpy as np
from google.protobuf import json_format
from google.protobuf.message import DecodeError

import nearkin
from nearkin.core.rpc import SERVICE, path
from nearkin.v1 import service_pb2
from nearkin_server.cli.launch import ServerProcess
from nearkin_server.service.methods import METHODS
from tests.transport.wires import Caller, post, request

REQUESTS = int(os.environ.get("NEARKIN_FUZZ_REQUESTS", 4000))
CLEAR = {"OK", "INVALID_ARGUMENT", "NOT_FOUND", "ALREADY_EXISTS", "FAILED_PRECONDITION"}
CLEAR |= {"RESOURCE_EXHAUSTED"}
METRICS = ["l2", "l1", "cosine", "dot"]
TEXTS = [*METRICS, "", "id", "label", "price", "tags", "\0stamp", "@", "../x", "é\n", "x" * 70_000]
FLOATS = [0, 0.5, 1, -1, 2, 1e-320, 1e38, 1e308, float("nan"), float("inf")]
INTEGERS = [0, 1, 2, 3, 7, -1, 1000, 100_000, 2**31 - 1, 2**32 - 1, 2**63 - 1, -(2**63)]

VECTORS, IDS = {"values": [1, 2, 3, 4], "dim": 2}, {"ints": [1, 2]}
WHERE = {"test": {"field": "price", "operator": "OPERATOR_LT", "values": {"floats": [20]}}}
ROWS = {"vectors": VECTORS, "labels": IDS, "metadata": {"price": {"floats": [1, 2]}}}
STATE = {"name": "new", "settings": {"dim": 2}, "position": 9, "columns": {"label": 1}}
SOUND = {
    "Upsert": [{"rows": ROWS | {"ids": IDS}}],
    "Add": [{"rows": ROWS}],
    "Update": [{"rows": {"ids": IDS, "labels": IDS}}],
    "Delete": [{"ids": IDS, "where": WHERE}],
    "Get": [{"ids": IDS}],
    "Search": [{"queries": VECTORS, "where": WHERE, "variety": {"group_by": "label"}}],
    "Within": [{"queries": VECTORS, "radius": 2, "exclude": {"ids": IDS}}],
    "Similar": [{"ids": IDS, "variety": {"diversity": 0.5}}],
    "Recommend": [{"positive": {"ids": IDS}, "negative": {"vectors": VECTORS}, "strategy": 2}],
    "Classify": [{"queries": VECTORS}, {"queries": VECTORS, "coverage": 0.5, "explain": True}],
    "Regress": [{"queries": VECTORS, "target": "price", "coverage": 0.5, "vote": 4}],
    "CreateCollection": [{"name": "new", "settings": {"dim": 2}}],
    "SetDefaultVote": [{"choice": {"k": 3}}],
    "Restore": [
        {"begin": STATE},
        {
            "uid": "@restoring new",
            "rows": {"rows": ROWS | {"ids": IDS}, "stamps": IDS, "born": IDS},
        },
    ],
}


def scalar(rng, field):
    if field.type == field.TYPE_BYTES:
        return rng.randbytes(rng.choice([1, 7, 8, 16, 32]))
    choices = {field.TYPE_STRING: TEXTS, field.TYPE_BOOL: [True, False]}
    choices |= {field.TYPE_DOUBLE: FLOATS, field.TYPE_FLOAT: FLOATS, field.TYPE_ENUM: range(7)}
    return rng.choice(choices.get(field.type, INTEGERS))


def mutate(rng, message):
    present = [field for field, _ in message.ListFields() if field.message_type]
    field = rng.choice(present if present and rng.random() < 0.5 else message.DESCRIPTOR.fields)
    value, inner = getattr(message, field.name), field.message_type
    if rng.random() < 0.1:
        message.ClearField(field.name)
    elif inner and inner.GetOptions().map_entry:
        key, own = rng.choice(TEXTS), inner.fields_by_name["value"]
        mutate(rng, value[key]) if own.message_type else value.update({key: scalar(rng, own)})
    elif inner:
        mutate(rng, value.add() if hasattr(value, "add") else value)
    elif hasattr(value, "extend"):
        value[:] = [scalar(rng, field) for _ in range(rng.choice([1, 2, 2, 4]))]
    else:
        setattr(message, field.name, scalar(rng, field))


def malformed(rng):
    name = rng.choice([name for name, own in METHODS.items() if own.request.DESCRIPTOR.fields])
    request = json_format.ParseDict(rng.choice(SOUND.get(name, [{}])), METHODS[name].request())
    if hasattr(request, "collection"):
        request.collection = rng.choice(METRICS)
    for _ in range(rng.randint(1, 3)):
        try:
            mutate(rng, request)
        except ValueError:  # the number does not fit the field
            continue
    if hasattr(request, "where") and rng.random() < 0.02:
        node = request.where
        for _ in range(rng.choice([33, 90, 300])):
            node = node.negated
        node.SetInParent()
    data = bytearray(request.SerializeToString())
    if data and rng.random() < 0.15:
        data[rng.randrange(len(data))] = rng.randrange(256)
    return name, bytes(data[: rng.randrange(len(data) + 1)] if rng.random() < 0.05 else data)


def refill(db):
    db.set_aliases(dict.fromkeys(db.list_aliases()))
    for name in db.list_collections():
        db.drop_collection(name)
    cells = {"price": np.arange(30.0), "tags": [["a"], None] * 15}
    for metric in METRICS:
        rows = np.random.default_rng(0).normal(size=(30, 2))
        db.create_collection(metric, 2, metric=metric).add(rows, labels=[0, 1] * 15, metadata=cells)


def test_malformed_requests_get_clear_refusals(tmp_path):
    rng, outcomes = random.Random(0), Counter()
    with (
        ServerProcess(tmp_path) as server,
        nearkin.Client(server.address) as db,
        grpc.insecure_channel(server.address, [("grpc.max_receive_message_length", -1)]) as channel,
    ):
        if hasattr(resource, "prlimit"):
            resource.prlimit(server.process.pid, resource.RLIMIT_DATA, (4 << 30, 4 << 30))
        calls = {name: channel.stream_stream(path(name)) for name in SERVICE.methods_by_name}
        for number in range(REQUESTS):
            if number % 500 == 0:
                refill(db)
            name, data = malformed(rng)
            if number % 20 == 1:
                message = service_pb2.ExchangeRequest(calls=[{"method": name, "request": data}] * 2)
                name, data = "Exchange", message.SerializeToString()
            name = rng.choice(["Exchange", "Backup"]) if number % 100 == 2 else name
            try:
                list(calls[name](iter([data]), timeout=20))
                outcomes["OK"] += 1
            except grpc.RpcError as error:
                assert error.code().name in CLEAR, (name, data[:500], error, server.lines[-30:])
                assert "out of memory" not in error.details(), (name, data[:500])
                outcomes[error.code().name] += 1
    assert [line for line in server.lines if "ERROR" in line or "Warning" in line] == []
    assert min(outcomes["OK"], outcomes["INVALID_ARGUMENT"]) > REQUESTS / 10


JSON_VALUES = [None, True, "", "x", "NaN", 1.5, 10**30, 1e308, [], [None], [[1]], [1, "2"], {}]


def mutate_json(rng, value):
    if not (value and isinstance(value, dict | list)) or rng.random() < 0.2:
        return rng.choice(JSON_VALUES)
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    value[key] = mutate_json(rng, value[key])
    return value


def damaged(rng, data):
    at = rng.randrange(len(data) + 1)
    return data[:at] + rng.randbytes(rng.randrange(3)) + data[at + rng.randrange(3) :]


def malformed_http(rng):
    name, body = malformed(rng)
    parts = {"content_type": "application/proto"}
    if rng.random() < 0.6:
        document, parts = {}, {}
        with suppress(DecodeError, json_format.Error, RecursionError):
            document = json_format.MessageToDict(METHODS[name].request.FromString(body))
        body = json.dumps(mutate_json(rng, document) if rng.random() < 0.5 else document).encode()
    if rng.random() < 0.2:
        body, parts = gzip.compress(body, mtime=0), parts | {"content_encoding": "gzip"}
    return name, parts | {"body": damaged(rng, body) if rng.random() < 0.1 else body}


def test_malformed_http_and_json_get_clear_refusals(tmp_path):
    rng, outcomes, count = random.Random(1), Counter(), REQUESTS // 3
    with ServerProcess(tmp_path, "--http-port", "0") as server, nearkin.Client(server.url) as db:
        for number in range(count):
            if number % 500 == 0:
                refill(db)
            name, parts = malformed_http(rng)
            answer = post(server.url, name, **parts)
            code = "OK" if answer.status == 200 else json.loads(answer.body)["code"].upper()
            assert code in CLEAR, (name, str(parts)[:500], answer, server.lines[-30:])
            outcomes[code] += 1
            if number % 4 == 0:  # The HTTP itself is damaged, so there may be no answer.
                with Caller(server.url) as caller:
                    caller.send(damaged(rng, request("ListCollections")) * 2)
                    caller.socket.shutdown(socket.SHUT_WR)
                    caller.bytes_until_dropped()
    assert [line for line in server.lines if "ERROR" in line or "Warning" in line] == []
    assert min(outcomes["OK"], outcomes["INVALID_ARGUMENT"]) > count / 20
