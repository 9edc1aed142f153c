"""When a failed call is sent again, and to which address. Nothing here does I/O.

Each transport runs the same loop: send to `attempts.address()`, and after an error sleep for
`attempts.pause_after(error)`, which raises once the call has failed for good.
"""

import random
import time

from nearkin._transport import common
from nearkin.core.endpoint import Endpoint
from nearkin.core.rpc import Rpc
from nearkin.errors import FailedPrecondition, NearkinError, Unavailable


class Failover:
    """What the calls of one client share: the address in use, and whether it is closed."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        #: A position in the addresses. It starts at random, so that clients spread over them.
        self.current = random.randrange(len(endpoint.addresses))
        self.closed = False


class Attempts:
    """The attempts at one call.

    Only `Unavailable` is retried, which request ids make safe for writes. A refusal for overload
    is not, since each repeat would add to the load.
    """

    __slots__ = ("_failover", "_failures", "_tried", "deadline")

    def __init__(self, failover: Failover, rpc: Rpc) -> None:
        #: A `time.monotonic` value, for all the attempts together.
        self.deadline = failover.endpoint.deadline(rpc)
        self._failover = failover
        self._failures = 0
        self._tried = failover.current

    def address(self) -> str:
        """Where to send the next attempt."""
        if self._failover.closed:
            raise FailedPrecondition("the client is closed")
        return self._failover.endpoint.addresses[self._tried]

    def pause_after(self, error: NearkinError) -> float:
        """The seconds to wait before the next attempt. If there is to be none, this raises."""
        if not isinstance(error, Unavailable):
            raise error
        addresses = self._failover.endpoint.addresses
        failed = addresses[self._tried]
        self._failover.current = self._tried = (self._tried + 1) % len(addresses)
        # Waiting helps only once every other address has been tried.
        pauses = (0.0,) * (len(addresses) - 1) + common.RETRY_PAUSES
        if self._failures < len(pauses):
            pause = pauses[self._failures] * random.uniform(0.8, 1.2)
            self._failures += 1
            if time.monotonic() + pause < self.deadline:
                return pause
        raise Unavailable(f"the nearkin server at {failed} is unavailable: {error}") from None


#: By thread, the blocking call that it is making with gRPC, from its first attempt to its last.
under_way: dict[int, Attempts] = {}
