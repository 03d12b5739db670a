"""FlashMLA's decoding interface over our kernels: change the import, and nothing else."""

import math

import torch
from torch import Tensor

from ._attention import Plan, Precision, attend, plan, plan_sparse
from ._tensors import LATENT, ROW, expect

__all__ = ["FlashMLASchedMeta", "flash_mla_with_kvcache", "get_mla_metadata"]

_MAX_HEADS = 128


class FlashMLASchedMeta:
    """Holds nothing. A plan includes the pages, which may differ by layer, so each call plans."""


def get_mla_metadata(*args: object, **kwargs: object) -> tuple[FlashMLASchedMeta, None]:
    return FlashMLASchedMeta(), None


def _check_cache(k_cache: Tensor, is_fp8_kvcache: bool) -> None:
    if is_fp8_kvcache:
        raise NotImplementedError(
            f"is_fp8_kvcache: FlashMLA's quantised rows ({k_cache.shape[-1]} bytes here) are not "
            "supported. Use a bfloat16 cache, or the fp8 one of mla_kernels.write_rows"
        )
    if k_cache.dtype == torch.float16:
        raise NotImplementedError("k_cache is torch.float16, which is not supported: use bfloat16")
    if k_cache.dim() != 4:
        raise ValueError(f"k_cache has shape {tuple(k_cache.shape)}, expected 4 dimensions")
    expect("k_cache", k_cache, (*k_cache.shape[:3], ROW), (torch.bfloat16,), k_cache.device)


def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor | None,
    head_dim_v: int,
    tile_scheduler_metadata: FlashMLASchedMeta,
    num_splits: None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool = False,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
    out: Tensor | None = None,
    enable_batch_invariant: bool = False,
    *,
    precision: Precision = "bf16",
) -> tuple[Tensor, Tensor]:
    """Attends from q [batch, tokens, heads, 576] over k_cache [pages, page size, KV heads, 576].

    Both are bfloat16. Dense attention takes `block_table` and `cache_seqlens`, and sparse attention
    `indices` [batch, tokens, k].

    Returns:
        The output [batch, tokens, heads, 512], and the log-sum-exp [batch, heads, tokens], which
        is plus infinity for a token that sees no row.

    Raises:
        NotImplementedError: For a float16 or quantised cache, sinks, or a second cache.
    """
    for name, given in (
        ("attn_sink", attn_sink),
        ("extra_k_cache", extra_k_cache),
        ("extra_indices_in_kvcache", extra_indices_in_kvcache),
        ("extra_topk_length", extra_topk_length),
    ):
        if given is not None:
            raise NotImplementedError(f"{name} is not supported")
    _check_cache(k_cache, is_fp8_kvcache)
    if head_dim_v != LATENT:
        raise ValueError(f"head_dim_v is {head_dim_v}, expected {LATENT}")
    kv_heads, device = k_cache.shape[2], k_cache.device
    if q.dim() != 4 or not 0 < kv_heads <= q.shape[2] or q.shape[2] % kv_heads != 0:
        raise ValueError(
            f"q has shape {tuple(q.shape)}, "
            f"expected [batch, tokens, a multiple of the {kv_heads} KV heads, {ROW}]"
        )
    batch, tokens, heads, _ = q.shape
    expect("q", q, (batch, tokens, heads, ROW), (torch.bfloat16,), device)
    if out is None:
        out = q.new_empty(batch, tokens, heads, LATENT)
    expect("out", out, (batch, tokens, heads, LATENT), (torch.bfloat16,), device)
    if not out.is_contiguous():
        raise ValueError(f"out has strides {out.stride()}, expected no gaps")

    def plan_for(cache: Tensor, count: int) -> Plan:
        invariant = enable_batch_invariant
        if indices is not None:
            if causal:
                raise ValueError("causal must be False with indices")
            expect("indices", indices, (batch, tokens, indices.shape[-1]), (torch.int32,), device)
            return plan_sparse(
                cache,
                indices,
                topk_length,
                heads=count,
                precision=precision,
                batch_invariant=invariant,
            )
        if block_table is None or cache_seqlens is None or topk_length is not None:
            raise ValueError("without indices, give block_table and cache_seqlens, not topk_length")
        expect("block_table", block_table, (batch, block_table.shape[-1]), (torch.int32,), device)
        expect("cache_seqlens", cache_seqlens, (batch,), (torch.int32,), device)
        return plan(
            cache,
            block_table,
            cache_seqlens,
            heads=count,
            query_tokens=tokens,
            causal=causal,
            precision=precision,
            batch_invariant=invariant,
        )

    scale = ROW**-0.5 if softmax_scale is None else softmax_scale
    queries, outputs, group = q.flatten(0, 1), out.flatten(0, 1), heads // kv_heads
    plans: dict[int, Plan] = {}
    sums = []
    for kv_head in range(kv_heads):
        cache = k_cache.select(2, kv_head)
        for first in range(0, group, _MAX_HEADS):
            count = min(group - first, _MAX_HEADS)
            if count not in plans:
                plans[count] = plan_for(cache, count)
            own = slice(kv_head * group + first, kv_head * group + first + count)
            query, output = (
                (queries, outputs) if count == heads else (queries[:, own], outputs[:, own])
            )
            sums.append(attend(query, cache, plans[count], scale, out=output)[1])
    lse = sums[0] if len(sums) == 1 else torch.cat(sums, dim=1)
    lse = lse.view(batch, tokens, heads).transpose(1, 2).contiguous()
    return out, lse.nan_to_num_(nan=math.nan, posinf=math.inf, neginf=math.inf)
