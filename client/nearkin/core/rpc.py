"""Calls to a server: their names, their ids, and the sizes that they are cut to."""

import os
from typing import Any, NamedTuple

import numpy as np
from google.protobuf.descriptor import ServiceDescriptor
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass
from numpy.typing import NDArray

from nearkin.core import limits
from nearkin.errors import DeadlineExceeded, ResourceExhausted
from nearkin.v1 import service_pb2 as pb

SERVICE = pb.DESCRIPTOR.services_by_name["NearkinService"]
_SMALL_NEIGHBORS = 4096
#: The size that large calls are split to.
REQUEST_BYTES = 16 << 20


class Rpc(NamedTuple):
    """One call, before any transport has it."""

    method: str
    #: A message, or its serialised form.
    request: Message | bytes
    #: In place of the client's timeout.
    timeout: float | None = None
    #: Whether it is a read with a small response, which may share a message with others.
    small: bool = False

    def serialised(self) -> bytes:
        request = self.request
        return request if isinstance(request, bytes) else request.SerializeToString()


def request_id() -> str:
    return os.urandom(16).hex()


def split(sizes: NDArray[np.int64], most_rows: int = limits.ROWS) -> list[slice]:
    """Cut rows of these sizes into runs that each fit a request. There is always one run."""
    ends = np.cumsum(sizes)
    runs: list[slice] = []
    start = 0
    while start < len(sizes) or not runs:
        room = REQUEST_BYTES + (ends[start - 1] if start else 0)
        end = min(max(int(np.searchsorted(ends, room, "right")), start + 1), start + most_rows)
        runs.append(slice(start, end))
        start = end
    return runs


def is_small(queries: int, k: int) -> bool:
    return queries * k <= _SMALL_NEIGHBORS and queries <= 64


def path(method: str, service: ServiceDescriptor = SERVICE) -> str:
    return f"/{service.full_name}/{method}"


def responses_of(service: ServiceDescriptor) -> dict[str, Any]:
    """The class of each method's response."""
    return {method.name: GetMessageClass(method.output_type) for method in service.methods}


def too_large_for_proxy() -> ResourceExhausted:
    return ResourceExhausted(
        "a proxy refused the request as too large (HTTP 413); let it pass 64 MiB, which in "
        "nginx is `client_max_body_size 64m`"
    )


def timed_out() -> DeadlineExceeded:
    return DeadlineExceeded("no answer came within the timeout")
