"""Times PyTorch on the CPU and mla-bench on the same shapes and threads, and prints the ratios.

PyTorch gets a contiguous bf16 cache in huge pages, an allocator that keeps its temporaries, and the
best of several formulations for each shape. --float32 also shows its time with a float32 cache,
which is faster on processors without bf16 instructions. The two take turns on each shape, and each
keeps the best median of its rounds, so that a busy neighbour slows neither alone.
"""

import argparse
import csv
import ctypes
import itertools
import mmap
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

HEADS, ROW, LATENT = 16, 576, 512
SCALE = 1 / 24
FORMATS = ("bf16", "fp8", "mxfp4")
STANDARD_SHAPES = "4x1024,4x8192,32x1024,32x8192,64x1024,64x8192,256x1024,256x8192"
ROTATION_BYTES = 512 << 20  # As in mla-bench: each call finds its rows out of cache.

Shape = tuple[int, int]  # Batch and length.
Method = Callable[[Tensor, Tensor], Tensor]  # Of query [batch, heads, 576], kv [batch, length, 576]


def bmm(query: Tensor, kv: Tensor) -> Tensor:
    return torch.bmm(torch.bmm(query * SCALE, kv.mT).softmax(-1), kv[..., :LATENT])


def bmm_whole_rows(query: Tensor, kv: Tensor) -> Tensor:
    """Spares the second product a contiguous copy of the values."""
    return torch.bmm(torch.bmm(query * SCALE, kv.mT).softmax(-1), kv)[..., :LATENT]


def bmm_rows_first(query: Tensor, kv: Tensor) -> Tensor:
    """Spares the first product a transposed or repacked copy of the cache."""
    return torch.bmm(torch.bmm(kv, (query * SCALE).mT).mT.softmax(-1), kv)[..., :LATENT]


def sdpa(query: Tensor, kv: Tensor) -> Tensor:
    """The heads are passed as query tokens, so that they share one pass over the rows.

    The fused kernel runs only if the values are as wide as the keys. The unfused one is slower on
    every standard shape, and its float32 copies of the cache can exhaust the machine's memory.
    """
    keys = kv[:, None]
    return scaled_dot_product_attention(query[:, None], keys, keys, scale=SCALE)[:, 0, :, :LATENT]


def keep_freed_memory() -> None:
    """Stops glibc from unmapping each temporary, for the next call to fault in again."""
    m_trim_threshold, m_mmap_max = -1, -4
    libc = ctypes.CDLL(None)
    libc.mallopt(m_trim_threshold, -1)
    libc.mallopt(m_mmap_max, 0)


def make_caches(shape: Shape, dtype: torch.dtype) -> Tensor:
    """[copies, batch, length, 576], in huge pages as the cpu backend's pool is."""
    batch, length = shape
    rows = torch.randn(length, ROW).to(dtype)
    copies = -(-ROTATION_BYTES // (batch * rows.nbytes))
    memory = mmap.mmap(-1, copies * batch * rows.nbytes, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=dtype).view(copies, batch, length, ROW).copy_(rows)


def median_us(method: Method, query: Tensor, caches: Tensor, seconds: float, best: float) -> float:
    """Checks, which also warms up, and times. Gives up early on a method far slower than `best`."""
    expected = bmm(query[:1].double(), caches[-1, :1].double())
    error = (method(query, caches[-1])[:1] - expected).norm() / expected.norm()
    if not error < 0.05:
        sys.exit(f"PyTorch's {method.__name__} has a relative error of {error:.3f}")
    times: list[float] = []
    for kv in itertools.cycle(caches):
        start = time.perf_counter()
        method(query, kv)
        times.append(time.perf_counter() - start)
        if sum(times) >= seconds and (len(times) >= 3 or min(times) * 1e6 > 3 * best):
            break
    return statistics.median(times) * 1e6


def time_torch(shape: Shape, dtype: torch.dtype, seconds: float) -> tuple[float, str]:
    query = torch.randn(shape[0], HEADS, ROW).to(dtype)
    caches = make_caches(shape, dtype)
    best = (float("inf"), "")
    for method in (sdpa, bmm_rows_first, bmm_whole_rows, bmm):
        best = min(best, (median_us(method, query, caches, seconds, best[0]), method.__name__))
        ctypes.CDLL(None).malloc_trim(0)  # Or each method's temporaries would add to the last's.
    return best


def time_ours(options: argparse.Namespace, shape: Shape) -> list[float]:
    """In each of FORMATS."""
    with tempfile.TemporaryDirectory() as folder:
        table = Path(folder, "times.csv")
        command = [
            options.bench,
            "--backend=cpu",
            f"--cpu-threads={options.threads}",
            "--kv-format=" + ",".join(FORMATS),
            f"--shapes={shape[0]}x{shape[1]}",
            f"--max-seconds={options.seconds}",
            "--check-every=32",
            f"--csv={table}",
            *([f"--kernels={options.kernels}"] if options.kernels else []),
        ]
        if subprocess.run(command, stdout=subprocess.DEVNULL, check=False).returncode != 0:
            sys.exit(f"{options.bench} failed")
        return [float(row["median_us"]) for row in csv.DictReader(table.read_text().splitlines())]


def parse_shapes(text: str) -> list[Shape]:
    sizes = [shape.partition("x") for shape in text.split(",")]
    if not all(b.isdecimal() and n.isdecimal() and int(b) * int(n) > 0 for b, _, n in sizes):
        raise argparse.ArgumentTypeError(f"is {text!r}, expected a list such as 4x1024,32x8192")
    return [(int(batch), int(length)) for batch, _, length in sizes]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bench", default="build/bin/mla-bench", help="default: %(default)s")
    parser.add_argument("--shapes", type=parse_shapes, default=STANDARD_SHAPES)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--kernels", help="one of our kernel sets; default: the fastest")
    parser.add_argument("--seconds", type=float, default=0.5, help="for each timing")
    parser.add_argument("--rounds", type=int, default=3, help="default: %(default)s")
    parser.add_argument("--float32", action="store_true", help="also time a float32 cache")
    options = parser.parse_args()
    if not Path(options.bench).is_file():
        parser.error(f"--bench is {options.bench}, which does not exist")
    for name in ("threads", "rounds"):
        if vars(options)[name] < 1:
            parser.error(f"--{name} is {vars(options)[name]}, expected at least 1")
    torch.set_num_threads(options.threads)
    keep_freed_memory()

    print(f"PyTorch {torch.__version__}, {options.threads} threads; microseconds")
    print(f"{'shape':>10}{'torch f32':>11}{'torch bf16':>11}  {'by':15}", end="")
    print("".join(f"{kv_format:>10}{'ratio':>7}" for kv_format in FORMATS))
    ratios: dict[str, list[float]] = {kv_format: [] for kv_format in FORMATS}
    for shape in options.shapes:
        float32 = "-"
        if options.float32:
            float32 = f"{time_torch(shape, torch.float32, options.seconds)[0]:.0f}"
        rounds = [
            (time_torch(shape, torch.bfloat16, options.seconds), time_ours(options, shape))
            for _ in range(options.rounds)
        ]
        torch_us, method = min(theirs for theirs, _ in rounds)
        line = f"{f'{shape[0]}x{shape[1]}':>10}{float32:>11}{torch_us:11.0f}  {method:15}"
        for index, kv_format in enumerate(FORMATS):
            our_us = min(ours[index] for _, ours in rounds)
            ratios[kv_format].append(torch_us / our_us)
            line += f"{our_us:10.0f}{torch_us / our_us:7.2f}"
        print(line, flush=True)
    means = "".join(f"{statistics.geometric_mean(values):17.2f}" for values in ratios.values())
    print(f"{'geomean':>10}{'':39}{means}")


if __name__ == "__main__":
    with torch.inference_mode():
        main()
