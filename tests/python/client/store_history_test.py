"""Seeded random histories over servers with stores, which are stopped and killed during calls."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import mla_client
import pytest
from history_test import History

OPERATIONS = int(os.environ.get("MLA_STORE_OPERATIONS", "200"))


def common_rows(one, other):
    same = (one[: len(other)] == other[: len(one)]).all(axis=1)
    return int(same.cumprod().sum())


class StoredHistory(History):
    def __init__(self, client, seed):
        super().__init__(client, seed)
        self.saved, self.shortened = {}, 0

    def save(self, *_):
        self.client.save()
        self.client.renew()  # What an earlier kill has lost, this has not saved.
        for sequence in [it for it in self.model if it.lost]:
            self.recover(sequence)
        self.saved = {sequence: list(layers) for sequence, layers in self.model.items()}

    def move(self, sequence, layer):
        self.saved.pop(sequence, None)
        super().move(sequence, layer)

    def recover(self, sequence):
        """No row may be lost that was saved, and has not changed since."""
        layers = self.model[sequence]
        try:
            sequence.truncate([len(rows) for rows in layers])
        except mla_client.RowsLost as error:
            if sequence in self.saved:
                assert error.length >= min(map(common_rows, self.saved[sequence], layers))
            good = error.lengths[sequence.id]
            self.model[sequence] = [rows[:n] for rows, n in zip(layers, good, strict=True)]
            self.shortened += 1
            self.recover(sequence)
        except mla_client.SequenceLost:
            assert sequence not in self.saved
            del self.model[sequence]


@pytest.mark.slow
def test_no_restart_changes_an_answer(start_stored, transport):
    servers = [start_stored() for _ in range(3)]
    options = {"transport": transport, "chunk_bytes": 16384}
    client = mla_client.Client([server.address for server in servers], **options)
    history = StoredHistory(client, transport)
    chance, restart = history.random, None
    actions = [history.decode, history.write, history.check] * 2
    actions += [history.truncate, history.fork, history.move, history.save]
    actions += [history.write_many, history.speculate]

    def restart_after(seconds, server, how):
        time.sleep(seconds)
        server.restart(how)

    with client, ThreadPoolExecutor() as threads:
        for operation in range(OPERATIONS):
            if operation % 12 == 11:
                if restart:
                    restart.result()
                how = chance.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM])
                pause = chance.uniform(0, 0.02)
                restart = threads.submit(restart_after, pause, chance.choice(servers), how)
            try:
                while len(history.model) < 3:
                    history.open()
                chance.choice(actions)(chance.choice(list(history.model)), chance.choice([0, 1]))
            except (mla_client.SequenceLost, mla_client.Unavailable, mla_client.NotSaved):
                for sequence in list(history.model):
                    history.recover(sequence)
            while len(history.model) > 4:
                history.model.pop(sequence := chance.choice(list(history.model)))
                sequence.release()
            for sequence, layers in history.model.items():
                assert sequence.lengths == tuple(map(len, layers))
        restart.result()
    assert history.shortened
