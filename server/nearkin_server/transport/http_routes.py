"""What the head of an HTTP request asks for, by the Connect protocol, and whether it may.

Nothing here does I/O.
"""

import functools
import ipaddress
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from http import HTTPStatus

from nearkin.core import connect, limits
from nearkin.core.endpoint import is_loopback
from nearkin.core.rpc import SERVICE, path
from nearkin.errors import InvalidArgument, NearkinError, PermissionDenied, ResourceExhausted
from nearkin_server.service.access import Keys, Listener
from nearkin_server.service.methods import METHODS, Method
from nearkin_server.service.monitoring import Monitor

Headers = Sequence[tuple[bytes, bytes]]

_NAMES = {path(name): name for name in SERVICE.methods_by_name}
_UNARY_TYPES = ("application/proto", "application/json")
_NODE_TYPES = ("application/proto",)
_STREAM_TYPES = ("application/connect+proto", "application/connect+json")
_REMEMBERED_HEADS = 256


def head_of(status: int, content_type: str, *headers: str) -> bytes:
    """The first lines of a response. The connection adds those that frame its body."""
    lines = [f"HTTP/1.1 {status} {HTTPStatus(status).phrase}", f"content-type: {content_type}"]
    return "".join(f"{line}\r\n" for line in [*lines, *headers]).encode()


class Refusal(Exception):
    """The whole response to a request that failed."""

    def __init__(self, head: bytes, body: bytes) -> None:
        self.head, self.body = head, body

    @classmethod
    def of(cls, code: int, message: str, status: int = 0, *headers: str) -> "Refusal":
        """A unary error, with the status that goes with its code unless another is given."""
        head = head_of(status or connect.CODES[code][1], "application/json", *headers)
        return cls(head, connect.write_error(code, message))


@dataclass(frozen=True, slots=True)
class Route:
    """A checked request head. All the requests that have the same head share one."""

    name: str
    #: None for a stream.
    method: Method | None
    is_json: bool
    is_gzipped: bool
    timeout: float | None
    #: Whether the caller waits to be told to send the body.
    expects_continue: bool
    #: The first lines of a successful response.
    head: bytes

    def refusal(self, error: NearkinError) -> Refusal:
        return _refusal(error, None if self.method else self.head)


class Router:
    """Turns request heads into routes, on the event loop.

    A client sends the same head all day, so the latest routes are remembered. They are found by
    a hash of the whole head, which tells a caller nothing about the key in another's.
    """

    def __init__(
        self, listener: Listener, keys: Keys, monitor: Monitor, node_methods: Sequence[Method]
    ) -> None:
        self._keys = keys
        self._monitor = monitor
        self._names = _NAMES | {path(own.name, own.service): own.name for own in node_methods}
        self._methods = METHODS | {own.name: own for own in node_methods}
        # With TLS, a browser would refuse the certificate for any name that is not the server's.
        self._checks_host = is_loopback(listener.host) and not listener.tls_cert
        self.route = functools.lru_cache(_REMEMBERED_HEADS)(self._route)

    def _route(self, verb: bytes, target: bytes, fields: Headers) -> Route:
        """This raises a `Refusal` for a request that is not to be served."""
        if len(target) + sum(len(b": \r\n".join(field)) for field in fields) > limits.HEAD_BYTES:
            raise head_too_large()
        headers: dict[str, str] = {}
        for field, value in fields:
            key, text = field.decode("latin-1").lower(), value.decode("latin-1").strip()
            headers[key] = f"{headers[key]}, {text}" if key in headers else text
        name = _rpc_name(verb, target, self._names)
        method = self._methods.get(name)
        unary_types = _UNARY_TYPES if name in METHODS else _NODE_TYPES
        content_type = _content_type(headers, unary_types if method else _STREAM_TYPES)
        # nginx would otherwise hold back the first messages of a stream.
        head = head_of(200, content_type, *([] if method else ["x-accel-buffering: no"]))
        is_gzipped = _is_gzipped(headers, "" if method else "connect-")
        try:
            if not self._keys.are_needed:
                self._refuse_web_pages(headers)
            self._keys.check(headers.get("authorization", ""), bool(method and method.writes))
            if headers.get("connect-protocol-version", "1") != "1":
                raise InvalidArgument("Connect-Protocol-Version must be 1")
            if float(headers.get("content-length", 0)) > limits.MESSAGE_BYTES:
                raise body_too_large()
            timeout = _timeout(headers.get("connect-timeout-ms"))
        except NearkinError as error:
            self._monitor.failed(name, error.code)
            raise _refusal(error, None if method else head) from None
        expects_continue = headers.get("expect", "").lower() == "100-continue"
        is_json = content_type.endswith("json")
        return Route(name, method, is_json, is_gzipped, timeout, expects_continue, head)

    def _refuse_web_pages(self, headers: dict[str, str]) -> None:
        """A browser lets no page send our content types to another site. But a page's owner can
        point its own name at this machine, and then only these headers give it away."""
        if "origin" in headers:
            raise PermissionDenied("a server without an API key takes no calls from web pages")
        if self._checks_host and _is_public_name(host := headers.get("host", "")):
            raise PermissionDenied(
                f"a server without an API key does not answer to the name {limits.quoted(host)}; "
                "call it as localhost or by its IP address, or give it a key"
            )


def head_too_large() -> Refusal:
    message = f"the request's headers are above the limit of {limits.HEAD_BYTES >> 10} KiB"
    return Refusal.of(ResourceExhausted.code, message, 431)


def body_too_large(most: int = limits.MESSAGE_BYTES) -> ResourceExhausted:
    return ResourceExhausted(f"the request is above the limit of {most >> 20} MiB")


def _refusal(error: NearkinError, stream_head: bytes | None) -> Refusal:
    """A stream has the status 200 whatever happens, and ends with its error."""
    if stream_head:
        body = connect.end_of_stream(connect.write_error(error.code, str(error)))
        return Refusal(stream_head, body)
    return Refusal.of(error.code, str(error))


def _rpc_name(verb: bytes, target: bytes, names: dict[str, str]) -> str:
    asked = target.decode("latin-1").partition("?")[0]
    if asked not in names:
        message = f"{limits.quoted(asked)} is not the path of an RPC, such as {path('Search')}"
        raise Refusal.of(connect.UNIMPLEMENTED, message, 404)
    if verb != b"POST":  # Connect lets a server take reads by GET, but any web page can send one.
        raise Refusal.of(connect.UNIMPLEMENTED, "an RPC must be a POST", 405, "allow: POST")
    return names[asked]


def _content_type(headers: dict[str, str], allowed: Sequence[str]) -> str:
    given = headers.get("content-type", "").partition(";")[0].strip().lower()
    if given not in allowed:
        message = f"Content-Type must be {' or '.join(allowed)}, not {limits.quoted(given)}"
        raise Refusal.of(InvalidArgument.code, message, 415, f"accept-post: {', '.join(allowed)}")
    return given


def _is_gzipped(headers: dict[str, str], prefix: str) -> bool:
    encoding = headers.get(f"{prefix}content-encoding", "").lower()
    if encoding not in ("", "identity", "gzip"):
        message = f"the encoding must be gzip or identity, not {limits.quoted(encoding)}"
        raise Refusal.of(connect.UNIMPLEMENTED, message, 0, f"{prefix}accept-encoding: gzip")
    return encoding == "gzip"


def _timeout(milliseconds: str | None) -> float | None:
    if not milliseconds:
        return None
    if not (milliseconds.isascii() and milliseconds.isdigit() and len(milliseconds) <= 10):
        raise InvalidArgument("Connect-Timeout-Ms must be a whole number of at most 10 digits")
    return int(milliseconds) / 1000


def _is_public_name(host: str) -> bool:
    """Whether a stranger could own this name. One without a dot, as nginx sends for an upstream
    block, cannot be registered."""
    name = host.lower().partition("]" if host.startswith("[") else ":")[0].removeprefix("[")
    with suppress(ValueError):
        ipaddress.ip_address(name)
        return False
    return "." in name and not name.endswith(".localhost")
