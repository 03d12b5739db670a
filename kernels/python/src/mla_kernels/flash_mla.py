"""FlashMLA's decoding interface over our kernels: change the import, and nothing else."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ._attention import Plan, Precision, attend, plan, plan_sparse
from ._tensors import VALUE_WIDTHS, expect, shape_of

__all__ = ["FlashMLASchedMeta", "flash_mla_with_kvcache", "get_mla_metadata"]

_MAX_HEADS = 128
_BF16 = (torch.bfloat16,)
_INT32 = (torch.int32,)


class FlashMLASchedMeta:
    """Holds nothing, so each call plans.

    FlashMLA lets the calls that share one differ in `block_table` and `indices`, and our plans hold
    a checked copy of those.
    """


def get_mla_metadata(*args: object, **kwargs: object) -> tuple[FlashMLASchedMeta, None]:
    return FlashMLASchedMeta(), None


def _attend_in_groups(
    queries: Tensor,
    k_cache: Tensor,
    plan_for: Callable[[Tensor, int], Plan],
    scale: float,
    outputs: Tensor,
    sinks: Tensor | None = None,
    prior: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    """Makes a call for each KV head and each 128 of its query heads. Returns the log-sum-exps."""
    heads, kv_heads = queries.shape[1], k_cache.shape[2]
    if kv_heads == 1 and heads <= _MAX_HEADS:
        cache = k_cache.squeeze(2)
        planned = plan_for(cache, heads)
        return attend(
            queries,
            cache,
            planned,
            scale,
            sinks=sinks,
            prior=prior,
            lse_omits_sinks=True,
            out=outputs,
        )[1]
    group = heads // kv_heads
    plans: dict[int, Plan] = {}
    sums = []
    for kv_head, cache in enumerate(k_cache.unbind(2)):
        for first in range(0, group, _MAX_HEADS):
            count = min(group - first, _MAX_HEADS)
            if count not in plans:
                plans[count] = plan_for(cache, count)
            own = slice(kv_head * group + first, kv_head * group + first + count)
            _, lse = attend(
                queries[:, own],
                cache,
                plans[count],
                scale,
                sinks=None if sinks is None else sinks[own],
                prior=None if prior is None else (prior[0][:, own], prior[1][:, own]),
                lse_omits_sinks=True,
                out=outputs[:, own],
            )
            sums.append(lse)
    return torch.cat(sums, dim=1)


def _check_cache(name: str, k_cache: Tensor, is_fp8_kvcache: bool) -> int:
    """Returns its number of KV heads."""
    *paging, kv_heads, width = shape_of(name, k_cache, "pages", "page size", "KV heads", "width")
    if is_fp8_kvcache:
        raise NotImplementedError(
            f"is_fp8_kvcache: FlashMLA's quantised rows ({width} bytes here) are not "
            "supported. Use a bfloat16 cache, or the fp8 one of mla_kernels.write_rows"
        )
    if k_cache.dtype == torch.float16:
        raise NotImplementedError(f"{name} is torch.float16, which is not supported: use bfloat16")
    if width not in VALUE_WIDTHS:
        raise ValueError(f"{name} has rows of {width}, expected one of {list(VALUE_WIDTHS)}")
    expect(name, k_cache, (*paging, kv_heads, width), _BF16, k_cache.device)
    return int(kv_heads)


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

    On the CPU, rows may also be 512 wide, as DeepSeek-V4's are, or 320 with a `head_dim_v` of 256.

    Both are bfloat16. Dense attention takes `block_table` and `cache_seqlens`, and sparse attention
    `indices` [batch, tokens, k]. With those, the rows of `extra_k_cache` that
    `extra_indices_in_kvcache` lists join the same softmax. So does `attn_sink`, float32 [heads].

    Returns:
        The output [batch, tokens, heads, 512], and the log-sum-exp [batch, heads, tokens], which
        leaves the sink out, and is plus infinity for a token that sees no row.

    Raises:
        NotImplementedError: For a float16 or quantised cache.
    """
    kv_heads, device = _check_cache("k_cache", k_cache, is_fp8_kvcache), k_cache.device
    row = int(k_cache.shape[3])
    latent = VALUE_WIDTHS[row]
    if head_dim_v != latent:
        raise ValueError(f"head_dim_v is {head_dim_v}, expected {latent}")
    batch, tokens, heads, _ = shape_of("q", q, "batch", "tokens", "heads", "width")
    if not 0 < kv_heads <= heads or heads % kv_heads != 0:
        raise ValueError(f"q has {heads} heads, expected a multiple of the {kv_heads} KV heads")
    expect("q", q, (batch, tokens, heads, row), _BF16, device)
    if out is None:
        out = torch.empty(batch, tokens, heads, latent, dtype=torch.bfloat16, device=device)
    else:
        expect("out", out, (batch, tokens, heads, latent), _BF16, device)
        if not out.is_contiguous():
            raise ValueError(f"out has strides {out.stride()}, expected no gaps")

    if attn_sink is not None:
        expect("attn_sink", attn_sink, (heads,), (torch.float32,), device)
    invariant = enable_batch_invariant

    def plan_lists(
        name: str, lists: Tensor, lengths: Tensor | None, cache: Tensor, count: int
    ) -> Plan:
        k = shape_of(name, lists, "batch", "tokens", "k")[2]
        expect(name, lists, (batch, tokens, k), _INT32, device)
        return plan_sparse(
            cache, lists, lengths, heads=count, precision=precision, batch_invariant=invariant
        )

    def plan_for(cache: Tensor, count: int) -> Plan:
        if indices is not None:
            if causal:
                raise ValueError("causal must be False with indices")
            return plan_lists("indices", indices, topk_length, cache, count)
        if block_table is None or cache_seqlens is None or topk_length is not None:
            raise ValueError("without indices, give block_table and cache_seqlens, not topk_length")
        pages = shape_of("block_table", block_table, "batch", "pages")[1]
        expect("block_table", block_table, (batch, pages), _INT32, device)
        expect("cache_seqlens", cache_seqlens, (batch,), _INT32, device)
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

    scale = row**-0.5 if softmax_scale is None else softmax_scale
    queries, outputs = q.flatten(0, 1), out.flatten(0, 1)
    prior, extra_lists = None, extra_indices_in_kvcache
    if extra_k_cache is not None or extra_lists is not None or extra_topk_length is not None:
        if extra_k_cache is None or extra_lists is None or indices is None:
            raise ValueError(
                "a second cache needs extra_k_cache, extra_indices_in_kvcache and indices"
            )
        _check_cache("extra_k_cache", extra_k_cache, is_fp8_kvcache)
        like_first = (*extra_k_cache.shape[:2], *k_cache.shape[2:])
        expect("extra_k_cache", extra_k_cache, like_first, _BF16, device)
        plan_extra = partial(plan_lists, "extra_indices_in_kvcache", extra_lists, extra_topk_length)
        unrounded = torch.empty_like(outputs, dtype=torch.float32)
        prior = unrounded, _attend_in_groups(queries, extra_k_cache, plan_extra, scale, unrounded)
    lse = _attend_in_groups(queries, k_cache, plan_for, scale, outputs, attn_sink, prior)
    if tokens == 1:
        lse = lse.unsqueeze(2)
    else:
        lse = lse.view(batch, tokens, heads).transpose(1, 2).contiguous()
    return out, lse.nan_to_num_(nan=math.nan, posinf=math.inf, neginf=math.inf)
