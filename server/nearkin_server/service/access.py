"""Who may connect, and what they may do."""

import hashlib
import hmac
import socket
import ssl
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import grpc

from nearkin.core import limits
from nearkin.core.endpoint import check_key, is_loopback, read_pem
from nearkin.errors import FailedPrecondition, InvalidArgument, PermissionDenied, Unauthenticated

_SHORTEST_KEY = 16


@dataclass(frozen=True)
class Listener:
    """Where a server listens, and the keys and certificates that guard it."""

    host: str = "127.0.0.1"
    #: 0 takes a free one.
    port: int = 7464
    #: If set, HTTP is served there too, under the same keys and certificates.
    http_port: int | None = None
    #: Serve with pygrpc-native in place of grpcio.
    native: bool = False
    #: The processes that share the ports.
    workers: int = 1
    api_keys: Sequence[str] = field(default=(), repr=False)
    read_only_keys: Sequence[str] = field(default=(), repr=False)
    tls_cert: Path | None = None
    tls_key: Path | None = None
    #: Clients must have a certificate from this authority.
    tls_client_ca: Path | None = None
    allow_no_auth: bool = False
    allow_no_tls: bool = False

    def address(self, port: int) -> str:
        return f"[{self.host}]:{port}" if ":" in self.host else f"{self.host}:{port}"

    def listen(self, port: int, is_shared: bool) -> socket.socket:
        """A socket that listens. If it `is_shared`, so may others that say the same."""
        try:
            return socket.create_server(
                (self.host, port),
                family=socket.AF_INET6 if ":" in self.host else socket.AF_INET,
                backlog=limits.CONNECTIONS,
                reuse_port=is_shared,
                dualstack_ipv6=self.host == "::",
            )
        except OSError:
            raise self.in_use(port) from None

    def in_use(self, port: int) -> FailedPrecondition:
        return FailedPrecondition(f"cannot listen on {self.address(port)}; is the port in use?")

    def check(self) -> None:
        """Refuse what is unsafe or cannot work, before anything is opened."""
        keys = [*self.api_keys, *self.read_only_keys]
        if any(len(check_key(key)) < _SHORTEST_KEY for key in keys):
            raise InvalidArgument(f"an API key needs at least {_SHORTEST_KEY} characters")
        if set(self.api_keys) & set(self.read_only_keys):
            raise InvalidArgument("one key is given as both read-write and read-only")
        if bool(self.tls_cert) != bool(self.tls_key) or (self.tls_client_ca and not self.tls_cert):
            raise InvalidArgument("TLS needs both --tls-cert and --tls-key")
        if self.native and self.tls_cert:
            raise InvalidArgument("--native cannot serve TLS")
        if self.workers > 1 and sys.platform != "linux":
            raise InvalidArgument("--workers needs Linux, which spreads a port's connections")
        if self.http_port and self.http_port == self.port:
            raise InvalidArgument("--http-port must differ from --port, which is for gRPC")
        missing = []
        if not (keys or self.allow_no_auth):
            missing.append("--api-key (or --allow-no-auth)")
        if not (self.tls_cert or self.allow_no_tls):
            missing.append("--tls-cert with --tls-key (or --allow-no-tls)")
        if missing and not is_loopback(self.host):
            raise FailedPrecondition(
                f"other machines could reach {self.host}, so it needs {' and '.join(missing)}"
            )

    def ssl_context(self) -> ssl.SSLContext | None:
        """For HTTP, if there is TLS."""
        if not self.tls_cert:
            return None
        _, _, authority = self._pems()
        # A default context would also accept clients from every authority that the system trusts.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.set_alpn_protocols(["http/1.1"])
        try:
            context.load_cert_chain(self.tls_cert, self.tls_key, password="")
            if authority is not None:
                context.load_verify_locations(self.tls_client_ca)
                context.verify_mode = ssl.CERT_REQUIRED
        except ssl.SSLError as error:
            raise InvalidArgument(f"the TLS files are not PEM, or do not match: {error}") from None
        return context

    def credentials(self) -> Any:
        """For gRPC, if there is TLS."""
        if not self.ssl_context():  # This explains bad files, where grpcio would only fail to bind.
            return None
        key, cert, authority = self._pems()
        assert key and cert
        return grpc.ssl_server_credentials([(key, cert)], authority, authority is not None)

    def _pems(self) -> list[bytes | None]:
        return [read_pem(file) for file in (self.tls_key, self.tls_cert, self.tls_client_ca)]


class Keys:
    """Checks the API key of each call. It never changes, so any thread may use it."""

    def __init__(self, listener: Listener) -> None:
        # Digests are of one length, so that comparing them tells nothing of a key's.
        self._writes = {_digest(key): True for key in listener.api_keys}
        self._writes |= {_digest(key): False for key in listener.read_only_keys}
        self.are_needed = bool(self._writes)

    def check(self, header: str, writes: bool = False) -> None:
        """Refuse a call, unless this value of its `authorization` header allows it."""
        if not self.are_needed:
            return
        scheme, _, key = header.partition(" ")
        if scheme.lower() != "bearer":
            raise Unauthenticated("this server needs an API key, as in 'authorization: Bearer KEY'")
        given = _digest(key)
        grants = [may for known, may in self._writes.items() if hmac.compare_digest(known, given)]
        if not grants:
            raise Unauthenticated("the API key is not known")
        if writes and not grants[0]:
            raise PermissionDenied("this API key is read-only")


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.strip().encode(errors="replace")).digest()
