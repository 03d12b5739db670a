"""Our kernels as contenders, through the mla_kernels package."""

from collections.abc import Callable

import torch
from mla_kernels._host_plan import HostPlan
from mla_kernels._library import load
from problem import LATENT, PAGE_TOKENS, Kernel, Problem

# Each format's precision that its peers use.
COARSE = {"bf16": ["bf16"], "fp8_e4m3": ["fp8"], "mxfp4": []}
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


def kernels(problem: Problem) -> list[Kernel]:
    """Each format at the default precision, and on wide shapes at the coarse one too."""
    wide = problem.shape.heads * (1 if problem.shape.sparse else problem.shape.q_len) > 32
    return [
        kernel
        for kv_format, coarse in COARSE.items()
        for kernel in over(problem, kv_format, ["default", *coarse * wide])
    ]


def over(problem: Problem, kv_format: str, precisions: list[str]) -> list[Kernel]:
    shape = problem.shape
    # In sparse attention each token is an item, and its list a table of one-token pages.
    page_tokens, tokens = (1, 1) if shape.sparse else (PAGE_TOKENS, shape.q_len)
    table = problem.slots.flatten(0, 1) if shape.sparse else problem.page_table
    codes, scales, stored = encode(problem.rows, kv_format)
    caches = [copy.unflatten(0, (-1, page_tokens)) for copy in problem.rotation(codes)]
    if scales is not None:
        scales = scales.unflatten(0, (-1, page_tokens)).squeeze(2)
    scale_copies = [None if scales is None else scales.clone() for _ in caches]
    query = problem.query.flatten(0, 1)

    def kernel(precision: str) -> Kernel:
        plan = HostPlan(caches[0], table, shape.kv_len, shape.heads, tokens, precision)
        output = torch.full_like(query[..., :LATENT], torch.nan).contiguous()
        lse = torch.empty(output.shape[:-1], device=query.device)

        def attend(copy: int) -> torch.Tensor:
            plan.attend(query, caches[copy], scale_copies[copy], problem.scale, output, lse)
            return output

        peer = "mla-serve" if precision == "default" else f"mla-serve-{precision}"
        return Kernel(peer, load().mla_version().decode(), kv_format, len(caches), attend, stored)

    return [kernel(precision) for precision in precisions]
