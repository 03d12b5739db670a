"""The operators' implementations: each checks its tensors and makes one call of the library."""

from collections.abc import Sequence

import torch
from torch import Tensor

from . import _library
from ._caches import INDEX_WIDTH, VALUE_WIDTHS, cache_layout, key_layout, scale_stride
from ._device import Device, opened
from ._forms import Checked, look_at
from ._layer import Layer, Tensors
from ._library import DTYPES, Step, check, load
from ._tensors import (
    FLOAT32,
    INT32,
    MASK_DTYPES,
    address,
    copy_of,
    expect,
    packed,
    shape_of,
    strided,
    with_a_column,
)

_ROW_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def _step_tables(
    indices: Tensor, lengths: Tensor | None, visible_rows: Tensor | None, items: int, tokens: int
) -> tuple[bytes, object]:
    """An mla_step_tables, and the tensors that must live until it has been used."""
    if indices.stride(1) != 1:
        indices = indices.contiguous()
    lengths = packed("lengths", lengths, (items,), INT32, indices.device)
    visible_rows = packed("visible_rows", visible_rows, (tokens,), INT32, indices.device)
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
    expect(name, indices, (rows, step.columns), INT32, device)
    tables, _alive = _step_tables(indices, lengths, visible_rows, step.items, tokens)
    own = opened(device)
    described, size, _ = own.measure(step)
    if (stream := own.stream()) is None:
        with own.current():
            return plan(indices, lengths, visible_rows, shape, zeroed)
    memory = own.empty((size,), (1,), torch.uint8)
    if zeroed:
        memory.zero_()
    check(own.plan_step(described, tables, memory.data_ptr(), size, stream))
    return memory


_layers: Checked[tuple[Layer, Device, bytes]] = Checked()


def _check_layer(memory: Tensor, step: Step, tensors: Tensors) -> tuple[Layer, Device, bytes]:
    device = opened(memory.device)
    described, plan_bytes, workspace_bytes = device.measure(step)
    if len(memory) != plan_bytes:
        raise ValueError(
            f"plan has {len(memory)} bytes, expected {plan_bytes}: "
            "it was made for another device, or by a process with another number of threads"
        )
    return Layer(step, memory.device, workspace_bytes, tensors), device, described


def attend(
    memory: Tensor, step: tuple[int, ...], softmax_scale: float, flags: int, tensors: Tensors
) -> tuple[Tensor, Tensor]:
    plan_bytes = memory.numel()
    key, addresses = look_at((step, memory.device, plan_bytes), tensors)
    found = _layers.get(key) or _layers.keep(key, _check_layer(memory, Step(*step), tensors))
    layer, device, described = found
    if (stream := device.stream()) is None:
        with device.current():
            return attend(memory, step, softmax_scale, flags, tensors)
    copies = []  # They must live until their kernel is queued.
    for place in layer.copies:
        copies.append(copy_of(tensors[place]))
        addresses[place] = copies[-1].data_ptr()
    out, lse = tensors[0], tensors[1]
    if out is None:
        out = device.empty(*layer.new_out)
        addresses[0] = out.data_ptr()
    if lse is None:
        lse = device.empty(*layer.new_lse)
        addresses[1] = lse.data_ptr()
    workspace = device.empty(*layer.new_workspace)
    args = layer.args(softmax_scale, flags, workspace.data_ptr(), addresses)
    if status := device.run_step(described, memory.data_ptr(), plan_bytes, args, stream):
        check(status)
    return out, lse


def _destination(cache: Tensor, scales: Tensor | None) -> tuple[int, int, tuple[int, ...]]:
    """The widths of a row and of its first part, and an mla_write_args from kv_format on."""
    pages, page_tokens, width = cache.shape
    if width in (INDEX_WIDTH, INDEX_WIDTH + 4):
        keys, key_bytes, key_scales, scale_bytes = key_layout(
            cache, scales, "cache", "cache_scales"
        )
        fields = _library.KV_FP8, pages, page_tokens, 0, keys, 0, key_scales, 4
        return INDEX_WIDTH, INDEX_WIDTH, (*fields, INDEX_WIDTH, key_bytes, scale_bytes)
    kv_format, _, _, page_stride, row_stride, row = cache_layout(cache)
    if kv_format == _library.KV_F16:
        raise TypeError("cache is torch.float16, which write_rows cannot make: assign the rows")
    rows = kv_format, pages, page_tokens, page_stride, cache.data_ptr(), row_stride
    scales_stride = scale_stride(cache, kv_format, page_stride, scales)
    return row, VALUE_WIDTHS[row], (*rows, address(scales), scales_stride, row, 0, 0)


def _check_slots(slots: Tensor, count: int) -> None:
    if (wrong := (slots < -1) | (slots >= count)).any():
        raise ValueError(f"slots has {slots[wrong][0]}, expected -1 to {count - 1}")


def _new_rows(name: str, rows: Tensor, cache: Tensor) -> tuple[Tensor, list[int]]:
    """As `strided`. Rows from the cache itself are copied, lest one be overwritten first."""
    inside = rows.untyped_storage() is cache.untyped_storage()
    return strided(name, copy_of(rows) if inside else rows)


def write_rows(
    cache: Tensor,
    cache_scales: Tensor | None,
    slots: Tensor,
    rows: Tensor,
    rotary: Tensor | None,
    skipped: Tensor | None,
) -> None:
    pages, page_tokens, _ = shape_of("cache", cache, "pages", "page tokens", "width")
    device, (count,) = cache.device, shape_of("slots", slots, "count")
    expect("slots", slots, (count,), (torch.int32, torch.int64), device)
    row, latent, destination = _destination(cache, cache_scales)
    expect("rows", rows, (count, row if rotary is None else latent), _ROW_DTYPES, device)
    slots = slots.contiguous()
    rows, (rows_stride,) = _new_rows("rows", rows, cache)
    rotary_stride = 0
    if rotary is not None:
        expect("rotary", rotary, (count, row - latent), (rows.dtype,), device)
        rotary, (rotary_stride,) = _new_rows("rotary", rotary, cache)
    skipped = packed("skipped", skipped, (), INT32, device)
    if skipped is None and cache.is_cpu:  # Reading the slots of a GPU would wait for it.
        _check_slots(slots, pages * page_tokens)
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
        *destination,
    )
    own = opened(device)
    own.call(load().mla_write_rows, own.handle, args)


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
    shape_of("block_table", block_table, "items", "pages")
    block_table = with_a_column(block_table)
    columns = block_table.shape[1]
    tokens, device = items * query_tokens, keys.device
    expect("query", query, (items, query_tokens, heads, INDEX_WIDTH), DTYPES, device)
    expect("weights", weights, (items, query_tokens, heads), FLOAT32, device)
    expect("block_table", block_table, (items, columns), INT32, device)
    tables, _alive = _step_tables(block_table, lengths, visible_rows, items, tokens)
    query, query_strides = strided("query", query.flatten(0, 1))
    weights = weights.contiguous()
    hidden_rows = packed("hidden_rows", hidden_rows, (tokens,), MASK_DTYPES, device)
    sizes = items, query_tokens, heads, columns, page_tokens, top_k
    own = opened(device)
    workspace_bytes = own.measure_choice(sizes)
    workspace = torch.empty(workspace_bytes, dtype=torch.uint8, device=device)
    slots = block_table.new_empty(items, query_tokens, top_k)
    positions = torch.empty_like(slots)
    args = _library.choose_args(
        *sizes,
        pages,
        *key_layout(keys, key_scales, "keys", "key_scales"),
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
    own.call(load().mla_choose_rows, own.handle, args, tables)
    return slots, positions
