"""Prints our time over the peers', by group of shapes, from a table that scripts/bench wrote."""

import argparse
from collections.abc import Callable
from pathlib import Path
from statistics import geometric_mean

from table import Series, Shape, Times, as_upstream, read_times

BF16_PEERS = (Series("flashmla", "bf16"), Series("flashinfer-fa3", "bf16"))
FP8_PEER = (Series("flashmla", "fp8_e4m3"),)
SPARSE_FP8_PEER = (Series("flashmla", "fp8_656"),)
FORMATS = ("bf16", "fp8_e4m3", "mxfp4")

GROUPS: dict[str, Callable[[Shape], bool]] = {
    "wide": lambda shape: not shape.sparse and shape.heads * shape.q_len >= 128,
    "64 queries": lambda shape: not shape.sparse and shape.heads * shape.q_len == 64,
    "sparse": lambda shape: shape.sparse,
    "16 queries": lambda shape: not shape.sparse and shape.heads * shape.q_len == 16,
}
# A group, our series, and the series whose best it is set against.
COMPARISONS = [
    ("wide", Series("mla-serve-bf16", "bf16"), BF16_PEERS),
    *(("wide", Series("mla-serve", name), BF16_PEERS) for name in FORMATS),
    ("wide", Series("mla-serve-fp8", "fp8_e4m3"), FP8_PEER),
    ("64 queries", Series("mla-serve", "bf16"), BF16_PEERS),
    ("64 queries", Series("mla-serve", "fp8_e4m3"), FP8_PEER),
    ("64 queries", Series("mla-serve-fp8", "fp8_e4m3"), FP8_PEER),
    ("sparse", Series("mla-serve", "fp8_e4m3"), SPARSE_FP8_PEER),
    ("sparse", Series("mla-serve", "fp8_656"), SPARSE_FP8_PEER),
    ("sparse", Series("mla-serve-bf16", "fp8_656"), SPARSE_FP8_PEER),
    ("sparse", Series("mla-serve-bf16", "bf16"), BF16_PEERS),
    ("16 queries", Series("mla-serve", "bf16"), BF16_PEERS),
    ("16 queries", Series("mla-serve", "fp8_e4m3"), FP8_PEER),
    *(
        ("16 queries", Series("mla-serve", name), (Series("stream-read", name),))
        for name in FORMATS
    ),
]


def ratios(times: Times, group: str, ours: Series, peers: tuple[Series, ...]) -> list[float]:
    found = []
    for shape, step_us in times.get(ours, {}).items():
        theirs = [times[peer][shape] for peer in peers if shape in times.get(peer, {})]
        if theirs and GROUPS[group](shape):
            found.append(step_us / min(theirs))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("csv", type=Path)
    times = as_upstream(read_times(parser.parse_args().csv))
    for group, ours, peers in COMPARISONS:
        if found := ratios(times, group, ours, peers):
            against = " or ".join(peer.peer for peer in peers if peer in times)
            print(
                f"{group:11}{ours.peer:15}{ours.kv_format:9}{geometric_mean(found):5.2f}, at worst"
                f" {max(found):.2f} of {len(found):2} shapes, over {against} {peers[0].kv_format}"
            )


if __name__ == "__main__":
    main()
