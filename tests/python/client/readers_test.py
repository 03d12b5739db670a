"""One rank writes a sequence, and others read it."""

import pickle
import time
from concurrent.futures import ThreadPoolExecutor

import mla_client
import numpy as np
import pytest
from mla_client import InvalidRequest, plan
from reference import SCALE, assert_attends, assert_holds, normal, prefilled, step


def follow(client, *sequences):
    return client.readers(pickle.loads(pickle.dumps([it.share() for it in sequences])))


def read_ahead(proxy, rank, readers, writer, sequences, seen, **options):
    """The reader's decode comes first. Each token must see the history and its entry of `seen`."""
    query, new = normal(1, len(seen), 2) / 4, normal(1, len(seen))
    history = sequences[0].read(0).to_float32()
    options["softmax_scale"] = SCALE
    with ThreadPoolExecutor() as threads:
        before = proxy.calls["Decode"]
        reading = threads.submit(rank.decode, readers, 0, query, 0 * new, **options)
        while proxy.calls["Decode"] == before and not reading.done():
            time.sleep(0.005)
        time.sleep(0.03)
        assert not reading.done(), reading.result()
        writer.decode(sequences, 0, -query, new, **options)
        output, lse = reading.result()
    for token, own in enumerate(seen):
        rows = np.vstack([history, new[0, own]])
        assert_attends(output[0, token], lse[0, token], query[0, token], rows)


def test_a_reader_waits_for_its_rows(connect, proxy, transport, monkeypatch):
    writer, rank = connect(proxy), connect(proxy, transport=transport)
    sequence, _ = prefilled(writer, 15)
    readers = follow(rank, sequence)
    for _ in range(2):
        read_ahead(proxy, rank, readers, writer, [sequence], [[0]])
    tree = {"parents": [[-1, 0, 0]]}
    read_ahead(proxy, rank, readers, writer, [sequence], [[0], [0, 1], [0, 2]], **tree)
    with pytest.raises(InvalidRequest, match="expected a new share"):
        step(rank, readers, [normal(0)])
    with pytest.raises(InvalidRequest, match="expected keep or truncate"):
        sequence.share()
    writer.keep([sequence], [[0, 2]])
    readers = follow(rank, sequence)
    monkeypatch.setattr(plan, "CALL_BYTES", 100_000)  # Cuts the next one.
    read_ahead(proxy, rank, readers, writer, [sequence], [[*range(n + 1)] for n in range(20)])
    assert readers[0].lengths == sequence.lengths == (39, 15)
    rank.close()
    assert writer.info().sequences == 1


@pytest.mark.parametrize("method", ["Decode", "TruncateSequence"])
def test_it_never_sees_rows_that_a_failed_call_has_left(connect, proxy, method):
    writer, rank = connect(proxy, retry_seconds=0), connect(proxy)
    sequence, rows = prefilled(writer, 5)
    proxy.plan(method, "drop" if method == "Decode" else "delay")
    with pytest.raises(mla_client.Unavailable):
        step(writer, [sequence], [rows]) if method == "Decode" else sequence.truncate(2)
    for each in (sequence.fork(), sequence):
        read_ahead(proxy, rank, follow(rank, each), writer, [each], [[0]])


def test_the_rows_of_a_failed_decode_are_dropped_for_an_earlier_share(connect, proxy):
    writer, rank = connect(proxy, retry_seconds=0), connect(proxy)
    sequence, rows = prefilled(writer, 5)
    readers = follow(rank, sequence)
    proxy.plan("Decode", "drop")
    with pytest.raises(mla_client.Unavailable):
        step(writer, [sequence], [rows])
    with pytest.raises(mla_client.RowsReplaced):
        step(rank, readers, [rows])
    read_ahead(proxy, rank, follow(rank, sequence), writer, [sequence], [[0]])


@pytest.mark.parametrize("in_a_step", [False, True])
def test_nor_does_it_get_those_that_follow_a_failure(proxy, in_a_step):
    with (
        mla_client.Client(proxy.address, retry_seconds=0) as writer,
        mla_client.Client(proxy.address) as rank,
    ):
        sequence, rows = prefilled(writer, 5)
        readers = follow(rank, sequence)
        proxy.plan("Decode", "delay")
        with pytest.raises(mla_client.Unavailable), writer.step([sequence] * in_a_step):
            step(writer, [sequence], [rows])
        step(writer, [sequence], [rows])
        with pytest.raises(mla_client.RowsReplaced):
            step(rank, readers, [rows])


def test_it_follows_a_decode_with_no_new_rows(connect, proxy):
    writer, rank = connect(proxy), connect(proxy, timeout_seconds=5)
    (sequence, rows), query = prefilled(writer, 5), normal(1, 2)
    sequence.write(0, normal(3), position=2)  # Only this layer learns of the rollback.
    readers = follow(rank, sequence)
    for client, batch in [(writer, [sequence]), (rank, readers)] * 2:
        output, lse = client.decode(batch, 1, query, softmax_scale=SCALE)
        assert_attends(output[0], lse[0], query[0], rows)
    assert proxy.calls["WriteKvBatch"] == 1


def test_a_share_is_good_until_its_rows_go(connect, three):
    writer, rank = connect(*three[:2]), connect(*three[:2], timeout_seconds=0.5)
    sequence, rows = prefilled(writer, 5)
    [reader] = follow(rank, sequence)
    with pytest.raises(mla_client.RowsNotWritten):
        step(rank, [reader], [rows])
    assert reader.lengths == (5, 5)

    sequence.write(0, normal(3), position=4)
    with pytest.raises(mla_client.RowsReplaced):
        step(rank, [reader], [rows])
    [reader] = follow(rank, sequence)
    sequence.move()
    with pytest.raises(mla_client.SequenceLost):
        step(rank, [reader], [rows])

    [reader], query = follow(rank, sequence), normal(1, 2)
    output, lse = rank.decode([reader], 1, query, softmax_scale=SCALE)
    assert_attends(output[0], lse[0], query[0], rows)
    successor = connect(*three[:2])
    attached = successor.attach(sequence.id)
    with pytest.raises(mla_client.SequenceTakenOver):
        step(rank, [reader], [rows])
    assert_holds(successor, attached, 1, rows)


def test_it_does_not_take_written_rows_for_a_step_s(connect, server):
    writer, rank = connect(server), connect(server)
    sequence, rows = prefilled(writer, 5)
    stale = follow(rank, sequence)
    chunk = normal(3)
    for layer in range(2):
        sequence.write(layer, chunk)
    fresh = follow(rank, sequence)
    for layer in range(2):
        with pytest.raises(mla_client.RowsReplaced):
            step(rank, stale, [rows], layer)
        query = normal(1, 2)
        output, lse = rank.decode(fresh, layer, query, softmax_scale=SCALE)
        assert_attends(output[0], lse[0], query[0], np.vstack([rows, chunk]))


def test_it_finds_its_server_by_any_address_until_a_restart(connect, start_server, make_proxy):
    server = start_server()
    proxy = make_proxy(server)
    writer, rank = connect(server), connect(proxy)
    sequence, rows = prefilled(writer, 5)
    query = normal(1, 2)
    output, lse = rank.decode(follow(rank, sequence), 0, query, softmax_scale=SCALE)
    assert_attends(output[0], lse[0], query[0], rows)
    before = proxy.calls.total()
    follow(rank, sequence)
    assert proxy.calls.total() == before

    server.restart()
    late = connect(server)
    prefilled(late, 6, sequence.id)
    for client in (rank, late):
        with pytest.raises((mla_client.SequenceLost, mla_client.SequenceTakenOver)):
            step(client, follow(client, sequence), [rows])


def test_a_failed_step_ends_its_readers(server):
    with mla_client.Client(server.address) as client:
        sequence, rows = prefilled(client, 5)
        readers = follow(client, sequence)
        with pytest.raises(KeyError), client.step(readers):
            raise KeyError
        with pytest.raises(InvalidRequest, match="ended by a failed step"):
            step(client, readers, [rows])
        assert_holds(client, sequence, 0, rows)


def test_what_a_reader_cannot_do(connect, three, make_proxy):
    old = make_proxy(three[1])
    old.as_released = True
    client = connect(three[0], old)
    sequence, rows = prefilled(client, 5, on=three[0].address)
    readers = follow(client, sequence)
    for call, message in [
        (lambda: client.keep(readers, [[]]), "is a reader"),
        (lambda: client.truncate(readers, 0), "is a reader"),
        (lambda: step(client, [sequence, *readers], [rows] * 2), "mixes readers"),
        (lambda: follow(client, client.sequence(on=old.address)), "too old for readers"),
        (lambda: client.sequence(spread=2).share(), "is spread"),
    ]:
        with pytest.raises(InvalidRequest, match=message):
            call()
    client.release(readers)
    assert_holds(client, sequence, 0, rows)
