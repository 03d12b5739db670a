"""The client of mla-serve: MLA decode attention over a KV cache that stays on the servers.

Only the names here are public.
"""

from .attention import Attention, merge
from .blocking import Client, Sequence
from .client import AsyncClient
from .errors import (
    CacheFull,
    Draining,
    InvalidRequest,
    MlaError,
    Overloaded,
    SequenceBusy,
    SequenceExists,
    SequenceLost,
    SequenceTakenOver,
    TimedOut,
    Unauthenticated,
    Unavailable,
)
from .info import Limits, SequenceSummary, ServerInfo
from .options import Tls
from .sequence import AsyncSequence
from .tensors import LATENT_VALUES, ROW_VALUES, Encoded

__all__ = [
    "LATENT_VALUES",
    "ROW_VALUES",
    "AsyncClient",
    "AsyncSequence",
    "Attention",
    "CacheFull",
    "Client",
    "Draining",
    "Encoded",
    "InvalidRequest",
    "Limits",
    "MlaError",
    "Overloaded",
    "Sequence",
    "SequenceBusy",
    "SequenceExists",
    "SequenceLost",
    "SequenceSummary",
    "SequenceTakenOver",
    "ServerInfo",
    "TimedOut",
    "Tls",
    "Unauthenticated",
    "Unavailable",
    "merge",
]
