"""An exception from a signal handler, at any moment, leaves the blocking client usable."""

import asyncio
import gc
import random
import signal
import threading
import time

import mla_client
import numpy as np
import pytest
from mla_client import client as client_module
from mla_client import fan_out
from reference import SCALE, assert_holds, normal, prefilled, step


class Interrupt(BaseException):
    """As KeyboardInterrupt, which would end the whole test run if it escaped."""


class Alarm:
    """Interrupts the main thread, but only inside `call`."""

    def __init__(self):
        self.interrupts = 0
        self._left = 0
        self._random = random.Random(0)

    def call(self, function, times=1):
        """Returns whether the function returned. Further interrupts hit the client's cleanup."""
        start = self._random.choice([3e-4, 1e-3, 3e-3]) * self._random.uniform(0.01, 1)
        returned = False
        try:
            self._left = times
            signal.setitimer(signal.ITIMER_REAL, start, self._random.uniform(5e-5, 3e-4))
            function()
            returned = True
            self._left = 0
        except Interrupt:
            self._left = 0
            self.interrupts += 1
        signal.setitimer(signal.ITIMER_REAL, 0)
        return returned

    def handle(self, _number, frame):
        # Between the client's return and this test's note of it, nothing could tell what happened.
        if self._left and frame.f_code.co_filename != __file__:
            self._left -= 1
            raise Interrupt


@pytest.fixture
def alarm():
    gc.collect()  # The destructors of what earlier tests have left would swallow interrupts.
    alarm = Alarm()
    previous = signal.signal(signal.SIGALRM, alarm.handle)
    yield alarm
    signal.setitimer(signal.ITIMER_REAL, 0)
    signal.signal(signal.SIGALRM, previous)


@pytest.mark.slow
@pytest.mark.parametrize(("spread", "count"), [(1, 1000), (2, 100)])
def test_interrupts_at_random_moments(route, alarm, spread, count):
    transport, start_server = route
    addresses = [start_server().address for _ in range(spread)]
    with mla_client.Client(addresses, transport=transport, retry_seconds=0) as client:
        sequence, rows = prefilled(client, 3, spread=spread, stripe_rows=2)
        query, new = normal(1, 2), normal(1)
        calls = [lambda: client.decode([sequence], 0, query, new, softmax_scale=SCALE)] * 3
        calls.append(lambda: sequence.write(0, new))
        calls.append(lambda: client.write([sequence], [new[None]], layers=[0]))
        while alarm.interrupts < count:
            grew = alarm.call(random.choice(calls), times=random.choice([1, 1, 3]))
            step(client, [sequence], [np.vstack([rows, new]) if grew else rows])
            sequence.truncate(3)
        assert_holds(client, sequence, 0, rows)


@pytest.mark.slow
def test_interrupts_of_calls_that_open_move_and_release(start_server, alarm):
    addresses = [start_server().address for _ in range(2)]
    with mla_client.Client(addresses, retry_seconds=0) as client:
        parent, rows = prefilled(client, 3)
        opened = []
        calls = [
            lambda: opened.append(client.sequence("again")),
            lambda: opened.append(parent.fork("again")),
            lambda: opened.extend(client.create(["again", "too"])),
            lambda: opened.extend(client.fork([parent] * 2)),
            parent.move,
            client.renew,
        ]
        while alarm.interrupts < 200:
            alarm.call(random.choice(calls))
            for sequence in opened:
                alarm.call(sequence.release)
                sequence.release()
            opened.clear()
            assert_holds(client, parent, 0, rows)
        assert [it.sequence_id for it in client.list_sequences()] == [parent.id]


def test_an_interrupt_ends_the_retries_and_the_wait_for_several_servers(three, make_proxy, alarm):
    def interrupt():
        stalled.wait_for_stall()
        signal.pthread_kill(threading.main_thread().ident, signal.SIGALRM)

    stalled, refusing = make_proxy(three[0]), make_proxy(three[1])
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    with mla_client.Client([stalled.address, refusing.address], retry_seconds=600) as client:
        sequence, rows = prefilled(client, 3, spread=2, stripe_rows=1)
        stalled.plan("Decode", "stall")
        refusing.plan("Decode", *["delay"] * 10000)
        with pytest.raises(KeyboardInterrupt):
            threading.Thread(target=interrupt).start()
            step(client, [sequence], [rows])
        sent = refusing.calls["Decode"]
        time.sleep(1)  # Two of the longest pauses between retries.
        assert refusing.calls["Decode"] <= sent + 1  # One may have been on its way.
        sequence.write(0, rows)


def test_cancellations_at_random_moments(route):
    transport, start_server = route
    server = start_server()

    async def main():
        async with mla_client.AsyncClient(server.address, transport=transport) as client:
            sequence, query, new = await client.sequence(), normal(1, 2), normal(1)
            cancelled = 0
            while cancelled < 200:
                task = asyncio.create_task(
                    client.decode([sequence], 0, query, new, softmax_scale=SCALE)
                )
                for _ in range(random.randrange(40)):
                    await asyncio.sleep(0)
                task.cancel()
                await asyncio.wait([task])
                cancelled += task.cancelled()
                assert sequence.lengths[0] == (0 if task.cancelled() else len(task.result().lse))
                await sequence.truncate(0)

    asyncio.run(main())


def test_tensors_on_a_device_are_copied_by_the_caller_s_thread(server, monkeypatch):
    class Tensor:
        def __array__(self, *_, **__):
            threads.append(threading.current_thread())
            return normal(1, 2)

    threads = []
    for module in (client_module, fan_out):
        monkeypatch.setattr(module, "any_on_device", lambda *_: True)
    with mla_client.Client(server.address) as client:
        sequence, rows = prefilled(client, 3)
        client.decode([sequence], 0, Tensor(), softmax_scale=SCALE)
        assert threads == [threading.main_thread()] * 2  # For the query, and for the output.
        with pytest.raises(mla_client.InvalidRequest, match="new_rows has the leading axes"):
            client.decode([sequence], 0, Tensor(), normal(2), softmax_scale=SCALE)
        step(client, [sequence], [rows])
