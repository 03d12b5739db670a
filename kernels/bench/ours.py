"""Our kernels as contenders, through libmla_kernels."""

import ctypes
import weakref
from collections.abc import Callable
from ctypes import byref, c_char_p, c_void_p
from pathlib import Path

import torch
from problem import LATENT, PAGE_TOKENS, Kernel, Problem
from torch_decode import Batch, DeviceOptions, PlanOptions, RunArgs, int32s, struct

FORMATS = {"bf16": 1, "fp8_e4m3": 4, "mxfp4": 5}
PRECISIONS = {"default": 0, "fp8": 1, "bf16": 3}
EXACT_LAUNCH = 1
FP4_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)

# A cache's codes and scales, and the values that they hold in given slots.
Encoded = tuple[torch.Tensor, torch.Tensor | None, Callable[[torch.Tensor], torch.Tensor]]


def encode_fp8(rows: torch.Tensor) -> Encoded:
    scales = rows.abs().amax(-1, keepdim=True).float() / 448
    codes = (rows / scales).to(torch.float8_e4m3fn).view(torch.uint8)
    return codes, scales, lambda at: codes[at].view(torch.float8_e4m3fn).double() * scales[at]


def encode_mxfp4(rows: torch.Tensor) -> Encoded:
    magnitudes = rows.new_tensor(FP4_MAGNITUDES)
    groups = rows.unflatten(-1, (-1, 32))
    exponents = (groups.abs().amax(-1, keepdim=True).float() / 1.75).log2().floor() - 1
    scaled = groups.abs() * (-exponents).exp2().bfloat16()
    nibbles = torch.bucketize(scaled, (magnitudes[1:] + magnitudes[:-1]) / 2, out_int32=True).byte()
    nibbles |= (groups < 0).byte() << 3
    values = torch.cat([magnitudes, -magnitudes])
    return (
        (nibbles[..., ::2] | nibbles[..., 1::2] << 4).flatten(1),
        (exponents + 127).byte().flatten(1),
        lambda at: (values[nibbles[at].int()] * exponents[at].exp2()).flatten(1),
    )


def encode(rows: torch.Tensor, kv_format: str) -> Encoded:
    if kv_format == "bf16":
        return rows, None, rows.__getitem__
    return encode_fp8(rows) if kv_format == "fp8_e4m3" else encode_mxfp4(rows)


def current_stream() -> c_void_p:
    return c_void_p(torch.cuda.current_stream().cuda_stream)


class Ours:
    def __init__(self, library: Path) -> None:
        self.mla = ctypes.CDLL(str(library.resolve()))
        self.mla.mla_last_error.restype = self.mla.mla_version.restype = c_char_p
        self.device = c_void_p()
        options = struct(DeviceOptions, backend=b"cuda")
        self.check(self.mla.mla_device_open(options, byref(self.device)))

    def check(self, status: int) -> None:
        if status != 0:
            raise RuntimeError(f"libmla_kernels: {self.mla.mla_last_error().decode()}")

    def kernels(self, problem: Problem) -> list[Kernel]:
        """Each format at the default precision, and at the one that its peers use."""
        coarse = {"bf16": ["bf16"], "fp8_e4m3": ["fp8"], "mxfp4": []}
        wide = problem.shape.heads * (1 if problem.shape.sparse else problem.shape.q_len) > 32
        return [
            kernel
            for kv_format in FORMATS
            for kernel in self.over(problem, kv_format, ["default", *coarse[kv_format] * wide])
        ]

    def over(self, problem: Problem, kv_format: str, precisions: list[str]) -> list[Kernel]:
        shape = problem.shape
        codes, scales, stored = encode(problem.rows, kv_format)
        caches = problem.rotation(codes)
        scale_copies = [None if scales is None else scales.clone() for _ in caches]
        pages = problem.slots if shape.sparse else problem.page_table

        def kernel(precision: str) -> Kernel:
            plan = self.plan(problem, kv_format, precision)
            output = torch.full_like(problem.query[..., :LATENT], torch.nan).contiguous()
            lse = torch.empty(output.shape[:-1], device="cuda")

            def attend(copy: int) -> torch.Tensor:
                own_scales = scale_copies[copy]
                args = struct(
                    RunArgs,
                    query=problem.query.data_ptr(),
                    output=output.data_ptr(),
                    lse=lse.data_ptr(),
                    query_tokens=shape.batch * shape.q_len,
                    kv=caches[copy].data_ptr(),
                    kv_rows=len(codes),
                    kv_scales=None if own_scales is None else own_scales.data_ptr(),
                    kv_scale_stride=0 if own_scales is None else own_scales[0].nbytes,
                    kv_indices=pages.data_ptr(),
                    kv_indices_count=pages.numel(),
                    softmax_scale=problem.scale,
                )
                self.check(self.mla.mla_plan_run(plan, args, current_stream()))
                return output

            weakref.finalize(attend, self.mla.mla_plan_destroy, plan)
            version = self.mla.mla_version().decode()
            peer = "mla-serve" if precision == "default" else f"mla-serve-{precision}"
            return Kernel(peer, version, kv_format, len(caches), attend, stored)

        return [kernel(precision) for precision in precisions]

    def plan(self, problem: Problem, kv_format: str, precision: str) -> c_void_p:
        """In sparse attention each token is an item, and its list a table of one-token pages."""
        shape = problem.shape
        items, tokens = (
            (shape.batch * shape.q_len, 1) if shape.sparse else (shape.batch, shape.q_len)
        )
        page_tokens = 1 if shape.sparse else PAGE_TOKENS
        item_pages = -(-shape.kv_len // page_tokens)
        options = struct(
            PlanOptions,
            kv_format=FORMATS[kv_format],
            page_tokens=page_tokens,
            heads=shape.heads,
            max_items=items,
            max_query_tokens=tokens,
            precision=PRECISIONS[precision],
            flags=EXACT_LAUNCH,
        )
        batch = struct(
            Batch,
            items=items,
            qo_indptr=int32s([item * tokens for item in range(items + 1)]),
            kv_indptr=int32s([item * item_pages for item in range(items + 1)]),
            kv_last_page_lens=int32s([(shape.kv_len - 1) % page_tokens + 1] * items),
        )
        plan = c_void_p()
        self.check(self.mla.mla_plan_create(self.device, options, byref(plan)))
        self.check(self.mla.mla_plan_update(plan, batch, current_stream()))
        return plan
