"""Checks and times our kernels beside their peers on an NVIDIA GPU, and adds rows to a table.

scripts/bench runs this, with the mla_kernels package on the path.
"""

import argparse
import importlib.util
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import ours
import torch
from flashmla import FlashMla
from problem import Kernel, Problem
from table import COLUMNS, Series, Shape, csv_row
from timing import capture, race

MAX_ERROR = 0.3  # Only a guard against timing nonsense: the table has the error itself.

Contender = Callable[[Problem], list[Kernel]]


def measure(problem: Problem, contenders: list[Contender], load_seconds: float) -> str:
    """Returns rows of the table. Each error is that of an output that a timed step wrote."""
    timings = [capture(kernel) for kernels in contenders for kernel in kernels(problem)]
    race(timings, load_seconds)
    rows = ""
    for timing in timings:
        kernel = timing.kernel
        series = Series(kernel.peer, kernel.kv_format)
        error = problem.error(kernel, timing.output)
        if not error < MAX_ERROR:
            sys.exit(f"{series} has a relative error of {error:.3f} on {problem.shape}")
        rows += csv_row(series, kernel.version, problem.shape, timing.step_us, error)
    return rows


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("csv", type=Path)
    parser.add_argument("--shapes", required=True)
    parser.add_argument("--vllm-wheel", type=Path)
    parser.add_argument("--no-flashinfer", action="store_true")
    parser.add_argument("--plans", choices=ours.PLANS, default="device")
    parser.add_argument("--softmax-scale", type=float, default=1 / 24)
    parser.add_argument("--load-seconds", type=float, default=0)
    options = parser.parse_args()
    try:
        options.shapes = [Shape.parse(text) for text in options.shapes.split(",")]
    except ValueError as error:
        parser.error(str(error))
    return options


def main() -> None:
    options = parse_options()
    if not torch.cuda.is_available():
        sys.exit("PyTorch sees no GPU")
    torch.manual_seed(0)
    contenders: list[Contender] = [partial(ours.kernels, plans=options.plans)]
    if options.vllm_wheel:
        contenders.append(FlashMla(options.vllm_wheel).kernels)
    else:
        print("FlashMLA is not timed: give --vllm-wheel")
    if not options.no_flashinfer and importlib.util.find_spec("flashinfer"):
        contenders.append(importlib.import_module("flashinfer_mla").kernels)
    else:
        print("FlashInfer is not timed")

    with options.csv.open("a") as table:
        if table.tell() == 0:
            print(COLUMNS, file=table)
        for shape in options.shapes:
            rows = measure(Problem(shape, options.softmax_scale), contenders, options.load_seconds)
            print(rows, end="", flush=True)
            print(rows, end="", file=table, flush=True)


if __name__ == "__main__":
    main()
