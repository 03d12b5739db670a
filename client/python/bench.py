#!/usr/bin/env python3
"""Measures a blocking decode's time and this process's CPU for it, and prints a Markdown table.

Give it a server on this host that allows shared memory. Each token is a decode in every layer.
`mla-client bench --tokens=N` makes the same calls from C++.
"""

import argparse
import statistics
import time
from typing import Any

import ml_dtypes
import mla_client
import numpy as np

BATCHES = (1, 64)
CASES = {
    "unary": ("unary", "np"),
    "stream": ("stream", "np"),
    "shm": ("shm", "np"),
    "in-place": ("shm", "client"),
}


def normal(*shape: int) -> Any:
    return np.random.default_rng(0).standard_normal(shape, np.float32).astype(ml_dtypes.bfloat16)


class Batch:
    def __init__(self, client: mla_client.Client, query: Any, kv_len: int) -> None:
        self.client, self.query, self.layers = client, query, client.info().layers
        query[:] = normal(*query.shape)
        self.rows = normal(len(query), 576)
        self.sequences = [client.sequence() for _ in query]
        if kv_len > 0:
            history = np.stack([normal(kv_len, 576)] * self.layers)
            for sequence in self.sequences:
                client.write([sequence], [history])
        self.cpu_seconds: list[float] = []  # For each token, over its calls.
        self.seconds: list[float] = []  # For each call.

    def add_token(self) -> None:
        cpu = time.process_time()
        for layer in range(self.layers):
            start = time.perf_counter()
            self.client.decode(self.sequences, layer, self.query, self.rows, softmax_scale=1 / 24)
            self.seconds.append(time.perf_counter() - start)
        self.cpu_seconds.append((time.process_time() - cpu) / self.layers)


def measure(address: str, case: str, heads: int, kv_len: int, tokens: int) -> list[float]:
    """Medians for each of BATCHES. They take turns, so that other load falls on them alike."""
    transport, maker = CASES[case]
    with mla_client.Client(address, transport=transport) as client:  # type: ignore[arg-type]
        empty: Any = np.empty if maker == "np" else client.empty
        queries = [empty((size, heads, 576), ml_dtypes.bfloat16) for size in BATCHES]
        batches = [Batch(client, query, kv_len) for query in queries]
        for batch in batches * tokens:
            batch.add_token()
    samples = [it.cpu_seconds for it in batches] + [it.seconds for it in batches]
    return [statistics.median(it) for it in samples]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("address")
    parser.add_argument("--heads", type=int, default=16)
    parser.add_argument("--kv-len", type=int, default=0, help="rows before the first token")
    parser.add_argument("--tokens", type=int, default=9)
    parser.add_argument("--case", choices=CASES, action="append", help="default: all")
    flags = parser.parse_args()
    columns = [f"{what} at batch {size}" for what in ("CPU", "p50") for size in BATCHES]
    print("| microseconds |", " | ".join(columns), "|")
    print("| --- " * (len(columns) + 1) + "|")
    for case in flags.case or CASES:
        figures = measure(flags.address, case, flags.heads, flags.kv_len, flags.tokens)
        print(f"| {case} |", " | ".join(f"{1e6 * it:.0f}" for it in figures), "|", flush=True)


if __name__ == "__main__":
    main()
