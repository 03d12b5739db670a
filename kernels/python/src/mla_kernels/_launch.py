"""The operators' implementations: each checks its tensors and makes one call of the library."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import _library
from ._library import DTYPES, Step
from ._tensors import (
    INDEX_WIDTH,
    VALUE_WIDTHS,
    address,
    byte_strides,
    cache_layout,
    expect,
    key_layout,
    packed,
    scale_stride,
    shape_of,
    strided,
)

_INT32 = (torch.int32,)
_FLOAT32 = (torch.float32,)
_MASK_DTYPES = (torch.int64, torch.uint64)
_OUTPUT_DTYPES = (torch.bfloat16, torch.float32)
_ROW_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def _step_tables(
    indices: Tensor, lengths: Tensor | None, visible_rows: Tensor | None, items: int, tokens: int
) -> tuple[bytes, object]:
    """An mla_step_tables, and the tensors that must live until it has been used."""
    if indices.stride(1) != 1:
        indices = indices.contiguous()
    lengths = packed("lengths", lengths, (items,), _INT32, indices.device)
    visible_rows = packed("visible_rows", visible_rows, (tokens,), _INT32, indices.device)
    tables = _library.step_tables(
        indices.data_ptr(), indices.stride(0), address(lengths), address(visible_rows)
    )
    return tables, (indices, lengths, visible_rows)


def plan(
    indices: Tensor,
    lengths: Tensor | None,
    visible_rows: Tensor | None,
    shape: Sequence[int],
    zeroed: bool = False,
) -> Tensor:
    step, device = Step(*shape), indices.device
    tokens = step.items * step.query_tokens
    name, rows = (
        ("lists", tokens) if step.flags & _library.STEP_SPARSE else ("block_table", step.items)
    )
    expect(name, indices, (rows, step.columns), _INT32, device)
    tables, _alive = _step_tables(indices, lengths, visible_rows, step.items, tokens)
    described, size, _ = _library.measure(device, step)
    memory = (torch.zeros if zeroed else torch.empty)(size, dtype=torch.uint8, device=device)
    opened, function = _library.handle(device), _library.load().mla_step_plan
    _library.call(function, device, opened, described, tables, memory.data_ptr(), size)
    return memory


def run_args(
    step: Step,
    workspace_bytes: int,
    device: torch.device,
    kv_indices: Tensor | None,
    query: Tensor,
    query_rotary: Tensor | None,
    query_scales: Tensor | None,
    cache: Tensor,
    cache_scales: Tensor | None,
    hidden_rows: Tensor | None,
    out: Tensor,
    lse: Tensor,
    softmax_scale: float,
    sinks: Tensor | None = None,
    prior_out: Tensor | None = None,
    prior_lse: Tensor | None = None,
    flags: int = 0,
) -> tuple[bytes, object]:
    """An mla_run_args, and the tensors that must live until it has been used."""
    tokens, heads = step.items * step.query_tokens, step.heads
    kv_format, pages, page_tokens, page_stride, row_stride, row = layout = cache_layout(cache)
    if row != step.row_width:
        raise ValueError(f"cache has rows of {row}, expected the plan's {step.row_width}")
    latent = VALUE_WIDTHS[row]
    if layout[:4] != step[4:8] or cache.device != device:
        raise ValueError(
            f"cache has format, pages, page size and page stride {layout[:4]} on {cache.device}, "
            f"expected the plan's {step[4:8]} on {device}"
        )
    dtypes = (torch.float16,) if kv_format == _library.KV_F16 else DTYPES
    expect("query", query, (tokens, heads, row if query_rotary is None else latent), dtypes, device)
    expect("out", out, (tokens, heads, latent), _OUTPUT_DTYPES, device)
    expect("lse", lse, (tokens, heads), _FLOAT32, device)
    if not lse.is_contiguous():
        raise ValueError(f"lse has strides {lse.stride()}, expected no gaps")
    out_strides = [0, 0] if out.is_contiguous() else byte_strides(out)
    if out_strides is None:
        raise ValueError(f"out has strides {out.stride()}, expected multiples of 16 bytes, then 1")
    query, query_strides = strided(query)
    rotary_strides = [0, 0]
    if query_rotary is not None:
        expect("query_rotary", query_rotary, (tokens, heads, row - latent), (query.dtype,), device)
        query_rotary, rotary_strides = strided(query_rotary)
    query_scales = packed("query_scales", query_scales, (tokens, heads), _FLOAT32, device)
    hidden_rows = packed("hidden_rows", hidden_rows, (tokens,), _MASK_DTYPES, device)
    joins = sinks is not None or prior_out is not None
    if joins:
        sinks = packed("sinks", sinks, (heads,), _FLOAT32, device)
        prior_out = packed("prior[0]", prior_out, (tokens, heads, latent), _FLOAT32, device)
        prior_lse = packed("prior[1]", prior_lse, (tokens, heads), _FLOAT32, device)

    dtype = DTYPES[query.dtype]
    extra = joins or query_rotary is not None or query_scales is not None
    if extra or dtype != 0 or any(query_strides) or any(out_strides):
        workspace_bytes += tokens * heads * _library.STAGING_BYTES
    workspace = torch.empty(workspace_bytes, dtype=torch.uint8, device=device)
    scales_stride = scale_stride(cache, kv_format, page_stride, cache_scales)
    args = _library.run_args(
        query.data_ptr(),
        address(query_scales),
        out.data_ptr(),
        lse.data_ptr(),
        tokens,
        cache.data_ptr(),
        (pages - 1) * page_stride + page_tokens,
        address(cache_scales),
        scales_stride,
        address(kv_indices),
        0 if kv_indices is None else kv_indices.numel(),
        softmax_scale,
        DTYPES[out.dtype],
        row_stride,
        address(hidden_rows),
        dtype,
        *query_strides,
        address(query_rotary),
        *rotary_strides,
        *out_strides,
        workspace.data_ptr(),
        workspace_bytes,
        address(sinks),
        address(prior_out),
        address(prior_lse),
        flags,
    )
    alive = query, query_rotary, query_scales, hidden_rows, workspace, sinks, prior_out, prior_lse
    return args, alive


def attend(memory: Tensor, shape: Sequence[int], *layer: Any) -> None:
    """`layer` is the arguments of `run_args`, from `query` on."""
    step, device = Step(*shape), memory.device
    described, _, workspace_bytes = _library.measure(device, step)
    args, _alive = run_args(step, workspace_bytes, device, None, *layer)
    opened, function = _library.handle(device), _library.load().mla_step_run
    _library.call(function, device, opened, described, memory.data_ptr(), memory.numel(), args)


def write_rows(
    cache: Tensor,
    cache_scales: Tensor | None,
    slots: Tensor,
    rows: Tensor,
    rotary: Tensor | None,
    skipped: Tensor | None,
) -> None:
    kv_format, pages, page_tokens, page_stride, row_stride, row = cache_layout(cache)
    if kv_format in (_library.KV_F16, _library.KV_FLASHMLA):
        raise TypeError("cache has float16 or FlashMLA's rows, which write_rows cannot make")
    latent = VALUE_WIDTHS[row]
    device, (count,) = cache.device, shape_of("slots", slots, "count")
    expect("slots", slots, (count,), (torch.int32, torch.int64), device)
    expect("rows", rows, (count, row if rotary is None else latent), _ROW_DTYPES, device)
    slots = slots.contiguous()
    rows, (rows_stride,) = strided(rows)
    rotary_stride = 0
    if rotary is not None:
        expect("rotary", rotary, (count, row - latent), (rows.dtype,), device)
        rotary, (rotary_stride,) = strided(rotary)
    if skipped is not None:
        expect("skipped", skipped, (), _INT32, device)
    # Reading the slots of a GPU would wait for it.
    elif device.type == "cpu" and (wrong := (slots < -1) | (slots >= pages * page_tokens)).any():
        raise ValueError(f"slots has {slots[wrong][0]}, expected -1 to {pages * page_tokens - 1}")
    scales_stride = scale_stride(cache, kv_format, page_stride, cache_scales)
    args = _library.write_args(
        count,
        rows.data_ptr(),
        address(rotary),
        DTYPES[rows.dtype],
        rows_stride,
        rotary_stride,
        slots.data_ptr(),
        slots.itemsize,
        address(skipped),
        kv_format,
        pages,
        page_tokens,
        page_stride,
        cache.data_ptr(),
        row_stride,
        address(cache_scales),
        scales_stride,
        row,
    )
    _library.call(_library.load().mla_write_rows, device, _library.handle(device), args)


def choose_rows(
    query: Tensor,
    weights: Tensor,
    keys: Tensor,
    key_scales: Tensor | None,
    block_table: Tensor,
    lengths: Tensor,
    visible_rows: Tensor | None,
    hidden_rows: Tensor | None,
    top_k: int,
    causal: bool,
) -> tuple[Tensor, Tensor]:
    items, query_tokens, heads, _ = query.shape
    pages, page_tokens, _ = shape_of("keys", keys, "pages", "page tokens", "width")
    columns = shape_of("block_table", block_table, "items", "pages")[1]
    tokens, device = items * query_tokens, keys.device
    expect("query", query, (items, query_tokens, heads, INDEX_WIDTH), DTYPES, device)
    expect("weights", weights, (items, query_tokens, heads), _FLOAT32, device)
    expect("block_table", block_table, (items, columns), _INT32, device)
    tables, _alive = _step_tables(block_table, lengths, visible_rows, items, tokens)
    query, query_strides = strided(query.flatten(0, 1))
    weights = weights.contiguous()
    hidden_rows = packed("hidden_rows", hidden_rows, (tokens,), _MASK_DTYPES, device)
    sizes = items, query_tokens, heads, columns, page_tokens, top_k
    workspace_bytes = _library.measure_choice(device, sizes)
    workspace = torch.empty(workspace_bytes, dtype=torch.uint8, device=device)
    slots = block_table.new_empty(items, query_tokens, top_k)
    positions = torch.empty_like(slots)
    args = _library.choose_args(
        *sizes,
        pages,
        *key_layout(keys, key_scales),
        query.data_ptr(),
        DTYPES[query.dtype],
        *query_strides,
        weights.data_ptr(),
        address(hidden_rows),
        0 if causal else _library.STEP_NOT_CAUSAL,
        positions.data_ptr(),
        slots.data_ptr(),
        workspace.data_ptr(),
        workspace_bytes,
    )
    _library.call(_library.load().mla_choose_rows, device, _library.handle(device), args, tables)
    return slots, positions
