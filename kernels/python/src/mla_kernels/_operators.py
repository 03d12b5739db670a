"""Registers torch.ops.mla_kernels, through which the compiler sees the kernels."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from . import _launch
from ._caches import VALUE_WIDTHS
from ._device import opened
from ._layer import Tensors, tensors_of
from ._library import Step
from ._tensors import shape_of

_operators = torch.library.Library("mla_kernels", "DEF")
_operators.define(
    "plan(Tensor indices, Tensor? lengths, Tensor? visible_rows, SymInt[] step) -> Tensor"
)
_operators.define(
    "attend(Tensor plan, SymInt[] step, Tensor query, Tensor? query_rotary, Tensor? query_scales, "
    "Tensor cache, Tensor? cache_scales, Tensor? hidden_rows, Tensor(a!) out, Tensor(b!) lse, "
    "float softmax_scale, Tensor? sinks=None, "
    "Tensor? prior_out=None, Tensor? prior_lse=None, int flags=0) -> ()"
)
_operators.define(
    "write_rows(Tensor(a!) cache, Tensor(b!)? cache_scales, Tensor slots, Tensor rows, "
    "Tensor? rotary, Tensor(c!)? skipped) -> ()"
)
_operators.define(
    "choose_rows(Tensor query, Tensor weights, Tensor keys, Tensor? key_scales, "
    "Tensor block_table, Tensor lengths, Tensor? visible_rows, Tensor? hidden_rows, "
    "SymInt top_k, bool causal) -> (Tensor, Tensor)"
)


def _attend(
    plan: Tensor,
    step: Sequence[int],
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
) -> None:
    optional = sinks, cache_scales, query_rotary, query_scales, hidden_rows, (prior_out, prior_lse)
    tensors = tensors_of(out, lse, query, cache, *optional)
    _launch.attend(plan, tuple(step), softmax_scale, flags, tensors)


def _fake_plan(
    indices: Tensor, lengths: Tensor | None, visible_rows: Tensor | None, step: Sequence[int]
) -> Tensor:
    """The size is linear in the items and in the columns, and does not depend on the cache's pages.

    So those three stay symbolic, and one graph serves them all.
    """
    own = Step(*step)
    fixed = Step(*map(int, own._replace(items=0, columns=1, kv_pages=1)))
    none, one, wider = (
        opened(indices.device).measure(fixed._replace(items=items, columns=columns)).plan_bytes
        for items, columns in ((0, 1), (1, 1), (1, 2))
    )
    item_bytes = one - none + (own.columns - 1) * (wider - one)
    return indices.new_empty(none + own.items * item_bytes, dtype=torch.uint8)


def _fake_choice(query: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    *_, top_k, _causal = arguments
    slots = query.new_empty(*query.shape[:2], top_k, dtype=torch.int32)
    return slots, torch.empty_like(slots)


def _no_result(*arguments: object) -> None:
    pass


for _name, _real, _fake in (
    # The planner leaves unused bytes alone, and an operator's result must follow from its inputs.
    ("plan", partial(_launch.plan, zeroed=True), _fake_plan),
    ("attend", _attend, _no_result),
    ("write_rows", _launch.write_rows, _no_result),
    ("choose_rows", _launch.choose_rows, _fake_choice),
):
    _operators.impl(_name, _real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"mla_kernels::{_name}", _fake, lib=_operators)


def attend_traced(
    memory: Tensor, step: tuple[int, ...], softmax_scale: float, flags: int, tensors: Tensors
) -> tuple[Tensor, Tensor]:
    """As `_launch.attend`, through the dispatcher."""
    out, lse, query, cache, sinks, scales, rotary, factors, hidden, *prior = tensors
    tokens, heads, _ = shape_of("query", query, "tokens", "heads", "width")
    if out is None:
        out = query.new_empty(tokens, heads, VALUE_WIDTHS[step[-1]], dtype=torch.bfloat16)
    if lse is None:
        lse = query.new_empty(tokens, heads, dtype=torch.float32)
    inputs = query, rotary, factors, cache, scales, hidden
    torch.ops.mla_kernels.attend(
        memory, step, *inputs, out, lse, softmax_scale, sinks, *prior, flags
    )
    return out, lse


def traced(tensor: Tensor) -> bool:
    """Whether anything is watching the operators. If not, a call can skip the dispatcher."""
    watched: bool = is_dynamo_compiling() or is_in_torch_dispatch_mode()
    return watched or type(tensor) is not Tensor
