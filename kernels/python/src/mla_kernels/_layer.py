"""Checks the tensors of one layer's attention, and packs them as an mla_run_args."""

import struct
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import _library
from ._caches import VALUE_WIDTHS, cache_layout, scale_stride
from ._library import DTYPES, Step
from ._tensors import FLOAT32, MASK_DTYPES, byte_strides, copy_of, expect, packed, strided

_OUTPUT_DTYPES = (torch.bfloat16, torch.float32)

# A layer's tensors, or None for each that it lacks, in the order of `tensors_of`. It is a plain
# tuple, since a named one takes a tenth of a call's host time to make.
Tensors = tuple[Any, ...]


def tensors_of(
    out: Tensor | None,
    lse: Tensor | None,
    query: Tensor,
    cache: Tensor,
    sinks: Tensor | None = None,
    scales: Tensor | None = None,
    rotary: Tensor | None = None,
    factors: Tensor | None = None,
    hidden: Tensor | None = None,
    prior: Sequence[Tensor | None] = (None, None),
) -> Tensors:
    """`scales` are the cache's, and `factors` the query's. `attend` allocates a result of None."""
    return out, lse, query, cache, sinks, scales, rotary, factors, hidden, prior[0], prior[1]


class Layer:
    """What follows from the tensors' forms, and so serves any others of those forms."""

    def __init__(
        self, step: Step, device: torch.device, workspace_bytes: int, tensors: Tensors
    ) -> None:
        out, lse, query, cache, sinks, scales, rotary, factors, hidden, *prior = tensors
        tokens, heads = step.items * step.query_tokens, step.heads
        kv_format, pages, page_tokens, page_stride, row_stride, row = layout = cache_layout(cache)
        if row != step.row_width:
            raise ValueError(f"cache has rows of {row}, expected the plan's {step.row_width}")
        if layout[:4] != step[4:8] or cache.device != device:
            raise ValueError(
                f"cache has format, pages, page size and page stride {layout[:4]} on "
                f"{cache.device}, expected the plan's {step[4:8]} on {device}"
            )
        latent = VALUE_WIDTHS[row]
        out_shape, lse_shape = (tokens, heads, latent), (tokens, heads)
        # The arguments of `Device.empty`.
        self.new_out = out_shape, (heads * latent, latent, 1), torch.bfloat16
        self.new_lse = lse_shape, (heads, 1), torch.float32
        dtypes = (torch.float16,) if kv_format == _library.KV_F16 else DTYPES
        width = row if rotary is None else latent
        expect("query", query, (tokens, heads, width), dtypes, device)
        usable_query, query_strides = strided("query", query)
        usable_rotary, rotary_strides = None, [0, 0]
        if rotary is not None:
            expect("query_rotary", rotary, (*lse_shape, row - latent), (query.dtype,), device)
            usable_rotary, rotary_strides = strided("query_rotary", rotary)
        out_strides = _check_results(out, lse, out_shape, device)
        prior_out = packed("prior[0]", prior[0], out_shape, FLOAT32, device)
        if prior_out is not None and prior_out.data_ptr() % 16 != 0:
            prior_out = copy_of(prior_out)
        usable = tensors_of(
            out,
            lse,
            usable_query,
            cache,
            packed("sinks", sinks, (heads,), FLOAT32, device),
            scales,
            usable_rotary,
            packed("query_scales", factors, lse_shape, FLOAT32, device),
            packed("hidden_rows", hidden, (tokens,), MASK_DTYPES, device),
            (prior_out, packed("prior[1]", prior[1], lse_shape, FLOAT32, device)),
        )
        # The places of the tensors that the kernels need a packed copy of.
        self.copies = [place for place, own in enumerate(usable) if own is not tensors[place]]

        unpacked = query.dtype != torch.bfloat16 or any(query_strides) or any(out_strides)
        if unpacked or any(tensor is not None for tensor in (sinks, rotary, factors, *prior)):
            workspace_bytes += tokens * heads * _library.STAGING_BYTES
        self.workspace_bytes = workspace_bytes
        self.new_workspace = (workspace_bytes,), (1,), torch.uint8
        self.kv_indices, self.kv_indices_count = 0, 0  # Only a plan of the host has them.
        self._tokens = tokens
        self._kv_rows = (pages - 1) * page_stride + page_tokens
        self._row_stride = row_stride
        self._scale_stride = scale_stride(cache, kv_format, page_stride, scales)
        self._out_dtype = DTYPES[torch.bfloat16 if out is None else out.dtype]
        self._query_dtype = DTYPES[query.dtype]
        self._query_strides = _library.strides(*query_strides)
        self._rotary_strides = _library.strides(*rotary_strides)
        self._out_strides = _library.strides(*out_strides)

    def args(
        self, softmax_scale: float, flags: int, workspace: int, addresses: Sequence[int]
    ) -> bytes:
        """`addresses` are those of the `Tensors`, or of their copies."""
        out, lse, query, cache, sinks, scales, rotary, factors, hidden, prior_out, prior_lse = (
            addresses
        )
        try:
            return _library.run_args(
                query,
                factors,
                out,
                lse,
                self._tokens,
                cache,
                self._kv_rows,
                scales,
                self._scale_stride,
                self.kv_indices,
                self.kv_indices_count,
                softmax_scale,
                self._out_dtype,
                self._row_stride,
                hidden,
                self._query_dtype,
                self._query_strides,
                rotary,
                self._rotary_strides,
                self._out_strides,
                workspace,
                self.workspace_bytes,
                sinks,
                prior_out,
                prior_lse,
                flags,
            )
        except struct.error:
            raise TypeError(f"softmax_scale is {softmax_scale!r}, expected a number") from None


def _check_results(
    out: Tensor | None, lse: Tensor | None, shape: tuple[int, int, int], device: torch.device
) -> list[int]:
    """Returns the byte strides of `out`, which are zeros if it is packed."""
    if packed("lse", lse, shape[:2], FLOAT32, device) is not lse:
        raise ValueError("lse has gaps, expected none")
    if out is None:
        return [0, 0]
    expect("out", out, shape, _OUTPUT_DTYPES, device)
    strides = [0, 0] if out.is_contiguous() else byte_strides(out)
    if strides is None:
        raise ValueError(f"out has strides {out.stride()}, expected multiples of 16 bytes, then 1")
    return strides
