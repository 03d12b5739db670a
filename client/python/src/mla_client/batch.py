"""A decode's arguments, checked and flattened to one line for each query token."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from . import gpu
from .attention import Attention
from .contract import ENUMS
from .errors import InvalidRequest
from .indexer import Choice, Index, pack_keys
from .shared import Pool
from .tensors import BF16, VALUE_WIDTHS, Array, Encoded, Packed, like, pack, to_integers, to_numpy

Precision = Literal["default", "bf16", "fp8", "mxfp4"]
PRECISIONS = {
    "default": ENUMS["PRECISION_UNSPECIFIED"],
    "bf16": ENUMS["PRECISION_BF16"],
    "fp8": ENUMS["PRECISION_FP8"],
    "mxfp4": ENUMS["PRECISION_MXFP4"],
}
LARGEST_FLOAT32 = float(np.finfo(np.float32).max)
MAX_TOKENS = 8192  # For each sequence.


@dataclass
class Batch:
    given_query: Any
    query: Packed
    new_rows: Packed | None
    counts: list[int]  # Each sequence's tokens.
    visible_rows: Array | None  # (tokens,)
    listed_rows: Array | None  # (tokens, listed)
    parents: tuple[int, ...] | None
    sinks: Array | None  # float32 (heads,)
    row_width: int
    new_keys: Packed | None = None
    choice: Choice | None = None

    @classmethod
    def check(
        cls,
        size: int,
        row_width: int,
        pool: Pool | None,
        query: Any,
        new_rows: Any,
        query_tokens: Any,
        visible: Any,
        listed: Any,
        parents: Any,
        sinks: Any,
        index_keys: Any,
        index: Index | None,
    ) -> "Batch":
        """With a `pool`, a GPU's tensors are brought to that."""
        packed = pack("query", query if pool is None else gpu.staged(pool, query), row_width)
        counts = _token_counts(size, packed.shape, query_tokens)
        if (most := max(counts, default=0)) > MAX_TOKENS:
            raise InvalidRequest(
                f"query has {most} tokens for one sequence, expected at most {MAX_TOKENS}"
            )
        tokens = packed.shape[:-1]
        if pool is not None:
            new_rows = gpu.staged(pool, new_rows)
        rows = None if new_rows is None else pack("new_rows", new_rows, row_width)
        if rows is not None:
            _require_each_token("new_rows", rows.shape, tokens)
        if visible is not None:
            _require_one("visible_rows", listed_rows=listed, parents=parents)
        choice, keys_name = None, "index_keys"
        if index is not None:
            _require_one("index", listed_rows=listed)
            choice = Choice.check(index, tokens)
            if index.new_keys is not None:
                keys_name = "index.new_keys"
                _require_one(keys_name, index_keys=index_keys)
                index_keys = index.new_keys
        if (keys := pack_keys(keys_name, index_keys, new_rows)) is not None:
            if rows is None:
                raise InvalidRequest(f"{keys_name} is given, expected new_rows with it")
            _require_each_token(keys_name, keys.shape, tokens)
        if parents is not None:
            if rows is None:
                raise InvalidRequest("parents is given, expected new_rows with it")
            parents = to_integers("parents", parents)
            _require_each_token("parents", parents.shape, tokens)
            parents = tuple(parents.reshape(-1).tolist())
        if visible is not None:
            visible = to_integers("visible_rows", visible)
            _require_each_token("visible_rows", visible.shape, tokens)
            visible = visible.reshape(-1)
        if listed is not None:
            listed = to_integers("listed_rows", listed)
            _require_each_token("listed_rows", listed.shape[:-1], tokens)
            if listed.shape[-1] == 0:
                raise InvalidRequest("listed_rows lists nothing, expected at least a -1 a token")
            listed = listed.reshape(-1, listed.shape[-1])
        if sinks is not None:
            sinks = _check_sinks(sinks, packed.shape[-1])
        return cls(
            query, packed, rows, counts, visible, listed, parents, sinks, row_width, keys, choice
        )

    @property
    def heads(self) -> int:
        return self.query.shape[-1]

    @property
    def value_width(self) -> int:
        return VALUE_WIDTHS[self.row_width]

    @property
    def example(self) -> Any:
        """The caller's tensor, whose kind and device the results get."""
        query = self.given_query
        return query.data if isinstance(query, Encoded) else query

    def outline(self) -> tuple[object, ...]:
        """All that a Plan takes from it."""
        return (
            self.counts,
            self.heads,
            self.query.line_bytes,
            None if self.new_rows is None else self.new_rows.line_bytes,
            None if self.visible_rows is None else self.visible_rows.tolist(),
            None if self.listed_rows is None else self.listed_rows.shape[1],
            self.parents,
            self.sinks is None,
            None if self.new_keys is None else self.new_keys.line_bytes,
            None if self.choice is None else self.choice.outline(),
        )

    def like_query(self, answer: Attention[Array], *, float32: bool) -> Attention[Any]:
        """From (tokens, heads, ...) to the axes, kind of tensor and dtype that the caller gave."""
        example, shape = self.example, self.query.shape
        dtype = np.float32 if float32 else BF16 if isinstance(self.given_query, Encoded) else None
        given = Attention(
            like(example, answer.output.reshape(*shape, self.value_width), dtype),
            like(example, answer.lse.reshape(shape), np.float32),
        )
        if (chosen := answer.chosen_rows) is not None:
            given.chosen_rows = like(
                example, chosen.reshape(*shape[:-1], chosen.shape[1]), np.int32
            )
        return given

    def check_rows_exist(self, lengths: list[int]) -> None:
        """A server may hold more rows than `lengths`, so it cannot be left to check this."""
        for name, values, lowest in (
            ("visible_rows", self.visible_rows, 0),
            ("listed_rows", self.listed_rows, -1),
        ):
            if values is None or values.size == 0:
                continue
            owners = np.repeat(np.arange(len(lengths)), self.counts)
            highest = np.add(lengths, lowest)[owners]
            by_token = values.reshape(len(owners), -1)
            for extremes in (by_token.min(axis=1), by_token.max(axis=1)):
                for token in np.flatnonzero((extremes < lowest) | (extremes > highest)):
                    raise InvalidRequest(
                        f"{name} has {extremes[token]} for sequences[{owners[token]}], "
                        f"expected {lowest} to {highest[token]}"
                    )


@dataclass(frozen=True)
class Arithmetic:
    """How the servers are to compute a decode, and what they are to return."""

    softmax_scale: float
    precision: Precision
    float32_output: bool

    @classmethod
    def check(cls, softmax_scale: Any, precision: Precision, output_dtype: Any) -> "Arithmetic":
        if precision not in PRECISIONS:
            raise InvalidRequest(f"precision is {precision!r}, expected {', '.join(PRECISIONS)}")
        if output_dtype is not None and not _is_float32(output_dtype):
            raise InvalidRequest(f"output_dtype is {output_dtype!r}, expected None or float32")
        return cls(_check_scale(softmax_scale), precision, output_dtype is not None)


def _is_float32(dtype: Any) -> bool:
    return dtype is np.float32 or str(dtype) in ("float32", "torch.float32")


def _check_scale(softmax_scale: Any) -> float:
    try:
        if 0 < float(softmax_scale) <= LARGEST_FLOAT32:
            return float(softmax_scale)
    except (TypeError, ValueError):
        pass
    raise InvalidRequest(f"softmax_scale is {softmax_scale!r}, expected a finite number above 0")


def _check_sinks(sinks: Any, heads: int) -> Array:
    array = to_numpy("sinks", sinks)
    if array.shape != (heads,) or not (array.dtype.kind in "iuf" or array.dtype == BF16):
        raise InvalidRequest(
            f"sinks has shape {array.shape} and dtype {array.dtype}, "
            f"expected {heads} numbers, one a head"
        )
    with np.errstate(over="ignore"):
        logits = array.astype(np.float32)
    for head in np.flatnonzero(~(logits < np.inf)):
        raise InvalidRequest(
            f"sinks[{head}] is {array[head]}, expected a finite float32 or minus infinity"
        )
    return logits


def _token_counts(size: int, shape: tuple[int, ...], query_tokens: Any) -> list[int]:
    if query_tokens is None:
        if len(shape) in (2, 3) and shape[0] == size and shape[-1] > 0:
            return [math.prod(shape[1:-1])] * size
        expected = f"({size}, heads) or ({size}, tokens, heads)"
    else:
        counts = to_integers("query_tokens", query_tokens)
        if counts.shape != (size,) or counts.min(initial=0) < 0:
            raise InvalidRequest(f"query_tokens is {counts}, expected {size} counts of at least 0")
        if len(shape) == 2 and shape[0] == counts.sum() and shape[1] > 0:
            return list(counts.tolist())
        expected = f"({counts.sum()}, heads)"
    raise InvalidRequest(f"query has the leading axes {shape}, expected {expected}")


def _require_one(given: str, **others: Any) -> None:
    for name, value in others.items():
        if value is not None:
            raise InvalidRequest(f"{given} and {name} are both given, expected one at most")


def _require_each_token(name: str, shape: tuple[int, ...], tokens: tuple[int, ...]) -> None:
    if shape != tokens:
        raise InvalidRequest(f"{name} has the leading axes {shape}, expected the query's {tokens}")
