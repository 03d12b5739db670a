"""Usage: ADDRESS blocking|asyncio TRANSPORT. Forks children that misuse its client.

It is a program of its own so that they can exit as programs do, running every destructor.
"""

import asyncio
import gc
import inspect
import os
import signal
import sys
import threading

import grpc
import mla_client
import numpy as np
from mla_client.forks import SAFE_GRPCIO
from reference import SCALE, assert_attends, normal

address, kind, transport = sys.argv[1:]
loop = asyncio.new_event_loop()
# While an asyncio stream is open, a thread of grpcio's own crashes some children, even ones that
# only sleep. The parent must be unharmed all the same.
grpc_may_crash = kind == "asyncio" and transport != "unary"


def done(result):
    """Waits for the result, if it is the asyncio client's."""

    async def awaited():
        return await result

    return loop.run_until_complete(awaited()) if inspect.isawaitable(result) else result


def step(client, sequence):
    query, rows = normal(1, 2), normal(4)
    done(sequence.write(0, rows[:3], position=0))
    output, lse = done(client.decode([sequence], 0, query, rows[3:], softmax_scale=SCALE))
    assert_attends(output[0], lse[0], query[0], rows)


def is_refused(call):
    try:
        done(call())
    except mla_client.InvalidRequest as error:
        return "forked" in str(error)
    return False


def call_everything():
    sevens = np.full((1, 576), 7.0)
    assert all(
        map(
            is_refused,
            [
                client.info,
                client.sequence,
                client.evacuate,
                client.renew,
                client.list_sequences,
                lambda: client.attach(sequence.id),
                lambda: client.drain(address),
                lambda: client.decode([sequence], 0, sevens[None], sevens, softmax_scale=1),
                lambda: sequence.write(0, sevens),
                lambda: sequence.read(0),
                lambda: sequence.truncate(0),
                lambda: sequence.reserve(1),
                sequence.fork,
                sequence.move,
                sequence.detach,
            ],
        )
    )


def release_and_close():
    done(sequence.release())
    done(client.close())


def collect_garbage():
    global client, sequence
    del client, sequence
    gc.collect()


def use_other_clients():
    has_grpc_stream = transport != "unary" and not address.startswith("unix:")
    was_busy = kind == "asyncio" or has_grpc_stream
    with unused, mla_client.Client(address, transport=transport) as new:
        version, grpc.__version__ = grpc.__version__, "1.76.0"
        assert is_refused(new.info) == was_busy
        grpc.__version__ = version
        if not was_busy or tuple(map(int, version.split(".")[:2])) >= SAFE_GRPCIO:
            step(unused, unused.sequence())
            step(new, new.sequence())
    if kind == "asyncio":
        assert is_refused(mla_client.AsyncClient(address).info)


def keep_calling(stop):
    with client.sequence() as own:
        while not stop.is_set():
            step(client, own)
    finished.append(True)


# With no retries, the parent notices any harm to its connection.
make = mla_client.Client if kind == "blocking" else mla_client.AsyncClient
client = make(address, transport=transport, retry_seconds=0)
unused = mla_client.Client(address, transport=transport)
sequence = done(client.sequence())
step(client, sequence)
stop, finished = threading.Event(), []
thread = threading.Thread(target=keep_calling, args=[stop], daemon=True)
for busy in (False, True) if kind == "blocking" else (False,):
    if busy:
        thread.start()
    misuses = [call_everything, release_and_close, collect_garbage, lambda: None]
    for misuse in misuses if busy else [*misuses, use_other_clients]:
        if (child := os.fork()) == 0:
            signal.alarm(60)  # Ends a child that hangs.
            loop, parent_s_loop = asyncio.new_event_loop(), loop
            parent_s_loop.close = lambda: None  # It would unregister the parent's sockets.
            misuse()
            sys.exit()
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status == 0 or (grpc_may_crash and status == -signal.SIGSEGV), (misuse, status)
        step(client, sequence)
    if busy:
        stop.set()
        thread.join()
        assert finished
assert done(client.info()).sequences == 1
done(client.close())
