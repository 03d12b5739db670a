"""Decodes through shared memory at a Unix socket, which go on direct streams."""

import time
from concurrent.futures import ThreadPoolExecutor

import mla_client
import numpy as np
import pytest
from mla_client.asyncio_runtime import AsyncioChannel
from mla_client.blocking_runtime import BlockingChannel
from mla_client.connection import Connection
from mla_client.local_socket import DirectStream
from reference import SCALE, assert_attends, assert_holds, normal, prefilled, step


@pytest.fixture
def local(start_server, folder):
    return start_server(f"--listen=unix:{folder}/socket")


@pytest.fixture
def only_direct(monkeypatch):
    for channel in (BlockingChannel, AsyncioChannel):
        monkeypatch.delattr(channel, "open_stream")


def is_reachable(client):
    try:
        return bool(client.servers())
    except mla_client.Unavailable:
        return False


@pytest.mark.usefixtures("only_direct")
def test_a_restart_is_reported_and_then_they_go_on(connect, local):
    client = connect(local, transport="shm")
    old, rows = prefilled(client, 5)
    [rows] = step(client, [old], [rows])
    local.restart()
    with pytest.raises(mla_client.SequenceLost):
        step(client, [old], [rows])
    new, rows = prefilled(client, 7)
    step(client, [new], [rows])


@pytest.mark.usefixtures("only_direct")
def test_a_late_request_or_reply_is_not_taken_for_the_next(connect, local):
    options = {"timeout_seconds": 1, "connect_seconds": 1, "retry_seconds": 0, "give_up": False}
    client = connect(local, transport="shm", **options)
    sequence, rows = prefilled(client, 5)
    [rows] = step(client, [sequence], [rows])
    with local.frozen(), pytest.raises(mla_client.Unavailable, match="no reply within 1"):
        step(client, [sequence], [rows])
    # The client dialled in vain meanwhile, and gRPC pauses before it tries again.
    deadline = time.monotonic() + 30
    while not is_reachable(client):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    [rows] = step(client, [sequence], [rows])
    assert_holds(client, sequence, 0, rows)


@pytest.mark.usefixtures("only_direct")
def test_closing_the_client_ends_a_wait(connect, local):
    owner, rank = connect(local), connect(local, transport="shm")
    sequence, _ = prefilled(owner, 5)
    readers = rank.readers([sequence.share()])
    with ThreadPoolExecutor() as threads:
        wait = threads.submit(rank.decode, readers, 0, normal(1, 2), normal(1), softmax_scale=SCALE)
        time.sleep(0.3)
        rank.close()
        assert isinstance(wait.exception(20), mla_client.MlaError)


@pytest.mark.usefixtures("only_direct")
def test_a_request_too_large_for_one_is_a_call_of_its_own(connect, local):
    client = connect(local, transport="shm")
    sequence, rows = prefilled(client, 3, "x" * 120)
    query = normal(600, 1)
    output, lse = client.decode([sequence] * 600, 0, query, softmax_scale=SCALE)
    assert_attends(output[-1], lse[-1], query[-1], rows)
    assert_holds(client, sequence, 0, rows)


def test_a_socket_that_may_be_a_proxy_s_gets_all_the_calls(connect, local, folder, monkeypatch):
    for name in ("", ".shm"):
        (folder / f"proxy{name}").symlink_to(f"socket{name}")
    monkeypatch.delattr(DirectStream, "exchange")
    client = connect(f"unix:{folder}/proxy", transport="shm")
    sequence, rows = prefilled(client, 5)
    step(client, [sequence], [rows])


def test_grpc_serves_if_the_server_refuses_one(connect, local, monkeypatch):
    wrong_key = property(lambda _: 1, lambda *_: None)
    monkeypatch.setattr(Connection, "_direct_stream_key", wrong_key, raising=False)
    client = connect(local, transport="shm")
    sequence, rows = prefilled(client, 5)
    [rows] = step(client, [sequence], [rows])
    np.testing.assert_array_equal(sequence.read(0).to_float32(), rows)
