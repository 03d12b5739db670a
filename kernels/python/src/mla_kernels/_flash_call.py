"""Repeats a call of FlashMLA's interface on other tensors of the same forms, with no views."""

import torch
from torch import Tensor

from . import _library
from ._device import measure, opened
from ._layer import Layer
from ._library import Step, check, load

FLAGS = _library.RUN_LSE_OMITS_SINKS | _library.RUN_EMPTY_LSE_IS_POSITIVE
_ALIGNMENT = 256


class FlashCall:
    """For a call that has passed its checks, and was one `plan` and one `attend`.

    `table` is its block table or its lists, and `written` what the kernels wrote its output to.
    """

    def __init__(
        self,
        step: Step,
        q: Tensor,
        k_cache: Tensor,
        table: Tensor,
        lengths: Tensor | None,
        sinks: Tensor | None,
        written: Tensor,
    ) -> None:
        batch, tokens, heads, width = q.shape
        query, rows = q.flatten(0, 1), table.flatten(0, -2)
        self._device = opened(q.device)
        self._described, self._plan_bytes, workspace_bytes = measure(q.device, step)
        tensors = written.flatten(0, 1), None, query, k_cache.squeeze(2), sinks
        self._layer = Layer(step, q.device, workspace_bytes, *tensors)
        # If not, a tensor had to be copied.
        self.repeats = (
            not self._layer.copies
            and (query.data_ptr(), rows.data_ptr()) == (q.data_ptr(), table.data_ptr())
            and rows.stride(1) == 1
            and (lengths is None or lengths.is_contiguous())
        )
        self._table_stride = rows.stride(0)
        self._scale = width**-0.5
        self._workspace_start = -(-self._plan_bytes // _ALIGNMENT) * _ALIGNMENT
        self._new_memory = (self._workspace_start + self._layer.workspace_bytes,), (1,), torch.uint8
        self._new_out = tuple(written.shape), written.stride(), written.dtype
        self._new_lse = (batch, heads, tokens), (tokens * heads, 1, heads), torch.float32
        self._converts = written.dtype != q.dtype

    def run(
        self,
        q: Tensor,
        k_cache: Tensor,
        table: Tensor,
        lengths: Tensor | None,
        sinks: Tensor | None,
        out: Tensor | None,
        scale: float | None,
    ) -> tuple[Tensor, Tensor]:
        device, library = self._device, load()
        if (stream := device.stream()) is None:
            with device.current():
                return self.run(q, k_cache, table, lengths, sinks, out, scale)
        memory = device.empty(*self._new_memory)
        written = device.empty(*self._new_out) if out is None or self._converts else out
        lse = device.empty(*self._new_lse)
        plan, handle, step = memory.data_ptr(), device.handle, self._described
        tables = _library.step_tables(
            table.data_ptr(), self._table_stride, 0 if lengths is None else lengths.data_ptr(), 0
        )
        args = self._layer.args(
            self._scale if scale is None else scale,
            FLAGS,
            plan + self._workspace_start,
            written.data_ptr(),
            lse.data_ptr(),
            q.data_ptr(),
            k_cache.data_ptr(),
            0 if sinks is None else sinks.data_ptr(),
        )
        check(
            library.mla_step_plan(handle, step, tables, plan, self._plan_bytes, stream)
            or library.mla_step_run(handle, step, plan, self._plan_bytes, args, stream)
        )
        if self._converts:
            return written.to(q.dtype) if out is None else out.copy_(written), lse
        return written, lse
