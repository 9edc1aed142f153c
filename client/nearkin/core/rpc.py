"""Calls to a server: their names, their ids, and the sizes that they are cut to."""

import uuid
from typing import NamedTuple

import numpy as np
from google.protobuf.message import Message
from numpy.typing import NDArray

from nearkin.core import limits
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
    return uuid.uuid4().hex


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


def path(method: str) -> str:
    return f"/{SERVICE.full_name}/{method}"
