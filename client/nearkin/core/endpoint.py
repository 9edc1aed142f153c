"""Where and how to connect."""

import ipaddress
import os
import re
import ssl
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypedDict
from urllib.parse import urlsplit

from nearkin.core.arguments import number
from nearkin.core.rpc import Rpc
from nearkin.errors import InvalidArgument

DEFAULT_ADDRESS = "localhost:7464"
DEFAULT_TIMEOUT = 120.0

#: The path of a PEM file, or its content.
Pem = str | os.PathLike[str] | bytes

_URL = re.compile(r"https?://[\w.:\[\]-]+(/[\w.~%/-]*)?", re.ASCII | re.IGNORECASE)

_CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.use_local_subchannel_pool", 1),  # a shared connection would outlive a fork
    ("grpc.enable_retries", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    # Despite its name, this is how long a connection may take to open. At the default of 20 s, a
    # silent address would keep a call from the addresses that work.
    ("grpc.min_reconnect_backoff_ms", 2000),
    # At the default of 30 s, the retries would end before a server's new address was looked up.
    ("grpc.dns_min_time_between_resolutions_ms", 500),
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
]


class Options(TypedDict, total=False):
    """The keywords that both clients take."""

    timeout: float
    api_key: str | None
    tls: bool
    ca_cert: Pem | None
    client_cert: Pem | None
    client_key: Pem | None
    tls_name: str | None
    allow_plaintext_key: bool


class Url(NamedTuple):
    """The parts of an HTTP address."""

    is_secure: bool
    host: str
    port: int
    #: The host and port as they were written, for the `Host` header.
    authority: str
    #: What comes before the path of each RPC, for a server behind a proxy.
    prefix: str

    @classmethod
    def of(cls, address: str) -> "Url":
        with suppress(ValueError):
            if _URL.fullmatch(address) and (parts := urlsplit(address)).hostname:
                parts.hostname.encode("idna")  # This refuses what no resolver would take.
                is_secure = parts.scheme == "https"
                port = parts.port or (443 if is_secure else 80)
                return cls(is_secure, parts.hostname, port, parts.netloc, parts.path.rstrip("/"))
        # The address is not repeated, since it may hold a password.
        raise InvalidArgument("an HTTP address is http://HOST:PORT or https://HOST:PORT")


@dataclass(frozen=True)
class Endpoint:
    """The checked addresses and credentials of a client, from which its connections are made."""

    addresses: tuple[str, ...]
    timeout: float
    metadata: tuple[tuple[str, str], ...] = field(repr=False)
    #: With TLS: the authority, the private key and the certificate, where there are any.
    pems: tuple[bytes | None, ...] | None = field(repr=False)
    tls_name: str | None
    #: Whether variables such as `http_proxy` are obeyed. They never are for this machine.
    use_proxy: bool

    @classmethod
    def of(
        cls,
        address: str | Sequence[str],
        *,
        timeout: float = DEFAULT_TIMEOUT,
        api_key: str | None = None,
        tls: bool = False,
        ca_cert: Pem | None = None,
        client_cert: Pem | None = None,
        client_key: Pem | None = None,
        tls_name: str | None = None,
        allow_plaintext_key: bool = False,
        use_proxy: bool = True,
    ) -> "Endpoint":
        addresses = (address,) if isinstance(address, str) else tuple(address)
        if not (addresses and all(addresses)):
            raise InvalidArgument(
                f"an address is HOST:PORT, such as {DEFAULT_ADDRESS}, or an http:// or https:// URL"
            )
        if (client_cert is None) != (client_key is None):
            raise InvalidArgument("client_cert and client_key go together")
        tls = bool(tls or ca_cert or client_cert or tls_name)
        for each in addresses:
            url = Url.of(each) if is_url(each) else None
            if url and tls and not url.is_secure:
                raise InvalidArgument(f"{each} has no TLS; begin it with https://")
            host, is_secure = (url.host, url.is_secure) if url else (each.rpartition(":")[0], tls)
            if api_key and not (is_secure or is_loopback(host) or allow_plaintext_key):
                raise InvalidArgument(
                    f"the API key would travel to {each} in clear; "
                    f"{'use https://' if url else 'pass tls=True'}, or "
                    "allow_plaintext_key=True on a network that you trust"
                )
        metadata = (("authorization", f"Bearer {check_key(api_key)}"),) if api_key else ()
        pems = tuple(map(read_pem, (ca_cert, client_key, client_cert))) if tls else None
        return cls(addresses, check_timeout(timeout), metadata, pems, tls_name, use_proxy)

    def deadline(self, rpc: Rpc) -> float:
        timeout = self.timeout if rpc.timeout is None else check_timeout(rpc.timeout)
        return time.monotonic() + timeout

    def channel(self, api: Any, address: str, *more: tuple[str, Any]) -> Any:
        """A channel from `grpc` or `grpc.aio`, with any further options."""
        from grpc import ssl_channel_credentials  # A client of HTTP never imports grpcio.

        options: list[tuple[str, Any]] = [*_CHANNEL_OPTIONS, *more]
        # A key may travel to this machine in clear, and a proxy would be shown it.
        if not self.use_proxy or is_loopback(address.rpartition(":")[0]):
            options.append(("grpc.enable_http_proxy", 0))
        if self.tls_name:
            options.append(("grpc.ssl_target_name_override", self.tls_name))
        if self.pems is None:
            return api.insecure_channel(address, options)
        return api.secure_channel(address, ssl_channel_credentials(*self.pems), options)

    def ssl_context(self) -> ssl.SSLContext:
        """For an https:// address."""
        authority, key, cert = self.pems or (None, None, None)
        try:
            context = ssl.create_default_context(
                cadata=None if authority is None else authority.decode("ascii", "ignore") or " "
            )
            if key is not None and cert is not None:
                with tempfile.TemporaryDirectory() as private:  # ssl reads these only from a file.
                    (file := Path(private, "client.pem")).write_bytes(key + b"\n" + cert)
                    context.load_cert_chain(file, password="")
        except ssl.SSLError as error:
            raise InvalidArgument(f"the TLS files are not PEM, or do not match: {error}") from None
        return context


def is_url(address: str) -> bool:
    """Whether an address is for HTTP. Any other is for gRPC."""
    return address.lower().startswith(("http:", "https:"))


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return False


def check_timeout(timeout: float) -> float:
    if not 0 < number("timeout", timeout) <= 1e6:
        raise InvalidArgument(f"timeout must be above 0 and at most 1e6 seconds, not {timeout}")
    return timeout


def check_key(key: str) -> str:
    key = key.strip()  # one that is read from a file ends in a newline
    if not (key.isascii() and key.isprintable()) or " " in key:
        raise InvalidArgument("an API key must be printable ASCII, without spaces")
    return key


def read_pem(pem: Pem | None) -> bytes | None:
    if pem is None or isinstance(pem, bytes):
        return pem
    if "-----BEGIN" in str(pem):
        return str(pem).encode()
    try:
        return Path(pem).read_bytes()
    except OSError as error:
        raise InvalidArgument(f"{pem} cannot be read: {error.strerror}") from None
