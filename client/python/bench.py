#!/usr/bin/env python3
"""Measures this process's CPU time for one blocking decode, and prints a Markdown table.

Give it a server on this host that allows shared memory. Each token is a decode in every layer.
"""

import argparse
import statistics
import time
from typing import Any

import ml_dtypes
import mla_client
import numpy as np

BATCHES = (1, 64)


def token_microseconds(client: mla_client.Client, query: Any, layers: int) -> float:
    """For each call of one token."""
    sequences = [client.sequence() for _ in query]
    rows = np.ones((len(query), 576), query.dtype)
    start = time.process_time()
    for layer in range(layers):
        client.decode(sequences, layer, query, rows, softmax_scale=0.135234)
    seconds = time.process_time() - start
    for sequence in sequences:
        sequence.release()
    return seconds / layers * 1e6


def measure(client: mla_client.Client, empty: Any, heads: int, tokens: int) -> list[float]:
    """The median for each of BATCHES. They take turns, so that other load falls on them alike."""
    layers = client.info().layers
    queries = [empty((batch, heads, 576), ml_dtypes.bfloat16) for batch in BATCHES]
    for query in queries:
        query[:] = 1
    rounds = [[token_microseconds(client, it, layers) for it in queries] for _ in range(tokens)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("address")
    parser.add_argument("--heads", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=9)
    flags = parser.parse_args()
    print("| transport | query | microseconds at batch {} | at batch {} |".format(*BATCHES))
    print("| --- | --- | --- | --- |")
    for transport, maker in (("unary", "np"), ("stream", "np"), ("shm", "np"), ("shm", "client")):
        with mla_client.Client(flags.address, transport=transport) as client:  # type: ignore[arg-type]
            empty = np.empty if maker == "np" else client.empty
            small, large = measure(client, empty, flags.heads, flags.tokens)
        print(f"| {transport} | {maker}.empty | {small:.0f} | {large:.0f} |", flush=True)


if __name__ == "__main__":
    main()
