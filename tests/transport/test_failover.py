"""The SDK's policy for retries and failover, which needs no server."""

import pytest

import nearkin
from nearkin._transport.retries import Attempts, Failover
from nearkin.core.endpoint import Endpoint
from nearkin.core.rpc import Rpc


def attempts_of(failover):
    return Attempts(failover, Rpc("Count", None))


def fail_for_good(attempts):
    """The addresses that are tried while none answers, and the pauses between them."""
    tried, pauses = [], []
    with pytest.raises(nearkin.Unavailable, match="is unavailable: refused"):
        while True:
            tried.append(attempts.address())
            pauses.append(attempts.pause_after(nearkin.Unavailable("refused")))
    return tried, pauses


@pytest.mark.parametrize("count", [1, 2, 12])
def test_every_address_is_tried_before_the_first_pause(count):
    addresses = [f"127.0.0.1:{port}" for port in range(1, count + 1)]
    tried, pauses = fail_for_good(attempts_of(Failover(Endpoint.of(addresses))))
    assert set(tried[:count]) == set(addresses)
    assert sum(pauses[: count - 1]) == 0
    assert 2.4 < sum(pauses) < 3.8


def test_no_pause_passes_the_deadline():
    _, pauses = fail_for_good(attempts_of(Failover(Endpoint.of("127.0.0.1:1", timeout=0.6))))
    assert max(pauses, default=0) < 0.6


def test_later_calls_begin_at_the_address_that_took_over():
    failover = Failover(Endpoint.of(["127.0.0.1:1", "127.0.0.1:2"]))
    together = [attempts_of(failover) for _ in range(2)]
    failed = together[0].address()
    for attempts in together:
        attempts.pause_after(nearkin.Unavailable())
    assert attempts_of(failover).address() != failed


@pytest.mark.parametrize(
    "kind", [nearkin.ResourceExhausted, nearkin.DeadlineExceeded, nearkin.NearkinError]
)
def test_other_errors_are_not_retried(kind):
    error = kind("no")
    with pytest.raises(kind) as caught:
        attempts_of(Failover(Endpoint.of("127.0.0.1:1"))).pause_after(error)
    assert caught.value is error
