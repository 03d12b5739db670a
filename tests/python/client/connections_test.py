"""Keepalive, fresh connections, error reasons, and the limit on calls in flight."""

import asyncio
import math
from contextlib import closing

import mla_client
import pytest
from faulty_proxy import DETAILS, status_with
from grpc import StatusCode
from mla_client import contract, statuses
from mla_client.blocking_runtime import BlockingRuntime
from mla_client.call_limit import CallLimit
from mla_client.runtime import CallFailed
from reference import SCALE, normal
from relay import Relay


@pytest.mark.parametrize(("as_released", "pings"), [(False, [True]), (True, [True, False])])
def test_only_a_server_that_allows_keepalive_goes_on_getting_it(
    proxy, monkeypatch, as_released, pings
):
    def note_options(runtime, target, credentials, options):
        dialled.append("grpc.keepalive_time_ms" in dict(options))
        return connect(runtime, target, credentials, options)

    dialled, connect = [], BlockingRuntime.connect
    monkeypatch.setattr(BlockingRuntime, "connect", note_options)
    proxy.as_released = as_released
    with mla_client.Client(proxy.address) as client:
        for _ in range(3):
            client.info()
    assert dialled == pings


@pytest.mark.slow
def test_info_dials_afresh_before_it_calls_a_server_down(connect, server):
    with closing(Relay(server.address)) as relay:
        client = connect(relay, connect_seconds=2)
        before = client.info()
        relay.forget()
        assert client.info().instance_id == before.instance_id and relay.connections == 2


def test_every_reason_of_the_contract_has_an_exception():
    reasons = set(contract.enum_names("ErrorReason", "ERROR_REASON_").values())
    assert reasons - {"UNSPECIFIED"} == set(statuses._BY_REASON)


@pytest.mark.parametrize(
    ("details", "kind"),
    [
        (status_with("OVERLOADED"), mla_client.Overloaded),
        (status_with("FROM_A_LATER_RELEASE"), mla_client.Overloaded),  # By the status code.
        (status_with("OVERLOADED").replace(b"mla-serve", b"a-gateway"), mla_client.CacheFull),
        (status_with("OVERLOADED")[:-3], mla_client.CacheFull),
        (b"", mla_client.CacheFull),
    ],
)
def test_words_count_only_when_our_server_gives_no_reason(details, kind):
    failure = CallFailed(StatusCode.RESOURCE_EXHAUSTED, "the cache is full", [(DETAILS, details)])
    assert type(statuses.from_failure("address", failure)) is kind


def test_the_limit_follows_what_is_answered_in_time():
    limit = CallLimit(timeout_seconds=1)
    tickets = [limit.admit(0) for _ in range(100)]
    for ticket in tickets[:40]:
        limit.finish(ticket, 0.9, answered=True, timed_out=False)
    assert limit.room == math.inf
    for ticket in tickets[40:]:
        limit.finish(ticket, 1, answered=False, timed_out=True)
    tickets = [limit.admit(1) for _ in range(21)]
    assert [ticket is None for ticket in tickets] == [False] * 20 + [True]
    for ticket in tickets[:16]:
        limit.finish(ticket, 1.1, answered=True, timed_out=False)
    for ticket in tickets[16:20]:
        limit.finish(ticket, 5, answered=False, timed_out=False)  # Cancelled.
    assert limit.room == 24
    assert all(limit.admit(11.5) for _ in range(100))


def test_calls_that_can_wait_long_are_never_refused():
    limit = CallLimit(timeout_seconds=60)
    limit.finish(limit.admit(0), 60, answered=False, timed_out=True)
    assert all(limit.admit(60) for _ in range(100))


@pytest.mark.slow
def test_after_missed_deadlines_the_excess_is_refused_unsent(proxy, transport):
    async def burst(client, sequence):
        proxy.plan("Decode", *["stall"] * 4)
        calls = (client.decode([sequence], 0, normal(1, 1), softmax_scale=SCALE) for _ in range(9))
        results = await asyncio.gather(*calls, return_exceptions=True)
        return [type(result).__name__ for result in results]

    async def main():
        options = {"transport": transport, "timeout_seconds": 2, "retry_seconds": 0}
        async with mla_client.AsyncClient(proxy.address, **options) as client:
            sequence = await client.sequence()
            assert "Overloaded" not in await burst(client, sequence)
            assert await burst(client, sequence) == ["TimedOut"] * 4 + ["Overloaded"] * 5
            assert proxy.calls["Decode"] == 9 + 4 and not sequence.lost

    asyncio.run(main())
