"""Sequences do not expire while their owner is waiting for the client."""

import time
from concurrent.futures import ThreadPoolExecutor

import mla_client
import pytest
from grpc import StatusCode
from reference import assert_holds, prefilled, step

pytestmark = pytest.mark.slow

LEASE_SECONDS = 3
LEASE = f"--idle-lease={LEASE_SECONDS}s"


@pytest.mark.parametrize("as_released", [False, True])
def test_an_evacuation_outlasts_the_lease(connect, start_server, make_proxy, as_released):
    source, target = (make_proxy(start_server(LEASE)) for _ in range(2))
    source.as_released = target.as_released = as_released
    client = connect(source, target)
    filled = [prefilled(client, 3, on=source.address) for _ in range(3)]
    client.drain(source.address)
    target.plan("WriteKv", None, None, "stall")  # One has moved, one is moving, and one waits.
    with ThreadPoolExecutor() as threads:
        evacuating = threads.submit(client.evacuate)
        resume = target.wait_for_stall()
        time.sleep(1.5 * LEASE_SECONDS)
        resume()
        assert evacuating.result() == [sequence.id for sequence, _ in filled]
    for sequence, rows in filled:
        assert_holds(client, sequence, 1, rows)


def test_refused_calls_keep_leases_and_answered_ones_only_their_own(start_server, make_proxy):
    proxy = make_proxy(start_server(LEASE))
    with mla_client.Client(proxy.address, retry_seconds=0) as client:
        (busy, rows), forgotten = prefilled(client, 3), client.sequence()
        end = time.monotonic() + 1.5 * LEASE_SECONDS
        while time.monotonic() < end:
            proxy.plan("Decode", (StatusCode.RESOURCE_EXHAUSTED, "unseen by the server"))
            with pytest.raises(mla_client.Overloaded):
                step(client, [busy], [rows])
            time.sleep(0.05)
        deadline = time.monotonic() + 60
        while client.info().sequences == 2 and time.monotonic() < deadline:
            [rows] = step(client, [busy], [rows])
            time.sleep(0.05)
        assert client.renew() == [forgotten.id]
