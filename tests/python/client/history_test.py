"""Seeded random histories over three servers, with faults, beside a list of rows for each layer."""

import random

import mla_client
import numpy as np
import pytest
from reference import SCALE, assert_attends, assert_holds, decode_trees, normal

FAULTY = ["Decode", "ForkSequence", "ReadKv", "TruncateSequence", "WriteKv"]
FAULTY += ["ForkSequences", "KeepPaths", "TruncateSequences", "WriteKvBatch"]


class History:
    def __init__(self, client, seed):
        self.client, self.random = client, random.Random(seed)
        self.model = {}

    def open(self):
        sequence = self.client.sequence(spread=self.random.choice([1, 1, 2, 3]), stripe_rows=3)
        self.model[sequence] = [normal(0), normal(0)]

    def write(self, sequence, layer):
        position = self.random.randint(0, len(self.model[sequence][layer]))
        rows = normal(self.random.randint(0, 20))
        kept = self.model[sequence][layer] = self.model[sequence][layer][:position]
        sequence.write(layer, rows, position=position)
        self.model[sequence][layer] = np.vstack([kept, rows])

    def some(self):
        return self.random.sample(list(self.model), self.random.randint(1, len(self.model)))

    def write_many(self, *_):
        batch = self.some()
        positions = [self.random.randint(0, sequence.length) for sequence in batch]
        rows = [normal(2, self.random.randint(0, 9)) for _ in batch]
        for sequence, position in zip(batch, positions, strict=True):
            self.model[sequence] = [old[:position] for old in self.model[sequence]]
        self.client.write(batch, rows, positions=positions)
        for sequence, new in zip(batch, rows, strict=True):
            self.model[sequence] = list(map(np.vstack, zip(self.model[sequence], new, strict=True)))

    def speculate(self, _, layer):
        batch = self.some()
        trees = [[-1, 0, 0, 2] if len(it.addresses) == 1 else [-1, 0, 1] for it in batch]
        paths = [[0, 2, 3] if len(tree) == 4 else [0, 1] for tree in trees]
        before = [self.model[sequence][layer] for sequence in batch]
        with self.client.step(batch):
            new = decode_trees(self.client, batch, layer, before, trees)
            self.client.keep(batch, paths, layers=[layer])
        for sequence, old, rows, path in zip(batch, before, new, paths, strict=True):
            self.model[sequence][layer] = np.vstack([old, rows[path]])

    def decode(self, _, layer):
        batch = self.some()
        query, rows = normal(len(batch), 2, 1) / 8, normal(len(batch), 2)
        output, lse = self.client.decode(batch, layer, query, rows, softmax_scale=SCALE)
        for index, sequence in enumerate(batch):
            for token in range(2):
                seen = np.vstack([self.model[sequence][layer], rows[index, token]])
                at = (index, token)
                assert_attends(output[at], lse[at], query[at], seen)
                self.model[sequence][layer] = seen

    def truncate(self, sequence, _):
        length = self.random.randint(0, max(sequence.lengths))
        self.model[sequence] = [rows[:length] for rows in self.model[sequence]]
        sequence.truncate(length)

    def fork(self, sequence, _):
        length = self.random.choice([None, self.random.randint(0, sequence.length)])
        for fork in self.client.fork([sequence] * self.random.randint(1, 2), lengths=length):
            self.model[fork] = [rows[:length] for rows in self.model[sequence]]

    def move(self, sequence, _):
        sequence.move()

    def check(self, sequence, layer):
        assert_holds(self.client, sequence, layer, self.model[sequence][layer])


@pytest.mark.parametrize("seed", range(2))
def test_no_fault_changes_an_answer(three, make_proxy, transport, seed):
    proxies = [make_proxy(server) for server in three]
    options = {"transport": transport, "retry_seconds": 0, "chunk_bytes": 16384}
    with mla_client.Client([proxy.address for proxy in proxies], **options) as client:
        history = History(client, f"{transport} {seed}")
        choose, failures = history.random.choice, 0
        actions = [history.decode, history.write, history.check] * 2
        actions += [history.truncate, history.fork, history.move]
        actions += [history.write_many, history.speculate]
        for _ in range(100):
            while len(history.model) < 3:
                history.open()
            if history.random.random() < 0.6:
                choose(proxies).plan(choose(FAULTY), choose(["drop", "delay"]))
            try:
                choose(actions)(choose(list(history.model)), choose([0, 1]))
            except mla_client.Unavailable:
                failures += 1
            if history.random.random() < 0.2:
                choose(proxies).deliver()
            while len(history.model) > 4:
                history.model.pop(sequence := choose(list(history.model)))
                sequence.release()
            for sequence, layers in history.model.items():
                assert sequence.lengths == tuple(map(len, layers))
        assert failures >= 10
    # A fork that arrives after its caller gave it up is nobody's.
    with mla_client.Client([server.address for server in three]) as client:
        for stray in client.list_sequences():
            client.attach(stray.sequence_id, on=stray.address).release()
