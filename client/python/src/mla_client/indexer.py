"""Index keys, and the arguments with which a server chooses the rows to attend over."""

from dataclasses import dataclass
from typing import Any

from .contract import Message
from .errors import InvalidRequest, integer
from .server import Server
from .tensors import INDEX_WIDTH, Encoded, Lines, Packed, pack, pack_weights
from .tracking import Tracked


@dataclass(frozen=True, eq=False)
class Index:
    """Makes each token of a decode attend over only the `top_k` best of the rows that it sees.

    A row scores the sum over the index heads h of weights[h] * max(0, query[h] . its index key).
    With T for the axes of the decode's tokens, `query` is (*T, index heads, 128), `weights` is
    (*T, index heads), and `new_keys` is (*T, 128), one for each new row.

    With `return_rows`, the answer's `chosen_rows` is (*T, top_k), a later layer's `listed_rows`.
    """

    query: Any
    weights: Any
    top_k: int
    new_keys: Any = None
    return_rows: bool = False


@dataclass(frozen=True, eq=False)
class Choice:
    """An Index, checked. `query` and `weights` have a line for each head of each token."""

    query: Packed
    weights: Packed
    top_k: int
    return_rows: bool

    @classmethod
    def check(cls, index: Index, tokens: tuple[int, ...]) -> "Choice":
        query = _pack_narrow("index.query", index.query)
        if len(query.shape) != len(tokens) + 1 or query.shape[:-1] != tokens or not query.shape[-1]:
            raise InvalidRequest(
                f"index.query has the leading axes {query.shape}, "
                f"expected the query's {tokens} and then index heads"
            )
        weights = pack_weights("index.weights", index.weights, query.shape)
        top_k = integer("index.top_k", index.top_k, 1, (1 << 31) - 1)
        return cls(query, weights, top_k, bool(index.return_rows))

    @property
    def heads(self) -> int:
        return self.query.shape[-1]

    @property
    def token_bytes(self) -> int:
        """In a request and its reply together."""
        return self.heads * (self.query.line_bytes + 4) + 4 * self.top_k * self.return_rows

    def outline(self) -> tuple[object, ...]:
        """All that a Plan takes from it."""
        return self.heads, self.query.line_bytes, self.top_k, self.return_rows

    def describe(self, index: Message, server: Server) -> None:
        limits = server.info.limits
        index.heads = integer("the number of index heads", self.heads, 1, limits.max_index_heads)
        index.top_k = integer("index.top_k", self.top_k, 1, limits.max_listed_rows)
        index.return_rows = self.return_rows

    def inputs(self, tokens: Lines) -> dict[str, Packed]:
        return {
            "index.query": self.query.take(tokens, self.heads),
            "index.weights": self.weights.take(tokens, self.heads),
        }


def tensors_of(index: Any) -> tuple[Any, ...]:
    if not isinstance(index, Index):
        raise InvalidRequest(f"index is of type {type(index).__name__}, expected an Index")
    return index.query, index.weights, index.new_keys


def pack_keys(name: str, keys: Any, rows: Any) -> Packed | None:
    """Without `keys`, any that came with the caller's `rows` from a read."""
    if keys is None and isinstance(rows, Encoded):
        keys = rows.index_keys
    return None if keys is None else _pack_narrow(name, keys)


def require_keys(name: str, sequence: Tracked, layers: list[int], *, given: bool) -> None:
    """Rows bring keys to the layers that have them, and to no others."""
    indexed = sequence.indexed(layers)
    if given and not indexed:
        raise InvalidRequest(
            f"{name} is given for layers {layers}, but sequence {sequence.id!r} has index keys "
            f"only in layers {list(sequence.index_layers)}: see --index-keys"
        )
    if indexed and not given:
        raise InvalidRequest(f"{name} is missing, expected a key a row in layers {indexed}")


def _pack_narrow(name: str, value: Any) -> Packed:
    if isinstance(value, Encoded) and value.format not in ("bf16", "fp8"):
        raise InvalidRequest(f"{name}.format is {value.format!r}, expected bf16 or fp8")
    return pack(name, value, INDEX_WIDTH)
