"""A decode's arguments, checked and flattened to one line for each query token."""

import itertools
import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from .attention import Attention
from .contract import ENUMS
from .errors import InvalidRequest
from .tensors import BF16, Array, Encoded, Packed, like, pack, to_integers

Precision = Literal["default", "bf16", "fp8", "mxfp4"]
PRECISIONS = {
    "default": ENUMS["PRECISION_UNSPECIFIED"],
    "bf16": ENUMS["PRECISION_BF16"],
    "fp8": ENUMS["PRECISION_FP8"],
    "mxfp4": ENUMS["PRECISION_MXFP4"],
}


@dataclass
class Batch:
    given_query: Any
    query: Packed
    new_rows: Packed | None
    starts: list[int]  # Sequence i has the tokens from starts[i] to starts[i + 1].
    visible_rows: Array | None  # (tokens,)
    listed_rows: Array | None  # (tokens, listed)

    @classmethod
    def check(
        cls, size: int, query: Any, new_rows: Any, query_tokens: Any, visible: Any, listed: Any
    ) -> "Batch":
        packed = pack("query", query)
        starts = [0, *itertools.accumulate(_token_counts(size, packed.shape, query_tokens))]
        tokens = packed.shape[:-1]
        rows = None if new_rows is None else pack("new_rows", new_rows)
        if rows is not None:
            _require_each_token("new_rows", rows.shape, tokens)
        if visible is not None and listed is not None:
            raise InvalidRequest(
                "visible_rows and listed_rows are both given, expected one at most"
            )
        if visible is not None:
            visible = to_integers("visible_rows", visible)
            _require_each_token("visible_rows", visible.shape, tokens)
            visible = visible.reshape(-1)
        if listed is not None:
            listed = to_integers("listed_rows", listed)
            _require_each_token("listed_rows", listed.shape[:-1], tokens)
            if listed.size == 0:
                raise InvalidRequest("listed_rows lists nothing, expected at least a -1 a token")
            listed = listed.reshape(starts[-1], -1)
        return cls(query, packed, rows, starts, visible, listed)

    @property
    def heads(self) -> int:
        return self.query.shape[-1]

    def like_query(self, answer: Attention[Array], *, float32: bool) -> Attention[Any]:
        """From (tokens, heads, ...) to the axes, kind of tensor and dtype that the caller gave."""
        query = self.given_query
        example, dtype = (query.data, BF16) if isinstance(query, Encoded) else (query, None)
        return Attention(
            like(
                example,
                answer.output.reshape(*self.query.shape, -1),
                np.float32 if float32 else dtype,
            ),
            like(example, answer.lse.reshape(self.query.shape), np.float32),
        )

    def check_rows_exist(self, index: int, length: int) -> None:
        """The server may hold more than `length` rows, so it cannot be left to check this."""
        for name, values, lowest, highest in (
            ("visible_rows", self.visible_rows, 0, length),
            ("listed_rows", self.listed_rows, -1, length - 1),
        ):
            if values is not None:
                own = values[self.starts[index] : self.starts[index + 1]]
                for value in (int(own.min()), int(own.max())):
                    if not lowest <= value <= highest:
                        raise InvalidRequest(
                            f"{name} has {value} for sequences[{index}], "
                            f"expected {lowest} to {highest}"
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
        if 0 < float(softmax_scale) <= float(np.finfo(np.float32).max):
            return float(softmax_scale)
    except (TypeError, ValueError):
        pass
    raise InvalidRequest(f"softmax_scale is {softmax_scale!r}, expected a finite number above 0")


def _token_counts(size: int, shape: tuple[int, ...], query_tokens: Any) -> list[int]:
    if size == 0:
        raise InvalidRequest("sequences is empty, expected at least one")
    if query_tokens is None:
        if len(shape) in (2, 3) and shape[0] == size and 0 not in shape:
            return [math.prod(shape[1:-1])] * size
        expected = f"({size}, heads) or ({size}, tokens, heads)"
    else:
        counts = to_integers("query_tokens", query_tokens)
        if counts.shape != (size,) or counts.min() < 1:
            raise InvalidRequest(f"query_tokens is {counts}, expected {size} counts of at least 1")
        if len(shape) == 2 and shape[0] == counts.sum() and shape[1] > 0:
            return list(counts.tolist())
        expected = f"({counts.sum()}, heads)"
    raise InvalidRequest(f"query has the leading axes {shape}, expected {expected}")


def _require_each_token(name: str, shape: tuple[int, ...], tokens: tuple[int, ...]) -> None:
    if shape != tokens:
        raise InvalidRequest(f"{name} has the leading axes {shape}, expected the query's {tokens}")
