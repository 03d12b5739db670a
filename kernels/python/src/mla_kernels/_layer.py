"""Checks the tensors of one layer's attention, and packs them as an mla_run_args."""

import torch
from torch import Tensor

from . import _library
from ._library import DTYPES, Step
from ._tensors import (
    FLOAT32,
    MASK_DTYPES,
    VALUE_WIDTHS,
    byte_strides,
    cache_layout,
    expect,
    packed,
    scale_stride,
    strided,
)

_OUTPUT_DTYPES = (torch.bfloat16, torch.float32)


class Layer:
    """What follows from the tensors' forms, and so serves any others of those forms.

    An `out` or `lse` of None stands for one that `attend` will allocate.
    """

    def __init__(
        self,
        step: Step,
        device: torch.device,
        workspace_bytes: int,
        out: Tensor | None,
        lse: Tensor | None,
        query: Tensor,
        cache: Tensor,
        sinks: Tensor | None = None,
        cache_scales: Tensor | None = None,
        query_rotary: Tensor | None = None,
        query_scales: Tensor | None = None,
        hidden_rows: Tensor | None = None,
        prior_out: Tensor | None = None,
        prior_lse: Tensor | None = None,
    ) -> None:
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
        width = row if query_rotary is None else latent
        expect("query", query, (tokens, heads, width), dtypes, device)
        usable_query, query_strides = strided(query)
        usable_rotary, rotary_strides = None, [0, 0]
        if query_rotary is not None:
            expect("query_rotary", query_rotary, (*lse_shape, row - latent), (query.dtype,), device)
            usable_rotary, rotary_strides = strided(query_rotary)
        out_strides = _check_results(out, lse, out_shape, device)

        # Whether the kernels need a packed copy of each tensor, from `query` on.
        copies = (
            usable_query is not query,
            False,
            packed("sinks", sinks, (heads,), FLOAT32, device) is not sinks,
            False,
            usable_rotary is not query_rotary,
            packed("query_scales", query_scales, lse_shape, FLOAT32, device) is not query_scales,
            packed("hidden_rows", hidden_rows, (tokens,), MASK_DTYPES, device) is not hidden_rows,
            packed("prior[0]", prior_out, out_shape, FLOAT32, device) is not prior_out,
            packed("prior[1]", prior_lse, lse_shape, FLOAT32, device) is not prior_lse,
        )
        self.copies = {place for place, copy in enumerate(copies) if copy}

        extra = sinks, prior_out, query_rotary, query_scales
        unpacked = DTYPES[query.dtype] != 0 or any(query_strides) or any(out_strides)
        if unpacked or any(tensor is not None for tensor in extra):
            workspace_bytes += tokens * heads * _library.STAGING_BYTES
        self.workspace_bytes = workspace_bytes
        self.new_workspace = (workspace_bytes,), (1,), torch.uint8
        self._fields = (
            tokens,
            (pages - 1) * page_stride + page_tokens,
            scale_stride(cache, kv_format, page_stride, cache_scales),
            DTYPES[torch.bfloat16 if out is None else out.dtype],
            row_stride,
            DTYPES[query.dtype],
            _library.strides(*query_strides),
            _library.strides(*rotary_strides),
            _library.strides(*out_strides),
        )

    def args(
        self,
        softmax_scale: float,
        flags: int,
        workspace: int,
        out: int,
        lse: int,
        query: int,
        cache: int,
        sinks: int = 0,
        cache_scales: int = 0,
        query_rotary: int = 0,
        query_scales: int = 0,
        hidden_rows: int = 0,
        prior_out: int = 0,
        prior_lse: int = 0,
        kv_indices: int = 0,
        kv_indices_count: int = 0,
    ) -> bytes:
        """From the addresses of the tensors, or of their `copies`."""
        if not hasattr(softmax_scale, "__float__"):
            raise TypeError(f"softmax_scale is {softmax_scale!r}, expected a number")
        (
            tokens,
            kv_rows,
            scales_stride,
            out_dtype,
            row_stride,
            query_dtype,
            query_strides,
            rotary_strides,
            out_strides,
        ) = self._fields
        return _library.run_args(
            query,
            query_scales,
            out,
            lse,
            tokens,
            cache,
            kv_rows,
            cache_scales,
            scales_stride,
            kv_indices,
            kv_indices_count,
            softmax_scale,
            out_dtype,
            row_stride,
            hidden_rows,
            query_dtype,
            query_strides,
            query_rotary,
            rotary_strides,
            out_strides,
            workspace,
            self.workspace_bytes,
            sinks,
            prior_out,
            prior_lse,
            flags,
        )


def _check_results(
    out: Tensor | None, lse: Tensor | None, shape: tuple[int, int, int], device: torch.device
) -> list[int]:
    """Returns the byte strides of `out`, which are zeros if it is packed."""
    if lse is not None:
        expect("lse", lse, shape[:2], FLOAT32, device)
        if not lse.is_contiguous():
            raise ValueError(f"lse has strides {lse.stride()}, expected no gaps")
    if out is None:
        return [0, 0]
    expect("out", out, shape, _OUTPUT_DTYPES, device)
    strides = [0, 0] if out.is_contiguous() else byte_strides(out)
    if strides is None:
        raise ValueError(f"out has strides {out.stride()}, expected multiples of 16 bytes, then 1")
    return strides
