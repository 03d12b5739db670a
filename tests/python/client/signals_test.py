"""The main thread runs quick calls itself, and the program's signal handlers wait for it."""

import faulthandler
import signal
import threading
import time

import mla_client
import pytest
from mla_client import interrupts, tasks
from mla_client.held_signals import HeldSignals
from reference import SCALE, assert_holds, normal, prefilled, step

FIRST, SECOND = signal.SIGUSR1, signal.SIGUSR2


@pytest.fixture(autouse=True)
def default_handlers_afterwards():
    yield
    for number in (FIRST, SECOND):
        signal.signal(number, signal.SIG_DFL)


@pytest.fixture
def local(start_server, folder):
    return start_server(f"--listen=unix:{folder}/socket")


@pytest.fixture
def client(local):
    with mla_client.Client(local.address, transport="shm") as client:
        yield client


def test_a_quick_decode_on_a_direct_stream_needs_no_worker(client, monkeypatch):
    sequence, rows = prefilled(client, 5)
    [rows] = step(client, [sequence], [rows])  # It opens the stream.
    with monkeypatch.context() as patch:
        patch.setattr(tasks, "BRIEF_SECONDS", 60)
        patch.delattr(interrupts.HandedCall, "run")
        step(client, [sequence], [rows])


def test_an_interrupt_ends_a_long_wait_on_a_direct_stream(client, local):
    sequence, rows = prefilled(client, 5)
    [rows] = step(client, [sequence], [rows])
    signal.signal(FIRST, signal.default_int_handler)
    start = time.monotonic()
    with local.frozen(), pytest.raises(KeyboardInterrupt):
        threading.Timer(0.2, signal.pthread_kill, (threading.get_ident(), FIRST)).start()
        step(client, [sequence], [rows])
    assert time.monotonic() - start < 5
    [rows] = step(client, [sequence], [rows])
    assert_holds(client, sequence, 0, rows)


@pytest.mark.parametrize("raises", [False, True])
def test_a_signal_during_a_decode_is_handled_and_only_an_error_undoes_it(client, raises):
    class Query:
        def __array__(self, *_, **__):
            if not events:
                signal.raise_signal(FIRST)
                events.append("converted")
            return normal(1, 2)

    def handle(*_):
        events.append("handled")
        if raises:
            raise KeyboardInterrupt

    sequence, rows = prefilled(client, 5)
    step(client, [sequence], [rows])
    events = []
    signal.signal(FIRST, handle)
    try:
        client.decode([sequence], 0, Query(), normal(1), softmax_scale=SCALE)
    except KeyboardInterrupt:
        events.append("interrupted")
    assert events == ["converted", "handled"] + ["interrupted"] * raises
    assert sequence.lengths[0] == (6 if raises else 7)
    assert signal.getsignal(FIRST) is handle


def test_each_handler_runs_though_another_raises():
    def handle(number, _frame):
        handled.append(number)
        raise KeyboardInterrupt

    def work():
        for number in (FIRST, SECOND):
            signal.raise_signal(number)
        assert not handled

    handled = []
    for number in (FIRST, SECOND):
        signal.signal(number, handle)
    with pytest.raises(KeyboardInterrupt):
        HeldSignals().run(work)
    assert sorted(handled) == [FIRST, SECOND]
    assert signal.getsignal(FIRST) is signal.getsignal(SECOND) is handle


def test_a_library_s_own_handler_stays(tmp_path):
    handled = []
    signal.signal(FIRST, lambda number, _: handled.append(number))
    with (tmp_path / "dumps").open("w") as dumps:
        faulthandler.register(FIRST, dumps, all_threads=False)
        try:
            HeldSignals().run(lambda: signal.raise_signal(FIRST))
            signal.raise_signal(FIRST)
        finally:
            faulthandler.unregister(FIRST)
    assert (tmp_path / "dumps").read_text().count("most recent call first") == 2
    assert not handled
