"""An attention result, and the rule that joins partial ones."""

from collections.abc import Iterable
from typing import Generic, NamedTuple

import numpy as np

from .errors import InvalidRequest
from .tensors import Array, Tensor, like, to_numpy


class _Pair(NamedTuple, Generic[Tensor]):
    output: Tensor  # (..., heads, 512)
    lse: Tensor  # float32 (..., heads): the log of the sum of exp(scaled score), and exp(sink).


class Attention(_Pair[Tensor]):
    """The pair (output, lse). `chosen_rows` is no part of the tuple."""

    chosen_rows: Tensor | None = None  # With Index.return_rows: int32 (..., top_k).


def merge_stacked(outputs: Array, lses: Array) -> Attention[Array]:
    """Merges along the first axis."""
    empty = np.isneginf(lses)
    peak = np.where(empty.all(axis=0), 0, lses.max(axis=0))
    with np.errstate(divide="ignore", invalid="ignore"):
        weights = np.exp(lses - peak)
        total = weights.sum(axis=0)
        weights /= np.where(total == 0, 1, total)
        # What an empty shard's output holds must not matter, not even times zero.
        output = (np.where(empty[..., None], 0, outputs) * weights[..., None]).sum(axis=0)
        return Attention(np.asarray(output), np.asarray(peak + np.log(total)))


def merge(shards: Iterable[tuple[Tensor, Tensor]]) -> Attention[Tensor]:
    """Joins (output, lse) pairs, for one query over disjoint rows, into attention over them all.

    A shard whose lse is minus infinity saw no row and counts for nothing. An lse counts its
    decode's sinks, so give those to exactly one shard. The result has the first shard's kind of
    tensor, device and dtype.
    """
    shards = list(shards)
    if not shards:
        raise InvalidRequest("shards is empty, expected at least one (output, lse)")
    outputs = [to_numpy("output", output) for output, _ in shards]
    lses = [to_numpy("lse", lse) for _, lse in shards]
    shape = outputs[0].shape
    for index, (output, lse) in enumerate(zip(outputs, lses, strict=True)):
        if (output.shape, lse.shape) != (shape, shape[:-1]):
            raise InvalidRequest(
                f"shards[{index}] has shapes {output.shape} and {lse.shape}, "
                f"expected {shape} and {shape[:-1]}"
            )
        if output.dtype.kind in "biu":
            raise InvalidRequest(f"shards[{index}] has dtype {output.dtype}, expected floats")
    wide = np.float64 if outputs[0].dtype == np.float64 else np.float32
    merged = merge_stacked(*(np.stack([x.astype(wide) for x in xs]) for xs in (outputs, lses)))
    first = shards[0][0]
    return Attention(like(first, merged.output), like(first, merged.lse, np.float32))
