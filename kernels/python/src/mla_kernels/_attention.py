"""The package's public functions."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from . import _launch, _library
from ._caches import cache_layout
from ._layer import tensors_of
from ._operators import attend_traced, traced
from ._tensors import integer, pair, shape_of, with_a_column

Precision = Literal["default", "bf16", "fp8", "mxfp4"]


@dataclass(frozen=True)
class Plan:
    """One step's work, dealt out on the device. It serves every cache of the same layout."""

    _memory: Tensor
    _step: tuple[int, ...]


def _plan(
    cache: Tensor,
    indices: Tensor,
    lengths: Tensor | None,
    visible_rows: Tensor | None,
    items: int,
    query_tokens: int,
    heads: int,
    precision: Precision,
    flags: int,
) -> Plan:
    if precision not in _library.PRECISIONS:
        raise ValueError(f"precision is {precision!r}, expected one of {list(_library.PRECISIONS)}")
    *paging, _, row_width = cache_layout(cache)
    if indices.device != cache.device:
        name = "lists" if flags & _library.STEP_SPARSE else "block_table"
        raise ValueError(f"{name} is on {indices.device}, expected the cache's {cache.device}")
    indices = with_a_column(indices)
    sizes = items, integer("query_tokens", query_tokens), integer("heads", heads), indices.shape[1]
    step = (*sizes, *paging, _library.PRECISIONS[precision], flags, row_width)
    function = torch.ops.mla_kernels.plan if traced(indices) else _launch.plan
    return Plan(function(indices, lengths, visible_rows, step), step)


def plan(
    cache: Tensor,
    block_table: Tensor,
    lengths: Tensor,
    *,
    heads: int,
    query_tokens: int = 1,
    causal: bool = True,
    visible_rows: Tensor | None = None,
    precision: Precision = "default",
    batch_invariant: bool = False,
) -> Plan:
    """Plans dense attention, without waiting for the device.

    An item with a length or a page outside the table or the cache gets NaN from `attend`.

    Args:
        cache: [pages, page tokens, width]. Only its layout matters here. Its rows are 576 wide, or
            512 or 320: read that for 576 in `attend`, and 512 or 256 for 512.
        block_table: int32 [items, pages]. Entries beyond an item's length are not read.
        lengths: int32 [items], counting the query tokens' own rows. 0 pads a batch.
        heads: Of the query, 1 to 128.
        query_tokens: Of every item.
        causal: Whether each query token sees one row fewer than the next.
        visible_rows: int32 [items * query_tokens]: the rows that each sees, in place of that rule.
        precision: How coarsely the query and the softmax weights may be rounded.
        batch_invariant: Makes a token's bits independent of the batch, at some cost in time.
    """
    items, _ = shape_of("block_table", block_table, "items", "pages")
    flags = 0 if causal else _library.STEP_NOT_CAUSAL
    flags += _library.STEP_BATCH_INVARIANT if batch_invariant else 0
    sizes = items, query_tokens, heads
    return _plan(cache, block_table, lengths, visible_rows, *sizes, precision, flags)


def plan_sparse(
    cache: Tensor,
    lists: Tensor,
    lengths: Tensor | None = None,
    *,
    heads: int,
    precision: Precision = "default",
    batch_invariant: bool = False,
) -> Plan:
    """Plans attention over a list of rows for each query token. The rest is as in `plan`.

    Args:
        lists: int32 [items, k] or [items, query tokens, k] of `page * page tokens + offset`, with
            -1 anywhere. A token that lists anything else gets NaN.
        lengths: int32 [items]: how many entries of each item's lists count, if not all.
    """
    if isinstance(lists, Tensor) and lists.dim() == 2:
        items, query_tokens = lists.shape[0], 1
    else:
        items, query_tokens, _ = shape_of("lists", lists, "items", "query tokens", "k")
        lists = lists.flatten(0, 1)
    sizes = items, query_tokens, heads
    flags = _library.STEP_SPARSE + (_library.STEP_BATCH_INVARIANT if batch_invariant else 0)
    return _plan(cache, lists, lengths, None, *sizes, precision, flags)


def attend(
    query: Tensor | tuple[Tensor, Tensor],
    cache: Tensor,
    plan: Plan,
    softmax_scale: float,
    *,
    cache_scales: Tensor | None = None,
    query_scales: Tensor | None = None,
    hidden_rows: Tensor | None = None,
    sinks: Tensor | None = None,
    prior: tuple[Tensor, Tensor] | None = None,
    lse_omits_sinks: bool = False,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Attends over one layer's cache. There are no gradients.

    Args:
        query: [tokens, heads, 576], or its 512 latent and 64 rotary columns. It is rounded to bf16
            from float16 or float32, and may be float8_e4m3fn. With a float16 cache, it is
            float16 and is not rounded.
        cache: With the layout that `plan` was made for.
        cache_scales: For fp8, float32 [pages, page tokens] or a scalar. For MXFP4, uint8
            [pages, page tokens, 18].
        query_scales: float32 [tokens, heads] factors of the queries.
        hidden_rows: int64 [tokens]. Of the n rows that a token sees, bit i hides row n - 1 - i.
        sinks: float32 [heads]: one more score in each softmax, unscaled and with no value. The
            log-sum-exp counts it, so of results that are merged, give it to exactly one.
        prior: What `attend` returned for the same query over other rows, such as another cache's,
            with a float32 `out`. The result is then that of one softmax over both sets of rows.
        lse_omits_sinks: Returns FlashMLA's log-sum-exp, with which no merge is right.
        out: Where to write the output, in bfloat16 or float32. It may not overlap the cache.

    Returns:
        The output [tokens, heads, 512], and the natural log-sum-exp, float32 [tokens, heads].
        A token that sees no row gets zeros and minus infinity, or its sink.
    """
    if not isinstance(plan, Plan):
        raise TypeError(f"plan is of type {type(plan).__name__}, expected a Plan")
    query, rotary = pair("query", query) if isinstance(query, tuple) else (query, None)
    earlier = (None, None) if prior is None else pair("prior", prior)
    tensors = tensors_of(
        out, None, query, cache, sinks, cache_scales, rotary, query_scales, hidden_rows, earlier
    )
    flags = _library.RUN_LSE_OMITS_SINKS if lse_omits_sinks else 0
    function = attend_traced if traced(query) else _launch.attend
    return function(plan._memory, plan._step, softmax_scale, flags, tensors)


def write_rows(
    cache: Tensor,
    slots: Tensor,
    rows: Tensor | tuple[Tensor, Tensor],
    *,
    cache_scales: Tensor | None = None,
    skipped: Tensor | None = None,
) -> None:
    """Rounds rows to the cache's format, and stores them with their scales.

    Args:
        cache: As in `attend`, but not float16. Or index keys as in `choose_rows`, for rows of 128.
        slots: int32 or int64 [count] of `page * page tokens + offset`, all different, or -1 to
            skip a row.
        rows: [count, 576] or its two parts, in bfloat16, float16 or float32.
        cache_scales: As in `attend`. A scalar is read and not written, and values saturate.
        skipped: An int32 scalar, set to 1 if a slot is outside the cache. Such a row is never
            written. Without this, it raises ValueError on the CPU and passes unnoticed on a GPU.
    """
    rows, rotary = pair("rows", rows) if isinstance(rows, tuple) else (rows, None)
    if isinstance(cache, Tensor) and cache.dim() == 4:  # With an axis for its one head.
        cache = cache.squeeze(2)
    function = torch.ops.mla_kernels.write_rows if traced(rows) else _launch.write_rows
    function(cache, cache_scales, slots, rows, rotary, skipped)
