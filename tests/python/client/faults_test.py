"""Lost replies, late duplicates, timeouts and restarts never give a wrong answer."""

import asyncio
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import mla_client
import numpy as np
import pytest
from grpc import StatusCode
from reference import SCALE, assert_attends, assert_holds, normal, pages_used, prefilled, step

QUEUE_FULL = (StatusCode.RESOURCE_EXHAUSTED, "the queue is full: 9 bytes")


@pytest.mark.parametrize("fault", ["drop", "delay"])
def test_every_call_is_retried_and_its_duplicate_is_harmless(connect, proxy, transport, fault):
    client = connect(proxy, transport=transport)
    changes = ["CreateSequence", "ForkSequence", "TruncateSequence", "WriteKv", "Decode"]
    for method in [*changes, "GetSequence", "ReadKv", "ReservePages"]:
        proxy.plan(method, fault)
    parent, rows = prefilled(client, 20, "parent")
    parent.reserve(30)
    parent.truncate(10)
    fork = parent.fork()
    both = [rows[:10]] * 2
    for _ in range(2):
        both = step(client, [parent, fork], both)
    assert_holds(client, parent, 0, both[0])
    assert all(proxy.calls[method] >= 2 for method in changes)

    assert len(proxy.deliver()) == (8 if fault == "delay" else 0)
    for sequence, expected in zip([parent, fork], both, strict=True):
        assert_holds(client, sequence, 0, expected)
        assert_holds(client, sequence, 1, rows[:10])
        proxy.plan("ReleaseSequence", fault)
        sequence.release()
    assert client.info().sequences == 0


def test_a_prefill_resumes_at_the_chunk_that_failed(connect, proxy, transport):
    client = connect(proxy, transport=transport, chunk_bytes=10 * 2304)
    sequence, rows = client.sequence(), normal(95)
    proxy.plan("WriteKv", None, "delay", None, None, "drop", QUEUE_FULL)
    sequence.write(0, rows)
    assert proxy.calls["WriteKv"] == 10 + 3
    assert proxy.deliver() == ["NOT_FOUND" if transport == "shm" else "ABORTED"]
    assert_holds(client, sequence, 0, rows)


def test_rows_of_a_failed_call_are_never_seen(connect, proxy, transport):
    client = connect(proxy, transport=transport, retry_seconds=0)
    sequence, rows = prefilled(client, 6)
    for method, fault, call, kept in [
        ("Decode", "drop", lambda: step(client, [sequence], [rows]), 6),
        ("WriteKv", "drop", lambda: sequence.write(0, normal(9), position=4), 4),
        ("TruncateSequence", "delay", lambda: sequence.truncate(3), 3),
    ]:
        proxy.plan(method, fault)
        with pytest.raises(mla_client.Unavailable):
            call()
        assert_holds(client, sequence, 0, rows[:kept])
        with sequence.fork() as fork:
            assert_holds(client, fork, 0, rows[:kept])
    [rows] = step(client, [sequence], [rows[:3]])
    assert proxy.deliver() == ["ABORTED"]
    assert_holds(client, sequence, 0, rows)


def test_a_late_call_cannot_reach_the_next_sequence_of_its_id(connect, proxy):
    client = connect(proxy)
    proxy.plan("WriteKv", "delay")
    prefilled(client, 9, "reused")[0].release()
    sequence, rows = prefilled(client, 5, "reused")
    assert proxy.deliver() == ["ABORTED"]
    assert_holds(client, sequence, 0, rows)


def test_a_retried_create_does_not_adopt_a_stranger_s_sequence(connect, proxy, server):
    owner = connect(server)
    sequence, rows = prefilled(owner, 5, "taken")
    proxy.plan("CreateSequence", "delay")
    with connect(proxy) as client, pytest.raises(mla_client.SequenceExists):
        client.sequence("taken")
    assert_holds(owner, sequence, 0, rows)


def test_nor_one_that_a_stranger_makes_between_its_attempts(connect, proxy, server):
    client, stranger = connect(proxy), connect(server)
    proxy.plan("GetSequence", "stall")
    proxy.plan("CreateSequence", "delay")
    with ThreadPoolExecutor() as threads:
        creating = threads.submit(client.sequence, "raced")
        resume = proxy.wait_for_stall()
        sequence, rows = prefilled(stranger, 5, "raced")
        resume()
        assert isinstance(creating.exception(), mla_client.SequenceExists)
    client.close()
    assert_holds(stranger, sequence, 0, rows)


def test_what_a_failed_call_leaves_is_released_later(connect, proxy):
    client = connect(proxy, retry_seconds=0)
    proxy.plan("CreateSequence", "drop")
    with pytest.raises(mla_client.Unavailable):
        client.sequence()
    sequence, _ = prefilled(client, 5)
    proxy.plan("ReleaseSequence", "delay")
    sequence.release()
    assert client.info().sequences == 0


def test_a_release_that_was_put_off_is_neither_forgotten_nor_sent_too_late(connect, proxy):
    client = connect(proxy, retry_seconds=0)
    sequence, rows = prefilled(client, 5, "owed")
    proxy.plan("ReleaseSequence", *[QUEUE_FULL] * 2)
    sequence.release()
    sequence = client.attach("owed")
    assert client.info().sequences == 1
    assert_holds(client, sequence, 0, rows)

    proxy.plan("ReleaseSequence", *[QUEUE_FULL] * 3)
    sequence.release()
    with pytest.raises(mla_client.Overloaded):
        client.sequence("owed")
    assert client.sequence("owed").length == 0


def test_overload_is_retried_until_the_window_ends(connect, proxy, transport):
    client = connect(proxy, transport=transport, retry_seconds=0.1)
    sequence, rows = prefilled(client, 3)
    proxy.plan("Decode", QUEUE_FULL)
    [rows] = step(client, [sequence], [rows])
    proxy.plan("Decode", *[QUEUE_FULL] * 1000)
    with pytest.raises(mla_client.Overloaded):
        step(client, [sequence], [rows])
    assert proxy.calls["Decode"] < 20 and sequence.lengths[0] == 4 and not sequence.lost


@pytest.mark.slow
def test_a_late_reply_is_not_taken_for_the_next(connect, proxy, transport):
    client = connect(proxy, transport=transport, timeout_seconds=1.5, retry_seconds=0)
    sequence, rows = prefilled(client, 3)
    proxy.plan("Decode", "stall")
    with pytest.raises(mla_client.TimedOut):
        step(client, [sequence], [rows])
    proxy.wait_for_stall()()
    step(client, [sequence], [rows])


def test_a_cancelled_task_leaves_the_sequence_as_it_was(proxy, transport):
    async def main():
        async with mla_client.AsyncClient(proxy.address, transport=transport) as client:
            sequence, query, rows = await client.sequence(), normal(1, 2), normal(2)
            proxy.plan("Decode", "stall")
            call = client.decode([sequence], 0, query, rows[:1], softmax_scale=SCALE)
            task = asyncio.create_task(call)
            resume = await asyncio.to_thread(proxy.wait_for_stall)
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
            resume()
            output, lse = await client.decode([sequence], 0, query, rows[1:], softmax_scale=SCALE)
            assert_attends(output[0], lse[0], query[0], rows[1:])

    asyncio.run(main())


def test_ctrl_c_leaves_the_sequence_as_it_was(proxy, transport):
    def interrupt():
        proxy.wait_for_stall()
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    with mla_client.Client(proxy.address, transport=transport) as client:
        sequence, rows = prefilled(client, 3)
        proxy.plan("Decode", "stall")
        with pytest.raises(KeyboardInterrupt):
            threading.Thread(target=interrupt).start()
            step(client, [sequence], [rows])
        step(client, [sequence], [rows])


def test_conflicting_calls_are_refused(connect, proxy, three):
    client = connect(proxy, three[1])
    sequence, rows = prefilled(client, 3, on=proxy.address)
    proxy.plan("Decode", "stall")
    with ThreadPoolExecutor() as threads:
        decoding = threads.submit(step, client, [sequence], [rows])
        resume = proxy.wait_for_stall()
        try:
            for call in (sequence.move, sequence.fork, lambda: sequence.read(0)):
                with pytest.raises(mla_client.SequenceBusy):
                    call()
            assert_holds(client, sequence, 1, rows)
        finally:
            resume()
        assert_holds(client, sequence, 0, decoding.result()[0])


def test_after_a_restart_every_call_reports_the_loss(connect, start_server, transport):
    server = start_server()
    client = connect(server, transport=transport)
    calls = [
        lambda sequence: step(client, [sequence], [normal(9)]),
        lambda sequence: client.decode([sequence], 0, normal(1, 1), softmax_scale=SCALE),
        lambda sequence: sequence.write(0, normal(1)),
        lambda sequence: sequence.read(0),
        lambda sequence: sequence.fork(),
        lambda sequence: sequence.truncate(1),
        lambda sequence: sequence.reserve(20),
    ]
    gone = [prefilled(client, 9)[0] for _ in calls]
    partial = [prefilled(client, 9)[0] for _ in calls[:5]]
    step(client, gone[:1], [gone[0].read(1).to_float32()], layer=1)
    server.restart()
    # Another worker has begun to prefill the same ids.
    other = connect(server)
    theirs = [prefilled(other, 8, sequence.id) for sequence in partial]

    for sequence, call in zip(gone + partial, calls + calls[:5], strict=True):
        for _ in range(2):
            with pytest.raises(mla_client.SequenceLost, match="prefill again") as caught:
                call(sequence)
            assert caught.value.sequence_ids == (sequence.id,) and sequence.lost
    again, rows = prefilled(client, 9, gone[0].id)
    for sequence in gone + partial:
        sequence.release()
    step(client, [again], [rows])
    for sequence, rows in theirs:
        assert_holds(other, sequence, 0, rows)


def test_a_restart_between_the_chunks_of_a_prefill(connect, start_server, make_proxy):
    server = start_server()
    proxy = make_proxy(server)
    client = connect(proxy, chunk_bytes=4096, retry_seconds=60)
    sequence = client.sequence()
    proxy.plan("WriteKv", None, "stall")
    with ThreadPoolExecutor() as threads:
        writing = threads.submit(sequence.write, 0, normal(9))
        resume = proxy.wait_for_stall()
        server.restart()
        resume()
        with pytest.raises(mla_client.SequenceLost):
            writing.result()


def test_any_news_of_a_restart_marks_the_old_sequences_and_no_new_one(
    connect, start_server, make_proxy
):
    server = start_server()
    proxy = make_proxy(server)
    client = connect(proxy, retry_seconds=60)
    old = [client.sequence() for _ in range(3)]
    proxy.plan("GetSequence", "stall")  # Between the survey and the create.
    with ThreadPoolExecutor() as threads:
        creating = threads.submit(client.sequence, "outlasts the restart")
        resume = proxy.wait_for_stall()
        server.restart()
        resume()
        new = creating.result()
    client.info()
    assert [sequence.lost for sequence in (*old, new)] == [True, True, True, False]
    step(client, [new], [normal(0)])


def test_so_does_the_probe_after_a_call_s_last_attempt(connect, start_server, make_proxy):
    server = start_server()
    proxy = make_proxy(server)
    client = connect(proxy, retry_seconds=0)
    used, unused = client.sequence(), client.sequence()
    server.restart()
    connect(proxy).sequence()  # Waits until the proxy has reconnected.
    proxy.plan("Decode", "delay")
    with pytest.raises(mla_client.SequenceLost):
        step(client, [used], [normal(0)])
    assert unused.lost


def test_a_region_that_died_with_its_server_is_not_a_loss(connect, start_server):
    server = start_server()
    client = connect(server, transport="shm")
    prefilled(client, 1)
    server.restart()
    sequence, rows = prefilled(client, 5)
    step(client, [sequence], [rows])


def test_attaching_fences_the_last_owner(connect, server):
    first, second, third = (connect(server) for _ in range(3))
    old, rows = prefilled(first, 20, "handed over")
    [longer] = step(first, [old], [rows])
    new = second.attach("handed over")
    assert new.lengths == (21, 20)
    with pytest.raises(mla_client.SequenceTakenOver):
        old.write(1, normal(1))
    first.close()
    [longer] = step(second, [new], [longer])
    new.detach()
    second.close()
    with third.attach("handed over") as last:
        assert_holds(third, last, 0, longer)
    with pytest.raises(mla_client.SequenceLost):
        third.attach("handed over")
    assert pages_used(third) == [0]


def test_renew_holds_a_lease_and_reports_an_expiry(connect, start_server):
    server = start_server("--idle-lease=2s")
    busy, idle = connect(server), connect(server)
    expired, _ = prefilled(idle, 3)
    kept, rows = prefilled(busy, 3)
    deadline = time.monotonic() + 60
    while busy.info().sequences == 2 and time.monotonic() < deadline:
        assert busy.renew() == []
        time.sleep(0.1)
    assert [each.idle_seconds < 1.9 for each in busy.list_sequences()] == [True]
    np.testing.assert_array_equal(kept.read(0).to_float32(), rows)
    assert idle.renew() == [expired.id] and expired.lost


def test_an_ok_without_its_message_is_no_answer():
    mute = grpc.unary_stream_rpc_method_handler(lambda request, context: iter(()))
    service = grpc.method_handlers_generic_handler("mla.v1.DecodeService", {"GetInfo": mute})
    server = grpc.server(ThreadPoolExecutor(1), [service])
    address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    try:
        with mla_client.Client(address) as client, pytest.raises(mla_client.Unavailable):
            client.info()
    finally:
        server.stop(None).wait()
