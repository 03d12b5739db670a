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
    NotSaved,
    Overloaded,
    RowsLost,
    RowsNotWritten,
    RowsReplaced,
    SequenceBusy,
    SequenceExists,
    SequenceLost,
    SequenceTakenOver,
    TimedOut,
    Unauthenticated,
    Unavailable,
)
from .indexer import Index
from .info import Limits, SequenceSummary, ServerInfo
from .options import Tls
from .readers import Share
from .sequence import AsyncSequence, Reader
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
    "Index",
    "InvalidRequest",
    "Limits",
    "MlaError",
    "NotSaved",
    "Overloaded",
    "Reader",
    "RowsLost",
    "RowsNotWritten",
    "RowsReplaced",
    "Sequence",
    "SequenceBusy",
    "SequenceExists",
    "SequenceLost",
    "SequenceSummary",
    "SequenceTakenOver",
    "ServerInfo",
    "Share",
    "TimedOut",
    "Tls",
    "Unauthenticated",
    "Unavailable",
    "merge",
]
