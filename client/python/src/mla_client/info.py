"""What servers tell about themselves. decode.proto describes the fields."""

from dataclasses import dataclass, fields
from typing import Any, TypeVar

from .contract import Message, enum_names
from .tensors import LATENT_VALUES, ROW_VALUES, Format, format_of

T = TypeVar("T", bound="Limits | ServerInfo | SequenceSummary")

_FEATURES = enum_names("Feature", "FEATURE_")


@dataclass(frozen=True)
class Limits:
    max_heads: int
    max_query_tokens: int
    max_items: int
    max_sequence_tokens: int
    max_sequences: int
    max_message_bytes: int
    max_shared_bytes: int
    max_regions: int
    max_listed_rows: int
    max_streams: int
    max_connections: int
    max_tree_tokens: int = 0
    max_index_heads: int = 0
    max_page_keys: int = 0


@dataclass(frozen=True)
class ServerInfo:
    address: str
    version: str
    instance_id: str
    backend: str
    device_name: str
    kernels: str
    fallback_reason: str
    kv_format: Format
    layers: int
    page_tokens: int
    total_pages: int
    free_pages: int
    sequences: int
    draining: bool
    idle_lease_seconds: float
    limits: Limits
    features: tuple[str, ...] = ()  # Such as "owners" for FEATURE_OWNERS.
    batch_invariant: bool = False
    row_width: int = ROW_VALUES
    value_width: int = LATENT_VALUES
    cached_pages: int = 0
    index_layers: tuple[int, ...] = ()
    host_pages: int = 0
    held_host_pages: int = 0


@dataclass(frozen=True)
class SequenceSummary:
    address: str
    sequence_id: str
    length: int
    pages: int
    idle_seconds: float
    own_pages: int | None = None  # None from a server that is too old to tell.


def from_message(kind: type[T], message: Message, **given: Any) -> T:
    names = (field.name for field in fields(kind) if field.name not in given)
    made: Any = kind(**{name: getattr(message, name) for name in names}, **given)
    return made  # type: ignore[no-any-return]


def server_info(address: str, reply: Message) -> ServerInfo:
    limits = from_message(Limits, reply.limits)
    features = tuple(_FEATURES[it].lower() for it in reply.features if it in _FEATURES)
    kv_format = format_of(reply.kv_format)
    return from_message(
        ServerInfo,
        reply,
        address=address,
        kv_format=kv_format,
        limits=limits,
        features=features,
        row_width=reply.row_width or ROW_VALUES,
        value_width=reply.value_width or LATENT_VALUES,
        index_layers=tuple(reply.index_layers),
    )
