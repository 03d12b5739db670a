"""Three server processes behind one client."""

import collections
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import mla_client
import numpy as np
import pytest
from grpc import StatusCode
from mla_client import contract
from mla_client.blocking_runtime import BlockingRuntime, drive
from reference import SCALE, assert_holds, normal, pages_used, prefilled, step


def homes(sequences):
    return collections.Counter(sequence.addresses[0] for sequence in sequences)


def test_placement_by_free_pages(connect, three, drain):
    client = connect(*three)
    first, second, third = (server.address for server in three)
    burst = [client.sequence() for _ in range(9)]
    assert homes(burst) == {first: 3, second: 3, third: 3}
    for sequence in burst:
        sequence.release()

    client.sequence(on=first).reserve(1000)
    client.sequence(on=third).reserve(500)
    parent, rows = prefilled(client, 600)
    assert parent.addresses == parent.fork().addresses == (second,)
    assert prefilled(client, 1)[0].addresses == (third,)

    drain(three[2])
    drain(three[1])
    assert homes(client.sequence() for _ in range(3)) == {first: 3}
    copy = parent.fork(length=77)
    assert copy.addresses == (first,)
    assert_holds(client, copy, 1, rows[:77])
    drain(three[0])
    for call in (client.sequence, parent.fork, parent.move, client.evacuate):
        with pytest.raises(mla_client.Draining):
            call()
    step(client, [parent], [rows])


def test_a_batch_goes_to_its_servers_at_once_and_returns_in_order(connect, three, make_proxy):
    proxies = [make_proxy(server) for server in three]
    client = connect(*proxies)
    filled = [prefilled(client, 5 + n, on=proxies[n].address) for n in (2, 0, 1, 0, 2, 2)]
    sequences, rows = map(list, zip(*filled, strict=True))
    for proxy in proxies:
        proxy.plan("Decode", "stall")
    with ThreadPoolExecutor() as threads:
        decoding = threads.submit(step, client, sequences, rows)
        for resume in [proxy.wait_for_stall() for proxy in proxies]:
            resume()
        decoding.result()
    assert [proxy.calls["Decode"] for proxy in proxies] == [1, 1, 1]


def generate(client, before_step=lambda step, sequences: None):
    """A toy model, whose next token depends on every bit of both layers' attention."""
    words = np.random.default_rng(1).standard_normal((256, 576), np.float32)
    sequences = [client.sequence() for _ in range(6)]
    for index, sequence in enumerate(sequences):
        for layer in range(2):
            sequence.write(layer, words[index + layer : 20 * index + 9])
    tokens = [np.arange(6)]
    for index in range(16):
        before_step(index, sequences)
        state = tokens[-1]
        for layer in range(2):
            query = words[(state[:, None] + [1, 2]) % 256]
            output, _ = client.decode(sequences, layer, query, words[state], softmax_scale=SCALE)
            state = output.view(np.uint8).sum(axis=(1, 2), dtype=int) % 251
        tokens.append(state)
    return np.array(tokens)


@pytest.mark.slow
@pytest.mark.parametrize("kv_format", ["bf16", "fp8", "mxfp4"])
def test_draining_in_mid_generation_gives_the_same_tokens(connect, start_server, kv_format):
    servers = [start_server(f"--kv-format={kv_format}") for _ in range(3)]
    transport = {"bf16": "unary", "fp8": "shm", "mxfp4": "stream"}[kv_format]
    with connect(*servers, transport=transport) as client:
        expected = generate(client)
    assert len(np.unique(expected)) > 30
    client = connect(*servers, transport=transport, chunk_bytes=8192)
    drained = servers[1].address

    def before_step(index, sequences):
        if index == 4:
            assert client.evacuate() == [] and client.drain(drained) == 2
        if index == 8:
            leaving = [sequence for sequence in sequences if sequence.addresses == (drained,)]
            before = leaving[0].read(1)
            assert client.evacuate() == [sequence.id for sequence in leaving]
            after = leaving[0].read(1)
            assert before.data.tobytes() == after.data.tobytes()
            np.testing.assert_array_equal(before.scales, after.scales)
            assert client.drain(drained) == 0
            servers[1].stop()

    np.testing.assert_array_equal(generate(client, before_step), expected)


def test_a_killed_server_loses_only_its_own_sequences(connect, start_server, transport):
    servers = [start_server() for _ in range(3)]
    client = connect(*servers, transport=transport, retry_seconds=0.2)
    filled = [prefilled(client, 9, on=servers[n % 3].address) for n in range(6)]
    sequences, rows = map(list, zip(*filled, strict=True))
    spread, _ = prefilled(client, 9, spread=3)
    rows = step(client, sequences, rows)
    servers[1].kill()
    with pytest.raises(mla_client.SequenceLost) as caught:
        step(client, sequences, rows)
    assert caught.value.sequence_ids == (sequences[1].id, sequences[4].id)
    assert client.renew() == [spread.id]
    assert [info.sequences for info in client.servers()] == [2, 2]

    for index in (1, 4):
        sequences[index], rows[index] = prefilled(client, 4)
    step(client, sequences, rows)


def test_a_move_that_fails_leaves_the_sequence_where_it_was(connect, three, start_server, proxy):
    small = start_server("--cache-bytes=100KiB")
    client = connect(three[1], small, proxy, retry_seconds=0)
    sequence, rows = prefilled(client, 100, on=three[1].address)
    sequence.reserve(160)
    with pytest.raises(mla_client.CacheFull):
        sequence.move(small.address)
    proxy.plan("WriteKv", None, "delay")
    with pytest.raises(mla_client.Unavailable):
        sequence.move(proxy.address)
    assert [info.sequences for info in client.servers()] == [1, 0, 0]
    [longer] = step(client, [sequence], [rows])

    sequence.move()
    assert (sequence.addresses, pages_used(client)) == ((proxy.address,), [0, 0, 10])
    assert proxy.deliver() == ["ABORTED"]
    assert_holds(client, sequence, 0, longer)
    assert_holds(client, sequence, 1, rows)


def test_a_sequence_that_fits_nowhere_does_not_hold_up_the_rest(
    connect, server, start_server, drain
):
    small = start_server("--cache-bytes=100KiB")
    client = connect(server, small)
    sequences = [prefilled(client, length, on=server.address)[0] for length in (100, 5)]
    drain(server)
    with pytest.raises(mla_client.CacheFull):
        client.evacuate()
    assert [sequence.addresses for sequence in sequences] == [(server.address,), (small.address,)]


def test_no_sequence_s_trouble_stops_an_evacuation(connect, three, proxy, drain):
    client = connect(three[1], proxy, retry_seconds=0)
    sequences = [prefilled(client, 5, on=three[1].address)[0] for _ in range(4)]
    drain(three[1])
    overloaded = (StatusCode.RESOURCE_EXHAUSTED, "busy", "OVERLOADED")
    proxy.plan("WriteKv", overloaded, "drop", (StatusCode.INVALID_ARGUMENT, "a bad row"))
    with pytest.raises(mla_client.Overloaded):
        client.evacuate()
    assert homes(sequences) == {three[1].address: 3, proxy.address: 1}
    assert client.evacuate() == [sequence.id for sequence in sequences[:3]]


@pytest.mark.slow
@pytest.mark.parametrize("fills_the_socket", [False, True])
def test_a_frozen_server_loses_its_sequences_and_frees_them_later(
    connect, start_server, fills_the_socket
):
    server = start_server()
    client = connect(server, timeout_seconds=1.5, connect_seconds=1.5, retry_seconds=0)
    (used, rows), (unused, other_rows) = prefilled(client, 5), prefilled(client, 5)
    with ThreadPoolExecutor() as threads, server.frozen():
        if fills_the_socket:
            query = np.zeros((100, 128, 576), np.float32)
            decoding = threads.submit(client.decode, [used] * 100, 0, query, softmax_scale=SCALE)
        else:
            decoding = threads.submit(step, client, [used], [rows])
        assert isinstance(decoding.exception(30), mla_client.SequenceLost)
    assert client.info().sequences == 1 and used.lost
    step(client, [unused], [other_rows])


def test_a_blocking_channel_closes_without_the_call_that_it_left_behind(start_server):
    server, method = start_server(), contract.SERVICE + "GetInfo"
    channel = BlockingRuntime().connect(server.address, None, [("grpc.enable_http_proxy", 0)])
    drive(channel.call(method, b"", (), 60))
    with ThreadPoolExecutor() as threads, server.frozen():
        calling = threads.submit(drive, channel.call(method, bytes(30 << 20), (), 0.2))
        assert calling.exception(30).code.name == "DEADLINE_EXCEEDED"
        threads.submit(drive, channel.close()).result(30)


def test_a_client_of_many_servers_works_after_the_main_thread_has_ended(three):
    program = """
import atexit, sys, threading, mla_client
client = mla_client.Client(sys.argv[1:])
atexit.register(client.close)
def work():
    threading.main_thread().join()
    print(len(client.sequence(spread=3).addresses))
threading.Thread(target=work).start()
"""
    addresses = [server.address for server in three]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-B", "-c", program, *addresses]
    assert subprocess.check_output(command, env=environment, timeout=60) == b"3\n"
    with mla_client.Client(addresses) as client:
        assert client.list_sequences() == []


def test_the_last_owner_does_not_move_what_has_been_taken_over(connect, three, drain):
    first, second = connect(*three), connect(*three)
    old, rows = prefilled(first, 5, on=three[0].address)
    new = second.attach(old.id)
    drain(three[0])
    assert first.evacuate() == []
    first.close()
    assert_holds(second, new, 0, rows)


def test_a_release_during_a_move_frees_both_copies(connect, three, proxy):
    client = connect(three[1], proxy)
    sequence, _ = prefilled(client, 5, on=three[1].address)
    proxy.plan("WriteKv", None, "stall")
    with ThreadPoolExecutor() as threads:
        moving = threads.submit(sequence.move)
        resume = proxy.wait_for_stall()
        sequence.release()
        resume()
        with pytest.raises(mla_client.InvalidRequest, match="released"):
            moving.result()
    assert [info.sequences for info in client.servers()] == [0, 0]


def test_a_spread_sequence_outgrows_any_one_server(connect, start_server, transport):
    servers = [start_server(f"--cache-bytes={8 * 16 * 2 * 1152}") for _ in range(3)]
    client = connect(*servers, transport=transport)
    with pytest.raises(mla_client.CacheFull), client.sequence() as whole:
        whole.write(0, normal(300))
    spread, rows = prefilled(client, 300, spread=3, stripe_rows=16)
    assert sorted(pages_used(client)) == [6, 6, 7]
    plain, short = prefilled(client, 3)
    for _ in range(6):  # Into the next stripe.
        rows, short = step(client, [spread, plain], [rows, short])
    np.testing.assert_array_equal(spread.read(0, 30, 70).to_float32(), rows[30:100])
    assert_holds(client, spread, 0, rows)


def test_a_spread_sequence_rolls_back_forks_and_moves(connect, three, drain):
    client = connect(*three)
    spread, rows = prefilled(client, 50, spread=3, stripe_rows=4)
    spread.truncate(3)  # Two parts are now empty.
    assert_holds(client, spread, 0, rows[:3])
    client.decode([spread], 0, normal(1, 8, 2), rows[None, 3:11], softmax_scale=SCALE)
    fork = spread.fork()
    drain(three[0])
    assert client.evacuate() == [spread.id, fork.id]
    assert three[0].address not in spread.addresses
    step(client, [fork, spread], [rows[:11]] * 2)
    assert_holds(client, fork, 1, rows[:3])
    with pytest.raises(mla_client.Draining, match="2 of 3 servers"):
        client.sequence(spread=3)


def test_a_name_is_resolved_again_and_again(connect, start_server, monkeypatch):
    port = start_server("--listen=127.0.0.2:0").address.split(":")[1]
    for host in ("127.0.0.3", "127.0.0.4"):
        start_server(f"--listen={host}:{port}")
    records, resolve = ["127.0.0.2", "127.0.0.3", "127.0.0.2"], socket.getaddrinfo

    def headless_service(host, *args, **options):
        if host != "mla.test" or not records:
            raise socket.gaierror("no such name")
        return [answer for ip in records for answer in resolve(ip, *args, **options)]

    def hosts():
        return [info.address.split(":")[0] for info in client.servers()]

    monkeypatch.setattr(socket, "getaddrinfo", headless_service)
    client = connect(f"mla.test:{port}", resolve_seconds=0)
    assert hosts() == ["127.0.0.2", "127.0.0.3"]
    sequence, rows = prefilled(client, 5, on=f"127.0.0.2:{port}")
    records[:] = ["127.0.0.3", "127.0.0.4"]
    assert hosts() == hosts() == records
    step(client, [sequence], [rows])  # Its server has left the name, but still serves it.
    records.clear()
    assert hosts() == ["127.0.0.3", "127.0.0.4"]
    with pytest.raises(mla_client.Unavailable, match=r"cannot resolve 'other\.test'"):
        connect("other.test:1").info()


def test_servers_that_are_down_twice_listed_or_different(connect, server, proxy, start_server):
    late = start_server()
    late.kill()
    client = connect(late, server, proxy, f"localhost:{server.address.split(':')[1]}")
    assert [info.address for info in client.servers()] == [server.address]
    assert client.sequence().addresses == (server.address,)
    with pytest.raises(mla_client.Unavailable, match=late.address):
        connect(late).info()
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(connect(late, retry_seconds=60).sequence)
        late.restart()
        assert waiting.result().addresses == (late.address,)
    with pytest.raises(mla_client.InvalidRequest, match=r"2 layers and .* 3 layers"):
        connect(server, start_server("--layers=3")).sequence()


def test_a_rolling_change_of_cache_format(connect, three, start_server, drain, caplog):
    new = start_server("--kv-format=fp8", "--cache-bytes=128MiB")
    client = connect(*three[:2], new)
    direct, rows = prefilled(client, 20)
    assert direct.addresses == (new.address,)
    moved = client.sequence(on=three[0].address)
    moved.write(0, rows)
    moved.move()
    assert moved.addresses == (three[1].address,) and "rounded" not in caplog.text
    spread = client.sequence(spread=3)
    with pytest.raises(mla_client.InvalidRequest, match="spread over caches of"):
        spread.read(0)
    spread.release()

    drain(three[0])
    drain(three[1])
    assert client.evacuate() == [moved.id] and "rounded from bf16 to fp8" in caplog.text
    assert_holds(client, moved, 0, direct.read(0).to_float32())


def test_listing_goes_through_every_page_and_server(three):
    with mla_client.Client([server.address for server in three]) as client:
        parent, _ = prefilled(client, 17, "listed/", on=three[1].address)
        ids = [parent.id] + [f"listed/{n:04}" for n in range(1030)]
        client.fork([parent] * 1030, ids=ids[1:])  # More than one call takes.
        ids.append(client.sequence("listed/\n", on=three[2].address).id)
        client.sequence("not listed")
        listed = client.list_sequences("listed/")
    assert [each.sequence_id for each in listed] == ids
    assert (listed[0].address, listed[0].length, listed[0].pages) == (three[1].address, 17, 2)
