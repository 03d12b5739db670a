"""Checks and times our indexer beside DeepGEMM on an NVIDIA GPU, and writes a table.

scripts/bench --indexer runs this, with the mla_kernels package on the path.
"""

import argparse
import sys
from pathlib import Path

import mla_kernels
import torch
from deep_gemm_index import DeepGemm
from index_problem import TOP_K, IndexProblem
from mla_kernels._library import load
from problem import Kernel
from table import Shape
from timing import capture, race

COLUMNS = "peer,version,batch,kv_len,heads,q_len,median_us,choice_error"
# Of IndexProblem.error. Ours is held to float32. For a peer it only guards against timing nonsense.
MAX_ERROR, MAX_PEER_ERROR = 1e-5, 0.05


def ours(problem: IndexProblem) -> Kernel:
    """The whole call, which also checks the tables and looks up the chosen rows' slots."""

    def choose(copy: int) -> torch.Tensor:
        tensors = problem.caches[copy], problem.page_table, problem.lengths
        choice = mla_kernels.choose_rows(problem.query, problem.weights, *tensors, top_k=TOP_K)
        return choice.positions

    version = load().mla_version().decode()
    return Kernel("mla-serve", version, "fp8_e4m3", len(problem.caches), choose, problem.stored)


def measure(shape: Shape, peer: DeepGemm | None, load_seconds: float) -> list[str]:
    """Returns rows of the table. Each error is that of lists that a timed step wrote."""
    problem = IndexProblem(shape)
    kernels = [ours(problem), *(peer.kernels(problem) if peer else [])]
    timings = [capture(kernel) for kernel in kernels]
    race(timings, load_seconds)
    own, *others = timings
    sizes = f"{shape.batch},{shape.kv_len},{shape.heads},{shape.q_len}"
    rows = []
    for timing in timings:
        kernel = timing.kernel
        error = problem.error(timing.output)
        if not error < (MAX_ERROR if timing is own else MAX_PEER_ERROR):
            sys.exit(f"{kernel.peer} has a choice error of {error:.3g} on {shape}")
        rows.append(f"{kernel.peer},{kernel.version},{sizes},{timing.step_us:.2f},{error:.3g}")
    ratios = "".join(
        f", {own.step_us / other.step_us:.2f}x {other.kernel.peer}'s {other.step_us:.1f}"
        for other in others
    )
    print(f"{shape}: {own.step_us:.1f} us{ratios}", flush=True)
    return rows


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("csv", type=Path)
    parser.add_argument("--shapes", required=True)
    parser.add_argument("--vllm-wheel", type=Path)
    parser.add_argument("--load-seconds", type=float, default=0)
    options = parser.parse_args()
    try:
        options.shapes = [Shape.parse(text) for text in options.shapes.split(",")]
    except ValueError as error:
        parser.error(str(error))
    for shape in options.shapes:
        if shape.sparse or shape.kv_len < TOP_K + shape.q_len:
            parser.error(f"shape {shape}: expected a dense one whose tokens see over {TOP_K} rows")
    return options


def main() -> None:
    options = parse_options()
    if not torch.cuda.is_available():
        sys.exit("PyTorch sees no GPU")
    torch.manual_seed(0)
    peer = DeepGemm(options.vllm_wheel) if options.vllm_wheel else None
    if not peer:
        print("DeepGEMM is not timed: give --vllm-wheel")
    with options.csv.open("w") as table:
        print(COLUMNS, file=table)
        for shape in options.shapes:
            print(*measure(shape, peer, options.load_seconds), sep="\n", file=table, flush=True)


if __name__ == "__main__":
    main()
