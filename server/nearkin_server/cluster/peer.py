"""The connections from one node to another."""

import logging
import socket
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import grpc

from nearkin.core.endpoint import Endpoint
from nearkin.core.http_link import HttpLink
from nearkin.core.http_messages import JOINED_BYTES
from nearkin.core.rpc import Rpc, path, responses_of
from nearkin.errors import NearkinError, Unavailable, from_status
from nearkin.v1 import shard_pb2

logger = logging.getLogger(__name__)

NODE_SERVICE = shard_pb2.DESCRIPTOR.services_by_name["NodeService"]

# A firewall may close the HTTP port alone, and each try would then hold a call up for seconds.
_WITHOUT_HTTP_SECONDS = 30


class Peer:
    """Calls one other node, from any thread. `Members` makes it.

    A call is sent in one step and awaited in another, so the caller can work in between. Small
    calls go over HTTP if the node serves it, which costs both ends far less than grpcio does.
    """

    def __init__(self, access: Endpoint, address: str, url: str | None) -> None:
        self._access, self._url = access, url
        # On the wire a unary call is a stream of one response. With this option, grpcio sends such
        # a call and later takes its response on the caller's thread, and starts no other.
        self._channel = access.channel(grpc, address, ("SingleThreadedUnaryStream", 1))
        self._methods = {
            name: self._channel.unary_stream(path(name, NODE_SERVICE), None, response.FromString)
            for name, response in responses_of(NODE_SERVICE).items()
        }
        self._http = HttpLink(access, url, NODE_SERVICE) if url else None
        self._http_resumes = 0.0
        #: The HTTP connections that `close` may have to end.
        self._sockets = weakref.WeakSet[socket.socket]()
        self._is_closed = False
        self._lock = threading.Lock()

    def start(self, rpc: Rpc) -> Callable[[], Any]:
        """Send a call, and return a function that waits for its response."""
        request = rpc.serialised()
        # A socket's buffers may not take a larger request, and nothing would end that wait.
        is_small = rpc.small and len(request) <= JOINED_BYTES
        if self._http and is_small and time.monotonic() >= self._http_resumes:
            return self._start_http(self._http, rpc)
        try:
            call = self._methods[rpc.method](request, rpc.timeout, self._access.metadata)
        except ValueError as error:  # Another thread has closed the channel.
            raise Unavailable(str(error)) from None
        return partial(_grpc_response, call)

    def close(self) -> None:
        """This ends the calls that still wait, as they would for ever for a frozen node."""
        with self._lock:
            self._is_closed = True
            sockets = list(self._sockets)
        for connection in sockets:
            with suppress(OSError):  # An SSLSocket's own method would pull TLS from its reader.
                socket.socket.shutdown(connection, socket.SHUT_RDWR)
        if self._http:
            self._http.close()
        self._channel.close()

    def _start_http(self, http: HttpLink, rpc: Rpc) -> Callable[[], Any]:
        deadline = self._access.deadline(rpc)
        try:
            connection = http.send(rpc, deadline)
        except Unavailable as error:
            self._http_resumes = time.monotonic() + _WITHOUT_HTTP_SECONDS
            logger.warning("%s cannot be reached, so gRPC is used for now: %s", self._url, error)
            raise
        with self._lock:
            if self._is_closed:
                connection.close()
                raise Unavailable("the node has fallen silent")
            self._sockets.add(connection)
        return partial(http.receive, connection, rpc, deadline)


def _grpc_response(call: Any) -> Any:
    try:
        [response] = call
    except grpc.RpcError as error:
        raise _explained(error) from None
    except ValueError as error:  # Another thread has closed the channel.
        raise Unavailable(str(error)) from None
    return response


def _explained(error: Any) -> NearkinError:
    code, details = error.code(), error.details() or error.code().name
    if code == grpc.StatusCode.INTERNAL and "RST_STREAM" in details:  # The node is stopping.
        return Unavailable(details)
    return from_status(code.value[0], details)
