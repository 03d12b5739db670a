#!/usr/bin/env python3
"""Starts a server, decodes through mla-client, and checks the answer against numpy in float64."""

import sys
import tempfile
from pathlib import Path

import numpy as np
from mla_commands import (
    ROW_VALUES,
    Array,
    causal_attention,
    example_parser,
    head_errors,
    private_server,
)

ERROR_BOUND = 0.006  # What the service promises for every head of every token.
SOFTMAX_SCALE = 0.135234  # DeepSeek-V3's.
TOKENS, HEADS, LENGTH = 2, 16, 1000


def powers_of_two(generator: np.random.Generator, *shape: int) -> Array:
    """Random values that every cache format holds exactly, so that all error is the kernel's."""
    return generator.choice([-2, -1, -0.5, 0, 0.5, 1, 2], shape).astype(np.float32)


def main() -> None:
    parser = example_parser(__doc__)
    parser.add_argument("--kv-format", default="fp8")
    flags = parser.parse_args()

    generator = np.random.default_rng(0)
    query = powers_of_two(generator, TOKENS, HEADS, ROW_VALUES) / 2
    rows = powers_of_two(generator, LENGTH, ROW_VALUES)
    server_flags = (f"--backend={flags.backend}", f"--kv-format={flags.kv_format}")
    with private_server(flags.bin, *server_flags) as client, tempfile.TemporaryDirectory() as temp:
        running = "mla-server {version}: {backend} backend on {device_name}, {kv_format} cache"
        print(running.format(**client.info()))
        print(f"Decoding {TOKENS} tokens of {HEADS} heads over {LENGTH} rows through mla-client")
        np.save(Path(temp, "query.npy"), query)
        np.save(Path(temp, "rows.npy"), rows)
        output = client.decode(Path(temp, "query.npy"), Path(temp, "rows.npy"), SOFTMAX_SCALE)

    expected = causal_attention(query, rows, SOFTMAX_SCALE)
    if output.shape != expected.shape:
        sys.exit(f"FAILED: the output has shape {output.shape}, expected {expected.shape}")
    for name, values in (("mla-serve", output), ("float64", expected)):
        print(f"  {name:10}" + "".join(f"{value:9.4f}" for value in values[0, 0, :6]) + " ...")
    error = head_errors(output, expected).max()
    verdict = f"the worst head's relative error is {error:.4f}, and the bound is {ERROR_BOUND}"
    if not error <= ERROR_BOUND:
        sys.exit(f"FAILED: {verdict}")
    print(f"OK: {verdict}")


if __name__ == "__main__":
    main()
