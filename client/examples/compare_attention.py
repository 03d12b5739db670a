#!/usr/bin/env python3
"""Decodes the files of capture_attention.py through mla-client, and compares with the model.

Starts a server of its own for each cache format, unless --target names one. Needs only numpy.
The errors include the rounding of the rows to the cache's format and of the query to bf16, so
two numpy results come first: one checks the packing, and one shows what bf16 inputs alone cost.
"""

import json
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
from mla_commands import (
    KV_FORMATS,
    Array,
    Client,
    causal_attention,
    example_parser,
    head_errors,
    private_server,
)
from packing import read_values


class Capture:
    """A folder that capture_attention.py filled."""

    def __init__(self, folder: Path) -> None:
        self.facts = json.loads((folder / "attention.json").read_text())
        self.inputs = (folder / "query.npy", folder / "rows.npy")
        self.model_output = np.load(folder / "model_output.npy")

    def decode(self, client: Client) -> Array:
        return client.decode(*self.inputs, self.facts["softmax_scale"])

    def decode_in_float64(self, prepare: Callable[[Array], Array] = np.asarray) -> Array:
        sequences = zip(*(prepare(np.load(path)) for path in self.inputs), strict=True)
        return np.stack([causal_attention(q, r, self.facts["softmax_scale"]) for q, r in sequences])

    def report(self, name: str, output: Array) -> None:
        """Prints the error of `output` (batch, tokens, heads, 512) against the model's own."""
        width = self.model_output.shape[-1]
        values = read_values(output, self.facts["value_columns"], width)
        whole = head_errors(values.ravel(), self.model_output.ravel())
        heads = head_errors(values, self.model_output)
        print(f"{whole:10.2e}{np.median(heads):13.2e}{heads.max():12.2e}  {name}", flush=True)
        if not np.isfinite(output).all():
            sys.exit("the output holds NaN or infinity")


def round_to_bf16(values: Array) -> Array:
    significands, exponents = np.frexp(values)
    return np.asarray(np.ldexp(np.round(significands * 256) / 256, exponents))


def compare(capture: Capture, client: Client) -> None:
    name = "{kv_format} cache, {backend} backend ({device_name})".format(**client.info())
    capture.report(name, capture.decode(client))


def main() -> None:
    parser = example_parser(__doc__)
    parser.add_argument("folder", type=Path, help="as given to capture_attention.py")
    parser.add_argument("--target", help="a running server: HOST:PORT or unix:PATH")
    flags = parser.parse_args()
    try:
        capture = Capture(flags.folder)
    except OSError as error:
        sys.exit(f"{error}. Run capture_attention.py first.")

    groups, tokens, heads, _ = capture.model_output.shape
    length = np.load(capture.inputs[1], mmap_mode="r").shape[1]
    print("{model}, layer {layer}:".format(**capture.facts), end=" ")
    print(f"{groups * heads} heads, the last {tokens} of {length} tokens")
    print("Relative L2 error against the model's own attention output:")
    print(f"{'overall':>10}{'median head':>13}{'worst head':>12}")
    capture.report("numpy in float64, nothing rounded", capture.decode_in_float64())
    capture.report("numpy in float64, inputs as bf16", capture.decode_in_float64(round_to_bf16))
    if flags.target:
        compare(capture, Client(flags.bin, flags.target))
        return
    for kv_format in KV_FORMATS:
        server_flags = (f"--backend={flags.backend}", f"--kv-format={kv_format}")
        with private_server(flags.bin, *server_flags) as client:
            compare(capture, client)


if __name__ == "__main__":
    main()
