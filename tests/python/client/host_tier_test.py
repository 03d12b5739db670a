"""Idle sequences that move to a server's host memory, and come back. Its pool has 8 pages."""

import time
from concurrent.futures import ThreadPoolExecutor

import mla_client
import pytest
from reference import assert_holds, prefilled, step

PAGE_BYTES = 16 * 2 * 1152
PARK_SECONDS = 0.005


@pytest.fixture
def tiered(start_server):
    sizes = (f"--cache-bytes={8 * PAGE_BYTES}", f"--host-cache-bytes={32 * PAGE_BYTES}")
    return start_server(*sizes, f"--park-after={PARK_SECONDS}s")


def after_a_pause(call, *args, **options):
    time.sleep(4 * PARK_SECONDS)
    return call(*args, **options)


def crowded_out(client, **placement):
    """Returns the rows of two sequences, whose 3 pages each are all on the host."""
    sequences = dict(prefilled(client, length, **placement) for length in (40, 47))
    with client.sequence(**placement) as ballast:
        after_a_pause(ballast.reserve, 8 * 16)
    return sequences


def test_a_fetch_brings_them_back_ahead_of_their_calls(connect, tiered):
    client = connect(tiered)
    rows = crowded_out(client)
    first, second = rows
    assert (client.info().host_pages, client.info().held_host_pages) == (32, 6)
    first.fetch()
    assert client.info().held_host_pages == 3
    client.fetch([second, first, second])
    assert client.info().held_host_pages == 0
    for sequence, own in rows.items():
        assert_holds(client, sequence, 1, own)


def test_any_call_brings_them_back(connect, tiered, server, transport):
    client = connect(tiered, server, transport=transport)
    rows = crowded_out(client, on=tiered.address)
    first, second = rows
    fork = first.fork()
    step(client, [fork], [rows[first]])
    second.move()
    for sequence, own in rows.items():
        assert_holds(client, sequence, 0, own)


def test_a_fetch_is_refused_while_there_is_no_room(connect, tiered):
    client = connect(tiered)
    rows = crowded_out(client)
    with client.sequence() as ballast:
        ballast.reserve(3 * 16)
        with pytest.raises(mla_client.CacheFull):
            after_a_pause(client.fetch, list(rows))
    client.fetch(list(rows))
    step(client, list(rows), list(rows.values()))


def test_a_fetch_may_overlap_a_decode_and_a_move(connect, three, proxy):
    client = connect(proxy, three[1])
    sequence, rows = prefilled(client, 20, on=proxy.address)
    proxy.plan("FetchSequences", "stall and drop")
    with ThreadPoolExecutor() as threads:
        fetching = threads.submit(sequence.fetch)
        resume = proxy.wait_for_stall()
        [rows] = step(client, [sequence], [rows])
        sequence.move()
        resume()
        fetching.result()
    assert_holds(client, sequence, 0, rows)


def test_a_fetch_finds_a_loss_and_passes_older_servers_over(connect, tiered, proxy):
    proxy.as_released = True
    client = connect(tiered, proxy)
    spread, lost = client.sequence(spread=2), client.sequence(on=tiered.address)
    client.fetch([spread, *client.readers([lost.share()])])
    tiered.restart()
    with pytest.raises(mla_client.SequenceLost):
        lost.fetch()
    assert spread.lost and proxy.calls["FetchSequences"] == 0
