"""What lies between a client and its server: nginx, DNS, silent addresses and HTTP proxies."""

import random
import socket
import struct
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress

import numpy as np
import pytest

import nearkin
from nearkin._transport import common
from nearkin._transport.grpc_blocking import GrpcLink
from nearkin.core.endpoint import Endpoint
from nearkin.core.rpc import Rpc
from nearkin.v1.collections_pb2 import ListCollectionsRequest
from tests import support
from tests.transport import wires

clients = pytest.mark.parametrize("connect", [nearkin.Client, support.Awaiting.connect])


@pytest.fixture
def nginx(server, tmp_path):
    with wires.nginx(tmp_path, f"grpc_pass {server.address}", "http2") as address:
        yield address


def search_megabytes(db, threads):
    """Small reads of 64 KiB each, and 4 MiB in all."""
    rows = np.eye(8, 16_384, dtype=np.float32)
    shop = db.create_collection("behind-nginx", rows.shape[1], exist_ok=True)
    shop.upsert(np.arange(8), rows)
    with ThreadPoolExecutor(threads) as pool:
        found = list(pool.map(lambda n: shop.search(rows[n % 8], k=1).ids.item(), range(64)))
    assert found == [n % 8 for n in range(64)]
    db.drop_collection(shop.name)


@clients
def test_streams_keep_under_the_body_limit_of_nginx(nginx, connect, monkeypatch):
    monkeypatch.setattr(common, "RETRY_PAUSES", ())
    with closing(connect(nginx)) as db:
        search_megabytes(db, threads=16)


@clients
def test_a_stream_that_nginx_resets_is_retried(nginx, connect, monkeypatch, tmp_path):
    monkeypatch.setattr(common, "STREAM_TOTAL_BYTES", 1 << 30)
    with closing(connect(nginx)) as db:
        search_megabytes(db, threads=1)
    assert "too large" in (tmp_path / "error.log").read_text()


@clients
def test_a_request_too_large_for_nginx_names_the_setting(nginx, connect):
    with closing(connect(nginx)) as db:
        shop = db.create_collection("too-large", 1024)
        with pytest.raises(nearkin.ResourceExhausted, match="client_max_body_size"):
            shop.add(np.ones((300, 1024), np.float32))
        assert shop.count() == 0
        db.drop_collection(shop.name)


@contextmanager
def name_server(hosts):
    """A DNS server that answers its first IPv4 query with the first host, and so on."""

    def serve():
        with suppress(OSError):
            while (received := listener.recvfrom(512))[0]:
                query, sender = received
                question = query[12 : query.index(0, 12) + 5]
                record = b""
                if question.endswith(struct.pack(">HH", 1, 1)):
                    host = hosts.pop(0) if len(hosts) > 1 else hosts[0]
                    record = struct.pack(">HHHIH", 0xC00C, 1, 1, 0, 4) + socket.inet_aton(host)
                header = query[:2] + struct.pack(">5H", 0x8180, 1, bool(record), 0, 0)
                listener.sendto(header + question + record, sender)

    with socket.socket(type=socket.SOCK_DGRAM) as listener:
        listener.bind(("127.0.0.1", 0))
        thread = threading.Thread(target=serve)
        thread.start()
        try:
            yield f"127.0.0.1:{listener.getsockname()[1]}"
        finally:
            listener.sendto(b"", listener.getsockname())
            thread.join()


@pytest.fixture
def no_proxies(monkeypatch):
    for name in ("grpc_proxy", "https_proxy", "http_proxy", "no_grpc_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)


def test_a_server_that_has_moved_is_found_within_the_retries(server, no_proxies):
    with socket.socket() as former, name_server(["127.0.0.2", "127.0.0.1"]) as dns:
        former.bind(("127.0.0.2", server.port))  # It does not listen, so it refuses connections.
        with nearkin.Client(f"dns://{dns}/nearkin.test:{server.port}") as db:
            assert isinstance(db.list_collections(), list)


def test_a_silent_address_is_given_up_for_the_next(server, monkeypatch):
    monkeypatch.setattr(random, "randrange", lambda _: 0)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        addresses = [f"127.0.0.1:{silent.getsockname()[1]}", server.address]
        with nearkin.Client(addresses, timeout=15) as db:
            assert isinstance(db.list_collections(), list)


def test_an_endpoint_can_ignore_the_proxy_of_the_environment(server, no_proxies, monkeypatch):
    address = f"dns:///{server.address}"  # In this form it is not known to be this machine.

    def call(endpoint):
        rpc = Rpc("ListCollections", ListCollectionsRequest())
        with closing(GrpcLink(endpoint, address)) as link:
            link.call(rpc, endpoint.deadline(rpc))

    with socket.socket() as dead_proxy:
        dead_proxy.bind(("127.0.0.1", 0))
        port = dead_proxy.getsockname()[1]
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{port}")
        with pytest.raises(nearkin.Unavailable, match=str(port)):
            call(Endpoint.of(address))
        call(Endpoint.of(address, use_proxy=False))
