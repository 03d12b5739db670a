"""The indexer of DeepSeek-V3.2 and later models, which lists the rows for sparse attention."""

from typing import NamedTuple

import torch
from torch import Tensor

from . import _launch
from ._operators import traced
from ._tensors import integer, shape_of


class Choice(NamedTuple):
    """Two int32 [items, query tokens, top_k]: the chosen rows in rising position, and then -1.

    An item with a length or a page outside the table or the cache has -2 throughout, for which
    sparse attention gives NaN.
    """

    slots: Tensor  # `page * page tokens + offset`, as `plan_sparse` takes them.
    positions: Tensor  # In the item.


def choose_rows(
    query: Tensor,
    weights: Tensor,
    keys: Tensor,
    block_table: Tensor,
    lengths: Tensor,
    *,
    top_k: int,
    key_scales: Tensor | None = None,
    causal: bool = True,
    visible_rows: Tensor | None = None,
    hidden_rows: Tensor | None = None,
) -> Choice:
    """Lists the best rows that each query token sees, without waiting for the device.

    A row scores the sum over the index heads of `weight * max(0, query . key)`, in float32. Ties go
    to the lower position, and NaN ranks last. The block table, the lengths and the masks are as in
    `plan` and `attend`.

    Args:
        query: [items, query tokens, heads, 128], with 1 to 64 heads, in any dtype of `attend`.
        weights: float32 [items, query tokens, heads], times the scales of an fp8 query.
        keys: uint8 or float8_e4m3fn, with pages a power of two long. Without `key_scales`, it is
            DeepGEMM's [pages, page tokens, 132]: each page has its codes, and then their scales.
        top_k: 1 to 4,096.
        key_scales: float32 [pages, page tokens], for `keys` of [pages, page tokens, 128].
    """
    shape_of("query", query, "items", "query tokens", "heads", "width")
    if isinstance(keys, Tensor) and keys.dim() == 4:  # DeepGEMM's has an axis for its one head.
        keys = keys.squeeze(2)
    top_k = integer("top_k", top_k)
    function = torch.ops.mla_kernels.choose_rows if traced(query) else _launch.choose_rows
    tables = block_table, lengths, visible_rows, hidden_rows
    return Choice(*function(query, weights, keys, key_scales, *tables, top_k, causal))
