"""Repeats a call of FlashMLA's interface on other tensors of the same forms, with no views."""

import torch
from torch import Tensor

from . import _library
from ._device import opened
from ._layer import Layer, tensors_of
from ._library import Step, check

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
        self._described, self._plan_bytes, workspace_bytes = self._device.measure(step)
        tensors = tensors_of(written.flatten(0, 1), None, query, k_cache.squeeze(2), sinks)
        self._layer = Layer(step, q.device, workspace_bytes, tensors)
        # If not, a tensor had to be copied.
        self.repeats = (
            not self._layer.copies
            and (query.data_ptr(), rows.data_ptr()) == (q.data_ptr(), table.data_ptr())
            and (rows.shape[1], rows.stride(1)) == (step.columns, 1)
            and (lengths is None or lengths.is_contiguous())
        )
        self._table_stride = rows.stride(0)
        self._scale = width**-0.5
        self._workspace_start = -(-self._plan_bytes // _ALIGNMENT) * _ALIGNMENT
        self._new_memory = (self._workspace_start + self._layer.workspace_bytes,), (1,), torch.uint8
        self._new_out = tuple(written.shape), written.stride(), written.dtype
        self._new_lse = (batch, heads, tokens), (tokens * heads, 1, heads), torch.float32
        self._converts = q.dtype == torch.float16

    def run(
        self, addresses: list[int], out: Tensor | None, scale: float | None
    ) -> tuple[Tensor, Tensor]:
        """`addresses` are of the query, the cache, the table, its lengths, the sinks and `out`."""
        device, step, plan_bytes = self._device, self._described, self._plan_bytes
        if (stream := device.stream()) is None:
            with device.current():
                return self.run(addresses, out, scale)
        q, k_cache, table, lengths, sinks, _ = addresses
        memory = device.empty(*self._new_memory)
        written = device.empty(*self._new_out) if out is None or self._converts else out
        lse = device.empty(*self._new_lse)
        plan = memory.data_ptr()
        tables = _library.step_tables(table, self._table_stride, lengths, 0)
        # In the order of `tensors_of`.
        addresses = [written.data_ptr(), lse.data_ptr(), q, k_cache, sinks, 0, 0, 0, 0, 0, 0]
        scale = self._scale if scale is None else scale
        args = self._layer.args(scale, FLAGS, plan + self._workspace_start, addresses)
        if status := device.plan_and_run(step, tables, plan, plan_bytes, args, stream):
            check(status)
        if self._converts:
            return written.to(torch.float16) if out is None else out.copy_(written), lse
        return written, lse
