"""Sequences outlast a restart of a server with a store, or their callers learn what is left."""

import importlib.util
import runpy
import shutil
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import mla_client
import numpy as np
import pytest
from mla_client import RowsLost, SequenceLost
from reference import SCALE, assert_holds, decode_trees, normal, pages_used, prefilled, step

ROOT = Path(__file__).resolve().parents[3]
RELEASED = "9dcfae60c8b6bbc81f335bdcbb3546feb6bab582"
PAGE_BYTES = 2 * 16 * 1152


def rows_lost(call, *args, **kwargs):
    with pytest.raises(RowsLost) as caught:
        call(*args, **kwargs)
    return caught.value


def assert_both_hold(client, sequence, rows):
    for layer in range(2):
        assert_holds(client, sequence, layer, rows)


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL], ids=["term", "kill"])
def test_a_decode_loop_goes_on(connect, start_stored, transport, how):
    server = start_stored()
    client = connect(server, transport=transport)
    batch, prompts = zip(*(prefilled(client, length) for length in (20, 37)), strict=True)
    batch, rows, losses = list(batch), [list(prompts), list(prompts)], []
    client.save()
    with ThreadPoolExecutor() as threads:
        restart, tokens_after = None, 0
        while tokens_after < 3:
            if restart is None and batch[0].length == 23:
                restart = threads.submit(server.restart, how)
            tokens_after += restart is not None and restart.done()
            for layer in range(2):
                try:
                    rows[layer] = step(client, batch, rows[layer], layer)
                except RowsLost as error:
                    losses.append(error.lengths)
                    client.truncate(batch, [error.lengths[it.id] for it in batch])
                    for own_layer, own in enumerate(rows):
                        for sequence, whole in zip(batch, own, strict=True):
                            sequence.write(own_layer, whole[sequence.lengths[own_layer] :])
                    rows[layer] = step(client, batch, rows[layer], layer)
        restart.result()
    expected = [{batch[0].id: (20, 20), batch[1].id: (37, 37)}]
    assert losses == (expected if how == signal.SIGKILL else [])
    for layer, own in enumerate(rows):
        for sequence, whole in zip(batch, own, strict=True):
            assert_holds(client, sequence, layer, whole)


def test_a_rewrite_to_the_same_length_is_lost_until_it_is_cut(connect, start_stored):
    server = start_stored("--park-after=1h")  # Or its saved pages could count as free.
    client = connect(server)
    (sequence, rows), (idle, _), (unchanged, its_rows) = (prefilled(client, 40) for _ in range(3))
    client.save()
    rows = np.vstack([rows[:25], normal(15)])
    client.write([sequence, idle], [[rows[25:]] * 2] * 2, positions=25)
    unsaved, _ = prefilled(client, 3)
    server.restart()

    error = rows_lost(step, client, [unsaved, unchanged, sequence], [rows] * 3)
    assert error.sequence_ids == (unsaved.id, sequence.id) and "first 25" in str(error)
    assert (error.lengths, error.length) == ({sequence.id: (25, 25)}, 25)
    assert [it.lost for it in (sequence, idle, unsaved, unchanged)] == [True, True, True, False]
    # A handler that knows only of SequenceLost, or another thread, must not go on by mistake.
    assert sequence.lengths == (40, 40)
    rows_lost(sequence.write, 1, normal(1))
    for call in (sequence.fork, sequence.fetch, sequence.share, lambda: sequence.truncate(26)):
        rows_lost(call)
    assert client.renew() == [sequence.id, idle.id]

    sequence.truncate(error.length)
    assert not sequence.lost
    client.write([sequence], [[rows[25:]] * 2])
    assert_both_hold(client, sequence, rows)
    assert_both_hold(client, unchanged, its_rows)
    idle.release()
    assert client.renew() == [] and pages_used(client) == [6]


@pytest.mark.parametrize("method", ["Decode", "WriteKv"])
def test_a_call_whose_own_rows_alone_are_lost_is_made_again(
    connect, start_stored, make_proxy, method
):
    server = start_stored()
    proxy = make_proxy(server)
    client = connect(proxy, chunk_bytes=4 * 2304)
    sequence, rows = prefilled(client, 20)
    client.save()
    more = normal(12)
    proxy.plan(method, *[None] * (method == "WriteKv"), "stall and drop")
    with ThreadPoolExecutor() as threads:
        if method == "Decode":
            call = threads.submit(step, client, [sequence], [rows])
        else:
            call = threads.submit(lambda: sequence.write(0, more) or [np.vstack([rows, more])])
        resume = proxy.wait_for_stall()
        server.restart()
        resume()
        [rows] = call.result()
    assert_holds(client, sequence, 0, rows)
    server.restart(signal.SIGTERM)
    assert connect(server).attach(sequence.id).lengths == sequence.lengths  # It is not behind now.


def test_a_late_duplicate_cannot_pass_for_the_rows_that_replaced_it(start_stored, make_proxy):
    server = start_stored()
    proxy = make_proxy(server)
    with mla_client.Client(proxy.address) as client, ThreadPoolExecutor() as threads:
        sequence, _ = prefilled(client, 5)
        client.save()
        proxy.plan("WriteKv", "delay")
        for _ in range(2):
            sequence.write(0, normal(5), position=5)
        server.restart()
        proxy.plan("ResumeSequences", "stall and drop")
        reading = threads.submit(sequence.read, 0)
        resume = proxy.wait_for_stall()
        proxy.deliver()
        resume()
        assert rows_lost(reading.result).lengths == {sequence.id: (5, 5)}


def test_threads_that_share_a_client_each_recover(start_stored, transport):
    server = start_stored()

    def run(sequence, rows):
        while not ending.is_set():
            try:
                [rows] = step(client, [sequence], [rows])
            except RowsLost as error:
                good = error.lengths[sequence.id]
                assert good[0] >= 20
                with suppress(RowsLost):  # The next restart may have cost more.
                    sequence.truncate(good)
                rows = rows[: good[0]]

    ending = threading.Event()
    with mla_client.Client(server.address, transport=transport) as client:
        opened = [prefilled(client, 20) for _ in range(4)]
        with ThreadPoolExecutor(len(opened)) as threads:
            running = [threads.submit(run, *each) for each in opened]
            try:
                for how in [signal.SIGKILL, signal.SIGTERM, signal.SIGKILL]:
                    client.save()
                    server.restart(how)
                client.save()
            finally:
                ending.set()
        for thread in running:
            thread.result()


def test_a_step_that_loses_only_its_own_rows_can_be_repeated(start_stored):
    server = start_stored()
    with mla_client.Client(server.address) as client:
        sequence, rows = prefilled(client, 20)
        client.save()
        with pytest.raises(RowsLost), client.step([sequence]):
            step(client, [sequence], [rows], 0)
            server.restart()
            step(client, [sequence], [rows], 1)
        assert not sequence.lost
        assert_both_hold(client, sequence, rows)


@pytest.mark.parametrize("saved", ["before the tree", "with the tree", "with the path"])
def test_a_path_in_flight_is_kept_whole_or_not_at_all(start_stored, make_proxy, saved):
    server = start_stored()
    proxy = make_proxy(server)
    with mla_client.Client(proxy.address) as client, ThreadPoolExecutor() as threads:
        sequence, rows = prefilled(client, 15)
        client.save()
        new = [decode_trees(client, [sequence], it, [rows], [[-1, 0, 0, 2]])[0] for it in range(2)]
        if saved == "with the tree":
            client.save()
        proxy.plan("KeepPaths", "stall and drop")
        keeping = threads.submit(client.keep, [sequence], [[0, 2, 3]])
        resume = proxy.wait_for_stall()
        server.restart(signal.SIGTERM if saved == "with the path" else signal.SIGKILL)
        resume()
        path = [0, 2, 3] if saved == "with the path" else []
        if path:
            keeping.result()
        else:
            assert rows_lost(keeping.result).lengths == {sequence.id: (15, 15)}
        for layer in range(2):
            assert_holds(client, sequence, layer, np.vstack([rows, new[layer][path]]))


def test_a_spread_sequence_ends_at_the_first_row_that_a_part_lacks(connect, start_stored):
    servers = [start_stored(), start_stored()]
    client = connect(*servers)
    sequence, rows = prefilled(client, 22, spread=2, stripe_rows=4)
    client.save()
    rows = np.vstack([rows, normal(18)])
    client.write([sequence], [[rows[22:]] * 2])
    # The first part has rows 16 to 19, and would go on at 24.
    next(it for it in servers if it.address == sequence.addresses[0]).restart()
    assert rows_lost(sequence.read, 0).length == 24
    sequence.truncate(24)
    client.write([sequence], [[rows[24:]] * 2])
    assert_both_hold(client, sequence, rows)


def test_a_damaged_page_costs_the_rows_from_it_on(connect, start_stored, transport):
    server = start_stored()
    client = connect(server, transport=transport)
    (sequence, rows), (other, its_rows) = prefilled(client, 40), prefilled(client, 5)
    row = sequence.read(0, 20, 1).data.tobytes()
    client.save()
    pages = bytearray((server.store / "mla-pages").read_bytes())
    pages[pages.index(row)] ^= 1
    server.kill()
    (server.store / "mla-pages").write_bytes(pages)
    server.restart()
    assert client.renew() == []  # No page has been loaded yet.
    error = rows_lost(step, client, [other, sequence], [its_rows, rows])
    assert error.lengths == {sequence.id: (16, 16)}
    sequence.truncate(16)
    client.write([sequence], [[rows[16:]] * 2])
    step(client, [other, sequence], [its_rows, rows])


def test_a_server_that_stays_away_loses_nothing(connect, start_stored, transport):
    server = start_stored()
    client = connect(server, transport=transport, retry_seconds=0.1)
    (sequence, rows), (released, _), (released_late, _) = (prefilled(client, 20) for _ in range(3))
    sequence.reserve(100)
    query = client.empty((1, 2, 576))
    query[:] = normal(1, 2)
    before = client.decode([sequence], 0, query, softmax_scale=SCALE)
    client.save()
    released.release()
    server.kill()
    released_late.release()
    with pytest.raises(mla_client.Unavailable):
        step(client, [sequence], [rows])
    assert not sequence.lost
    server.restart()
    after = client.decode([sequence], 0, query, softmax_scale=SCALE)
    np.testing.assert_array_equal(after.output, before.output)
    assert [it.sequence_id for it in client.list_sequences()] == [sequence.id]
    assert pages_used(client) == [7]  # Its reservation.
    step(client, [sequence], [rows])


def test_a_store_is_followed_to_its_new_address(connect, start_server, folder, monkeypatch):
    """As when a pod is replaced."""
    old = start_server("--listen=127.0.0.2:0", f"--store-dir={folder}/one")
    port = old.address.split(":")[1]
    start_server(f"--listen=127.0.0.3:{port}", f"--store-dir={folder}/other")
    records, resolve = ["127.0.0.2", "127.0.0.3"], socket.getaddrinfo
    monkeypatch.setattr(
        socket,
        "getaddrinfo",
        lambda _, *args, **options: [it for ip in records for it in resolve(ip, *args, **options)],
    )
    client = connect(f"mla.test:{port}", resolve_seconds=0)
    (whole, rows), (grown, its_rows), (released, _) = (
        prefilled(client, 20, on=old.address) for _ in range(3)
    )
    client.save()
    step(client, [grown], [its_rows])
    unsaved, _ = prefilled(client, 5, on=old.address)
    old.kill()
    released.release()
    records[:] = ["127.0.0.3"]
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(step, client, [whole], [rows])
        new = start_server(f"--listen=127.0.0.4:{port}", f"--store-dir={folder}/one")
        records.append("127.0.0.4")
        waiting.result()
    assert whole.addresses == (new.address,) and unsaved.lost
    assert rows_lost(grown.read, 0).length == 20
    assert {it.sequence_id for it in client.list_sequences()} == {whole.id, grown.id}


def test_readers_go_on_unless_their_rows_are_lost(connect, start_stored):
    server = start_stored()
    writer, rank = connect(server), connect(server)
    sequence, rows = prefilled(writer, 20)
    share = sequence.share()
    [reader] = rank.readers([share])

    def answers(reader, new):
        query = normal(1, 2)
        own = writer.decode([sequence], 0, query, new, softmax_scale=SCALE)
        read = rank.decode([reader], 0, query, new, softmax_scale=SCALE)
        np.testing.assert_array_equal(read.output, own.output)

    server.restart(signal.SIGTERM)
    answers(rank.readers([share])[0], None)
    answers(reader, normal(1))
    [early] = rank.readers([sequence.share()])
    server.restart()
    with pytest.raises(SequenceLost, match="may have lost rows"):
        rank.decode([early], 0, normal(1, 2), softmax_scale=SCALE)
    sequence.truncate(rows_lost(step, writer, [sequence], [rows]).length)
    answers(rank.readers([sequence.share()])[0], normal(1))
    with pytest.raises(mla_client.RowsReplaced):
        rank.decode([reader], 0, normal(1, 2), softmax_scale=SCALE)


def test_a_takeover_outlasts_a_restart(connect, start_stored):
    server = start_stored()
    first, second = connect(server), connect(server)
    sequence, rows = prefilled(first, 20)
    first.save()
    taken = second.attach(sequence.id)
    server.restart()
    with pytest.raises(mla_client.SequenceTakenOver):
        step(first, [sequence], [rows])
    assert_both_hold(second, taken, rows)


def test_an_old_copy_of_the_store_is_noticed(connect, start_stored, folder):
    server = start_stored()
    client = connect(server, transport="stream")
    sequence, rows = prefilled(client, 20)
    server.stop()
    shutil.copytree(server.store, folder / "backup")
    server.restart()
    sequence.truncate(19)
    step(client, [sequence], [rows[:19]])
    server.kill()
    shutil.rmtree(server.store)
    shutil.copytree(folder / "backup", server.store)
    server.restart()
    with pytest.raises(SequenceLost, match="old copy"):
        client.decode([sequence], 0, normal(1, 2), softmax_scale=SCALE)
    assert client.list_sequences() == []


def test_a_save_says_what_it_could_not_do(connect, start_stored, server):
    small, roomy = start_stored(f"--store-bytes={2 * PAGE_BYTES}"), start_stored()
    client = connect(small, roomy)
    prefilled(client, 100, on=small.address)
    sequence, rows = prefilled(client, 100, on=roomy.address)
    with pytest.raises(mla_client.NotSaved, match=f"{small.address}: .*store-bytes"):
        client.save()
    small.kill()
    roomy.restart()
    assert_both_hold(client, sequence, rows)
    with pytest.raises(mla_client.Unavailable, match=small.address):
        client.save()
    with pytest.raises(mla_client.InvalidRequest, match="--store-dir"):
        connect(server).save()


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """The released package, under another name."""
    tree = tmp_path_factory.mktemp("released")
    command = ["git", "-C", ROOT, "archive", RELEASED, "client/python", "proto"]
    if (archive := subprocess.run(command, capture_output=True, check=False)).returncode:
        pytest.skip("this needs a clone with history")
    subprocess.run(["tar", "-x", "-C", tree], input=archive.stdout, check=True)
    runpy.run_path(str(tree / "client/python/hatch_build.py"))["compile_contract"]()
    package = tree / "client/python/src/mla_client/__init__.py"
    spec = importlib.util.spec_from_file_location("released_client", package)
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def test_the_released_client_never_sees_stale_rows(released, start_stored, transport):
    server = start_stored()
    with released.Client(server.address, transport=transport) as client:
        (rewritten, _), (grown, rows), (unchanged, its_rows) = (
            prefilled(client, 40) for _ in range(3)
        )
        with mla_client.Client(server.address) as operator:
            operator.save()
        rewritten.write(0, normal(15), position=25)
        step(client, [grown], [rows])
        server.restart()
        step(client, [unchanged], [its_rows])
        for sequence in (rewritten, grown):
            with pytest.raises(released.SequenceLost):
                client.decode([sequence], 0, normal(1, 2), softmax_scale=SCALE)
