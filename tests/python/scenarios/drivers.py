"""Each client behind the same commands. tests/client/fault_driver.cc lists them.

A row has one value in all its columns and the query is zero, so an answer is the rows' mean.
"""

import select
import subprocess

import mla_client
import numpy as np
import pytest
from harness import BIN

WORDS = [
    (mla_client.SequenceLost, "lost"),
    (mla_client.SequenceTakenOver, "taken_over"),
    (mla_client.CacheFull, "cache_full"),
    (mla_client.Draining, "draining"),
    (mla_client.Overloaded, "overloaded"),
    ((mla_client.Unavailable, mla_client.TimedOut), "unreachable"),
    (mla_client.Unauthenticated, "denied"),
    (mla_client.InvalidRequest, "bad_request"),
]


class CppDriver:
    def __init__(
        self, address, transport, timeout_seconds, retry_seconds, connect_seconds, give_up
    ):
        program = BIN / "mla-fault-driver"
        if not program.exists():
            pytest.fail(f"{program} has not been built")
        times = (round(1000 * it) for it in (timeout_seconds, retry_seconds, connect_seconds))
        command = [program, address, transport, *map(str, times), str(int(give_up))]
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        assert self._reply() == "ok"

    def ask(self, command):
        print(command, file=self._process.stdin, flush=True)
        return self._reply()

    def close(self):
        try:
            self._process.stdin.close()
            assert self._process.wait(120) == 0
        finally:
            self._process.kill()
            self._process.stdout.close()

    def _reply(self):
        assert select.select([self._process.stdout], [], [], 120)[0], "the driver hangs"
        return self._process.stdout.readline().strip()


class PythonDriver:
    def __init__(self, client):
        self._client = client
        self._sequences = {}

    def ask(self, command):
        verb, *arguments = command.split()
        try:
            return " ".join(["ok", *(getattr(self, f"_{verb}")(*arguments) or ())])
        except mla_client.MlaError as error:
            return next(f"{word} {error}" for kind, word in WORDS if isinstance(error, kind))

    def close(self):
        self._client.close()

    def _create(self, name):
        self._sequences[name] = self._client.sequence()
        return [self._sequences[name].id]

    def _attach(self, name, sequence_id):
        self._sequences[name] = self._client.attach(sequence_id)

    def _fork(self, name, child):
        self._sequences[child] = self._sequences[name].fork()
        return [self._sequences[child].id]

    def _write(self, name, count, value):
        self._sequences[name].write(0, np.full((int(count), 576), value, np.float32))

    def _truncate(self, name, length):
        self._sequences[name].truncate(int(length))

    def _reserve(self, name, tokens):
        self._sequences[name].reserve(int(tokens))

    def _release(self, name):
        self._sequences.pop(name).release()

    def _step(self, value, *names):
        return self._look(*names, rows=np.full((len(names), 576), value, np.float32))

    def _look(self, *names, rows=None):
        batch, query = [self._sequences[it] for it in names], np.zeros((len(names), 1, 576))
        output, _ = self._client.decode(batch, 0, query, rows, softmax_scale=1)
        return [f"{mean:g}" for mean in output[:, 0, 0]]

    def _state(self, name):
        sequence = self._sequences[name]
        state = getattr(sequence, "inner", sequence)._tracked.state
        return [state.replace(" ", "_"), str(sequence.lengths[0])]
