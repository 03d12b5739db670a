"""Decode attention over PyTorch's own tensors through libmla_kernels, checked against float64.

On a GPU the run is captured in a graph once, and replayed for each new plan.
"""

import argparse
import ctypes
import sys
from ctypes import byref, c_char_p, c_double, c_int32, c_int64, c_size_t, c_uint64, c_void_p
from itertools import accumulate, pairwise

import torch

MLA_KV_FP8 = 4
HEADS, PAGE_TOKENS, PAGES, MAX_ITEMS, MAX_QUERY_TOKENS = 16, 64, 256, 4, 2
SOFTMAX_SCALE = 0.135234
BOUND = 0.006
# Each step's items, as (query tokens, rows).
STEPS = [[(1, 100), (2, 3000), (1, 64)], [(2, 9000)], [(1, 1), (1, 65), (2, 40), (1, 7)]]


class DeviceOptions(ctypes.Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("backend", c_char_p),
        ("kernels", c_char_p),
        ("cpu_threads", c_int64),
    )


class PlanOptions(ctypes.Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("kv_format", c_int32),
        ("page_tokens", c_int32),
        ("heads", c_int32),
        ("max_items", c_int32),
        ("max_query_tokens", c_int32),
        ("precision", c_int32),
        ("flags", c_uint64),
    )


class Batch(ctypes.Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("items", c_int64),
        ("qo_indptr", ctypes.POINTER(c_int32)),
        ("kv_indptr", ctypes.POINTER(c_int32)),
        ("kv_last_page_lens", ctypes.POINTER(c_int32)),
        ("visible_rows", ctypes.POINTER(c_int32)),
    )


class RunArgs(ctypes.Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("query", c_void_p),
        ("query_scales", c_void_p),
        ("output", c_void_p),
        ("lse", c_void_p),
        ("query_tokens", c_int64),
        ("kv", c_void_p),
        ("kv_rows", c_int64),
        ("kv_scales", c_void_p),
        ("kv_scale_stride", c_int64),
        ("kv_indices", c_void_p),
        ("kv_indices_count", c_int64),
        ("softmax_scale", c_double),
    )


def struct(kind: type[ctypes.Structure], **fields: object) -> object:
    return byref(kind(struct_size=ctypes.sizeof(kind), **fields))


def int32s(values: list[int]) -> "ctypes.Array[c_int32]":
    return (c_int32 * len(values))(*values)


def error_of(output: torch.Tensor, query: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """Each head's relative error, for one token that sees `rows`."""
    expected = torch.softmax(SOFTMAX_SCALE * query.double() @ rows.T, dim=-1) @ rows[:, :512]
    error: torch.Tensor = (output.double() - expected).norm(dim=-1) / expected.norm(dim=-1)
    return error


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", help="the path of libmla_kernels.so")
    parser.add_argument(
        "--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu"
    )
    options = parser.parse_args()
    gpu = options.device == "cuda"
    backend = "hip" if gpu and torch.version.hip else options.device
    mla = ctypes.CDLL(options.library)
    mla.mla_last_error.restype = c_char_p

    def check(status: int) -> None:
        if status != 0:
            sys.exit(f"libmla_kernels: {mla.mla_last_error().decode()}")

    def stream() -> c_void_p:
        return c_void_p(torch.cuda.current_stream().cuda_stream if gpu else None)

    # A paged fp8 cache with one scale for the tensor.
    torch.manual_seed(0)
    torch.set_default_device(options.device)
    kv_scale = torch.tensor([1 / 64])
    kv = (torch.randn(PAGES, PAGE_TOKENS, 576) / kv_scale).to(torch.float8_e4m3fn)
    kv_indices = torch.randperm(PAGES, dtype=torch.int32)
    query = torch.empty(MAX_ITEMS * MAX_QUERY_TOKENS, HEADS, 576, dtype=torch.bfloat16)
    output = torch.empty(len(query), HEADS, 512, dtype=torch.bfloat16)
    run_args = struct(
        RunArgs,
        query=query.data_ptr(),
        output=output.data_ptr(),
        query_tokens=len(query),
        kv=kv.data_ptr(),
        kv_rows=PAGES * PAGE_TOKENS,
        kv_scales=kv_scale.data_ptr(),
        kv_indices=kv_indices.data_ptr(),
        kv_indices_count=len(kv_indices),
        softmax_scale=SOFTMAX_SCALE,
    )
    plan_options = struct(
        PlanOptions,
        kv_format=MLA_KV_FP8,
        page_tokens=PAGE_TOKENS,
        heads=HEADS,
        max_items=MAX_ITEMS,
        max_query_tokens=MAX_QUERY_TOKENS,
    )
    device, plan = c_void_p(), c_void_p()
    check(mla.mla_device_open(struct(DeviceOptions, backend=backend.encode()), byref(device)))
    check(mla.mla_plan_create(device, plan_options, byref(plan)))

    graph = None
    right = True
    for items in STEPS:
        qo_indptr = [0, *accumulate(tokens for tokens, _ in items)]
        kv_indptr = [0, *accumulate(-(-rows // PAGE_TOKENS) for _, rows in items)]
        batch = struct(
            Batch,
            items=len(items),
            qo_indptr=int32s(qo_indptr),
            kv_indptr=int32s(kv_indptr),
            kv_last_page_lens=int32s([(rows - 1) % PAGE_TOKENS + 1 for _, rows in items]),
        )
        query.normal_()
        check(mla.mla_plan_update(plan, batch, stream()))
        if gpu and graph is None:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                check(mla.mla_plan_run(plan, run_args, stream()))
        if graph is None:
            check(mla.mla_plan_run(plan, run_args, stream()))
        else:
            graph.replay()

        errors = []
        for i, (begin, end) in enumerate(pairwise(qo_indptr)):
            pages = kv.float()[kv_indices[kv_indptr[i] : kv_indptr[i + 1]]]
            rows = pages.flatten(0, 1).double() * kv_scale
            for token in range(begin, end):
                visible = items[i][1] - (end - 1 - token)
                errors.append(error_of(output[token], query[token], rows[:visible]))
        worst = torch.cat(errors).max().item()
        print(f"{backend}: {items}: worst error {worst:.4f}, bound {BOUND}")
        right = right and worst <= BOUND

    mla.mla_plan_destroy(plan)
    mla.mla_device_close(device)
    return 0 if right else 1


if __name__ == "__main__":
    sys.exit(main())
