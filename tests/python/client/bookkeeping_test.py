"""Calls that take many sequences and layers."""

import mla_client
import numpy as np
import pytest
from grpc import StatusCode
from reference import BF16, assert_holds, normal, pages_used, prefilled, step

DRAINING = (StatusCode.FAILED_PRECONDITION, "the server is draining", "DRAINING")


def assert_all_hold(client, sequences, rows):
    for found, expected in zip(client.read(sequences), rows, strict=True):
        np.testing.assert_array_equal(found.to_float32(), expected)


@pytest.mark.parametrize("as_released", [False, True])
def test_each_is_one_call_or_falls_back(connect, proxy, transport, as_released):
    proxy.as_released = as_released
    client = connect(proxy, transport=transport)
    rows = [normal(2, count) for count in (20, 0, 3, 17)]
    parents = client.create(4)
    client.write(parents, rows)
    forks = client.fork([parents[0], parents[0], parents[3]], lengths=[None, 5, 17])
    client.truncate(parents, [9, 0, 9, 16])
    expected = [rows[0][:, :9], rows[1], rows[2], rows[3][:, :16], rows[0], rows[0][:, :5], rows[3]]
    assert_all_hold(client, parents + forks, expected)
    client.release(parents + forks)
    del proxy.calls["GetInfo"]
    plural = ["CreateSequences", "ForkSequences", "TruncateSequences", "ReleaseSequences"]
    once = dict.fromkeys([*plural, "WriteKvBatch", "ReadKvBatch"], 1)
    assert not proxy.calls.keys() & once if as_released else proxy.calls == once
    assert pages_used(client) == [0]


@pytest.mark.parametrize("fault", ["drop", "delay"])
def test_retries_and_late_duplicates_are_harmless(connect, proxy, fault):
    client = connect(proxy, chunk_bytes=10 * 2 * 2304)
    for method in ("CreateSequences", "ForkSequences", "TruncateSequences", "ReadKvBatch"):
        proxy.plan(method, fault)
    proxy.plan("WriteKvBatch", fault, None, None, fault)
    batch, rows = client.create(["a", "b"]), normal(2, 2, 25)
    client.write(batch, rows)
    client.truncate(batch, 20)
    batch += client.fork(batch)
    client.write(batch, [each[:, 20:] for each in (*rows, *rows)])
    assert len(proxy.deliver()) == (5 if fault == "delay" else 0)
    assert_all_hold(client, batch, [*rows, *rows])


def test_chosen_layers_rows_and_dtypes_over_several_servers(connect, three, start_server):
    client = connect(*three, chunk_bytes=16384)
    batch = [*client.create(6), client.sequence(spread=3, stripe_rows=4)]
    assert sorted(it.addresses[0] for it in batch[:6]) == sorted([it.address for it in three] * 2)
    rows = normal(7, 2, 30)
    client.write(
        batch, [it.astype(BF16) if n % 2 else it for n, it in enumerate(rows)], layers=[1, 0]
    )
    client.write(batch, rows[:, 1:, :3], layers=[1], positions=10)
    for sequence, (second, first) in zip(batch, rows, strict=True):
        assert_holds(client, sequence, 0, first)
        assert_holds(client, sequence, 1, np.vstack([second[:10], first[:3]]))
    for call in (lambda: client.read(batch), lambda: client.write(batch, rows)):
        with pytest.raises(mla_client.InvalidRequest, match="hold 13 to 30 rows"):
            call()
    found = client.read(batch, layers=[1, 0], positions=2, counts=7)
    np.testing.assert_array_equal([it.to_float32() for it in found], rows[:, :, 2:9])

    other = connect(start_server("--kv-format=fp8"))  # Rows with scales come back bit for bit.
    swapped, again = other.create(2), other.create(2)
    other.write(swapped, rows[:2])
    other.write(again, saved := other.read(swapped))
    assert_all_hold(other, again, [it.to_float32() for it in saved])


def test_create_and_fork_are_all_or_nothing(connect, three, proxy):
    client, stranger = connect(proxy, three[1], retry_seconds=0), connect(three[0])
    taken, rows = prefilled(stranger, 3, "taken")
    for ids in (["a", "b", "a"], ["a", "b", "taken"]):
        with pytest.raises(mla_client.SequenceExists):
            client.create(ids, on=proxy.address)
    parents = [client.sequence(on=it.address) for it in (three[1], proxy, proxy)]
    proxy.plan("ForkSequences", "drop")
    with pytest.raises(mla_client.Unavailable):
        client.fork(parents)
    assert [info.sequences for info in client.servers()] == [3, 1]
    assert_holds(stranger, taken, 0, rows)

    proxy.plan("CreateSequences", DRAINING)
    proxy.plan("ForkSequences", DRAINING)
    assert {it.addresses for it in client.create(6)} == {(three[1].address,)}
    assert len(client.fork(parents)) == 3


def test_a_retried_create_does_not_adopt_a_batch_with_a_stranger_s_id(connect, proxy, server):
    stranger = connect(server)
    taken, rows = prefilled(stranger, 3, "taken")
    proxy.plan("CreateSequences", "delay")
    with pytest.raises(mla_client.SequenceExists):
        connect(proxy).create(["free", "taken"])
    assert_holds(stranger, taken, 0, rows)


def test_a_failed_write_grows_nothing_on_any_server(connect, server, start_server):
    small = start_server(f"--cache-bytes={2 * 16 * 2 * 1152}")
    client = connect(server, small, chunk_bytes=16384)
    batch, rows = [client.sequence(on=it.address) for it in (server, small)], normal(2, 2, 40)
    client.write(batch, rows[:, :, :5])
    with pytest.raises(mla_client.CacheFull):
        client.write(batch, rows[:, :, 5:])
    assert pages_used(client) == [1, 1]
    assert_all_hold(client, batch, rows[:, :, :5])


def test_a_release_spares_what_has_been_taken_over(connect, server):
    first, second = connect(server), connect(server)
    batch = first.create(3)
    kept = second.attach(batch[1].id)
    first.release(batch)
    assert [it.sequence_id for it in second.list_sequences()] == [kept.id]


@pytest.mark.parametrize("draft_rows", [0, 7])
def test_a_failed_step_is_undone_beside_a_draft_layer(connect, server, draft_rows):
    client = connect(server)
    batch, rows = client.create(2), normal(16)
    for sequence in batch:
        sequence.write(0, rows)
        sequence.write(1, rows[:draft_rows])
    pages = pages_used(client)
    with pytest.raises(KeyError), client.step(batch):
        step(client, batch, [rows] * 2)
        step(client, batch[:1], [rows[:draft_rows]], layer=1)
        raise KeyError
    assert pages_used(client) == pages
    with client.step(batch):
        longer = step(client, batch, [rows] * 2)
    batch[0].detach()
    sequence = client.attach(batch[0].id)  # The server agrees.
    assert_holds(client, sequence, 0, longer[0])
    assert_holds(client, sequence, 1, rows[:draft_rows])


def test_a_step_is_undone_when_a_server_dies(connect, server, start_server):
    dying = start_server()
    client = connect(server, dying, retry_seconds=0)
    batch = [client.sequence(on=it.address) for it in (server, dying)]
    with pytest.raises(mla_client.SequenceLost), client.step(batch):
        step(client, batch, [normal(0)] * 2)
        dying.kill()
        step(client, batch, [normal(0)] * 2, layer=1)
    assert batch[0].lengths == (0, 0) and batch[1].lost


def test_no_sequences_need_no_server(connect):
    client = connect("unix:/nonexistent/socket")
    assert client.create(0) == client.fork([]) == client.read([]) == client.readers([]) == []
    for call in (client.write, client.truncate, client.keep):
        call([], [])
    client.release([])
