"""HTTP as its callers meet it: curl, a stock Connect client and the SDK, also through nginx."""

import asyncio
import gzip
import json
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest
from connectrpc.client import ConnectClientSync
from connectrpc.code import Code
from connectrpc.compat import google_protobuf_binary_codec, google_protobuf_json_codec
from connectrpc.errors import ConnectError
from connectrpc.method import IdempotencyLevel, MethodInfo, StreamType
from google.protobuf.message_factory import GetMessageClass

import nearkin
from nearkin.core import http_messages
from nearkin.core.connect import COMPRESSED, END_OF_STREAM, enveloped
from nearkin.core.rpc import SERVICE, path
from nearkin_server.service import archive
from tests import support
from tests.conftest import collections_on
from tests.transport import wires
from tests.transport.wires import Caller, post, request

clients = pytest.mark.parametrize("connect", [nearkin.Client, support.Awaiting.connect])


@pytest.fixture(scope="module")
def proxied(server, tmp_path_factory):
    with wires.nginx(tmp_path_factory.mktemp("nginx"), f"proxy_pass {server.url}") as address:
        yield f"http://{address}"


@pytest.fixture(params=["direct", "nginx"])
def url(request, server):
    return server.url if request.param == "direct" else request.getfixturevalue("proxied")


@pytest.fixture
def create(server):
    with nearkin.Client(server.url) as db:
        yield from collections_on(db)


@pytest.fixture
def line(create):
    """A collection in which row n is at n."""
    shop = create(1)
    shop.add(np.arange(100)[:, None])
    return shop


def curl(url, method, body, *flags):
    command = ["curl", "-sS", "--noproxy", "*", "-w", "\n%{http_code}", "--data-binary", "@-"]
    command += ["-H", "Content-Type: application/json", *flags, url + path(method)]
    output = subprocess.check_output(command, input=json.dumps(body).encode(), timeout=60)
    text, status = output.rsplit(b"\n", 1)
    return int(status), json.loads(text)


@pytest.mark.parametrize(
    "flags",
    [
        [],
        ["--http1.0"],
        ["--http2", "--compressed"],
        ["-H", "Transfer-Encoding: chunked"],
        ["-H", "Expect: 100-continue", "--expect100-timeout", "100"],
    ],
    ids=" ".join,
)
def test_curl(url, line, flags):
    search = {"collection": line.name, "queries": {"values": [41.75]}, "k": 2}
    status, body = curl(url, "Search", search, *flags)
    assert (status, body["neighbors"]["ids"]["ints"]) == (200, ["42", "41"])
    assert body["neighbors"]["distances"]["floats"] == [0.25, 0.75]
    status, body = curl(url, "Search", search | {"collection": "absent"}, *flags)
    assert (status, body["code"]) == (404, "not_found")


def test_large_json_keeps_every_value(url, create, rng):
    shop, rows = create(64, dtype="float64"), rng.normal(size=(400, 64))
    ids = [str(2**62 + row) for row in range(400)]
    batch = {"ids": {"ints": ids}, "vectors": {"doubles": rows.ravel().tolist(), "dim": 64}}
    assert curl(url, "Upsert", {"collection": shop.name, "rows": batch})[0] == 200
    found = curl(url, "Get", {"collection": shop.name, "ids": batch["ids"]})[1]["rows"]
    assert (found["ids"]["ints"], found["vectors"]["doubles"]) == (ids, rows.ravel().tolist())
    status, body = curl(url, "Delete", {"collection": shop.name, "ids": batch["ids"], "were": {}})
    assert (status, shop.count()) == (400, 400)
    assert 'no field named "were"' in body["message"]


def rpc(name):
    method = SERVICE.methods_by_name[name]
    types = map(GetMessageClass, (method.input_type, method.output_type))
    return MethodInfo(
        name=name,
        service_name=SERVICE.full_name,
        **dict(zip(("input", "output"), types, strict=True)),
        idempotency_level=IdempotencyLevel.UNKNOWN,
        stream_type=StreamType.SERVER_STREAM if method.server_streaming else StreamType.UNARY,
    )


@pytest.mark.parametrize("codec", [google_protobuf_binary_codec, google_protobuf_json_codec])
def test_a_stock_connect_client(url, create, codec):
    name, add, search, backup = create(1).name, rpc("Add"), rpc("Search"), rpc("Backup")
    rows = {"vectors": {"values": range(20_000), "dim": 1}}
    with ConnectClientSync(url, codec=codec(), timeout_ms=60_000) as client:
        client.execute_unary(request=add.input(collection=name, rows=rows), method=add)
        query = search.input(collection=name, queries={"values": [7.2]}, k=2, exact=True)
        assert client.execute_unary(request=query, method=search).neighbors.ids.ints == [7, 8]
        parts = client.execute_server_stream(request=backup.input(names=[name]), method=backup)
        assert sum(map(archive.rows_in, parts)) == 20_000
        query.k = 0
        with pytest.raises(ConnectError, match="k is 0") as caught:
            client.execute_unary(request=query, method=search)
        assert caught.value.code == Code.INVALID_ARGUMENT
        with pytest.raises(ConnectError) as caught:
            list(client.execute_server_stream(request=backup.input(names=["no"]), method=backup))
        assert caught.value.code == Code.NOT_FOUND


@pytest.mark.parametrize(
    ("changes", "status", "words"),
    [
        ({"method": "Nothing"}, 404, "not the path of an RPC"),
        ({"verb": "GET"}, 405, "must be a POST"),
        ({"verb": "OPTIONS", "origin": "http://page.example"}, 405, "must be a POST"),
        ({"content_type": "text/plain"}, 415, "application/json"),
        ({"content_type": "application/x-www-form-urlencoded"}, 415, "application/json"),
        ({"content_type": None}, 415, "application/json"),
        ({"origin": "http://page.example"}, 403, "web pages"),
        ({"host": "page.example:7465"}, 403, "page.example"),
        ({"host": "127.0.0.1.page.example"}, 403, "page.example"),
        ({"connect_protocol_version": "2"}, 400, "must be 1"),
        ({"connect_timeout_ms": "-1"}, 400, "whole number"),
        ({"connect_timeout_ms": "0"}, 504, "timeout"),
        ({"content_encoding": "br"}, 501, "gzip"),
        ({"content_encoding": "gzip"}, 400, "gzip"),
        ({"content_encoding": "gzip", "body": gzip.compress(b"{}")[:-3]}, 400, "cut short"),
        ({"content_encoding": "gzip", "body": gzip.compress(bytes(65 << 20), 1)}, 429, "64 MiB"),
        ({"content_length": 65 << 20}, 429, "64 MiB"),
        ({"content_length": "many"}, 400, "not HTTP"),
        ({"padding": "x" * 17_000}, 431, "16 KiB"),
        ({"padding": "x" * 3_000_000}, 431, "16 KiB"),
        ({"content_length": "0" * 5000 + "1", "body": b"x"}, 400, "JSON"),
        ({"body": b"[]"}, 400, "not an object"),
        ({"body": b"[" * 5000}, 400, "JSON"),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else "",
)
def test_refusals_name_their_cause(server, changes, status, words):
    answer = post(server.url, **{"method": "ListCollections"} | changes)
    assert answer.status == status
    assert words in json.loads(answer.body)["message"]
    assert not [name for name in answer.headers if name.startswith("access-control")]


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (b"", b"one enveloped message"),
        (enveloped(b"") * 2, b"one enveloped message"),
        (enveloped(bytes(2 << 20)), b"1 MiB"),
        (enveloped(gzip.compress(bytes(2 << 20)), COMPRESSED), b"1 MiB"),
    ],
    ids=["none", "two", "large", "bomb"],
)
def test_a_stream_ends_with_its_error(server, body, words):
    answer = post(server.url, "Exchange", body=body, content_type="application/connect+proto")
    assert (answer.status, answer.body[0]) == (200, END_OF_STREAM)
    assert words in answer.body


@pytest.mark.parametrize("host", ["localhost:1", "[::1]:1", "127.0.0.1", "backend", "a.localhost"])
def test_names_that_no_stranger_can_own_are_served(server, host):
    kind = "Application/JSON; charset=utf-8"
    assert post(server.url, "ListCollections", host=host, content_type=kind).status == 200


def test_pipelined_requests_are_answered_in_order(server, create):
    name = create(1).name
    add = request("Add", {"collection": name, "rows": {"vectors": {"values": [1]}}})
    count = request("Count", {"collection": name})
    with Caller(server.url) as caller:
        caller.send((add + count) * 5 + b"nonsense\r\n\r\n")
        answers = [caller.answer() for _ in range(11)]
    assert [json.loads(answer.body)["count"] for answer in answers[1::2]] == list("12345")
    assert answers[-1].status == 400


@pytest.mark.parametrize(
    ("changes", "status"), [({"connection": "upgrade, close"}, 200), ({"content_type": "x"}, 415)]
)
def test_an_offer_to_upgrade_changes_no_answer(server, changes, status):
    offer = {"connection": "upgrade", "upgrade": "h2c"}
    assert post(server.url, "ListCollections", **offer | changes).status == status


def test_threads_and_tasks_each_get_their_own_answer(url, line):
    async def together():
        async with nearkin.AsyncClient(url) as db:
            shop, absent = db.collection(line.name), db.collection("absent")
            calls = [shop.search([n % 100], k=1 + n % 3) for n in range(600)]
            return await asyncio.gather(*calls, absent.count(), return_exceptions=True)

    *found, error = asyncio.run(together())
    assert [hits.ids[0, 0] for hits in found] == [n % 100 for n in range(600)]
    assert isinstance(error, nearkin.NotFound)
    with nearkin.Client(url) as db, ThreadPoolExecutor(8) as pool:
        found = pool.map(lambda n: db.collection(line.name).search([n], k=1), range(100))
        assert [hits.ids.item() for hits in found] == list(range(100))


def test_a_backup_is_the_same_over_either_protocol(server, url, create, rng):
    shop = create(256)
    shop.add(rng.random((1000, 256), np.float32))
    with nearkin.Client(url) as http, nearkin.Client(server.address) as grpc:
        assert list(archive.fetch(http, [shop.name])) == list(archive.fetch(grpc, [shop.name]))
        with pytest.raises(nearkin.NotFound):
            list(archive.fetch(http, ["absent"]))


@clients
def test_a_request_too_large_for_nginx_names_the_setting(proxied, create, connect):
    with closing(connect(proxied)) as db:
        shop = db.collection(create(1024).name)
        with pytest.raises(nearkin.ResourceExhausted, match="client_max_body_size"):
            shop.add(np.ones((3000, 1024), np.float32))
        assert shop.count() == 0


@clients
def test_the_grpc_port_is_told_from_the_http_port(server, connect):
    with (
        closing(connect(f"http://{server.address}")) as db,
        pytest.raises(nearkin.FailedPrecondition, match="--http-port"),
    ):
        db.list_collections()


@pytest.mark.parametrize(
    ("address", "options", "words"),
    [
        ("http://", {}, "http://HOST:PORT"),
        ("http://user:secret@localhost", {}, "http://HOST:PORT"),
        ("http://a..b", {}, "http://HOST:PORT"),
        ("http://localhost:port", {}, "http://HOST:PORT"),
        ("http://localhost/a\r\nb: c", {}, "http://HOST:PORT"),
        ("http://localhost", {"tls": True}, "https://"),
        ("http://server.invalid", {"api_key": "0123456789abcdef"}, "in clear"),
    ],
)
def test_bad_addresses(address, options, words):
    """Clients connect lazily, so nothing is sent here."""
    with pytest.raises(nearkin.InvalidArgument, match=words):
        nearkin.Client(address, **options)


def test_a_call_that_ctrl_c_stops_leaves_no_answer_for_the_next(server, line):
    script = f"""
import os, signal, nearkin
shop = nearkin.Client({server.url!r}).collection({line.name!r})
shop.count()
signal.signal(signal.SIGALRM, signal.default_int_handler)
os.kill({server.process.pid}, signal.SIGSTOP)
signal.setitimer(signal.ITIMER_REAL, 0.2)
try:
    shop.search([1], k=1)
except KeyboardInterrupt:
    os.kill({server.process.pid}, signal.SIGCONT)
    print(shop.search([2], k=1).ids.item())
"""
    try:
        assert subprocess.check_output([sys.executable, "-c", script], timeout=60) == b"2\n"
    finally:
        server.process.send_signal(signal.SIGCONT)


@pytest.mark.parametrize(
    ("framing", "is_reusable"),
    [
        (b"Content-Length: 7\r\n\r\nab\r\ncde", True),
        (b"Transfer-Encoding: chunked\r\n\r\n4;x\r\nab\r\n\r\n3\r\ncde\r\n0\r\nA: b\r\n\r\n", True),
        (b"Connection: close\r\n\r\nab\r\ncde", False),
    ],
)
def test_a_response_is_read_however_it_is_cut(framing, is_reusable):
    data = b"HTTP/1.1 100 Go\r\n\r\nHTTP/1.1 200 OK\r\nContent-Type: application/proto\r\n"
    data += framing
    for size in range(1, len(data) + 1):
        response = http_messages.Response()
        for start in range(0, len(data), size):
            assert not response.is_complete
            response.feed(data[start : start + size])
        if not is_reusable:
            response.feed(b"")
        assert (response.is_complete, response.is_reusable) == (True, is_reusable)
        assert response.take() == b"ab\r\ncde"
