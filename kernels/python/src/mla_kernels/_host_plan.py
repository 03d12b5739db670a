"""Plans that the host makes, with which scripts/bench times the kernels and nothing else."""

import weakref
from ctypes import byref, c_void_p

import torch
from torch import Tensor

from . import _library
from ._caches import cache_layout
from ._device import opened
from ._layer import Layer, tensors_of
from ._tensors import address


class HostPlan:
    """Causal attention for items that have rows. Nothing checks the block table's page numbers."""

    def __init__(
        self,
        cache: Tensor,
        block_table: Tensor,
        lengths: list[int],
        heads: int,
        query_tokens: int,
        precision: str,
    ) -> None:
        (items, columns), device = block_table.shape, block_table.device
        kv_format, _, page_tokens, page_stride, _, row_width = layout = cache_layout(cache)
        code = _library.PRECISIONS[precision]
        self._step = _library.Step(
            items, query_tokens, heads, columns, *layout[:4], code, 0, row_width
        )
        rows = torch.tensor(lengths, dtype=torch.int32, device="cpu")
        pages = (rows + page_tokens - 1) // page_tokens
        self._table = block_table[torch.arange(columns, device=device) < pages.to(device)[:, None]]
        self._handle = c_void_p()
        library, self._device = _library.load(), opened(device)
        flags = _library.PLAN_EXACT_LAUNCH | _library.PLAN_TRUSTED_PAGES
        options = _library.plan_options(
            kv_format, page_tokens, heads, items, query_tokens, code, flags, page_stride, row_width
        )
        _library.check(library.mla_plan_create(self._device.handle, options, byref(self._handle)))
        weakref.finalize(self, library.mla_plan_destroy, self._handle)

        starts = torch.arange(items + 1, dtype=torch.int32, device="cpu")
        page_starts = torch.cat([starts[:1], pages.cumsum(0, dtype=torch.int32)])
        arrays = starts * query_tokens, page_starts, rows - (pages - 1) * page_tokens
        batch = _library.batch(items, *(array.data_ptr() for array in arrays), 0)
        self._device.call(library.mla_plan_update, self._handle, batch)

    def attend(
        self,
        query: Tensor,
        cache: Tensor,
        cache_scales: Tensor | None,
        softmax_scale: float,
        out: Tensor,
    ) -> tuple[Tensor, Tensor]:
        lse = out.new_empty(out.shape[:2], dtype=torch.float32)
        tensors, table = tensors_of(out, lse, query, cache, scales=cache_scales), self._table
        layer = Layer(self._step, table.device, 0, tensors)
        if layer.copies or layer.workspace_bytes:
            raise ValueError("query and out must be packed, and query bfloat16")
        layer.kv_indices, layer.kv_indices_count = table.data_ptr(), len(table)
        args = layer.args(softmax_scale, 0, 0, [address(tensor) for tensor in tensors])
        self._device.call(_library.load().mla_plan_run, self._handle, args)
        return out, lse
