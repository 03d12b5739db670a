"""Checks and times FlashInfer's MLA decode on an NVIDIA GPU, by the method of mla-bench.

Adds its rows to a CSV that mla-bench wrote, for the shapes and formats that it finds there.
scripts/bench runs the two in turn.
"""

import argparse
import csv
import statistics
import sys
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import flashinfer
import torch

ROW, LATENT, PAGE_TOKENS = 576, 512, 64
SCALE = 1 / 24
ROTATION_BYTES = 512 << 20
MIN_STEPS, REPLAYS = 20, 15
WORKSPACE_BYTES = 128 << 20  # As FlashInfer recommends.
# By the CSV's name: the cache's type, and the scale of the whole tensor.
FORMATS = {"bf16": (torch.bfloat16, 1.0), "fp8_e4m3": (torch.float8_e4m3fn, 1 / 64)}
MAX_ERROR = 0.06  # Only a guard against timing nonsense: the CSV has the error itself.


@dataclass(frozen=True)
class Case:
    kv_format: str
    batch: int
    kv_len: int
    heads: int
    q_len: int


class Workload:
    """Copies of a cache of N(0,1) rows on shuffled pages, and FlashInfer's plan for them."""

    def __init__(self, case: Case, backend: str) -> None:
        self.case = case
        dtype, self.kv_scale = FORMATS[case.kv_format]
        item_pages = -(-case.kv_len // PAGE_TOKENS)
        pages = case.batch * item_pages
        self.page_table = torch.randperm(pages, dtype=torch.int32).view(case.batch, item_pages)
        cache = torch.randn(pages, PAGE_TOKENS, ROW).div_(self.kv_scale).to(dtype)
        self.cache_bytes = case.batch * case.kv_len * ROW * cache.element_size()
        self.caches = [cache.clone() for _ in range(-(-ROTATION_BYTES // self.cache_bytes))]
        self.query = torch.randn(case.batch * case.q_len, case.heads, ROW).bfloat16()
        self.output = torch.full_like(self.query[..., :LATENT], torch.nan).contiguous()

        workspace = torch.empty(WORKSPACE_BYTES, dtype=torch.uint8)
        self.wrapper = flashinfer.mla.BatchMLAPagedAttentionWrapper(workspace, backend=backend)
        items = torch.arange(case.batch + 1, dtype=torch.int32)
        self.wrapper.plan(
            qo_indptr=items * case.q_len,
            kv_indptr=items * item_pages,
            kv_indices=self.page_table.flatten(),
            kv_len_arr=torch.full((case.batch,), case.kv_len, dtype=torch.int32),
            num_heads=case.heads,
            head_dim_ckv=LATENT,
            head_dim_kpe=ROW - LATENT,
            page_size=PAGE_TOKENS,
            causal=case.q_len > 1,
            sm_scale=SCALE,
            q_data_type=torch.bfloat16,
            kv_data_type=dtype,
        )

    def attend(self, step: int) -> None:
        cache = self.caches[step % len(self.caches)]
        names = () if cache.dtype == torch.bfloat16 else ("ckv_scale", "kpe_scale")
        self.wrapper.run(
            *self.query.split(LATENT, dim=-1),
            *cache.split(LATENT, dim=-1),
            out=self.output,
            **dict.fromkeys(names, self.kv_scale),
        )

    def error(self) -> float:
        """Of the latest output, against float64 attention over the rows as stored."""
        case = self.case
        cache = self.caches[0]
        expected = []
        visible = torch.ones(case.q_len, case.kv_len).tril(case.kv_len - case.q_len).bool()
        for pages, query in zip(self.page_table, self.query.split(case.q_len), strict=True):
            stored = cache.view(torch.uint8)[pages].view(cache.dtype)
            rows = stored.flatten(0, 1)[: case.kv_len].double() * self.kv_scale
            scores = (SCALE * query.double() @ rows.T).masked_fill(~visible[:, None], -torch.inf)
            expected.append(scores.softmax(-1) @ rows[:, :LATENT])
        reference = torch.cat(expected)
        return float((self.output - reference).norm() / reference.norm())


def median_step_us(attend: Callable[[int], None], copies: int) -> float:
    steps = -(-MIN_STEPS // copies) * copies  # Whole rounds, so a replay starts with the coldest.
    attend(0)  # The first call may load code, which a capture does not allow.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for step in range(steps):
            attend(step)
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(REPLAYS + 1)]
    for mark in marks:  # The replay before the first mark warms up.
        graph.replay()
        mark.record()
    torch.cuda.synchronize()
    milliseconds: float = statistics.median(a.elapsed_time(b) for a, b in pairwise(marks))
    return milliseconds * 1000 / steps


def measure(case: Case, backend: str) -> list[object]:
    """Returns a row of the CSV."""
    workload = Workload(case, backend)
    step_us = median_step_us(workload.attend, len(workload.caches))
    error = workload.error()
    if not error < MAX_ERROR:
        sys.exit(f"FlashInfer's {backend} has a relative error of {error:.3f} on {case}")
    figures = (f"{step_us:.2f}", f"{workload.cache_bytes / step_us / 1000:.4g}", f"{error:.3g}")
    return [f"flashinfer-{backend}", flashinfer.__version__, *vars(case).values(), *figures]


def read_cases(table: Path) -> list[Case]:
    return [
        Case(row["kv_format"], *(int(row[key]) for key in ("batch", "kv_len", "heads", "q_len")))
        for row in csv.DictReader(table.read_text().splitlines())
        if row["peer"] == "mla-serve" and row["kv_format"] in FORMATS
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("csv", type=Path, help="as written by mla-bench --csv")
    parser.add_argument(
        "--kernels", choices=["fa3", "fa2"], default="fa3", help="default: %(default)s"
    )
    options = parser.parse_args()
    if not options.csv.is_file():
        parser.error(f"{options.csv} does not exist")
    if not torch.cuda.is_available():
        sys.exit("PyTorch sees no GPU")
    torch.manual_seed(0)
    torch.set_default_device("cuda")

    print(f"FlashInfer {flashinfer.__version__} on {torch.cuda.get_device_name()}", flush=True)
    for case in read_cases(options.csv):
        row = measure(case, options.kernels)
        print(*row[2:], sep="\t", flush=True)
        with options.csv.open("a", newline="") as file:
            csv.writer(file, lineterminator="\n").writerow(row)


if __name__ == "__main__":
    main()
