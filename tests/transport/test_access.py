import re

import grpc
import pytest
import trustme
from grpc_health.v1 import health_pb2, health_pb2_grpc

import nearkin
from nearkin import FailedPrecondition, InvalidArgument, PermissionDenied, Unauthenticated
from nearkin._transport import common
from nearkin.core.rpc import SERVICE, path
from nearkin_server.cli.launch import ServerProcess
from nearkin_server.service.access import Listener
from tests.support import Awaiting
from tests.transport.wires import post

WRITER, READER = "writer-0123456789abcdef", "reader-0123456789abcdef"
READS = {"GetCollection", "ListCollections", "WaitUntilIndexed", "Get", "Scan", "Count", "Search"}
READS |= {"Within", "Similar", "Recommend", "Classify", "Regress", "Evaluate", "Audit", "Backup"}
READS |= {"Exchange", "GetServer"}


@pytest.fixture(scope="module", params=[[], ["--native"]], ids=["grpcio", "native"])
def guarded(request, tmp_path_factory):
    keys = ["--api-key", WRITER, "--read-only-key", READER, "--slow-seconds", "0"]
    keys += ["--http-port", "0"]
    with ServerProcess(tmp_path_factory.mktemp("guarded"), *keys, *request.param) as server:
        yield server
    assert "0123456789abcdef" not in "".join(server.lines)


def status(address, method, key):
    metadata = [("authorization", f"Bearer {key}")] if key else []
    with grpc.insecure_channel(address) as channel:
        try:
            list(channel.stream_stream(method)(iter([b""]), timeout=30, metadata=metadata))
        except grpc.RpcError as error:
            return error.code().name
    return "OK"


def http_status(url, method, key):
    is_stream = SERVICE.methods_by_name[method].server_streaming
    body, kind = (bytes(5), "connect+proto") if is_stream else (b"", "proto")
    headers = {"content_type": f"application/{kind}", "authorization": key and f"Bearer {key}"}
    code = re.search(rb'{"code": "(\w+)"', post(url, method, body=body, **headers).body)
    return code[1].decode().upper() if code else "OK"


@pytest.mark.parametrize("method", SERVICE.methods_by_name)
def test_every_rpc_checks_the_key(guarded, method):
    for key in (None, "wrong", WRITER[:-1], WRITER + "0"):
        assert status(guarded.address, path(method), key) == "UNAUTHENTICATED"
        assert http_status(guarded.url, method, key) == "UNAUTHENTICATED"
    allowed = {"OK", "NOT_FOUND", "INVALID_ARGUMENT", "FAILED_PRECONDITION"}
    assert status(guarded.address, path(method), WRITER) in allowed
    assert http_status(guarded.url, method, WRITER) in allowed
    as_reader = status(guarded.address, path(method), READER)
    assert http_status(guarded.url, method, READER) == as_reader
    assert as_reader in (allowed if method in READS else {"PERMISSION_DENIED"})


def test_a_single_server_lacks_the_service_of_nodes(guarded):
    assert status(guarded.address, "/nearkin.v1.NodeService/ReadShard", WRITER) == "UNIMPLEMENTED"


def test_only_health_is_open(guarded):
    reflection = "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"
    assert status(guarded.address, reflection, None) == "UNAUTHENTICATED"
    assert status(guarded.address, reflection, READER) == "OK"
    with grpc.insecure_channel(guarded.address) as channel:
        assert (
            health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest()).status == 1
        )


@pytest.mark.parametrize("connect", [nearkin.Client, Awaiting.connect])
@pytest.mark.parametrize("protocol", ["address", "url"])
def test_keys_through_the_sdk(guarded, connect, protocol):
    address = getattr(guarded, protocol)
    writer, reader, nobody = (connect(address, api_key=k) for k in (WRITER, READER, None))
    writer.create_collection("shop", 1, exist_ok=True).upsert([1], [1])
    assert reader.collection("shop").search([1]).ids.tolist() == [[1]]
    with pytest.raises(PermissionDenied):
        reader.collection("shop").delete([1])
    with pytest.raises(Unauthenticated):
        nobody.collection("shop").search([1])
    for client in (writer, reader, nobody):
        client.close()


def test_a_key_is_not_sent_to_another_host_in_clear():
    """Clients connect lazily, so nothing is sent here."""
    with pytest.raises(InvalidArgument, match="in clear"):
        nearkin.Client(["localhost:1", "server.invalid:1"], api_key=WRITER)
    for options in ({"tls": True}, {"allow_plaintext_key": True}):
        client = nearkin.Client("server.invalid:1", api_key=WRITER, **options)
        assert WRITER not in repr(vars(client._transport))


def test_another_address_needs_a_key_and_tls_or_a_waiver_of_each(tmp_path):
    """Only the check runs here, so nothing is bound."""
    tls = {"tls_cert": tmp_path, "tls_key": tmp_path}
    for options, missing in [
        ({}, "--api-key.* and --tls-cert"),
        ({"allow_no_auth": True}, "needs --tls-cert"),
        ({"api_keys": [WRITER]}, "needs --tls-cert"),
        (tls, "needs --api-key"),
    ]:
        with pytest.raises(FailedPrecondition, match=missing):
            Listener("0.0.0.0", **options).check()
    Listener("0.0.0.0", allow_no_auth=True, allow_no_tls=True).check()
    Listener("0.0.0.0", api_keys=[WRITER], **tls).check()
    for options, message in (({"api_keys": [""]}, "16"), ({"native": True, **tls}, "cannot serve")):
        with pytest.raises(InvalidArgument, match=message):
            Listener(**options).check()


@pytest.mark.parametrize("mutual", [False, True])
def test_tls(tmp_path, mutual, monkeypatch):
    authority, stranger = trustme.CA(), trustme.CA()
    own, ca = tmp_path / "own.pem", tmp_path / "ca.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(own)
    authority.cert_pem.write_to_path(ca)
    flags = ["--tls-cert", own, "--tls-key", own, *(["--tls-client-ca", ca] if mutual else [])]
    trusting, known = {"ca_cert": ca}, {"ca_cert": ca, "client_cert": own, "client_key": own}
    with ServerProcess(tmp_path / "data", "--http-port", "0", *map(str, flags)) as server:
        for address in (server.address, server.url):
            for connect in (nearkin.Client, Awaiting.connect):
                db = connect(address, **(known if mutual else trusting))
                shop = db.create_collection("shop", 1024, exist_ok=True)
                shop.upsert(range(200), [[1] * 1024] * 200)
                assert shop.get(range(200)).vectors.sum() == 200 * 1024
                db.close()
        monkeypatch.setattr(common, "RETRY_PAUSES", ())
        foreign = stranger.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.bytes()
        refused = [{}, {"ca_cert": stranger.cert_pem.bytes()}, known | {"tls_name": "other.test"}]
        if mutual:
            refused += [trusting, trusting | {"client_cert": foreign, "client_key": foreign}]
        for address in (server.address, server.url):
            for options in refused:
                with pytest.raises(nearkin.Unavailable):
                    nearkin.Client(address, timeout=10, **options).list_collections()
