"""FlashMLA's decoding interface over our kernels: change the import, and nothing else."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from . import _launch
from ._attention import Plan, Precision, plan, plan_sparse
from ._caches import BYTE_DTYPES, FLASHMLA_BYTES, VALUE_WIDTHS
from ._flash_call import FLAGS, FlashCall
from ._forms import Checked, look_at
from ._layer import tensors_of
from ._library import Step
from ._operators import attend_traced, traced
from ._tensors import FLOAT32, INT32, expect, shape_of

__all__ = ["FlashMLASchedMeta", "flash_mla_with_kvcache", "get_mla_metadata"]

_MAX_HEADS = 128
_CACHE_AXES = "pages", "page size", "KV heads", "width"
_calls: Checked[FlashCall] = Checked()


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
    plan_for: Callable[..., Plan],
    scale: float,
    outputs: Tensor,
    flags: int = 0,
    sinks: Tensor | None = None,
    prior: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, Plan | None]:
    """Makes a call for each KV head and each 128 of its query heads.

    Returns the log-sum-exps, and the plan if there was only one call.
    """
    group = queries.shape[1] // k_cache.shape[2]
    attend = attend_traced if traced(queries) else _launch.attend
    plans: dict[int, Plan] = {}
    sums = []
    for kv_head, cache in enumerate(k_cache.unbind(2)):
        for first in range(0, group, _MAX_HEADS):
            count = min(group - first, _MAX_HEADS)
            if count not in plans:
                plans[count] = plan_for(cache, heads=count)
            step = plans[count]
            own = slice(kv_head * group + first, kv_head * group + first + count)
            priors = (None, None) if prior is None else (prior[0][:, own], prior[1][:, own])
            own_sinks = None if sinks is None else sinks[own]
            tensors = tensors_of(
                outputs[:, own], None, queries[:, own], cache, own_sinks, prior=priors
            )
            _, lse = attend(step._memory, step._step, scale, flags, tensors)
            sums.append(lse)
    return (lse, step) if len(sums) == 1 else (torch.cat(sums, dim=1), None)


def _check_cache(k_cache: Tensor, is_fp8_kvcache: bool) -> tuple[int, int, torch.dtype]:
    """Returns its number of KV heads, its row width, and the dtype of its queries."""
    shape = shape_of("k_cache", k_cache, *_CACHE_AXES)
    kv_heads, width, device = int(shape[2]), int(shape[3]), k_cache.device
    if is_fp8_kvcache:
        if width != FLASHMLA_BYTES:
            raise NotImplementedError(
                f"is_fp8_kvcache: k_cache has rows of {width}, and only those of 656 are supported"
            )
        expect("k_cache", k_cache, shape, BYTE_DTYPES, device)
        return kv_heads, 576, torch.bfloat16
    if width not in VALUE_WIDTHS:
        raise ValueError(
            f"k_cache has rows of {width}, expected one of {list(VALUE_WIDTHS)}, or is_fp8_kvcache"
        )
    expect("k_cache", k_cache, shape, (torch.bfloat16, torch.float16), device)
    return kv_heads, width, k_cache.dtype


def _check_lists(name: str, lists: Tensor, q: Tensor) -> None:
    k = shape_of(name, lists, "batch", "tokens", "k")[2]
    expect(name, lists, (*q.shape[:2], k), INT32, q.device)


def _check_lengths(name: str, lengths: Tensor | None, q: Tensor) -> None:
    if lengths is not None:
        expect(name, lengths, q.shape[:1], INT32, q.device)


def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor | None,
    head_dim_v: int,
    tile_scheduler_metadata: FlashMLASchedMeta,
    num_splits: Tensor | None = None,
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

    Both are bfloat16 or float16, or the cache has the 656-byte rows of `is_fp8_kvcache`. Rows that
    are not quantised may also be 512 wide, as DeepSeek-V4's are, or 320 with a `head_dim_v` of 256.

    Dense attention takes `block_table` and `cache_seqlens`, and sparse attention
    `indices` [batch, tokens, k]. With those, the rows of `extra_k_cache` that
    `extra_indices_in_kvcache` lists join the same softmax. So does `attn_sink`, float32 [heads].

    Returns:
        The output [batch, tokens, heads, 512], and the log-sum-exp [batch, heads, tokens], which
        leaves the sink out, and is plus infinity for a token that sees no row. As in FlashMLA, with
        one KV head it is a transposed view.

    Raises:
        NotImplementedError: For other quantised rows.
    """
    if not (num_splits is None or isinstance(num_splits, Tensor)):  # A scale, one place early.
        raise TypeError(f"num_splits is {num_splits!r}, expected None")
    key, extra_lists = None, extra_indices_in_kvcache
    table, lengths = (block_table, cache_seqlens) if indices is None else (indices, topk_length)
    has_extra = not (extra_k_cache is None and extra_lists is None and extra_topk_length is None)
    if not (has_extra or traced(q)):
        dense, unlimited, invariant = indices is None, topk_length is None, enable_batch_invariant
        key, addresses = look_at(
            (dense, unlimited, causal, is_fp8_kvcache, head_dim_v, invariant, precision),
            (q, k_cache, table, lengths, attn_sink, out),
        )
        if (call := _calls.get(key)) is not None:
            return call.run(addresses, out, softmax_scale)

    kv_heads, row, dtype = _check_cache(k_cache, is_fp8_kvcache)
    latent, device = VALUE_WIDTHS[row], k_cache.device
    if head_dim_v != latent:
        raise ValueError(f"head_dim_v is {head_dim_v}, expected {latent}")
    batch, tokens, heads, _ = shape_of("q", q, "batch", "tokens", "heads", "width")
    if not 0 < kv_heads <= heads or heads % kv_heads != 0:
        raise ValueError(f"q has {heads} heads, expected a multiple of the {kv_heads} KV heads")
    expect("q", q, (batch, tokens, heads, row), (dtype,), device)
    if out is None:
        out = torch.empty(batch, tokens, heads, latent, dtype=dtype, device=device)
    else:
        expect("out", out, (batch, tokens, heads, latent), (dtype,), device)
        if not out.is_contiguous():
            raise ValueError(f"out has strides {out.stride()}, expected no gaps")

    if attn_sink is not None:
        expect("attn_sink", attn_sink, (heads,), FLOAT32, device)

    options: dict[str, Any] = {"precision": precision, "batch_invariant": enable_batch_invariant}
    if indices is not None:
        if causal:
            raise ValueError("causal must be False with indices")
        _check_lists("indices", indices, q)
        _check_lengths("topk_length", topk_length, q)
        plan_for = partial(plan_sparse, lists=indices, lengths=topk_length, **options)
    elif block_table is None or cache_seqlens is None or topk_length is not None:
        raise ValueError("without indices, give block_table and cache_seqlens, not topk_length")
    else:
        pages = shape_of("block_table", block_table, "batch", "pages")[1]
        expect("block_table", block_table, (batch, pages), INT32, device)
        _check_lengths("cache_seqlens", cache_seqlens, q)
        options.update(query_tokens=tokens, causal=causal)
        plan_for = partial(plan, block_table=block_table, lengths=cache_seqlens, **options)

    scale = row**-0.5 if softmax_scale is None else softmax_scale
    # The kernels write no float16.
    written = torch.empty_like(out, dtype=torch.float32) if dtype == torch.float16 else out
    queries, outputs = q.flatten(0, 1), written.flatten(0, 1)
    prior = None
    if has_extra:
        if extra_k_cache is None or extra_lists is None or indices is None:
            raise ValueError(
                "a second cache needs extra_k_cache, extra_indices_in_kvcache and indices"
            )
        paging = shape_of("extra_k_cache", extra_k_cache, *_CACHE_AXES)[:2]
        dtypes = BYTE_DTYPES if is_fp8_kvcache else (dtype,)
        expect("extra_k_cache", extra_k_cache, (*paging, *k_cache.shape[2:]), dtypes, device)
        _check_lists("extra_indices_in_kvcache", extra_lists, q)
        _check_lengths("extra_topk_length", extra_topk_length, q)
        plan_extra = partial(plan_sparse, lists=extra_lists, lengths=extra_topk_length, **options)
        unrounded = torch.empty_like(outputs, dtype=torch.float32)
        extra_lse, _ = _attend_in_groups(queries, extra_k_cache, plan_extra, scale, unrounded)
        prior = unrounded, extra_lse
    lse, only = _attend_in_groups(
        queries, k_cache, plan_for, scale, outputs, FLAGS, attn_sink, prior
    )
    if written is not out:
        out.copy_(written)
    lse = lse.view(batch, tokens, heads).transpose(1, 2)
    if key is not None and only is not None and table is not None:
        call = FlashCall(Step(*only._step), q, k_cache, table, lengths, attn_sink, written)
        if call.repeats:
            _calls.keep(key, call)
    return out, lse if kv_heads == 1 else lse.contiguous()
