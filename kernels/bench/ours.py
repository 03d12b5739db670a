"""Our kernels as contenders, through the mla_kernels package."""

from collections.abc import Callable

import mla_kernels
import torch
from mla_kernels._host_plan import HostPlan
from mla_kernels._library import load
from problem import LATENT, PAGE_TOKENS, Kernel, Problem

# Each format's precision that its peers use.
COARSE: dict[str, list[mla_kernels.Precision]] = {
    "bf16": ["bf16"],
    "fp8_e4m3": ["fp8"],
    "mxfp4": [],
    "fp8_656": ["bf16"],
}
# For each choice of plans, where they are made, and what that adds to the name of a series.
PLANS = {"device": {"device": ""}, "host": {"host": ""}, "both": {"device": "", "host": "-host"}}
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


def encode_656(rows: torch.Tensor) -> Encoded:
    cache = rows.new_empty(len(rows), 656, dtype=torch.uint8)
    mla_kernels.write_rows(cache[:, None], torch.arange(len(rows), device=rows.device), rows)

    def stored(at: torch.Tensor) -> torch.Tensor:
        codes, scales, rotary = cache[at].split([LATENT, 16, 128], dim=1)
        factors = scales.view(torch.float32).repeat_interleave(128, dim=1)
        latent = codes.view(torch.float8_e4m3fn).double() * factors
        return torch.cat([latent, rotary.view(torch.bfloat16)], dim=1)

    return cache, None, stored


def encode(rows: torch.Tensor, kv_format: str) -> Encoded:
    if kv_format == "bf16":
        return rows, None, rows.__getitem__
    return {"fp8_e4m3": encode_fp8, "mxfp4": encode_mxfp4, "fp8_656": encode_656}[kv_format](rows)


def kernels(problem: Problem, plans: str = "device") -> list[Kernel]:
    """Each format at the default precision, and on wide shapes at the coarse one too."""
    wide = problem.shape.heads * (1 if problem.shape.sparse else problem.shape.q_len) > 32
    return [
        kernel
        for kv_format, coarse in COARSE.items()
        if kv_format != "fp8_656" or problem.shape.sparse  # As FlashMLA.
        for kernel in over(problem, kv_format, ["default", *coarse * wide], plans)
    ]


def over(
    problem: Problem, kv_format: str, precisions: list[mla_kernels.Precision], plans: str
) -> list[Kernel]:
    shape = problem.shape
    # In sparse attention each token is an item, and its list a table of one-token pages.
    page_tokens, tokens = (1, 1) if shape.sparse else (PAGE_TOKENS, shape.q_len)
    table = problem.slots.flatten(0, 1) if shape.sparse else problem.page_table
    lengths = [shape.kv_len] * len(table)
    codes, scales, stored = encode(problem.rows, kv_format)
    caches = [copy.unflatten(0, (-1, page_tokens)) for copy in problem.rotation(codes)]
    if scales is not None:
        scales = scales.unflatten(0, (-1, page_tokens)).squeeze(2)
    scale_copies = [None if scales is None else scales.clone() for _ in caches]
    query = problem.query.flatten(0, 1)

    def kernel(precision: mla_kernels.Precision, place: str) -> Kernel:
        output = torch.full_like(query[..., :LATENT], torch.nan).contiguous()
        run = planned(place, caches[0], table, lengths, shape.heads, tokens, precision)

        def attend(copy: int) -> torch.Tensor:
            run(query, caches[copy], scale_copies[copy], problem.scale, output)
            return output

        peer = "mla-serve" if precision == "default" else f"mla-serve-{precision}"
        peer += PLANS[plans][place]
        return Kernel(peer, load().mla_version().decode(), kv_format, len(caches), attend, stored)

    return [kernel(precision, place) for precision in precisions for place in PLANS[plans]]


def planned(
    place: str,
    cache: torch.Tensor,
    table: torch.Tensor,
    lengths: list[int],
    heads: int,
    tokens: int,
    precision: mla_kernels.Precision,
) -> Callable[..., tuple[torch.Tensor, torch.Tensor]]:
    """Plans on the "host" or the "device". Returns a function like `HostPlan.attend`."""
    if place == "host":
        return HostPlan(cache, table, lengths, heads, tokens, precision).attend
    rows = table.new_tensor(lengths)
    if cache.shape[1] == 1:
        plan = mla_kernels.plan_sparse(cache, table, rows, heads=heads, precision=precision)
    else:
        plan = mla_kernels.plan(
            cache, table, rows, heads=heads, query_tokens=tokens, precision=precision
        )
    return lambda query, cache, scales, scale, out: mla_kernels.attend(
        query, cache, plan, scale, cache_scales=scales, out=out
    )
